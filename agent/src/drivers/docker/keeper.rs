//! One keeper for each task that has containers: it attaches to those whose output nothing carries,
//! and removes those that are done with.
//!
//! It is told only how far the task's runs have come, and asks the Engine what exists. So it may be
//! told anything twice, and a new agent's keeper carries on where the last one stopped.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use taskward_model::lifecycle::Input;
use taskward_supervisor::protocol::{LogSpec, RunId, TaskId};
use tokio::sync::watch;
use tokio::time::sleep;

use super::attach;
use super::engine::{Boots, Container};
use crate::host::Host;
use crate::reconciler::Handle;
use crate::{holder, naming};

#[derive(Default)]
pub struct Monitors(Mutex<HashMap<TaskId, watch::Sender<Progress>>>);

/// Why nothing carries a container's output.
#[derive(Clone, Copy, PartialEq)]
pub enum Detachment {
    /// Its connection broke, and the task has an event that says so.
    Cut,
    /// It was started without one.
    NeverAttached,
    Reboot,
}

#[derive(Clone, Default, PartialEq)]
struct Progress {
    /// The last run whose container has been started, or never will be.
    begun: u32,
    /// The last run whose end is stored, so that the Engine's record is no longer needed.
    released: u32,
    detached: BTreeMap<u32, (LogSpec, Detachment)>,
    /// A run has left `detached`, and its sockets are on their way to the holder.
    is_handing_over: bool,
    /// Rises when there is reason to look again.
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

/// The run's container has been started, or never will be.
pub fn watch(host: &Arc<Host>, reconciler: &Handle, run: &RunId) {
    let mut monitors = host.docker.monitors.all();
    let progress = monitors.entry(run.task.clone()).or_insert_with(|| {
        let (host, reconciler, progress) = (Arc::clone(host), reconciler.clone(), watch::Sender::default());
        tokio::spawn(
            ContainerMonitor { host, reconciler, task: run.task.clone(), progress: progress.clone() }.keep(),
        );
        progress
    });
    progress.send_modify(|progress| progress.begun = progress.begun.max(run.number));
}

/// Has the run's output carried again. Returns `false` if that was under way already.
pub fn reattach(host: &Arc<Host>, reconciler: &Handle, run: &RunId, logs: LogSpec, why: Detachment) -> bool {
    watch(host, reconciler, run);
    host.docker.monitors.all().get(&run.task).is_some_and(|progress| {
        progress.send_if_modified(|progress| progress.detached.insert(run.number, (logs, why)).is_none())
    })
}

pub fn is_reattaching(host: &Host, run: &RunId) -> bool {
    host.docker.monitors.all().get(&run.task).is_some_and(|progress| progress.borrow().is_reattaching())
}

/// Returns once the holder has all that the task's earlier containers printed.
pub(super) async fn await_reattached(host: &Host, task: &TaskId) {
    let progress = host.docker.monitors.all().get(task).map(watch::Sender::subscribe);
    if let Some(mut progress) = progress {
        let _ = progress.wait_for(|progress| !progress.is_reattaching()).await;
    }
}

/// The run is over, and its container may go.
pub fn release(host: &Host, run: &RunId) {
    if let Some(progress) = host.docker.monitors.all().get(&run.task) {
        progress.send_modify(|progress| {
            progress.released = progress.released.max(run.number);
            progress.nudges = progress.nudges.wrapping_add(1);
        });
    }
}

struct ContainerMonitor {
    host: Arc<Host>,
    reconciler: Handle,
    task: TaskId,
    progress: watch::Sender<Progress>,
}

impl ContainerMonitor {
    async fn keep(self) {
        let _interest = self.host.docker.engine.interest();
        tokio::select! {
            () = self.reattach_each() => {}
            () = self.remove() => {}
        }
    }

    async fn once(&self, holds: impl Fn(&Progress) -> bool) -> Progress {
        // It cannot fail while we hold the sender.
        self.progress.subscribe().wait_for(holds).await.map(|progress| progress.clone()).unwrap_or_default()
    }

    async fn containers(&self) -> Vec<Container> {
        loop {
            match self.host.docker.engine.containers(Some(&self.task)).await {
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
                if let Some((text, (id, task))) = gap.zip(naming::parse_task(&self.task)) {
                    self.reconciler
                        .call(move |reconciler| reconciler.step(id, Input::LogGap(task, text)))
                        .await;
                }
                self.progress.send_modify(|progress| progress.is_handing_over = false);
            }
        }
    }

    /// Returns whether the output is known to go on just where it had stopped.
    async fn reattach(&self, run: RunId, logs: LogSpec, why: Detachment) -> anyhow::Result<bool> {
        let boots = if why == Detachment::Reboot { Boots::Any } else { Boots::This };
        let resumed = attach::resume(&self.host, &run, boots, logs).await;
        // A notice that comes from here on may be about the new sockets, so it counts again.
        self.progress.send_modify(|progress| {
            progress.detached.remove(&run.number);
            progress.is_handing_over = true;
        });
        let Some(resumed) = resumed? else { return Ok(true) };
        if !resumed.sockets.is_empty() {
            holder::keep(&self.host, resumed.attachment, &resumed.sockets).await?;
        }
        Ok(resumed.is_exact)
    }

    /// Returns when nothing is left to keep. What it fails to remove, it leaves to a sweep.
    async fn remove(&self) {
        let mut seen = Progress::default();
        loop {
            seen = self.once(|progress| *progress != seen && !progress.is_reattaching()).await;
            for container in self.containers().await {
                let last = if container.is_anchor { seen.begun } else { seen.released };
                if container.run.number <= last && !super::sweep::remove(&self.host, &container).await {
                    self.host.docker.untidy.notify_one();
                }
            }
            if seen.released >= seen.begun && *self.progress.borrow() == seen {
                self.host.docker.monitors.all().remove(&self.task);
                let group = self.task.group.clone();
                self.reconciler.call(move |reconciler| reconciler.release_again(group)).await;
                return;
            }
        }
    }
}
