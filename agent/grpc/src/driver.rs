//! Version 0.1.0 of the protocol of Nomad's task drivers.

use std::collections::BTreeMap;

use crate::schema::Spec;
use crate::{Pairs, Time};

pub const API_VERSION: &str = "v0.1.0";

methods! { "grpc.health.v1.Health":
    PING = "Check"(Ping) -> ();
}

methods! { "hashicorp.nomad.plugins.base.proto.BasePlugin":
    PLUGIN_INFO = "PluginInfo"(()) -> PluginInfo;
    CONFIG_SCHEMA = "ConfigSchema"(()) -> Schema;
    SET_CONFIG = "SetConfig"(SetConfig) -> ();
}

methods! { "hashicorp.nomad.plugins.drivers.proto.Driver":
    TASK_SCHEMA = "TaskConfigSchema"(()) -> Schema;
    CAPABILITIES = "Capabilities"(()) -> Offer;
    FINGERPRINT = "Fingerprint"(()) -> Fingerprint;
    START = "StartTask"(Start) -> Started;
    RECOVER = "RecoverTask"(Recover) -> ();
    WAIT = "WaitTask"(TaskId) -> Waited;
    INSPECT = "InspectTask"(TaskId) -> Inspected;
    SIGNAL = "SignalTask"(Signal) -> ();
    STOP = "StopTask"(Stop) -> ();
    DESTROY = "DestroyTask"(Destroy) -> ();
    STATS = "TaskStats"(AskStats) -> Stats;
    EVENTS = "TaskEvents"(()) -> Event;
    EXEC = "ExecTaskStreaming"(ExecInput) -> ExecOutput;
}

impl PluginInfo {
    pub const DRIVER: i32 = 2;
}

impl Capabilities {
    pub const CHROOT: i32 = 1;
    pub const IMAGE: i32 = 2;
    pub const NO_MOUNTS: i32 = 1;
}

impl Network {
    pub const GROUP: i32 = 1;
}

impl Fingerprint {
    pub const UNHEALTHY: i32 = 1;
    pub const HEALTHY: i32 = 2;
}

impl Started {
    pub const RETRY: i32 = 1;
    pub const FATAL: i32 = 2;
}

impl Status {
    pub const EXITED: i32 = 2;
}

messages! {
    pub struct Ping {
        #[prost(string)]
        pub service: String,
    }

    pub struct PluginInfo {
        #[prost(int32)]
        pub kind: i32,
        #[prost(string, repeated)]
        pub api_versions: Vec<String>,
        #[prost(string)]
        pub version: String,
        #[prost(string)]
        pub name: String,
    }

    pub struct Schema {
        #[prost(message, optional)]
        pub spec: Option<Spec>,
    }

    pub struct SetConfig {
        #[prost(bytes = "vec")]
        pub msgpack: Vec<u8>,
        #[prost(message, optional)]
        pub agent: Option<AgentConfig>,
        #[prost(string)]
        pub api_version: String,
    }

    pub struct AgentConfig {
        #[prost(message, optional)]
        pub driver: Option<AgentDetails>,
    }

    pub struct AgentDetails {
        #[prost(uint32)]
        pub max_port: u32,
        #[prost(uint32)]
        pub min_port: u32,
        #[prost(message, optional)]
        pub topology: Option<Topology>,
    }

    pub struct Topology {
        #[prost(uint32, repeated)]
        pub nodes: Vec<u32>,
        #[prost(message, optional)]
        pub distances: Option<Distances>,
        #[prost(message, repeated)]
        pub cores: Vec<Core>,
        #[prost(uint64)]
        pub total_mhz: u64,
    }

    pub struct Distances {
        #[prost(uint32)]
        pub dimension: u32,
        #[prost(uint32, repeated)]
        pub values: Vec<u32>,
    }

    pub struct Core {
        #[prost(uint32, tag = "3")]
        pub id: u32,
        #[prost(uint64, tag = "6")]
        pub base_mhz: u64,
    }

    pub struct Offer {
        #[prost(message, optional)]
        pub capabilities: Option<Capabilities>,
    }

    pub struct Capabilities {
        #[prost(bool)]
        pub signals: bool,
        #[prost(bool)]
        pub exec: bool,
        #[prost(int32)]
        pub isolation: i32,
        #[prost(int32, repeated)]
        pub network_modes: Vec<i32>,
        #[prost(bool)]
        pub must_create_network: bool,
        #[prost(int32)]
        pub mounts: i32,
        #[prost(bool, tag = "8")]
        pub has_no_logs: bool,
        #[prost(bool)]
        pub has_dynamic_users: bool,
    }

    pub struct Fingerprint {
        #[prost(btree_map = "string, message")]
        pub attributes: BTreeMap<String, Attribute>,
        #[prost(int32)]
        pub health: i32,
        #[prost(string)]
        pub description: String,
        #[prost(string)]
        pub error: String,
    }

    pub struct Attribute {
        #[prost(double, optional)]
        pub float: Option<f64>,
        #[prost(int64, optional)]
        pub integer: Option<i64>,
        #[prost(string, optional)]
        pub text: Option<String>,
        #[prost(bool, optional)]
        pub flag: Option<bool>,
        #[prost(string)]
        pub unit: String,
    }

    pub struct Start {
        #[prost(message, optional)]
        pub task: Option<Task>,
    }

    pub struct Task {
        #[prost(string)]
        pub id: String,
        #[prost(string)]
        pub name: String,
        #[prost(bytes = "vec")]
        pub msgpack_config: Vec<u8>,
        #[prost(btree_map = "string, string")]
        pub env: Pairs,
        #[prost(message, optional, tag = "6")]
        pub resources: Option<Resources>,
        #[prost(message, repeated)]
        pub mounts: Vec<Mount>,
        #[prost(string, tag = "9")]
        pub user: String,
        #[prost(string)]
        pub alloc_dir: String,
        #[prost(string)]
        pub stdout_path: String,
        #[prost(string)]
        pub stderr_path: String,
        #[prost(string)]
        pub group_name: String,
        #[prost(string)]
        pub job_name: String,
        #[prost(string)]
        pub alloc_id: String,
        #[prost(message, optional)]
        pub network: Option<Network>,
        #[prost(message, optional)]
        pub dns: Option<Dns>,
        #[prost(string)]
        pub job_id: String,
        #[prost(string)]
        pub namespace: String,
        #[prost(string)]
        pub node_name: String,
        #[prost(string)]
        pub node_id: String,
        #[prost(string)]
        pub parent_job_id: String,
    }

    pub struct Resources {
        #[prost(message, optional)]
        pub allocated: Option<Allocated>,
        #[prost(message, optional)]
        pub linux: Option<Linux>,
        #[prost(message, repeated)]
        pub ports: Vec<PortMapping>,
    }

    pub struct Allocated {
        #[prost(message, optional)]
        pub cpu: Option<Cpu>,
        #[prost(message, optional)]
        pub memory: Option<Memory>,
        #[prost(message, repeated, tag = "5")]
        pub networks: Vec<TaskNetwork>,
    }

    pub struct Cpu {
        #[prost(int64)]
        pub mhz: i64,
    }

    pub struct Memory {
        #[prost(int64, tag = "2")]
        pub megabytes: i64,
        #[prost(int64)]
        pub max_megabytes: i64,
    }

    pub struct TaskNetwork {
        #[prost(string, tag = "3")]
        pub ip: String,
        #[prost(message, repeated, tag = "5")]
        pub reserved_ports: Vec<Port>,
        #[prost(message, repeated)]
        pub dynamic_ports: Vec<Port>,
    }

    pub struct Port {
        #[prost(string)]
        pub label: String,
        #[prost(int32)]
        pub value: i32,
    }

    pub struct PortMapping {
        #[prost(string)]
        pub label: String,
        #[prost(int32)]
        pub value: i32,
        #[prost(int32)]
        pub to: i32,
        #[prost(string)]
        pub host_ip: String,
    }

    pub struct Linux {
        #[prost(int64, tag = "3")]
        pub cpu_shares: i64,
        #[prost(int64)]
        pub memory_bytes: i64,
        #[prost(string, tag = "6")]
        pub cpus: String,
        #[prost(double, tag = "8")]
        pub share_of_node: f64,
        #[prost(string)]
        pub cgroup: String,
    }

    pub struct Mount {
        #[prost(string)]
        pub task_path: String,
        #[prost(string)]
        pub host_path: String,
        #[prost(bool)]
        pub read_only: bool,
        #[prost(string)]
        pub propagation: String,
        #[prost(string)]
        pub selinux_label: String,
    }

    pub struct Network {
        #[prost(int32)]
        pub mode: i32,
        #[prost(string)]
        pub path: String,
        #[prost(message, optional, tag = "4")]
        pub hosts: Option<Hosts>,
    }

    pub struct Hosts {
        #[prost(string)]
        pub hostname: String,
        #[prost(string)]
        pub address: String,
    }

    pub struct Dns {
        #[prost(string, repeated)]
        pub servers: Vec<String>,
        #[prost(string, repeated)]
        pub searches: Vec<String>,
        #[prost(string, repeated)]
        pub options: Vec<String>,
    }

    pub struct Started {
        #[prost(int32)]
        pub result: i32,
        #[prost(string)]
        pub error: String,
        /// An encoded message, which is only ever given back to the plugin.
        #[prost(bytes = "vec")]
        pub handle: Vec<u8>,
        #[prost(message, optional)]
        pub network: Option<OwnNetwork>,
    }

    pub struct OwnNetwork {
        #[prost(string, tag = "2")]
        pub address: String,
    }

    pub struct Recover {
        #[prost(string)]
        pub id: String,
        #[prost(bytes = "vec")]
        pub handle: Vec<u8>,
    }

    pub struct TaskId {
        #[prost(string)]
        pub id: String,
    }

    pub struct Waited {
        #[prost(message, optional)]
        pub exit: Option<Exit>,
        #[prost(string)]
        pub error: String,
    }

    pub struct Exit {
        #[prost(int32)]
        pub code: i32,
        #[prost(int32)]
        pub signal: i32,
        #[prost(bool)]
        pub oom_killed: bool,
    }

    pub struct Inspected {
        #[prost(message, optional)]
        pub status: Option<Status>,
    }

    pub struct Status {
        #[prost(int32, tag = "3")]
        pub state: i32,
        #[prost(message, optional, tag = "5")]
        pub completed: Option<Time>,
    }

    pub struct Signal {
        #[prost(string)]
        pub id: String,
        #[prost(string)]
        pub signal: String,
    }

    pub struct Stop {
        #[prost(string)]
        pub id: String,
        #[prost(message, optional)]
        pub timeout: Option<Time>,
        /// Empty for the driver's own choice.
        #[prost(string)]
        pub signal: String,
    }

    pub struct Destroy {
        #[prost(string)]
        pub id: String,
        #[prost(bool)]
        pub force: bool,
    }

    pub struct AskStats {
        #[prost(string)]
        pub id: String,
        #[prost(message, optional)]
        pub interval: Option<Time>,
    }

    pub struct Stats {
        #[prost(message, optional)]
        pub sample: Option<Sample>,
    }

    pub struct Sample {
        #[prost(message, optional, tag = "3")]
        pub usage: Option<Usage>,
    }

    pub struct Usage {
        #[prost(message, optional)]
        pub cpu: Option<CpuUsage>,
        #[prost(message, optional)]
        pub memory: Option<MemoryUsage>,
    }

    pub struct CpuUsage {
        #[prost(double)]
        pub system_percent: f64,
        #[prost(double)]
        pub user_percent: f64,
        #[prost(double, tag = "6")]
        pub percent: f64,
    }

    pub struct MemoryUsage {
        #[prost(uint64)]
        pub rss: u64,
        #[prost(uint64)]
        pub cache: u64,
        #[prost(uint64, tag = "7")]
        pub total: u64,
        #[prost(uint64)]
        pub swap: u64,
    }

    pub struct Event {
        #[prost(string)]
        pub id: String,
        #[prost(string, tag = "5")]
        pub message: String,
    }

    pub struct ExecInput {
        #[prost(message, optional)]
        pub setup: Option<ExecSetup>,
        #[prost(message, optional)]
        pub size: Option<TerminalSize>,
        #[prost(message, optional)]
        pub stdin: Option<Chunk>,
    }

    pub struct ExecSetup {
        #[prost(string)]
        pub id: String,
        #[prost(string, repeated)]
        pub command: Vec<String>,
        #[prost(bool)]
        pub tty: bool,
    }

    pub struct TerminalSize {
        #[prost(int32)]
        pub rows: i32,
        #[prost(int32)]
        pub columns: i32,
    }

    pub struct Chunk {
        #[prost(bytes = "vec")]
        pub data: Vec<u8>,
        #[prost(bool)]
        pub close: bool,
    }

    pub struct ExecOutput {
        #[prost(message, optional)]
        pub stdout: Option<Chunk>,
        #[prost(message, optional)]
        pub stderr: Option<Chunk>,
        #[prost(bool)]
        pub has_exited: bool,
        #[prost(message, optional)]
        pub exit: Option<Exit>,
    }
}
