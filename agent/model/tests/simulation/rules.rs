//! The rules that hold at every moment, judged against a ledger of what really happened.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::{Hook, Task};
use taskward_model::lifecycle::{
    Alloc, AllocState, ClientStatus, Effect, EventKind, Exit, Finish, Input, JobVersion, Outcome, Phase,
    Predecessor, RunStatus, Stage, TaskState, World,
};
use taskward_model::time::Wall;

use crate::agent::{Entry, MAX_KILL_TIMEOUT};
use crate::jobs;
use crate::machine::{Run, RunId};
use crate::sim::Sim;

/// A predecessor is waited for at least this long.
const PREDECESSOR_WAIT: Duration = MAX_KILL_TIMEOUT.saturating_add(Duration::from_secs(30));
/// No deadline of ours, nor any delay that the jobs ask for, is longer.
const LONGEST_WAIT: Duration = Duration::from_mins(5);

type TaskId = (AllocId, TaskName);
pub type Death = (TaskId, Wall);

pub struct Breach {
    pub rule: &'static str,
    pub detail: String,
}

struct Birth {
    job: usize,
    index: u32,
    version: Arc<JobVersion>,
    at: Duration,
}

#[derive(Default)]
pub struct Ledger {
    /// The first, since later ones may only follow from it.
    pub breach: Option<Breach>,
    /// The names of the events that were told.
    pub seen: BTreeSet<&'static str>,
    /// Exits whose event has reached the store.
    pub stored: BTreeSet<Death>,
    births: BTreeMap<AllocId, Birth>,
    exits: BTreeMap<Death, Vec<Exit>>,
    /// Tasks that did their work, with whether the kernel has been told to forget that.
    finished: BTreeMap<TaskId, bool>,
    /// The latest run that a user's restart was aimed at.
    restarted: BTreeMap<TaskId, u32>,
    this_boot: Boot,
}

#[derive(Default)]
struct Boot {
    spawned: BTreeSet<RunId>,
    executed: BTreeSet<RunId>,
    started: BTreeSet<TaskId>,
    succeeded: BTreeSet<TaskId>,
}

fn task_of(run: &RunId) -> TaskId {
    (run.alloc, run.task.clone())
}

/// Where a task is in its life, without what side work may add to it.
fn position(task: &TaskState) -> impl PartialEq {
    (std::mem::discriminant(&task.phase), task.since, task.run, task.process)
}

impl Ledger {
    /// As placed. An update in place may change policies, but no task's hook.
    fn tasks(&self, alloc: AllocId) -> &BTreeMap<TaskName, Task> {
        &jobs::group(&self.births[&alloc].version.job).tasks
    }

    fn is_finite(&self, (alloc, task): &TaskId) -> bool {
        self.tasks(*alloc)[task].runs_to_completion(self.births[alloc].version.job.kind)
    }

    fn was_restarted(&self, run: &RunId) -> bool {
        self.restarted.get(&task_of(run)) == Some(&run.number)
    }
}

impl Sim {
    pub fn breach(&mut self, rule: &'static str, detail: String) {
        self.trace(format_args!("BROKEN: {rule}: {detail}"));
        self.ledger.breach.get_or_insert(Breach { rule, detail });
    }

    /// Takes each rule with whether it holds.
    fn require<const N: usize>(&mut self, subject: &dyn std::fmt::Debug, rules: [(&'static str, bool); N]) {
        if let Some((rule, _)) = rules.into_iter().find(|(_, holds)| !holds) {
            self.breach(rule, format!("{subject:?} at {:.3}s", self.clock.as_secs_f64()));
        }
    }

    fn populated(&self) -> impl Iterator<Item = (&RunId, &Run)> {
        self.machine.runs.iter().filter(|(_, run)| run.is_populated())
    }

    pub fn note_exec(&mut self, run: &RunId) {
        self.ledger.this_boot.executed.insert(run.clone());
        self.ledger.this_boot.started.insert(task_of(run));
    }

    pub fn note_exit(&mut self, run: &RunId, exit: &Exit, unprompted: bool) {
        let (task, time) = (task_of(run), self.now().wall);
        let ledger = &mut self.ledger;
        ledger.exits.entry((task.clone(), time)).or_default().push(exit.clone());
        // Even one that is killed before its exec is reported as having started.
        ledger.this_boot.started.insert(task.clone());
        if matches!(exit, Exit::Code(0, _)) && ledger.is_finite(&task) {
            ledger.this_boot.succeeded.insert(task.clone());
            if unprompted && !ledger.was_restarted(run) {
                ledger.finished.insert(task, false);
            }
        }
    }

    pub fn note_restart(&mut self, id: AllocId, only: Option<&TaskName>) {
        for (name, task) in &self.agent.allocs[&id].alloc.state.tasks {
            if task.phase == Phase::Running && only.is_none_or(|only| only == name) {
                self.ledger.restarted.insert((id, name.clone()), task.run);
                self.ledger.finished.remove(&(id, name.clone()));
            }
        }
    }

    /// An exit that only the kernel knew is gone, and what prepares for main tasks runs again.
    pub fn note_reboot(&mut self) {
        let mut finished = std::mem::take(&mut self.ledger.finished);
        finished.retain(|(alloc, task), acknowledged| {
            *acknowledged && matches!(self.ledger.tasks(*alloc)[task].hook, Hook::Main | Hook::Poststop)
        });
        (self.ledger.finished, self.ledger.this_boot) = (finished, Boot::default());
    }

    pub fn judge_placement(&mut self, job: usize, new: &Alloc) {
        let AllocState { id, index, version, .. } = new.state;
        self.trace(format_args!("  {} is {}, version {version}", id.short(), new.name()));
        let rivals = || {
            self.allocs_of(job)
                .into_iter()
                .filter(|alloc| alloc.state.index == index && alloc.state.stop.is_none())
        };
        let is_done =
            |alloc: &Alloc| alloc.state.version == version && alloc.client_status() == ClientStatus::Complete;
        let rules = [
            ("an index has one wanted allocation", rivals().all(Alloc::has_ended)),
            ("a finished allocation is not placed again", !rivals().next_back().is_some_and(is_done)),
        ];
        self.require(&id.short(), rules);
        self.ledger.births.insert(id, Birth { job, index, version: Arc::clone(&new.job), at: self.clock });
    }

    pub fn judge_spawn(&mut self, run: &RunId, ports: &[u16]) {
        let is_new = self.ledger.this_boot.spawned.insert(run.clone());
        let (ledger, task) = (&self.ledger, task_of(run));
        let (birth, tasks) = (&ledger.births[&run.alloc], ledger.tasks(run.alloc));
        let synced = self.disk.synced.allocs.get(&run.alloc).map_or(0, |alloc| alloc.tasks[&run.task].run);
        let strangers = || self.populated().filter(|(other, _)| other.alloc != run.alloc);
        let siblings = || self.populated().filter(|(other, _)| other.alloc == run.alloc);

        // The wait for an allocation is counted from when the first of its successors was placed.
        let same_place = |other: &Birth| (other.job, other.index) == (birth.job, birth.index);
        let is_awaited = |earlier: &Birth| {
            let mut successors =
                ledger.births.values().filter(|other| same_place(other) && other.at > earlier.at);
            same_place(earlier)
                && earlier.at < birth.at
                && successors.all(|other| self.clock < other.at + PREDECESSOR_WAIT)
        };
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
                !strangers().any(|(other, _)| is_awaited(&ledger.births[&other.alloc])),
            ),
            ("a task starts with its ports", ports.len() == jobs::group(&birth.version.job).ports.len()),
            (
                "a port has one owner",
                strangers().all(|(_, other)| !other.ports.iter().any(|port| ports.contains(port))),
            ),
            ("a task starts after those that it follows", tasks.iter().all(is_ready)),
            ("a poststop task runs alone", !is_poststop || siblings().next().is_none()),
        ];
        self.require(run, rules);
    }

    pub fn judge_acknowledgement(&mut self, run: &RunId, finish: &Finish) {
        let task = task_of(run);
        let is_kept = !self.ledger.this_boot.executed.contains(run)
            || self.ledger.stored.contains(&(task.clone(), finish.time));
        self.require(run, [("an exit is stored before the kernel forgets it", is_kept)]);
        if matches!(finish.outcome, Outcome::Exited(Exit::Code(0, _))) {
            self.ledger.finished.entry(task).and_modify(|acknowledged| *acknowledged = true);
        }
    }

    /// A deadline would end these waits too, but by failing work that had no fault.
    pub fn judge_resumption(&mut self, present: &BTreeSet<RunId>, is_new_agent: bool) {
        let is_resumed = |(&id, entry): (&AllocId, &Entry)| {
            let asked =
                || self.agent.agenda.iter().filter(|(alloc, _)| *alloc == id).map(|(_, effect)| effect);
            let state = &entry.alloc.state;
            let is_under_way = |(name, task): (&TaskName, &TaskState)| {
                task.phase != Phase::Starting
                    || present.contains(&RunId { alloc: id, task: name.clone(), number: task.run })
                    || asked().any(|effect| matches!(effect, Effect::Start { task, .. } if task == name))
            };
            let needs_directory = is_new_agent && state.stage == Stage::Preparing;
            state.tasks.iter().all(is_under_way)
                && (!needs_directory || asked().any(|effect| *effect == Effect::Prepare))
        };
        let all_resumed = self.agent.allocs.iter().all(is_resumed);
        self.require(&"a connection", [("a request that may be lost is made again", all_resumed)]);
    }

    pub fn judge_step(&mut self, before: &AllocState, input: &Input, effects: &[Effect], world: &World) {
        let (id, alloc) = (before.id, self.alloc(before.id));
        let is_side_work = matches!(
            input,
            Input::LogTrouble(..)
                | Input::Collision(..)
                | Input::Bound(..)
                | Input::Signal(..)
                | Input::Collected(_)
        );
        let is_unmoved = || {
            before.tasks.values().map(position).eq(alloc.state.tasks.values().map(position))
                && effects.iter().all(|effect| {
                    matches!(effect, Effect::Save | Effect::Announce(..) | Effect::Signal { .. })
                })
        };
        let is_saved = effects.contains(&Effect::Save);
        let is_ours = |phase: &Phase| match phase {
            Phase::Queued => alloc.state.stage != Stage::Active,
            Phase::Ending(ending) => ending.emptied,
            Phase::Running | Phase::Dead { .. } => false,
            _ => true,
        };
        let is_named = |(name, task): (&TaskName, &TaskState)| {
            let awaits_its_turn =
                task.phase == Phase::Queued && self.ledger.tasks(id)[name].hook == Hook::Poststop;
            matches!(task.phase, Phase::Running | Phase::Dead { .. }) || {
                let taskward_model::lifecycle::Explanation { wait, since, text, .. } =
                    alloc.explain(name, task, world);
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
        let is_overdue =
            |predecessor: Predecessor| now.since(alloc.state.since.instant) >= predecessor.time_limit;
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
        let needs_deadline = alloc.state.tasks.values().any(|task| is_ours(&task.phase));
        let rules = [
            ("side work moves no task", !is_side_work || is_unmoved()),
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
        effects.iter().for_each(|effect| self.judge_effect(before, input, effect));
    }

    fn judge_effect(&mut self, before: &AllocState, input: &Input, effect: &Effect) {
        let alloc = before.id;
        match effect {
            Effect::Announce(task, event) => {
                self.ledger.seen.insert(event.kind.name());
                // Our own kill of a start that hung is told as that.
                if let (EventKind::DriverFailure(_), Some(run)) = (&event.kind, self.own_kill(before, task)) {
                    self.ledger.this_boot.executed.remove(&run);
                }
                let EventKind::Terminated { exit, .. } = &event.kind else { return };
                let death = ((alloc, task.clone()), event.time);
                let is_real = self.ledger.exits.get(&death).is_some_and(|exits| exits.contains(exit));
                let is_cut_off = matches!(input, Input::Rebooted(_)) && matches!(exit, Exit::Unknown(_));
                self.require(
                    &(alloc.short(), task, exit),
                    [("an exit is never invented", is_real || is_cut_off)],
                );
                self.agent.store.pending.deaths.push(death);
            }
            Effect::Release => {
                let is_empty = self.populated().all(|(run, _)| run.alloc != alloc);
                self.require(
                    &alloc.short(),
                    [("an allocation ends only once its cgroups are empty", is_empty)],
                );
            }
            Effect::Stop { task, run, timeout, .. } => {
                let run = RunId { alloc, task: task.clone(), number: *run };
                let skips_delay = before.tasks[task].phase == Phase::Running
                    && !jobs::group(&self.alloc(alloc).job.job).tasks[task].shutdown_delay.is_zero();
                let rules = [
                    ("max_kill_timeout holds", *timeout <= MAX_KILL_TIMEOUT),
                    ("shutdown_delay is waited out", !skips_delay),
                ];
                self.require(&run, rules);
                self.judge_killing(&run);
            }
            Effect::Kill { task, run } => {
                self.judge_killing(&RunId { alloc, task: task.clone(), number: *run })
            }
            _ => {}
        }
    }

    /// The task's run, if it died of SIGKILL, which nothing but we send.
    fn own_kill(&self, state: &AllocState, task: &TaskName) -> Option<RunId> {
        let run = RunId { alloc: state.id, task: task.clone(), number: state.tasks[task].run };
        let RunStatus::Ended(finish) = &self.machine.runs.get(&run)?.status else { return None };
        matches!(finish.outcome, Outcome::Exited(Exit::Signal(9, _))).then_some(run)
    }

    fn judge_killing(&mut self, run: &RunId) {
        if !self.machine.runs.get(run).is_some_and(Run::is_alive) || self.ledger.was_restarted(run) {
            return;
        }
        let alloc = self.alloc(run.alloc);
        let (state, specs) = (&alloc.state, &jobs::group(&alloc.job.job).tasks);
        if let Phase::Stopping { failure: Some(_), .. } = state.tasks[&run.task].phase {
            // News of its start may be on the way, so only a verdict with nobody to ask is wrong.
            let is_new = state.tasks[&run.task].since.instant == self.now().instant;
            return self.require(
                run,
                [("the loss of the supervisor kills no task", self.agent.connected || !is_new)],
            );
        }

        let tasks =
            || state.tasks.values().zip(specs.values()).filter(|(_, spec)| spec.hook != Hook::Poststop);
        let has_cause = state.stop.is_some()
            || tasks().any(|(task, spec)| task.has_failed() || (spec.leader && task.is_dead()))
            || tasks().all(|(task, spec)| spec.sidecar || task.is_dead());
        let own = &specs[&run.task];
        let goes_first = |(other, facts): (&RunId, &Run)| {
            other.alloc == run.alloc && facts.is_alive() && other.task != run.task && {
                let spec = &specs[&other.task];
                spec.leader || (own.sidecar && !spec.sidecar)
            }
        };
        let rules = [
            ("a live task is killed only for a cause", has_cause && own.hook != Hook::Poststop),
            ("the leader stops first, and sidecars last", !self.machine.runs.iter().any(goes_first)),
        ];
        self.require(run, rules);
    }
}
