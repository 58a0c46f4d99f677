//! One run, from its fork to its empty cgroup.
//!
//! ```text
//! Forking ─► Launching ─► Running ─► Reaping ─► Emptying ─► Flushing ─► Ended
//!             Reserved ─────┘│                      ▲
//!                            └──────────────────────┘
//! ```
//!
//! Each phase waits for at most one descriptor and one deadline. [`Run::advance`] looks at the
//! kernel's state and not at what woke it, so a needless call does no harm.

mod begin;
mod evidence;
mod output;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use taskward_causes::Stop;
use taskward_ebpf::{CauseRecords, CgroupLocation, Slots};
use taskward_sys::cgroup::{Cgroup, Events, KILL_INTERVAL};
use taskward_sys::controllers::Controllers;
use taskward_sys::process::{self, Orphan, Pidfd};

use crate::exit::{self, Evidence};
use crate::logs::Logs;
use crate::protocol::{End, Outcome, RunId, RunState, Started, Witness};
use crate::record::{Main, Record};
use crate::spawn::{Gate, Progress};

/// How long an exit waits for the last output to reach its file. This bounds how much a slow disk delays a restart.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);
/// How long another process is given to reap a dead orphan.
const REAP_TIMEOUT: Duration = Duration::from_secs(3);

/// What all runs share.
pub struct Context {
    pub tree: Cgroup,
    pub controllers: Controllers,
    pub pid_namespace: u32,
    /// `None` where BPF is off.
    pub slots: Option<Slots>,
    pub causes: Option<CauseRecords>,
    /// If not, the cgroups' counts are polled.
    pub bpf_records_oom_kills: bool,
    pub logs: Logs,
    /// A warning for the agent's log. Only the latest is kept while no agent is connected.
    pub warning: Option<String>,
    /// The inits of removed runs that could not be reaped yet.
    pub unreaped: Vec<u32>,
}

impl Context {
    /// Turns a failure that the run can survive into a warning.
    pub fn tolerate<T>(&mut self, result: Result<T, impl ToString>) -> Option<T> {
        result.map_err(|error| self.warning = Some(error.to_string())).ok()
    }
}

pub enum Phase {
    /// The run is waiting to be told of its external process, or of the end of one that cannot be watched.
    Reserved,
    /// The init of its sandbox has yet to fork the main process.
    Forking {
        init: Pidfd,
        gate: Gate,
    },
    Launching {
        main: Pidfd,
        gate: Gate,
    },
    /// The launcher has given up, and is about to exit.
    Failing {
        main: Pidfd,
        outcome: Outcome,
    },
    Running {
        main: Pidfd,
    },
    /// The process is not our child and has no slot, so only its pidfd has the status, and only once it is reaped.
    Reaping {
        main: Pidfd,
        until: Duration,
    },
    /// Its main process cannot be named from here, so only the cgroup is watched.
    Opaque {
        events: Events,
    },
    /// The end is in the record. `events` is `None` if it could not be opened; we then poll.
    Emptying {
        events: Option<Events>,
        again: Duration,
    },
    Flushing {
        until: Duration,
    },
    Ended,
}

pub struct Run {
    pub id: RunId,
    pub cgroup: Cgroup,
    /// `None` if the cgroup could not be made.
    pub cgroup_id: Option<u64>,
    pub record: Record,
    pub phase: Phase,
    /// The pid of its sandbox's init, if that is our child. It cannot be reused before we reap it.
    pub init: Option<u32>,
}

impl Run {
    /// The ids of the run's exit slots: that of its own cgroup, and that of its external process's.
    pub fn slots(&self) -> impl Iterator<Item = u64> + use<> {
        self.cgroup_id
            .into_iter()
            .chain(self.record.external_cgroup.as_ref().map(|external_cgroup| external_cgroup.id))
    }

    /// Points the run's last exit slot at its main process.
    pub fn arm(&self, context: &mut Context) -> Result<(), taskward_ebpf::Error> {
        let place =
            if self.outside().is_some() { CgroupLocation::Outside } else { CgroupLocation::AmongRuns };
        self.reserve_causes(context);
        match (&mut context.slots, self.slots().last(), self.record.main) {
            (
                Some(slots),
                Some(cgroup),
                Some(Main { started: Started { pid: Some(pid), .. }, pid_namespace, .. }),
            ) => slots.arm(cgroup, place, self.record.tag.into(), pid_namespace, pid),
            _ => Ok(()),
        }
    }

    /// The external process's cgroup, if that is not beneath the run's own.
    fn outside(&self) -> Option<Cgroup> {
        self.record
            .external_cgroup
            .as_ref()
            .filter(|external_cgroup| !external_cgroup.path.starts_with(self.cgroup.path()))?
            .cgroup()
    }

    /// The cgroup that holds all its processes.
    pub fn processes(&self) -> Cgroup {
        self.outside().unwrap_or_else(|| self.cgroup.clone())
    }

    pub fn state(&self) -> RunState {
        let started = self.record.main.map(|main| main.started);
        match (&self.phase, self.record.end.clone()) {
            (Phase::Ended, Some(end)) => RunState::Ended(started, end),
            (_, Some(end)) => RunState::Emptying(started, end),
            (Phase::Reserved, None) if started.is_none() => RunState::Reserved,
            (Phase::Forking { .. } | Phase::Launching { .. } | Phase::Failing { .. }, None) => {
                RunState::Starting
            }
            (_, None) => RunState::Running(started.unwrap_or(Started { pid: None, unix_nanos: 0 })),
        }
    }

    pub fn interest(&self) -> Option<(BorrowedFd<'_>, EventFlags)> {
        match &self.phase {
            Phase::Forking { gate, .. } | Phase::Launching { gate, .. } => {
                Some((gate.as_fd(), EventFlags::IN))
            }
            Phase::Failing { main, .. } | Phase::Running { main } => Some((main.as_fd(), EventFlags::IN)),
            Phase::Reaping { main, .. } => Some((main.as_fd(), EventFlags::HUP)),
            Phase::Opaque { events } => Some((events.as_fd(), EventFlags::PRI)),
            Phase::Emptying { events, .. } => events.as_ref().map(|events| (events.as_fd(), EventFlags::PRI)),
            Phase::Reserved | Phase::Flushing { .. } | Phase::Ended => None,
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        match self.phase {
            Phase::Reserved
            | Phase::Forking { .. }
            | Phase::Launching { .. }
            | Phase::Failing { .. }
            | Phase::Running { .. }
            | Phase::Opaque { .. } => self.record.kill_at,
            Phase::Reaping { until, .. }
            | Phase::Emptying { again: until, .. }
            | Phase::Flushing { until } => Some(until),
            Phase::Ended => None,
        }
    }

    fn signal(&self, signal: i32, context: &mut Context) {
        if let Phase::Launching { main, .. } | Phase::Running { main } = &self.phase {
            context.tolerate(main.signal(signal));
        }
    }

    /// Stops the run. A repeated call can bring the deadline forward, but sends no second signal, since many programs
    /// take that as an order to skip their cleanup.
    pub fn stop(&mut self, signal: i32, kill_at: Duration, context: &mut Context) {
        if self.record.end.is_some() {
            return;
        }
        match self.phase {
            // No program is running yet, so there is nothing to signal.
            Phase::Forking { .. } => return self.phase = self.finish(exit::now(Outcome::NeverRan), context),
            Phase::Reserved => self.record.owed_signal = Some(signal),
            _ if self.record.kill_at.is_none() => self.ask_to_stop(signal, context),
            _ => {}
        }
        self.record.kill_at = Some(self.record.kill_at.map_or(kill_at, |earlier| earlier.min(kill_at)));
        self.save(context);
    }

    fn ask_to_stop(&mut self, signal: i32, context: &mut Context) {
        let own =
            self.record.external_cgroup.as_ref().and_then(|external_cgroup| external_cgroup.stop_signal);
        let signal = own.filter(|_| signal != 0).unwrap_or(signal);
        self.note_stop(Stop::Asked(signal as u8), context);
        self.signal(signal, context);
    }

    /// Records our part in the run's end before we play it, unless the main process has ended without us.
    fn note_stop(&mut self, stop: Stop, context: &mut Context) {
        let has_ended = matches!(&self.phase, Phase::Running { main } if main.wait_for_exit(Duration::ZERO));
        if !has_ended && self.record.stop.replace(stop) != Some(stop) {
            self.save(context);
        }
    }

    /// Called when the log thread has moved what this run wrote.
    pub fn flushed(&mut self, context: &mut Context) {
        if let Phase::Flushing { .. } = self.phase {
            self.phase = self.settle(context);
        }
    }

    /// Moves on as far as the facts allow.
    pub fn advance(&mut self, now: Duration, context: &mut Context) {
        if self.record.end.is_none() && self.record.kill_at.is_some_and(|at| at <= now) {
            self.note_stop(Stop::Forced, context);
            // The main process may have moved itself out of the cgroup.
            self.signal(libc::SIGKILL, context);
            context.tolerate(self.processes().kill());
            context.tolerate(context.controllers.thaw(&self.processes()));
            self.record.kill_at = Some(now + KILL_INTERVAL);
            if let Phase::Reserved = self.phase {
                let outcome = Outcome::Unknown(match self.record.main {
                    Some(_) => "its driver did not stop it in time".into(),
                    None => "it was stopped before anyone said whether it had started".into(),
                });
                self.phase = self.finish(exit::now(outcome), context);
            }
        }
        loop {
            let phase = std::mem::replace(&mut self.phase, Phase::Ended);
            let before = std::mem::discriminant(&phase);
            self.phase = self.next(phase, now, context);
            if std::mem::discriminant(&self.phase) == before {
                return;
            }
        }
    }

    fn next(&mut self, phase: Phase, now: Duration, context: &mut Context) -> Phase {
        let dead = |main: &Pidfd| main.wait_for_exit(Duration::ZERO);
        match phase {
            Phase::Forking { init, gate } => self.await_fork(init, gate, context),
            Phase::Launching { main, gate } => match gate.progress() {
                Progress::Pending | Progress::Forked(_) => Phase::Launching { main, gate },
                Progress::Passed => {
                    self.record.bad_program = gate.flaw();
                    Phase::Running { main }
                }
                Progress::Failed(cause, errno) => {
                    Phase::Failing { main, outcome: exit::start_failure(cause, errno) }
                }
            },
            Phase::Failing { main, outcome } if dead(&main) => {
                main.reap();
                self.finish(exit::now(outcome), context)
            }
            Phase::Running { main } if dead(&main) => match self.evidence(Some(&main), context) {
                evidence if evidence.status().is_some() => self.finish(evidence.end(), context),
                _ => Phase::Reaping { main, until: now + REAP_TIMEOUT },
            },
            Phase::Reaping { main, until } => {
                let seen = match main.orphan_status() {
                    Orphan::Status(status) => Some((status, Witness::Pidfd)),
                    Orphan::NotReaped if now < until => return Phase::Reaping { main, until },
                    Orphan::NotReaped | Orphan::Forgotten => None,
                };
                self.finish(Evidence { seen, ..self.evidence(None, context) }.end(), context)
            }
            Phase::Opaque { events } if context.tolerate(events.populated()) == Some(false) => {
                self.finish(self.evidence(None, context).end(), context)
            }
            Phase::Emptying { events, .. } => self.empty(events, now, context),
            Phase::Flushing { until } if until <= now => self.settle(context),
            waiting @ (Phase::Reserved
            | Phase::Failing { .. }
            | Phase::Running { .. }
            | Phase::Opaque { .. }
            | Phase::Flushing { .. }
            | Phase::Ended) => waiting,
        }
    }

    /// Records that the main process is gone.
    pub fn finish(&mut self, end: End, context: &mut Context) -> Phase {
        self.record.end = Some(end);
        self.save(context);
        Phase::Emptying { events: None, again: Duration::ZERO }
    }

    fn empty(&mut self, events: Option<Events>, now: Duration, context: &mut Context) -> Phase {
        let cgroup = self.processes();
        if cgroup.exists() {
            let events = events.or_else(|| context.tolerate(cgroup.events()));
            if events.as_ref().and_then(|events| context.tolerate(events.populated())) != Some(false) {
                context.tolerate(cgroup.kill());
                return Phase::Emptying { events, again: now + KILL_INTERVAL };
            }
        }
        if context.logs.flush(&self.id) {
            Phase::Flushing { until: now + FLUSH_TIMEOUT }
        } else {
            self.settle(context)
        }
    }

    fn settle(&mut self, context: &mut Context) -> Phase {
        self.record.settled = true;
        self.save(context);
        Phase::Ended
    }

    fn save(&self, context: &mut Context) {
        context.tolerate(self.record.write(&self.cgroup));
    }

    /// Removes the cgroup first: a slot without one is swept up, while a cgroup without its slot
    /// might be reported again.
    pub fn remove(mut self, context: &mut Context) {
        if self.record.main.is_none() {
            context.logs.abandon_relay(&self.id);
        }
        context.unreaped.extend(self.init.take());
        context.unreaped.retain(|&init| !process::try_reap(init));
        if self.cgroup_id.is_some() {
            context.tolerate(context.controllers.remove(&self.cgroup));
        }
        if let Some(freed) =
            context.slots.as_mut().map(|slots| self.slots().try_for_each(|cgroup| slots.free(cgroup)))
        {
            context.tolerate(freed);
        }
        if let Some(freed) =
            context.causes.as_mut().map(|causes| self.slots().try_for_each(|cgroup| causes.free(cgroup)))
        {
            context.tolerate(freed);
        }
    }
}
