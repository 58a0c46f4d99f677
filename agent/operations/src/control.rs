//! The operations that change something.

use std::time::Duration;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::Signal;
use taskward_reconciler::Command;
use taskward_runtime::exec;
use taskward_runtime::exec::Slot;
use taskward_supervisor::exec::Ends;

use crate::types::Collected;
use crate::{Error, Operations, Result, named_task};

const COLLECTION_POLL: Duration = Duration::from_millis(20);

impl Operations {
    /// Restarts one task, or all running tasks if the name is empty. With `all_tasks`, those that have finished run
    /// again too. Returns once the request would survive an agent restart.
    pub async fn restart(&self, id: AllocId, task: &str, all_tasks: bool) -> Result<()> {
        let alloc = self.alloc(id)?;
        let task = named_task(&alloc, task)?;
        if all_tasks && task.is_some() {
            return Err(Error::Invalid("a restart is of one task or of all, and not both".into()));
        }
        self.reconciler
            .send(if all_tasks { Command::RestartAll(id) } else { Command::Restart(id, task) })
            .await?;
        self.reconciler.stored().await;
        Ok(())
    }

    /// As in Nomad, an empty signal is SIGKILL.
    pub async fn signal(&self, id: AllocId, task: &str, signal: &str) -> Result<()> {
        let unknown = || Error::Invalid(format!("{signal:?} is not a signal like \"SIGHUP\""));
        let signal = if signal.is_empty() {
            Signal::KILL
        } else {
            Signal::named(signal).or(Signal::named(&format!("SIG{signal}"))).ok_or_else(unknown)?
        };
        self.reconciler.send(Command::Signal(id, named_task(&self.alloc(id)?, task)?, signal)).await?;
        Ok(())
    }

    pub async fn exec(&self, id: AllocId, mut request: exec::wire::Request) -> Result<(exec::Command, Ends)> {
        let context = self.drivers.running_context(&self.alloc(id)?, &TaskName(request.task.clone()));
        let context = context.ok_or_else(|| exec::Error::NotRunning(id, request.task.clone()))?;
        if let Some(name) = &request.action {
            let unknown = || Error::Invalid(format!("the task {:?} has no action {name:?}", request.task));
            request.command = context.task.actions.get(name).cloned().ok_or_else(unknown)?;
        }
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
