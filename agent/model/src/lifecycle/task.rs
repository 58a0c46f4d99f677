//! The life of one task, over all its runs.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::order::Halt;
use super::restart::Attempts;
use super::{Effect, Event, EventKind, Finding, Finish, HookOutputs, Process, StopCause, World};
use crate::ids::TaskName;
use crate::job::{Hook, Kind, Signal, Task};
use crate::ports::{Collision, Endpoint, Protocol};
use crate::time::{Instant, Moment, Span, Wall};

const MAX_EVENTS: usize = 32;

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How long after `kill_timeout` we kill the cgroup ourselves, and how often we repeat that.
const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(4);
const INSPECTION_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// The task waits until the allocation is ready and it is the task's turn.
    Queued,
    AwaitingPorts,
    Starting,
    Running,
    /// The task is still running, during its `shutdown_delay`.
    Delaying {
        until: Instant,
    },
    /// `failure` is set if we stop it because its start hung.
    Stopping {
        kill_at: Instant,
        failure: Option<String>,
        /// The supervisor has missed its deadline, and we have killed the run ourselves.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_forced: bool,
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
    #[serde(default)]
    pub is_forced: bool,
    /// `None` until the cgroup is empty, since the driver may amend the exit until then.
    #[serde(default)]
    pub findings: Option<Vec<Finding>>,
    /// We wait for the answer to [`Effect::Investigate`], and then for the inspection.
    #[serde(default)]
    pub is_investigated: bool,
    /// The exit is being explained before its driver is done, so nothing may follow from it yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_early: bool,
    /// The exit has had its event.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_announced: bool,
    /// The run began before the machine was restarted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_of_earlier_boot: bool,
}

/// Something external that a start is waiting for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub subject: Awaited,
    pub text: String,
    /// Counted from when the wait for this subject began.
    #[serde(rename = "patience")]
    pub time_limit: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Awaited {
    /// The daemon behind a driver.
    #[serde(rename = "Engine")]
    Driver,
    Image,
    Artifact,
    /// A template, a Vault token or an identity.
    #[serde(rename = "Supply")]
    Hook,
    Network,
    /// A CSI volume.
    Volume,
    /// The node is short of something. That is not the task's fault, so the wait has no time limit.
    Shortage,
}

impl Wait {
    pub fn for_shortage(text: String) -> Self {
        Self { subject: Awaited::Shortage, text, time_limit: Duration::ZERO }
    }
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
    /// The index of the latest event that has been dropped to make room.
    #[serde(default, skip_serializing_if = "super::event::is_zero")]
    pub dropped_event: u64,
    pub binds: Vec<Bound>,
    /// What the start is waiting for. Set only while the task is starting.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait: Option<Box<Wait>>,
    #[serde(rename = "supplied", default, skip_serializing_if = "HookOutputs::is_empty")]
    pub hook_outputs: HookOutputs,
    #[serde(rename = "ailment", default, skip_serializing_if = "Option::is_none")]
    pub(super) stop_cause: Option<StopCause>,
    /// How many of the current run's OOM kills have been reported.
    #[serde(default, skip_serializing_if = "super::event::is_zero")]
    pub(super) oom_kills: u64,
    /// It is being stopped only to be started again.
    pub(super) restart_requested: bool,
    pub(super) attempts: Attempts,
    /// The collisions reported since the last run ended.
    pub(super) collisions: Vec<(Instant, Collision)>,
}

/// One task during one step.
pub(super) struct Stepper<'a> {
    pub name: &'a TaskName,
    pub spec: &'a Task,
    pub state: &'a mut TaskState,
    pub kind: Kind,
    /// The task's own `shutdown_delay`, plus what is left of the group's.
    pub shutdown_delay: Duration,
    pub halt: Option<&'a Halt>,
    /// No task that must stop before it still has a run.
    pub is_next_to_stop: bool,
    pub is_next_to_restart: bool,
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
            events: [Event { time: now.wall, kind: EventKind::Received, index: 0 }].into(),
            dropped_event: 0,
            binds: Vec::new(),
            wait: None,
            hook_outputs: HookOutputs::default(),
            stop_cause: None,
            oom_kills: 0,
            restart_requested: false,
            attempts: Attempts::new(now.instant),
            collisions: Vec::new(),
        }
    }

    /// The events since it last started, the latest first.
    pub fn latest_events(&self) -> impl Iterator<Item = &Event> {
        self.events.iter().rev().take_while(|event| !matches!(event.kind, EventKind::Started { .. }))
    }

    /// Whether run number [`TaskState::run`] may have processes.
    pub fn has_open_run(&self) -> bool {
        !matches!(
            self.phase,
            Phase::Queued | Phase::AwaitingPorts | Phase::Backoff { .. } | Phase::Dead { .. }
        )
    }

    /// Whether it has ever been started.
    pub fn has_run(&self) -> bool {
        self.run > 0
    }

    pub fn waits_for_shortage(&self) -> bool {
        self.wait.as_ref().is_some_and(|wait| wait.subject == Awaited::Shortage)
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.phase, Phase::Dead { .. })
    }

    pub fn has_failed(&self) -> bool {
        self.phase == Phase::Dead { failed: true }
    }

    /// Whether its current run has started and is not over.
    pub fn is_running(&self) -> bool {
        self.has_open_run() && self.process.is_some()
    }

    /// The collision that probably ended its last run.
    pub fn last_cause(&self) -> Option<&Collision> {
        self.events.iter().rev().find_map(|event| match &event.kind {
            EventKind::Terminated { likely_cause, .. } => Some(likely_cause.as_deref()),
            _ => None,
        })?
    }

    pub(super) fn deadline(&self, world: &World) -> Option<Instant> {
        match &self.phase {
            Phase::AwaitingPorts => Some(self.since.instant + world.port_wait),
            Phase::Starting if self.waits_for_shortage() => None,
            // Time the start from `able_since` at the earliest, since a new agent has to repeat the start's work.
            Phase::Starting => {
                let time_limit = self.wait.as_ref().map_or(START_TIMEOUT, |wait| wait.time_limit);
                Some(self.since.instant.max(world.able_since) + time_limit)
            }
            Phase::Stopping { kill_at: at, .. }
            | Phase::Delaying { until: at }
            | Phase::Backoff { until: at } => Some(*at),
            Phase::Ending(ending) if ending.emptied => Some(self.since.instant + INSPECTION_TIMEOUT),
            // The supervisor repeats the kill for as long as a process outlives it.
            Phase::Ending(_) | Phase::Queued | Phase::Dead { .. } => None,
            Phase::Running => self.hook_outputs.changed.as_ref().map(|(due, _)| *due),
        }
    }
}

impl Stepper<'_> {
    pub fn record(&mut self, kind: EventKind) {
        self.record_at(self.world.now.wall, kind);
    }

    pub fn record_at(&mut self, time: Wall, kind: EventKind) {
        self.save();
        let event = Event { time, kind, index: 0 };
        self.effects.push(Effect::Announce(self.name.clone(), event.clone()));
        if self.state.events.len() >= MAX_EVENTS
            && let Some(dropped) = self.state.events.pop_front()
        {
            self.state.dropped_event = self.state.dropped_event.max(dropped.index);
        }
        self.state.events.push_back(event);
    }

    pub fn save(&mut self) {
        self.effects.push(Effect::Save);
    }

    pub fn ends_on_success(&self) -> bool {
        self.spec.runs_to_completion(self.kind)
    }

    pub fn enter(&mut self, phase: Phase) {
        self.save();
        self.state.wait.take_if(|_| phase != Phase::Starting);
        self.state.phase = phase;
        self.state.since = self.world.now;
    }

    pub fn die(&mut self, failed: bool, time: Wall) {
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

    pub fn begin_run(&mut self, number: u32) {
        self.state.run = number;
        self.state.process = None;
        self.state.binds.clear();
        self.state.wait = None;
        self.state.restart_requested = false;
        self.state.stop_cause = None;
        self.state.oom_kills = 0;
        self.state.hook_outputs.changed = None;
        self.enter(Phase::Starting);
    }

    pub fn ask_to_start(&mut self) {
        self.effects.push(Effect::Start {
            task: self.name.clone(),
            run: self.state.run,
            durable: self.ends_on_success(),
        });
    }

    /// Records what a start waits for. An update about the same subject does not extend the deadline.
    pub fn waiting(&mut self, run: u32, wait: Option<&Wait>) {
        let before = self.state.wait.as_deref();
        if self.state.phase != Phase::Starting || self.state.run != run || before == wait {
            return;
        }
        if before.map(|wait| wait.subject) != wait.map(|wait| wait.subject) {
            self.enter(Phase::Starting);
        }
        self.state.wait = wait.cloned().map(Box::new);
        if let Some(wait) = wait {
            let is_drivers = matches!(wait.subject, Awaited::Driver | Awaited::Image);
            self.record(if is_drivers { EventKind::Driver } else { EventKind::Notice }(wait.text.clone()));
        }
    }

    pub fn kill_timeout(&self) -> Duration {
        self.spec.kill_timeout.min(self.world.max_kill_timeout)
    }

    /// Requests a stop, or repeats the request. The supervisor signals only once, and keeps its first deadline.
    pub fn ask_to_stop(&mut self, failure: Option<String>) {
        let timeout = if failure.is_some() { Duration::ZERO } else { self.kill_timeout() };
        let is_forced = matches!(self.state.phase, Phase::Stopping { is_forced: true, .. });
        self.state.phase = Phase::Stopping {
            kill_at: self.world.now.instant + timeout + SUPERVISOR_TIMEOUT,
            failure,
            is_forced,
        };
        self.save();
        let (task, run, signal) = (self.name.clone(), self.state.run, self.spec.kill_signal);
        self.effects.push(Effect::Stop { task, run, signal, timeout });
    }

    /// Acts on a halt, and on deadlines other than that for ports.
    pub fn advance(&mut self) {
        let now = self.world.now;
        let due = self.state.deadline(self.world).is_some_and(|deadline| deadline <= now.instant);
        match (&mut self.state.phase, self.halt) {
            (Phase::Queued | Phase::AwaitingPorts | Phase::Backoff { .. }, Some(halt)) => {
                let reason = self.announce_halt(halt);
                self.record(EventKind::Killing { reason, timeout: None });
                self.die(false, now.wall);
            }
            (Phase::Starting | Phase::Running, Some(halt)) => {
                let reason = self.announce_halt(halt);
                self.begin_stop(reason);
            }
            (Phase::Starting | Phase::Running, None) if self.world.shutting_down && self.is_next_to_stop => {
                self.state.stop_cause = Some(StopCause::Shutdown);
                self.begin_stop("the machine is shutting down".into());
            }
            (Phase::Running, None) if self.state.restart_requested && self.is_next_to_restart => {
                self.begin_stop("a restart was asked for".into())
            }
            (Phase::Running, None) if due => self.act_on_changes(),
            (Phase::Delaying { .. }, _) if due => self.enter_stopping(None),
            (Phase::Starting, None) if due => {
                let failure = match self.state.wait.take() {
                    Some(wait) => format!("Gave up after {}: {}", Span(wait.time_limit), wait.text),
                    None => format!("the program did not start within {}", Span(START_TIMEOUT)),
                };
                self.enter_stopping(Some(failure));
            }
            (Phase::Stopping { kill_at, is_forced, .. }, _) if due => {
                (*kill_at, *is_forced) = (now.instant + SUPERVISOR_TIMEOUT, true);
                self.save();
                self.effects.push(Effect::Kill { task: self.name.clone(), run: self.state.run });
            }
            (Phase::Ending(_), _) if due => self.conclude(false),
            (Phase::Backoff { .. }, None) if due => self.enter(Phase::Queued),
            (
                Phase::Queued
                | Phase::AwaitingPorts
                | Phase::Backoff { .. }
                | Phase::Starting
                | Phase::Running,
                None,
            )
            | (Phase::Delaying { .. } | Phase::Stopping { .. } | Phase::Ending(_) | Phase::Dead { .. }, _) => {
            }
        }
    }

    /// Returns the reason, for the `Killing` event.
    fn announce_halt(&mut self, halt: &Halt) -> String {
        let (event, reason) = match halt {
            Halt::Stop(reason) => return reason.clone(),
            Halt::SiblingFailed(sibling) => {
                (EventKind::SiblingFailed(sibling.clone()), format!("task {:?} failed", sibling.0))
            }
            Halt::LeaderDead => (EventKind::LeaderDead, "the leader has ended".into()),
            Halt::MainTasksDead => (EventKind::MainTasksDead, "the main tasks have ended".into()),
        };
        self.record(event);
        reason
    }

    pub fn begin_stop(&mut self, reason: String) {
        let delay = self.shutdown_delay;
        let delayed = self.state.phase == Phase::Running && !delay.is_zero();
        if delayed {
            self.record(EventKind::ShutdownDelay(delay));
        }
        self.record(EventKind::Killing { reason, timeout: Some(self.kill_timeout()) });
        if delayed {
            self.enter(Phase::Delaying { until: self.world.now.instant + delay })
        } else {
            self.enter_stopping(None)
        }
    }

    fn enter_stopping(&mut self, failure: Option<String>) {
        self.state.since = self.world.now;
        self.ask_to_stop(failure);
    }

    /// Restarts the task without using up an attempt. A task that is waiting out its restart delay starts now.
    pub fn request_restart(&mut self) {
        match self.state.phase {
            Phase::Running => {
                self.record(EventKind::RestartSignaled);
                self.state.restart_requested = true;
            }
            Phase::Backoff { .. } => {
                self.record(EventKind::RestartSignaled);
                self.enter(Phase::Queued);
            }
            _ => {}
        }
    }

    /// Queues a task that has finished.
    pub fn revive(&mut self) {
        if self.state.phase == (Phase::Dead { failed: false }) && self.spec.hook != Hook::Poststop {
            self.record(EventKind::RestartSignaled);
            (self.state.process, self.state.finished) = (None, None);
            self.state.restarts += 1;
            self.state.last_restart = Some(self.world.now.wall);
            self.enter(Phase::Queued);
        }
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.state.is_running() {
            self.record(EventKind::Signaling(signal.0));
            self.effects.push(Effect::Signal { task: self.name.clone(), run: self.state.run, signal });
        }
    }
}
