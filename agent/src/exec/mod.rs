//! Runs a command beside a task.

pub mod relay;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::Alloc;
use taskward_supervisor::exec::wire::Request;
use taskward_supervisor::exec::{self, Ends, Gate, Progress, Session};
use taskward_supervisor::protocol::Launch;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;

use crate::daemon::Host;
use crate::raw_exec;
use crate::reconciler::Handle;

/// An upgraded connection no longer counts as an API client, so these have a limit of their own.
const MAX_COMMANDS: usize = 64;
static PLACES: Semaphore = Semaphore::const_new(MAX_COMMANDS);
const START_PATIENCE: Duration = Duration::from_secs(30);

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
    #[error("the command did not start within {START_PATIENCE:?}; its filesystem may be stalled")]
    Stalled,
    #[error("{MAX_COMMANDS} commands are running on this node already; end one")]
    Busy,
    #[error(transparent)]
    Driver(#[from] raw_exec::Error),
    #[error(transparent)]
    System(#[from] taskward_sys::Error),
    #[error("watch the command: {0}")]
    Watch(#[from] std::io::Error),
}

/// Kills the command's session when dropped, which covers every way for a client to go.
pub struct Command(Option<(Session, SemaphorePermit<'static>)>);

impl Drop for Command {
    fn drop(&mut self) {
        let (Some((session, place)), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current())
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
    async fn exit_code(&self) -> std::io::Result<Option<u8>> {
        let Some((session, _)) = &self.0 else { return Ok(None) };
        let _ = register(session.leader().try_clone_to_owned()?, Interest::READABLE)?.readable().await?;
        Ok(session.exit_code())
    }
}

pub async fn start(
    host: Arc<Host>,
    reconciler: &Handle,
    id: AllocId,
    request: Request,
) -> Result<(Command, Ends), Error> {
    let place = PLACES.try_acquire().map_err(|_| Error::Busy)?;

    let name = TaskName(request.task.clone());
    let running = reconciler.call(move |reconciler| reconciler.running_task(id, &name)).await.flatten();
    let (alloc, run) = running.ok_or_else(|| Error::NotRunning(id, request.task.clone()))?;
    let start = async {
        let forked = spawn_blocking(move || fork(&host, &alloc, run, request));
        let (session, gate, ends) = forked.await.map_err(std::io::Error::from)??;
        // Until here, dropping the gate has been enough to send the child away.
        let command = Command(Some((session, place)));
        pass(gate).await.map(|()| (command, ends))
    };
    tokio::time::timeout(START_PATIENCE, start).await.map_err(|_| Error::Stalled)?
}

/// Blocks, on the user database and on the filesystems of the path.
fn fork(host: &Host, alloc: &Alloc, run: u32, request: Request) -> Result<(Session, Gate, Ends), Error> {
    let (id, name) = (alloc.state.id, TaskName(request.task));
    let not_running = || Error::NotRunning(id, name.0.clone());
    let mut task = alloc.task(&name).cloned().ok_or_else(not_running)?;
    // The driver looks for the task's own program, which may have been deleted since it started.
    task.config.command = "/proc/self/exe".into();
    let mut launch = raw_exec::launch(host, alloc, &name, &task)?;
    launch.program = find(request.command.first().ok_or(Error::NoCommand)?, &launch)?;
    launch.arguments = request.command;

    let size = request.terminal.as_ref().map(|terminal| terminal.size);
    if let Some(term) = request.terminal.and_then(|terminal| terminal.name) {
        launch.environment.retain(|(name, _)| name != "TERM");
        launch.environment.push(("TERM".into(), term));
    }
    exec::fork(&launch, size, &host.cgroup(id, &name, run))?.ok_or_else(not_running)
}

/// As a shell in the task's working directory would.
fn find(command: &str, launch: &Launch) -> Result<PathBuf, Error> {
    let found = if command.contains('/') {
        Some(launch.directory.join(command)).filter(|file| file.exists())
    } else {
        let path = launch.environment.iter().find(|(name, _)| name == "PATH");
        std::env::split_paths(path.map_or(raw_exec::DEFAULT_PATH, |(_, path)| path))
            .map(|directory| launch.directory.join(directory).join(command))
            .find(|file| {
                file.metadata().is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
            })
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
            Progress::Pending => ready.clear_ready(),
            Progress::Passed => return Ok(()),
            Progress::Failed(cause, _) => return Err(Error::NotStarted(cause)),
        }
    }
}

fn register(fd: OwnedFd, interest: Interest) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open until it is dropped, and we never replace it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
