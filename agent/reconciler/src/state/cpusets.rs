//! Gives tasks processors of their own, and keeps every other task off them.

use std::collections::BTreeSet;

use taskward_model::cores::{self, Cores};
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::Alloc;
use taskward_runtime::naming;
use taskward_supervisor::protocol::RunId;

use super::Reconciler;
use crate::action::Action;

/// Only one update of the cpusets runs at a time, so that the last write has the latest list.
#[derive(Default)]
pub struct CpusetManager {
    /// The live allocations that have cores.
    owners: BTreeSet<AllocId>,
    /// The set of shared CPUs has changed, or may have changed while the agent was down.
    is_moved: bool,
    /// Whether an update has run yet. One is always needed, since the common cpuset outlives forgotten allocations.
    has_passed: bool,
    /// Runs that have started since the last update.
    newcomers: BTreeSet<RunId>,
    /// The operator keeps some processors for the host.
    is_restricted: bool,
    pub is_busy: bool,
}

impl CpusetManager {
    pub fn note(&mut self, alloc: &Alloc) {
        if !alloc.state.cores.is_empty() {
            self.is_moved = true;
            match alloc.has_ended() {
                true => self.owners.remove(&alloc.state.id),
                false => self.owners.insert(alloc.state.id),
            };
        }
    }

    pub fn admit(&mut self, run: &RunId) {
        if self.is_restricted || !self.owners.is_empty() {
            self.newcomers.insert(run.clone());
        }
    }
}

impl Reconciler {
    fn core_owners(&self) -> impl Iterator<Item = &Alloc> {
        self.cpusets.owners.iter().filter_map(|&id| self.alloc(id))
    }

    /// Chooses the cores of an allocation that is about to be placed.
    pub(super) fn choose_cores(&self, alloc: &Alloc) -> Cores {
        let taken = self.core_owners().map(|owner| (&owner.state.cores, owner.is_stopping()));
        alloc
            .group()
            .map(|group| cores::choose(group, &self.settings.resources.cpus, taken))
            .unwrap_or_default()
    }

    pub(super) fn update_cpusets(&mut self) {
        let resources = &self.settings.resources;
        if !self.cpusets.has_passed && resources.capacity.cores < resources.total.cores {
            (self.cpusets.is_restricted, self.cpusets.is_moved) = (true, true);
        }
        let is_right = self.cpusets.has_passed && !self.cpusets.is_moved && self.cpusets.newcomers.is_empty();
        if self.cpusets.is_busy || is_right {
            return;
        }
        let newcomers = std::mem::take(&mut self.cpusets.newcomers);
        let runs =
            if std::mem::take(&mut self.cpusets.is_moved) { &self.supervisor.runs } else { &newcomers };
        let has_cores = |(id, task): (AllocId, TaskName)| {
            self.alloc(id).is_none_or(|alloc| alloc.state.cores.contains_key(&task))
        };
        let sharing = runs.iter().filter(|run| !naming::parse_task(&run.task).is_none_or(has_cores));
        let runs: Vec<RunId> = sharing.cloned().collect();
        let shared = cores::list(&cores::shared(
            &self.settings.resources.cpus,
            self.core_owners().map(|owner| &owner.state.cores),
        ));

        (self.cpusets.is_busy, self.cpusets.has_passed) = (true, true);
        self.actions.push(Action::ConfineCpus(runs, shared));
    }
}
