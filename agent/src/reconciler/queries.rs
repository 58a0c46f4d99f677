//! Answers for the API, each counted afresh from the allocations.

use std::collections::BTreeMap;

use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_model::lifecycle::{Alloc, ClientStatus, Collection, Explanation};
use taskward_supervisor::protocol::Request;

use super::{JobEntry, Reconciler, Refusal};
use crate::api::types::{Allocation, JobReport, JobStub, State, Why};
use crate::api::{job_report, views};
use crate::drivers::Site;
use crate::metrics::METRICS;
use crate::ports::Scope;

impl Reconciler {
    pub fn job_stubs(&self) -> Vec<JobStub> {
        let stubs = self.jobs.values().map(|entry| {
            let (job, record) = (&entry.current.job, &entry.record);
            let is_running = |id: &AllocId| {
                self.alloc(*id).is_some_and(|alloc| alloc.client_status() == ClientStatus::Running)
            };
            let status = match self.is_alive(entry) {
                true if job.is_template() || entry.allocs.iter().any(is_running) => State::Running,
                true => State::Pending,
                false => State::Dead,
            };
            JobStub {
                id: job.key.id.clone(),
                name: job.name.clone(),
                namespace: job.key.namespace.clone(),
                kind: job.kind.as_str().into(),
                version: record.shown_version(),
                stop: record.stopped,
                status,
                submit_time: record.submitted,
            }
        });
        stubs.collect()
    }

    /// Of one job with its children, or of all, oldest first within each.
    pub fn allocations(&mut self, job: Option<JobKey>) -> Result<Vec<Allocation>, Refusal> {
        // A frozen supervisor reports no exits. Whoever looks makes us find that out.
        self.send(Request::Ping);
        let jobs = match job {
            Some(ref key) => [self.job(key)?].into_iter().chain(self.children(key)).collect::<Vec<_>>(),
            None => self.jobs.values().collect(),
        };
        let view = |job: &JobEntry, id| {
            let entry = self.allocs.get(id)?;
            let version = job.record_of(entry.alloc.state.version)?.shown_version();
            Some(views::allocation(&self.host, &entry.alloc, version, entry.modify_index, entry.modified))
        };
        Ok(jobs.into_iter().flat_map(|job| job.allocs.iter().filter_map(|id| view(job, id))).collect())
    }

    fn job(&self, key: &JobKey) -> Result<&JobEntry, Refusal> {
        self.jobs.get(key).ok_or_else(|| Refusal::NoSuchJob(key.clone()))
    }

    pub fn job_report(&mut self, key: &JobKey) -> Result<JobReport, Refusal> {
        // So that its notes agree with its allocations.
        if self.plans.contains_key(key) {
            self.plan(key);
        }
        let allocations = self.allocations(Some(key.clone()))?;
        Ok(job_report::report(self.job(key)?, allocations, *self.index.borrow(), crate::clock::now()))
    }

    pub fn why(&self, id: AllocId) -> Option<Vec<Why>> {
        let alloc = self.alloc(id)?;
        let why = |(task, Explanation { wait, since, text, advice }): (&TaskName, _)| Why {
            alloc_id: id,
            alloc_name: alloc.name(),
            client_status: alloc.client_status(),
            task: task.clone(),
            waiting_for: wait.map(str::to_owned),
            since: since.wall,
            text,
            advice,
        };
        Some(self.explain(alloc).map(why).collect())
    }

    fn explain<'a>(&self, alloc: &'a Alloc) -> impl Iterator<Item = (&'a TaskName, Explanation)> + use<'a> {
        let world = self.world(alloc);
        alloc.state.tasks.iter().map(move |(name, task)| (name, alloc.explain(name, task, &world)))
    }

    /// `None` if there is no such task.
    pub fn is_task_dead(&self, id: AllocId, task: &TaskName) -> Option<bool> {
        Some(self.alloc(id)?.state.tasks.get(task)?.is_dead())
    }

    pub fn running_task(&self, id: AllocId, task: &TaskName) -> Option<Site> {
        self.site(id, task, self.alloc(id)?.state.tasks.get(task).filter(|state| state.is_running())?.run)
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

    pub fn set_gauges(&self) {
        let allocs = || self.allocs.values().map(|entry| &entry.alloc);
        for status in ClientStatus::ALL {
            let count = allocs().filter(|alloc| alloc.client_status() == status).count();
            METRICS.allocations.with_label_values(&[status.as_str()]).set(count as i64);
        }
        let is_stuck = |alloc: &Alloc| matches!(alloc.state.collection, Some(Collection::Stuck(_)));
        METRICS.collections_stuck.set(allocs().filter(|alloc| is_stuck(alloc)).count() as i64);
        METRICS.port_leases.set(self.ports.leases.numbers().count() as i64);

        let now = crate::clock::now().instant;
        let mut oldest: BTreeMap<&str, f64> =
            Explanation::WAITS.into_iter().map(|reason| (reason, 0.0)).collect();
        for (_, explanation) in allocs()
            .filter(|alloc| !alloc.has_ended() || is_stuck(alloc))
            .flat_map(|alloc| self.explain(alloc))
        {
            if let Some(age) = explanation.wait.and_then(|reason| oldest.get_mut(reason)) {
                *age = age.max(now.since(explanation.since.instant).as_secs_f64());
            }
        }
        oldest
            .into_iter()
            .for_each(|(reason, age)| METRICS.oldest_wait.with_label_values(&[reason]).set(age));
    }
}
