//! Runs a command beside a task.

pub mod relay;
pub mod script;
pub mod wire;

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use crate::exec::wire::Request;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::DriverName;
use taskward_supervisor::exec::{self, Ends, Gate, Progress, Session};
use taskward_supervisor::protocol::Launch;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;

use crate::drivers::docker::command::Remote;
use crate::drivers::{self, TaskContext, docker};
use crate::reconciler::Handle;

/// An upgraded connection no longer counts as an API client, so these have a limit of their own.
const MAX_COMMANDS: usize = 64;
static PLACES: Semaphore = Semaphore::const_new(MAX_COMMANDS);
const START_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the command is empty")]
    NoCommand,
    #[error("task {1:?} of allocation {0} is not running; `taskward why {0}` says why")]
    NotRunning(AllocId, String),
    #[error("command {0:?} not found: no such file, and none on the task's PATH")]
    NotFound(String),
    #[error("{0}")]
    NotStarted(String),
    #[error(
        "the command did not start within {START_TIMEOUT:?}; its filesystem or the Docker Engine may be stalled"
    )]
    Stalled,
    #[error("{MAX_COMMANDS} commands are running on this node already; end one")]
    Busy,
    #[error(transparent)]
    Driver(#[from] drivers::Error),
    #[error(transparent)]
    System(#[from] taskward_sys::Error),
    #[error("watch the command: {0}")]
    Watch(#[from] std::io::Error),
}

/// Kills the command's session when dropped, which covers every way for a client to go.
pub struct Command {
    session: Option<(Session, SemaphorePermit<'static>)>,
    /// Set if the Engine started it.
    remote: Option<Remote>,
}

impl Drop for Command {
    fn drop(&mut self) {
        let (Some((session, place)), Ok(runtime)) =
            (self.session.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        runtime.spawn_blocking(move || {
            if let Err(error) = session.kill() {
                tracing::warn!("end a command of exec: {error}");
            }
            drop(place);
        });
    }
}

impl Command {
    /// Waits for the exit.
    async fn exit_code(&mut self) -> std::io::Result<Option<u8>> {
        match (&mut self.remote, &self.session) {
            (Some(remote), _) => (&mut remote.exit)
                .await
                .map(Some)
                .map_err(|_| std::io::Error::other("the Engine did not tell its exit")),
            (None, Some((session, _))) => {
                let _ =
                    register(session.leader().try_clone_to_owned()?, Interest::READABLE)?.readable().await?;
                Ok(session.exit_code())
            }
            (None, None) => Ok(None),
        }
    }
}

pub async fn start(reconciler: &Handle, id: AllocId, request: Request) -> Result<(Command, Ends), Error> {
    let place = PLACES.try_acquire().map_err(|_| Error::Busy)?;
    request.command.first().ok_or(Error::NoCommand)?;
    let name = TaskName(request.task.clone());
    let context = reconciler.call(move |reconciler| reconciler.running_task(id, &name)).await.flatten();
    let context = context.ok_or_else(|| Error::NotRunning(id, request.task.clone()))?;
    let start = async {
        if context.task.driver.name() == DriverName::Docker {
            // The Engine starts it even if our client has gone meanwhile, and it must then be killed.
            let started = tokio::spawn(async move {
                let (session, remote, ends) = docker::command::start(&context, request).await?;
                anyhow::Ok((
                    Command { session: session.map(|session| (session, place)), remote: Some(remote) },
                    ends,
                ))
            });
            return started
                .await
                .map_err(std::io::Error::from)?
                .map_err(|error| Error::NotStarted(format!("{error:#}")));
        }
        let (session, gate, ends) =
            spawn_blocking(move || fork(&context, request)).await.map_err(std::io::Error::from)??;
        // Until here, dropping the gate has been enough to send the child away.
        let command = Command { session: Some((session, place)), remote: None };
        pass(gate).await.map(|()| (command, ends))
    };
    tokio::time::timeout(START_TIMEOUT, start).await.map_err(|_| Error::Stalled)?
}

/// Blocks, on the user database and on the filesystems of the path.
fn fork(context: &TaskContext, request: Request) -> Result<(Session, Gate, Ends), Error> {
    let (id, command) = (context.alloc.state.id, request.command.first().ok_or(Error::NoCommand)?);
    let mut launch = drivers::launch_spec(context)?;
    // In a sandbox only the child can see what there is.
    match launch.sandbox {
        Some(_) if command.contains('/') => {
            (launch.program, launch.search) = (command.into(), vec![launch.directory.clone()])
        }
        Some(_) => (launch.program, launch.search) = (command.into(), drivers::path(&launch).collect()),
        None => launch.program = find(command, &launch)?,
    }
    launch.arguments = request.command;

    let size = request.terminal.as_ref().map(|terminal| terminal.size);
    if let Some(term) = request.terminal.and_then(|terminal| terminal.name) {
        launch.environment.retain(|(name, _)| name != "TERM");
        launch.environment.push(("TERM".into(), term));
    }
    let forked = exec::fork(
        &launch,
        size,
        &context.host.cgroup(id, &context.name, context.run),
        &context.host.controllers,
    )?;
    forked.ok_or(Error::NotRunning(id, request.task))
}

/// As a shell in the task's working directory would.
fn find(command: &str, launch: &Launch) -> Result<PathBuf, Error> {
    let found = if command.contains('/') {
        Some(launch.directory.join(command)).filter(|file| file.exists())
    } else {
        drivers::path(launch)
            .map(|directory| launch.directory.join(directory).join(command))
            .find(|file| drivers::is_executable(file))
    };
    found.ok_or_else(|| Error::NotFound(command.to_owned()))
}

/// Lets the child go, and waits until it has reached its program.
async fn pass(gate: Gate) -> Result<(), Error> {
    let watched = register(gate.as_fd().try_clone_to_owned()?, Interest::READABLE)?;
    gate.open();
    loop {
        let mut ready = watched.readable().await?;
        match gate.progress() {
            Progress::Pending | Progress::Forked(_) => ready.clear_ready(),
            Progress::Passed => return Ok(()),
            Progress::Failed(cause, _) => return Err(Error::NotStarted(cause)),
        }
    }
}

pub fn register(fd: OwnedFd, interest: Interest) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open until it is dropped, and we never replace it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
