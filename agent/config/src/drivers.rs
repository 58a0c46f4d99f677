//! The drivers' settings, and their defaults.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use taskward_model::job::Capabilities;
use taskward_model::job::docker::Logging;

use crate::Ranges;

/// The ids that a driver's tasks may not run with.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Accounts {
    pub denied_host_uids: Ranges<u32>,
    /// Applies to every group of the task's user, not only the primary one.
    pub denied_host_gids: Ranges<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RawExec {
    pub enabled: bool,
    pub accounts: Accounts,
    /// Patterns of variables that are dropped from a task's environment, even if its job set them.
    pub denied_envvars: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exec {
    pub enabled: bool,
    pub accounts: Accounts,
    pub allow_caps: Capabilities,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Docker {
    pub enabled: bool,
    /// With `None`, the socket comes from `DOCKER_HOST`, or else is the default one.
    pub socket: Option<PathBuf>,
    pub allow_privileged: bool,
    pub allow_caps: Capabilities,
    pub allow_runtimes: Vec<String>,
    /// Patterns of the host's paths that `devices` may name.
    pub allow_devices: Vec<String>,
    /// Patterns of the `security_opt` values that may weaken a container's confinement.
    pub allow_security_opts: Vec<String>,
    /// The allowed patterns for `pid_mode` and similar options, keyed by the name without `_mode`.
    pub allowed_modes: BTreeMap<&'static str, Vec<String>>,
    /// Whether jobs may mount the host's paths and Docker's volumes.
    pub volumes_enabled: bool,
    pub selinux_label: Option<String>,
    /// A file like the Docker CLI's `config.json`.
    pub auth_config: Option<PathBuf>,
    /// What follows `docker-credential-` in a program's name.
    pub auth_helper: Option<String>,
    pub image_pull_timeout: Duration,
    pub pull_activity_timeout: Duration,
    /// How long an image that we pulled is kept unused. `None` is for ever.
    pub image_delay: Option<Duration>,
    pub pids_limit: Option<u32>,
    pub oom_score_adj: Option<u32>,
    /// Patterns of names such as `job_name`.
    pub extra_labels: Vec<String>,
    pub logging: Option<Logging>,
    pub collects_logs: bool,
}

/// The defaults of a standalone agent.
impl Default for RawExec {
    fn default() -> Self {
        Self { enabled: true, accounts: Accounts::default(), denied_envvars: Vec::new() }
    }
}

impl Default for Exec {
    fn default() -> Self {
        Self { enabled: true, accounts: Accounts::default(), allow_caps: Capabilities::DEFAULT }
    }
}

impl Default for Docker {
    fn default() -> Self {
        Self {
            enabled: true,
            socket: None,
            allow_privileged: false,
            allow_caps: Capabilities::DEFAULT,
            allow_runtimes: vec!["runc".into(), "nvidia".into()],
            allow_devices: Vec::new(),
            allow_security_opts: Vec::new(),
            allowed_modes: BTreeMap::new(),
            volumes_enabled: false,
            selinux_label: None,
            auth_config: None,
            auth_helper: None,
            image_pull_timeout: Duration::from_mins(5),
            pull_activity_timeout: Duration::from_mins(2),
            image_delay: Some(Duration::from_mins(3)),
            pids_limit: None,
            oom_score_adj: None,
            extra_labels: Vec::new(),
            logging: None,
            collects_logs: true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Qemu {
    pub enabled: bool,
    /// The host's directories in which a task's image may be.
    pub image_paths: Vec<PathBuf>,
    /// The flags that a task's `args` may have. An empty list allows all.
    pub args_allowlist: Vec<String>,
    /// An empty list allows all.
    pub emulators_allowlist: Vec<String>,
}

impl Default for Qemu {
    fn default() -> Self {
        Self {
            enabled: true,
            image_paths: Vec::new(),
            args_allowlist: Vec::new(),
            emulators_allowlist: Vec::new(),
        }
    }
}

/// The task drivers that are programs of their own.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plugins {
    /// Where they are, if not in `<data_dir>/plugins`.
    pub directory: Option<PathBuf>,
    /// By the name of each one's file. As in Nomad, a file that has no `plugin` block is not run.
    pub configured: BTreeMap<String, Plugin>,
    /// `driver.allowlist` and `driver.denylist`.
    pub allowed: Vec<String>,
    pub denied: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plugin {
    pub args: Vec<String>,
    /// Every single value in it is text, since only the plugin's schema has their types.
    pub config: serde_json::Value,
}

impl Plugins {
    pub fn directory(&self, data_dir: &Path) -> PathBuf {
        self.directory.clone().unwrap_or_else(|| data_dir.join("plugins"))
    }

    pub fn allows(&self, driver: &str) -> bool {
        let names_it = |list: &[String]| list.iter().any(|name| name == driver);
        (self.allowed.is_empty() || names_it(&self.allowed)) && !names_it(&self.denied)
    }
}
