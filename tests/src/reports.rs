//! The JSON that `status` and `ports` print. Declared apart from the product's own types, so that a
//! renamed field fails the tests as it would a user's script.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Deserializer};

/// Nomad's JSON has `null` for an empty list or map.
fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Alloc {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    #[serde(rename = "JobID")]
    pub job_id: String,
    #[serde(rename = "NodeID")]
    pub node_id: String,
    pub job_version: u64,
    pub task_group: String,
    pub desired_status: String,
    pub client_status: String,
    #[serde(default, deserialize_with = "nullable")]
    pub desired_description: String,
    #[serde(default, deserialize_with = "nullable")]
    pub previous_allocation: String,
    #[serde(deserialize_with = "nullable")]
    pub task_states: BTreeMap<String, TaskState>,
    #[serde(default)]
    allocated_resources: serde_json::Value,
    #[serde(default)]
    deployment_status: serde_json::Value,
}

impl Alloc {
    /// The task named `main`.
    #[track_caller]
    pub fn main(&self) -> &TaskState {
        &self.task_states["main"]
    }

    /// A deployment's verdict on it, if there is one yet.
    pub fn healthy(&self) -> Option<bool> {
        self.deployment_status["Healthy"].as_bool()
    }

    pub fn has_ended(&self) -> bool {
        !matches!(self.client_status.as_str(), "pending" | "running")
    }

    /// The number in brackets that ends its name.
    pub fn index(&self) -> u32 {
        let index = self.name.rsplit_once('[').and_then(|(_, rest)| rest.strip_suffix(']')?.parse().ok());
        index.unwrap_or_else(|| panic!("{} has no index", self.name))
    }

    /// Each port's address and number, by label.
    pub fn ports(&self) -> BTreeMap<String, (String, u16)> {
        let ports = self.allocated_resources["Shared"]["Ports"].as_array().into_iter().flatten();
        let text = |value: &serde_json::Value| value.as_str().expect("a string").to_owned();
        let number = |value| u16::deserialize(value).expect("a port");
        ports.map(|port| (text(&port["Label"]), (text(&port["HostIP"]), number(&port["Value"])))).collect()
    }

    /// The events of one type, of all its tasks.
    pub fn events(&self, kind: &str) -> Vec<&Event> {
        self.task_states.values().flat_map(|task| task.all(kind)).collect()
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct TaskState {
    pub state: String,
    pub failed: bool,
    pub restarts: u64,
    #[serde(deserialize_with = "nullable")]
    pub events: Vec<Event>,
}

impl TaskState {
    pub fn all(&self, kind: &str) -> Vec<&Event> {
        self.events.iter().filter(|event| event.kind == kind).collect()
    }

    /// The event of this type, of which there must be exactly one.
    #[track_caller]
    pub fn only(&self, kind: &str) -> &Event {
        let [event] = self.all(kind)[..] else { panic!("not one {kind} event in {:#?}", self.events) };
        event
    }

    /// The exit code and signal of its only run.
    #[track_caller]
    pub fn exit(&self) -> (i32, i32) {
        let event = self.only("Terminated");
        (event.exit_code, event.signal)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Event {
    #[serde(rename = "Type")]
    pub kind: String,
    time: u64,
    pub exit_code: i32,
    pub signal: i32,
    #[serde(deserialize_with = "nullable")]
    pub details: BTreeMap<String, String>,
    pub display_message: String,
}

impl Event {
    /// Since the epoch.
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.time)
    }

    /// Empty if it is absent.
    pub fn detail(&self, name: &str) -> &str {
        self.details.get(name).map_or("", String::as_str)
    }

    #[track_caller]
    pub fn has(&self, name: &str, value: impl ToString) -> &Self {
        assert_eq!(self.detail(name), value.to_string(), "{name} of {self:#?}");
        self
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Ports {
    pub leases: Vec<Lease>,
    pub binds: Vec<Bind>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Lease {
    pub address: String,
    pub port: u16,
    pub label: String,
    pub dynamic: bool,
    #[serde(rename = "AllocID")]
    pub alloc_id: String,
    #[serde(rename = "JobID")]
    pub job_id: String,
    pub state: String,
    pub holders: Vec<Holder>,
    pub conflicts: Vec<Holder>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Holder {
    pub protocol: String,
    #[serde(rename = "PID")]
    pub pid: Option<u32>,
    pub command: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Bind {
    pub protocol: String,
    pub address: String,
    pub port: u16,
    #[serde(rename = "AllocID")]
    pub alloc_id: String,
    pub task: String,
    #[serde(rename = "PID")]
    pub pid: Option<u32>,
    pub leased: bool,
    pub open: bool,
}
