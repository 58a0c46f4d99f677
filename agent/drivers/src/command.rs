//! A command in a running task, which the agent forks into the task's cgroup and namespaces.

use std::os::fd::AsFd;
use std::path::PathBuf;

use taskward_runtime::blocking::register;
use taskward_runtime::context::TaskContext;
use taskward_runtime::error::StartError;
use taskward_runtime::exec::wire::Request;
use taskward_runtime::exec::{Command, Error, Slot};
use taskward_supervisor::exec::{Ends, Gate, Progress, Session};
use taskward_supervisor::protocol::Launch;
use tokio::io::Interest;
use tokio::task::spawn_blocking;

use crate::process;

/// `launch` says how the task's own process starts. The command gets the same, except for its arguments.
pub async fn start(
    context: TaskContext,
    launch: fn(&TaskContext) -> Result<Launch, StartError>,
    request: Request,
    slot: Slot,
) -> Result<(Command, Ends), Error> {
    let forked = spawn_blocking(move || fork(&context, launch(&context)?, request));
    let (session, gate, ends) = forked.await.map_err(std::io::Error::from)??;
    // Until this point, dropping the gate was enough to make the child exit.
    let command = Command::new(Some(session), None, slot);
    open_gate(gate).await.map(|()| (command, ends))
}

/// Forks the command. This blocks on the filesystems in the task's `PATH`.
fn fork(context: &TaskContext, mut launch: Launch, request: Request) -> Result<(Session, Gate, Ends), Error> {
    let (id, command) = (context.alloc.state.id, request.command.first().ok_or(Error::NoCommand)?);
    // In a sandbox only the child can see the files, so the child searches for the program.
    match launch.sandbox {
        Some(_) if command.contains('/') => {
            (launch.program, launch.search) = (command.into(), vec![launch.directory.clone()])
        }
        Some(_) => (launch.program, launch.search) = (command.into(), process::path(&launch).collect()),
        None => launch.program = find(command, &launch)?,
    }
    launch.arguments = request.command;

    let size = request.terminal.as_ref().map(|terminal| terminal.size);
    if let Some(term) = request.terminal.and_then(|terminal| terminal.name) {
        launch.environment.retain(|(name, _)| name != "TERM");
        launch.environment.push(("TERM".into(), term));
    }
    let forked = taskward_supervisor::exec::fork(
        &launch,
        size,
        &context.host.cgroup(id, &context.name, context.run),
        &context.host.controllers,
    )?;
    forked.ok_or(Error::NotRunning(id, request.task))
}

/// Finds the command as a shell in the task's working directory would.
fn find(command: &str, launch: &Launch) -> Result<PathBuf, Error> {
    let found = if command.contains('/') {
        Some(launch.directory.join(command)).filter(|file| file.exists())
    } else {
        process::path(launch)
            .map(|directory| launch.directory.join(directory).join(command))
            .find(|file| process::is_executable(file))
    };
    found.ok_or_else(|| Error::NotFound(command.to_owned()))
}

/// Lets the child proceed, and waits until it has executed its program.
async fn open_gate(gate: Gate) -> Result<(), Error> {
    let watched = register(gate.as_fd().try_clone_to_owned()?, Interest::READABLE)?;
    gate.open();
    loop {
        let mut ready = watched.readable().await?;
        match gate.progress() {
            Progress::Pending | Progress::Forked(_) => ready.clear_ready(),
            Progress::Passed => return Ok(()),
            Progress::Failed(cause, _) => return Err(Error::NotStarted(cause)),
        }
    }
}
