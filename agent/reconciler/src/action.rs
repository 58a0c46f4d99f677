//! The actions that the reconciler asks for. They are carried out in order, before the next message.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use serde_json::Value;
use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_model::job::{Script, Signal};
use taskward_model::lifecycle::{Finish, Questions};
use taskward_model::time::Wall;
use taskward_runtime::driver::{Boots, Detachment};
use taskward_supervisor::protocol::{Request, RunId};

use crate::ports::Scope;
use crate::store::{Batch, Contents};

/// An action whose comment names a [`Done`](crate::message::Done) is answered with it, unless it is cancelled.
#[derive(Debug)]
pub enum Action {
    Supervisor(Request),
    /// Writes a batch to the store. One batch is in flight at a time.
    Store(Batch),
    /// Saves, for the next agent, the changes that the store does not have yet.
    NoteUnstored(Contents),

    /// Builds the directory, with the sticky data of the listed allocations. Answered with `DirectoryBuilt`.
    BuildDirectory(AllocId, Vec<AllocId>),
    /// Runs the hooks and the driver's preparation. Answered with `RunPrepared`.
    PrepareRun(RunId),
    CancelPreparation(RunId),
    /// Signals the run's main process directly, without the supervisor.
    Signal(RunId, Signal),
    /// Kills the run's whole cgroup directly, without the supervisor.
    Kill(RunId),
    External(RunId, ExternalAction),

    /// Starts and stops hooks, services and checks to match the allocation's state.
    UpdateHooks(AllocId),
    RunScript(AllocId, TaskName, Script),
    /// Drops the identities of an allocation that has ended.
    ForgetIdentities(AllocId),
    /// Removes what hooks and drivers made for an ended allocation. Answered with `Released`.
    Release(AllocId),
    DropSecrets(AllocId),

    /// Sets who may bind a port. An address with no allocation is refused to every task.
    GuardPort(u16, Vec<(IpAddr, Option<AllocId>)>),
    /// Removes the guard from every port but these.
    GuardOnly(BTreeSet<u16>),
    /// Reads the bind events that the kernel has queued. Answered with `BindsRead`.
    ReadBinds,
    /// Scans the open sockets. One scan is in flight at a time. Answered with `Scanned`.
    Scan(Scope),
    /// Looks up what the findings about a run's exit lack. Answered with `Investigated`.
    Investigate(RunId, Questions),
    /// Confines these runs, and the common cpuset, to this list of CPUs. Answered with `CpusConfined`.
    ConfineCpus(Vec<RunId>, String),

    /// Answered with `DiskMeasured`.
    MeasureDisk,
    /// Has the allocations' directories measured again once the disk has grown by this many bytes.
    MeasureAfter(u64),
    /// Reads a periodic job's child, which takes long if the job is large. Answered with `ChildRead`.
    ReadChild {
        parent: JobKey,
        source: Arc<Value>,
        launch: Wall,
    },
    /// Removes an ended allocation's directory. Answered with `Collected`.
    Collect(AllocId),
    RemoveKeptOutput(AllocId),
}

/// A request to a driver that starts the run's process itself.
#[derive(Debug)]
pub enum ExternalAction {
    /// Answered with `ExternalStarted`.
    Start {
        is_wanted: bool,
    },
    /// Asks the driver what it knows of the run's exit. Answered with `ExternalConcluded`.
    Conclude {
        finish: Finish,
        boots: Boots,
        is_wanted: bool,
    },
    /// The run is being stopped, so a `Start` or `Conclude` in progress should finish quickly.
    Hurry,
    /// Cancels a `Start` or `Conclude` in progress.
    Cancel,
    Track,
    Recover(Detachment),
    Release,
}
