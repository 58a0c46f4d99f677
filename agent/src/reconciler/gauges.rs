//! What a scrape learns from the allocations.

use std::collections::BTreeMap;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{Alloc, ClientStatus, Collection, Outcome, Reason, RunStatus};

use super::Reconciler;
use crate::clock;
use crate::metrics::{METRICS, MeteredTask};

impl Reconciler {
    /// Returns the tasks whose cgroups are to be read.
    pub fn set_gauges(&mut self) -> Vec<MeteredTask> {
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
            .flat_map(|alloc| MeteredTask::all(&self.host, alloc))
            .collect()
    }

    /// A start may be asked for again, and counts from the first time.
    pub(super) fn begin_timing(&mut self, id: AllocId, task: &TaskName, run: u32) {
        let Some(entry) = self.allocs.get_mut(&id) else { return };
        if entry.untimed.get(task).is_none_or(|(begun, _)| *begun != run) {
            entry.untimed.insert(task.clone(), (run, clock::now().wall));
        }
    }

    pub(super) fn time_start(&mut self, id: AllocId, task: &TaskName, run: u32, status: &RunStatus) {
        let started = match status {
            RunStatus::Absent | RunStatus::Starting => return,
            RunStatus::Running(_) => clock::now().wall,
            // A short run may be over before it is ever reported as running.
            RunStatus::Emptying(finish) | RunStatus::Ended(finish) => match (finish.process, &finish.outcome)
            {
                (Some(process), Outcome::Exited(_)) => process.started,
                _ => return,
            },
        };
        let Some(entry) = self.allocs.get_mut(&id) else { return };
        if let Some(&(_, decided)) = entry.untimed.get(task).filter(|(begun, _)| *begun == run) {
            entry.untimed.remove(task);
            // Frees the table, which would otherwise stay with every running task.
            entry.untimed.shrink_to_fit();
            METRICS.task_start.observe(started.saturating_sub(decided).max(0) as f64 / 1e9);
        }
    }
}
