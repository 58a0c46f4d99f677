//! Restores the stored state, and brings it up to date with the kernel before anything acts on it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use taskward_model::environment::Node;
use taskward_model::ids::AllocId;
use taskward_model::lifecycle::{Alloc, Input, Stage};
use taskward_model::planner::Deployment;
use taskward_model::time::Instant;
use taskward_supervisor::protocol::{Name, RunId, RunState};
use tokio::sync::watch;

use super::Reconciler;
use super::fd_budget::FdBudget;
use super::ports::PortManager;
use crate::settings::{Clock, Leftovers, Settings};
use crate::store::{Contents, RecordId};

/// Added to the index at startup. The last agent may have shown indexes that it had not stored, and none may repeat.
const UNSTORED_INDEXES: u64 = 100_000;
/// How long a new agent waits for drivers to conclude runs that ended meanwhile. A frozen driver must not block
/// startup.
const CONCLUSION_TIMEOUT: Duration = Duration::from_millis(500);

pub enum Startup {
    AwaitingSupervisor {
        rebooted: bool,
        leftovers: Leftovers,
    },
    /// Exits that were found are waiting for one port scan. That wait is short, and has its own deadline.
    Inspecting,
    Concluding {
        until: Instant,
    },
    Done,
}

impl Startup {
    pub fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Concluding { until } => Some(*until),
            _ => None,
        }
    }
}

impl Reconciler {
    /// Restores the stored state. `unstored` names the records that the store does not have yet. The first message must
    /// be the supervisor's connection.
    pub(crate) fn restore(
        settings: Settings,
        clock: Arc<dyn Clock>,
        node: Arc<Node>,
        (contents, unstored): (Contents, BTreeSet<RecordId>),
        leftovers: Leftovers,
    ) -> Result<Self> {
        let (now, rebooted) = (clock.now().instant, contents.boot_id != settings.boot_id);
        let mut this = Self {
            random: fastrand::Rng::with_seed(settings.seed),
            startup: Startup::AwaitingSupervisor { rebooted, leftovers },
            index: watch::Sender::new(if contents.index == 0 {
                1
            } else {
                contents.index + UNSTORED_INDEXES
            }),
            jobs: Default::default(),
            allocs: Default::default(),
            deadlines: Default::default(),
            successors: Default::default(),
            plans: Default::default(),
            supervisor: Default::default(),
            store: Default::default(),
            ports: PortManager::new(settings.has_port_guard),
            external: Default::default(),
            cpusets: Default::default(),
            fd_budget: FdBudget::new(settings.room_for_tasks),
            collector: Default::default(),
            job_counters: Default::default(),
            server_sync: Default::default(),
            left_out: Default::default(),
            recovered: now,
            effects: Default::default(),
            stepped: Default::default(),
            actions: Vec::new(),
            #[cfg(test)]
            steps: Vec::new(),
            settings,
            clock,
            node,
        };
        this.store.dirty = unstored;

        let (mut versions, mut states) = (BTreeMap::new(), contents.allocs);
        for mut record in contents.jobs {
            let version = this.read_stored(&record, &mut states);
            versions.insert((record.key.clone(), record.version), Arc::clone(&version));
            if let (true, Some(Deployment::Running { since })) = (rebooted, &mut record.deployment) {
                *since = now;
                this.store.dirty.insert(record.id());
            }
            this.insert_job(record, version);
        }
        states.sort_by_key(|state| state.sequence);
        for state in states {
            let version = versions.get(&(state.job.clone(), state.version));
            let version =
                version.with_context(|| format!("the store lacks the job of allocation {}", state.id))?;
            if state.assignment.is_some()
                && state.stage != Stage::Ended
                && !this.settings.config.taskward.offline_start
            {
                this.server_sync.unconfirmed.insert(state.id);
            }
            // Take the job's age from its allocations, or it would never expire on a node whose agent restarts often.
            if let Some(job) = this.jobs.get_mut(&state.job) {
                job.changed = job.changed.min(state.since.instant);
            }
            this.insert(Alloc::restore(Arc::clone(version), state));
        }
        this.restore_leases();
        Ok(this)
    }

    /// Whether the state agrees with the kernel's, so that it may be shown.
    pub fn has_caught_up(&self) -> bool {
        matches!(self.startup, Startup::Done)
    }

    pub(super) fn on_connected(&mut self, runs: Vec<(RunId, RunState)>, groups: &[Name]) {
        let (rebooted, leftovers) = match &mut self.startup {
            Startup::AwaitingSupervisor { rebooted, leftovers } => (*rebooted, std::mem::take(leftovers)),
            _ => return self.resynchronise(runs, groups),
        };
        self.startup = Startup::Inspecting;
        let ids: Vec<AllocId> = self.jobs.values().flat_map(|job| job.allocs.iter().copied()).collect();
        if rebooted {
            self.take_in_reboot(&ids, &runs);
        }
        self.resynchronise(runs, groups);
        ids.iter().for_each(|&id| self.step(id, Input::Tick));
        ids.iter().for_each(|&id| self.announce_set_aside(id));
        self.release_leftovers(leftovers);
        self.collector.look_soon(self.clock.now().instant);
    }

    /// Returns whether this call ended the start-up.
    pub(super) fn finish_startup(&mut self) -> bool {
        let now = self.clock.now().instant;
        if matches!(self.startup, Startup::Inspecting) && !self.has_uninspected_exits() {
            self.startup = Startup::Concluding { until: now + CONCLUSION_TIMEOUT };
        }
        let Startup::Concluding { until } = self.startup else { return false };
        if now < until && (self.has_unconcluded_runs() || self.has_uninspected_exits()) {
            return false;
        }
        self.startup = Startup::Done;
        self.jobs.keys().cloned().collect::<Vec<_>>().iter().for_each(|key| self.plan(key));
        true
    }
}
