//! The order in which an allocation's tasks start and stop.
//!
//! Prestart tasks start first, then main tasks, then poststart tasks. The leader stops first, then
//! the other tasks, then sidecars, for a restart too. Poststop tasks run when all of those have ended, however they did.

use std::time::Duration;

use super::{AllocState, Stage, TaskState};
use crate::ids::TaskName;
use crate::job::{Group, Hook, Task};

/// Why a task must end.
#[derive(Clone, Debug)]
pub(super) enum Halt {
    Stop(String),
    SiblingFailed(TaskName),
    LeaderDead,
    MainTasksDead,
}

/// What each task needs to know of the others, worked out once for all of them.
pub(super) struct Order {
    /// Applies to every task but the poststop ones.
    pub halt: Option<Halt>,
    prestarts_ready: bool,
    mains_started: bool,
    only_poststops_left: bool,
    /// The lowest stop rank among the tasks that still have a run.
    first_to_stop: u8,
    /// The same, among those that are to be restarted.
    first_to_restart: u8,
    prepared: bool,
    is_timed_out: bool,
}

fn stop_rank(task: &Task) -> u8 {
    if task.leader { 0 } else { 1 + u8::from(task.sidecar) }
}

/// The longest that stopping all of a group's tasks can take, since each rank waits for the one before.
pub(super) fn time_to_stop(group: &Group, max_kill_timeout: Duration) -> Duration {
    let of_rank = |rank| {
        let tasks = group.tasks.values().filter(|task| stop_rank(task) == rank);
        tasks.map(|task| task.shutdown_delay.saturating_add(task.kill_timeout.min(max_kill_timeout))).max()
    };
    (0..=2).filter_map(of_rank).fold(group.shutdown_delay, Duration::saturating_add)
}

impl Order {
    pub fn of(state: &AllocState, group: &Group) -> Self {
        let mut order = Self {
            halt: None,
            prestarts_ready: true,
            mains_started: true,
            only_poststops_left: true,
            first_to_stop: u8::MAX,
            first_to_restart: u8::MAX,
            prepared: state.stage == Stage::Active,
            is_timed_out: state.is_timed_out,
        };
        let (mut failed, mut leader_dead, mut work_left) = (None, false, false);
        // Both maps have the same keys.
        for ((name, task), spec) in state.tasks.iter().zip(group.tasks.values()) {
            let (dead, started) = (task.is_dead(), task.process.is_some());
            match spec.hook {
                Hook::Prestart => {
                    order.prestarts_ready &= dead || (spec.sidecar && started && !task.restart_requested)
                }
                Hook::Main => order.mains_started &= dead || (started && !task.restart_requested),
                Hook::Poststart => {}
                Hook::Poststop => continue,
            }
            order.only_poststops_left &= dead;
            work_left |= !dead && !spec.sidecar;
            leader_dead |= dead && spec.leader;
            failed = failed.or(task.has_failed().then_some(name));
            if task.has_open_run() {
                order.first_to_stop = order.first_to_stop.min(stop_rank(spec));
            }
            if task.has_open_run() && task.restart_requested {
                order.first_to_restart = order.first_to_restart.min(stop_rank(spec));
            }
        }
        let own = (failed.cloned().map(Halt::SiblingFailed))
            .or(leader_dead.then_some(Halt::LeaderDead))
            .or((!work_left).then_some(Halt::MainTasksDead));
        let timed_out = state.is_timed_out.then(|| "the allocation has exceeded its max_run_duration".into());
        order.halt = state.stop.clone().or(timed_out).map(Halt::Stop).or(own.filter(|_| !group.is_stand_in));
        order
    }

    pub fn may_start(&self, task: &Task) -> bool {
        match task.hook {
            Hook::Poststop => self.only_poststops_left && !self.is_timed_out,
            _ if self.halt.is_some() => false,
            // One that runs again, as after `restart -all-tasks`, expects the main tasks to be down.
            Hook::Prestart => task.sidecar || self.first_to_restart == u8::MAX,
            Hook::Main => self.prestarts_ready,
            Hook::Poststart => self.prestarts_ready && self.mains_started,
        }
    }

    pub fn is_next_to_stop(&self, task: &Task) -> bool {
        stop_rank(task) <= self.first_to_stop
    }

    pub fn is_next_to_restart(&self, task: &Task) -> bool {
        stop_rank(task) <= self.first_to_restart
    }

    /// Why the task must end, once it is its turn.
    pub fn halt_of(&self, task: &Task, state: &TaskState, any_ran: bool) -> Option<&Halt> {
        let applies = match task.hook {
            // Where nothing was ever set up there is nothing to clean up.
            Hook::Poststop => self.is_timed_out || (!self.prepared && !any_ran),
            _ => !state.has_open_run() || self.is_next_to_stop(task),
        };
        self.halt.as_ref().filter(|_| applies)
    }
}
