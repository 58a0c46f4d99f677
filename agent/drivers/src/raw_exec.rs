//! The `raw_exec` driver: a command that runs on the host's filesystem.
//!
//! Its functions block, on the user database and on whatever filesystems `PATH` names.

use std::sync::Arc;

use async_trait::async_trait;
use taskward_config::Config;
use taskward_model::job::{Command, DriverConfig, DriverName, Task};
use taskward_runtime::account;
use taskward_runtime::capabilities::DriverCapabilities;
use taskward_runtime::context::TaskContext;
use taskward_runtime::driver::{Driver, Fingerprint, Prepared};
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::exec::wire::Request;
use taskward_runtime::exec::{self, Slot};
use taskward_runtime::host::Host;
use taskward_runtime::resources::check_pids;
use taskward_supervisor::exec::Ends;
use taskward_supervisor::protocol::{Bind, Launch};

use crate::{command, process};

pub struct RawExec(pub Arc<Host>);

#[async_trait]
impl Driver for RawExec {
    fn name(&self) -> &str {
        DriverName::RawExec.as_str()
    }

    fn capabilities(&self) -> DriverCapabilities {
        DriverCapabilities::default()
    }

    fn fingerprint(&self) -> Fingerprint {
        process::fingerprint(&self.0, DriverName::RawExec)
    }

    fn admit(&self, task: &Task) -> Result<()> {
        admit(&self.0.config, task)
    }

    async fn prepare(&self, context: &TaskContext, _mounts: Vec<Bind>) -> Result<Prepared> {
        let prepare = |context: &TaskContext| {
            let mut launch = launch(context)?;
            find_program(context, &mut launch).map(|()| Prepared::Launch(Box::new(launch)))
        };
        process::blocking(context, prepare).await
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
    process::check_enabled(node, DriverName::RawExec)?;
    check_pids(node, DriverName::RawExec.as_str(), config(task)?.pids_limit)
}

fn config(task: &Task) -> Result<&Command> {
    match &task.driver {
        DriverConfig::RawExec(command) => Ok(command),
        other => Err(StartError::UnknownDriver(other.name().into())),
    }
}

fn launch(context: &TaskContext) -> Result<Launch> {
    let config = config(&context.task)?;
    let (host, node, task_dir) = (&context.host, context.host.node(), context.task_dir());
    let (user, account) =
        account::resolve(host, &context.task, context.driver, &host.config.raw_exec.accounts)?;
    let environment =
        context.outer_environment(&node, context.inherited(&node).into_iter().chain(account).collect());
    process::launch(context, config, environment, user, task_dir, &host.config.raw_exec.denied_envvars)
}

/// As in Nomad, the task's own directories are searched before `PATH`.
fn find_program(context: &TaskContext, launch: &mut Launch) -> Result<()> {
    let (command, task_dir) = (&launch.arguments[0], context.task_dir());
    process::make_executable(context, command);
    // An absolute path that the host lacks may be one in the task's directories.
    let places = |command: &str| [task_dir.join("local").join(command), task_dir.join(command)];
    let mut own = [places(command), places(command.trim_start_matches('/'))].into_iter().flatten();
    let on_path = || {
        let directories = process::path(launch).filter(|dir| dir.is_absolute() && !command.contains('/'));
        directories.map(|dir| dir.join(command)).find(|file| process::is_executable(file))
    };
    launch.program = own
        .find(|file| file.is_file())
        .or_else(on_path)
        .ok_or_else(|| StartError::NotFound(command.clone()))?;
    launch.arguments[0] = launch.program.to_string_lossy().into_owned();
    Ok(())
}
