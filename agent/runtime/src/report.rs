//! The channel through which drivers and hooks report to the reconciler, without depending on its crate.

use taskward_model::ids::AllocId;
use taskward_model::lifecycle::Input;
use taskward_supervisor::protocol::RunId;
use tokio::sync::{mpsc, oneshot};

#[derive(Debug)]
pub enum Report {
    Input(AllocId, Input),
    /// The result of one of the allocation's checks has changed.
    Checked(AllocId),
    /// A driver has removed the last thing that it had of one of the allocation's tasks.
    Cleaned(AllocId),
    /// A run that only its driver can watch has ended. The driver repeats this until the run is released.
    Ended(RunId),
    /// A driver has found something that it made for a run, and asks whether it is still needed.
    Found {
        run: RunId,
        is_of_this_boot: bool,
        answer: oneshot::Sender<RunUse>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunUse {
    Needed,
    /// The run's end is stored.
    Over,
    /// No allocation has such a run.
    Unknown,
}

/// The sender is dropped once the report has been acted on.
pub type Reports = mpsc::Receiver<(Report, oneshot::Sender<()>)>;

#[derive(Clone)]
pub struct Reporter(mpsc::Sender<(Report, oneshot::Sender<()>)>);

impl Reporter {
    pub fn channel() -> (Self, Reports) {
        let (sender, reports) = mpsc::channel(64);
        (Self(sender), reports)
    }

    /// Returns once the report has been acted on, or the agent is ending. No report is dropped when the channel is
    /// full.
    pub async fn send(&self, report: Report) {
        let (done, is_done) = oneshot::channel();
        if self.0.send((report, done)).await.is_ok() {
            let _ = is_done.await;
        }
    }

    pub async fn use_of(&self, run: RunId, is_of_this_boot: bool) -> RunUse {
        let (answer, answered) = oneshot::channel();
        self.send(Report::Found { run, is_of_this_boot, answer }).await;
        answered.await.unwrap_or(RunUse::Needed)
    }
}
