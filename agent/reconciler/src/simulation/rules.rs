//! The rules that hold at every moment, judged against a ledger of what really happened.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::{Hook, Task};
use taskward_model::lifecycle::{
    Alloc, AllocState, ClientStatus, Effect, EventKind, Exit, Explanation, Input, Phase, Predecessor, Stage,
    TaskState,
};
use taskward_model::time::Wall;
use taskward_supervisor::protocol;

use super::agent::MAX_KILL_TIMEOUT;
use super::disk::stored_alloc;
use super::jobs;
use super::ledger::{Placement, task_of};
use super::machine::RunKey;
use super::sim::Sim;
use crate::message::CommandError;
use crate::state::{Reconciler, Step};
use crate::store::Contents;

/// A predecessor is waited for at least this long.
const PREDECESSOR_WAIT: Duration = MAX_KILL_TIMEOUT.saturating_add(Duration::from_secs(30));
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// No deadline of ours, nor any delay that the jobs ask for, is longer.
const LONGEST_WAIT: Duration = Duration::from_mins(5);

/// Where a task is in its life, without what reports may add to it.
fn position(task: &TaskState) -> impl PartialEq {
    (std::mem::discriminant(&task.phase), task.since, task.run, task.process)
}

/// Nothing but we send these signals.
fn is_ours(exit: &protocol::Exit) -> bool {
    matches!(exit, protocol::Exit::Signal(2 | 9))
}

impl Sim {
    fn reconciler(&self) -> &Reconciler {
        &self.agent.as_ref().unwrap().reconciler
    }

    fn judge_placement(&mut self, new: &Alloc) {
        let AllocState { id, index, version, ref job, .. } = new.state;
        self.trace(format_args!("  {} is {}, version {version}", id.short(), new.name()));
        let (slot, order) = ((job.clone(), index), self.ledger.placements.len());
        self.ledger
            .placements
            .insert(id, Placement { slot, version: Arc::clone(&new.job), at: self.clock, order });
        if self.servers.is_some() {
            return;
        }
        let mut rivals = self.reconciler().job_state(job).unwrap().allocs;
        rivals
            .retain(|alloc| alloc.state.id != id && alloc.state.index == index && alloc.state.stop.is_none());
        let is_done = |alloc: &&Alloc| {
            alloc.state.version == version && alloc.client_status() == ClientStatus::Complete
        };
        let rules = [
            ("an index has one wanted allocation", rivals.iter().all(|alloc| alloc.has_ended())),
            ("a finished allocation is not placed again", !rivals.last().is_some_and(is_done)),
        ];
        self.require(&id.short(), rules);
    }

    pub fn judge_answers(&mut self) {
        let Some(agent) = &mut self.agent else { return };
        for (name, is_stop, mut answer) in std::mem::take(&mut agent.unanswered) {
            match answer.try_recv() {
                Ok(Ok(version)) => {
                    let mut versions = self.disk.synced.jobs.iter().filter(|job| job.key.id.0 == name);
                    let is_synced = versions.any(|job| {
                        job.version > version || (job.version == version && (job.stopped || !is_stop))
                    });
                    self.require(&name, [("an accepted change to a job survives a power cut", is_synced)]);
                }
                Ok(Err(CommandError::StopNotStored(_))) => {
                    let stopped =
                        self.reconciler().job_states().find(|job| job.entry.record.key.id.0 == name);
                    self.ledger.stopped.extend(stopped.map(|job| (name, job.entry.record.submitted)));
                }
                Ok(Err(_)) => {}
                Err(_) => self.agent.as_mut().unwrap().unanswered.push((name, is_stop, answer)),
            }
        }
    }

    pub fn judge_restoration(&mut self, contents: &Contents) {
        let is_back = |(name, submitted): &(String, Wall)| {
            let latest = contents.jobs.iter().rfind(|job| job.key.id.0 == *name);
            latest.is_some_and(|job| job.submitted == *submitted && !job.stopped)
        };
        let is_kept = !self.ledger.stopped.iter().any(is_back);
        self.require(&"a new agent", [("a stop that took effect outlives the agent", is_kept)]);
    }

    pub fn judge_spawn(&mut self, run: &RunKey, ports: &[u16]) {
        let is_new = self.ledger.this_boot.spawned.insert(run.clone());
        let (ledger, task) = (&self.ledger, task_of(run));
        let (placement, tasks) = (&ledger.placements[&run.alloc], ledger.tasks(run.alloc));
        let synced = stored_alloc(&self.disk.synced, run.alloc).map_or(0, |alloc| alloc.tasks[&run.task].run);
        let kept = [self.disk.contents(), &self.disk.unstored].map(|it| stored_alloc(it, run.alloc));
        let strangers = || self.machine.processes.iter().filter(|(other, _)| other.alloc != run.alloc);
        let siblings = || self.machine.processes.iter().filter(|(other, _)| other.alloc == run.alloc);

        // The wait for an allocation is counted from when the first of its successors was placed.
        let is_awaited = |earlier: &Placement| {
            let follows = |other: &Placement| other.slot == earlier.slot && other.order > earlier.order;
            let mut successors = ledger.placements.values().filter(|other| follows(other));
            follows(placement) && successors.all(|other| self.clock < other.at + PREDECESSOR_WAIT)
        };
        let is_guarded = |port: &u16| {
            let mut holders = self.machine.guarded.get(port).into_iter().flatten();
            !self.machine.has_bpf || holders.any(|(_, holder)| *holder == Some(run.alloc))
        };
        let stopped = self.servers.as_ref().and_then(|servers| servers.allocs[&run.alloc].stopped);
        let is_ready = |(name, spec): (&TaskName, &Task)| {
            let (other, boot) = ((run.alloc, name.clone()), &ledger.this_boot);
            match (tasks[&run.task].hook, spec.hook) {
                (Hook::Main, Hook::Prestart) if spec.sidecar => boot.started.contains(&other),
                (Hook::Main, Hook::Prestart) => boot.succeeded.contains(&other),
                // It may have finished in an earlier boot.
                (Hook::Poststart, Hook::Main) => {
                    boot.started.contains(&other)
                        || ledger.exits.keys().any(|(task, _)| *task == other && ledger.is_finite(task))
                }
                _ => true,
            }
        };
        let is_poststop = tasks[&run.task].hook == Hook::Poststop;
        let rules = [
            ("a task has at most one copy", siblings().all(|(other, _)| other.task != run.task)),
            ("a run is started at most once", is_new),
            ("a finished task never runs again", !ledger.finished.contains_key(&task)),
            (
                "the start of a task that must not be repeated is synced first",
                !ledger.is_finite(&task) || synced >= run.number,
            ),
            (
                "a predecessor is waited for",
                !strangers().any(|(other, _)| is_awaited(&ledger.placements[&other.alloc])),
            ),
            ("a task starts with its ports", ports.len() == jobs::group(&placement.version.job).ports.len()),
            (
                "a port has one owner",
                strangers().all(|(_, other)| !other.ports.iter().any(|port| ports.contains(port))),
            ),
            ("a port is guarded before its task starts", ports.iter().all(is_guarded)),
            (
                "the next agent would know an allocation and its ports before it runs",
                kept.iter().flatten().any(|alloc| {
                    alloc.ports.iter().map(|port| port.address.port()).eq(ports.iter().copied())
                }),
            ),
            (
                "work that the servers stopped before a reboot does not return",
                is_poststop || stopped.is_none_or(|at| at >= self.machine.booted),
            ),
            (
                "a task starts after those that it follows",
                tasks.iter().all(|(name, task)| is_ready((name, task))),
            ),
            ("a poststop task runs alone", !is_poststop || siblings().next().is_none()),
        ];
        self.require(run, rules);
    }

    /// The supervisor or a driver is about to drop its record of the run.
    pub fn judge_forgetting(&mut self, run: &RunKey) {
        let task = task_of(run);
        let stored = stored_alloc(self.disk.contents(), run.alloc).map(|alloc| &alloc.tasks[&run.task]);
        let is_stored = stored
            .is_none_or(|task| task.run > run.number || (task.run == run.number && !task.has_open_run()));
        let is_kept = match self.ledger.this_boot.executed.get(run) {
            None => true,
            Some(exited) => {
                is_stored && exited.is_some_and(|time| self.ledger.announced.contains(&(task.clone(), time)))
            }
        };
        self.require(run, [("an exit is stored before its witness forgets it", is_kept)]);
        self.ledger.finished.entry(task).and_modify(|(last, is_forgotten)| *is_forgotten |= last == run);
    }

    pub fn judge_collection(&mut self, id: AllocId) {
        let is_empty = self.machine.processes.keys().all(|run| run.alloc != id);
        let has_ended = self.reconciler().alloc(id).is_some_and(Alloc::has_ended);
        self.require(
            &id.short(),
            [("only an allocation that has ended is collected", is_empty && has_ended)],
        );
    }

    /// A deadline would end these waits too, but by failing work that had no fault.
    pub fn judge_resumption(&mut self, present: &BTreeSet<RunKey>, steps: &[Step], is_new_agent: bool) {
        let is_resumed = |Alloc { state, .. }: &Alloc| {
            let asked =
                || steps.iter().filter(|step| step.before.id == state.id).flat_map(|step| &step.effects);
            let is_under_way = |(name, task): (&TaskName, &TaskState)| {
                task.phase != Phase::Starting
                    || present.contains(&RunKey { alloc: state.id, task: name.clone(), number: task.run })
                    || asked().any(|effect| matches!(effect, Effect::Start { task, .. } if task == name))
            };
            let needs_directory = is_new_agent && state.stage == Stage::Preparing;
            state.tasks.iter().all(is_under_way)
                && (!needs_directory || asked().any(|effect| *effect == Effect::Prepare))
        };
        let all_resumed = self.reconciler().allocs().all(is_resumed);
        self.require(&"a connection", [("a request that may be lost is made again", all_resumed)]);
    }

    pub fn judge_step(&mut self, step: &Step) {
        let Step { before, input, world, effects, after: alloc } = step;
        let id = before.id;
        if !self.ledger.placements.contains_key(&id) {
            self.judge_placement(alloc);
        }
        if *input != Input::Tick || !effects.is_empty() {
            self.trace(format_args!("  {} {input:?} -> {effects:?}", id.short()));
        }
        let is_only_news = matches!(
            input,
            Input::LogTrouble(..) | Input::Bound(..) | Input::Signal(..) | Input::Collected(_)
        );
        let is_unmoved = || {
            before.tasks.values().map(position).eq(alloc.state.tasks.values().map(position))
                && effects.iter().all(|effect| {
                    matches!(effect, Effect::Save | Effect::Announce(..) | Effect::Signal { .. })
                })
        };
        let is_saved = effects.contains(&Effect::Save);
        let is_our_wait = |phase: &Phase| match phase {
            Phase::Queued | Phase::AwaitingPorts if world.unconfirmed => false,
            Phase::Queued => alloc.state.stage != Stage::Active,
            Phase::Ending(ending) => ending.emptied,
            Phase::Running | Phase::Dead { .. } => false,
            _ => true,
        };
        let is_named = |(name, task): (&TaskName, &TaskState)| {
            let awaits_its_turn =
                task.phase == Phase::Queued && self.ledger.tasks(id)[name].hook == Hook::Poststop;
            matches!(task.phase, Phase::Running | Phase::Dead { .. }) || {
                let Explanation { wait, since, text, .. } = alloc.explain(name, task, world);
                (wait.is_some() || awaits_its_turn) && since.instant <= world.now.instant && !text.is_empty()
            }
        };
        let (now, deadline) = (world.now.instant, alloc.deadline(world));
        let is_forced = |(name, task): (&TaskName, &TaskState)| {
            !matches!(task.phase, Phase::Stopping { kill_at, .. } if kill_at <= now)
                || effects.contains(&Effect::Kill { task: name.clone(), run: task.run })
        };
        let mut tasks = alloc.state.tasks.values().zip(jobs::group(&alloc.job.job).tasks.values());
        let is_doomed = tasks.any(|(task, spec)| {
            (spec.leader && task.is_dead()) || (spec.hook != Hook::Poststop && task.has_failed())
        });
        let is_overdue = |predecessor: Predecessor| {
            predecessor.time_limit.is_some_and(|limit| now.since(alloc.state.since.instant) >= limit)
        };
        let waits_too_long =
            alloc.state.stage == Stage::AwaitingPredecessor && world.predecessor.is_some_and(is_overdue);
        let is_delayed =
            |(name, task): (&TaskName, &TaskState)| match (&before.tasks[name].phase, &task.phase) {
                (Phase::Running, Phase::Delaying { until }) => {
                    alloc.task(name).is_some_and(|spec| until.since(now) >= spec.shutdown_delay)
                }
                _ => true,
            };
        let is_asked_again = |(name, task): (&TaskName, &TaskState)| {
            !matches!((input, &task.phase), (Input::Reconnected(_), Phase::Stopping { .. }))
                || effects.iter().any(|effect| matches!(effect, Effect::Stop { task, .. } if task == name))
        };
        let needs_deadline =
            alloc.state.tasks.values().any(|task| is_our_wait(&task.phase) && !task.waits_for_shortage());
        let rules = [
            ("a report about a task does not move it", !is_only_news || is_unmoved()),
            ("an overdue stop is forced", *input != Input::Tick || before.tasks.iter().all(is_forced)),
            ("a failure, or the leader's end, ends the other tasks", !is_doomed || alloc.is_stopping()),
            ("a predecessor is waited for only so long", !waits_too_long),
            ("shutdown_delay is not cut short", alloc.state.tasks.iter().all(is_delayed)),
            ("a stop that may be lost is asked for again", before.tasks.iter().all(is_asked_again)),
            ("every change is saved", is_saved || alloc.state == *before),
            ("an allocation stays ended", before.stage != Stage::Ended || alloc.has_ended()),
            ("every wait has a reason and a start", !is_saved || alloc.state.tasks.iter().all(is_named)),
            (
                "our own waits have a deadline",
                !needs_deadline || deadline.is_some_and(|at| at <= now + LONGEST_WAIT),
            ),
            ("a deadline that has come is acted on", deadline.is_none_or(|at| at > now)),
        ];
        self.require(&id.short(), rules);
        effects.iter().for_each(|effect| self.judge_effect(step, effect));
    }

    fn judge_effect(&mut self, step: &Step, effect: &Effect) {
        let (before, alloc) = (&step.before, step.before.id);
        match effect {
            Effect::Announce(task, event) => {
                self.ledger.seen.insert(event.kind.name());
                // Our own kill of a start that hung is told as that.
                if let EventKind::DriverFailure(_) = event.kind {
                    let run = RunKey { alloc, task: task.clone(), number: before.tasks[task].run };
                    self.ledger.this_boot.executed.retain(|other, exited| {
                        let exits = exited.and_then(|time| self.ledger.exits.get(&(task_of(&run), time)));
                        *other != run || exits.is_none_or(|exits| !exits.iter().all(is_ours))
                    });
                }
                let EventKind::Terminated { exit, .. } = &event.kind else { return };
                let death = ((alloc, task.clone()), event.time);
                let was = |exit| self.ledger.exits.get(&death).is_some_and(|exits| exits.contains(&exit));
                let is_real = match *exit {
                    Exit::Code(code, _) => was(protocol::Exit::Code(code)),
                    Exit::Signal(signal, _) => was(protocol::Exit::Signal(signal)),
                    Exit::OutOfMemory(_) => was(protocol::Exit::OutOfMemory),
                    Exit::Unknown(_) => self.ledger.unwitnessed.contains(&death.0),
                };
                self.require(&(alloc.short(), task, exit), [("an exit is reported as it was", is_real)]);
                self.ledger.announced.insert(death);
            }
            Effect::Release => {
                let is_empty = self.machine.processes.keys().all(|run| run.alloc != alloc);
                self.require(
                    &alloc.short(),
                    [("an allocation ends only once its cgroups are empty", is_empty)],
                );
            }
            Effect::Stop { task, run, timeout, .. } => {
                let run = RunKey { alloc, task: task.clone(), number: *run };
                let times_out = before.tasks[task].phase == Phase::Starting
                    && matches!(step.after.state.tasks[task].phase, Phase::Stopping { failure: Some(_), .. });
                let has_cause =
                    self.ledger.hung.contains(&alloc) || self.clock < self.ledger.slow_until + START_TIMEOUT;
                let skips_delay = before.tasks[task].phase == Phase::Running
                    && !jobs::group(&step.after.job.job).tasks[task].shutdown_delay.is_zero();
                let rules = [
                    ("a start times out only if something was slow", !times_out || has_cause),
                    ("max_kill_timeout holds", *timeout <= MAX_KILL_TIMEOUT),
                    ("shutdown_delay is waited out", !skips_delay),
                ];
                self.require(&run, rules);
                self.judge_killing(&run, &step.after);
            }
            Effect::Kill { task, run } => {
                self.judge_killing(&RunKey { alloc, task: task.clone(), number: *run }, &step.after)
            }
            _ => {}
        }
    }

    fn judge_killing(&mut self, run: &RunKey, alloc: &Alloc) {
        if !self.machine.is_running(run) || self.ledger.was_restarted(run) {
            return;
        }
        let (state, specs) = (&alloc.state, &jobs::group(&alloc.job.job).tasks);
        if let Phase::Stopping { failure: Some(_), .. } = state.tasks[&run.task].phase {
            // News of its start may be on the way, so only a verdict with nobody to ask is wrong.
            let is_new = state.tasks[&run.task].since.instant == self.now().instant;
            return self.require(
                run,
                [("the loss of the supervisor kills no task", self.reconciler().has_supervisor() || !is_new)],
            );
        }

        let tasks =
            || state.tasks.values().zip(specs.values()).filter(|(_, spec)| spec.hook != Hook::Poststop);
        let has_cause = state.stop.is_some()
            || tasks().any(|(task, spec)| task.has_failed() || (spec.leader && task.is_dead()))
            || tasks().all(|(task, spec)| spec.sidecar || task.is_dead());
        let own = &specs[&run.task];
        let goes_first = |other: &RunKey| {
            other.alloc == run.alloc && self.machine.is_running(other) && other.task != run.task && {
                let spec = &specs[&other.task];
                spec.leader || (own.sidecar && !spec.sidecar)
            }
        };
        let rules = [
            ("a live task is killed only for a cause", has_cause && own.hook != Hook::Poststop),
            ("the leader stops first, and sidecars last", !self.machine.processes.keys().any(goes_first)),
        ];
        self.require(run, rules);
    }
}
