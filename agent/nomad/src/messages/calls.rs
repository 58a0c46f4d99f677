//! The calls that servers make for a user, and their answers. Sizes are bytes, and ticks are MHz.

use std::collections::BTreeMap;

use crate::{Bytes, Time};

incoming! {
    /// The arguments of every method. Each method sets only a few of them.
    pub struct Arguments {
        /// The user's token.
        pub auth_token: String,
        #[serde(rename = "AllocID")]
        pub alloc_id: String,
        /// Empty for every task.
        #[serde(alias = "TaskName")]
        pub task: String,
        pub all_tasks: bool,
        pub signal: String,
        pub path: String,
        pub log_type: String,
        /// `start` or `end`, from which `offset` counts back.
        pub origin: String,
        pub offset: i64,
        pub limit: i64,
        pub follow: bool,
        pub plain_text: bool,
        pub cmd: Vec<String>,
        pub tty: bool,
        pub action: String,
        /// The job that an action is expected to belong to.
        #[serde(rename = "JobID")]
        pub job_id: String,
        pub log_level: String,
        #[serde(rename = "LogJSON")]
        pub log_json: bool,
        /// `None` removes a key.
        pub meta: BTreeMap<String, Option<String>>,
    }

    /// A part of a streaming call's output.
    pub struct Piece {
        pub error: Option<Failure>,
        pub payload: Bytes,
        /// The event stream has this in place of a payload.
        pub event: Events,
    }

    pub struct Failure {
        pub message: String,
        /// An HTTP status, or zero.
        pub code: u16,
    }

    pub struct Events {
        pub data: Bytes,
    }

    /// An input with neither field is a keep-alive.
    #[derive(serde::Serialize)]
    pub struct ExecInput {
        pub stdin: Option<Stdin>,
        pub tty_size: Option<TerminalSize>,
    }

    #[derive(serde::Serialize)]
    pub struct Stdin {
        pub data: Bytes,
        pub close: bool,
    }

    #[derive(serde::Serialize)]
    pub struct TerminalSize {
        pub height: i32,
        pub width: i32,
    }
}

outgoing! {
    /// A variant's name is the one field of its answer, unless it is untagged.
    /// Nomad's HTTP API has the same shape.
    #[derive(serde::Deserialize)]
    pub struct CheckResult {
        #[serde(rename = "ID")]
        pub id: String,
        pub mode: String,
        pub status: String,
        pub status_code: u16,
        pub output: String,
        /// In seconds.
        pub timestamp: i64,
        pub group: String,
        pub task: String,
        pub service: String,
        pub check: String,
    }

    pub enum Answer {
        Results(BTreeMap<String, CheckResult>),
        Stats(AllocUsage),
        HostStats(HostStats),
        Info(FileInfo),
        Files(Vec<FileInfo>),
        #[serde(untagged)]
        Volume(super::volumes::Changed),
        #[serde(untagged)]
        Other(serde_json::Value),
        #[serde(untagged)]
        Meta(NodeMeta),
        #[serde(untagged)]
        Nothing {},
    }

    pub struct NodeMeta {
        pub meta: BTreeMap<String, String>,
        pub dynamic: BTreeMap<String, Option<String>>,
        pub r#static: BTreeMap<String, String>,
    }

    pub struct FileInfo {
        pub name: String,
        pub is_dir: bool,
        pub size: u64,
        pub file_mode: String,
        pub mod_time: Time,
        /// Empty in a list.
        pub content_type: &'static str,
    }

    pub struct AllocUsage {
        pub resource_usage: Usage,
        pub tasks: BTreeMap<String, TaskUsage>,
        pub timestamp: i64,
    }

    pub struct TaskUsage {
        pub resource_usage: Usage,
        pub timestamp: i64,
        /// Ours alone: the percentage of the last 10 seconds in which a process waited, by resource.
        pub pressure: BTreeMap<&'static str, f64>,
    }

    pub struct Usage {
        pub memory_stats: MemoryUsage,
        pub cpu_stats: CpuUsage,
    }

    pub struct MemoryUsage {
        #[serde(rename = "RSS")]
        pub rss: u64,
        pub cache: u64,
        pub swap: u64,
        pub usage: u64,
        /// The columns that the CLI shows.
        pub measured: &'static [&'static str],
    }

    pub struct CpuUsage {
        pub percent: f64,
        pub user_mode: f64,
        pub system_mode: f64,
        pub total_ticks: f64,
        pub throttled_periods: u64,
        /// In nanoseconds.
        pub throttled_time: u64,
        pub measured: &'static [&'static str],
    }

    pub struct HostStats {
        pub memory: HostMemory,
        #[serde(rename = "CPU")]
        pub cpus: Vec<HostCpu>,
        pub disk_stats: Vec<HostDisk>,
        pub alloc_dir_stats: HostDisk,
        pub uptime: u64,
        pub timestamp: i64,
        #[serde(rename = "CPUTicksConsumed")]
        pub cpu_ticks_consumed: f64,
    }

    pub struct HostMemory {
        pub total: u64,
        pub available: u64,
        pub used: u64,
        pub free: u64,
    }

    pub struct HostCpu {
        #[serde(rename = "CPU")]
        pub name: String,
        pub user: f64,
        pub system: f64,
        pub idle: f64,
        pub total_percent: f64,
        pub total_ticks: f64,
        /// How long it has been busy since the boot.
        #[serde(skip)]
        pub busy_seconds: f64,
    }

    pub struct HostDisk {
        pub device: String,
        pub mountpoint: String,
        pub size: u64,
        pub used: u64,
        pub available: u64,
        pub used_percent: f64,
        pub inodes_used_percent: f64,
    }
}
