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
//! container started and its output copied, for which see [`docker`].

pub mod account;
pub mod docker;
mod exec;
mod process;
mod raw_exec;
mod staging;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use taskward_model::environment::{self, Environment, Node, Surroundings, Variables};
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::{Capabilities, Driver, DriverName, Group, NetworkMode, Task, VolumeMount};
use taskward_model::lifecycle::{Alloc, Input, Wait};
use taskward_supervisor::protocol::{Launch, Limits, LogSpec, Request, RunId};
use taskward_sys::On;
use tokio::task::spawn_blocking;

pub use self::process::{DEFAULT_PATH, path};
use crate::daemon::Host;
use crate::reconciler::Handle;
use crate::supplies::{self, Shelf};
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
    Supply(String),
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
    pub fn may_pass(&self) -> bool {
        match self {
            Self::UserLookup(..)
            | Self::NoDescriptors(_)
            | Self::Supply(_)
            | Self::Network(_)
            | Self::System(_)
            | Self::Thread(_) => true,
            Self::Docker(error) => error.may_pass(),
            _ => false,
        }
    }

    fn capabilities(driver: DriverName, denied: Capabilities) -> Self {
        Self::Denied(driver, format!("have the capabilities {denied}; see the plugin's `allow_caps`"))
    }
}

/// One run of one task.
#[derive(Clone)]
pub struct Site {
    pub host: Arc<Host>,
    pub reconciler: Handle,
    pub alloc: Alloc,
    pub name: TaskName,
    pub task: Task,
    pub run: u32,
    pub has_artifacts: bool,
}

impl Site {
    pub fn id(&self) -> RunId {
        naming::run(self.alloc.state.id, &self.name, self.run)
    }

    /// Says what keeps the run from starting, or that nothing does any more.
    pub async fn report(&self, wait: Option<Wait>) {
        let (alloc, task, run) = (self.alloc.state.id, self.name.clone(), self.run);
        self.reconciler.call(move |reconciler| reconciler.waiting(alloc, task, run, wait)).await;
    }

    pub async fn tell(&self, input: Input) {
        let alloc = self.alloc.state.id;
        self.reconciler.call(move |reconciler| reconciler.step(alloc, input)).await;
    }

    fn network_mode(&self) -> NetworkMode {
        self.alloc.group().map(|group| group.network.mode).unwrap_or_default()
    }

    fn task_dir(&self) -> PathBuf {
        self.host.layout.allocs().join(allocdir::task(self.alloc.state.id, &self.name))
    }

    /// As the task sees it, but for what follows from its user or its image.
    pub fn environment<'a>(&self, node: &'a Node) -> Environment<'a> {
        let address = network::address(&self.host.layout, self.alloc.state.id);
        match self.task.driver.name() {
            DriverName::RawExec => self.outer_environment(node, node.inherited.clone()),
            DriverName::Exec => self.inner_environment(node, node.inherited.clone(), address),
            DriverName::Docker => self.inner_environment(node, Variables::new(), address),
        }
    }

    /// What `env` gives a template. What templates set is left out, or one could feed on itself.
    pub fn template_variables(&self) -> Variables {
        let (node, mut site) = (self.host.node(), self.clone());
        site.task.templates.clear();
        node.facts.clone().into_iter().chain(site.environment(&node).variables).collect()
    }

    /// With the host's own paths to the task's directories.
    pub fn outer_environment<'a>(&self, node: &'a Node, base: Variables) -> Environment<'a> {
        let (text, id) = (|path: PathBuf| path.to_string_lossy().into_owned(), self.alloc.state.id);
        let around = Surroundings {
            shared: text(self.host.layout.allocs().join(allocdir::shared(id))),
            local: text(self.task_dir().join("local")),
            secrets: text(self.task_dir().join("secrets")),
            base,
            address: network::address(&self.host.layout, id),
            supplied: Shelf::of(self).variables(self.task.supplies()),
        };
        Environment::new(&self.alloc, &self.name, &self.task, node, around)
    }

    /// For a task that has a root of its own.
    fn inner_environment<'a>(
        &self,
        node: &'a Node,
        base: Variables,
        address: Option<IpAddr>,
    ) -> Environment<'a> {
        let around = Surroundings {
            shared: "/alloc".into(),
            local: "/local".into(),
            secrets: "/secrets".into(),
            base,
            address,
            supplied: Shelf::of(self).variables(self.task.supplies()),
        };
        Environment::new(&self.alloc, &self.name, &self.task, node, around)
    }

    fn limits(&self, own_pids: Option<u32>) -> Limits {
        let (resources, mhz) = (&self.task.resources, self.host.node().mhz_a_core());
        let (memory_max, memory_reserved) = resources.memory();
        let tasks = self.alloc.group().into_iter().flat_map(|group| group.tasks.values());
        Limits {
            memory_max,
            memory_reserved,
            cpu_shares: resources.compute_mhz(mhz),
            group_cpu_shares: tasks.map(|task| task.resources.compute_mhz(mhz)).sum(),
            cpus: self.alloc.cpu_list(&self.name),
            pids: own_pids.or(pids_limit(&self.host, self.task.driver.name())),
        }
    }

    /// The host's path for each of the task's mounts, and whether it is read-only.
    fn volumes(&self) -> Result<Vec<(&VolumeMount, PathBuf, bool)>> {
        let mut volumes = Vec::new();
        for mount in &self.task.mounts {
            let (path, read_only) =
                host_volume(&self.host, self.alloc.group(), self.alloc.state.index, &mount.volume)?;
            volumes.push((
                mount,
                path.canonicalize().on("find the host volume", path)?,
                read_only || mount.read_only,
            ));
        }
        Ok(volumes)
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
            exec::capabilities(host, *change).and(check_pids(host, driver, command.pids_limit))
        }
        Driver::Docker(docker) => docker::admit(host, &docker.settings, None),
    }
}

/// Returns the request that makes the run. Dropping the future abandons it, with nothing started.
pub async fn prepare(site: Site) -> Result<Request> {
    admit(&site.host, &site.task)?;
    let address = network::ensure(&site.host, &site.alloc).await.map_err(Error::Network)?;
    artifacts::fetch(&site).await?;
    supplies::ready(&site).await?;
    if let Driver::Docker(config) = &site.task.driver {
        docker::prepare(&site, config, address).await?;
        // The Engine sets the rest on the container's own cgroup.
        let Limits { cpu_shares, group_cpu_shares, .. } = site.limits(None);
        let limits = Limits { cpu_shares, group_cpu_shares, ..Limits::default() };
        return Ok(Request::Reserve(site.id(), naming::tag(&site.alloc, &site.name), limits));
    }
    let launch = move || {
        let mut launch = beside(&site)?;
        match &mut launch.sandbox {
            Some(sandbox) => sandbox.binds.extend(exec::name_files(&site, address)?),
            None => raw_exec::find_program(&site, &mut launch)?,
        }
        Ok(Request::Start(site.id(), Box::new(launch)))
    };
    spawn_blocking(launch).await?
}

/// How a process of a task that is no container starts, with its command as written. It blocks.
pub fn beside(site: &Site) -> Result<Launch> {
    let address = network::address(&site.host.layout, site.alloc.state.id);
    match &site.task.driver {
        Driver::RawExec(command) => raw_exec::launch(site, command),
        Driver::Exec(command, change) => exec::launch(site, command, *change, address),
        Driver::Docker(_) => Err(Error::NoCommand),
    }
}

/// Whether [`release`] has anything to do for the group.
pub fn leaves_traces(group: &Group) -> bool {
    group.network.mode != NetworkMode::Host
        || group
            .tasks
            .values()
            .any(|task| task.driver.name() != DriverName::RawExec || task.supplies().next().is_some())
}

/// The allocations that [`release`] has yet to be called for, live ones included.
pub fn traces(host: &Host) -> BTreeSet<AllocId> {
    let entries = [host.layout.staging(), host.layout.networks(), host.layout.supplies()]
        .into_iter()
        .flat_map(std::fs::read_dir)
        .flatten()
        .flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Returns once no traffic is forwarded to an allocation that has ended.
pub async fn release(host: Arc<Host>, alloc: AllocId) {
    host.docker.images.release(alloc);
    Shelf::clear(&host.layout, alloc);
    let layout = host.layout.clone();
    spawn_blocking(move || staging::clear(&layout, alloc).unwrap_or_else(|error| tracing::warn!("{error}")));
    network::dismantle(&host, alloc).await;
}
