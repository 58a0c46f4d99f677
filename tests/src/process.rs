//! Processes that a test watches or runs.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::{Child, ExitStatus};
use std::time::Duration;

use nix::sys::signal::Signal;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, pidfd_open, pidfd_send_signal};

use crate::wait::{DEADLINE, poll};
use crate::{read, wait_until};

/// A process held by pidfd, so that a reused pid is never mistaken for it.
pub struct Process {
    pub pid: u32,
    pidfd: OwnedFd,
}

impl Process {
    pub fn open(pid: u32) -> Option<Self> {
        let pidfd = pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
        Some(Self { pid, pidfd })
    }

    /// A zombie is not alive.
    pub fn is_alive(&self) -> bool {
        let mut fds = [PollFd::new(&self.pidfd, PollFlags::IN)];
        rustix::event::poll(&mut fds, Some(&Timespec::default())).expect("poll a pidfd") == 0
    }

    pub fn signal(&self, signal: Signal) {
        let signal = rustix::process::Signal::from_named_raw(signal as i32).expect("a named signal");
        pidfd_send_signal(&self.pidfd, signal).expect("signal a process");
    }

    #[track_caller]
    pub fn await_death(&self) {
        wait_until(&format!("process {} to end", self.pid), || !self.is_alive());
    }

    #[track_caller]
    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
        self.await_death();
    }

    /// A field of `/proc/<pid>/status`.
    pub fn status(&self, field: &str) -> String {
        let status = read(format!("/proc/{}/status", self.pid));
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap_or_default().trim().to_owned()
    }

    /// Whether it has been sent a signal that it blocks, and has not taken it yet.
    pub fn has_pending(&self, signal: Signal) -> bool {
        self.has_in("ShdPnd", signal)
    }

    /// Whether it blocks the signal or has a handler for it.
    pub fn takes(&self, signal: Signal) -> bool {
        self.has_in("SigBlk", signal) || self.has_in("SigCgt", signal)
    }

    fn has_in(&self, field: &str, signal: Signal) -> bool {
        let set = u64::from_str_radix(&self.status(field), 16).expect("a live process");
        set & (1 << (signal as i32 - 1)) != 0
    }

    pub fn descriptors(&self) -> usize {
        crate::names(format!("/proc/{}/fd", self.pid)).len()
    }

    /// Its pid as it sees it, if it is in a pid namespace beneath ours.
    pub fn inner_pid(&self) -> Option<u32> {
        self.status("NSpid").rsplit_once('\t')?.1.parse().ok()
    }
}

/// A child of the test. Its output goes to files, which a lingering grandchild cannot hold us on.
pub struct Running {
    pub(crate) child: Child,
    pub(crate) description: String,
    pub(crate) stdout: PathBuf,
    pub(crate) stderr: PathBuf,
}

impl Running {
    pub fn process(&self) -> Process {
        Process::open(self.child.id()).expect("a child that has not been reaped")
    }

    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read(&self.stderr)
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("wait for a child").is_some()
    }

    pub(crate) fn finish_within(&mut self, limit: Duration) -> Option<Outcome> {
        let status = poll(limit, || self.child.try_wait().ok().flatten())?;
        let description = self.description.clone();
        Some(Outcome { description, status, stdout: self.stdout(), stderr: self.stderr() })
    }

    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        let Some(outcome) = self.finish_within(DEADLINE) else {
            panic!("`{}` hangs after:\n{}{}", self.description, self.stdout(), self.stderr());
        };
        outcome
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[must_use]
pub struct Outcome {
    description: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Both streams.
    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    /// Asserts success, and returns standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "`{}`: {}\n{}", self.description, self.status, self.text());
        self.stdout
    }

    /// Asserts an orderly failure, which a panic or a signal is not, and returns both streams.
    #[track_caller]
    pub fn failure(self) -> String {
        let orderly = self.status.code().is_some_and(|code| code != 0) && !self.stderr.contains("panicked");
        assert!(orderly, "`{}` should fail: {}\n{}", self.description, self.status, self.text());
        self.text()
    }
}
