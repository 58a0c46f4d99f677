//! What the first agent of a boot learns about the runs of the boot before.

use std::collections::BTreeMap;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{Finish, Input, Phase, RunStatus};
use taskward_runtime::driver::Detachment;
use taskward_runtime::naming;
use taskward_supervisor::protocol::{RunId, RunState};

use super::{Reconciler, runs};

impl Reconciler {
    /// Applies a reboot to the stored allocations. `journaled` are the runs that the supervisor read from its journal.
    pub(super) fn take_in_reboot(&mut self, ids: &[AllocId], journaled: &[(RunId, RunState)]) {
        let mut ends: BTreeMap<AllocId, Vec<(TaskName, u32, RunStatus)>> = BTreeMap::new();
        for (run, state) in journaled {
            if let Some((id, task)) = naming::parse_task(&run.task) {
                ends.entry(id).or_default().push((task, run.number, runs::status(state.clone())));
            }
        }
        for &id in ids {
            let mut ends = ends.remove(&id).unwrap_or_default();
            let open = self.open_external_runs(id);
            for (task, run) in &open {
                self.recover_output(&naming::run(id, task, *run), Detachment::Reboot);
                // Its driver may know more of its end, so the run is not over yet.
                let journaled =
                    ends.extract_if(.., |(name, number, _)| (&*name, *number) == (task, *run)).next();
                let finish = match journaled {
                    Some((.., RunStatus::Ended(finish))) => finish,
                    _ => Finish::of_reboot(self.clock.now().wall),
                };
                ends.push((task.clone(), *run, RunStatus::Emptying(finish)));
            }
            self.step(id, Input::Rebooted(ends));
            for (task, run) in open {
                match self.unconcluded(id, &task) {
                    Some(_) => _ = self.external.unread.insert(naming::run(id, &task, run)),
                    None => self.release_external(&naming::run(id, &task, run)),
                }
            }
        }
    }

    /// The tasks whose current run is an external one, each with that run.
    pub(super) fn open_external_runs(&self, id: AllocId) -> Vec<(TaskName, u32)> {
        let tasks = self.alloc(id).into_iter().flat_map(|alloc| &alloc.state.tasks);
        let open = tasks.filter(|(name, task)| task.has_open_run() && self.is_external(id, name));
        open.map(|(name, task)| (name.clone(), task.run)).collect()
    }

    pub(super) fn has_unconcluded_runs(&self) -> bool {
        let is_waiting =
            |&id| self.open_external_runs(id).iter().any(|(task, _)| self.unconcluded(id, task).is_some());
        self.allocs.keys().any(is_waiting)
    }

    /// What is known so far of an exit that the driver may still amend.
    pub(super) fn unconcluded(&self, id: AllocId, task: &TaskName) -> Option<Finish> {
        match &self.alloc(id)?.state.tasks.get(task)?.phase {
            Phase::Ending(ending) if !ending.emptied => Some(ending.finish.clone()),
            _ => None,
        }
    }
}
