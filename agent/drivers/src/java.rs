//! The `java` driver: the host's JVM in a sandbox.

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

use crate::installed::{self, Installed, Version};
use crate::{command, process, sandbox};

pub struct Java(Installed);

impl Java {
    pub fn new(host: Arc<Host>) -> Self {
        let find = |_: &Config| Ok((installed::find("java")?, Vec::new()));
        Self(Installed::new(host, DriverName::Java, Version { find, flag: "-version", read: attributes }))
    }
}

#[async_trait]
impl Driver for Java {
    fn name(&self) -> &str {
        DriverName::Java.as_str()
    }

    fn capabilities(&self) -> DriverCapabilities {
        sandbox::CAPABILITIES
    }

    fn fingerprint(&self) -> Fingerprint {
        self.0.fingerprint()
    }

    async fn detect(&self) {
        self.0.detect().await;
    }

    async fn monitor(&self) {
        self.0.monitor().await;
    }

    fn admit(&self, task: &Task) -> Result<()> {
        admit(&self.0.host.config, task)?;
        self.0.check()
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
    sandbox::admit(node, DriverName::Java, &node.java, config(task)?)
}

fn config(task: &Task) -> Result<(&Command, CapabilityChange)> {
    match &task.driver {
        DriverConfig::Java(command, change) => Ok((command, *change)),
        other => Err(StartError::UnknownDriver(other.name().into())),
    }
}

fn launch(context: &TaskContext) -> Result<Launch> {
    let (command, change) = config(&context.task)?;
    let program = installed::find(&command.command)?.to_string_lossy().into_owned();
    sandbox::launch(
        context,
        &context.host.config.java,
        (&Command { command: program, ..command.clone() }, change),
    )
}

/// The version is in quotes, and the runtime and the machine are on the next two lines.
fn attributes(output: &str) -> Option<Vec<(&'static str, String)>> {
    let mut lines = output.lines().map(str::trim).skip_while(|line| !line.contains(" version \""));
    let quoted = lines.next()?.split('"').nth(1)?;
    let version = quoted.split(|c: char| !c.is_ascii_digit() && !"._".contains(c)).next()?;
    Some(vec![("version", version.into()), ("runtime", lines.next()?.into()), ("vm", lines.next()?.into())])
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_version_is_read_past_notices_and_without_its_suffix() {
        for (first, version) in [
            ("openjdk version \"17.0.15\" 2025-04-15", "17.0.15"),
            ("java version \"1.8.0_452-b09\"", "1.8.0_452"),
        ] {
            let found =
                super::attributes(&format!("Picked up JAVA_TOOL_OPTIONS: -Xss1m\n{first}\nRuntime\nVM\n"))
                    .unwrap();
            assert_eq!(
                found,
                [("version", version.into()), ("runtime", "Runtime".into()), ("vm", "VM".into())]
            );
        }
    }
}
