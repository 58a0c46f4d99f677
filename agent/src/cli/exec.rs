//! `taskward exec`: a command in a task, joined to our standard streams.
//!
//! The streams are shared with other processes and may be files, so they stay blocking, and have threads. The threads
//! are not the runtime's, which would wait for them before we could exit.

use std::convert::Infallible;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use taskward_runtime::exec::wire::{Frame, MAX_PAYLOAD, PROTOCOL, Request, Size, Terminal};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Notify, mpsc, oneshot};

use super::client::Client;
use super::target;

/// The signals that would otherwise kill us while the terminal is still in raw mode.
const FATAL: [i32; 7] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGALRM, libc::SIGUSR1, libc::SIGUSR2];

#[derive(clap::Args)]
pub struct Args {
    /// The task, if there are several
    #[arg(long, value_name = "NAME")]
    task: Option<String>,
    /// Run one of the task's `action` blocks, in place of a command
    #[arg(long, value_name = "NAME", conflicts_with = "command")]
    action: Option<String>,
    /// Give the command a terminal [default: if standard input and output are terminals]
    #[arg(short, long, overrides_with = "no_tty")]
    tty: bool,
    /// Give it pipes
    #[arg(short = 'T', long)]
    no_tty: bool,
    #[arg(value_name = "JOB|ALLOC")]
    target: String,
    /// The command and its arguments
    #[arg(required_unless_present = "action", trailing_var_arg = true)]
    command: Vec<String>,
}

/// Returns the code to exit with.
pub async fn run(client: &Client, args: Args) -> Result<i32> {
    let tty = args.tty || (!args.no_tty && io::stdin().is_terminal() && io::stdout().is_terminal());
    let allocs = target::resolve_to_change(client, &args.target).await?;
    let (alloc, task) = target::task(&allocs, &args.target, args.task)?;
    // Subscribe before reading the size, so that no resize is missed.
    let resizes = signal(SignalKind::window_change())?;
    let terminal = tty.then(|| Terminal { name: std::env::var("TERM").ok(), size: size() });
    let body =
        serde_json::to_vec(&Request { task: task.0, command: args.command, action: args.action, terminal })?;
    let connection = client.upgrade(&format!("/v1/taskward/exec/{alloc}"), PROTOCOL, body).await?;
    let (reader, writer) = tokio::io::split(connection);

    let raw = tty && io::stdin().is_terminal();
    let fatal =
        FATAL.into_iter().filter(|_| raw).map(|number| Ok((number, signal(SignalKind::from_raw(number))?)));
    let fatal = fatal.collect::<io::Result<_>>()?;
    let _raw = raw.then(RawMode::enter).transpose().context("put the terminal in raw mode")?;

    let (output, queue) = mpsc::channel(1);
    let (outcome, printed) = oneshot::channel();
    std::thread::Builder::new().spawn(move || outcome.send(print(queue)))?;
    let (input, typed) = mpsc::channel(1);
    std::thread::Builder::new().spawn(move || read_stdin(&input))?;
    let taken = Notify::new();
    // No arm is resumed. Only the printer knows when all of the output is out.
    tokio::select! {
        code = printed => code?,
        number = first_of(fatal) => Ok(128 + number),
        Err(error) = receive(reader, output, &taken) => Err(error),
        Err(error) = send(writer, typed, &taken, tty, resizes) => Err(error),
    }
}

async fn first_of(mut signals: Vec<(i32, Signal)>) -> i32 {
    std::future::poll_fn(|context| {
        let mut polls = signals.iter_mut().map(|(number, signal)| signal.poll_recv(context).map(|_| *number));
        polls.find(std::task::Poll::is_ready).unwrap_or(std::task::Poll::Pending)
    })
    .await
}

/// Receives frames until the connection closes.
async fn receive(
    mut reader: impl AsyncRead + Unpin,
    output: mpsc::Sender<Frame>,
    taken: &Notify,
) -> Result<()> {
    let mut buffer = Vec::with_capacity(MAX_PAYLOAD);
    loop {
        match Frame::take(&mut buffer)? {
            Some(Frame::Taken) => taken.notify_one(),
            Some(frame) => _ = output.send(frame).await,
            None if matches!(reader.read_buf(&mut buffer).await, Ok(1..)) => {}
            None => return Ok(()),
        }
    }
}

async fn send(
    mut writer: impl AsyncWrite + Unpin,
    mut typed: mpsc::Receiver<io::Result<Vec<u8>>>,
    taken: &Notify,
    tty: bool,
    mut resizes: Signal,
) -> Result<Infallible> {
    let mut our_turn = true;
    loop {
        // All three are cancel-safe: a `Notify` passes an unconsumed permit on.
        let frame = tokio::select! {
            Some(bytes) = typed.recv(), if our_turn => {
                our_turn = false;
                Frame::Stdin(bytes.context("read standard input")?)
            }
            () = taken.notified() => {
                our_turn = true;
                continue;
            }
            _ = resizes.recv(), if tty => Frame::Resize(size()),
        };
        // If the agent has closed the connection, the exit may still be waiting to be read.
        let _ = writer.write_all(&frame.encode()).await;
    }
}

/// Sends stdin in pieces. The last piece is empty, or an error.
fn read_stdin(input: &mpsc::Sender<io::Result<Vec<u8>>>) {
    let mut buffer = vec![0; MAX_PAYLOAD];
    loop {
        let count =
            blocking_io(io::stdin().as_fd(), PollFlags::IN, |fd| rustix::io::read(fd, &mut buffer[..]));
        let piece = count.map(|count| buffer[..count].to_vec()).map_err(io::Error::from);
        if input.blocking_send(piece).is_err() || !matches!(count, Ok(1..)) {
            return;
        }
    }
}

/// Writes the output, and gives the exit code that follows it.
fn print(mut queue: mpsc::Receiver<Frame>) -> Result<i32> {
    loop {
        let written = match queue.blocking_recv() {
            Some(Frame::Stdout(bytes)) => write_all(io::stdout().as_fd(), &bytes),
            Some(Frame::Stderr(bytes)) => write_all(io::stderr().as_fd(), &bytes),
            Some(Frame::Exit(code)) => return Ok(code.into()),
            Some(Frame::Failed(cause)) => bail!(cause),
            Some(Frame::Stdin(_) | Frame::Resize(_) | Frame::Taken) => {
                bail!("the agent sent a frame out of turn")
            }
            None => bail!("the agent went away before the command ended"),
        };
        match written {
            Err(Errno::PIPE) => return Ok(128 + libc::SIGPIPE),
            other => other.context("write the command's output")?,
        }
    }
}

fn write_all(stream: BorrowedFd<'_>, mut bytes: &[u8]) -> rustix::io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[blocking_io(stream, PollFlags::OUT, |fd| rustix::io::write(fd, bytes))?..];
    }
    Ok(())
}

/// Blocks even on a stream that another process has made non-blocking.
fn blocking_io(
    stream: BorrowedFd<'_>,
    ready: PollFlags,
    mut call: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<usize>,
) -> rustix::io::Result<usize> {
    loop {
        match call(stream) {
            Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&stream, ready)], None),
            other => return other,
        }
    }
}

fn size() -> Size {
    let window = tcgetwinsize(io::stdout()).or_else(|_| tcgetwinsize(io::stdin()));
    window
        .map_or(Size { rows: 24, columns: 80 }, |window| Size { rows: window.ws_row, columns: window.ws_col })
}

/// Passes every key on to the command's terminal, and restores ours when dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> rustix::io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // It fails only if the terminal is gone.
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
