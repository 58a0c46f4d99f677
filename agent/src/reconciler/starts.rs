//! Gets a run from its driver, and hands it to the supervisor.

use std::sync::Arc;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{Finish, Input, Outcome, Phase, RunStatus, Wait};
use taskward_supervisor::protocol::Request;
use tokio::sync::oneshot;

use super::{Done, Reconciler};
use crate::drivers::{self, TaskContext};
use crate::{clock, naming};

impl Reconciler {
    pub(super) fn context(&self, id: AllocId, name: &TaskName, run: u32) -> Option<TaskContext> {
        let alloc = self.alloc(id)?;
        let (host, reconciler) = (Arc::clone(&self.host), self.handle.clone());
        Some(TaskContext {
            host,
            reconciler,
            task: alloc.task(name)?.clone(),
            alloc: alloc.without_tasks(),
            has_artifacts: alloc.state.tasks.get(name)?.supplied.has_artifacts,
            name: name.clone(),
            run,
        })
    }

    pub(super) fn is_starting(&self, id: AllocId, task: &TaskName, run: u32) -> bool {
        let state = self.alloc(id).and_then(|alloc| alloc.state.tasks.get(task));
        state.is_some_and(|state| state.phase == Phase::Starting && state.run == run)
    }

    pub fn waiting(&mut self, id: AllocId, task: TaskName, run: u32, wait: Option<Wait>) {
        self.step(id, Input::Waiting(task, run, wait));
    }

    pub(super) fn resolve(&mut self, id: AllocId, task: TaskName, run: u32) {
        let Some(context) = self.context(id, &task, run).filter(|_| self.is_starting(id, &task, run)) else {
            return;
        };
        let Some(entry) = self
            .allocs
            .get_mut(&id)
            .filter(|entry| entry.starts.get(&task).is_none_or(|(begun, _)| *begun != run))
        else {
            return;
        };
        if let Err(error) = self.fd_budget.request(&entry.alloc) {
            return self.start(id, task, run, Err(error));
        }
        let (keep, called_off) = oneshot::channel();
        entry.starts.insert(task.clone(), (run, keep));
        self.work.spawn(async move {
            let request = tokio::select! {
                request = drivers::prepare(context) => request,
                _ = called_off => return Done::CalledOff,
            };
            Done::Resolved { alloc: id, task, run, request }
        });
    }

    /// The run is being stopped, so what has not begun need not.
    pub(super) fn call_off(&mut self, id: AllocId, task: &TaskName, run: u32) {
        self.allocs
            .entry(id)
            .and_modify(|entry| entry.starts.retain(|name, (begun, _)| (name, *begun) != (task, run)));
        self.containers.unwant(&naming::run(id, task, run));
    }

    /// With no supervisor we cannot know that the run does not exist, so even a failure waits.
    pub(super) fn start(&mut self, id: AllocId, task: TaskName, run: u32, request: drivers::Result<Request>) {
        self.allocs
            .entry(id)
            .and_modify(|entry| entry.starts.retain(|name, (begun, _)| (name, *begun) != (&task, run)));
        let name = naming::run(id, &task, run);
        // A run may be resolved twice, and a failure of the second says nothing of the first.
        if !self.is_starting(id, &task, run) || self.supervisor.is_none() || self.launched.contains(&name) {
            return;
        }
        match request {
            Ok(request) => {
                self.launched.insert(name);
                self.send(request);
                self.waiting(id, task, run, None);
            }
            Err(error) => {
                let outcome = if error.is_retryable() { Outcome::Hindered } else { Outcome::Failed };
                let finish = Finish {
                    process: None,
                    time: clock::now().wall,
                    outcome: outcome(error.to_string()),
                    log_gap: false,
                    oom_killed: false,
                };
                self.step(id, Input::Run(task, run, RunStatus::Ended(finish)));
            }
        }
    }
}
