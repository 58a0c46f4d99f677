//! The operations that change something.

use std::time::Duration;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::{Hook, Signal};
use taskward_model::lifecycle::TaskState;
use taskward_reconciler::Command;
use taskward_runtime::exec;
use taskward_runtime::exec::Slot;
use taskward_supervisor::exec::Ends;

use crate::types::Collected;
use crate::{Error, Operations, Result, named_task};

const COLLECTION_POLL: Duration = Duration::from_millis(20);

impl Operations {
    /// Restarts one task, or all running tasks if the name is empty. Returns once the request would survive an agent
    /// restart.
    pub async fn restart(&self, id: AllocId, task: &str, all_tasks: bool) -> Result<()> {
        let alloc = self.alloc(id)?;
        let is_finished = |(name, task): (_, &TaskState)| {
            task.is_dead() && alloc.task(name).is_some_and(|task| task.hook != Hook::Poststop)
        };
        if all_tasks && alloc.state.tasks.iter().any(is_finished) {
            return Err(Error::Unsupported("running finished tasks again with -all-tasks (AllTasks)".into()));
        }
        self.reconciler.send(Command::Restart(id, named_task(&alloc, task)?)).await?;
        self.reconciler.stored().await;
        Ok(())
    }

    /// As in Nomad, an empty signal is SIGKILL.
    pub async fn signal(&self, id: AllocId, task: &str, signal: &str) -> Result<()> {
        let unknown = || Error::Invalid(format!("{signal:?} is not a signal like \"SIGHUP\""));
        let signal =
            if signal.is_empty() { Signal::KILL } else { Signal::named(signal).ok_or_else(unknown)? };
        self.reconciler.send(Command::Signal(id, named_task(&self.alloc(id)?, task)?, signal)).await?;
        Ok(())
    }

    pub async fn exec(&self, id: AllocId, request: exec::wire::Request) -> Result<(exec::Command, Ends)> {
        let context = self.drivers.running_context(&self.alloc(id)?, &TaskName(request.task.clone()));
        let context = context.ok_or_else(|| exec::Error::NotRunning(id, request.task.clone()))?;
        Ok(self.drivers.exec(context, request, Slot::for_user()?).await?)
    }

    /// Collects one ended allocation, or all of them, and returns once each is done or stuck.
    pub async fn collect(&self, only: Option<AllocId>) -> Result<Collected> {
        let mut ids = self.reconciler.read().collectable();
        ids.retain(|&id| only.is_none_or(|only| only == id));
        self.reconciler.send(Command::Collect(ids.clone())).await?;
        loop {
            let collected = self.reconciler.read().collected(&ids);
            if let Some(collected) = collected {
                self.reconciler.stored().await;
                return Ok(Collected { collected: collected.done, stuck: collected.stuck });
            }
            tokio::time::sleep(COLLECTION_POLL).await;
        }
    }
}
