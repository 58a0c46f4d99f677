//! What a template can ask of the world.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A query. Each variant's comment says what its answer holds, under the names that templates use.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Query {
    /// Text.
    Key {
        path: String,
        datacenter: Option<String>,
    },
    /// A map from each whole path to its text.
    Tree {
        prefix: String,
        datacenter: Option<String>,
    },
    /// A list of all instances, each with its `Status` and `Tags`.
    Service {
        name: String,
        datacenter: Option<String>,
    },
    /// A list of each `Name` with its `Tags`.
    Services {
        datacenter: Option<String>,
    },
    NomadService {
        name: String,
    },
    NomadServices,
    /// A map of its items.
    Variable {
        path: String,
        namespace: Option<String>,
    },
    /// A list of each `Path` with its `Namespace`.
    Variables {
        prefix: String,
        namespace: Option<String>,
    },
    /// The secret, with its `Data`. It is written to if there is `input`, and otherwise read.
    Secret {
        path: String,
        input: Vec<(String, String)>,
    },
}

impl Query {
    pub(crate) fn is_secret(&self) -> bool {
        matches!(self, Self::Variable { .. } | Self::Secret { .. })
    }
}

impl fmt::Display for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key { path, .. } => write!(f, "the Consul key {path:?}"),
            Self::Tree { prefix, .. } => write!(f, "the Consul keys under {prefix:?}"),
            Self::Service { name, .. } => write!(f, "the Consul service {name:?}"),
            Self::Services { .. } => f.write_str("the list of Consul's services"),
            Self::NomadService { name } => write!(f, "the Nomad service {name:?}"),
            Self::NomadServices => f.write_str("the list of Nomad's services"),
            Self::Variable { path, .. } => write!(f, "the variable {path:?}"),
            Self::Variables { prefix, .. } => write!(f, "the variables under {prefix:?}"),
            Self::Secret { path, .. } => write!(f, "the Vault secret {path:?}"),
        }
    }
}
