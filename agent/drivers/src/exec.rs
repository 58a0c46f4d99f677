//! The `exec` driver: a command in a sandbox.

use std::sync::Arc;

use async_trait::async_trait;
use taskward_config::Config;
use taskward_model::job::{CapabilityChange, Command, DriverConfig, DriverName, Task};
use taskward_runtime::capabilities::DriverCapabilities;
use taskward_runtime::context::TaskContext;
use taskward_runtime::driver::{Driver, Fingerprint, Prepared};
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::exec::wire::Request;
use taskward_runtime::exec::{self, Slot};
use taskward_runtime::host::Host;
use taskward_supervisor::exec::Ends;
use taskward_supervisor::protocol::{Bind, Launch};

use crate::{command, host_names, process, sandbox};

pub struct Exec(pub Arc<Host>);

#[async_trait]
impl Driver for Exec {
    fn name(&self) -> &str {
        DriverName::Exec.as_str()
    }

    fn capabilities(&self) -> DriverCapabilities {
        sandbox::CAPABILITIES
    }

    fn fingerprint(&self) -> Fingerprint {
        process::fingerprint(&self.0, DriverName::Exec)
    }

    /// This serves the sandboxes of the other drivers too.
    async fn monitor(&self) {
        host_names::follow(&self.0).await;
    }

    fn admit(&self, task: &Task) -> Result<()> {
        admit(&self.0.config, task)
    }

    async fn mount(&self, context: &TaskContext) -> Result<Vec<Bind>> {
        process::blocking(context, |context| sandbox::mounts(context, None)).await
    }

    async fn prepare(&self, context: &TaskContext, mounts: Vec<Bind>) -> Result<Prepared> {
        sandbox::prepare(context, launch, mounts).await
    }

    async fn exec(
        &self,
        context: TaskContext,
        request: Request,
        slot: Slot,
    ) -> Result<(exec::Command, Ends), exec::Error> {
        command::start(context, launch, request, slot).await
    }
}

pub fn admit(node: &Config, task: &Task) -> Result<()> {
    sandbox::admit(node, DriverName::Exec, &node.exec, config(task)?)
}

fn config(task: &Task) -> Result<(&Command, CapabilityChange)> {
    match &task.driver {
        DriverConfig::Exec(command, change) => Ok((command, *change)),
        other => Err(StartError::UnknownDriver(other.name().into())),
    }
}

fn launch(context: &TaskContext) -> Result<Launch> {
    sandbox::launch(context, &context.host.config.exec, config(&context.task)?)
}
