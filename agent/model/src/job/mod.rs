//! A job as Taskward runs it: typed, and with Nomad's defaults filled in.

mod cursor;
mod read;
mod signal;
mod support;

use std::collections::BTreeMap;
use std::time::Duration;

pub use signal::Signal;

use crate::ids::{GroupName, JobKey, TaskName};

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub key: JobKey,
    pub name: String,
    pub kind: Kind,
    pub region: String,
    /// Patterns, in which `*` stands for any text.
    pub datacenters: Vec<String>,
    pub node_pool: String,
    pub groups: Vec<Group>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Service,
    Batch,
    System,
    Sysbatch,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub name: GroupName,
    pub count: u32,
    pub ports: Vec<PortRequest>,
    pub tasks: BTreeMap<TaskName, Task>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PortRequest {
    pub label: String,
    /// `None` is dynamic.
    pub number: Option<u16>,
    pub host_network: String,
    /// `ignore_collision`: the port is neither leased nor checked.
    pub shared: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub config: RawExec,
    pub user: Option<String>,
    pub env: BTreeMap<String, String>,
    /// The job's, the group's and the task's, merged.
    pub meta: BTreeMap<String, String>,
    pub resources: Resources,
    pub restart: RestartPolicy,
    pub kill_signal: Signal,
    pub kill_timeout: Duration,
    /// `None` discards the output.
    pub logs: Option<Logs>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RawExec {
    pub command: String,
    pub args: Vec<String>,
    pub work_dir: Option<String>,
    pub oom_score_adj: Option<i16>,
    pub denied_envvars: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resources {
    pub cpu_mhz: u32,
    pub memory_mb: u32,
    pub memory_max_mb: Option<i64>,
    pub secrets_mb: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RestartPolicy {
    pub attempts: u32,
    pub interval: Duration,
    pub delay: Duration,
    pub mode: RestartMode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestartMode {
    Fail,
    Delay,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Logs {
    pub max_files: u32,
    pub max_file_mb: u32,
}

/// Something to tell the job's author.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Finding {
    pub severity: Severity,
    /// A JSON pointer into the job.
    pub pointer: String,
    pub message: String,
    pub help: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// No node could run this.
    Invalid,
    /// A valid job, which this node refuses.
    Unsupported,
    /// The job runs, but not all that it asks for takes effect.
    Warning,
}

impl Kind {
    /// Whether a task that succeeds is done, and not restarted.
    pub fn runs_to_completion(self) -> bool {
        matches!(self, Self::Batch | Self::Sysbatch)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Service => "service",
            Self::Batch => "batch",
            Self::System => "system",
            Self::Sysbatch => "sysbatch",
        }
    }
}

impl Job {
    /// Reads Nomad's JSON form. The job may be run only if no finding is worse than a warning.
    pub fn read(json: &serde_json::Value) -> (Self, Vec<Finding>) {
        read::job(json)
    }

    pub fn group(&self, name: &GroupName) -> Option<&Group> {
        self.groups.iter().find(|group| group.name == *name)
    }
}

/// Matches a pattern in which `*` stands for any text.
pub fn matches_pattern(pattern: &str, text: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(rest) = parts.next().and_then(|first| text.strip_prefix(first)) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)).is_some_and(|rest| rest.ends_with(last))
}

#[cfg(test)]
mod tests;
