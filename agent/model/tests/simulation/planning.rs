//! Changes to jobs, and the plans that follow.

use std::sync::Arc;
use std::time::Duration;

use taskward_model::ids::AllocId;
use taskward_model::job::Share;
use taskward_model::lifecycle::{Alloc, Input, JobVersion};
use taskward_model::planner::{self, Action, Deployment, Plan, Situation};
use taskward_model::time::Instant;

use crate::agent::Entry;
use crate::sim::Sim;
use crate::store::JobRecord;

const GATHER: Duration = Duration::from_millis(10);

impl JobRecord {
    pub fn current(&self) -> &Arc<JobVersion> {
        self.versions.last().expect("a job has a version")
    }
}

impl Sim {
    /// Nothing changes until it is stored.
    pub fn take_proposal(&mut self) -> Option<(usize, JobRecord)> {
        while !self.agent.store.changes.is_empty() {
            let (number, change) = self.agent.store.changes.remove(0);
            let record = match (change, self.agent.jobs.get(&number).cloned()) {
                (None, None) => continue,
                (None, Some(record)) => JobRecord { stopped: true, ..record },
                (Some(job), existing) => {
                    let mut versions = existing.map(|record| record.versions).unwrap_or_default();
                    let deployment = Deployment::begin(&job, self.now().instant);
                    let version = versions.len() as u64;
                    versions.push(Arc::new(JobVersion { job, version, parent: None, payload: Vec::new() }));
                    JobRecord { versions, stopped: false, deployment }
                }
            };
            return Some((number, record));
        }
        None
    }

    pub fn adopt_job(&mut self, job: usize, record: JobRecord) {
        match self.agent.jobs.get_mut(&job) {
            Some(held) if held.versions.len() == record.versions.len() => held.stopped |= record.stopped,
            _ => _ = self.agent.jobs.insert(job, record),
        }
        self.plan(job);
    }

    pub fn plan_soon(&mut self, job: usize) {
        self.plan_at(job, self.now().instant + GATHER);
    }

    fn plan_at(&mut self, job: usize, at: Instant) {
        self.agent.plans.entry(job).and_modify(|due| *due = at.min(*due)).or_insert(at);
    }

    /// Oldest first.
    pub fn allocs_of(&self, job: usize) -> Vec<&Alloc> {
        let entries = self.agent.allocs.values().filter(|entry| entry.job == job);
        let mut allocs: Vec<_> = entries.map(|entry| &entry.alloc).collect();
        allocs.sort_by_key(|alloc| alloc.state.sequence);
        allocs
    }

    pub fn ask_planner(&self, job: usize) -> Plan {
        let record = &self.agent.jobs[&job];
        planner::plan(&Situation {
            job: record.current(),
            stopped: record.stopped,
            deployment: record.deployment.as_ref(),
            allocs: self.allocs_of(job),
            facts: &Default::default(),
            free: Share::default(),
            now: self.now().instant,
            able_since: Instant::default(),
        })
    }

    pub fn plan(&mut self, job: usize) {
        self.agent.plans.remove(&job);
        let (plan, now) = (self.ask_planner(job), self.now());
        for action in plan.actions {
            match action {
                Action::Stop(id, reason) => self.step(id, Input::Stop(reason.into())),
                Action::Keep(id) => {
                    let current = Arc::clone(self.agent.jobs[&job].current());
                    self.entry(id).alloc.update_in_place(current, now.instant);
                    self.changed(id);
                }
                Action::Place(placement) => {
                    let id = AllocId(uuid::Uuid::from_u128(self.random.u128(..)));
                    self.agent.sequence += 1;
                    let alloc = Alloc::place(id, placement, self.agent.sequence, now);
                    self.judge_placement(job, &alloc);
                    self.agent.allocs.insert(id, Entry::new(job, alloc));
                    self.changed(id);
                }
            }
        }
        plan.wake.into_iter().for_each(|at| self.plan_at(job, at));
        if plan.deployment.is_some() {
            self.agent.jobs.entry(job).and_modify(|record| record.deployment = plan.deployment);
            self.agent.store.pending.jobs.insert(job);
        }
    }

    fn changed(&mut self, id: AllocId) {
        self.agent.store.pending.allocs.insert(id);
        self.step(id, Input::Tick);
    }
}
