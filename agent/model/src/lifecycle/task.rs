//! The life of one task, over all its runs.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::restart::{Attempts, Decision};
use super::{Effect, Event, EventKind, Exit, Finish, Outcome, Process, RunStatus, World};
use crate::ids::TaskName;
use crate::job::Task;
use crate::ports::{Collision, CollisionKind, Endpoint, Protocol};
use crate::time::{Instant, Moment, Span, Wall};

const MAX_EVENTS: usize = 32;
/// For each run, so that collisions cannot push every other event out.
const MAX_COLLISIONS: usize = 16;
const MAX_BINDS: usize = 128;

const START_PATIENCE: Duration = Duration::from_secs(60);
/// How long after `kill_timeout` we kill the cgroup ourselves, and how often we repeat that.
const SUPERVISOR_PATIENCE: Duration = Duration::from_secs(4);
const INSPECTION_PATIENCE: Duration = Duration::from_secs(5);
/// A collision that is over by the exit is its likely cause only if it was this recent.
const CAUSE_WINDOW: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// Until the allocation is ready.
    Queued,
    AwaitingPorts,
    Starting,
    Running,
    /// `failure` is set if we stop it because its start hung.
    Stopping {
        kill_at: Instant,
        failure: Option<String>,
    },
    Ending(Box<Ending>),
    Backoff {
        until: Instant,
    },
    Dead {
        failed: bool,
    },
}

/// The main process is gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub finish: Finish,
    /// We had asked it to stop.
    pub stopped: bool,
    /// The cgroup is empty, and what we wait for is the inspection of its ports.
    pub emptied: bool,
    pub likely_cause: Option<Collision>,
}

/// A port that the current run bound.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bound {
    pub protocol: Protocol,
    pub endpoint: Endpoint,
    pub pid: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskState {
    pub phase: Phase,
    /// When the phase began.
    pub since: Moment,
    /// The number of the latest run, from 1.
    pub run: u32,
    /// The latest run's main process, once it is known to have started.
    pub process: Option<Process>,
    pub restarts: u32,
    pub last_restart: Option<Wall>,
    pub finished: Option<Wall>,
    pub events: VecDeque<Event>,
    pub binds: Vec<Bound>,
    attempts: Attempts,
    /// Those reported since the last run ended.
    collisions: Vec<(Instant, Collision)>,
}

/// Why an allocation's tasks must end.
#[derive(Clone, Debug)]
pub(super) enum Halt {
    Stop(String),
    SiblingFailed(TaskName),
}

/// One task during one step.
pub(super) struct Stepper<'a> {
    pub name: &'a TaskName,
    pub spec: &'a Task,
    pub state: &'a mut TaskState,
    pub to_completion: bool,
    pub halt: Option<&'a Halt>,
    pub seed: u64,
    pub world: &'a World,
    pub effects: &'a mut Vec<Effect>,
}

impl TaskState {
    pub(super) fn new(now: Moment) -> Self {
        Self {
            phase: Phase::Queued,
            since: now,
            run: 0,
            process: None,
            restarts: 0,
            last_restart: None,
            finished: None,
            events: [Event { time: now.wall, kind: EventKind::Received }].into(),
            binds: Vec::new(),
            attempts: Attempts::new(now.instant),
            collisions: Vec::new(),
        }
    }

    /// Whether run number [`TaskState::run`] may have processes.
    pub fn has_run(&self) -> bool {
        matches!(self.phase, Phase::Starting | Phase::Running | Phase::Stopping { .. } | Phase::Ending(_))
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.phase, Phase::Dead { .. })
    }

    pub fn has_failed(&self) -> bool {
        self.phase == Phase::Dead { failed: true }
    }

    /// Whether its current run has started and is not over.
    pub fn is_running(&self) -> bool {
        self.has_run() && self.process.is_some()
    }

    pub(super) fn deadline(&self, world: &World) -> Option<Instant> {
        match &self.phase {
            Phase::AwaitingPorts => Some(self.since.instant + world.port_wait),
            Phase::Starting => Some(self.since.instant + START_PATIENCE),
            Phase::Stopping { kill_at: at, .. } | Phase::Backoff { until: at } => Some(*at),
            Phase::Ending(ending) if ending.emptied => Some(self.since.instant + INSPECTION_PATIENCE),
            // The supervisor repeats the kill for as long as a process outlives it.
            Phase::Ending(_) | Phase::Queued | Phase::Running | Phase::Dead { .. } => None,
        }
    }
}

impl Stepper<'_> {
    pub fn record(&mut self, kind: EventKind) {
        self.record_at(self.world.now.wall, kind);
    }

    fn record_at(&mut self, time: Wall, kind: EventKind) {
        let event = Event { time, kind };
        self.effects.push(Effect::Announce(self.name.clone(), event.clone()));
        if self.state.events.len() >= MAX_EVENTS {
            self.state.events.pop_front();
        }
        self.state.events.push_back(event);
    }

    pub fn enter(&mut self, phase: Phase) {
        self.state.phase = phase;
        self.state.since = self.world.now;
    }

    fn die(&mut self, failed: bool, time: Wall) {
        self.enter(Phase::Dead { failed });
        self.state.finished = Some(time);
        self.state.binds = Vec::new();
        self.state.collisions = Vec::new();
    }

    /// Fails a task that has no run.
    pub fn fail_setup(&mut self, reason: String) {
        self.record(EventKind::SetupFailure(reason));
        self.die(true, self.world.now.wall);
    }

    pub fn start(&mut self) {
        self.begin_run(self.state.run + 1);
        self.ask_to_start();
    }

    fn begin_run(&mut self, number: u32) {
        self.state.run = number;
        self.state.process = None;
        self.state.binds.clear();
        self.enter(Phase::Starting);
    }

    fn ask_to_start(&mut self) {
        self.effects.push(Effect::Start {
            task: self.name.clone(),
            run: self.state.run,
            durable: self.to_completion,
        });
    }

    fn kill_timeout(&self) -> Duration {
        self.spec.kill_timeout.min(self.world.max_kill_timeout)
    }

    /// Asks, or asks again. The supervisor signals once, and keeps its first deadline.
    pub fn ask_to_stop(&mut self, failure: Option<String>) {
        let timeout = if failure.is_some() { Duration::ZERO } else { self.kill_timeout() };
        self.state.phase =
            Phase::Stopping { kill_at: self.world.now.instant + timeout + SUPERVISOR_PATIENCE, failure };
        let (task, run, signal) = (self.name.clone(), self.state.run, self.spec.kill_signal);
        self.effects.push(Effect::Stop { task, run, signal, timeout });
    }

    /// Acts on a halt, and on deadlines other than that for ports.
    pub fn advance(&mut self) {
        let now = self.world.now;
        let due = self.state.deadline(self.world).is_some_and(|deadline| deadline <= now.instant);
        match (&mut self.state.phase, self.halt) {
            (Phase::Queued | Phase::AwaitingPorts | Phase::Backoff { .. }, Some(halt)) => {
                self.announce_halt(halt, None);
                self.die(false, now.wall);
            }
            (Phase::Starting | Phase::Running, Some(halt)) => {
                self.announce_halt(halt, Some(self.kill_timeout()));
                self.state.since = now;
                self.ask_to_stop(None);
            }
            (Phase::Starting, None) if due => {
                self.state.since = now;
                self.ask_to_stop(Some(format!("the program did not start within {}", Span(START_PATIENCE))));
            }
            (Phase::Stopping { kill_at, .. }, _) if due => {
                *kill_at = now.instant + SUPERVISOR_PATIENCE;
                self.effects.push(Effect::Kill { task: self.name.clone(), run: self.state.run });
            }
            (Phase::Ending(_), _) if due => self.inspected(),
            (Phase::Backoff { .. }, None) if due => self.enter(Phase::Queued),
            (
                Phase::Queued
                | Phase::AwaitingPorts
                | Phase::Backoff { .. }
                | Phase::Starting
                | Phase::Running,
                None,
            )
            | (Phase::Stopping { .. } | Phase::Ending(_) | Phase::Dead { .. }, _) => {}
        }
    }

    fn announce_halt(&mut self, halt: &Halt, timeout: Option<Duration>) {
        let reason = match halt {
            Halt::Stop(reason) => reason.clone(),
            Halt::SiblingFailed(sibling) => {
                self.record(EventKind::SiblingFailed(sibling.clone()));
                format!("task {:?} failed", sibling.0)
            }
        };
        self.record(EventKind::Killing { reason, timeout });
    }

    /// Takes in what the supervisor says of a run.
    pub fn observe(&mut self, run: u32, status: RunStatus) {
        // A service's restart does not wait for the store, so the kernel may be ahead of it.
        if run > self.state.run && status != RunStatus::Absent && !self.state.is_dead() {
            self.inspected();
            if !self.state.is_dead() {
                self.begin_run(run);
            }
        }
        if run != self.state.run || !self.state.has_run() {
            let task = self.name.clone();
            self.effects.extend(match status {
                RunStatus::Ended(_) => Some(Effect::Acknowledge { task, run, durable: self.to_completion }),
                RunStatus::Starting | RunStatus::Running(_) => Some(Effect::Kill { task, run }),
                RunStatus::Absent | RunStatus::Emptying(_) => None,
            });
            return;
        }

        match status {
            RunStatus::Starting => {}
            RunStatus::Running(process) => self.started(process),
            RunStatus::Emptying(finish) => self.main_is_gone(finish),
            RunStatus::Ended(finish) => {
                self.main_is_gone(finish);
                self.emptied();
            }
            // Only an acknowledgement removes a run, so one that we never saw start never did.
            RunStatus::Absent if self.state.phase == Phase::Starting => self.ask_to_start(),
            RunStatus::Absent => {
                let unknown = || {
                    Outcome::Exited(Exit::Unknown("its cgroup was removed before the exit was read".into()))
                };
                self.main_is_gone(
                    self.unwitnessed(self.state.process.map_or(Outcome::NeverRan, |_| unknown())),
                );
                self.emptied();
            }
        }
    }

    fn unwitnessed(&self, outcome: Outcome) -> Finish {
        Finish { process: None, time: self.world.now.wall, outcome, log_gap: false }
    }

    fn started(&mut self, process: Process) {
        if self.state.process.is_none() {
            self.state.process = Some(process);
            self.record_at(process.started, EventKind::Started { pid: process.pid });
        }
        if self.state.phase == Phase::Starting {
            self.enter(Phase::Running);
        }
    }

    fn main_is_gone(&mut self, mut finish: Finish) {
        let stopped = match &self.state.phase {
            Phase::Ending(_) => return,
            Phase::Stopping { failure: Some(failure), .. } => {
                finish.outcome = Outcome::Failed(failure.clone());
                false
            }
            phase => matches!(phase, Phase::Stopping { .. }),
        };
        if let (Some(process), Outcome::Exited(_)) = (finish.process, &finish.outcome) {
            self.started(process);
        }
        let recent = |(at, _): &&(Instant, Collision)| self.world.now.instant.since(*at) < CAUSE_WINDOW;
        let mut causes = self.state.collisions.iter().filter(recent).map(|(_, collision)| collision);
        let likely_cause = causes.rfind(|collision| collision.is_harmful()).cloned();
        self.enter(Phase::Ending(Box::new(Ending { finish, stopped, emptied: false, likely_cause })));
    }

    fn emptied(&mut self) {
        let Phase::Ending(ending) = &mut self.state.phase else { return };
        ending.emptied = true;
        self.state.since = self.world.now;
        if !ending.stopped && matches!(ending.finish.outcome, Outcome::Exited(_)) {
            self.effects.push(Effect::Inspect);
        } else {
            self.inspected();
        }
    }

    /// Concludes a run that is over, and decides what follows it.
    pub fn inspected(&mut self) {
        let Phase::Ending(ending) = &self.state.phase else { return };
        if !ending.emptied {
            return;
        }
        let Ending { finish, stopped, likely_cause, .. } = (**ending).clone();
        let done =
            matches!(&finish.outcome, Outcome::Exited(exit) if exit.is_success() && self.to_completion);
        let unexpected = !stopped && !done;
        let (task, run) = (self.name.clone(), self.state.run);
        self.effects.push(Effect::Acknowledge { task, run, durable: self.to_completion });
        self.state.collisions.clear();

        match &finish.outcome {
            Outcome::Exited(exit) => {
                if finish.log_gap {
                    let text = "The task ended while no Taskward process held its pipes, so its last output may be lost";
                    self.record_at(finish.time, EventKind::LogGap(text.into()));
                }
                let likely_cause = likely_cause.filter(|_| unexpected).map(Box::new);
                self.record_at(finish.time, EventKind::Terminated { exit: exit.clone(), likely_cause });
            }
            Outcome::Failed(reason) => self.record(EventKind::DriverFailure(reason.clone())),
            Outcome::NeverRan => {}
        }

        match finish.outcome {
            _ if stopped => {
                self.record(EventKind::Killed);
                self.die(false, finish.time);
            }
            Outcome::NeverRan => self.enter(Phase::Queued),
            Outcome::Failed(_) => self.give_up("Starting again would fail the same way".into(), finish.time),
            Outcome::Exited(_) if unexpected => self.apply_restart_policy(finish.time),
            Outcome::Exited(_) => self.die(false, finish.time),
        }
    }

    fn apply_restart_policy(&mut self, ended: Wall) {
        let jitter = fastrand::Rng::with_seed(self.seed ^ u64::from(self.state.run)).f64();
        match self.state.attempts.after_failure(&self.spec.restart, self.world.now.instant, jitter) {
            Decision::GiveUp(reason) => self.give_up(reason, ended),
            Decision::Restart { delay, reason } => self.restart(delay, reason),
        }
    }

    fn give_up(&mut self, reason: String, ended: Wall) {
        self.record(EventKind::NotRestarting(reason));
        self.die(true, ended);
    }

    fn restart(&mut self, delay: Duration, reason: String) {
        if self.halt.is_none() {
            self.record(EventKind::Restarting { reason, delay });
            self.state.restarts += 1;
            self.state.last_restart = Some(self.world.now.wall);
        }
        self.enter(Phase::Backoff { until: self.world.now.instant + delay });
    }

    /// Every process died with the last boot, and every instant saved is from its clock.
    pub fn rebooted(&mut self) {
        self.state.attempts = Attempts::new(self.world.now.instant);
        self.state.collisions.clear();
        let exit = Exit::Unknown("the machine was restarted".into());
        match self.state.phase {
            Phase::Dead { .. } => {}
            Phase::Queued | Phase::AwaitingPorts | Phase::Backoff { .. } => self.enter(Phase::Queued),
            // No fault of the service, so it costs no attempt.
            Phase::Starting | Phase::Running if !self.to_completion => {
                self.record(EventKind::Terminated { exit, likely_cause: None });
                self.restart(Duration::ZERO, "the machine was restarted".into());
            }
            Phase::Starting | Phase::Running | Phase::Stopping { .. } | Phase::Ending(_) => {
                self.main_is_gone(self.unwitnessed(Outcome::Exited(exit)));
                self.emptied();
                self.inspected();
            }
        }
    }

    pub fn collided(&mut self, collision: &Collision) {
        // A refusal is told however late, since nothing else will ever show it.
        if self.state.is_dead() && collision.kind != CollisionKind::Refused {
            return;
        }
        if let Phase::Ending(ending) = &mut self.state.phase
            && collision.is_harmful()
        {
            ending.likely_cause = Some(collision.clone());
        }
        // Harmless attempts get only half the room, so that they cannot hide one that matters.
        let room = if collision.is_harmful() { MAX_COLLISIONS } else { MAX_COLLISIONS / 2 };
        let known = &mut self.state.collisions;
        if known.len() < room && !known.iter().any(|(_, known)| known.repeats(collision)) {
            known.push((self.world.now.instant, collision.clone()));
            self.record(EventKind::PortCollision(Box::new(collision.clone())));
        }
    }

    /// The ports were found free, so what was in their way explains no later exit.
    pub fn forget_collisions(&mut self) {
        self.state.collisions.clear();
    }

    pub fn bound(&mut self, bound: Bound, leased: bool) {
        let binds = &mut self.state.binds;
        let room = if leased { 2 * MAX_BINDS } else { MAX_BINDS };
        if binds.len() < room
            && !binds.iter().any(|known| (known.protocol, known.endpoint) == (bound.protocol, bound.endpoint))
        {
            binds.push(bound);
        }
    }

    /// Told once for each cause in a run.
    pub fn lost_output(&mut self, cause: &str) {
        let kind = EventKind::LogGap(format!("Output is being dropped: {cause}"));
        let mut this_run = self
            .state
            .events
            .iter()
            .rev()
            .take_while(|event| !matches!(event.kind, EventKind::Started { .. }));
        if !this_run.any(|event| event.kind == kind) {
            self.record(kind);
        }
    }
}
