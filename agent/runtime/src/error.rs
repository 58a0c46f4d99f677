//! Why a task cannot be started.

use std::path::PathBuf;

use taskward_model::environment;
use taskward_model::job::Capabilities;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0} is turned off in this node's configuration")]
    Disabled(String),
    #[error("unknown user {0:?}: this machine has no such account")]
    UnknownUser(String),
    #[error("unknown group {0:?}: this machine has no such group")]
    UnknownGroup(String),
    #[error("look up the user {0:?}: {1}")]
    UserLookup(String, nix::Error),
    #[error("this node's configuration does not let {0} tasks {1}")]
    Denied(String, String),
    #[error("command {0:?} not found: no such file in the task's directories or on its PATH")]
    NotFound(String),
    #[error("`work_dir` must be an absolute path, not {0:?}")]
    RelativeWorkDir(PathBuf),
    #[error(transparent)]
    Expand(#[from] environment::Error),
    #[error("the start request is larger than the limit of {} MiB", taskward_supervisor::protocol::MAX_LINE >> 20)]
    TooLarge,
    #[error("the job's record was lost or set aside; submit the job again")]
    LostJob,
    #[error("this node has no driver named {0:?}")]
    UnknownDriver(String),
    #[error("this node has no host volume named {0:?}")]
    UnknownVolume(String),
    #[error("the host volume {0:?} is read-only, and the job's `volume` block does not say so")]
    ReadOnlyVolume(String),
    #[error("{0}")]
    Hook(String),
    /// An artifact, a template or a secret that cannot work as the job has it.
    #[error("{0}")]
    Faulty(String),
    #[error("set up the group's network: {0:#}")]
    Network(anyhow::Error),
    #[error("{message}")]
    Driver { message: String, is_retryable: bool },
    #[error(transparent)]
    System(#[from] taskward_sys::Error),
    #[error(transparent)]
    Thread(#[from] tokio::task::JoinError),
}

pub type Result<T, E = StartError> = std::result::Result<T, E>;

impl StartError {
    /// Whether a later start could succeed.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::UserLookup(..) | Self::Hook(_) | Self::Network(_) | Self::System(_) | Self::Thread(_) => {
                true
            }
            Self::Driver { is_retryable, .. } => *is_retryable,
            _ => false,
        }
    }

    pub fn capabilities(driver: impl ToString, denied: Capabilities) -> Self {
        Self::Denied(
            driver.to_string(),
            format!("have the capabilities {denied}; see the plugin's `allow_caps`"),
        )
    }
}
