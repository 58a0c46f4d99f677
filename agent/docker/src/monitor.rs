//! One monitor for each task that has containers: it attaches to those whose output is not relayed, and removes those
//! that are no longer needed.
//!
//! It is told only how far the task's runs have come, and asks the Engine what exists. So it may be
//! told anything twice, and a new agent's monitor carries on where the last one stopped.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use taskward_model::lifecycle::Input;
use taskward_runtime::driver::{Boots, Detachment};
use taskward_runtime::report::Report;
use taskward_runtime::{holder, naming};
use taskward_supervisor::protocol::{LogSpec, RunId, TaskId};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::engine::Container;
use crate::{Docker, attach};

#[derive(Default)]
pub struct Monitors(Mutex<HashMap<TaskId, watch::Sender<Progress>>>);

#[derive(Clone, Default, PartialEq)]
struct Progress {
    /// The last run whose container has been started, or never will be.
    begun: u32,
    /// The last run whose end is stored, so that the Engine's record is no longer needed.
    released: u32,
    detached: BTreeMap<u32, (LogSpec, Detachment)>,
    /// A run has left `detached`, and its sockets are on their way to the holder.
    is_handing_over: bool,
    /// Incremented to make the monitor check again.
    nudges: u32,
}

impl Progress {
    fn is_reattaching(&self) -> bool {
        !self.detached.is_empty() || self.is_handing_over
    }
}

impl Monitors {
    fn all(&self) -> MutexGuard<'_, HashMap<TaskId, watch::Sender<Progress>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Tells the task's monitor that the run's container has been started, or never will be.
pub fn track(docker: &Arc<Docker>, run: &RunId) {
    let mut monitors = docker.monitors.all();
    let progress = monitors.entry(run.task.clone()).or_insert_with(|| {
        let (docker, progress) = (Arc::clone(docker), watch::Sender::default());
        tokio::spawn(ContainerMonitor { docker, task: run.task.clone(), progress: progress.clone() }.run());
        progress
    });
    progress.send_modify(|progress| progress.begun = progress.begun.max(run.number));
}

/// Asks the monitor to reattach to the run's output, unless that is already in progress.
pub fn reattach(docker: &Arc<Docker>, run: &RunId, logs: LogSpec, why: Detachment) {
    track(docker, run);
    let is_new = docker.monitors.all().get(&run.task).is_some_and(|progress| {
        progress.send_if_modified(|progress| progress.detached.insert(run.number, (logs, why)).is_none())
    });
    if is_new && why == Detachment::Cut {
        const TEXT: &str = "The connection to the container's output broke. What the Docker Engine has logged since \
                            is added, but some output may be missing";
        let (docker, task) = (Arc::clone(docker), run.task.clone());
        tokio::spawn(async move { report_gap(&docker, &task, TEXT.into()).await });
    }
}

async fn report_gap(docker: &Docker, task: &TaskId, text: String) {
    if let Some((alloc, task)) = naming::parse_task(task) {
        docker.reporter.send(Report::Input(alloc, Input::LogGap(task, text))).await;
    }
}

pub fn is_reattaching(docker: &Docker, run: &RunId) -> bool {
    docker.monitors.all().get(&run.task).is_some_and(|progress| progress.borrow().is_reattaching())
}

/// Returns once the holder has all that the task's earlier containers printed.
pub(super) async fn await_reattached(docker: &Docker, task: &TaskId) {
    let progress = docker.monitors.all().get(task).map(watch::Sender::subscribe);
    if let Some(mut progress) = progress {
        let _ = progress.wait_for(|progress| !progress.is_reattaching()).await;
    }
}

/// Tells the monitor that the run is over, so its container can be removed.
pub fn release(docker: &Docker, run: &RunId) {
    if let Some(progress) = docker.monitors.all().get(&run.task) {
        progress.send_modify(|progress| {
            progress.released = progress.released.max(run.number);
            progress.nudges = progress.nudges.wrapping_add(1);
        });
    }
}

struct ContainerMonitor {
    docker: Arc<Docker>,
    task: TaskId,
    progress: watch::Sender<Progress>,
}

impl ContainerMonitor {
    async fn run(self) {
        let _interest = self.docker.engine.interest();
        tokio::select! {
            () = self.reattach_each() => {}
            () = self.remove() => {}
        }
    }

    async fn once(&self, holds: impl Fn(&Progress) -> bool) -> Progress {
        // The wait cannot fail while we hold the sender.
        self.progress.subscribe().wait_for(holds).await.map(|progress| progress.clone()).unwrap_or_default()
    }

    async fn containers(&self) -> Vec<Container> {
        loop {
            match self.docker.engine.containers(Some(&self.task)).await {
                Ok(containers) => {
                    return containers.into_iter().filter(|container| container.is_of_this_boot).collect();
                }
                Err(error) => tracing::warn!("{error}"),
            }
            sleep(Duration::from_secs(5)).await;
        }
    }

    async fn reattach_each(&self) {
        loop {
            let detached = self.once(|progress| !progress.detached.is_empty()).await.detached;
            for (number, (logs, why)) in detached {
                let gap = match self.reattach(RunId { task: self.task.clone(), number }, logs, why).await {
                    Ok(is_exact) if is_exact || why == Detachment::Cut => None,
                    Ok(_) => Some(
                        "The Docker Engine's log does not reach back to the last output that was saved"
                            .into(),
                    ),
                    Err(error) => Some(format!("The container's output cannot be read: {error:#}")),
                };
                if let Some(text) = gap {
                    report_gap(&self.docker, &self.task, text).await;
                }
                self.progress.send_modify(|progress| progress.is_handing_over = false);
            }
        }
    }

    /// Returns whether the output is known to resume exactly where it stopped.
    async fn reattach(&self, run: RunId, logs: LogSpec, why: Detachment) -> anyhow::Result<bool> {
        let boots = if why == Detachment::Reboot { Boots::Any } else { Boots::This };
        let resumed = attach::resume(&self.docker, &run, boots, logs).await;
        // From here on a notice of detachment may be about the new sockets, so it must not be ignored as a duplicate.
        self.progress.send_modify(|progress| {
            progress.detached.remove(&run.number);
            progress.is_handing_over = true;
        });
        let Some(resumed) = resumed? else { return Ok(true) };
        if !resumed.sockets.is_empty() {
            holder::keep(&self.docker.host, resumed.attachment, &resumed.sockets).await?;
        }
        Ok(resumed.is_exact)
    }

    /// Removes containers as their runs end, and returns when none is left. Failures are left to a sweep.
    async fn remove(&self) {
        let mut seen = Progress::default();
        loop {
            seen = self.once(|progress| *progress != seen && !progress.is_reattaching()).await;
            for container in self.containers().await {
                let last = if container.is_anchor { seen.begun } else { seen.released };
                if container.run.number <= last && !self.docker.engine.try_remove(&container).await {
                    self.docker.sweep_soon.notify_one();
                }
            }
            if seen.released >= seen.begun && *self.progress.borrow() == seen {
                self.docker.monitors.all().remove(&self.task);
                if let Some((alloc, _)) = naming::parse_task(&self.task) {
                    self.docker.reporter.send(Report::Cleaned(alloc)).await;
                }
                return;
            }
        }
    }
}
