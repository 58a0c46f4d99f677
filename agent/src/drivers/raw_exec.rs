//! The `raw_exec` driver: a command among the host's own files.
//!
//! It blocks, on the user database and on whatever filesystems the path names.

use taskward_model::job::Command;
use taskward_supervisor::protocol::Launch;

use super::{Error, Result, TaskContext, account, process};

pub fn launch(context: &TaskContext, config: &Command) -> Result<Launch> {
    let (host, node, task_dir) = (&context.host, context.host.node(), context.task_dir());
    let (user, account) = account::resolve(host, &context.task, &host.config.raw_exec.accounts)?;
    let environment =
        context.outer_environment(&node, node.inherited.clone().into_iter().chain(account).collect());
    process::launch(context, config, environment, user, task_dir, &host.config.raw_exec.denied_envvars)
}

/// As in Nomad, the task's own directories come before the path.
pub fn find_program(context: &TaskContext, launch: &mut Launch) -> Result<()> {
    let (command, task_dir) = (&launch.arguments[0], context.task_dir());
    let mut own = [task_dir.join("local").join(command), task_dir.join(command)].into_iter();
    let on_path = || {
        let directories = process::path(launch).filter(|dir| dir.is_absolute() && !command.contains('/'));
        directories.map(|dir| dir.join(command)).find(|file| process::is_executable(file))
    };
    launch.program =
        own.find(|file| file.is_file()).or_else(on_path).ok_or_else(|| Error::NotFound(command.clone()))?;
    launch.arguments[0] = launch.program.to_string_lossy().into_owned();
    Ok(())
}
