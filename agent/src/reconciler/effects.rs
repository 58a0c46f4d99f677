//! Carries out what the lifecycle asks for, and takes in the results.

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::Signal;
use taskward_model::lifecycle::{Effect, Event, EventKind, Input};
use taskward_supervisor::protocol::Request;
use taskward_supervisor::{main_cgroup, signal_main};
use taskward_sys::cgroup::Cgroup;
use tokio::sync::Mutex;

use super::release::cleaned;
use super::{Done, Reconciler};
use crate::blocking::{BUILDING, aside};
use crate::metrics::METRICS;
use crate::{allocdir, naming};

impl Reconciler {
    pub(super) fn carry_out(&mut self, id: AllocId, effect: Effect) {
        if let Effect::Start { task, run, .. } = &effect {
            self.begin_timing(id, task, *run);
        }
        match effect {
            Effect::Announce(task, event) => self.announce(id, &task, &event),
            Effect::ClaimPorts { movable } => self.claim_ports(id, movable),
            Effect::Inspect => self.inspect(id),
            Effect::Save => self.touch(id),
            Effect::Signal { task, run, signal } => self.send_signal(id, &task, run, signal),
            Effect::Stop { ref task, run, .. } => {
                self.call_off(id, task, run);
                self.store.defer(id, effect, false);
            }
            Effect::Script { task, script } => self.run_script(id, task, script),
            Effect::Kill { task, run } => {
                let cgroup = self.host.cgroup(id, &task, run);
                let kill = move || main_cgroup(&cgroup).iter().chain([&cgroup]).try_for_each(Cgroup::kill);
                self.work.spawn(cleaned(aside(kill)));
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
                self.fd_budget.give_up(id);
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
            Effect::Stop { task, run, signal, timeout } => self.send(Request::Stop {
                run: naming::run(id, &task, run),
                signal: signal.0.into(),
                timeout,
            }),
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
            Effect::Release => self.send(Request::Release(naming::group(id))),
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
            Done::Resolved { alloc, task, run, request } => self.start(alloc, task, run, request),
            Done::CalledOff => {}
            Done::Booted(run, request) => self.on_booted(&run, request),
            Done::Concluded(run, finish) => self.on_concluded(&run, finish),
            Done::Released(id) => self.lease(id, Vec::new()),
            Done::CpusetsUpdated => self.cpusets.is_busy = false,
            Done::Scanned(scanned) => self.on_scanned(*scanned),
            Done::Cleaned(result) => result.unwrap_or_else(|error| tracing::warn!("{error}")),
        }
    }

    /// It needs no supervisor, so one that is being replaced cannot lose it.
    fn send_signal(&mut self, id: AllocId, task: &TaskName, run: u32, signal: Signal) {
        // The lock is fair, which keeps signals in order.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
        let cgroup = self.host.cgroup(id, task, run);
        self.work.spawn(cleaned(async move {
            let _turn = ONE_AT_A_TIME.lock().await;
            aside(move || signal_main(&cgroup, signal.0.into())).await
        }));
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
        self.work.spawn(async move {
            let built = BUILDING.run(move || Ok(allocdir::build(&allocs, &alloc, &sticky)?)).await.flatten();
            Done::Prepared(id, built.map_err(|error| error.to_string()))
        });
    }

    pub(super) fn has_ended(&self, id: AllocId) -> bool {
        self.alloc(id).is_some_and(|alloc| alloc.has_ended())
    }
}
