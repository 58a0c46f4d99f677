//! The drivers: what turns a task into a run of the supervisor's.
//!
//! A driver does three things, and holds nothing that a restart would miss.
//!
//! | | `raw_exec` and `exec` | `docker` |
//! |---|---|---|
//! | [`admit`] | the operator's rules | the same |
//! | [`prepare`] | says what the supervisor forks | has the image, and asks for a run to be reserved |
//! | [`release`] | files and the network | the same, and the image |
//!
//! From there on every run is watched, signalled and ended alike. A reserved run also needs its
//! container started and attached to, for which see [`docker`].

pub mod account;
mod context;
pub mod docker;
mod exec;
pub mod overlay;
mod process;
mod raw_exec;
mod staging;

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use taskward_model::environment::{self};
use taskward_model::ids::AllocId;
use taskward_model::job::{Capabilities, Driver, DriverName, Group, NetworkMode, Task};
use taskward_supervisor::protocol::{Launch, Limits, LogSpec, Request};
use tokio::task::spawn_blocking;

pub use self::context::TaskContext;
pub use self::process::{DEFAULT_PATH, is_executable, path};
use crate::host::Host;
use crate::supplies::{self, HookState};
use crate::{allocdir, artifacts, naming, network};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is turned off in this node's configuration")]
    Disabled(DriverName),
    #[error("unknown user {0:?}: this machine has no such account")]
    UnknownUser(String),
    #[error("look up the user {0:?}: {1}")]
    UserLookup(String, nix::Error),
    #[error("this node's configuration does not let {0} tasks {1}")]
    Denied(DriverName, String),
    #[error("command {0:?} not found: no such file in the task's directories or on its PATH")]
    NotFound(String),
    #[error("`work_dir` must be an absolute path, not {0:?}")]
    RelativeWorkDir(PathBuf),
    #[error(transparent)]
    Expand(#[from] environment::Error),
    #[error("the arguments and environment come to more than {} bytes", process::MAX_BYTES)]
    TooLarge,
    #[error("the job's record was lost; submit the job again")]
    NoCommand,
    #[error("this node has no host volume named {0:?}")]
    UnknownVolume(String),
    #[error("the host volume {0:?} is read-only, and the job's `volume` block does not say so")]
    ReadOnlyVolume(String),
    #[error(
        "the limit on open files has room for {0} tasks, and they are running; raise `ulimit -Hn` or LimitNOFILE="
    )]
    NoDescriptors(u64),
    #[error("{0}")]
    Hook(String),
    #[error("{0}")]
    BadArtifact(String),
    #[error("set up the group's network: {0:#}")]
    Network(anyhow::Error),
    #[error(transparent)]
    Docker(#[from] docker::Error),
    #[error(transparent)]
    System(#[from] taskward_sys::Error),
    #[error(transparent)]
    Thread(#[from] tokio::task::JoinError),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Whether a later start could succeed.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::UserLookup(..)
            | Self::NoDescriptors(_)
            | Self::Hook(_)
            | Self::Network(_)
            | Self::System(_)
            | Self::Thread(_) => true,
            Self::Docker(error) => error.is_retryable(),
            _ => false,
        }
    }

    fn capabilities(driver: DriverName, denied: Capabilities) -> Self {
        Self::Denied(driver, format!("have the capabilities {denied}; see the plugin's `allow_caps`"))
    }
}

pub fn log_spec(alloc: AllocId, task: &Task) -> Option<LogSpec> {
    let logs = task.logs?;
    Some(LogSpec {
        directory: allocdir::logs(alloc),
        max_files: logs.max_files,
        max_file_bytes: u64::from(logs.max_file_mb) << 20,
    })
}

fn pids_limit(host: &Host, driver: DriverName) -> Option<u32> {
    let own = host.config.docker.pids_limit.filter(|_| driver == DriverName::Docker);
    own.into_iter().chain(host.config.taskward.pids_limit).min()
}

fn check_pids(host: &Host, driver: DriverName, asked: Option<u32>) -> Result<()> {
    match asked.zip(pids_limit(host, driver)) {
        Some((asked, most)) if asked > most => {
            Err(Error::Denied(driver, format!("have a `pids_limit` above {most}")))
        }
        _ => Ok(()),
    }
}

/// The path of one of a group's volumes, and whether it is read-only.
pub fn host_volume<'a>(
    host: &'a Host,
    group: Option<&Group>,
    index: u32,
    name: &str,
) -> Result<(&'a Path, bool)> {
    let wanted =
        group.and_then(|group| group.volumes.get(name)).ok_or_else(|| Error::UnknownVolume(name.into()))?;
    let source = wanted.source(index);
    match host.config.client.host_volumes.get(&source) {
        None => Err(Error::UnknownVolume(source)),
        Some(volume) if volume.read_only && !wanted.read_only => Err(Error::ReadOnlyVolume(source)),
        Some(volume) => Ok((&volume.path, wanted.read_only)),
    }
}

/// Resolves `.` and `..` as text, from a directory.
pub fn clean(base: &Path, path: &str) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for part in base.join(path).components() {
        match part {
            Component::ParentDir => _ = cleaned.pop(),
            part => cleaned.push(part),
        }
    }
    cleaned
}

/// Whether this node would refuse the task, as far as its job shows. It does not block.
pub fn admit(host: &Host, task: &Task) -> Result<()> {
    let driver = task.driver.name();
    match &task.driver {
        _ if !host.config.is_enabled(driver) => Err(Error::Disabled(driver)),
        Driver::RawExec(command) => check_pids(host, driver, command.pids_limit),
        Driver::Exec(command, change) => {
            exec::capabilities(host, *change, false).and(check_pids(host, driver, command.pids_limit))
        }
        Driver::Docker(docker) => docker::admit(host, &docker.settings, None),
    }
}

/// Returns the request that makes the run. Dropping the future abandons it, with nothing started.
pub async fn prepare(context: TaskContext) -> Result<Request> {
    admit(&context.host, &context.task)?;
    let address = network::ensure(&context).await.map_err(Error::Network)?;
    artifacts::fetch(&context).await?;
    // Artifacts may add to a system directory, and templates are written through its overlay.
    let own = context.clone();
    let mounts = match context.task.driver.name() {
        DriverName::Exec => spawn_blocking(move || exec::mounts(&own, address)).await??,
        _ => Vec::new(),
    };
    supplies::ready(&context).await?;
    if let Driver::Docker(config) = &context.task.driver {
        docker::prepare(&context, config, address).await?;
        // The Engine sets the rest on the container's own cgroup.
        let Limits { cpu_shares, group_cpu_shares, .. } = context.limits(None);
        let limits = Limits { cpu_shares, group_cpu_shares, ..Limits::default() };
        return Ok(Request::Reserve(context.id(), naming::tag(&context.alloc, &context.name), limits));
    }
    let launch = move || {
        let mut launch = launch_spec(&context)?;
        match &mut launch.sandbox {
            Some(sandbox) => sandbox.binds = mounts,
            None => raw_exec::find_program(&context, &mut launch)?,
        }
        Ok(Request::Start(context.id(), Box::new(launch)))
    };
    spawn_blocking(launch).await?
}

/// How a process of a task that is no container starts, with its command as written. It blocks.
pub fn launch_spec(context: &TaskContext) -> Result<Launch> {
    let address = network::address(&context.host.layout, context.alloc.state.id);
    match &context.task.driver {
        Driver::RawExec(command) => raw_exec::launch(context, command),
        Driver::Exec(command, change) => exec::launch(context, command, *change, address),
        Driver::Docker(_) => Err(Error::NoCommand),
    }
}

/// Whether [`release`] has anything to do for the group.
pub fn leaves_traces(group: &Group) -> bool {
    group.network.mode != NetworkMode::Host
        || group
            .tasks
            .values()
            .any(|task| task.driver.name() != DriverName::RawExec || task.hooks().next().is_some())
}

/// The allocations that [`release`] has yet to be called for, live ones included.
pub fn traces(host: &Host) -> BTreeSet<AllocId> {
    let entries = [
        host.layout.staging(),
        host.layout.networks(),
        host.layout.hook_state(),
        host.layout.template_sources(),
    ]
    .into_iter()
    .flat_map(std::fs::read_dir)
    .flatten()
    .flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Returns once no traffic is forwarded to an allocation that has ended.
pub async fn release(host: Arc<Host>, alloc: AllocId) {
    host.docker.images.release(alloc);
    HookState::clear(&host.layout, alloc);
    let layout = host.layout.clone();
    spawn_blocking(move || {
        staging::clear(&layout, alloc).unwrap_or_else(|error| tracing::warn!("{error}"));
        supplies::forget_sources(&layout, alloc);
    });
    network::dismantle(&host, alloc).await;
}
