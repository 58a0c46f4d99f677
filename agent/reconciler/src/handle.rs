//! How front ends reach the reconciler.

use tokio::sync::{mpsc, oneshot, watch};

use crate::message::{Command, CommandError, Reply};
use crate::state::Reconciler;

#[derive(Clone)]
pub struct Handle {
    pub(crate) commands: mpsc::Sender<(Command, Reply)>,
    pub(crate) state: watch::Receiver<Reconciler>,
    /// Rises with every change to a job or an allocation.
    pub index: watch::Receiver<u64>,
}

impl Handle {
    /// Returns once the command has been handled. The result is the job's new version for a change to a job, and
    /// otherwise the node's index.
    pub async fn send(&self, command: Command) -> Result<u64, CommandError> {
        let (reply, answer) = oneshot::channel();
        self.commands.send((command, reply)).await.map_err(|_| CommandError::Ending)?;
        answer.await.unwrap_or(Err(CommandError::Ending))
    }

    /// Returns once every change so far would survive an agent restart, or the store has failed or stalled.
    pub async fn stored(&self) {
        let stored = self.read().stored();
        stored.await;
    }

    /// The state between two messages. The reconciler waits while this is held, so it cannot be kept across an
    /// `await`, and it should not be taken on another thread.
    pub fn read(&self) -> watch::Ref<'_, Reconciler> {
        self.state.borrow()
    }
}
