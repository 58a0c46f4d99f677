//! What a scrape learns from the allocations.

use std::collections::BTreeMap;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{Alloc, ClientStatus, Collection, Outcome, Reason, RunStatus};

use super::Reconciler;
use crate::clock;
use crate::metrics::{METRICS, Subject};

impl Reconciler {
    /// Returns the tasks whose cgroups are to be read.
    pub fn set_gauges(&mut self) -> Vec<Subject> {
        self.check_supervisor();
        let allocs = || self.allocs.values().map(|entry| &entry.alloc);
        for status in ClientStatus::ALL {
            let count = allocs().filter(|alloc| alloc.client_status() == status).count();
            METRICS.allocations.with_label_values(&[status.as_str()]).set(count as i64);
        }
        let is_stuck = |alloc: &Alloc| matches!(alloc.state.collection, Some(Collection::Stuck(_)));
        METRICS.collections_stuck.set(allocs().filter(|alloc| is_stuck(alloc)).count() as i64);
        METRICS.port_leases.set(self.ports.leases.numbers().count() as i64);
        METRICS.supervisor_connected.set(self.supervisor.is_some().into());

        let now = clock::now().instant;
        let mut oldest: BTreeMap<Reason, f64> = Reason::ALL.iter().map(|&reason| (reason, 0.0)).collect();
        let unfinished = allocs().filter(|alloc| !alloc.has_ended() || is_stuck(alloc));
        for (_, explanation) in unfinished.flat_map(|alloc| self.explain(alloc)) {
            if let Some(age) = explanation.wait.and_then(|reason| oldest.get_mut(&reason)) {
                *age = age.max(now.since(explanation.since.instant).as_secs_f64());
            }
        }
        for (reason, age) in oldest {
            METRICS.oldest_wait.with_label_values(&[reason.as_str()]).set(age);
        }
        allocs()
            .filter(|alloc| !alloc.has_ended())
            .flat_map(|alloc| Subject::all(&self.host, alloc))
            .collect()
    }

    /// A short run may be over before it is ever reported as running.
    pub(super) fn time_start(&self, id: AllocId, task: &TaskName, run: u32, status: &RunStatus) {
        let has_run = match status {
            RunStatus::Absent | RunStatus::Starting => false,
            RunStatus::Running(_) => true,
            RunStatus::Emptying(finish) | RunStatus::Ended(finish) => {
                finish.process.is_some() && matches!(finish.outcome, Outcome::Exited(_))
            }
        };
        let state = self.alloc(id).and_then(|alloc| alloc.state.tasks.get(task));
        if let Some(state) = state.filter(|_| has_run && self.is_starting(id, task, run)) {
            METRICS.task_start.observe(clock::now().instant.since(state.since.instant).as_secs_f64());
        }
    }
}
