//! What a template can ask of the world.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Consul's queries are answered with what its HTTP API gives. The others say what their answer is.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Query {
    Key {
        path: String,
        place: Place,
    },
    Tree {
        prefix: String,
        place: Place,
    },
    /// All instances, whatever their health and tags.
    Service {
        name: String,
        is_connect: bool,
        place: Place,
    },
    Services {
        place: Place,
    },
    /// An empty name stands for the local agent's node.
    Node {
        name: String,
        place: Place,
    },
    Nodes {
        place: Place,
    },
    /// A list of names, perhaps only of those that answer.
    Datacenters {
        only_working: bool,
    },
    /// Any other path of Consul's API.
    Consul {
        path: String,
    },
    /// A list of registrations. The choice is of so many of them, by a key.
    NomadService {
        name: String,
        region: Option<String>,
        choice: Option<(usize, String)>,
    },
    /// A list of each `Name` with its `Tags`.
    NomadServices {
        region: Option<String>,
    },
    /// The variable, as Nomad's HTTP API gives it.
    Variable {
        path: String,
        namespace: Option<String>,
        region: Option<String>,
    },
    /// A list of variables, without their items.
    Variables {
        prefix: String,
        namespace: Option<String>,
        region: Option<String>,
    },
    /// The secret, with its `Data`. It is written to if there is `input`, and otherwise read.
    Secret {
        path: String,
        input: Vec<(String, String)>,
        /// It is written to although there is no input.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_empty_write: bool,
    },
    /// A list of names.
    Secrets {
        path: String,
    },
    /// The contents of a file of the task's, in base64.
    File {
        path: String,
    },
}

/// The parameters that say where Consul is to look, such as `dc` and `near`.
pub type Place = Vec<(String, String)>;

impl fmt::Display for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key { path, .. } => write!(f, "the Consul key {path:?}"),
            Self::Tree { prefix, .. } => write!(f, "the Consul keys under {prefix:?}"),
            Self::Service { name, .. } => write!(f, "the Consul service {name:?}"),
            Self::Services { .. } => f.write_str("the list of Consul's services"),
            Self::Node { name, .. } => write!(f, "the Consul node {name:?}"),
            Self::Nodes { .. } => f.write_str("the list of Consul's nodes"),
            Self::Datacenters { .. } => f.write_str("the list of Consul's datacenters"),
            Self::Consul { path } => write!(f, "Consul's {path:?}"),
            Self::NomadService { name, .. } => write!(f, "the Nomad service {name:?}"),
            Self::NomadServices { .. } => f.write_str("the list of Nomad's services"),
            Self::Variable { path, .. } => write!(f, "the variable {path:?}"),
            Self::Variables { prefix, .. } => write!(f, "the variables under {prefix:?}"),
            Self::Secret { path, .. } => write!(f, "the Vault secret {path:?}"),
            Self::Secrets { path } => write!(f, "the Vault secrets under {path:?}"),
            Self::File { path } => write!(f, "the file {path:?}"),
        }
    }
}
