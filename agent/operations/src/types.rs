//! The API's JSON. Where Nomad has the same thing, the shape is Nomad's.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use taskward_model::ids::{AllocId, GroupName, JobId, Namespace, TaskName};
use taskward_model::job::Finding;
use taskward_model::lifecycle::ClientStatus;
use taskward_model::ports::{Protocol, SocketState};
pub use taskward_nomad::messages::allocs::Event;
use taskward_runtime::host::Bpf;

macro_rules! json_objects {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "PascalCase")]
        $item
    )*};
}

json_objects! {
    pub struct Allocation {
        #[serde(rename = "ID")]
        pub id: AllocId,
        pub name: String,
        pub namespace: Namespace,
        #[serde(rename = "NodeID")]
        pub node_id: String,
        pub node_name: String,
        #[serde(rename = "JobID")]
        pub job_id: JobId,
        pub job_type: String,
        pub job_version: u64,
        pub task_group: GroupName,
        pub previous_allocation: String,
        pub allocated_resources: AllocatedResources,
        pub desired_status: DesiredStatus,
        pub desired_description: String,
        pub client_status: ClientStatus,
        pub client_description: String,
        pub deployment_status: Option<AllocHealth>,
        pub task_states: BTreeMap<TaskName, TaskState>,
        pub create_index: u64,
        pub modify_index: u64,
        pub create_time: i64,
        pub modify_time: i64,
    }

    pub struct AllocatedResources {
        pub shared: SharedResources,
    }

    pub struct SharedResources {
        pub ports: Vec<AllocatedPort>,
    }

    pub struct AllocatedPort {
        pub label: String,
        pub value: u16,
        pub to: u16,
        #[serde(rename = "HostIP")]
        pub host_ip: IpAddr,
    }

    pub struct TaskState {
        pub state: State,
        pub failed: bool,
        pub restarts: u32,
        pub last_restart: Option<String>,
        pub started_at: Option<String>,
        pub finished_at: Option<String>,
        pub events: Vec<Event>,
        /// True for a poststop task, which is pending for as long as the others run.
        pub waits_for_the_end: bool,
    }

    pub struct JobStub {
        #[serde(rename = "ID")]
        pub id: JobId,
        #[serde(rename = "ParentID")]
        pub parent_id: String,
        pub name: String,
        pub namespace: Namespace,
        pub datacenters: Vec<String>,
        #[serde(rename = "Type")]
        pub kind: String,
        pub priority: i64,
        pub periodic: bool,
        pub parameterized_job: bool,
        pub job_summary: JobSummary,
        pub version: u64,
        pub stop: bool,
        pub status: State,
        pub submit_time: i64,
    }

    pub struct JobSummary {
        #[serde(rename = "JobID")]
        pub job_id: JobId,
        pub namespace: Namespace,
        pub summary: BTreeMap<GroupName, GroupSummary>,
        pub children: ChildrenSummary,
    }

    #[derive(Default)]
    pub struct GroupSummary {
        pub queued: u32,
        pub starting: u32,
        pub running: u32,
        pub complete: u32,
        pub failed: u32,
        /// Always 0, like the next field, since a standalone node cannot be disconnected from itself.
        pub lost: u32,
        pub unknown: u32,
    }

    pub struct ChildrenSummary {
        pub pending: usize,
        pub running: usize,
        pub dead: usize,
    }

    /// A task group's progress in a deployment.
    pub struct GroupProgress {
        pub auto_revert: bool,
        pub desired_canaries: u32,
        pub promoted: bool,
        pub desired_total: u32,
        pub placed_allocs: usize,
        pub healthy_allocs: usize,
        pub unhealthy_allocs: usize,
    }

    /// A line of the event stream.
    pub struct NodeEvent {
        pub index: u64,
        pub namespace: Namespace,
        #[serde(rename = "JobID")]
        pub job_id: JobId,
        #[serde(rename = "AllocID")]
        pub alloc_id: AllocId,
        pub alloc_name: String,
        pub task: TaskName,
        pub event: Event,
    }

    /// The answer to a submission or a stop.
    pub struct Accepted {
        #[serde(rename = "EvalID")]
        pub eval_id: String,
        pub version: u64,
        pub warnings: String,
    }

    pub struct Failure {
        pub error: String,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub findings: Vec<Finding>,
    }

    pub struct Why {
        #[serde(rename = "AllocID")]
        pub alloc_id: AllocId,
        pub alloc_name: String,
        #[serde(rename = "JobID")]
        pub job_id: JobId,
        pub namespace: Namespace,
        pub client_status: ClientStatus,
        pub task: TaskName,
        pub waiting_for: Option<String>,
        pub since: i64,
        pub text: String,
        pub advice: Option<String>,
        pub needs_attention: bool,
        /// What is wrong with it while it runs.
        pub problems: Vec<Problem>,
        /// The last lines of each stream that has any, if it needs attention.
        pub last_output: BTreeMap<String, Vec<String>>,
    }

    pub struct Problem {
        pub kind: ProblemKind,
        pub since: Option<i64>,
        pub text: String,
        pub advice: Option<String>,
    }

    /// The jobs and the tasks that need attention.
    pub struct Attention {
        pub jobs: Vec<JobNotes>,
        pub tasks: Vec<Why>,
    }

    pub struct JobNotes {
        #[serde(rename = "JobID")]
        pub job_id: JobId,
        pub namespace: Namespace,
        pub notes: Vec<Note>,
    }

    pub struct Ports {
        pub leases: Vec<Lease>,
        pub binds: Vec<Bind>,
    }

    pub struct Lease {
        pub address: IpAddr,
        pub port: u16,
        pub label: String,
        pub dynamic: bool,
        #[serde(rename = "AllocID")]
        pub alloc_id: AllocId,
        pub alloc_name: String,
        #[serde(rename = "JobID")]
        pub job_id: JobId,
        pub state: LeaseState,
        pub holders: Vec<Holder>,
        pub conflicts: Vec<Holder>,
    }

    pub struct Holder {
        pub protocol: Protocol,
        pub address: IpAddr,
        pub port: u16,
        pub state: SocketState,
        #[serde(rename = "PID")]
        pub pid: Option<u32>,
        pub command: Option<String>,
        #[serde(rename = "AllocID")]
        pub alloc_id: Option<AllocId>,
        pub task: Option<TaskName>,
    }

    /// A port that a running task has bound.
    pub struct Bind {
        pub protocol: Protocol,
        pub address: IpAddr,
        pub port: u16,
        #[serde(rename = "AllocID")]
        pub alloc_id: AllocId,
        pub alloc_name: String,
        pub task: TaskName,
        #[serde(rename = "PID")]
        pub pid: Option<u32>,
        pub leased: bool,
        pub open: bool,
    }

    pub struct AllocHealth {
        pub healthy: Option<bool>,
        pub canary: bool,
    }

    pub struct JobReport {
        pub version: u64,
        pub stop: bool,
        /// The job is periodic or parameterized, so it only launches other jobs.
        pub template: bool,
        pub submit_time: i64,
        pub deployment: Option<DeploymentStatus>,
        pub groups: BTreeMap<GroupName, GroupProgress>,
        pub notes: Vec<Note>,
        pub next_launch: Option<i64>,
        /// The latest launches that have ended, oldest first.
        pub launches: Vec<Launch>,
        /// The allocations of the job and of its children.
        pub allocations: Vec<Allocation>,
        pub index: u64,
    }

    pub struct Launch {
        #[serde(rename = "JobID")]
        pub job_id: JobId,
        pub ended: i64,
        pub failed: bool,
    }

    pub struct Note {
        pub kind: NoteKind,
        pub text: String,
        pub advice: Option<String>,
    }

    pub struct Dispatched {
        #[serde(rename = "DispatchedJobID")]
        pub dispatched_job_id: JobId,
        #[serde(rename = "EvalID")]
        pub eval_id: String,
    }

    #[derive(Default)]
    pub struct Collected {
        pub collected: Vec<AllocId>,
        pub stuck: BTreeMap<AllocId, String>,
    }

    pub struct AgentInfo {
        pub version: String,
        #[serde(rename = "BPF")]
        pub bpf: Bpf,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DesiredStatus {
    Run,
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeploymentStatus {
    Running,
    Successful,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NoteKind {
    Deployment,
    Unplaced,
    Reschedule,
    /// Healthy canaries wait for an operator.
    Promotion,
    Info,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProblemKind {
    Check,
    Consul,
    Port,
    Stopped,
    Frozen,
    Stuck,
    Volume,
    // The rest are the node's.
    Agent,
    Driver,
    Disk,
    Bpf,
}

/// The state of a task or a job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Pending,
    Running,
    Dead,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LeaseState {
    Bound,
    /// The port is forwarded to the group's network namespace, and has no socket on the host.
    Forwarded,
    /// A task listens on the port's number, but not at an address that the lease's traffic reaches.
    Unserved,
    NeverBound,
    Closed,
    Conflict,
}

impl Allocation {
    pub fn has_ended(&self) -> bool {
        self.task_states.values().all(|task| task.state == State::Dead)
    }
}

/// The string that a simple enum serializes to in JSON.
pub fn word(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|value| Some(value.as_str()?.to_owned())).unwrap_or_default()
}
