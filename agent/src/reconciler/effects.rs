//! Carries out what the lifecycle asks for, and takes in the results.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{Effect, Event, EventKind, Finish, Input, Outcome, Phase, RunStatus};
use taskward_supervisor::logs::hold_pipes;
use taskward_supervisor::protocol::{Launch, Request};
use taskward_sys::mount;

use super::{Done, Reconciler};
use crate::metrics::METRICS;
use crate::{allocdir, clock, naming, raw_exec};

impl Reconciler {
    pub(super) fn carry_out(&mut self, id: AllocId, effect: Effect) {
        match effect {
            Effect::Announce(task, event) => self.announce(id, &task, &event),
            Effect::ClaimPorts { movable } => self.claim_ports(id, movable),
            Effect::Inspect => self.inspect(id),
            Effect::Save => self.touch(id),
            Effect::Signal { task, run, signal } => {
                self.send(Request::Signal { run: naming::run(id, &task, run), signal: signal.0.into() })
            }
            Effect::Stop { task, run, signal, timeout } => {
                self.send(Request::Stop {
                    run: naming::run(id, &task, run),
                    signal: signal.0.into(),
                    timeout,
                });
            }
            Effect::Kill { task, run } => {
                let cgroup = self.host.cgroup(id, &task, run);
                self.work.spawn_blocking(move || Done::Cleaned(cgroup.kill()));
                self.send(Request::Ping);
            }
            Effect::Start { durable: false, .. }
                if self.allocs.get(&id).is_some_and(|entry| self.store.has(entry.ports_batch)) =>
            {
                self.carry_out_stored(id, effect);
            }
            Effect::Start { durable, .. } | Effect::Acknowledge { durable, .. } => {
                self.store.defer(id, effect, durable)
            }
            Effect::Prepare => self.store.defer(id, effect, false),
            Effect::Release => {
                self.lease(id, Vec::new());
                self.drop_secrets(id);
                self.collector.look_soon();
                self.plan_crowded_out();
                self.alloc(id)
                    .map(|alloc| alloc.state.job.clone())
                    .iter()
                    .for_each(|job| self.plan_soon(job));
                for successor in self.successors.remove(&id).unwrap_or_default() {
                    self.step(successor, Input::Tick);
                }
                self.store.defer(id, effect, false);
            }
        }
    }

    /// The part of an effect that had to wait for the store.
    pub(super) fn carry_out_stored(&mut self, id: AllocId, effect: Effect) {
        match effect {
            Effect::Prepare => self.prepare(id),
            Effect::Start { task, run, .. } => self.resolve(id, task, run),
            Effect::Acknowledge { task, run, .. } => {
                let name = naming::run(id, &task, run);
                self.launched.remove(&name);
                self.send(Request::Acknowledge(name));
                // A release is refused while a run remains, so one may have come too early.
                if self.has_ended(id) {
                    self.send(Request::Release(naming::group(id)));
                }
            }
            Effect::Release => self.release(id),
            other => self.carry_out(id, other),
        }
    }

    pub(super) fn on_done(&mut self, done: Done) {
        match done {
            Done::Prepared(id, result) => {
                self.allocs.entry(id).and_modify(|entry| entry.preparing = false);
                if self.has_ended(id) {
                    self.drop_secrets(id)
                } else {
                    self.step(id, Input::Prepared(result))
                }
                self.collector.look_soon();
            }
            Done::Measured(usage) => self.on_measured(usage),
            Done::Collected(id, result) => self.on_collected(id, result),
            Done::Resolved { alloc, task, run, launch, pipes } => {
                self.hold(alloc, task.clone(), pipes);
                self.start(alloc, task, run, launch);
            }
            Done::Held(alloc, task, pipes) => self.hold(alloc, task, pipes),
            Done::Scanned(scanned) => self.on_scanned(*scanned),
            Done::Cleaned(result) => result.unwrap_or_else(|error| tracing::warn!("{error}")),
        }
    }

    fn announce(&self, id: AllocId, task: &TaskName, event: &Event) {
        METRICS.count(&event.kind);
        let (alloc, name, kind) =
            (id.short(), self.alloc(id).map(|alloc| alloc.name()).unwrap_or_default(), &event.kind);
        match kind {
            EventKind::PortCollision(_) => {
                tracing::warn!(alloc, name, task = task.0, "port collision: {kind}")
            }
            EventKind::DriverFailure(_)
            | EventKind::SetupFailure(_)
            | EventKind::NotRestarting(_)
            | EventKind::CollectionStuck(_)
            | EventKind::LogGap(_) => {
                tracing::warn!(alloc, name, task = task.0, "{}: {kind}", kind.name());
            }
            EventKind::Received | EventKind::Setup(_) => {
                tracing::debug!(alloc, name, task = task.0, "{kind}")
            }
            _ => tracing::info!(alloc, name, task = task.0, "{}: {kind}", kind.name()),
        }
    }

    fn prepare(&mut self, id: AllocId) {
        let Some(alloc) = self.alloc(id).filter(|alloc| !alloc.has_ended()).cloned() else { return };
        let sticky = self.inheritance(&alloc).unwrap_or_else(|cause| {
            self.step(id, Input::DiskLeftBehind(cause));
            Vec::new()
        });
        self.allocs.entry(id).and_modify(|entry| entry.preparing = true);
        let allocs = self.host.layout.allocs();
        self.work.spawn_blocking(move || {
            Done::Prepared(id, allocdir::build(&allocs, &alloc, &sticky).map_err(|error| error.to_string()))
        });
    }

    fn is_starting(&self, id: AllocId, task: &TaskName, run: u32) -> bool {
        let state = self.alloc(id).and_then(|alloc| alloc.state.tasks.get(task));
        state.is_some_and(|state| state.phase == Phase::Starting && state.run == run)
    }

    pub(super) fn has_ended(&self, id: AllocId) -> bool {
        self.alloc(id).is_some_and(|alloc| alloc.has_ended())
    }

    fn resolve(&mut self, id: AllocId, task: TaskName, run: u32) {
        let Some(entry) = self.allocs.get(&id).filter(|_| self.is_starting(id, &task, run)) else { return };
        let Some(spec) = entry.alloc.task(&task).cloned() else {
            return;
        };
        let (host, alloc, held) =
            (Arc::clone(&self.host), entry.alloc.without_tasks(), entry.pipes.contains_key(&task));
        self.work.spawn_blocking(move || {
            let launch = raw_exec::launch(&host, &alloc, &task, &spec).map(Box::new);
            // If they cannot be held, the only cost is a `Log Gap` event after a double death.
            let wanted = !held && spec.logs.is_some() && launch.is_ok();
            let pipes =
                wanted.then(|| hold_pipes(&host.layout.pipes(), &naming::task(id, &task)).ok()).flatten();
            Done::Resolved { alloc: id, task, run, launch, pipes }
        });
    }

    /// With no supervisor we cannot know that the run does not exist, so even a failure waits.
    fn start(&mut self, id: AllocId, task: TaskName, run: u32, launch: Result<Box<Launch>, raw_exec::Error>) {
        let name = naming::run(id, &task, run);
        // A run may be resolved twice, and a failure of the second says nothing of the first.
        if !self.is_starting(id, &task, run) || self.supervisor.is_none() || self.launched.contains(&name) {
            return;
        }
        match launch {
            Ok(launch) => {
                self.launched.insert(name.clone());
                self.send(Request::Start(name, launch));
            }
            Err(error) => {
                let outcome = if matches!(error, raw_exec::Error::UserLookup(..)) {
                    Outcome::Hindered
                } else {
                    Outcome::Failed
                };
                let finish = Finish {
                    process: None,
                    time: clock::now().wall,
                    outcome: outcome(error.to_string()),
                    log_gap: false,
                };
                self.step(id, Input::Run(task, run, RunStatus::Ended(finish)));
            }
        }
    }

    /// Takes hold of the pipes of a run that an earlier agent started.
    pub(super) fn rehold_pipes(&mut self, id: AllocId, task: &TaskName) {
        let Some(entry) = self.allocs.get(&id) else { return };
        let has_logs = entry.alloc.task(task).is_some_and(|task| task.logs.is_some());
        if has_logs && !entry.pipes.contains_key(task) {
            let (directory, task) = (self.host.layout.pipes(), task.clone());
            self.work.spawn_blocking(move || {
                let pipes = hold_pipes(&directory, &naming::task(id, &task)).ok();
                Done::Held(id, task, pipes)
            });
        }
    }

    fn hold(&mut self, id: AllocId, task: TaskName, pipes: Option<[OwnedFd; 2]>) {
        if let (Some(entry), Some(pipes)) = (self.allocs.get_mut(&id), pipes) {
            entry.pipes.entry(task).or_insert(pipes);
            if entry.alloc.has_ended() {
                self.store.defer(id, Effect::Release, false);
            }
        }
    }

    fn release(&mut self, id: AllocId) {
        self.send(Request::Release(naming::group(id)));
        if let Some(pipes) = self.allocs.get_mut(&id).map(|entry| std::mem::take(&mut entry.pipes)) {
            // Closing a pipe waits while the supervisor is moving its contents to a disk.
            self.work.spawn_blocking(move || {
                drop(pipes);
                Done::Cleaned(Ok(()))
            });
        }
    }

    fn drop_secrets(&mut self, id: AllocId) {
        let (allocs, tasks) = (self.host.layout.allocs(), self.task_names(id));
        self.work.spawn_blocking(move || Done::Cleaned(allocdir::drop_secrets(&allocs, id, &tasks)));
    }

    /// An earlier agent may have died between an allocation's end and its unmount.
    pub(super) fn drop_leftover_secrets(&mut self) {
        let allocs = self.host.layout.allocs();
        for mount in mount::table().unwrap_or_default() {
            let id = mount
                .point
                .strip_prefix(&allocs)
                .ok()
                .and_then(|path| path.iter().next()?.to_str()?.parse().ok());
            if let Some(id) = id.filter(|&id| self.has_ended(id)) {
                self.drop_secrets(id);
            }
        }
    }
}
