//! The `docker` driver.
//!
//! The Engine starts a container and passes on its output. The kernel does the rest: once started, a container is a run
//! like any other, whose state, signals and end need no Engine.
//!
//! | Module | Concern |
//! |---|---|
//! | `engine` | calls to the Engine, and its health |
//! | `policy` | what the operator allows |
//! | `images`, `auth` | pulls, their credentials, and the removal of what we pulled |
//! | `body`, `mounts` | the request that creates a task's container |
//! | `boot`, `anchor` | the start of a container, in the group's network namespace if it has one |
//! | `entrypoint` | how secrets reach it without lying on the Engine's disk |
//! | `attach`, `backfill` | the connection to its output, and what was printed while there was none |
//! | `monitor`, `end`, `program` | the rest of its life, and the Engine's report of its exit |
//! | `sweep` | containers that an earlier agent left |
//! | `command` | `exec` |

mod anchor;
mod attach;
mod auth;
mod backfill;
mod body;
mod boot;
mod command;
mod end;
mod engine;
mod entrypoint;
mod images;
mod monitor;
mod mounts;
mod policy;
mod program;
mod sweep;

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use taskward_config::Config;
use taskward_model::environment::Variables;
use taskward_model::ids::AllocId;
use taskward_model::job::docker::{self, Image, Settings};
use taskward_model::job::{DriverConfig, DriverName, Task};
use taskward_model::lifecycle::{Awaited, Finish, Wait};
use taskward_runtime::capabilities::{DriverCapabilities, Isolation};
use taskward_runtime::context::TaskContext;
use taskward_runtime::driver::{Boots, Detachment, Driver, Fingerprint, Prepared};
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::exec::wire::Request;
use taskward_runtime::exec::{self, Command, Slot};
use taskward_runtime::host::Host;
use taskward_runtime::report::Reporter;
use taskward_supervisor::exec::Ends;
use taskward_supervisor::protocol::{Bind, ExternalProcess, Limits, RunId};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

pub use self::engine::{Engine, Health};
pub use self::sweep::remove_all;

/// How long a start waits for an Engine that does not answer, or is slow.
const ENGINE_TIMEOUT: Duration = Duration::from_mins(2);
/// After this long, a slow start is reported as waiting.
const SLOW: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] docker::Error),
    #[error("{operation}: {message}")]
    Refused { operation: String, status: u16, message: String },
    #[error("pull the image {0}: {1}")]
    Pull(Image, String),
    #[error("find the credentials for {0}: {1:#}")]
    Credentials(Image, anyhow::Error),
    #[error("{0}")]
    Fatal(String),
    #[error("{0}")]
    Retryable(String),
}

impl Error {
    pub fn is_retryable(&self) -> bool {
        match self {
            // Most statuses below 500 mean that the request itself is wrong.
            Self::Refused { status, .. } => *status >= 500 || matches!(status, 404 | 409),
            Self::Pull(..) | Self::Credentials(..) | Self::Retryable(_) => true,
            Self::Config(_) | Self::Fatal(_) => false,
        }
    }

    fn is(&self, wanted: u16) -> bool {
        matches!(self, Self::Refused { status, .. } if *status == wanted)
    }
}

impl From<Error> for StartError {
    fn from(error: Error) -> Self {
        Self::Driver { is_retryable: error.is_retryable(), message: error.to_string() }
    }
}

pub struct DockerDriver(Arc<Docker>);

/// The driver's shared state. All of it can be rebuilt from the Engine and the supervisor.
struct Docker {
    host: Arc<Host>,
    reporter: Reporter,
    engine: Engine,
    images: images::Images,
    monitors: monitor::Monitors,
    /// Asks for the next sweep to come early.
    sweep_soon: Notify,
}

/// One run of a task of this driver.
#[derive(Clone)]
struct DockerTask {
    context: TaskContext,
    docker: Arc<Docker>,
}

impl Deref for DockerTask {
    type Target = TaskContext;

    fn deref(&self) -> &TaskContext {
        &self.context
    }
}

impl DockerDriver {
    pub fn new(host: Arc<Host>, reporter: Reporter) -> Self {
        let engine = Engine::new(socket(&host.config), host.layout.instance(), host.boot_id.clone());
        let images = images::Images::load(&host.layout);
        Self(Arc::new(Docker {
            host,
            reporter,
            engine,
            images,
            monitors: Default::default(),
            sweep_soon: Notify::new(),
        }))
    }

    fn task(&self, context: &TaskContext) -> DockerTask {
        DockerTask { context: context.clone(), docker: Arc::clone(&self.0) }
    }
}

#[async_trait]
impl Driver for DockerDriver {
    fn name(&self) -> &str {
        DriverName::Docker.as_str()
    }

    fn capabilities(&self) -> DriverCapabilities {
        DriverCapabilities { isolation: Isolation::Image, default_user: None, is_external: true }
    }

    fn fingerprint(&self) -> Fingerprint {
        let has_answered = self.0.host.node().facts.contains_key("attr.driver.docker");
        match self.0.engine.health() {
            _ if !self.0.host.config.docker.enabled => Fingerprint::Undetected("disabled".into()),
            Health::Down(cause) if has_answered => Fingerprint::Unhealthy(cause),
            Health::Down(cause) => Fingerprint::Undetected(cause),
            _ if has_answered => Fingerprint::Healthy,
            _ => Fingerprint::Pending,
        }
    }

    async fn monitor(&self) {
        sweep::run(&self.0).await;
    }

    fn admit(&self, task: &Task) -> Result<()> {
        admit(&self.0.host.config, task)
    }

    async fn prepare(&self, context: &TaskContext, _mounts: Vec<Bind>) -> Result<Prepared> {
        pull_images(&self.task(context)).await?;
        // The Engine sets the rest on the container's own cgroup.
        let Limits { cpu_shares, group_cpu_shares, .. } = context.limits(None);
        Ok(Prepared::Reserve(Limits { cpu_shares, group_cpu_shares, ..Limits::default() }, None))
    }

    async fn start(
        &self,
        context: &TaskContext,
        wanted: watch::Receiver<bool>,
    ) -> Result<Option<ExternalProcess>> {
        let (task, _interest) = (self.task(context), self.0.engine.interest());
        report_while(&task, "start the container", boot::start_or_find(&task, wanted)).await
    }

    async fn conclude(
        &self,
        run: &RunId,
        finish: Finish,
        boots: Boots,
        wanted: watch::Receiver<bool>,
    ) -> Finish {
        end::conclude(&self.0, run, boots, finish, wanted).await
    }

    fn recover(&self, context: &TaskContext, detachment: Detachment) {
        if let Some(logs) = attach::log_spec(&context.host, context.alloc.state.id, &context.task) {
            monitor::reattach(&self.0, &context.id(), logs, detachment);
        }
    }

    fn is_recovering(&self, run: &RunId) -> bool {
        monitor::is_reattaching(&self.0, run)
    }

    fn track(&self, run: &RunId) {
        monitor::track(&self.0, run);
    }

    fn release_run(&self, run: &RunId) {
        monitor::release(&self.0, run);
    }

    fn release(&self, alloc: AllocId) {
        self.0.images.release(alloc);
    }

    async fn exec(
        &self,
        context: TaskContext,
        request: Request,
        slot: Slot,
    ) -> Result<(Command, Ends), exec::Error> {
        let task = self.task(&context);
        // Spawned because the Engine starts the command even if our client has gone, and it must then be killed.
        let started = tokio::spawn(async move {
            let (session, remote, ends) = command::start(&task, request).await?;
            anyhow::Ok((Command::new(session, Some(remote), slot), ends))
        });
        started
            .await
            .map_err(std::io::Error::from)?
            .map_err(|error| exec::Error::NotStarted(format!("{error:#}")))
    }
}

pub fn admit(node: &Config, task: &Task) -> Result<()> {
    match node.docker.enabled {
        true => policy::admit(node, &config(task)?.settings, None),
        false => Err(StartError::Disabled(DriverName::Docker.to_string())),
    }
}

fn config(task: &Task) -> Result<&docker::Docker> {
    match &task.driver {
        DriverConfig::Docker(config) => Ok(config),
        other => Err(StartError::UnknownDriver(other.name().into())),
    }
}

/// The Engine's socket, from the configuration or else the environment.
pub fn socket(config: &Config) -> std::path::PathBuf {
    engine::socket(&config.docker)
}

/// The task's settings and variables, with references filled in, if the operator allows them.
fn settings(
    context: &DockerTask,
    config: &docker::Docker,
    address: Option<IpAddr>,
) -> Result<(Settings, Variables)> {
    let node = context.host.node();
    let environment = context.inner_environment(&node, Default::default(), address);
    let settings = config.expand(&|text| environment.expand_config(text)).map_err(Error::from)?;
    policy::admit(&context.host.config, &settings, Some(context))?;
    environment.check()?;
    Ok((settings, environment.variables))
}

/// Gets the images that the start will need.
async fn pull_images(context: &DockerTask) -> Result<()> {
    let (settings, _) = settings(context, config(&context.task)?, context.address())?;
    let _interest = context.docker.engine.interest();
    sweep::note_engine(&context.docker).await?;
    images::ensure(context, &settings).await?;
    if settings.joins(context.network_mode()) {
        report_while(context, "import an image", anchor::ensure_image(context)).await?;
    }
    Ok(())
}

/// Runs work that needs the Engine, and reports a wait if the Engine is down or slow.
async fn report_while<T>(context: &DockerTask, action: &str, work: impl Future<Output = T>) -> T {
    let (began, mut noted) = (Instant::now(), None);
    let note = async {
        loop {
            sleep(Duration::from_millis(500)).await;
            let text = match context.docker.engine.health() {
                Health::Down(cause) => Some(format!("Waiting for the Docker Engine, because {cause}")),
                _ => (began.elapsed() > SLOW).then(|| format!("Waiting for the Docker Engine to {action}")),
            };
            if let Some(text) = text.filter(|text| noted.as_ref() != Some(text)) {
                noted = Some(text.clone());
                context
                    .report_wait(Some(Wait { subject: Awaited::Driver, text, time_limit: ENGINE_TIMEOUT }))
                    .await;
            }
        }
    };
    tokio::select! {
        done = work => done,
        never = note => never,
    }
}
