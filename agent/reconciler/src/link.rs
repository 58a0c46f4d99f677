//! Keeps a supervisor running, and the agent connected to it.
//!
//! A supervisor that has died, or that owes an answer and stays silent, is replaced. Replacing one
//! needlessly costs nothing but time, since its successor adopts every run.

use std::convert::Infallible;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use taskward_ebpf::Feature;
use taskward_runtime::blocking::aside;
use taskward_runtime::host::{Host, Starter, own_command};
use taskward_supervisor::layout::{Layout, with_socket_path};
use taskward_supervisor::logs::open_all_pipes;
use taskward_supervisor::protocol::{self, Name, Notice, Request, RunId, RunState, VERSION};
use taskward_sys::limits;
use taskward_sys::lock::{self, Holder};
use taskward_sys::process::Pidfd;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};

const TIMEOUT: Duration = Duration::from_secs(3);
/// Enough for a few requests about each run, at the most runs that the BPF maps can hold.
const MAX_QUEUED: usize = 65_536;

/// A new agent keeps the existing supervisor for this long, so that an agent that crashes at startup leaves the old
/// supervisor in place.
const HANDOVER: Duration = Duration::from_secs(5);

pub enum LinkEvent {
    /// Carries every run and unreleased group that the supervisor has.
    Connected(Requests, Vec<(RunId, RunState)>, Vec<Name>),
    Notice(Notice),
    Disconnected,
}

/// Dropping this sender closes the connection. The next connection starts from the full state.
pub type Requests = mpsc::Sender<Request>;

#[derive(Debug, thiserror::Error)]
#[error("it speaks protocol {0}, and this agent {VERSION}")]
struct OtherProtocol(u32);

struct Connection {
    notices: Lines<BufReader<OwnedReadHalf>>,
    writer: OwnedWriteHalf,
    /// The supervisor runs a different binary from ours, as after an upgrade.
    is_other_build: bool,
}

/// If `keeps_old_build` is set, a supervisor is not replaced merely for being of another build.
pub fn start(host: Arc<Host>, keeps_old_build: bool) -> mpsc::Receiver<LinkEvent> {
    let (events, receiver) = mpsc::channel(256);
    tokio::spawn(async move {
        taskward_runtime::holder::start(&host).await;
        let (mut time_limit, mut is_first, mut pipes) = (TIMEOUT, true, Vec::new());
        while !events.is_closed() {
            let outcome = match timeout(time_limit, connect(&host))
                .await
                .context("it did not answer")
                .flatten()
            {
                Ok((connection, runs, groups)) => {
                    time_limit = TIMEOUT;
                    if !pipes.is_empty() {
                        // Closing a pipe waits while the supervisor is moving its contents to a disk.
                        let pipes = std::mem::take(&mut pipes);
                        tokio::task::spawn_blocking(move || drop(pipes));
                    }
                    let (requests, queue) = mpsc::channel(MAX_QUEUED);
                    // Replace an outdated supervisor only once, since the binary that systemd starts may be newer than
                    // ours.
                    let is_outdated =
                        std::mem::take(&mut is_first) && connection.is_other_build && !keeps_old_build;
                    let hand_over = is_outdated && (host.bpf.has(Feature::Exits) || runs.is_empty());
                    if is_outdated && !hand_over {
                        tracing::warn!(
                            "keeping an earlier build's supervisor: without BPF its successor could miss exits"
                        );
                    }
                    let _ = events.send(LinkEvent::Connected(requests, runs, groups)).await;
                    let error = tokio::select! {
                        Err(error) = connection.pump(queue, &events) => error,
                        () = sleep(HANDOVER), if hand_over => anyhow!("it is of another build"),
                    };
                    let _ = events.send(LinkEvent::Disconnected).await;
                    error
                }
                Err(error) => {
                    // A supervisor with another protocol may not have given its pipes to the holder, so we keep them
                    // open.
                    if error.is::<OtherProtocol>() {
                        let layout = host.layout.clone();
                        pipes = aside(move || open_all_pipes(&layout)).await.unwrap_or_default();
                    }
                    // Adopting very many runs on a slow machine takes long, so the timeout grows with each attempt.
                    time_limit = (time_limit * 2).min(Duration::from_secs(60));
                    error
                }
            };
            tracing::warn!("replacing the supervisor: {outcome:#}");
            let path = host.layout.supervisor_lock();
            if let Ok(Err(error)) = aside(move || lock::kill_holder(&path, TIMEOUT)).await {
                tracing::error!("{error}");
            }
            sleep((time_limit - TIMEOUT) / 30).await;
        }
    });
    receiver
}

async fn connect(host: &Host) -> Result<(Connection, Vec<(RunId, RunState)>, Vec<Name>)> {
    let mut child = None;
    let stream = loop {
        let (layout, starter) = (host.layout.clone(), host.starter);
        let stream;
        (stream, child) = aside(move || dial(&layout, starter, child)).await??;
        match stream {
            Some(stream) => break stream,
            None => sleep(Duration::from_millis(if starter == Starter::Agent { 2 } else { 25 })).await,
        }
    };
    stream.set_nonblocking(true)?;
    let stream = UnixStream::from_std(stream)?;
    let peer = stream.peer_cred()?.pid();
    let is_other_build = aside(move || is_other_build(peer)).await?;
    let (reader, writer) = stream.into_split();
    let mut connection = Connection { notices: BufReader::new(reader).lines(), writer, is_other_build };

    let mut runs = Vec::new();
    loop {
        match decode(connection.notices.next_line().await)? {
            Notice::Hello { version: VERSION } => {}
            Notice::Hello { version } => bail!(OtherProtocol(version)),
            Notice::Run(run, state) => runs.push((run, state)),
            Notice::Synced { groups } => return Ok((connection, runs, groups)),
            other => bail!("it opened with {other:?}"),
        }
    }
}

fn is_other_build(pid: Option<i32>) -> bool {
    let program =
        |process: &str| std::fs::metadata(format!("/proc/{process}/exe")).map(|it| (it.dev(), it.ino())).ok();
    pid.and_then(|pid| program(&pid.to_string())).zip(program("self")).is_some_and(|(its, ours)| its != ours)
}

/// Tries once to connect. Starts a supervisor if the agent is responsible for that and none is running or starting.
fn dial(
    layout: &Layout,
    starter: Starter,
    child: Option<Pidfd>,
) -> Result<(Option<std::os::unix::net::UnixStream>, Option<Pidfd>)> {
    let socket = layout.supervisor_socket();
    if let Ok(stream) =
        with_socket_path("connect to", &socket, |path| std::os::unix::net::UnixStream::connect(path))
    {
        return Ok((Some(stream), None));
    }
    let failure = || std::fs::read_to_string(layout.supervisor_errors()).unwrap_or_default();
    match child {
        _ if starter == Starter::Systemd => Ok((None, None)),
        _ if lock::holder(&layout.supervisor_lock())? != Holder::Nobody => Ok((None, child)),
        Some(child) if !child.wait_for_exit(Duration::ZERO) => Ok((None, Some(child))),
        Some(_) => bail!("it exited: {}", failure().trim()),
        None => Ok((None, Some(spawn(layout)?.with_context(|| format!("it exited: {}", failure().trim()))?))),
    }
}

fn spawn(layout: &Layout) -> Result<Option<Pidfd>> {
    let mut command = own_command(layout, "supervisor", &layout.supervisor_errors())?;
    if let Some(limit) = limits::inherited_open_files().current {
        command.args(["--open-files", &limit.to_string()]);
    }
    let pid = command.spawn().context("start the supervisor")?.id();
    tracing::info!(pid, "started a supervisor");
    taskward_runtime::metrics::METRICS.supervisor_starts.inc();
    Ok(Pidfd::open(pid)?)
}

fn decode(line: std::io::Result<Option<String>>) -> Result<Notice> {
    serde_json::from_str(&line?.context("it has gone")?).context("it sent something unreadable")
}

impl Connection {
    async fn pump(
        mut self,
        mut queue: mpsc::Receiver<Request>,
        events: &mpsc::Sender<LinkEvent>,
    ) -> Result<Infallible> {
        let (mut batch, mut output) = (Vec::new(), Vec::new());
        // Each batch ends in a ping. Nothing is sent while idle, so an idle supervisor never wakes.
        let (mut pongs_owed, mut deadline) = (0_usize, Instant::now());
        loop {
            // Every arm is cancel-safe. Reading comes first, so our own delay is not blamed on the supervisor.
            tokio::select! {
                biased;
                line = self.notices.next_line() => {
                    match decode(line)? {
                        Notice::Pong => pongs_owed = pongs_owed.saturating_sub(1),
                        notice => events.send(LinkEvent::Notice(notice)).await.ok().context("the agent is ending")?,
                    }
                    deadline = Instant::now() + TIMEOUT;
                }
                written = self.writer.write(&output), if !output.is_empty() => drop(output.drain(..written?)),
                count = queue.recv_many(&mut batch, 32), if output.is_empty() => {
                    if count == 0 {
                        bail!("it fell too far behind");
                    }
                    for request in batch.drain(..).filter(|request| *request != Request::Ping).chain([Request::Ping]) {
                        protocol::encode(&request, &mut output)?;
                    }
                    if pongs_owed == 0 {
                        deadline = Instant::now() + TIMEOUT;
                    }
                    pongs_owed += 1;
                }
                () = sleep_until(deadline), if pongs_owed > 0 => bail!("it has been silent for {TIMEOUT:?}"),
            }
        }
    }
}
