//! Answers for the API, each counted afresh from the allocations.

use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_model::lifecycle::{Alloc, ClientStatus, Explanation};
use taskward_supervisor::protocol::Request;

use super::{CommandError, Entry, JobEntry, Reconciler};
use crate::api::types::{Allocation, JobReport, State, Why};
use crate::api::{job_report, views};
use crate::drivers::TaskContext;
use crate::ports::Scope;

/// A job with all that is derived from its allocations.
pub struct JobState<'a> {
    pub entry: &'a JobEntry,
    pub status: State,
    /// Oldest first.
    pub allocs: Vec<&'a Alloc>,
    /// The status of each job that it has given rise to.
    pub children: Vec<State>,
}

impl Reconciler {
    /// A frozen supervisor reports no exits. Whoever looks at a status makes us find that out.
    pub fn check_supervisor(&mut self) {
        self.send(Request::Ping);
    }

    pub fn job_states(&self) -> impl Iterator<Item = JobState<'_>> {
        self.jobs.values().map(|entry| self.state_of(entry))
    }

    pub fn job_state(&self, key: &JobKey) -> Result<JobState<'_>, CommandError> {
        Ok(self.state_of(self.job(key)?))
    }

    fn state_of<'a>(&'a self, entry: &'a JobEntry) -> JobState<'a> {
        JobState {
            entry,
            status: self.status_of(entry),
            allocs: entry.allocs.iter().filter_map(|&id| self.alloc(id)).collect(),
            children: self.children(&entry.record.key).map(|child| self.status_of(child)).collect(),
        }
    }

    fn status_of(&self, job: &JobEntry) -> State {
        let is_running = |id: &AllocId| {
            self.alloc(*id).is_some_and(|alloc| alloc.client_status() == ClientStatus::Running)
        };
        match self.is_alive(job) {
            true if job.current.job.is_template() || job.allocs.iter().any(is_running) => State::Running,
            true => State::Pending,
            false => State::Dead,
        }
    }

    /// Those that have changed since this index, in no order.
    pub fn changed_since(&self, index: u64) -> impl Iterator<Item = &Alloc> {
        self.allocs.values().filter(move |entry| entry.modify_index > index).map(|entry| &entry.alloc)
    }

    pub fn allocation(&self, id: AllocId) -> Option<Allocation> {
        let Entry { alloc, modify_index, modified, .. } = self.allocs.get(&id)?;
        let version = self.jobs.get(&alloc.state.job)?.record_of(alloc.state.version)?.shown_version();
        Some(views::allocation(&self.host, alloc, version, *modify_index, *modified))
    }

    /// Of one job with its children, or of all, oldest first within each.
    pub fn allocations(&mut self, job: Option<JobKey>) -> Result<Vec<Allocation>, CommandError> {
        self.check_supervisor();
        let jobs = match job {
            Some(ref key) => [self.job(key)?].into_iter().chain(self.children(key)).collect::<Vec<_>>(),
            None => self.jobs.values().collect(),
        };
        Ok(jobs.into_iter().flat_map(|job| &job.allocs).filter_map(|&id| self.allocation(id)).collect())
    }

    fn job(&self, key: &JobKey) -> Result<&JobEntry, CommandError> {
        self.jobs.get(key).ok_or_else(|| CommandError::NoSuchJob(key.clone()))
    }

    pub fn job_report(&mut self, key: &JobKey) -> Result<JobReport, CommandError> {
        // So that its notes agree with its allocations.
        if self.plans.contains_key(key) {
            self.plan(key);
        }
        let allocations = self.allocations(Some(key.clone()))?;
        Ok(job_report::report(&self.job_state(key)?, allocations, *self.index.borrow(), crate::clock::now()))
    }

    pub fn why(&self, id: AllocId) -> Option<Vec<Why>> {
        let alloc = self.alloc(id)?;
        let why = |(task, Explanation { wait, since, text, advice }): (&TaskName, _)| Why {
            alloc_id: id,
            alloc_name: alloc.name(),
            client_status: alloc.client_status(),
            task: task.clone(),
            waiting_for: wait.map(|reason| reason.as_str().into()),
            since: since.wall,
            text,
            advice,
        };
        Some(self.explain(alloc).map(why).collect())
    }

    pub fn explain<'a>(
        &self,
        alloc: &'a Alloc,
    ) -> impl Iterator<Item = (&'a TaskName, Explanation)> + use<'a> {
        let world = self.world(alloc);
        alloc.state.tasks.iter().map(move |(name, task)| (name, alloc.explain(name, task, &world)))
    }

    pub fn running_task(&self, id: AllocId, task: &TaskName) -> Option<TaskContext> {
        self.context(id, task, self.alloc(id)?.state.tasks.get(task).filter(|state| state.is_running())?.run)
    }

    /// The live allocations, and what to scan for a report on their ports.
    pub fn port_users(&mut self) -> (Vec<Alloc>, Scope) {
        self.drain_binds_if_idle();
        let live = self.allocs.values().map(|entry| &entry.alloc).filter(|alloc| !alloc.has_ended());
        (live.cloned().collect(), Scope { everything: true, ..self.ports.scope(self.ports.leases.numbers()) })
    }

    pub fn is_store_failing(&self) -> bool {
        self.store.retry_at.is_some()
    }

    /// What keeps us from starting new work, if anything does.
    pub fn problem(&self) -> Option<&'static str> {
        let store = self.store.retry_at.map(|_| "the store cannot be written");
        store.or(self.supervisor.is_none().then_some("the supervisor is being replaced"))
    }
}
