//! The ways to make a child in a cgroup, from the fastest to the one that is always allowed.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Errno;
use taskward_sys::cgroup::Cgroup;
use taskward_sys::process::Pidfd;
use taskward_sys::{Error, On, Result};

use super::plan::{Inherited, Plan};
use super::spawner::{self, Answer};

/// From `linux/sched.h`. The libc crate's constant overflows its type.
const CLONE_INTO_CGROUP: u64 = 0x2_0000_0000;

pub fn fork(
    make_plan: impl Fn() -> Result<Plan>,
    inherited: Inherited<'_>,
    cgroup: &Cgroup,
) -> Result<(u32, Pidfd)> {
    let mut plan = make_plan()?;
    if !plan.borrows_descriptors() {
        if let Some(pid) = spawner::spawn(plan, inherited, cgroup) {
            return Ok((pid, watch(pid, cgroup, Ok(()))?));
        }
        plan = make_plan()?;
    }
    match clone_into(&plan, inherited, cgroup.open()?.as_fd()) {
        // Container runtimes' seccomp filters commonly refuse `clone3`.
        Err(error)
            if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM | libc::E2BIG))
                && !plan.is_init() =>
        {
            fork_then_move(&plan, inherited, cgroup)
        }
        other => other.on("fork into", cgroup.path()),
    }
}

/// Makes the child of a spawner thread, and gives its pid to `answer`.
pub fn for_spawner(
    plan: &Plan,
    inherited: Inherited<'_>,
    cgroup: BorrowedFd<'_>,
    answer: &Answer,
) -> io::Result<()> {
    let mut arguments = arguments(plan, cgroup, libc::CLONE_PARENT_SETTID);
    arguments.parent_tid = answer.address();
    #[cfg(target_arch = "x86_64")]
    if plan.may_share_memory() {
        return vfork(arguments, &|| {
            answer.announce();
            plan.run(inherited)
        });
    }
    copy(arguments, plan, inherited).map(|_| answer.announce())
}

fn clone_into(plan: &Plan, inherited: Inherited<'_>, cgroup: BorrowedFd<'_>) -> io::Result<(u32, Pidfd)> {
    let (mut arguments, mut pidfd) = (arguments(plan, cgroup, libc::CLONE_PIDFD), -1);
    arguments.pidfd = &raw mut pidfd as u64;
    let pid = copy(arguments, plan, inherited)?;
    // SAFETY: the kernel has just stored a new descriptor there.
    Ok((pid, unsafe { OwnedFd::from_raw_fd(pidfd) }.into()))
}

fn arguments(plan: &Plan, cgroup: BorrowedFd<'_>, flags: c_int) -> libc::clone_args {
    let flags = if plan.is_init() { flags | libc::CLONE_NEWPID } else { flags };
    libc::clone_args {
        flags: flags as u64 | CLONE_INTO_CGROUP,
        exit_signal: libc::SIGCHLD as u64,
        cgroup: cgroup.as_raw_fd() as u64,
        // SAFETY: all zeroes is a valid `clone_args`.
        ..unsafe { std::mem::zeroed() }
    }
}

/// Makes a child that has a copy of our memory.
fn copy(arguments: libc::clone_args, plan: &Plan, inherited: Inherited<'_>) -> io::Result<u32> {
    // SAFETY: without `CLONE_VM` this is a fork, and the child runs only `Plan::run`.
    match unsafe { libc::syscall(libc::SYS_clone3, &raw const arguments, size_of::<libc::clone_args>()) } {
        0 => plan.run(inherited),
        ..0 => Err(io::Error::last_os_error()),
        pid => Ok(pid as u32),
    }
}

/// Makes a child that shares our memory, and returns when it has executed a program or exited.
///
/// That spares copying the page tables, and a fault for each page that either side then writes. libc has no `vfork`
/// into a cgroup.
#[cfg(target_arch = "x86_64")]
fn vfork(mut arguments: libc::clone_args, child: &dyn Fn() -> std::convert::Infallible) -> io::Result<()> {
    extern "C" fn enter(child: &&dyn Fn() -> std::convert::Infallible) -> ! {
        match child() {}
    }
    arguments.flags |= (libc::CLONE_VM | libc::CLONE_VFORK) as u64;
    let result: i64;
    // SAFETY: this thread is suspended until the child is done with its stack and its `errno`. The child uses only the
    // stack beneath the current frame and never returns, and `Plan::run` writes to no other memory.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, rdx",
            "call {enter}",
            "2:",
            enter = sym enter,
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const arguments,
            in("rsi") size_of::<libc::clone_args>(),
            in("rdx") &raw const child,
            out("rcx") _,
            out("r11") _,
        );
    }
    if result < 0 { Err(io::Error::from_raw_os_error(-result as i32)) } else { Ok(()) }
}

/// This is as safe as `clone_into`, because the child does nothing before its gate opens.
fn fork_then_move(plan: &Plan, inherited: Inherited<'_>, cgroup: &Cgroup) -> Result<(u32, Pidfd)> {
    // SAFETY: the child runs only `Plan::run`.
    let pid = match unsafe { libc::fork() } {
        0 => plan.run(inherited),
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
