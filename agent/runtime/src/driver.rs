//! The interface of a driver.
//!
//! A driver turns a task into a run of the supervisor's, in one of two ways. It says what the supervisor
//! is to fork. Or, if it is [external](DriverCapabilities::is_external), it has a run reserved, starts
//! the process itself, and names it. From there on every run is watched, signalled and ended alike.
//!
//! A driver keeps nothing that it could not find again after the agent's restart.

use std::sync::Arc;

use async_trait::async_trait;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::Task;
use taskward_model::lifecycle::{Alloc, Finish};
use taskward_supervisor::exec::Ends;
use taskward_supervisor::protocol::{Bind, ExternalProcess, Launch, Limits, RunId};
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
    /// As jobs name it.
    fn name(&self) -> &str;

    fn capabilities(&self) -> DriverCapabilities;

    /// It does not block.
    fn fingerprint(&self) -> Fingerprint {
        Fingerprint::Healthy
    }

    /// Runs for as long as the agent does, to keep the fingerprint current and to remove what earlier agents left.
    async fn monitor(&self) {}

    /// Whether this node would refuse the task, as far as its job shows. It does not block.
    fn admit(&self, task: &Task) -> Result<()>;

    /// Makes the mounts of the task's root. It comes before the templates, which may be written through them.
    async fn mount(&self, _context: &TaskContext) -> Result<Vec<Bind>> {
        Ok(Vec::new())
    }

    /// The last step before a run exists. Dropping the future abandons it, with nothing started.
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

    /// Completes what the kernel knows of the end of a reserved run. `wanted` turns false if it should hurry.
    async fn conclude(
        &self,
        _run: &RunId,
        finish: Finish,
        _boots: Boots,
        _wanted: watch::Receiver<bool>,
    ) -> Finish {
        finish
    }

    /// Carries on with the output of a reserved run, which nothing is relaying.
    fn recover(&self, _context: &TaskContext, _detachment: Detachment) {}

    /// Whether output that [`Driver::recover`] was asked for has yet to be handed over.
    fn is_recovering(&self, _run: &RunId) -> bool {
        false
    }

    /// The process of a reserved run has been started, or never will be.
    fn track(&self, _run: &RunId) {}

    /// The end of a reserved run is stored, so what the driver has of it may go.
    fn release_run(&self, _run: &RunId) {}

    /// The allocation has ended.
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

#[derive(Clone, Debug, PartialEq)]
pub enum Fingerprint {
    Healthy,
    /// It has worked on this node, and does not now, for this reason.
    Unhealthy(String),
    /// It is turned off or has never worked, for this reason.
    Undetected(String),
}

#[derive(Debug)]
pub enum Prepared {
    /// The supervisor is to fork this.
    Launch(Box<Launch>),
    /// The supervisor is to reserve a run with these limits. [`Driver::start`] follows.
    Reserve(Limits),
}

/// The boots that a run may be of. Run numbers can repeat after a power cut.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Boots {
    This,
    Any,
}

/// Why nothing relays a run's output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Detachment {
    /// Its connection broke.
    Cut,
    /// It was started without one.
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

    pub fn names(&self) -> Vec<&str> {
        self.all.iter().map(|driver| driver.name()).collect()
    }

    pub fn of(&self, task: &Task) -> Result<&Arc<dyn Driver>> {
        match task.driver.name() {
            // The job that stands in for a lost one names no driver.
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
        let task = alloc.task(name)?;
        Some(TaskContext {
            host: Arc::clone(&self.host),
            reporter: self.reporter.clone(),
            driver: self.capabilities(task),
            task: task.clone(),
            alloc: alloc.without_tasks(),
            has_artifacts: alloc.state.tasks.get(name)?.supplied.has_artifacts,
            name: name.clone(),
            run,
        })
    }

    /// That of the task's current run. `None` unless it is running.
    pub fn running_context(&self, alloc: &Alloc, name: &TaskName) -> Option<TaskContext> {
        self.context(alloc, name, alloc.state.tasks.get(name).filter(|task| task.is_running())?.run)
    }

    /// Starts a command in a running task, within the node's limits on such commands.
    pub async fn exec(&self, context: TaskContext, request: Request) -> Result<(Command, Ends), exec::Error> {
        let slot = Slot::take()?;
        request.command.first().ok_or(exec::Error::NoCommand)?;
        let driver = self.of(&context.task)?;
        let start = tokio::time::timeout(exec::START_TIMEOUT, driver.exec(context, request, slot));
        start.await.map_err(|_| exec::Error::Stalled)?
    }
}
