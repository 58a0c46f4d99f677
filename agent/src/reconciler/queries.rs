//! Answers for the API, each counted afresh from the allocations.

use std::collections::BTreeMap;

use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_model::lifecycle::{Alloc, ClientStatus, Explanation};
use taskward_supervisor::protocol::Request;

use super::{Reconciler, Refusal};
use crate::api::types::{Allocation, JobStub, State, Why};
use crate::api::views;
use crate::metrics::METRICS;
use crate::ports::Scope;

impl Reconciler {
    pub fn job_stubs(&self) -> Vec<JobStub> {
        let stubs = self.jobs.values().map(|entry| {
            let (job, record) = (&entry.current.job, &entry.record);
            let any =
                |test: fn(&Alloc) -> bool| entry.allocs.iter().filter_map(|&id| self.alloc(id)).any(test);
            let status = match (
                any(|alloc| alloc.client_status() == ClientStatus::Running),
                any(|alloc| !alloc.has_ended()),
            ) {
                (true, _) => State::Running,
                (_, true) => State::Pending,
                _ => State::Dead,
            };
            JobStub {
                id: job.key.id.clone(),
                name: job.name.clone(),
                namespace: job.key.namespace.clone(),
                kind: job.kind.as_str().into(),
                version: record.version,
                stop: record.stopped,
                status,
                submit_time: record.submitted,
            }
        });
        stubs.collect()
    }

    /// Of one job or of all, oldest first within each.
    pub fn allocations(&mut self, job: Option<JobKey>) -> Result<Vec<Allocation>, Refusal> {
        // A frozen supervisor reports no exits. Whoever looks makes us find that out.
        self.send(Request::Ping);
        let jobs = match job {
            Some(key) => vec![self.jobs.get(&key).ok_or(Refusal::NoSuchJob(key))?],
            None => self.jobs.values().collect(),
        };
        let entries = jobs.into_iter().flat_map(|job| &job.allocs).filter_map(|id| self.allocs.get(id));
        Ok(entries
            .map(|entry| views::allocation(&self.host, &entry.alloc, entry.modify_index, entry.modified))
            .collect())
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

    /// A task's allocation and the number of its run, if it is running.
    pub fn running_task(&self, id: AllocId, task: &TaskName) -> Option<(Alloc, u32)> {
        let alloc = self.alloc(id)?;
        let state = alloc.state.tasks.get(task).filter(|state| state.is_running())?;
        Some((alloc.clone(), state.run))
    }

    /// The live allocations, and what to scan for a report on their ports.
    pub fn port_users(&mut self) -> (Vec<Alloc>, Scope) {
        self.drain_binds_if_idle();
        let live = self.allocs.values().map(|entry| &entry.alloc).filter(|alloc| !alloc.has_ended());
        (live.cloned().collect(), Scope { everything: true, ..self.ports.scope(self.ports.leases.numbers()) })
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
        METRICS.port_leases.set(self.ports.leases.numbers().count() as i64);

        let now = crate::clock::now().instant;
        let mut oldest: BTreeMap<&str, f64> =
            Explanation::WAITS.into_iter().map(|reason| (reason, 0.0)).collect();
        for (_, explanation) in
            allocs().filter(|alloc| !alloc.has_ended()).flat_map(|alloc| self.explain(alloc))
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
