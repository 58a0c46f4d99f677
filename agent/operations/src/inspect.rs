//! The operations that read an allocation's state.

use std::collections::BTreeMap;

use taskward_model::ids::{AllocId, JobKey};
use taskward_model::job::service::Provider;
use taskward_nomad::messages::calls::{AllocUsage, CheckResult};
use taskward_reconciler::Command;

use crate::types::Allocation;
use crate::{Operations, Result, named_task, usage, views};

impl Operations {
    /// Lists the allocations of one job and its children, or of all jobs.
    pub async fn allocations(&self, job: Option<&JobKey>) -> Result<Vec<Allocation>> {
        self.reconciler.send(Command::CheckSupervisor).await?;
        let reconciler = self.reconciler.read();
        Ok(reconciler
            .stored_allocs(job)?
            .iter()
            .map(|stored| views::allocation(&self.host, stored))
            .collect())
    }

    /// The resource usage of one task, or of all running tasks if the name is empty.
    pub async fn usage(&self, id: AllocId, task: &str) -> Result<AllocUsage> {
        let alloc = self.alloc(id)?;
        Ok(usage::of(&self.host, &self.drivers, &alloc, named_task(&alloc, task)?).await?)
    }

    pub fn checks(&self, id: AllocId, only: Option<Provider>) -> Result<BTreeMap<String, CheckResult>> {
        Ok(self.hooks.check_results(&self.alloc(id)?, only))
    }

    /// What keeps the node from doing its work, if anything does.
    pub async fn problem(&self) -> Result<Option<&'static str>> {
        self.reconciler.send(Command::CheckSupervisor).await?;
        let is_cut_off =
            self.host.config.cluster().is_some() && self.hooks.clients.servers.borrow().is_none();
        Ok(self.reconciler.read().problem().or(is_cut_off.then_some("the servers are out of reach")))
    }
}
