//! Forks a child into its cgroup and holds it at a gate until its exit can be recorded.
//!
//! The parent waits for nothing that the child does, because mounts, `chdir` and `exec` wait on disks.
//!
//! | Module | Side |
//! |---|---|
//! | `gate` | what the two say to each other |
//! | `plan` | the child, from the fork to its program |
//! | `sandbox` | the child's own root |
//! | `privileges` | the child's user and capabilities |

mod filter;
mod gate;
mod plan;
mod privileges;
mod sandbox;

use std::ffi::{CString, c_int};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use taskward_sys::cgroup::Cgroup;
use taskward_sys::process::Pidfd;
use taskward_sys::{Error, On, Result};

pub use self::gate::{Gate, Progress};
use self::plan::Plan;
use crate::protocol::Launch;

/// From `linux/sched.h`. The libc crate's constant overflows its type.
const CLONE_INTO_CGROUP: u64 = 0x2_0000_0000;
/// With fewer, a thread costs more than it saves.
const MANY_DESCRIPTORS: c_int = 768;

/// What the child gets as its standard input, output and error.
#[derive(Clone, Copy)]
pub enum Streams<'a> {
    /// No input, and the paths that it opens for the other two.
    Outputs([&'a Path; 2]),
    Pipes([BorrowedFd<'a>; 3]),
    /// All three, and its controlling terminal.
    Terminal(BorrowedFd<'a>),
}

/// Where the child goes.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub cgroup: &'a Cgroup,
    /// The files through which it joins the cgroup's v1 twins.
    pub twins: &'a [PathBuf],
    /// A process whose sandbox it shares. Without one, a launch with a sandbox gets a new one.
    pub beside: Option<&'a Pidfd>,
}

/// In a new sandbox this is the init, and the task announces itself at the gate.
pub struct Child {
    pub pid: u32,
    pub pidfd: Pidfd,
    pub gate: Gate,
}

pub fn fork(launch: &Launch, streams: Streams<'_>, place: Place<'_>) -> Result<Child> {
    let cgroup = place.cgroup;
    let (gate, childs_end) = Gate::new(launch).on("create the gate for", cgroup.path())?;
    let (mut plan, end) =
        (Plan::new(launch, streams, place).on("start", &launch.program)?, childs_end.as_fd());

    if end.as_raw_fd() > MANY_DESCRIPTORS
        && !plan.borrows_descriptors()
        && let Some(pid) = clone_unburdened(&mut plan, end, cgroup)
    {
        return Ok(Child { pid, pidfd: watch(pid, cgroup, Ok(()))?, gate });
    }
    let (pid, pidfd) = match clone_into(&plan, end, cgroup.open()?.as_fd()) {
        // Container runtimes' seccomp filters commonly refuse `clone3`.
        Err(error)
            if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM | libc::E2BIG))
                && !plan.is_init() =>
        {
            fork_then_move(&plan, end, cgroup)?
        }
        other => other.on("fork into", cgroup.path())?,
    };
    Ok(Child { pid, pidfd, gate })
}

/// Forks from a thread that has let go of our descriptors. Otherwise each child would copy and close
/// those of all other tasks, and keep a table of that size for life. `None` if no child was made.
fn clone_unburdened(plan: &mut Plan<'_>, gate: BorrowedFd<'_>, cgroup: &Cgroup) -> Option<u32> {
    let gate = gate.as_raw_fd();
    let work = move || {
        // SAFETY: this thread gets a table of its own, and goes on to use only what it opens there.
        let unshared =
            unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
        gate::checked(unshared).ok()?;
        let process = pidfd_open(getpid(), PidfdFlags::empty()).ok()?;
        let gate = pidfd_getfd(process, gate, PidfdGetfdFlags::empty()).ok()?;
        clone_into(plan, gate.as_fd(), cgroup.open().ok()?.as_fd()).ok().map(|(pid, _)| pid)
    };
    std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, work).ok()?.join().ok()?)
}

fn clone_into(plan: &Plan<'_>, gate: BorrowedFd<'_>, cgroup: BorrowedFd<'_>) -> io::Result<(u32, Pidfd)> {
    let mut pidfd: c_int = -1;
    // SAFETY: all zeroes is a valid `clone_args`.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = libc::CLONE_PIDFD as u64 | CLONE_INTO_CGROUP;
    if plan.is_init() {
        arguments.flags |= libc::CLONE_NEWPID as u64;
    }
    arguments.pidfd = &raw mut pidfd as u64;
    arguments.exit_signal = libc::SIGCHLD as u64;
    arguments.cgroup = cgroup.as_raw_fd() as u64;
    // SAFETY: without `CLONE_VM` this is a fork, and the child runs only `Plan::run`.
    match unsafe { libc::syscall(libc::SYS_clone3, &raw mut arguments, size_of::<libc::clone_args>()) } {
        0 => plan.run(gate),
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the kernel has just stored a new descriptor there.
        pid => Ok((pid as u32, unsafe { OwnedFd::from_raw_fd(pidfd) }.into())),
    }
}

/// As good as `clone_into`, because the child does nothing before its gate opens.
fn fork_then_move(plan: &Plan<'_>, gate: BorrowedFd<'_>, cgroup: &Cgroup) -> Result<(u32, Pidfd)> {
    // SAFETY: the child runs only `Plan::run`.
    let pid = match unsafe { libc::fork() } {
        0 => plan.run(gate),
        ..0 => return Err(Error::new("fork for", cgroup.path(), io::Error::last_os_error())),
        pid => pid.cast_unsigned(),
    };
    Ok((pid, watch(pid, cgroup, cgroup.add(pid))?))
}

/// Takes hold of a child that is at its gate, or else ends it.
fn watch(pid: u32, cgroup: &Cgroup, placed: Result<()>) -> Result<Pidfd> {
    let pidfd = placed.and_then(|()| Pidfd::open(pid));
    let pidfd = pidfd.and_then(|pidfd| pidfd.ok_or(Errno::SRCH).on("watch the child in", cgroup.path()));
    if pidfd.is_err() {
        // SAFETY: it is our unreaped child, so the pid is still its own. It is idle, and dies at once.
        unsafe {
            libc::kill(pid.cast_signed(), libc::SIGKILL);
            libc::waitpid(pid.cast_signed(), std::ptr::null_mut(), 0);
        }
    }
    pidfd
}

fn c_string(bytes: &[u8]) -> io::Result<CString> {
    CString::new(bytes).map_err(|_| io::Error::other("an argument, path or variable holds a NUL byte"))
}

fn c_path(path: &Path) -> io::Result<CString> {
    c_string(path.as_os_str().as_bytes())
}
