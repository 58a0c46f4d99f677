//! Times each start, from the decision to the running process.

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{Outcome, RunStatus};
use taskward_runtime::metrics::METRICS;

use super::Reconciler;

impl Reconciler {
    /// A start may be requested again. It is timed from the first request.
    pub(super) fn begin_timing(&mut self, id: AllocId, task: &TaskName, run: u32) {
        let Some(entry) = self.allocs.get_mut(&id) else { return };
        if entry.untimed.get(task).is_none_or(|(begun, _)| *begun != run) {
            entry.untimed.insert(task.clone(), (run, self.clock.now().wall));
        }
    }

    pub(super) fn time_start(&mut self, id: AllocId, task: &TaskName, run: u32, status: &RunStatus) {
        let started = match status {
            RunStatus::Absent | RunStatus::Starting => return,
            RunStatus::Running(_) => self.clock.now().wall,
            // A short run may be over before it is ever reported as running.
            RunStatus::Emptying(finish) | RunStatus::Died(finish) | RunStatus::Ended(finish) => {
                match (finish.process, &finish.outcome) {
                    (Some(process), Outcome::Exited(_)) => process.started,
                    _ => return,
                }
            }
        };
        let Some(entry) = self.allocs.get_mut(&id) else { return };
        if let Some(&(_, decided)) = entry.untimed.get(task).filter(|(begun, _)| *begun == run) {
            entry.untimed.remove(task);
            if entry.untimed.is_empty() {
                // Clearing frees the B-tree's last node, which every running task would otherwise keep.
                entry.untimed.clear();
            }
            METRICS.task_start.observe(started.saturating_sub(decided).max(0) as f64 / 1e9);
        }
    }
}
