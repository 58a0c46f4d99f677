//! Carries out the lifecycle's effects, and handles their results.

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{Effect, Event, EventKind, Input, Wait};
use taskward_runtime::metrics::METRICS;
use taskward_runtime::naming;
use taskward_supervisor::protocol::Request;

use super::Reconciler;
use crate::action::Action;
use crate::message::Done;

impl Reconciler {
    pub(super) fn carry_out(&mut self, id: AllocId, effect: Effect) {
        if let Effect::Start { task, run, .. } = &effect {
            self.begin_timing(id, task, *run);
        }
        match effect {
            Effect::Announce(task, event) => self.announce(id, &task, &event),
            Effect::ClaimPorts { movable } => self.claim_ports(id, movable),
            Effect::Inspect => self.inspect(id),
            Effect::Investigate { task, run, questions } => {
                self.actions.push(Action::Investigate(naming::run(id, &task, run), questions))
            }
            Effect::Save => self.touch(id),
            Effect::Signal { task, run, signal } => {
                self.actions.push(Action::Signal(naming::run(id, &task, run), signal))
            }
            Effect::Stop { ref task, run, .. } => {
                self.cancel_start(id, task, run);
                self.defer(id, effect, false);
            }
            Effect::Script { task, script } => self.actions.push(Action::RunScript(id, task, script)),
            Effect::Kill { task, run } => {
                self.actions.push(Action::Kill(naming::run(id, &task, run)));
                self.send(Request::Ping);
            }
            Effect::Start { durable, ref task, run } if !self.may_start_unstored(id, task) => {
                let wait =
                    Wait::for_shortage("Waiting for the store to record the ends of its earlier runs".into());
                self.step(id, Input::Waiting(task.clone(), run, Some(wait)));
                self.defer(id, effect, durable);
            }
            // An external run's exit may be known to the agent alone, so the next run waits for the store.
            Effect::Start { durable: false, ref task, .. }
                if self.allocs.get(&id).is_some_and(|entry| self.store.has(entry.ports_batch))
                    && !self.is_external(id, task) =>
            {
                self.carry_out_stored(id, effect);
            }
            Effect::Start { durable, .. } | Effect::Acknowledge { durable, .. } => {
                self.defer(id, effect, durable)
            }
            Effect::Prepare => self.defer(id, effect, false),
            Effect::Release => {
                self.release(id);
                self.collector.look_soon(self.clock.now().instant);
                self.plan_crowded_out();
                self.alloc(id)
                    .map(|alloc| alloc.state.job.clone())
                    .iter()
                    .for_each(|job| self.plan_soon(job));
                for successor in self.successors.remove(&id).unwrap_or_default() {
                    self.step(successor, Input::Tick);
                }
                self.defer(id, effect, false);
            }
        }
    }

    /// Carries out the part of an effect that had to wait for the store.
    pub(super) fn carry_out_stored(&mut self, id: AllocId, effect: Effect) {
        match effect {
            Effect::Prepare => self.build_directory(id),
            Effect::Start { task, run, .. } => self.prepare_run(id, task, run),
            Effect::Stop { task, run, signal, timeout } => self.send(Request::Stop {
                run: naming::run(id, &task, run),
                signal: signal.0.into(),
                timeout,
            }),
            Effect::Acknowledge { task, run, .. } => {
                let name = naming::run(id, &task, run);
                self.supervisor.runs.remove(&name);
                self.release_external(&name);
                self.send(Request::Acknowledge(name));
                // The supervisor refuses to release a group that still has a run, so an earlier release may have
                // failed.
                if self.has_ended(id) {
                    self.send(Request::Release(naming::group(id)));
                }
            }
            Effect::Release => self.send(Request::Release(naming::group(id))),
            other => self.carry_out(id, other),
        }
    }

    pub(super) fn on_done(&mut self, done: Done) {
        match done {
            Done::DirectoryBuilt(id, result) => {
                self.allocs.entry(id).and_modify(|entry| entry.preparing = false);
                if self.has_ended(id) {
                    self.actions.push(Action::DropSecrets(id));
                } else {
                    self.step(id, Input::Prepared(result));
                }
                // Collection has waited for this directory, or for it to take a sticky disk.
                if self
                    .alloc(id)
                    .is_some_and(|alloc| alloc.has_ended() || alloc.group().is_some_and(|group| group.sticky))
                {
                    self.collector.look_soon(self.clock.now().instant);
                }
            }
            Done::RunPrepared(run, prepared) => self.on_run_prepared(run, prepared),
            Done::ExternalStarted(run, result) => self.on_external_started(run, result),
            Done::ExternalConcluded(run, finish) => self.on_external_concluded(&run, finish),
            Done::Released(id) => self.lease(id, Vec::new()),
            Done::CpusConfined => self.cpusets.is_busy = false,
            Done::BindsRead { binds, has_overflowed } => self.on_binds(binds, has_overflowed),
            Done::Scanned(sockets) => self.on_scanned(sockets),
            Done::Investigated(run, answers, holder) => self.on_investigated(&run, answers, holder),
            Done::DiskMeasured(usage) => self.on_measured(usage),
            Done::ChildRead(parent, child, source) => self.on_child_read(&parent, child, source),
            Done::Collected(id, result) => self.on_collected(id, result),
        }
    }

    fn announce(&mut self, id: AllocId, task: &TaskName, event: &Event) {
        METRICS.count(event);
        self.count_for_job(id, task, event);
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
            | EventKind::OutOfMemory(_)
            | EventKind::CheckFailing(_)
            | EventKind::DiskExceeded(_)
            | EventKind::LogGap(_) => {
                tracing::warn!(alloc, name, task = task.0, "{}: {kind}", kind.name());
            }
            EventKind::Received | EventKind::Setup(_) => {
                tracing::debug!(alloc, name, task = task.0, "{kind}")
            }
            _ => tracing::info!(alloc, name, task = task.0, "{}: {kind}", kind.name()),
        }
    }

    fn build_directory(&mut self, id: AllocId) {
        let Some(alloc) = self.alloc(id).filter(|alloc| !alloc.has_ended()) else { return };
        let sticky = self.inheritance(alloc).unwrap_or_else(|cause| {
            self.step(id, Input::DiskLeftBehind(cause));
            Vec::new()
        });
        self.allocs.entry(id).and_modify(|entry| entry.preparing = true);
        self.actions.push(Action::BuildDirectory(id, sticky));
    }

    pub(super) fn has_ended(&self, id: AllocId) -> bool {
        self.alloc(id).is_some_and(|alloc| alloc.has_ended())
    }
}
