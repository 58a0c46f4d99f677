//! What users ask of allocations. The HTTP API and the cluster client only decode a request, check who
//! sent it, and call one of these.
//!
//! | Module | Concern |
//! |---|---|
//! | `caller` | where a request comes from, and its token |
//! | `control` | restart, signal, exec and collect |
//! | `exec_frames`, `exec_socket` | exec, as Nomad's CLI speaks it |
//! | `inspect`, `views`, `types` | an allocation's state, as JSON |
//! | `why`, `stalls` | what is wrong with a task or with the node |
//! | `usage`, `host_usage` | CPU and memory, of tasks and of the machine |
//! | `files`, `tail` | an allocation's files and logs |

mod caller;
mod control;
pub mod exec_frames;
pub mod exec_socket;
mod files;
pub mod host_usage;
mod inspect;
mod stalls;
pub mod tail;
pub mod types;
pub mod usage;
pub mod views;
pub mod why;

use std::sync::Arc;
use std::time::Duration;

use taskward_hooks::Hooks;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::Alloc;
use taskward_reconciler::{CommandError, Handle};
use taskward_runtime::blocking::READING;
use taskward_runtime::driver::Drivers;
use taskward_runtime::exec;
use taskward_runtime::host::Host;

pub use self::caller::{HangUp, Peer, token};

const DISK_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Operations {
    pub host: Arc<Host>,
    pub reconciler: Handle,
    pub drivers: Drivers,
    pub hooks: Arc<Hooks>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the allocation has no task {0:?}")]
    UnknownTask(String),
    #[error("Taskward does not support {0}")]
    Unsupported(String),
    #[error("{0}")]
    Invalid(String),
    #[error("the node's disk has not answered within {DISK_TIMEOUT:?}")]
    Stalled,
    #[error(transparent)]
    Command(#[from] CommandError),
    #[error(transparent)]
    Exec(#[from] exec::Error),
    #[error(transparent)]
    System(#[from] taskward_sys::Error),
    #[error("{0:#}")]
    Other(#[from] anyhow::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// The servers pass this status on too, so a user gets the same one through either front end.
    pub fn http_status(&self) -> u16 {
        use CommandError::*;
        match self {
            Self::UnknownTask(_) | Self::Command(NoSuchJob(_) | NoSuchAlloc(_)) => 404,
            Self::System(error) if error.is(rustix::io::Errno::NOENT) => 404,
            Self::Unsupported(_)
            | Self::Invalid(_)
            | Self::Command(NotDispatchable(_) | NotLaunchable(_)) => 400,
            Self::Command(TypeChanged(..) | NotRunning(_) | Deployment(_) | Changed(..) | InCluster) => 409,
            Self::Command(Busy | Ending | NotStored(_) | StopNotStored(_)) => 503,
            Self::Exec(error) => match error {
                exec::Error::NoCommand | exec::Error::NotFound(_) | exec::Error::NotStarted(_) => 400,
                exec::Error::NotRunning(..) | exec::Error::Driver(_) => 409,
                exec::Error::Busy | exec::Error::Stalled => 503,
                exec::Error::System(_) | exec::Error::Watch(_) => 500,
            },
            Self::Stalled | Self::System(_) | Self::Other(_) => 500,
        }
    }
}

impl Operations {
    pub fn alloc(&self, id: AllocId) -> Result<Alloc> {
        Ok(self.reconciler.read().alloc(id).cloned().ok_or(CommandError::NoSuchAlloc(id))?)
    }
}

/// The task that a request names. An empty name gives `None`, which stands for every task.
pub fn named_task(alloc: &Alloc, name: &str) -> Result<Option<TaskName>> {
    match TaskName(name.into()) {
        name if name.0.is_empty() => Ok(None),
        name if alloc.state.tasks.contains_key(&name) => Ok(Some(name)),
        name => Err(Error::UnknownTask(name.0)),
    }
}

/// Like `named_task`, for a request that needs exactly one task.
pub fn one_task(alloc: &Alloc, name: &str) -> Result<TaskName> {
    named_task(alloc, name)?.ok_or_else(|| Error::Invalid("no task is named".into()))
}

/// Runs work that reads the disk, and gives up on it if the disk is stalled.
pub async fn read_disk<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::time::timeout(DISK_TIMEOUT, READING.run(work)).await.map_err(|_| Error::Stalled)??
}
