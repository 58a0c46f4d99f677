//! A task's driver, and its `config`.

use std::fmt;

use super::cursor::Cursor;
use super::docker::Docker;
use super::support::refuse;
use super::{CapabilityChange, Severity};

#[derive(Clone, Debug, PartialEq)]
pub enum DriverConfig {
    RawExec(Command),
    Exec(Command, CapabilityChange),
    Docker(Box<Docker>),
    /// A driver that is not built in. Its `config` is as the job wrote it.
    Other {
        name: String,
        config: serde_json::Value,
    },
}

/// The drivers that are built in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriverName {
    RawExec,
    Exec,
    Docker,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Command {
    pub command: String,
    pub args: Vec<String>,
    pub work_dir: Option<String>,
    pub oom_score_adj: Option<i16>,
    pub pids_limit: Option<u32>,
    pub denied_envvars: Vec<String>,
}

impl DriverName {
    pub const ALL: [Self; 3] = [Self::RawExec, Self::Exec, Self::Docker];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::RawExec => "raw_exec",
            Self::Exec => "exec",
            Self::Docker => "docker",
        }
    }
}

impl fmt::Display for DriverName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl DriverConfig {
    pub fn name(&self) -> &str {
        match self {
            Self::RawExec(_) => DriverName::RawExec.as_str(),
            Self::Exec(..) => DriverName::Exec.as_str(),
            Self::Docker(_) => DriverName::Docker.as_str(),
            Self::Other { name, .. } => name,
        }
    }

    pub fn is(&self, name: DriverName) -> bool {
        self.name() == name.as_str()
    }

    /// How an operator checks the daemon that starts the driver's processes, if it has one.
    pub fn daemon_check(&self) -> Option<&'static str> {
        self.is(DriverName::Docker).then_some("check the Engine with `docker info`")
    }

    /// Whether a process of this name listens on ports for the driver's tasks.
    pub fn is_port_proxy(&self, command: &str) -> bool {
        self.is(DriverName::Docker) && matches!(command, "docker-proxy" | "dockerd")
    }

    /// The port inside the task that the driver's own `port_map` gives for a label.
    pub fn mapped_port(&self, label: &str) -> Option<u16> {
        match self {
            Self::Docker(docker) => docker.settings.port_map.get(label).copied(),
            _ => None,
        }
    }

    pub(super) fn read(task: &Cursor<'_>) -> Self {
        let config = task.at("Config");
        let name = task.at("Driver").text();
        match name.as_deref() {
            Some("raw_exec") => return raw_exec(&config),
            Some("exec") => return exec(&config),
            Some("docker") => return Self::Docker(Box::new(Docker::read(&config))),
            Some(driver) => refuse(&task.at("Driver"), &format!("the {driver:?} driver")),
            None => task.report(
                Severity::Invalid,
                "this task has no driver",
                Some("set `driver` to \"docker\", \"exec\" or \"raw_exec\""),
            ),
        }
        Self::Other { name: name.unwrap_or_default(), config: config.value.clone() }
    }
}

const COMMAND: [&str; 5] = ["command", "args", "work_dir", "oom_score_adj", "pids_limit"];

fn raw_exec(config: &Cursor<'_>) -> DriverConfig {
    const OVERRIDES: [&str; 2] = ["cgroup_v1_override", "cgroup_v2_override"];
    config.check_keys("raw_exec", &[&COMMAND[..], &["denied_envvars"], &OVERRIDES].concat());
    for key in OVERRIDES.into_iter().filter(|key| config.at(key).is_set()) {
        refuse(&config.at(key), &format!("`{key}`: every run has a cgroup of its own"));
    }
    DriverConfig::RawExec(command(config, DriverName::RawExec))
}

fn exec(config: &Cursor<'_>) -> DriverConfig {
    config.check_keys("exec", &[&COMMAND[..], &["cap_add", "cap_drop", "pid_mode", "ipc_mode"]].concat());
    for key in ["pid_mode", "ipc_mode"] {
        match config.at(key).text().as_deref() {
            None | Some("private") => {}
            Some("host") => refuse(
                &config.at(key),
                &format!("`{key} = \"host\"` for exec, whose tasks always have namespaces of their own"),
            ),
            Some(_) => _ = config.at(key).invalid::<()>(format!("`{key}` must be \"private\" or \"host\"")),
        }
    }
    DriverConfig::Exec(command(config, DriverName::Exec), CapabilityChange::read(config))
}

fn command(config: &Cursor<'_>, driver: DriverName) -> Command {
    let work_dir = config.at("work_dir").text();
    if work_dir.as_ref().is_some_and(|path| !path.starts_with(['/', '$'])) {
        config.at("work_dir").invalid::<()>("`work_dir` must be an absolute path");
    }
    Command {
        command: config
            .at("command")
            .text()
            .or_else(|| config.invalid(format!("{driver} needs a `command`")))
            .unwrap_or_default(),
        args: config.at("args").texts(),
        work_dir,
        oom_score_adj: config.at("oom_score_adj").number("oom_score_adj", 0..=1000),
        pids_limit: config.at("pids_limit").number("pids_limit", 0..=1 << 22).filter(|&limit| limit > 0),
        denied_envvars: config.at("denied_envvars").texts(),
    }
}
