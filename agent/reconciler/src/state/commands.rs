//! Handles commands from the front ends.

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::Signal;
use taskward_model::lifecycle::{Alloc, Input, Phase, TaskState};
use taskward_supervisor::protocol::Request;

use super::Reconciler;
use crate::message::{Command, CommandError, Reply};

impl Reconciler {
    pub(super) fn on_command(&mut self, command: Command, reply: Reply) {
        let mut result = Ok(());
        match command {
            Command::ChangeJob(change) => return self.change(change, reply),
            Command::Restart(id, task) => result = self.restart(id, task.clone(), Input::Restart(task)),
            Command::RestartAll(id) => result = self.restart(id, None, Input::RestartAll),
            Command::Signal(id, task, signal) => result = self.signal(id, task, signal),
            Command::Replace(id) => result = self.replace(id),
            Command::Collect(ids) => self.collect_now(ids),
            Command::CheckSupervisor => self.send(Request::Ping),
            Command::PlanNow(key) if self.plans.is_pending(&key) => self.plan(&key),
            Command::PlanNow(_) | Command::Ping => {}
            Command::ReadBinds => self.read_binds_if_idle(),
            Command::RaiseIndex => self.raise_index(),
            Command::SyncStore => self.store.sync_next_batch(),
            Command::Servers(command) => self.on_servers(command),
        }
        let _ = reply.send(result.map(|()| self.index()));
    }

    fn restart(&mut self, id: AllocId, task: Option<TaskName>, input: Input) -> Result<(), CommandError> {
        if self.alloc(id).and_then(|alloc| alloc.group()).is_some_and(|group| group.is_stand_in) {
            return Err(CommandError::NotRunning(
                "the job's record was lost or set aside; submit the job again".into(),
            ));
        }
        let is_stopping = self.alloc(id).is_some_and(|alloc| alloc.is_stopping());
        self.require(id, task.as_ref(), |task| {
            !is_stopping && matches!(task.phase, Phase::Running | Phase::Backoff { .. })
        })?;
        self.step(id, input);
        self.note_unstored_if_behind();
        Ok(())
    }

    fn replace(&mut self, id: AllocId) -> Result<(), CommandError> {
        let alloc = self.alloc(id).ok_or(CommandError::NoSuchAlloc(id))?;
        if self.settings.config.cluster().is_some() {
            return Err(CommandError::InCluster);
        }
        if alloc.has_ended() || alloc.state.stop.is_some() {
            return Err(CommandError::NotRunning(format!(
                "allocation {} has ended, or is being stopped",
                id.short()
            )));
        }
        let job = alloc.state.job.clone();
        self.step(id, Input::Stop(Alloc::MOVED.into()));
        self.plan(&job);
        self.note_unstored_if_behind();
        Ok(())
    }

    fn signal(&mut self, id: AllocId, task: Option<TaskName>, signal: Signal) -> Result<(), CommandError> {
        self.require(id, task.as_ref(), TaskState::is_running)?;
        self.step(id, Input::Signal(task, signal));
        Ok(())
    }

    fn require(
        &self,
        id: AllocId,
        only: Option<&TaskName>,
        is_able: impl Fn(&TaskState) -> bool,
    ) -> Result<(), CommandError> {
        let mut tasks = self.alloc(id).ok_or(CommandError::NoSuchAlloc(id))?.state.tasks.iter();
        if tasks.any(|(name, task)| only.is_none_or(|only| only == name) && is_able(task)) {
            return Ok(());
        }
        let which = only.map(|name| format!(" {:?}", name.0)).unwrap_or_default();
        Err(CommandError::NotRunning(format!(
            "allocation {} has no task{which} that is running; see `taskward why`",
            id.short()
        )))
    }
}
