//! The ways to make a child in a cgroup, from the fastest to the one that is always allowed.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Errno;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use taskward_sys::cgroup::Cgroup;
use taskward_sys::process::Pidfd;
use taskward_sys::{Error, On, Result};

use super::gate;
use super::plan::Plan;

/// From `linux/sched.h`. The libc crate's constant overflows its type.
const CLONE_INTO_CGROUP: u64 = 0x2_0000_0000;
/// With fewer descriptors than this, forking from a separate thread costs more than it saves.
const MANY_DESCRIPTORS: c_int = 256;

pub fn fork(plan: &mut Plan<'_>, gate: BorrowedFd<'_>, cgroup: &Cgroup) -> Result<(u32, Pidfd)> {
    if !plan.borrows_descriptors()
        && has_large_table(gate)
        && let Some(pid) = clone_without_descriptors(plan, gate, cgroup)
    {
        return Ok((pid, watch(pid, cgroup, Ok(()))?));
    }
    match clone_into(plan, gate, cgroup.open()?.as_fd()) {
        // Container runtimes' seccomp filters commonly refuse `clone3`.
        Err(error)
            if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM | libc::E2BIG))
                && !plan.is_init() =>
        {
            fork_then_move(plan, gate, cgroup)
        }
        other => other.on("fork into", cgroup.path()),
    }
}

/// Whether the descriptor table is large. It stays true, since a new descriptor may fill a hole far below the highest.
fn has_large_table(newest: BorrowedFd<'_>) -> bool {
    static IS_LARGE: AtomicBool = AtomicBool::new(false);
    IS_LARGE.fetch_or(newest.as_raw_fd() > MANY_DESCRIPTORS, Ordering::Relaxed);
    IS_LARGE.load(Ordering::Relaxed)
}

/// Forks from a thread that has closed its copy of our descriptors. Otherwise each child would copy and close those of
/// all other tasks, and keep a table of that size for life. `None` if no child was made.
fn clone_without_descriptors(plan: &mut Plan<'_>, gate: BorrowedFd<'_>, cgroup: &Cgroup) -> Option<u32> {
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

/// This is as safe as `clone_into`, because the child does nothing before its gate opens.
fn fork_then_move(plan: &Plan<'_>, gate: BorrowedFd<'_>, cgroup: &Cgroup) -> Result<(u32, Pidfd)> {
    // SAFETY: the child runs only `Plan::run`.
    let pid = match unsafe { libc::fork() } {
        0 => plan.run(gate),
        ..0 => return Err(Error::new("fork for", cgroup.path(), io::Error::last_os_error())),
        pid => pid.cast_unsigned(),
    };
    Ok((pid, watch(pid, cgroup, cgroup.add(pid))?))
}

/// Opens a pidfd for a child that waits at its gate, or kills the child if that fails.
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
