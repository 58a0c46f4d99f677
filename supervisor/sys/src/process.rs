//! Processes, named by pidfd.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions, pidfd_open, waitid};

use crate::{Error, On, Result};

/// The inode of our pid namespace.
pub fn pid_namespace() -> Result<u32> {
    const PATH: &str = "/proc/self/ns/pid";
    Ok(std::fs::metadata(PATH).on("inspect", PATH)?.ino() as u32)
}

/// When the process started, on `CLOCK_BOOTTIME` and rounded down. `None` if it is gone.
pub fn start_time(pid: u32) -> Option<Duration> {
    Some(Duration::from_millis(stat_field(pid, 22)? * 1000 / procfs::ticks_per_second()))
}

/// The id of the process's session. `None` if it is gone.
pub fn session(pid: u32) -> Option<u32> {
    stat_field(pid, 6)?.try_into().ok()
}

/// A field after the name, numbered as in proc_pid_stat(5).
fn stat_field(pid: u32, number: usize) -> Option<u64> {
    stat_fields(pid, [number]).map(|[value]| value)
}

fn stat_fields<const N: usize>(pid: u32, numbers: [usize; N]) -> Option<[u64; N]> {
    // Read as bytes: a process may give itself a name that is not UTF-8.
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    let fields: Vec<&str> = str::from_utf8(after_name).ok()?.split_whitespace().collect();
    let values = numbers.iter().map(|number| fields.get(number - 3)?.parse().ok());
    values.collect::<Option<Vec<u64>>>()?.try_into().ok()
}

/// The process's name, never its arguments.
pub fn command(pid: u32) -> Option<String> {
    let name = std::fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.strip_suffix(b"\n")?).into_owned())
}

/// Has the calling thread wait for a free processor when it is woken, and not interrupt the thread that woke it.
pub fn stay_in_background() {
    // SAFETY: the kernel only reads the parameter. If it refuses, the thread is scheduled as before.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &libc::sched_param { sched_priority: 0 }) };
}

/// Reaps a child if it has exited. Returns whether it is gone.
pub fn try_reap(pid: u32) -> bool {
    let wait = |pid| waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
    !matches!(Pid::from_raw(pid.cast_signed()).map(wait), Some(Ok(None)))
}

/// Readable once every thread of the process has exited.
#[derive(Debug)]
pub struct Pidfd(OwnedFd);

/// What the kernel can say of a dead process that is not our child.
pub enum Orphan {
    Status(i32),
    /// The status will be available once the parent has reaped the process. The pidfd then hangs up.
    NotReaped,
    /// Before Linux 6.15 the kernel does not keep the status.
    Forgotten,
}

/// A dead process that its parent has not reaped.
#[derive(Clone, Copy)]
pub struct Zombie {
    /// The status as `wait` would give it.
    pub status: i32,
    /// The process never executed a program.
    pub before_exec: bool,
}

impl Pidfd {
    /// `None` if no process has the pid.
    pub fn open(pid: u32) -> Result<Option<Self>> {
        let Some(raw) = i32::try_from(pid).ok().and_then(Pid::from_raw) else { return Ok(None) };
        match pidfd_open(raw, PidfdFlags::empty()) {
            // The last two errors mean that the pid now belongs to a thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => Ok(None),
            other => other.map(|fd| Some(Self(fd))).on("open a pidfd for process", pid.to_string()),
        }
    }

    /// Signalling a process that has died is no error.
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.send(signal).map(drop)
    }

    /// Returns `false` if the process has been reaped.
    fn send(&self, signal: i32) -> Result<bool> {
        // SAFETY: the call takes a descriptor and numbers. rustix has no safe real-time signals.
        let sent =
            unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), signal, 0_usize, 0_u32) };
        let error = std::io::Error::last_os_error();
        if sent == 0 || error.raw_os_error() == Some(libc::ESRCH) {
            return Ok(sent == 0);
        }
        Err(Error::new("send", format!("signal {signal}"), error))
    }

    pub fn wait_for_exit(&self, time_limit: Duration) -> bool {
        let start = Instant::now();
        loop {
            let timeout = Timespec::try_from(time_limit.saturating_sub(start.elapsed())).ok();
            match poll(&mut [PollFd::new(self, PollFlags::IN)], timeout.as_ref()) {
                Err(Errno::INTR) => {}
                ready => return ready == Ok(1),
            }
        }
    }

    /// Reaps a dead child, and gives its status as `wait` would.
    pub fn reap(&self) -> Option<i32> {
        let status =
            waitid(WaitId::PidFd(self.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG).ok()??;
        status.terminating_signal().or(status.exit_status().map(|code| code << 8))
    }

    /// Reads from `/proc` the status of this process, which has exited and has this pid.
    pub fn zombie(&self, pid: u32) -> Option<Zombie> {
        const PF_FORKNOEXEC: u64 = 0x40;
        let [flags, is_waiting, status] = stat_fields(pid, [9, 35, 52])?;
        // A reader without ptrace access gets zeroes for the last two fields. After reaping, the pid may have been
        // reused.
        let is_true = is_waiting != 0 && self.send(0).is_ok_and(|exists| exists);
        is_true.then_some(Zombie { status: status as i32, before_exec: flags & PF_FORKNOEXEC != 0 })
    }

    pub fn orphan_status(&self) -> Orphan {
        // SAFETY: all zeroes is a valid `pidfd_info`, and the ioctl writes no more than its size.
        let (result, info) = unsafe {
            let mut info: libc::pidfd_info = std::mem::zeroed();
            info.mask = libc::PIDFD_INFO_EXIT.into();
            (libc::ioctl(self.0.as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info), info)
        };
        match result {
            0 if info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0 => Orphan::Status(info.exit_code),
            0 => Orphan::NotReaped,
            _ => Orphan::Forgotten,
        }
    }
}

impl From<OwnedFd> for Pidfd {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for Pidfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
