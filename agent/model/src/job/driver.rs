//! A task's driver, and its `config`.

use std::fmt;

use super::cursor::Cursor;
use super::docker::Docker;
use super::qemu::Qemu;
use super::support::refuse;
use super::{CapabilityChange, Severity};

#[derive(Clone, Debug, PartialEq)]
pub enum DriverConfig {
    RawExec(Command),
    Exec(Command, CapabilityChange),
    Docker(Box<Docker>),
    /// The command is `java`, with the arguments that the options stand for.
    Java(Command, CapabilityChange),
    Qemu(Box<Qemu>),
    /// A plugin's driver. Its `config` is as the job wrote it.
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
    Java,
    Qemu,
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
    pub const ALL: [Self; 5] = [Self::RawExec, Self::Exec, Self::Docker, Self::Java, Self::Qemu];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::RawExec => "raw_exec",
            Self::Exec => "exec",
            Self::Docker => "docker",
            Self::Java => "java",
            Self::Qemu => "qemu",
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
            Self::Java(..) => DriverName::Java.as_str(),
            Self::Qemu(_) => DriverName::Qemu.as_str(),
            Self::Other { name, .. } => name,
        }
    }

    pub fn is(&self, name: DriverName) -> bool {
        self.name() == name.as_str()
    }

    /// Whether the task runs in the sandbox of `exec`.
    pub fn is_sandboxed(&self) -> bool {
        matches!(self, Self::Exec(..) | Self::Java(..) | Self::Qemu(_))
    }

    /// How an operator checks the daemon that starts the driver's processes, if it has one.
    pub fn daemon_check(&self) -> Option<&'static str> {
        match self {
            Self::Docker(_) => Some("check the Engine with `docker info`"),
            Self::Other { name, .. } if !name.is_empty() => Some("look for its plugin in the agent's log"),
            _ => None,
        }
    }

    /// Whether a process of this name listens on ports for the driver's tasks.
    pub fn is_port_proxy(&self, command: &str) -> bool {
        match self {
            Self::Docker(_) => matches!(command, "docker-proxy" | "dockerd"),
            Self::Other { .. } => {
                matches!(command, "conmon" | "podman" | "rootlessport" | "slirp4netns" | "pasta")
            }
            _ => false,
        }
    }

    /// The port inside the task that the driver's own `port_map` gives for a label.
    pub fn mapped_port(&self, label: &str) -> Option<u16> {
        match self {
            Self::Docker(docker) => docker.settings.port_map.get(label).copied(),
            Self::Qemu(qemu) => qemu.port_map.get(label).copied(),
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
            Some("java") => return java(&config),
            Some("qemu") => return Self::Qemu(Box::new(Qemu::read(&config))),
            Some(_) => {}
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

const SANDBOX: [&str; 4] = ["cap_add", "cap_drop", "pid_mode", "ipc_mode"];

fn exec(config: &Cursor<'_>) -> DriverConfig {
    config.check_keys("exec", &[&COMMAND[..], &SANDBOX].concat());
    check_namespaces(config, DriverName::Exec);
    DriverConfig::Exec(command(config, DriverName::Exec), CapabilityChange::read(config))
}

fn java(config: &Cursor<'_>) -> DriverConfig {
    config.check_keys(
        "java",
        &[&["jar_path", "class", "class_path", "jvm_options"], &COMMAND[1..], &SANDBOX].concat(),
    );
    check_namespaces(config, DriverName::Java);
    let [class_path, jar, class] = ["class_path", "jar_path", "class"].map(|key| config.at(key).text());
    if jar.is_none() && class.is_none() {
        config.invalid::<()>("java needs a `jar_path` or a `class`");
    }
    let mut args = config.at("jvm_options").texts();
    for (flag, path) in [("-cp", class_path), ("-jar", jar)] {
        args.extend(path.into_iter().flat_map(|path| [flag.into(), path]));
    }
    args.extend(class.into_iter().chain(config.at("args").texts()));
    DriverConfig::Java(
        Command { command: "java".into(), args, ..process(config) },
        CapabilityChange::read(config),
    )
}

fn check_namespaces(config: &Cursor<'_>, driver: DriverName) {
    for key in ["pid_mode", "ipc_mode"] {
        match config.at(key).text().as_deref() {
            None | Some("private") => {}
            Some("host") => refuse(
                &config.at(key),
                &format!("`{key} = \"host\"` for {driver}, whose tasks always have namespaces of their own"),
            ),
            Some(_) => _ = config.at(key).invalid::<()>(format!("`{key}` must be \"private\" or \"host\"")),
        }
    }
}

fn command(config: &Cursor<'_>, driver: DriverName) -> Command {
    let command =
        config.at("command").text().or_else(|| config.invalid(format!("{driver} needs a `command`")));
    Command { command: command.unwrap_or_default(), args: config.at("args").texts(), ..process(config) }
}

/// The settings that are not part of the command line.
fn process(config: &Cursor<'_>) -> Command {
    let work_dir = config.at("work_dir").text();
    if work_dir.as_ref().is_some_and(|path| !path.starts_with(['/', '$'])) {
        config.at("work_dir").invalid::<()>("`work_dir` must be an absolute path");
    }
    Command {
        work_dir,
        oom_score_adj: config.at("oom_score_adj").number("oom_score_adj", 0..=1000),
        pids_limit: config.at("pids_limit").number("pids_limit", 0..=1 << 22).filter(|&limit| limit > 0),
        denied_envvars: config.at("denied_envvars").texts(),
        ..Command::default()
    }
}
