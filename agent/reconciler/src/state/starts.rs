//! Has a run prepared, and hands it to the supervisor.

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{Finish, Input, Outcome, Phase, RunStatus, TaskState, Wait};
use taskward_runtime::driver::Prepared;
use taskward_runtime::error::StartError;
use taskward_runtime::naming;
use taskward_supervisor::protocol::{Request, RunId};

use super::Reconciler;
use crate::action::Action;

const MAX_UNSTORED_RUNS: usize = 16;
const EXIT_SLOTS: usize = taskward_ebpf::MAX_RUNS as usize;

impl Reconciler {
    pub(super) fn is_starting(&self, id: AllocId, task: &TaskName, run: u32) -> bool {
        let state = self.alloc(id).and_then(|alloc| alloc.state.tasks.get(task));
        state.is_some_and(|state| state.phase == Phase::Starting && state.run == run)
    }

    pub(super) fn prepare_run(&mut self, id: AllocId, task: TaskName, number: u32) {
        let run = naming::run(id, &task, number);
        // Preparing rebuilds a run's mounts, so it must not happen under a run that has been handed over.
        let is_starting = self.is_starting(id, &task, number) && !self.supervisor.runs.contains(&run);
        let is_due = |starts: Option<&u32>| is_starting && starts != Some(&number);
        let Some(entry) = self.allocs.get_mut(&id).filter(|entry| is_due(entry.starts.get(&task))) else {
            return;
        };
        let was_waiting = entry.alloc.state.tasks.get(&task).is_some_and(TaskState::waits_for_shortage);
        if let Err(room) = self.fd_budget.request(&entry.alloc) {
            if !self.fd_budget.waiting.contains(&run) {
                self.fd_budget.waiting.push_back(run);
            }
            let text = format!(
                "Waiting for another task to end, since the agent's limit on open files has room for {room} tasks; raise `ulimit -Hn` or LimitNOFILE="
            );
            return self.step(id, Input::Waiting(task, number, Some(Wait::for_shortage(text))));
        }
        if let Some(earlier) = entry.starts.insert(task.clone(), number) {
            self.actions.push(Action::CancelPreparation(RunId { number: earlier, ..run.clone() }));
        }
        self.actions.push(Action::PrepareRun(run));
        if was_waiting {
            self.step(id, Input::Waiting(task, number, None));
        }
    }

    /// Passes on the descriptors of an allocation that has ended: to its replacement first, or else to those that wait.
    pub(super) fn pass_on_descriptors(&mut self, ended: AllocId) {
        self.fd_budget.give_up(ended);
        for successor in
            self.successors.get(&ended).into_iter().flatten().filter_map(|id| self.allocs.get(id))
        {
            if !successor.alloc.has_ended() {
                let _ = self.fd_budget.request(&successor.alloc);
            }
        }
        for run in std::mem::take(&mut self.fd_budget.waiting) {
            match naming::parse_task(&run.task) {
                Some((id, task)) if self.fd_budget.has_room_for(id) => self.prepare_run(id, task, run.number),
                _ => self.fd_budget.waiting.push_back(run),
            }
        }
    }

    /// Whether the task may start again before the ends of its earlier runs are stored. Each of those keeps its cgroup
    /// and its exit slot until then, so a task that keeps crashing while the store fails would use them up.
    pub(super) fn may_start_unstored(&self, id: AllocId, task: &TaskName) -> bool {
        let own = self.supervisor.runs.range(naming::run(id, task, 0)..=naming::run(id, task, u32::MAX));
        let (own, all) = (own.count(), self.supervisor.runs.len());
        (own <= MAX_UNSTORED_RUNS && all < EXIT_SLOTS / 2) || (own <= 1 && all < EXIT_SLOTS * 7 / 8)
    }

    /// Cancels the preparation of a run that is being stopped.
    pub(super) fn cancel_start(&mut self, id: AllocId, task: &TaskName, number: u32) {
        let run = naming::run(id, task, number);
        self.hurry(&run);
        if self.forget_start(id, task, number) {
            self.actions.push(Action::CancelPreparation(run));
        }
    }

    /// Returns whether the run was being prepared.
    fn forget_start(&mut self, id: AllocId, task: &TaskName, number: u32) -> bool {
        let Some(entry) = self.allocs.get_mut(&id).filter(|entry| entry.starts.get(task) == Some(&number))
        else {
            return false;
        };
        entry.starts.remove(task);
        if entry.starts.is_empty() {
            // Clearing frees the B-tree's last node, which every running task would otherwise keep.
            entry.starts.clear();
        }
        true
    }

    /// Without a supervisor we cannot know that the run does not exist, so even a failure is ignored until one
    /// connects.
    pub(super) fn on_run_prepared(&mut self, run: RunId, prepared: Result<Prepared, StartError>) {
        let Some((id, task)) = naming::parse_task(&run.task) else { return };
        let number = run.number;
        self.forget_start(id, &task, number);
        // A new supervisor may have found the run meanwhile, and then a failure here says nothing of it.
        let is_due = self.is_starting(id, &task, number) && !self.supervisor.runs.contains(&run);
        let Some(alloc) = self.alloc(id).filter(|_| is_due && self.supervisor.is_connected) else { return };
        let request = match prepared {
            Ok(Prepared::Launch(launch)) => Request::Start(run.clone(), launch),
            Ok(Prepared::Reserve(limits, logs)) => {
                Request::Reserve(run.clone(), naming::tag(alloc, &task), limits, logs)
            }
            Err(error) => {
                let outcome = if error.is_retryable() { Outcome::Hindered } else { Outcome::Failed };
                let (time, outcome) = (self.clock.now().wall, outcome(error.to_string()));
                let finish = Finish::unwitnessed(time, outcome);
                return self.step(id, Input::Run(task, number, RunStatus::Ended(finish)));
            }
        };
        self.supervisor.runs.insert(run);
        self.send(request);
        self.step(id, Input::Waiting(task, number, None));
    }
}
