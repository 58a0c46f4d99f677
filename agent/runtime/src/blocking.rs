//! Runs work that may block for long, so that it cannot stall the async runtime or fill its thread pool.

use std::io::{Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::MemfdFlags;
use taskward_model::time::Span;
use taskward_sys::children;
use taskward_sys::process::Pidfd;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Semaphore;

/// The limit on a child program's output.
const MAX_BYTES: usize = 64 << 20;

/// Runs blocking work on a new thread. The runtime's threads may all be stuck on a stalled disk, and heartbeats and
/// stops must not wait for them.
pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (sender, result) = tokio::sync::oneshot::channel();
    std::thread::Builder::new()
        .name("aside".into())
        .spawn(move || _ = sender.send(work()))
        .context("start a thread")?;
    Ok(result.await?)
}

/// A share of the runtime's threads, so that one kind of work on a stalled disk cannot take them all.
pub struct Lane(Semaphore);

/// Used for users' reads of task files.
pub static READING: Lane = Lane(Semaphore::const_new(8));
/// Used for building allocation directories.
pub static BUILDING: Lane = Lane(Semaphore::const_new(12));
/// Used for making the sockets of the task API.
pub static LISTENING: Lane = Lane(Semaphore::const_new(2));
/// Used for cleaning up after allocations.
pub static CLEANING: Lane = Lane(Semaphore::const_new(12));

/// Used for reading submitted jobs, each of which may take a second and some tens of MiB.
pub static PARSING: Lane = Lane(Semaphore::const_new(2));
/// Used for converting the answers of servers, which may be large.
pub static CONVERTING: Lane = Lane(Semaphore::const_new(2));
/// Used for finding out why binds and checks have failed.
pub static INVESTIGATING: Lane = Lane(Semaphore::const_new(2));
/// Used for looking up the users who have sent signals.
pub static NAMING: Lane = Lane(Semaphore::const_new(2));

impl Lane {
    /// The permit is held until the work ends, even if this future is dropped.
    pub async fn run<T: Send + 'static>(
        &'static self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let permit = self.0.acquire().await?;
        Ok(tokio::task::spawn_blocking(move || (work(), permit).0).await?)
    }
}

/// Runs a future on a thread that has no async runtime.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Work on the runtime that ends when this is dropped.
pub struct AbortOnDrop(tokio::task::AbortHandle);

impl AbortOnDrop {
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }
}

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Makes a memfd for a child's input or output. Unlike a pipe, it makes neither side wait for the other.
pub fn memory_file(contents: &[u8]) -> std::io::Result<std::fs::File> {
    let mut file = std::fs::File::from(rustix::fs::memfd_create(c"taskward", MemfdFlags::CLOEXEC)?);
    file.write_all(contents)?;
    file.rewind().map(|()| file)
}

/// Runs a program to its end, and returns its status and output. It blocks.
pub fn run(command: &mut Command, input: &[u8], time_limit: Duration) -> Result<(ExitStatus, Vec<u8>)> {
    let name = command.get_program().to_string_lossy().into_owned();
    let (stdin, mut stdout) = (memory_file(input)?, memory_file(b"")?);
    command.stdin(Stdio::from(stdin)).stdout(stdout.try_clone()?);

    let (child, claim) = children::spawn(command).with_context(|| format!("start {name}"))?;
    // If the child has already been reaped, its pid may belong to another process.
    if let Some(process) = Pidfd::open(child.id())?.filter(|_| claim.status().is_none())
        && !process.wait_for_exit(time_limit)
    {
        process.signal(libc::SIGKILL)?;
        bail!("{name} did not finish within {}", Span(time_limit));
    }
    let status = claim.status().with_context(|| format!("the exit of {name} was not seen"))?;
    let mut output = Vec::new();
    stdout.rewind()?;
    stdout.take(MAX_BYTES as u64 + 1).read_to_end(&mut output)?;
    ensure!(output.len() <= MAX_BYTES, "{name} printed more than {} MiB", MAX_BYTES >> 20);
    Ok((ExitStatus::from_raw(status), output))
}

/// Lets the async runtime wait for a descriptor.
pub fn register(fd: OwnedFd, interest: Interest) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open until it is dropped, and we never replace it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
