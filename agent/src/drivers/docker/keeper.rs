//! One keeper for each task that has containers: it copies their output in order, and removes them.
//!
//! It is told only how far the task's runs have come, and asks the Engine what exists. So it may be
//! told anything twice, and a new agent's keeper carries on where the last one stopped.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use taskward_model::lifecycle::{Exit, Finish, Outcome, Witness};
use taskward_supervisor::protocol::{LogSpec, RunId, TaskId};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::engine::{Container, Engine};
use super::{Error, boot, logs};
use crate::host::Host;
use crate::reconciler::Handle;

/// How long an exit that is known waits for the Engine's word on it, and for the last output.
const PATIENCE: Duration = Duration::from_secs(2);
/// The same for one that only the Engine can tell, unless the task is being stopped.
const UNKNOWN_PATIENCE: Duration = Duration::from_secs(60);
/// The same during a stop: nearly all of the 5 s by which a stop may outlast its `kill_timeout`.
const STOP_PATIENCE: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Keepers(Mutex<HashMap<TaskId, watch::Sender<Progress>>>);

/// Each number is that of the last run to have come so far.
#[derive(Clone, Default, PartialEq)]
struct Progress {
    /// Its container has been started, or never will be.
    begun: u32,
    /// Its end is stored, so the Engine's record is no longer needed.
    released: u32,
    copied: u32,
    /// Rises when there is reason to look again.
    nudges: u32,
    logs: Option<LogSpec>,
}

impl Keepers {
    fn all(&self) -> MutexGuard<'_, HashMap<TaskId, watch::Sender<Progress>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The run's container has been started, or never will be.
pub fn watch(host: &Arc<Host>, reconciler: &Handle, run: &RunId, logs: Option<LogSpec>) {
    let progress = match host.docker.keepers.all().entry(run.task.clone()) {
        Entry::Occupied(keeper) => keeper.get().clone(),
        Entry::Vacant(place) => {
            let progress = place.insert(watch::Sender::default()).clone();
            tokio::spawn(
                Keeper {
                    host: Arc::clone(host),
                    reconciler: reconciler.clone(),
                    task: run.task.clone(),
                    progress: progress.clone(),
                }
                .keep(),
            );
            progress
        }
    };
    progress.send_modify(|progress| {
        progress.begun = progress.begun.max(run.number);
        progress.logs = logs.filter(|_| host.config.docker.collects_logs);
    });
}

/// The run is over, and its container may go once its output is copied.
pub fn release(host: &Host, run: &RunId) {
    if let Some(progress) = host.docker.keepers.all().get(&run.task) {
        progress.send_modify(|progress| {
            progress.released = progress.released.max(run.number);
            progress.nudges = progress.nudges.wrapping_add(1);
        });
    }
}

/// Completes the kernel's word on an end with the Engine's, if that comes in time.
pub async fn conclude(
    host: &Host,
    run: &RunId,
    mut finish: Finish,
    mut wanted: watch::Receiver<bool>,
) -> Finish {
    let is_unknown = matches!(finish.outcome, Outcome::Exited(Exit::Unknown(_)));
    let copied = host.docker.keepers.all().get(&run.task).map(watch::Sender::subscribe);
    let is_stopped = !*wanted.borrow();
    let engine = &host.docker.engine;
    let ask = async {
        // The Engine started it after the supervisor had given up on it. `amend` waits for its end.
        if is_unknown
            && finish.process.is_none()
            && let Some(id) = still_running(engine, run).await
        {
            engine.kill(&id).await;
        }
        if let Err(error) = amend(host, run, &mut finish, is_stopped).await {
            tracing::warn!(run = run.cgroup(), "{error}");
        }
        if let Some(mut progress) = copied {
            let _ = timeout(PATIENCE, progress.wait_for(|progress| progress.copied >= run.number)).await;
        }
    };
    tokio::select! {
        () = ask => {}
        () = patience(is_unknown, &mut wanted) => {}
    }
    finish
}

async fn patience(is_unknown: bool, wanted: &mut watch::Receiver<bool>) {
    if !is_unknown {
        sleep(PATIENCE).await;
    } else if timeout(UNKNOWN_PATIENCE, wanted.wait_for(|wanted| !wanted)).await.is_ok() {
        sleep(STOP_PATIENCE).await;
    }
}

/// Unlike a listing, an inspection waits for a start that is under way.
async fn still_running(engine: &Engine, run: &RunId) -> Option<String> {
    let id = engine.container_of(run).await.ok()??.id;
    engine.inspect(&id).await.ok()??.state?.running?.then_some(id)
}

async fn amend(host: &Host, run: &RunId, finish: &mut Finish, is_stopped: bool) -> Result<(), Error> {
    let engine = &host.docker.engine;
    let Some(container) =
        engine.container_of(run).await?.filter(|_| matches!(finish.outcome, Outcome::Exited(_)))
    else {
        // The stop came before its container was made.
        if is_stopped
            && finish.process.is_none()
            && matches!(finish.outcome, Outcome::Exited(Exit::Unknown(_)))
        {
            finish.outcome = Outcome::NeverRan;
        }
        return Ok(());
    };
    // By then the Engine has also let go of the container's ports.
    let Some(state) = engine.await_stop(&container.id).await? else { return Ok(()) };
    finish.oom_killed |= state.oom_killed == Some(true);
    let code = state.exit_code.and_then(|code| u8::try_from(code).ok());
    let exit = match (&finish.outcome, boot::unix_nanos(state.finished_at.as_deref()).zip(code)) {
        (Outcome::Exited(Exit::Unknown(_)), _) if boot::unix_nanos(state.started_at.as_deref()).is_none() => {
            finish.outcome = Outcome::NeverRan;
            return Ok(());
        }
        // The Engine's own code for a container that it lost.
        (Outcome::Exited(Exit::Unknown(_)), Some((time, code)))
            if code != 255 || finish.process.is_some_and(|process| process.pid == 0) =>
        {
            finish.time = time;
            if code == 137 && finish.oom_killed {
                Exit::OutOfMemory(Witness::Engine)
            } else {
                Exit::Code(code, Witness::Engine)
            }
        }
        _ => return Ok(()),
    };
    finish.outcome = Outcome::Exited(exit);
    Ok(())
}

struct Keeper {
    host: Arc<Host>,
    reconciler: Handle,
    task: TaskId,
    progress: watch::Sender<Progress>,
}

impl Keeper {
    async fn keep(self) {
        let _interest = self.host.docker.engine.interest();
        tokio::select! {
            () = self.copy() => {}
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

    async fn copy(&self) {
        let report = |(bytes, cause)| {
            let task = self.task.clone();
            self.reconciler.tell(move |reconciler| reconciler.lost_output(&task, bytes, cause));
        };
        loop {
            let Progress { begun, copied, logs, .. } =
                self.once(|progress| progress.begun > progress.copied).await;
            let containers = if logs.is_some() { self.containers().await } else { Vec::new() };
            let due = containers.iter().filter(|container| {
                !container.is_anchor && (copied + 1..=begun).contains(&container.run.number)
            });
            for (container, spec) in due.filter_map(|container| Some((container, logs.as_ref()?))) {
                if let Err(error) = logs::copy(&self.host, container, spec, &report).await {
                    report((0, format!("{error:#}")));
                }
                self.progress.send_modify(|progress| progress.copied = container.run.number);
            }
            self.progress.send_modify(|progress| progress.copied = begun);
        }
    }

    /// Returns when nothing is left to keep. What it fails to remove, it leaves to a sweep.
    async fn remove(&self) {
        let (engine, mut seen) = (&self.host.docker.engine, Progress::default());
        loop {
            seen = self.once(|progress| *progress != seen).await;
            for container in self.containers().await {
                let last = if container.is_anchor { seen.begun } else { seen.released.min(seen.copied) };
                if container.run.number <= last {
                    if !super::sweep::remove(&self.host, &container).await {
                        self.host.docker.untidy.notify_one();
                    }
                } else if container.run.number <= seen.released && container.is_running {
                    // The Engine started it after we had given up on it.
                    engine.kill(&container.id).await;
                }
            }
            let mut keepers = self.host.docker.keepers.all();
            if seen.released.min(seen.copied) >= seen.begun && *self.progress.borrow() == seen {
                keepers.remove(&self.task);
                let group = self.task.group.clone();
                return self.reconciler.tell(move |reconciler| reconciler.release_again(group));
            }
        }
    }
}
