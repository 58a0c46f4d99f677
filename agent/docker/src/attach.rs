//! Opens the connection that carries a container's output.
//!
//! The Engine's attach stream has the raw bytes, and makes the container wait when nobody reads it. Its
//! log has neither property. We only open the connection: the holder keeps it, and the supervisor reads it.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Context;
use taskward_model::ids::AllocId;
use taskward_model::job::Task;
use taskward_runtime::driver::Boots;
use taskward_runtime::host::Host;
use taskward_runtime::{holder, resources};
use taskward_supervisor::logs::Attachment;
use taskward_supervisor::protocol::{LogSpec, RunId};
use taskward_sys::clock;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use crate::backfill::{self, Live};
use crate::engine::{Engine, refusal, started_at};
use crate::{Docker, DockerTask, Error};

const MAX_HEAD_BYTES: usize = 8 * 1024;
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// An Engine may restart again while its log is being read.
const MAX_ATTEMPTS: u32 = 8;
/// The limit on reading missed output. A running container blocks meanwhile, once the Engine's buffer is full.
const BACKFILL_TIMEOUT: Duration = Duration::from_secs(30);

/// What to give the holder for a container whose output has not been relayed for a while.
pub struct Resumed {
    pub attachment: Attachment,
    pub sockets: Vec<OwnedFd>,
    /// The Engine's log had the last output that we saved, so nothing is missing after that.
    pub is_exact: bool,
    /// The Engine went away while its log was being read.
    was_interrupted: bool,
}

struct Connection {
    socket: OwnedFd,
    engine_pid: Option<u32>,
}

/// `None` if the task's output is not collected.
pub fn log_spec(host: &Host, alloc: AllocId, task: &Task) -> Option<LogSpec> {
    resources::log_spec(alloc, task).filter(|_| host.config.docker.collects_logs)
}

/// Attaches to a container that has not been started. Returns `false` if the caller should inspect it and try again.
pub async fn before_start(context: &DockerTask, id: &str, has_terminal: bool) -> Result<bool, Error> {
    let Some(logs) = log_spec(&context.host, context.alloc.state.id, &context.task) else { return Ok(true) };
    let Some(Connection { socket, engine_pid }) = connect(&context.docker.engine, id).await? else {
        return Ok(false);
    };
    let attachment = Attachment { run: context.id(), logs, is_framed: !has_terminal, engine_pid };
    holder::keep(&context.host, attachment, &[socket])
        .await
        .map_err(|error| Error::Retryable(format!("{error:#}")))?;
    Ok(true)
}

/// Attaches again, preceded by the output that the Engine logged in the meantime. `None` if the container is gone.
pub async fn resume(
    docker: &Docker,
    run: &RunId,
    boots: Boots,
    logs: LogSpec,
) -> anyhow::Result<Option<Resumed>> {
    for _ in 1..MAX_ATTEMPTS {
        match try_resume(docker, run, boots, logs.clone()).await? {
            Some(resumed) if resumed.was_interrupted => sleep(RETRY_INTERVAL).await,
            other => return Ok(other),
        }
    }
    try_resume(docker, run, boots, logs).await
}

async fn try_resume(
    docker: &Docker,
    run: &RunId,
    boots: Boots,
    logs: LogSpec,
) -> anyhow::Result<Option<Resumed>> {
    let engine = &docker.engine;
    let Some(container) = engine.container_of(run, boots).await? else { return Ok(None) };
    let mut connection = None;
    let found = loop {
        let Some(found) = engine.inspect(&container.id).await? else { return Ok(None) };
        if found.state.as_ref().and_then(|state| state.running) != Some(true) {
            // The Engine never hangs up on a connection that was made after the container's end.
            connection = None;
            break found;
        } else if connection.is_some() {
            break found;
        }
        let asked_at = clock::unix_nanos();
        connection = connect(engine, &container.id).await?.map(|connection| (connection, asked_at));
    };
    let Some(started) = started_at(&found) else { return Ok(None) };
    let is_framed = found.config.and_then(|config| config.tty) != Some(true);

    let live =
        connection.as_ref().map(|(connection, since)| Live { socket: &connection.socket, since: *since });
    let read = backfill::read(docker, &container, started, is_framed, live);
    let mut was_interrupted = false;
    let (missed, is_exact) = match timeout(BACKFILL_TIMEOUT, read).await.context("it took too long").flatten()
    {
        Ok(read) => read,
        // Carry on without the missed output, since new output matters more.
        Err(error) => {
            tracing::warn!(run = run.cgroup(), "read the Docker Engine's log: {error:#}");
            was_interrupted = error.downcast().is_ok_and(|error| refusal("read the log", error).is_none());
            (None, false)
        }
    };
    let engine_pid = connection.as_ref().and_then(|(connection, _)| connection.engine_pid);
    let sockets = missed.into_iter().chain(connection.map(|(connection, _)| connection.socket)).collect();
    Ok(Some(Resumed {
        attachment: Attachment { run: run.clone(), logs, is_framed, engine_pid },
        sockets,
        is_exact,
        was_interrupted,
    }))
}

/// Returns `None`, after a pause, if the Engine did not answer or the container is gone or paused.
async fn connect(engine: &Engine, id: &str) -> Result<Option<Connection>, Error> {
    match request(engine, id).await {
        Ok((101 | 200, connection)) => Ok(Some(connection)),
        Ok((404 | 409, _)) | Err(_) => {
            sleep(RETRY_INTERVAL).await;
            Ok(None)
        }
        Ok((status, _)) => Err(Error::Refused {
            operation: "attach to the container's output".into(),
            status,
            message: format!("the Engine answered with status {status}"),
        }),
    }
}

/// Sends the attach request by hand, since an HTTP library would read ahead and take output out of the socket.
async fn request(engine: &Engine, id: &str) -> io::Result<(u16, Connection)> {
    let mut stream = UnixStream::connect(&engine.socket).await?;
    let request = format!(
        "POST /containers/{id}/attach?stream=1&stdout=1&stderr=1 HTTP/1.1\r\n\
         Host: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\nContent-Length: 0\r\n\r\n"
    );
    stream.write_all(request.as_bytes()).await?;
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_HEAD_BYTES {
        head.push(stream.read_u8().await?);
    }
    let status = String::from_utf8_lossy(&head).split(' ').nth(1).and_then(|status| status.parse().ok());
    let engine_pid = stream.peer_cred()?.pid().and_then(|pid| pid.try_into().ok()).filter(|&pid| pid > 0);
    Ok((
        status.ok_or(io::ErrorKind::InvalidData)?,
        Connection { socket: stream.into_std()?.into(), engine_pid },
    ))
}
