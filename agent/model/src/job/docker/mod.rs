//! The `config` of a `docker` task.
//!
//! Any text in it may hold references. So it is read twice: as written, for its findings and for what
//! the node must know beforehand, and at each start with the references filled in.

mod image;
mod read;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

pub use image::Image;
use serde_json::Value;

use super::cursor::Cursor;
use super::support::refuse;
use super::{CapabilityChange, Dns, NetworkMode, PortRequest, Severity};
use crate::ids::TaskName;

pub type Pairs = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq)]
pub struct Docker {
    source: Value,
    /// The settings as written, before interpolation.
    pub settings: Settings,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub image: Image,
    pub auth: Option<Auth>,
    pub auth_soft_fail: bool,
    pub force_pull: bool,
    pub image_pull_timeout: Option<Duration>,

    /// A file in `local` that holds the image.
    pub load: Option<String>,
    /// An empty list clears the image's entrypoint.
    pub entrypoint: Option<Vec<String>>,
    /// `command`, and then `args`.
    pub command: Vec<String>,
    pub work_dir: Option<String>,
    pub init: bool,
    pub tty: bool,
    pub interactive: bool,
    pub labels: Pairs,
    pub logging: Option<Logging>,
    pub disables_healthchecks: bool,

    pub network_mode: Option<String>,
    pub ports: Vec<String>,
    pub port_map: BTreeMap<String, u16>,
    pub hostname: Option<String>,
    pub dns: Dns,
    pub extra_hosts: Vec<String>,
    pub network_aliases: Vec<String>,
    pub mac_address: Option<String>,
    pub ipv4_address: Option<String>,
    pub ipv6_address: Option<String>,

    pub volumes: Vec<Bind>,
    pub volume_driver: Option<String>,
    pub mounts: Vec<Mount>,
    pub devices: Vec<Device>,
    pub readonly_rootfs: bool,
    pub storage_opt: Pairs,

    pub privileged: bool,
    pub capabilities: CapabilityChange,
    pub group_add: Vec<String>,
    pub security_opt: Vec<String>,
    pub runtime: Option<String>,
    /// `pid_mode`, `ipc_mode`, `uts_mode` and `userns_mode`, keyed by the name without `_mode`.
    pub namespaces: BTreeMap<&'static str, String>,
    pub cgroupns: Option<String>,
    pub sysctl: Pairs,

    /// The CFS period in microseconds, if `cpu_hard_limit` is set.
    pub cpu_period: Option<u32>,
    pub cpuset_cpus: Option<String>,
    pub memory_hard_limit_mb: Option<u32>,
    pub pids_limit: Option<u32>,
    pub oom_score_adj: Option<i16>,
    pub shm_size: Option<i64>,
    /// The soft and hard value of each limit.
    pub ulimits: BTreeMap<String, (i64, i64)>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Auth {
    pub username: Option<String>,
    pub password: Option<String>,
    pub server_address: Option<String>,
}

impl std::fmt::Debug for Auth {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Auth").field("username", &self.username).finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Logging {
    pub driver: Option<String>,
    pub options: Pairs,
}

/// One entry of `volumes`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bind {
    pub source: String,
    pub target: String,
    pub options: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub target: String,
    pub read_only: bool,
    pub kind: MountKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum MountKind {
    Bind { source: String, propagation: Option<String> },
    Volume { name: Option<String>, no_copy: bool, labels: Pairs, driver: Option<String>, options: Pairs },
    Tmpfs { bytes: Option<i64>, mode: Option<i64> },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub host_path: String,
    pub container_path: String,
    pub permissions: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Expand(String),
    #[error("in the task's config, at {0}: {1}")]
    Invalid(String, String),
}

impl Docker {
    pub(super) fn read(config: &Cursor<'_>) -> Self {
        Self { source: config.value.clone(), settings: read::settings(config, read::Pass::AsWritten) }
    }

    /// `substitute` fills in the references in one text.
    pub fn expand<E: ToString>(
        &self,
        substitute: &impl Fn(&str) -> Result<String, E>,
    ) -> Result<Settings, Error> {
        let source = expand(&self.source, substitute).map_err(|error| Error::Expand(error.to_string()))?;
        let findings = RefCell::default();
        let settings = read::settings(&Cursor::root(&source, &findings), read::Pass::Expanded);
        let worst = findings.into_inner().into_iter().find(|finding| finding.severity != Severity::Warning);
        worst.map_or(Ok(settings), |finding| Err(Error::Invalid(finding.pointer, finding.message)))
    }
}

fn expand<E>(value: &Value, substitute: &impl Fn(&str) -> Result<String, E>) -> Result<Value, E> {
    Ok(match value {
        Value::String(text) => substitute(text)?.into(),
        Value::Array(items) => items.iter().map(|item| expand(item, substitute)).collect::<Result<_, _>>()?,
        Value::Object(entries) => {
            let entry = |(key, value): (&String, _)| Ok((substitute(key)?, expand(value, substitute)?));
            Value::Object(entries.iter().map(entry).collect::<Result<_, E>>()?)
        }
        other => other.clone(),
    })
}

impl Settings {
    pub(super) fn check_ports(
        &self,
        config: &Cursor<'_>,
        task: &TaskName,
        group: NetworkMode,
        ports: &[PortRequest],
    ) {
        let has =
            |label: &str, owner| ports.iter().any(|port| port.label == label && port.task.as_ref() == owner);
        // Nomad does not look at the list of a container in its group's network, and real jobs rely on that.
        let severity = if self.joins(group) { Severity::Warning } else { Severity::Invalid };
        for label in self
            .ports
            .iter()
            .filter(|label| !label.contains("${") && !has(label, None) && !has(label, Some(task)))
        {
            config.at("ports").report(
                severity,
                format!("no `network` block has a port labelled {label:?}"),
                None,
            );
        }
        if !self.port_map.is_empty() && ports.iter().all(|port| port.task.as_ref() != Some(task)) {
            let help = Some("for a group's ports, use `ports` here and `to` there");
            config.at("port_map").report(
                Severity::Invalid,
                "`port_map` maps the ports of the task's own `network` block, and it has none",
                help,
            );
        }
        let of_own_network = ["port_map", "mac_address", "ipv4_address", "ipv6_address", "network_aliases"];
        for key in of_own_network.into_iter().filter(|key| self.joins(group) && config.at(key).is_set()) {
            refuse(&config.at(key), &format!("`{key}` for a container in its group's network"));
        }
        if self.joins(group) && self.extra_hosts.iter().any(|entry| entry.ends_with(":host-gateway")) {
            refuse(&config.at("extra_hosts"), "`host-gateway` for a container in its group's network");
        }
    }

    /// Whether the container joins the network namespace of a group that has this mode.
    pub fn joins(&self, group: NetworkMode) -> bool {
        group != NetworkMode::Host && self.network_mode.is_none()
    }

    /// Whether the Engine listens on the port for this task.
    pub fn publishes(&self, group: NetworkMode, port: &PortRequest, task: &TaskName) -> bool {
        let has_own_network = match self.network_mode.as_deref() {
            Some(mode) => !matches!(mode, "host" | "none") && !mode.starts_with("container:"),
            None => group == NetworkMode::Host,
        };
        has_own_network
            && port.task.as_ref().map_or_else(|| self.ports.contains(&port.label), |owner| owner == task)
    }
}
