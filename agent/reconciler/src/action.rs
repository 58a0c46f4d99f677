//! All that the reconciler asks for. Actions are carried out in order, before the next message.

use std::collections::BTreeSet;
use std::net::IpAddr;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::{Script, Signal};
use taskward_model::lifecycle::Finish;
use taskward_runtime::driver::{Boots, Detachment};
use taskward_supervisor::protocol::{Request, RunId};

use crate::ports::Scope;
use crate::store::{Batch, Contents};

/// Those that name a [`Done`](crate::message::Done) are answered with it, unless they are cancelled.
#[derive(Debug)]
pub enum Action {
    Supervisor(Request),
    /// One batch is in flight at a time.
    Store(Batch),
    /// Leaves for the next agent what the store does not have yet.
    NoteUnstored(Contents),

    /// With the allocations whose sticky data it takes over. `DirectoryBuilt`.
    BuildDirectory(AllocId, Vec<AllocId>),
    /// Runs the hooks and the driver's preparation. `RunPrepared`.
    PrepareRun(RunId),
    CancelPreparation(RunId),
    /// To the run's main process, with no help from the supervisor.
    Signal(RunId, Signal),
    /// Its whole cgroup, with no help from the supervisor.
    Kill(RunId),
    External(RunId, ExternalAction),

    /// The allocation's state may call for other hooks, services or checks.
    UpdateHooks(AllocId),
    RunScript(AllocId, TaskName, Script),
    /// The allocation has ended, and needs its identities no more.
    ForgetIdentities(AllocId),
    /// `Released`.
    Release(AllocId),
    DropSecrets(AllocId),

    /// Sets who may bind a port. An address with no allocation is refused to every task.
    GuardPort(u16, Vec<(IpAddr, Option<AllocId>)>),
    /// Removes the guard from every port but these.
    GuardOnly(BTreeSet<u16>),
    /// `BindsRead`.
    ReadBinds,
    /// One is in flight at a time. `Scanned`.
    Scan(Scope),
    /// Keeps these runs, and the common cpuset, to this list of processors. `CpusConfined`.
    ConfineCpus(Vec<RunId>, String),

    /// `DiskMeasured`.
    MeasureDisk,
    /// `Collected`.
    Collect(AllocId),
    RemoveKeptOutput(AllocId),
}

/// For the driver of a run whose process the driver starts itself.
#[derive(Debug)]
pub enum ExternalAction {
    /// `ExternalStarted`.
    Start {
        is_wanted: bool,
    },
    /// `ExternalConcluded`.
    Conclude {
        finish: Finish,
        boots: Boots,
        is_wanted: bool,
    },
    /// The run is being stopped, so a start or a conclusion that is under way should hurry.
    Hurry,
    /// Ends a start or a conclusion that is under way.
    Cancel,
    Track,
    Recover(Detachment),
    Release,
}
