//! Allocations: what servers want of a node, and what it tells them.

use std::collections::BTreeMap;

use super::{Blocking, Empty};
use crate::{Document, Time};

requests! {
    List<'_> = "Node.GetClientAllocs" -> Listed;
    Fetch<'_> = "Alloc.GetAllocs" -> Fetched;
    Watch<'_> = "Alloc.GetAlloc" -> Watched;
    Report = "Node.UpdateAlloc" -> Empty;
}

outgoing! {
    pub struct List<'a> {
        #[serde(rename = "NodeID")]
        pub node_id: &'a str,
        #[serde(rename = "SecretID")]
        pub secret_id: &'a str,
        #[serde(flatten)]
        pub blocking: Blocking,
    }

    /// Fetches allocations. If the server lacks any one of the ids, the whole answer is empty.
    pub struct Fetch<'a> {
        #[serde(rename = "AllocIDs")]
        pub ids: Vec<&'a str>,
        #[serde(flatten)]
        pub blocking: Blocking,
    }

    pub struct Watch<'a> {
        #[serde(rename = "AllocID")]
        pub id: &'a str,
        #[serde(flatten)]
        pub blocking: Blocking,
    }

    pub struct Report {
        #[serde(rename = "Alloc")]
        pub updates: Vec<Update>,
    }

    /// An update replaces whatever state the servers have, since they do not check transitions.
    pub struct Update {
        #[serde(rename = "ID")]
        pub id: String,
        #[serde(rename = "NodeID")]
        pub node_id: String,
        pub client_status: &'static str,
        pub client_description: String,
        pub task_states: BTreeMap<String, TaskState>,
        pub deployment_status: Option<Health>,
        pub network_status: Option<NetworkStatus>,
    }

    pub struct NetworkStatus {
        pub interface_name: &'static str,
        pub address: String,
        #[serde(rename = "AddressIPv6")]
        pub address_ipv6: String,
    }

    pub struct Health {
        pub healthy: bool,
        pub timestamp: Time,
    }

    pub struct TaskState {
        pub state: String,
        pub failed: bool,
        pub restarts: u32,
        pub started_at: Option<Time>,
        pub finished_at: Option<Time>,
        pub last_restart: Option<Time>,
        pub events: Vec<Event>,
    }

    /// Nomad's HTTP API has the same shape.
    #[derive(serde::Deserialize)]
    pub struct Event {
        #[serde(rename = "Type")]
        pub kind: String,
        pub time: i64,
        pub display_message: String,
        pub details: BTreeMap<String, String>,
        pub exit_code: i32,
        pub signal: u8,
        pub fails_task: bool,
    }
}

incoming! {
    pub struct Listed {
        /// Allocation ids, each with the index of the last change that the node must act on.
        pub allocs: BTreeMap<String, u64>,
        /// For each allocation that is to fetch its predecessor's disk, what the other node asks to see.
        pub migrate_tokens: BTreeMap<String, String>,
        pub index: u64,
    }

    pub struct Fetched {
        pub allocs: Vec<Allocation>,
    }

    pub struct Watched {
        pub alloc: Option<Allocation>,
        pub index: u64,
    }

    pub struct Allocation {
        #[serde(rename = "ID")]
        pub id: String,
        pub namespace: String,
        pub name: String,
        #[serde(rename = "JobID")]
        pub job_id: String,
        #[serde(rename = "NodeID")]
        pub node_id: String,
        pub job: Document,
        pub task_group: String,
        pub alloc_modify_index: u64,
        pub previous_allocation: String,
        pub preempted_allocations: Vec<String>,
        #[serde(rename = "DeploymentID")]
        pub deployment_id: String,
        pub desired_status: String,
        pub desired_description: String,
        pub desired_transition: Transition,
        pub client_status: String,
        pub allocated_resources: Resources,
        pub deployment_status: Standing,
        /// Each task's default identity.
        pub signed_identities: BTreeMap<String, String>,
    }

    pub struct Standing {
        pub canary: bool,
    }

    pub struct Transition {
        pub no_shutdown_delay: bool,
    }

    pub struct Resources {
        pub shared: SharedResources,
        pub tasks: BTreeMap<String, TaskResources>,
    }

    pub struct SharedResources {
        pub ports: Vec<Port>,
    }

    pub struct Port {
        pub label: String,
        pub value: i64,
        #[serde(rename = "HostIP")]
        pub host_ip: String,
    }

    pub struct TaskResources {
        pub cpu: Cpu,
        pub memory: Memory,
        /// For a task with a `network` block of its own.
        pub networks: Vec<TaskNetwork>,
    }

    pub struct TaskNetwork {
        #[serde(rename = "IP")]
        pub ip: String,
        pub reserved_ports: Vec<Port>,
        pub dynamic_ports: Vec<Port>,
    }

    pub struct Cpu {
        pub cpu_shares: i64,
        pub reserved_cores: Vec<u16>,
    }

    pub struct Memory {
        #[serde(rename = "MemoryMB")]
        pub megabytes: i64,
        #[serde(rename = "MemoryMaxMB")]
        pub max_megabytes: i64,
    }
}
