//! A job as Taskward runs it: typed, and with Nomad's defaults filled in.

mod artifact;
mod capabilities;
pub mod child;
mod constraint;
mod csi;
pub(crate) mod cursor;
pub mod diff;
pub mod docker;
mod driver;
mod hooks;
pub mod limits;
mod memo;
mod meta;
mod network;
mod policy;
mod qemu;
pub(crate) mod read;
mod schedule;
pub mod service;
mod signal;
mod support;
mod version;
mod volume;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use artifact::Artifact;
pub use capabilities::{Capabilities, CapabilityChange};
pub use constraint::Constraint;
pub use csi::{CsiPlugin, CsiUsage};
pub use driver::{Command, DriverConfig, DriverName};
pub use hooks::{
    CONSUL_IDENTITY, HookId, Identity, OnChange, Script, Secret, SecretProvider, Source, Template, Vault,
};
pub use meta::Meta;
pub use network::{Dns, Network, NetworkMode, PortRequest};
pub use policy::{Growth, Parameters, Periodic, Reschedule, Update};
pub use qemu::Qemu;
pub use schedule::Schedule;
pub use signal::Signal;
pub use volume::{Propagation, Volume, VolumeMount};

use crate::ids::{GroupName, JobKey, TaskName};
use crate::time::{Span, Wall};

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub key: JobKey,
    pub name: String,
    pub kind: Kind,
    pub region: String,
    /// Patterns, in which `*` stands for any text.
    pub datacenters: Vec<String>,
    pub node_pool: String,
    pub periodic: Option<Periodic>,
    pub parameters: Option<Parameters>,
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
    /// The constraints of the job, the group and its tasks.
    pub constraints: Vec<Arc<Constraint>>,
    pub update: Option<Update>,
    pub reschedule: Option<Reschedule>,
    pub shutdown_delay: Duration,
    /// How long after its creation an allocation is stopped.
    pub max_run_duration: Option<Duration>,
    /// That of the job and the group.
    pub meta: Meta,
    /// A replacement takes over its predecessor's data.
    pub sticky: bool,
    /// It does so from another node too.
    pub migrates: bool,
    /// The size of `ephemeral_disk`.
    pub disk_mb: u32,
    /// The job's record was lost or set aside, so how its tasks depend on each other is unknown.
    pub is_stand_in: bool,
    pub network: Network,
    /// The group's own ports, followed by those of its tasks.
    pub ports: Vec<PortRequest>,
    pub volumes: BTreeMap<String, Volume>,
    /// The group's own services, followed by those of its tasks.
    pub services: Vec<service::Service>,
    pub tasks: BTreeMap<TaskName, Arc<Task>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub driver: DriverConfig,
    pub mounts: Vec<VolumeMount>,
    pub csi_plugin: Option<Box<CsiPlugin>>,
    pub artifacts: Vec<Artifact>,
    pub templates: Vec<Template>,
    pub secrets: Vec<Secret>,
    pub vault: Option<Vault>,
    pub identities: Vec<Identity>,
    pub has_consul_identity: bool,
    /// The command line of each `action`, by its name.
    pub actions: BTreeMap<String, Vec<String>>,
    pub hook: Hook,
    /// Runs beside the main tasks for as long as they do.
    pub sidecar: bool,
    pub leader: bool,
    pub shutdown_delay: Duration,
    /// Where, beneath `local`, a dispatched payload goes.
    pub payload_file: Option<String>,
    pub user: Option<String>,
    pub env: BTreeMap<String, String>,
    pub meta: Meta,
    pub resources: Resources,
    pub restart: RestartPolicy,
    pub kill_signal: Signal,
    /// The job sets `kill_signal`, so an image's own stop signal is not used.
    pub names_kill_signal: bool,
    pub kill_timeout: Duration,
    /// `None` discards the output.
    pub logs: Option<Logs>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Prestart,
    Main,
    Poststart,
    Poststop,
}

/// An amount of CPU and memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Share {
    pub cpu_mhz: u64,
    pub memory_mb: u64,
    pub cores: u64,
}

impl std::ops::Add for Share {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            cpu_mhz: self.cpu_mhz + other.cpu_mhz,
            memory_mb: self.memory_mb + other.memory_mb,
            cores: self.cores + other.cores,
        }
    }
}

impl std::ops::Sub for Share {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            cpu_mhz: self.cpu_mhz.saturating_sub(other.cpu_mhz),
            memory_mb: self.memory_mb.saturating_sub(other.memory_mb),
            cores: self.cores.saturating_sub(other.cores),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resources {
    pub cpu_mhz: u32,
    pub memory_mb: u32,
    /// -1 is no limit.
    pub memory_max_mb: Option<i64>,
    /// The number of cores reserved for the task, in place of `cpu_mhz`.
    pub cores: u16,
    pub secrets_mb: u32,
    /// The resources that the job explicitly asks for. Defaults limit a task, but do not count towards placement.
    pub declared: Share,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RestartPolicy {
    pub attempts: u32,
    pub interval: Duration,
    pub delay: Duration,
    pub mode: RestartMode,
    /// Templates get new secrets for each restart.
    pub renders_templates: bool,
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

impl Resources {
    /// The hard memory limit and the reserved amount within it, in bytes.
    pub fn memory(&self) -> (Option<u64>, Option<u64>) {
        let asked = u64::from(self.memory_mb) << 20;
        match self.memory_max_mb.map(u64::try_from) {
            None => (Some(asked), None),
            Some(most) => (most.ok().map(|mb| mb << 20), Some(asked)),
        }
    }

    pub fn compute_mhz(&self, mhz_a_core: u64) -> u64 {
        if self.cores > 0 { u64::from(self.cores) * mhz_a_core } else { self.cpu_mhz.into() }
    }
}

impl Group {
    /// Whether the task's driver listens on the port for it.
    pub fn is_published(&self, port: &PortRequest, task: &TaskName) -> bool {
        match self.tasks.get(task).map(|task| &task.driver) {
            Some(DriverConfig::Docker(docker)) => docker.settings.publishes(self.network.mode, port, task),
            // Plugins for containers follow docker's convention.
            Some(DriverConfig::Other { config, .. }) if self.network.mode == NetworkMode::Host => {
                port.task.as_ref() == Some(task)
                    || config["ports"]
                        .as_array()
                        .is_some_and(|labels| labels.iter().any(|it| *it == port.label))
            }
            _ => false,
        }
    }

    /// The most resources that the group's tasks use at one time.
    pub fn share(&self) -> Share {
        let sum = |runs: fn(&Task) -> bool| {
            let tasks = self.tasks.values().filter(|task| runs(task));
            tasks.fold(Share::default(), |sum, task| sum + task.resources.declared)
        };
        let phases = [
            sum(|task| task.hook == Hook::Prestart),
            sum(|task| task.sidecar || matches!(task.hook, Hook::Main | Hook::Poststart)),
            sum(|task| task.hook == Hook::Poststop),
        ];
        phases.into_iter().fold(Share::default(), |most, phase| most + (phase - most))
    }
}

impl Task {
    /// Whether the task is finished when it exits with 0, in a job of this kind.
    pub fn runs_to_completion(&self, kind: Kind) -> bool {
        !self.sidecar && (self.hook != Hook::Main || kind.runs_to_completion())
    }

    /// A warning, if a node with this `max_kill_timeout` gives the task less time than it asks for.
    pub fn warn_of_kill_timeout(&self, most: Duration, pointer: &str) -> Option<Finding> {
        (self.kill_timeout > most).then(|| Finding {
            severity: Severity::Warning,
            pointer: format!("{pointer}/KillTimeout"),
            message: format!(
                "a `kill_timeout` of {} is cut to the node's `max_kill_timeout` of {}",
                Span(self.kill_timeout),
                Span(most)
            ),
            help: Some(
                "raise `max_kill_timeout` in the agent's `client` block, unless it is raised there already"
                    .into(),
            ),
        })
    }

    /// A warning, if the task's driver is not built in, so that only a node with its plugin can check it.
    pub fn warn_of_plugin(&self, pointer: &str) -> Option<Finding> {
        let DriverConfig::Other { name, .. } = &self.driver else { return None };
        let is_near =
            |known: &DriverName| name.len() < 16 && strsim::damerau_levenshtein(known.as_str(), name) <= 2;
        (!name.is_empty()).then(|| Finding {
        severity: Severity::Warning,
        pointer: format!("{pointer}/Driver"),
        message: format!("the driver {name:?} is not built in, so it is taken for a plugin's, and its `config` could not be checked"),
        help: DriverName::ALL.into_iter().find(is_near).map(|near| format!("did you mean \"{near}\"?")),
    })
    }

    /// Whether the two tasks would run the same process, so that an update needs no restart.
    pub fn runs_the_same_as(&self, other: &Self) -> bool {
        let Self { restart, kill_signal, kill_timeout, shutdown_delay, leader, .. } = *self;
        // A container's stop signal is settled when it starts.
        let is_container = self.driver.is(DriverName::Docker);
        let names_kill_signal = if is_container { other.names_kill_signal } else { self.names_kill_signal };
        *self
            == Self {
                restart,
                kill_signal,
                names_kill_signal,
                kill_timeout,
                shutdown_delay,
                leader,
                actions: self.actions.clone(),
                ..other.clone()
            }
    }
}

impl Job {
    /// Whether the job only launches child jobs, and has no allocations of its own.
    pub fn is_template(&self) -> bool {
        self.periodic.is_some() || self.parameters.is_some()
    }

    /// Reads a job that was accepted earlier. The rules and limits of a later release must not reject it.
    pub fn read_stored(json: &serde_json::Value) -> Self {
        read::stored_job(json)
    }

    /// Does the slow parts of planning ahead of time, so that the planner finds their results remembered.
    pub fn precompute(&self, facts: &BTreeMap<String, String>, now: Wall) {
        self.groups
            .iter()
            .flat_map(|group| &group.constraints)
            .for_each(|constraint| _ = constraint.is_met(facts));
        self.periodic.iter().for_each(|periodic| _ = periodic.schedule.next_after(now));
    }

    /// Each task with its place in `written`, the JSON that the job was read from.
    pub fn tasks_at<'a>(
        &'a self,
        written: &'a serde_json::Value,
    ) -> impl Iterator<Item = (String, &'a Task)> {
        self.groups.iter().enumerate().flat_map(move |(at, group)| {
            let tasks = written["TaskGroups"][at]["Tasks"].as_array().into_iter().flatten().enumerate();
            tasks.filter_map(move |(number, task)| {
                Some((
                    format!("/TaskGroups/{at}/Tasks/{number}"),
                    &**group.tasks.get(&TaskName(task["Name"].as_str()?.into()))?,
                ))
            })
        })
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
