//! The steps that send signals, take them, and provoke the kernel into sending them.

use std::io::{self, Write};
use std::sync::atomic::{AtomicI32, Ordering};

use nix::errno::Errno;
use nix::sys::signal::{SigHandler, Signal, kill, killpg, raise, signal};
use nix::unistd::Pid;
use rustix::process::{PidfdFlags, Resource, Rlimit, pidfd_open, pidfd_send_signal, setrlimit};

use crate::{parse, split};

static EXIT_CODE: AtomicI32 = AtomicI32::new(0);

/// Returns `None` for a step of another kind.
pub fn step(verb: &str, rest: &str) -> Option<io::Result<()>> {
    let (first, second) = split(rest);
    Some(match verb {
        // These take a signal and a pid.
        "kill" | "tgkill" | "killpg" | "pidfd-kill" | "sigqueue" => send(verb, parse(first), parse(second)),
        "storm" => (0..50_000).try_for_each(|_| send("kill", parse(first), parse(second))),
        // Standard input is a pidfd.
        "kill-stdin" => pidfd_send_signal(io::stdin(), named(parse(rest))).map_err(Into::into),
        "ignore" => set(rest, SigHandler::SigIgn),
        "default" => set(rest, SigHandler::SigDfl),
        "handle" => set(rest, SigHandler::Handler(go_on)),
        "reraise" => set(rest, SigHandler::Handler(reraise)),
        "exit-on" => {
            EXIT_CODE.store(parse(second), Ordering::Relaxed);
            set(first, SigHandler::Handler(exit))
        }
        "become" => {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(parse(rest))).map_err(Into::into)
        }
        "crash" => crash(rest),
        "stick" => stick(),
        _ => return None,
    })
}

fn named(signal: Signal) -> rustix::process::Signal {
    rustix::process::Signal::from_named_raw(signal as i32).expect("a named signal")
}

fn send(how: &str, signal: Signal, pid: i32) -> io::Result<()> {
    match how {
        "kill" => kill(Pid::from_raw(pid), signal)?,
        "killpg" => killpg(Pid::from_raw(pid), signal)?,
        // SAFETY: the call takes numbers.
        "tgkill" => _ = Errno::result(unsafe { libc::syscall(libc::SYS_tgkill, pid, pid, signal as i32) })?,
        "sigqueue" => {
            let value = libc::sigval { sival_ptr: std::ptr::null_mut() };
            // SAFETY: the call takes numbers, and never follows the value's pointer.
            Errno::result(unsafe { libc::sigqueue(pid, signal as i32, value) })?;
        }
        _ => {
            let pid = rustix::process::Pid::from_raw(pid).expect("a pid");
            pidfd_send_signal(pidfd_open(pid, PidfdFlags::empty())?, named(signal))?;
        }
    }
    Ok(())
}

fn set(name: &str, handler: SigHandler) -> io::Result<()> {
    // SAFETY: every handler here makes only calls that are safe in one.
    Ok(unsafe { signal(parse(name), handler) }.map(drop)?)
}

extern "C" fn go_on(_: libc::c_int) {}

extern "C" fn exit(_: libc::c_int) {
    // SAFETY: the call takes a number.
    unsafe { libc::_exit(EXIT_CODE.load(Ordering::Relaxed)) }
}

extern "C" fn reraise(number: libc::c_int) {
    // SAFETY: the default action installs no handler.
    unsafe { libc::signal(number, libc::SIG_DFL) };
    let _ = Signal::try_from(number).and_then(raise);
}

fn crash(how: &str) -> io::Result<()> {
    let limit = |resource, most| setrlimit(resource, Rlimit { current: Some(most), maximum: None });
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    match how {
        "abort" => std::process::abort(),
        // SAFETY: nothing is mapped there, so the write ends the process and changes no memory.
        "segv" => unsafe { std::ptr::without_provenance_mut::<u8>(0x1234).write_volatile(1) },
        "pipe" => {
            set("SIGPIPE", SigHandler::SigDfl)?;
            let (reader, mut writer) = io::pipe()?;
            drop(reader);
            writer.write_all(b"x")?;
        }
        "file-size" => {
            let file = rustix::fs::memfd_create("large", rustix::fs::MemfdFlags::empty())?;
            limit(Resource::Fsize, 0)?;
            rustix::io::write(file, b"x")?;
        }
        "cpu" => {
            limit(Resource::Cpu, 1)?;
            loop {
                std::hint::spin_loop();
            }
        }
        "seccomp" => {
            let mut kill_all = [libc::sock_filter {
                code: libc::BPF_RET as u16,
                jt: 0,
                jf: 0,
                k: libc::SECCOMP_RET_KILL_PROCESS,
            }];
            let program = libc::sock_fprog { len: 1, filter: kill_all.as_mut_ptr() };
            rustix::thread::set_no_new_privs(true)?;
            // SAFETY: the program outlives the call.
            Errno::result(unsafe {
                libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program)
            })?;
            let _ = rustix::process::getppid();
        }
        _ => panic!("unknown crash {how:?}"),
    }
    Ok(())
}

/// Waits in state D, as a parent does until its `vfork` child has ended.
fn stick() -> io::Result<()> {
    // SAFETY: without `CLONE_VM` the child has a copy of our memory, and it only pauses.
    if Errno::result(unsafe {
        libc::syscall(libc::SYS_clone, libc::CLONE_VFORK | libc::SIGCHLD, 0, 0, 0, 0)
    })? == 0
    {
        loop {
            nix::unistd::pause();
        }
    }
    Ok(())
}
