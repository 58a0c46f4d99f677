//! What front ends can read. Each answer is computed anew from the allocations.

use std::time::Duration;

use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_model::lifecycle::{Alloc, ClientStatus, Explanation};
use taskward_model::time::Wall;
use tokio::sync::watch;

use super::{Entry, JobEntry, Reconciler};
use crate::message::CommandError;
use crate::ports::Scope;

/// A job with all that is derived from its allocations.
pub struct JobState<'a> {
    pub entry: &'a JobEntry,
    pub status: JobStatus,
    /// The job's allocations, oldest first.
    pub allocs: Vec<&'a Alloc>,
    /// The status of each child job.
    pub children: Vec<JobStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobStatus {
    Pending,
    Running,
    Dead,
}

/// An allocation with what the reconciler keeps beside it.
pub struct StoredAlloc<'a> {
    pub alloc: &'a Alloc,
    /// The job's version, as shown to users.
    pub job_version: u64,
    pub modify_index: u64,
    pub modified: Wall,
}

impl Reconciler {
    /// Rises with every change to a job or an allocation.
    pub fn index(&self) -> u64 {
        *self.index.borrow()
    }

    pub(crate) fn index_changes(&self) -> watch::Receiver<u64> {
        self.index.subscribe()
    }

    pub fn job_states(&self) -> impl Iterator<Item = JobState<'_>> {
        self.jobs.values().map(|entry| self.state_of(entry))
    }

    pub fn job_state(&self, key: &JobKey) -> Result<JobState<'_>, CommandError> {
        Ok(self.state_of(self.job(key)?))
    }

    fn job(&self, key: &JobKey) -> Result<&JobEntry, CommandError> {
        self.jobs.get(key).ok_or_else(|| CommandError::NoSuchJob(key.clone()))
    }

    fn state_of<'a>(&'a self, entry: &'a JobEntry) -> JobState<'a> {
        JobState {
            entry,
            status: self.status_of(entry),
            allocs: entry.allocs.iter().filter_map(|&id| self.alloc(id)).collect(),
            children: self.children(&entry.record.key).map(|child| self.status_of(child)).collect(),
        }
    }

    fn status_of(&self, job: &JobEntry) -> JobStatus {
        let is_running = |id: &AllocId| {
            self.alloc(*id).is_some_and(|alloc| alloc.client_status() == ClientStatus::Running)
        };
        match self.is_alive(job) {
            true if job.current.job.is_template() || job.allocs.iter().any(is_running) => JobStatus::Running,
            true => JobStatus::Pending,
            false => JobStatus::Dead,
        }
    }

    /// Every allocation, in no particular order.
    pub fn allocs(&self) -> impl Iterator<Item = &Alloc> {
        self.allocs.values().map(|entry| &entry.alloc)
    }

    pub fn changed_since(&self, index: u64) -> impl Iterator<Item = &Alloc> {
        self.allocs.values().filter(move |entry| entry.modify_index > index).map(|entry| &entry.alloc)
    }

    pub fn stored_alloc(&self, id: AllocId) -> Option<StoredAlloc<'_>> {
        let Entry { alloc, modify_index, modified, .. } = &**self.allocs.get(&id)?;
        let job_version = self.jobs.get(&alloc.state.job)?.record_of(alloc.state.version)?.shown_version();
        Some(StoredAlloc { alloc, job_version, modify_index: *modify_index, modified: *modified })
    }

    /// The allocations of one job and its children, or of all jobs. Within a job the oldest comes first.
    pub fn stored_allocs(&self, job: Option<&JobKey>) -> Result<Vec<StoredAlloc<'_>>, CommandError> {
        let jobs = match job {
            Some(key) => [self.job(key)?].into_iter().chain(self.children(key)).collect::<Vec<_>>(),
            None => self.jobs.values().collect(),
        };
        Ok(jobs.into_iter().flat_map(|job| &job.allocs).filter_map(|&id| self.stored_alloc(id)).collect())
    }

    pub fn explain<'a>(
        &self,
        alloc: &'a Alloc,
    ) -> impl Iterator<Item = (&'a TaskName, Explanation)> + use<'a> {
        let world = self.world(alloc);
        alloc.state.tasks.iter().map(move |(name, task)| (name, alloc.explain(name, task, &world)))
    }

    pub fn leased_ports(&self) -> impl Iterator<Item = u16> {
        self.ports.leases.numbers()
    }

    /// What to scan for a report on every task's ports.
    pub fn port_scope(&self) -> Scope {
        Scope { everything: true, ..self.ports.scope(self.leased_ports()) }
    }

    pub(crate) fn awaits_binds(&self) -> bool {
        self.ports.awaits_binds()
    }

    pub fn has_supervisor(&self) -> bool {
        self.supervisor.is_connected
    }

    /// Whether the store could take a new job or allocation.
    pub fn has_room_to_store(&self) -> bool {
        self.store.retry_at.is_none() && self.store.recheck_at.is_none()
    }

    /// Whether every change has been written.
    pub fn is_stored(&self) -> bool {
        self.store.is_idle()
    }

    /// What keeps us from starting tasks, if anything does.
    pub fn problem(&self) -> Option<&'static str> {
        let store = self.store.retry_at.map(|_| "the store cannot be written");
        store.or((!self.supervisor.is_connected).then_some("the supervisor is being replaced"))
    }

    pub fn has_open_runs(&self) -> bool {
        self.allocs().flat_map(|alloc| alloc.state.tasks.values()).any(|task| task.has_open_run())
    }

    /// The longest that any allocation may need to stop.
    pub fn time_to_stop(&self) -> Duration {
        let most = self.settings.config.client.max_kill_timeout;
        self.allocs().filter_map(|alloc| alloc.as_predecessor(most).time_limit).max().unwrap_or_default()
    }
}
