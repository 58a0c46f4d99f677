//! Carries out what the lifecycle asks for, and takes in the results.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::NetworkMode;
use taskward_model::lifecycle::{Effect, Event, EventKind, Input};
use taskward_supervisor::logs::hold_pipes;
use taskward_supervisor::main_cgroup;
use taskward_supervisor::protocol::Request;
use taskward_sys::cgroup::Cgroup;
use taskward_sys::mount;

use super::starts::has_pipes;
use super::{Done, Reconciler};
use crate::metrics::METRICS;
use crate::{allocdir, drivers, naming};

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
                self.call_off(id, &task, run);
                self.send(Request::Stop {
                    run: naming::run(id, &task, run),
                    signal: signal.0.into(),
                    timeout,
                });
            }
            Effect::Script { task, script } => self.run_script(id, task, script),
            Effect::Kill { task, run } => {
                let cgroup = self.host.cgroup(id, &task, run);
                self.work.spawn_blocking(move || {
                    Done::Cleaned(main_cgroup(&cgroup).iter().chain([&cgroup]).try_for_each(Cgroup::kill))
                });
                self.send(Request::Ping);
            }
            // A container's last exit may be known to the agent alone, so its successor waits for the store.
            Effect::Start { durable: false, ref task, .. }
                if self.allocs.get(&id).is_some_and(|entry| self.store.has(entry.ports_batch))
                    && !self.is_container(id, task) =>
            {
                self.carry_out_stored(id, effect);
            }
            Effect::Start { durable, .. } | Effect::Acknowledge { durable, .. } => {
                self.store.defer(id, effect, durable)
            }
            Effect::Prepare => self.store.defer(id, effect, false),
            Effect::Release => {
                self.seats.give_up(id);
                self.release_drivers(id);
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
                self.release_container(&name);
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
            Done::Resolved { alloc, task, run, request, pipes } => {
                self.hold(alloc, task.clone(), pipes);
                self.start(alloc, task, run, request);
            }
            Done::CalledOff => {}
            Done::Booted(run, request) => self.on_booted(&run, request),
            Done::Concluded(run, finish) => self.on_concluded(&run, finish),
            Done::Released(id) => self.lease(id, Vec::new()),
            Done::Fenced => self.fence.is_busy = false,
            Done::Held(alloc, task, pipes) => self.hold(alloc, task, pipes),
            Done::Scanned(scanned) => self.on_scanned(*scanned),
            Done::Cleaned(result) => result.unwrap_or_else(|error| tracing::warn!("{error}")),
        }
    }

    fn announce(&self, id: AllocId, task: &TaskName, event: &Event) {
        METRICS.count(event);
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

    pub(super) fn has_ended(&self, id: AllocId) -> bool {
        self.alloc(id).is_some_and(|alloc| alloc.has_ended())
    }

    /// Takes hold of the pipes of a run that an earlier agent started.
    pub(super) fn rehold_pipes(&mut self, id: AllocId, task: &TaskName) {
        let Some(entry) = self.allocs.get(&id) else { return };
        let has_logs = entry.alloc.task(task).is_some_and(has_pipes);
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

    /// Forwarded ports stay leased until their rules are gone, or those would catch the next holder's traffic.
    fn release_drivers(&mut self, id: AllocId) {
        let Some(entry) = self.allocs.get_mut(&id) else { return };
        entry.starts.clear();
        self.host.identities.send_modify(|all| all.retain(|(alloc, _), _| *alloc != id));
        self.fence.note(&entry.alloc);
        let group = entry.alloc.group();
        let forwards =
            group.is_none_or(|group| group.is_stand_in || group.network.mode == NetworkMode::Bridge);
        if forwards || group.is_some_and(drivers::leaves_traces) {
            self.spawn_release(id);
        }
        if !forwards {
            self.lease(id, Vec::new());
        }
    }

    fn spawn_release(&mut self, id: AllocId) {
        let host = Arc::clone(&self.host);
        self.work.spawn(async move {
            drivers::release(host, id).await;
            Done::Released(id)
        });
    }

    /// An earlier agent may have died between an allocation's end and its release.
    pub(super) fn release_leftovers(&mut self) {
        for id in drivers::traces(&self.host) {
            let has_runs = self.launched.iter().any(|run| run.task.group == naming::group(id));
            match self.alloc(id) {
                Some(alloc) if !alloc.has_ended() => continue,
                Some(alloc)
                    if alloc.group().is_some_and(|group| group.network.mode == NetworkMode::Bridge) =>
                {
                    self.lease(id, alloc.state.ports.clone())
                }
                // What the store has lost is left alone while it runs.
                None if has_runs => continue,
                _ => {}
            }
            self.spawn_release(id);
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
