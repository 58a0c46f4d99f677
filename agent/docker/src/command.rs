//! A command in a container. The Engine starts it, so it is confined as the container is.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use bollard::container::LogOutput;
use bollard::exec::{StartExecOptions, StartExecResults};
use bollard::models::{ExecConfig, ExecInspectResponse};
use bollard::query_parameters::ResizeExecOptions;
use futures_util::StreamExt;
use taskward_runtime::driver::Boots;
use taskward_runtime::exec::Remote;
use taskward_runtime::exec::wire::{Request, Size};
use taskward_supervisor::exec::{Ends, Session, open_pipes};
use taskward_supervisor::main_cgroup;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{oneshot, watch};

use crate::{DockerTask, entrypoint};

/// The session is `None` if the command has ended already.
pub async fn start(context: &DockerTask, request: Request) -> Result<(Option<Session>, Remote, Ends)> {
    let engine = &context.docker.engine;
    let container = engine
        .container_of(&context.id(), Boots::This)
        .await?
        .context("the Engine has no container for the task")?;
    let (docker, tty) = (engine.client()?, request.terminal.is_some());
    let size = watch::Sender::new(
        request.terminal.as_ref().map_or(Size { rows: 0, columns: 0 }, |terminal| terminal.size),
    );
    let mut variables = entrypoint::secret_variables(context);
    variables.extend(request.terminal.and_then(|terminal| Some(format!("TERM={}", terminal.name?))));
    let config = ExecConfig {
        cmd: Some(request.command),
        env: Some(variables),
        tty: Some(tty),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        ..Default::default()
    };
    let id = docker.create_exec(&container.id, config).await?.id;
    let started = docker.start_exec(&id, Some(StartExecOptions { tty, ..Default::default() })).await?;
    let StartExecResults::Attached { mut output, mut input } = started else {
        anyhow::bail!("the Engine did not attach the command")
    };

    let pid = await_state(&docker, &id, |state| {
        crate::engine::pid(state.pid).map(Some).or(state.exit_code.map(|_| None))
    })
    .await?;
    let cgroup = main_cgroup(&context.host.cgroup(context.alloc.state.id, &context.name, context.run));
    let session = pid.zip(cgroup).map(|(pid, cgroup)| Session::led_by(pid, cgroup)).transpose()?.flatten();

    let ([stdin, stdout, stderr], [from_client, to_stdout, to_stderr]): ([OwnedFd; 3], _) = open_pipes(None)?;
    let mut from_client = pipe::Receiver::from_owned_fd(from_client)?;
    let mut outputs = [pipe::Sender::from_owned_fd(to_stdout)?, pipe::Sender::from_owned_fd(to_stderr)?];
    let (mut exited, exit) = oneshot::channel();
    let mut sizes = size.subscribe();
    tokio::spawn(async move {
        let feed = async {
            let _ = tokio::io::copy(&mut from_client, &mut input).await;
            // On a terminal the Engine would take the end of the input for the end of the output too.
            let _ = if tty { input.write_all(b"\x04").await } else { input.shutdown().await };
            std::future::pending().await
        };
        let resize = async {
            let mut is_over = false;
            while tty && !is_over {
                let Size { rows, columns } = *sizes.borrow_and_update();
                let _ =
                    docker.resize_exec(&id, ResizeExecOptions { h: rows.into(), w: columns.into() }).await;
                is_over = sizes.changed().await.is_err();
            }
            std::future::pending().await
        };
        let finish = async {
            while let Some(Ok(piece)) = output.next().await {
                outputs[usize::from(matches!(piece, LogOutput::StdErr { .. }))]
                    .write_all(piece.as_ref())
                    .await
                    .ok()?;
            }
            await_state(&docker, &id, |state| state.exit_code.filter(|_| state.running != Some(true)))
                .await
                .ok()
        };
        let code = tokio::select! {
            code = finish => code,
            code = feed => code,
            code = resize => code,
            () = exited.closed() => None,
        };
        code.map(|code| exited.send(Ok(code as u8)))
    });
    Ok((session, Remote { exit, size }, Ends { stdin, stdout, stderr: Some(stderr), terminal: None }))
}

/// Polls, since the Engine gives no notice of a command's start or exit.
async fn await_state<T>(
    docker: &bollard::Docker,
    id: &str,
    read: impl Fn(&ExecInspectResponse) -> Option<T>,
) -> Result<T> {
    let mut pause = Duration::from_millis(2);
    loop {
        if let Some(found) = read(&docker.inspect_exec(id).await?) {
            return Ok(found);
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}
