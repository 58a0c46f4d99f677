//! Short-lived unprivileged children, for work whose time or memory outside input could make unbounded.
//!
//! Each child is this program run with a hidden command. It reads one JSON value and writes one.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Gid, Uid};
use rustix::process::{Pid, Resource, Rlimit, Signal};
use serde::Serialize;
use serde::de::DeserializeOwned;
use taskward_model::time::Span;
use taskward_sys::children::{self, Claim};
use taskward_sys::process::Pidfd;
use tokio::io::Interest;

use crate::blocking::{memory_file, register};

/// This is not `nobody`, because tasks run as that. Debian and systemd both leave this id unused.
pub const USER: u32 = 65533;
const MAX_ANSWER: u64 = 32 << 20;

/// Kills the child's whole group when dropped.
struct Running(Pid, Claim);

impl Drop for Running {
    fn drop(&mut self) {
        // Once the child is reaped, its id may belong to another process.
        if self.1.status().is_none() {
            let _ = rustix::process::kill_process_group(self.0, Signal::KILL);
        }
    }
}

/// Runs a helper and returns its answer. Dropping the future kills the helper.
pub async fn call<T: DeserializeOwned>(
    command: &str,
    request: &impl Serialize,
    time_limit: Duration,
) -> Result<T> {
    let mut output = memory_file(b"")?;
    let mut child = Command::new("/proc/self/exe");
    child.arg0("taskward").arg(command).process_group(0).current_dir("/");
    let is_passed = |name: &str| name.to_lowercase().ends_with("_proxy") || name.starts_with("SSL_CERT_");
    child.env_clear().envs(std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_passed)));
    child
        .stdin(memory_file(&serde_json::to_vec(request)?)?)
        .stdout(output.try_clone()?)
        .stderr(Stdio::null());
    let (child, claim) = children::spawn(&mut child).context("start a child")?;
    let running = Running(Pid::from_child(&child), claim);
    if let Some(process) = Pidfd::open(child.id())?.filter(|_| running.1.status().is_none()) {
        let ended = register(process.as_fd().try_clone_to_owned()?, Interest::READABLE)?;
        let waited = tokio::time::timeout(time_limit, ended.readable()).await;
        let _ready = waited.ok().with_context(|| format!("it took longer than {}", Span(time_limit)))??;
    }
    let status = ExitStatus::from_raw(running.1.status().context("its exit was not seen")?);
    ensure!(status.signal() != Some(libc::SIGABRT), "it needs more memory or depth than it may have");
    ensure!(status.success(), "its process ended with {status}");
    let mut answer = Vec::new();
    output.rewind()?;
    File::take(output, MAX_ANSWER).read_to_end(&mut answer)?;
    serde_json::from_slice(&answer).ok().context("its answer is too large")
}

/// The child's side. `work` must call [`confine`] before it looks at anything from outside.
pub fn serve<R: DeserializeOwned, T: Serialize>(work: impl FnOnce(R) -> Result<T>) -> Result<()> {
    let answer = work(serde_json::from_reader(std::io::stdin().lock())?)?;
    Ok(std::io::Write::write_all(&mut std::io::stdout(), &serde_json::to_vec(&answer)?)?)
}

/// Limits the child's memory, and ends it with the agent. It is enough only for work that has to be done as root.
pub fn limit(memory_bytes: u64) -> Result<()> {
    for (resource, most) in [(Resource::Data, memory_bytes), (Resource::Core, 0)] {
        rustix::process::setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })?;
    }
    Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

pub fn confine(memory_bytes: u64) -> Result<()> {
    let parent = rustix::process::getppid();
    limit(memory_bytes)?;
    nix::unistd::setgroups(&[])?;
    nix::unistd::setgid(Gid::from_raw(USER))?;
    nix::unistd::setuid(Uid::from_raw(USER))?;
    rustix::thread::set_no_new_privs(true)?;
    // Set this again, since changing user clears it.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(rustix::process::getppid() == parent, "the agent has gone");
    Ok(())
}
