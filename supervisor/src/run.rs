//! One run, from its fork to its empty cgroup.
//!
//! ```text
//! Launching ─► Running ─► Reaping ─► Emptying ─► Flushing ─► Ended
//!                 └──────────────────────▲
//! ```
//!
//! Each phase waits for at most one descriptor and one deadline. [`Run::advance`] looks at the
//! kernel's state and not at what woke it, so a needless call does no harm.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use taskward_ebpf::{RecordedExit, Slots};
use taskward_sys::cgroup::{Cgroup, Events, KILL_INTERVAL};
use taskward_sys::clock;
use taskward_sys::process::{Orphan, Pidfd};

use crate::exit;
use crate::logs::Logs;
use crate::protocol::{End, Launch, Outcome, RunId, RunState, Started, Witness};
use crate::record::{Main, Record};
use crate::spawn::{self, Gate, Progress, Streams};

/// How long an exit waits for the last output to reach its file. A slow disk delays no restart more.
const FLUSH_PATIENCE: Duration = Duration::from_millis(500);
/// How long another process is given to reap a dead orphan.
const REAP_PATIENCE: Duration = Duration::from_secs(3);

/// What all runs share.
pub struct Context {
    pub tree: Cgroup,
    pub pid_namespace: u32,
    /// `None` where BPF is off.
    pub slots: Option<Slots>,
    pub logs: Logs,
    /// For the agent's log. Only the latest is kept while no agent listens.
    pub warning: Option<String>,
}

impl Context {
    /// For a failure that the run can outlive.
    pub fn tolerate<T>(&mut self, result: Result<T, impl ToString>) -> Option<T> {
        result.map_err(|error| self.warning = Some(error.to_string())).ok()
    }
}

pub enum Phase {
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
    /// It is not our child and has no slot, so only its pidfd can tell, and only once it is reaped.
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
}

impl Run {
    /// A failure to start is a run too: one that has ended.
    pub fn start(id: RunId, launch: &Launch, context: &mut Context) -> Self {
        let record = Record { tag: launch.tag, logs: launch.logs.clone(), ..Record::default() };
        let mut run = Self {
            cgroup: context.tree.child(&id.cgroup()),
            id,
            cgroup_id: None,
            record,
            phase: Phase::Ended,
        };
        if let Err(error) = run.launch(launch, context) {
            // Up to here only the machine's own limits can be at fault.
            let outcome = Outcome::Hindered(error.to_string());
            match std::mem::replace(&mut run.phase, Phase::Ended) {
                // Closing the gate sends the child away.
                Phase::Launching { main, .. } => run.phase = Phase::Failing { main, outcome },
                _ => run.record.end = Some(exit::now(outcome)),
            }
        }
        run
    }

    fn launch(&mut self, launch: &Launch, context: &mut Context) -> Result<(), Box<dyn std::error::Error>> {
        context.tree.child(self.id.task.group.as_str()).ensure()?;
        self.cgroup.create_new()?;
        let cgroup_id = *self.cgroup_id.insert(self.cgroup.id()?);
        if let Some(slots) = &mut context.slots {
            slots.reserve(cgroup_id, launch.tag.into())?;
        }

        let pipes = match &launch.logs {
            Some(spec) => context.logs.open(
                &self.id.task,
                spec,
                Some(launch.user.as_ref().map_or(0, |user| user.uid)),
            )?,
            None => [Path::new("/dev/null").into(), Path::new("/dev/null").into()],
        };
        let child = spawn::fork(launch, Streams::Outputs([&pipes[0], &pipes[1]]), &self.cgroup)?;
        self.phase = Phase::Launching { main: child.pidfd, gate: child.gate };

        let started = Started { pid: child.pid, unix_nanos: clock::unix_nanos() };
        let main = Main { started, pid_namespace: context.pid_namespace, forked_by: clock::since_boot() };
        self.record.main = Some(main);
        self.arm(context)?;
        self.record.write(&self.cgroup)?;
        if let Phase::Launching { gate, .. } = &self.phase {
            gate.open();
        }
        Ok(())
    }

    /// Points the run's slot at its main process.
    pub fn arm(&self, context: &mut Context) -> Result<(), taskward_ebpf::Error> {
        match (&mut context.slots, self.cgroup_id, self.record.main) {
            (Some(slots), Some(cgroup), Some(main)) => {
                slots.arm(cgroup, self.record.tag.into(), main.pid_namespace, main.started.pid)
            }
            _ => Ok(()),
        }
    }

    pub fn state(&self) -> RunState {
        let started = self.record.main.map(|main| main.started);
        match (&self.phase, self.record.end.clone()) {
            (Phase::Ended, Some(end)) => RunState::Ended(started, end),
            (_, Some(end)) => RunState::Emptying(started, end),
            (Phase::Launching { .. } | Phase::Failing { .. }, None) => RunState::Starting,
            (_, None) => RunState::Running(started.unwrap_or(Started { pid: 0, unix_nanos: 0 })),
        }
    }

    pub fn interest(&self) -> Option<(BorrowedFd<'_>, EventFlags)> {
        match &self.phase {
            Phase::Launching { gate, .. } => Some((gate.as_fd(), EventFlags::IN)),
            Phase::Failing { main, .. } | Phase::Running { main } => Some((main.as_fd(), EventFlags::IN)),
            Phase::Reaping { main, .. } => Some((main.as_fd(), EventFlags::HUP)),
            Phase::Opaque { events } => Some((events.as_fd(), EventFlags::PRI)),
            Phase::Emptying { events, .. } => events.as_ref().map(|events| (events.as_fd(), EventFlags::PRI)),
            Phase::Flushing { .. } | Phase::Ended => None,
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        match self.phase {
            Phase::Launching { .. }
            | Phase::Failing { .. }
            | Phase::Running { .. }
            | Phase::Opaque { .. } => self.record.kill_at,
            Phase::Reaping { until, .. }
            | Phase::Emptying { again: until, .. }
            | Phase::Flushing { until } => Some(until),
            Phase::Ended => None,
        }
    }

    pub fn signal(&self, signal: i32, context: &mut Context) {
        if let Phase::Launching { main, .. } | Phase::Running { main } = &self.phase {
            context.tolerate(main.signal(signal));
        }
    }

    /// A repeat can bring the deadline forward, but sends no second signal: many programs take
    /// that as an order to skip their clean-up.
    pub fn stop(&mut self, signal: i32, kill_at: Duration, context: &mut Context) {
        if self.record.end.is_some() {
            return;
        }
        if self.record.kill_at.is_none() {
            self.signal(signal, context);
        }
        self.record.kill_at = Some(self.record.kill_at.map_or(kill_at, |earlier| earlier.min(kill_at)));
        self.save(context);
    }

    /// The log thread has moved what this run wrote.
    pub fn flushed(&mut self, context: &mut Context) {
        if let Phase::Flushing { .. } = self.phase {
            self.phase = self.settle(context);
        }
    }

    /// Moves on as far as the facts allow.
    pub fn advance(&mut self, now: Duration, context: &mut Context) {
        if self.record.end.is_none() && self.record.kill_at.is_some_and(|at| at <= now) {
            // The main process may have moved itself out of the cgroup.
            self.signal(libc::SIGKILL, context);
            context.tolerate(self.cgroup.kill());
            self.record.kill_at = Some(now + KILL_INTERVAL);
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
            Phase::Launching { main, gate } => match gate.progress() {
                Progress::Pending => Phase::Launching { main, gate },
                Progress::Passed => Phase::Running { main },
                Progress::Failed(cause, errno) => {
                    Phase::Failing { main, outcome: exit::start_failure(cause, errno) }
                }
            },
            Phase::Failing { main, outcome } if dead(&main) => {
                main.reap();
                self.finish(exit::now(outcome), now, context)
            }
            Phase::Running { main } if dead(&main) => match (main.reap(), self.slot(context)) {
                (None, None) => Phase::Reaping { main, until: now + REAP_PATIENCE },
                (status, slot) => {
                    self.finish(exit::end(status.map(|status| (status, Witness::Wait)), slot), now, context)
                }
            },
            Phase::Reaping { main, until } => match main.orphan_status() {
                Orphan::Status(status) => {
                    self.finish(exit::end(Some((status, Witness::Pidfd)), None), now, context)
                }
                Orphan::NotReaped if now < until => Phase::Reaping { main, until },
                Orphan::NotReaped | Orphan::Forgotten => self.finish(exit::end(None, None), now, context),
            },
            Phase::Opaque { events } if context.tolerate(events.populated()) == Some(false) => {
                let end = exit::end(None, self.slot(context));
                self.finish(end, now, context)
            }
            Phase::Emptying { events, .. } => self.empty(events, now, context),
            Phase::Flushing { until } if until <= now => self.settle(context),
            waiting @ (Phase::Failing { .. }
            | Phase::Running { .. }
            | Phase::Opaque { .. }
            | Phase::Flushing { .. }
            | Phase::Ended) => waiting,
        }
    }

    pub fn slot(&self, context: &mut Context) -> Option<RecordedExit> {
        let exit = context.slots.as_ref()?.exit(self.cgroup_id?);
        context.tolerate(exit)?
    }

    /// The main process is gone.
    pub fn finish(&mut self, end: End, now: Duration, context: &mut Context) -> Phase {
        self.record.end = Some(end);
        self.save(context);
        Phase::Emptying { events: None, again: now }
    }

    fn empty(&mut self, events: Option<Events>, now: Duration, context: &mut Context) -> Phase {
        if self.cgroup.exists() {
            let events = events.or_else(|| context.tolerate(self.cgroup.events()));
            if events.as_ref().and_then(|events| context.tolerate(events.populated())) != Some(false) {
                context.tolerate(self.cgroup.kill());
                return Phase::Emptying { events, again: now + KILL_INTERVAL };
            }
        }
        if context.logs.flush(&self.id) {
            Phase::Flushing { until: now + FLUSH_PATIENCE }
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
    pub fn remove(self, context: &mut Context) {
        let Some(cgroup_id) = self.cgroup_id else { return };
        context.tolerate(self.cgroup.remove_tree());
        if let Some(freed) = context.slots.as_mut().map(|slots| slots.free(cgroup_id)) {
            context.tolerate(freed);
        }
    }
}
