//! The reconciler's settings. None of them changes while the agent runs.

use std::collections::BTreeSet;
use std::time::Duration;

use taskward_config::Config;
use taskward_model::ids::AllocId;
use taskward_model::time::Moment;
use taskward_runtime::crashes::Crash;
use taskward_runtime::host::NodeResources;

pub struct Settings {
    pub config: Config,
    pub resources: NodeResources,
    pub boot_id: String,
    /// This agent runs only to stop the tasks before the machine goes down.
    pub is_shutting_down: bool,
    /// The kernel guards leases and reports binds.
    pub has_port_guard: bool,
    /// How many descriptors the limit leaves for tasks, if there is a limit.
    pub room_for_tasks: Option<u64>,
    /// The names of the drivers whose tasks the supervisor forks. Any other driver starts its own processes.
    pub forked_drivers: BTreeSet<String>,
    pub process_name: fn(u32) -> Option<String>,
    /// The crashes of this boot's earlier agents.
    pub crashes: Vec<Crash>,
    /// Seeds the random choice of ids and dynamic ports.
    pub seed: u64,
}

pub trait Clock: Send + Sync {
    fn now(&self) -> Moment;
    /// The clock that the kernel stamps binds with.
    fn since_boot(&self) -> Duration;
}

/// The allocations that an earlier agent has not finished cleaning up.
#[derive(Default)]
pub struct Leftovers {
    /// Allocations whose hooks have not been released.
    pub unreleased: BTreeSet<AllocId>,
    /// Allocations whose secrets are still mounted.
    pub secrets: BTreeSet<AllocId>,
    pub kept_output: BTreeSet<AllocId>,
}
