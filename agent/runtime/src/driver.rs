//! The interface of a driver.
//!
//! A driver turns a task into a supervised run, in one of two ways. It says what the supervisor is to fork. Or, if it
//! is [external](DriverCapabilities::is_external), it has a run reserved, starts the process itself, and tells the
//! supervisor which process it is. From there on every run is watched, signalled and ended alike.
//!
//! A driver keeps nothing that it could not find again after the agent's restart.

use std::collections::BTreeSet;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::{Job, Signal, Task};
use taskward_model::lifecycle::{Alloc, Finish};
use taskward_supervisor::exec::Ends;
use taskward_supervisor::protocol::{Bind, ExternalProcess, Launch, Limits, LogSpec, RunId};
use taskward_sys::controllers::Memory;
use tokio::sync::watch;

use crate::capabilities::DriverCapabilities;
use crate::context::TaskContext;
use crate::error::{Result, StartError};
use crate::exec::wire::Request;
use crate::exec::{self, Command, Slot};
use crate::host::Host;
use crate::report::Reporter;

#[async_trait]
pub trait Driver: Send + Sync {
    /// The driver's name in job specifications.
    fn name(&self) -> &str;

    fn capabilities(&self) -> DriverCapabilities;

    /// The driver's current health. This must not block.
    fn fingerprint(&self) -> Fingerprint {
        Fingerprint::Healthy
    }

    /// Returns once the driver has found out what it can do. A driver that no job uses may put that off until then.
    async fn detect(&self) {}

    /// Runs for as long as the agent does, to keep the fingerprint current and to remove what earlier agents left.
    async fn monitor(&self) {}

    /// Fails if the job alone shows that this node would refuse the task. This must not block.
    fn admit(&self, task: &Task) -> Result<()>;

    /// Makes the mounts of the task's root. It comes before the templates, which may be written through them.
    async fn mount(&self, _context: &TaskContext) -> Result<Vec<Bind>> {
        Ok(Vec::new())
    }

    /// Prepares a run, as the last step before it exists. Dropping the future cancels this, with nothing started.
    async fn prepare(&self, context: &TaskContext, mounts: Vec<Bind>) -> Result<Prepared>;

    /// Starts the process of a reserved run, or finds the one that an earlier agent started. While `wanted` is
    /// false it starts none, and returns `None` if there is none.
    async fn start(
        &self,
        _context: &TaskContext,
        _wanted: watch::Receiver<bool>,
    ) -> Result<Option<ExternalProcess>> {
        let message = format!("the {} driver reserved a run, and cannot start one", self.name());
        Err(StartError::Driver { message, is_retryable: false })
    }

    /// The driver's own way to ask the task to stop, if it has one. The run is killed after the timeout in any case.
    fn stop(&self, _context: &TaskContext, _timeout: Duration) -> Option<Delivery> {
        None
    }

    /// The driver's own way to signal the task, if it has one.
    fn signal(&self, _context: &TaskContext, _signal: Signal) -> Option<Delivery> {
        None
    }

    /// The resource usage of a run whose process cannot be watched.
    async fn usage(&self, _run: &RunId) -> Option<Usage> {
        None
    }

    /// Adds what the driver knows to the kernel's record of a reserved run's exit. `wanted` turns false if the driver
    /// should hurry.
    async fn conclude(
        &self,
        _run: &RunId,
        finish: Finish,
        _boots: Boots,
        _wanted: watch::Receiver<bool>,
    ) -> Finish {
        finish
    }

    /// Resumes the output of a reserved run that nothing is relaying.
    fn recover(&self, _context: &TaskContext, _detachment: Detachment) {}

    /// Whether output that [`Driver::recover`] was asked for has yet to be handed over.
    fn is_recovering(&self, _run: &RunId) -> bool {
        false
    }

    /// Called once the process of a reserved run has been started, or never will be.
    fn track(&self, _run: &RunId) {}

    /// Called once the end of a reserved run is stored, so that the driver can remove what it kept.
    fn release_run(&self, _run: &RunId) {}

    /// Called once the allocation has ended.
    fn release(&self, _alloc: AllocId) {}

    /// Starts a command in a running task.
    async fn exec(
        &self,
        _context: TaskContext,
        _request: Request,
        _slot: Slot,
    ) -> Result<(Command, Ends), exec::Error> {
        Err(exec::Error::NotStarted(format!("the {} driver cannot run a command in a task", self.name())))
    }
}

/// Does nothing until it is awaited, and returns whether it has reached the task. If not, the task gets a plain signal.
pub type Delivery = Pin<Box<dyn Future<Output = bool> + Send>>;

pub struct Usage {
    pub user_percent: f64,
    pub system_percent: f64,
    pub memory: Memory,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fingerprint {
    Healthy,
    /// The driver has worked on this node, but is failing now for this reason.
    Unhealthy(String),
    /// The driver is turned off or has never worked, for this reason.
    Undetected(String),
    /// The driver has yet to find out.
    Pending,
}

#[derive(Debug)]
pub enum Prepared {
    /// The supervisor is to fork this.
    Launch(Box<Launch>),
    /// The supervisor is to reserve a run with these limits, and pipes if it has logs. [`Driver::start`] follows.
    Reserve(Limits, Option<LogSpec>),
}

/// Which boots a run may belong to. Run numbers can repeat after a power cut.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Boots {
    This,
    Any,
}

/// Why nothing relays a run's output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Detachment {
    /// The output connection broke.
    Cut,
    /// The run was started without an output connection.
    NeverAttached,
    Reboot,
}

/// The node's drivers.
#[derive(Clone)]
pub struct Drivers {
    host: Arc<Host>,
    reporter: Reporter,
    all: Arc<[Arc<dyn Driver>]>,
}

impl Drivers {
    pub fn new(host: Arc<Host>, reporter: Reporter, all: Vec<Arc<dyn Driver>>) -> Self {
        Self { host, reporter, all: all.into() }
    }

    pub fn all(&self) -> &[Arc<dyn Driver>] {
        &self.all
    }

    /// Gives the drivers that a job may need some time to find out what they can do.
    pub async fn detect_for(&self, job: &Job) {
        const TIME_LIMIT: Duration = Duration::from_secs(10);
        let names: BTreeSet<&str> =
            job.groups.iter().flat_map(|group| group.tasks.values()).map(|task| task.driver.name()).collect();
        // A plugin's name is certain only once it has answered.
        let has_unknown = names.iter().any(|name| self.all.iter().all(|driver| driver.name() != *name));
        let is_needed = |driver: &&Arc<dyn Driver>| {
            names.contains(driver.name()) || (has_unknown && driver.capabilities().is_external)
        };
        let detect = async {
            for driver in self.all.iter().filter(is_needed) {
                driver.detect().await;
            }
        };
        let _ = tokio::time::timeout(TIME_LIMIT, detect).await;
    }

    pub fn of(&self, task: &Task) -> Result<&Arc<dyn Driver>> {
        match task.driver.name() {
            // The placeholder for a lost job names no driver.
            "" => Err(StartError::LostJob),
            name => self
                .all
                .iter()
                .find(|it| it.name() == name)
                .ok_or_else(|| StartError::UnknownDriver(name.into())),
        }
    }

    pub fn capabilities(&self, task: &Task) -> DriverCapabilities {
        self.of(task).map(|driver| driver.capabilities()).unwrap_or_default()
    }

    /// `None` if the allocation has no such task.
    pub fn context(&self, alloc: &Alloc, name: &TaskName, run: u32) -> Option<TaskContext> {
        let task = alloc.group()?.tasks.get(name)?;
        Some(TaskContext {
            host: Arc::clone(&self.host),
            reporter: self.reporter.clone(),
            driver: self.capabilities(task),
            task: Arc::clone(task),
            alloc: alloc.without_tasks(),
            has_artifacts: alloc.state.tasks.get(name)?.hook_outputs.has_artifacts,
            name: name.clone(),
            run,
        })
    }

    /// The context of the task's current run, or `None` if the task is not running.
    pub fn running_context(&self, alloc: &Alloc, name: &TaskName) -> Option<TaskContext> {
        self.context(alloc, name, alloc.state.tasks.get(name).filter(|task| task.is_running())?.run)
    }

    /// Starts a command in a running task.
    pub async fn exec(
        &self,
        context: TaskContext,
        request: Request,
        slot: Slot,
    ) -> Result<(Command, Ends), exec::Error> {
        request.command.first().ok_or(exec::Error::NoCommand)?;
        let driver = self.of(&context.task)?;
        let start = tokio::time::timeout(exec::START_TIMEOUT, driver.exec(context, request, slot));
        start.await.map_err(|_| exec::Error::Stalled)?
    }
}
