//! A command that a user or a script runs in a running task.

pub mod relay;
pub mod wire;

use std::time::Duration;

use taskward_model::ids::AllocId;
use taskward_supervisor::exec::Session;
use tokio::io::Interest;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot, watch};

use self::wire::Size;
use crate::blocking::register;
use crate::budget::{Permit, is_shortage};
use crate::error::StartError;

/// An upgraded connection no longer counts as an API client, so users' commands have a limit of their own.
const MAX_COMMANDS: usize = 64;
static SLOTS: Semaphore = Semaphore::const_new(MAX_COMMANDS);
pub(crate) const START_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the command is empty")]
    NoCommand,
    #[error("task {1:?} of allocation {id} is not running; `taskward why {id}` says why", id = .0.short())]
    NotRunning(AllocId, String),
    #[error("command {0:?} not found: no such file, and none on the task's PATH")]
    NotFound(String),
    #[error("{0}")]
    NotStarted(String),
    #[error(
        "the command did not start within {START_TIMEOUT:?}; its filesystem or its driver may be stalled"
    )]
    Stalled,
    #[error("{MAX_COMMANDS} commands are running on this node already; end one")]
    Busy,
    #[error(transparent)]
    Driver(#[from] StartError),
    #[error(transparent)]
    System(#[from] taskward_sys::Error),
    #[error("watch the command: {0}")]
    Watch(#[from] std::io::Error),
}

/// A permit for one of the commands that may run at the same time.
pub enum Slot {
    User(SemaphorePermit<'static>),
    /// A job's scripts wait for a permit of their own budget, so users and jobs cannot lock each other out.
    Script(Permit),
}

impl Slot {
    pub fn for_user() -> Result<Self, Error> {
        SLOTS.try_acquire().map(Self::User).map_err(|_| Error::Busy)
    }
}

impl Error {
    /// Whether the command could not be run for a reason of this node's, which says nothing about the task.
    pub fn is_shortage(&self) -> bool {
        match self {
            Self::Busy | Self::Stalled => true,
            Self::System(error) | Self::Driver(StartError::System(error)) => is_shortage(error),
            Self::Watch(error) => is_shortage(error),
            _ => false,
        }
    }
}

/// A command that a driver's daemon has started. Dropping it closes the connection to the daemon.
pub struct Remote {
    /// The exit code, which is sent once all the command's output is in the pipes.
    pub exit: oneshot::Receiver<std::io::Result<u8>>,
    pub size: watch::Sender<Size>,
}

/// Kills the command's session when dropped, which covers every way in which a client can disconnect.
pub struct Command {
    session: Option<(Session, Slot)>,
    remote: Option<Remote>,
}

impl Drop for Command {
    fn drop(&mut self) {
        let (Some((session, slot)), Ok(runtime)) =
            (self.session.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        runtime.spawn_blocking(move || {
            if let Err(error) = session.kill() {
                tracing::warn!("end a command of exec: {error}");
            }
            drop(slot);
        });
    }
}

impl Command {
    /// The session is `None` if the command has ended already.
    pub fn new(session: Option<Session>, remote: Option<Remote>, slot: Slot) -> Self {
        Self { session: session.map(|session| (session, slot)), remote }
    }

    /// A command whose process is unknown. Its driver keeps the slot.
    pub fn remote(remote: Remote) -> Self {
        Self { session: None, remote: Some(remote) }
    }

    /// Waits for the exit.
    async fn exit_code(&mut self) -> std::io::Result<Option<u8>> {
        match (&mut self.remote, &self.session) {
            (Some(remote), _) => (&mut remote.exit)
                .await
                .map_err(|_| std::io::Error::other("its driver did not tell its exit"))?
                .map(Some),
            (None, Some((session, _))) => {
                let _ =
                    register(session.leader().try_clone_to_owned()?, Interest::READABLE)?.readable().await?;
                Ok(session.exit_code())
            }
            (None, None) => Ok(None),
        }
    }
}
