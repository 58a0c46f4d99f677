//! The life of an allocation and its tasks.
//!
//! ```text
//! allocation   AwaitingPredecessor ─► Preparing ─► Active ─► Ended
//!
//! task         Queued ─► AwaitingPorts ─► Starting ─► Running ─► Delaying ─► Stopping
//!                ▲                                       │          │           │
//!                └── Backoff ◄──────── Ending ◄──────────┴──────────┴───────────┘
//!                                        └─► Dead
//! ```
//!
//! [`Alloc::step`] notes one input, then moves everything as far as the facts and the time allow.
//! Inputs are levels, so one that is repeated changes nothing. Each wait has a deadline, at which
//! the agent calls `step` again, unless it is a wait for something that the node is short of.

mod alloc;
mod assignment;
mod changes;
mod diagnosis;
mod event;
mod explain;
mod health;
mod order;
mod restart;
mod runs;
mod steps;
mod task;
mod watch;
pub mod wording;

pub use alloc::{Alloc, AllocState, ClientStatus, Collection, JobVersion, Placement, Stage};
use std::time::Duration;

pub use assignment::Assignment;
pub use changes::{HookOutputs, StopCause};
pub use diagnosis::{Answers, BindFailure, Cause, Finding, Impact, Questions, sender};
pub use event::{Event, EventKind, Exit, Witness};
pub use explain::{Explanation, Reason};
pub use health::{Health, HealthRule};
use serde::{Deserialize, Serialize};
pub use task::{Awaited, Bound, Phase, TaskState, Wait};
use taskward_causes::{Causes, OomKill};

use crate::ids::{AllocId, TaskName};
use crate::job::{HookId, Script, Signal};
use crate::ports::{Collision, Port};
use crate::time::{Instant, Moment, Wall};

/// What an allocation needs to know of the world around it.
#[derive(Clone, Copy, Debug)]
pub struct World {
    pub now: Moment,
    /// An earlier allocation of the same job, group and index that has not ended.
    pub predecessor: Option<Predecessor>,
    /// The store cannot be written, or there is no supervisor. Work waits for them, and does not time out.
    pub hindered: bool,
    /// When the agent last started or stopped being hindered. Earlier time counts against no start or health deadline.
    pub able_since: Instant,
    /// The allocation may have been replaced while we were down, so nothing starts until the servers confirm it.
    pub unconfirmed: bool,
    /// The machine is going down. Every run is stopped, and none starts.
    pub shutting_down: bool,
    pub port_wait: Duration,
    pub max_kill_timeout: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Predecessor {
    pub id: AllocId,
    /// How long to wait for the predecessor to end. There is no limit while its disk is to come from another node.
    pub time_limit: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// Only time has passed, or the world has changed.
    Tick,
    Stop(String),
    /// Restarts one task, or all running tasks.
    Restart(Option<TaskName>),
    /// Also runs the tasks that have finished again, in their order.
    RestartAll,
    Signal(Option<TaskName>, Signal),
    /// What has become of an ended allocation's directory.
    Collected(Collection),
    /// The state was saved during another boot. Holds what is known of how its runs ended, where
    /// [`RunStatus::Emptying`] means that a better answer may follow.
    Rebooted(Vec<(TaskName, u32, RunStatus)>),
    /// We have reconnected to a supervisor, which may have missed our requests. Holds all its runs, in order, since
    /// handling one alone could end a sibling whose own run is not known yet.
    Reconnected(Vec<(TaskName, u32, RunStatus)>),
    /// The reason that the allocation does not get the sticky disk that it asks for.
    DiskLeftBehind(String),
    /// The disk of this predecessor has come from its node.
    DiskMigrated(AllocId),
    /// The servers had marked the allocation as disconnected, and we are back in contact.
    Rejoined,
    Prepared(Result<(), String>),
    Leased(Vec<Port>),
    /// The answer to [`Effect::ClaimPorts`].
    PortsChecked(Option<Obstacle>),
    /// The answer to [`Effect::Inspect`], after any collisions that it found.
    Inspected,
    /// The answer to [`Effect::Investigate`].
    Investigated(TaskName, u32, Answers),
    /// The latest OOM kills of a run that goes on, each with its time.
    OomKills(TaskName, u32, Vec<(Wall, OomKill)>),
    /// A check has been failing for a while, as this text says.
    CheckFailing(TaskName, String),
    Collision(Option<TaskName>, Collision),
    Bound(TaskName, Bound),
    /// What this run is waiting for before it can start, or `None` when the wait is over.
    Waiting(TaskName, u32, Option<Wait>),
    Run(TaskName, u32, RunStatus),
    /// Output has been lost, or may have been, for this reason.
    LogTrouble(TaskName, String),
    /// Some output may be missing, as this text says.
    LogGap(TaskName, String),
    /// The task's artifacts are in place.
    Fetched(TaskName),
    /// A hook has written its output, which has this digest.
    HookOutput(TaskName, HookId, u64),
    /// This run is about to be launched with the latest output of every hook.
    UpToDate(TaskName, u32),
    /// Whether all the group's checks pass.
    Checked(bool),
    StopRun(TaskName, u32, StopCause, String),
    /// A message from a hook. It becomes an event, and changes nothing else.
    Notice(TaskName, String),
    /// A message from the task's driver, which also becomes an event.
    DriverEvent(TaskName, String),
    /// The same, for every task that has not ended.
    GroupNotice(String),
    /// The allocation holds more than its `ephemeral_disk` size, as this text says.
    DiskExceeded(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum RunStatus {
    /// The supervisor has no such run.
    Absent,
    Starting,
    Running(Process),
    /// The main process is gone, and the cgroup is not empty yet.
    Emptying(Finish),
    /// The main process is gone, and its driver can add nothing to this exit. The driver is not done with the run yet.
    Died(Finish),
    Ended(Finish),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// `None` if the process had ended before its driver could report its pid.
    #[serde(with = "crate::ids::pid_or_zero")]
    pub pid: Option<u32>,
    pub started: Wall,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finish {
    pub process: Option<Process>,
    pub time: Wall,
    pub outcome: Outcome,
    /// Nobody held the log pipes when it ended.
    pub log_gap: bool,
    /// The OOM killer ended some process of the run, which need not be the main one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub oom_killed: bool,
    #[serde(default)]
    pub causes: Box<Causes>,
}

impl Finish {
    /// For an end of which the kernel has told us nothing.
    pub fn unwitnessed(time: Wall, outcome: Outcome) -> Self {
        Self { process: None, time, outcome, log_gap: false, oom_killed: false, causes: Box::default() }
    }

    /// For a run of an earlier boot whose end nobody recorded.
    pub fn of_reboot(time: Wall) -> Self {
        Self::unwitnessed(time, Outcome::Exited(Exit::Unknown("the machine was restarted".into())))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Exited(Exit),
    Failed(String),
    /// The run could not be started, for a reason that may be temporary.
    Hindered(String),
    /// The program certainly did not run, through no fault of its own.
    NeverRan,
}

/// The reason that an allocation cannot have its ports yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Obstacle {
    Taken(Collision),
    /// This is not a collision: the holder is stopping, so its lease is about to end.
    Stopping {
        port: u16,
        holder: AllocId,
    },
    Unavailable(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Make the directories, once the allocation is stored.
    Prepare,
    /// Lease the ports and look for holders. Dynamic ones may be chosen again if `movable`.
    ClaimPorts {
        movable: bool,
    },
    /// Look for a collision that explains an exit.
    Inspect,
    /// Look up what the findings about an exit lack.
    Investigate {
        task: TaskName,
        run: u32,
        questions: Questions,
    },
    /// Start a run. If `durable`, do so only once this state has been synced to disk.
    Start {
        task: TaskName,
        run: u32,
        durable: bool,
    },
    /// Stop a run, but only once this state is stored, or the next agent would take the exit for a failure.
    Stop {
        task: TaskName,
        run: u32,
        signal: Signal,
        timeout: Duration,
    },
    Signal {
        task: TaskName,
        run: u32,
        signal: Signal,
    },
    /// Run a change script in the task.
    Script {
        task: TaskName,
        script: Script,
    },
    /// Kill the run's cgroup, without the supervisor's help.
    Kill {
        task: TaskName,
        run: u32,
    },
    /// Let the supervisor forget the run, once this state is stored.
    Acknowledge {
        task: TaskName,
        run: u32,
        durable: bool,
    },
    /// The allocation has ended: give up its ports, pipes and secrets.
    Release,
    /// Store the state, which has changed.
    Save,
    /// Report an event to the log and the metrics.
    Announce(TaskName, Event),
}

#[cfg(test)]
mod tests;
