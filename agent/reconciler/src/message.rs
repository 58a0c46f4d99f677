//! The messages that the reconciler receives.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use taskward_model::collection::Usage;
use taskward_model::cores::Cores;
use taskward_model::disk::{Held, Shortage};
use taskward_model::environment::Node;
use taskward_model::ids::{AllocId, GroupName, JobKey, TaskName};
use taskward_model::job::{Job, Signal, child};
use taskward_model::lifecycle::{Answers, Assignment, Finish};
use taskward_model::ports::Socket;
use taskward_model::time::Wall;
use taskward_runtime::driver::Prepared;
use taskward_runtime::error::StartError;
use taskward_runtime::report::Report;
use taskward_supervisor::protocol::{ExternalProcess, Name, Notice, RunId, RunState};
use tokio::sync::oneshot;

use crate::store::{Origin, Written};

#[derive(Debug)]
pub enum Message {
    Command(Command, Reply),
    Report(Report),
    Supervisor(SupervisorEvent),
    /// The answer to [`Action::Store`](crate::action::Action::Store).
    Stored(Result<Written, String>),
    Done(Done),
    /// The node's attributes or metadata have changed.
    NodeChanged(Arc<Node>),
    /// What each allocation's directory holds, and what the disk lacks if it is about to be full.
    DiskUse(BTreeMap<AllocId, Held>, Option<Shortage>),
    /// The kernel has binds to report.
    BindsWaiting,
    /// The reconciler's next deadline has passed.
    Timer,
}

/// The reply holds the job's new version for a change to a job, and the node's index for any other command.
pub type Reply = oneshot::Sender<Result<u64, CommandError>>;

/// What a front end asks for. Reading needs no command: see [`Handle::read`](crate::Handle::read).
#[derive(Debug)]
pub enum Command {
    /// Answered once the change has been synced to disk.
    ChangeJob(Change),
    /// Restarts one task, or all running tasks.
    Restart(AllocId, Option<TaskName>),
    /// Also runs the tasks that have finished again.
    RestartAll(AllocId),
    Signal(AllocId, Option<TaskName>, Signal),
    /// Stops the allocation, and has the planner replace it.
    Replace(AllocId),
    Collect(Vec<AllocId>),
    /// Does nothing. Its answer shows that the reconciler is alive.
    Ping,
    /// Checks that the supervisor responds. Sent before reading a status, since a frozen supervisor reports no exits.
    CheckSupervisor,
    /// Runs the job's pending plan immediately, so that the job's notes agree with its allocations.
    PlanNow(JobKey),
    /// Reads the kernel's bind events, unless a scan is in progress.
    ReadBinds,
    /// Wakes blocking queries after a change that was made outside the reconciler.
    RaiseIndex,
    /// Writes the next batch at once and syncs it, even if it is empty.
    SyncStore,
    Servers(ServerCommand),
}

/// What the cluster client tells the reconciler.
#[derive(Debug)]
pub enum ServerCommand {
    /// Stops and collects every assigned allocation but these, as after a purge.
    KeepOnly(BTreeSet<AllocId>),
    Assign(Vec<Assigned>),
    Stop(AllocId, String),
    /// We have now received every allocation that the servers assign to this node.
    ConfirmAll,
    /// Puts at most this many changed allocations into the next report.
    BeginReport(usize),
    /// The servers accepted the report, which held the final state of these allocations.
    ReportAccepted(Vec<AllocId>),
    /// These allocations were left out of their report, and are due in the next.
    HeldBack(Vec<AllocId>),
    /// Reports again what was in reports that were never answered.
    RepeatUnanswered {
        is_last_time: bool,
    },
    /// The servers have been unreachable for this long.
    Disconnected(Duration),
    /// The allocation's predecessor, which we did not run, has ended. If the allocation takes over its disk, that has
    /// arrived, or has not for this reason.
    PredecessorEnded(AllocId, Option<Result<(), String>>),
}

#[derive(Debug)]
pub enum SupervisorEvent {
    /// Carries every run and unreleased group that the supervisor has.
    Connected(Vec<(RunId, RunState)>, Vec<Name>),
    Notice(Notice),
    Disconnected,
}

/// The result of an action.
#[derive(Debug)]
pub enum Done {
    DirectoryBuilt(AllocId, Result<(), String>),
    RunPrepared(RunId, Result<Prepared, StartError>),
    ExternalStarted(RunId, Result<Option<ExternalProcess>, StartError>),
    ExternalConcluded(RunId, Finish),
    /// The allocation's hooks have been cleaned up, so its ports are free.
    Released(AllocId),
    CpusConfined,
    BindsRead {
        binds: Vec<taskward_ebpf::Bind>,
        has_overflowed: bool,
    },
    Scanned(Result<Vec<Socket>, String>),
    /// Also holds the socket that has the port of a failed bind, if that is one of the host's ports.
    Investigated(RunId, Answers, Option<Socket>),
    DiskMeasured(Usage),
    /// The parent, and its child as a job and as JSON.
    ChildRead(JobKey, Box<Job>, Value),
    Collected(AllocId, Result<(), String>),
}

impl Done {
    pub fn child_read(parent: JobKey, source: &Value, launch: Wall) -> Self {
        let source = child::periodic(&parent.id, source, launch);
        Self::ChildRead(parent, Box::new(Job::read_stored(&source)), source)
    }
}

#[derive(Debug)]
pub enum Change {
    Submit(Box<Job>, Arc<Value>, Origin),
    Stop(JobKey),
    /// Stops the job, and forgets it and its allocations once they have ended.
    Purge(JobKey),
    /// Promotes these groups' canaries in this version's deployment, or all canaries if no group is named.
    Promote(JobKey, u64, BTreeSet<GroupName>),
    /// Fails this version's deployment.
    Fail(JobKey, u64),
    /// Makes the change only if the job's [modify index](crate::store::JobRecord::modify_index) is this.
    If(u64, Box<Change>),
    /// Reverts the job, but only if this version is still its latest.
    Revert(JobKey, u64),
}

impl Change {
    pub fn key(&self) -> &JobKey {
        match self {
            Self::Submit(job, ..) => &job.key,
            Self::Stop(key)
            | Self::Purge(key)
            | Self::Promote(key, ..)
            | Self::Fail(key, _)
            | Self::Revert(key, _) => key,
            Self::If(_, change) => change.key(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("there is no job {:?} in the namespace {:?}", .0.id.0, .0.namespace.0)]
    NoSuchJob(JobKey),
    #[error("there is no allocation {0}")]
    NoSuchAlloc(AllocId),
    #[error("the job {0:?} is a {1} job, and its type cannot change while it runs; stop it first")]
    TypeChanged(String, &'static str),
    #[error("the job {0:?} cannot be dispatched: it is stopped, or has no `parameterized` block")]
    NotDispatchable(String),
    #[error("the job {0:?} cannot be launched: it is stopped, or parameterized, or has no `periodic` block")]
    NotLaunchable(String),

    #[error("{0}")]
    NotRunning(String),
    #[error("{0}")]
    Deployment(String),
    /// Nomad's CLI recognises this error by its first words.
    #[error("Enforcing job modify index {0}: the job has changed meanwhile, and its index is now {1}")]
    Changed(u64, u64),
    #[error("this node is in a cluster, whose servers decide what it runs; use the `nomad` command")]
    InCluster,
    #[error("too many changes are waiting for the store; is its disk stalled?")]
    Busy,
    #[error("the agent is ending")]
    Ending,
    #[error("the job was not accepted, because it could not be stored: {0}")]
    NotStored(String),
    #[error(
        "the job is being stopped, but that could not be stored, so it may start again after a reboot: {0}"
    )]
    StopNotStored(String),
}

/// An allocation as the servers have it.
#[derive(Debug)]
pub struct Assigned {
    pub id: AllocId,
    pub job: Job,
    pub source: Arc<Value>,
    pub origin: Origin,
    pub group: GroupName,
    pub index: u32,
    pub previous: Option<AllocId>,
    pub assignment: Assignment,
    pub cores: Cores,
    /// The reason to stop the allocation, if the servers no longer want it.
    pub stop: Option<String>,
    pub server_status: ServerStatus,
}

/// The allocation's status according to the servers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ServerStatus {
    Live,
    /// The node was disconnected, and the servers are waiting for it to return.
    Unknown,
    /// The node was disconnected, and the servers gave up on the allocation.
    Lost,
    Failed,
    Complete,
}
