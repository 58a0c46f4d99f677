//! Forks a child into its cgroup and holds it at a gate until its exit can be recorded.
//!
//! The gate is a socket pair. The child waits for one byte, and exits with 0 if the supervisor dies
//! first. If it then fails to reach its program, it sends the step and the errno back and exits with
//! the errno; a successful exec just closes the socket. The parent waits for none of this, because
//! `chdir` and `exec` wait on disks.

use std::ffi::{CString, c_char, c_int, c_long};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null;

use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::process::{Resource, Rlimit};
use taskward_sys::cgroup::Cgroup;
use taskward_sys::process::Pidfd;
use taskward_sys::{Error, On, Result, limits};

use crate::protocol::{Launch, User};

/// From `linux/sched.h`. The libc crate's constant overflows its type.
const CLONE_INTO_CGROUP: u64 = 0x2_0000_0000;
/// Where the child keeps its end of the gate.
const GATE: c_int = 3;

/// What the child gets as its standard input, output and error.
#[derive(Clone, Copy)]
pub enum Streams<'a> {
    /// No input, and the paths that it opens for the other two.
    Outputs([&'a Path; 2]),
    Pipes([BorrowedFd<'a>; 3]),
    /// All three, and its controlling terminal.
    Terminal(BorrowedFd<'a>),
}

pub struct Child {
    pub pid: u32,
    pub pidfd: Pidfd,
    pub gate: Gate,
}

pub struct Gate {
    socket: OwnedFd,
    program: PathBuf,
    directory: PathBuf,
}

pub enum Progress {
    Pending,
    /// It reached its program, or was killed on the way.
    Passed,
    /// With its errno.
    Failed(String, u8),
}

#[derive(Clone, Copy)]
#[repr(u8)]
enum Step {
    Descriptors,
    Settings,
    Directory,
    User,
    Exec,
}

impl Gate {
    /// Lets the child go on. If it is dead already, its pidfd will say so.
    pub fn open(&self) {
        let _ = rustix::net::send(&self.socket, &[1], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    }

    pub fn progress(&self) -> Progress {
        let mut message = [0; 2];
        match rustix::net::recv(&self.socket, &mut message[..], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => Progress::Pending,
            Ok((2, _)) => Progress::Failed(self.explain(message[0], message[1]), message[1]),
            _ => Progress::Passed,
        }
    }

    fn explain(&self, step: u8, errno: u8) -> String {
        let cause = io::Error::from_raw_os_error(errno.into());
        let operations = [
            "open the standard streams".to_owned(),
            "set the limits and OOM score".to_owned(),
            format!("enter the working directory {}", self.directory.display()),
            "change to the task's user".to_owned(),
            format!("execute {}", self.program.display()),
        ];
        let operation = operations.get(usize::from(step)).map_or("start", String::as_str);
        // The agent found the file, so what is missing is something that the file names.
        let missing_interpreter = step == Step::Exec as u8 && c_int::from(errno) == libc::ENOENT;
        format!(
            "{operation}: {cause}{}",
            if missing_interpreter { "; is its interpreter installed?" } else { "" }
        )
    }
}

impl AsFd for Gate {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub fn fork(launch: &Launch, streams: Streams<'_>, cgroup: &Cgroup) -> Result<Child> {
    let (socket, childs_end) =
        rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
            .on("create the gate for", cgroup.path())?;
    let plan = Plan::new(launch, streams, childs_end.as_raw_fd()).on("start", &launch.program)?;

    let (pid, pidfd) = match clone_into(&plan, cgroup.open()?.as_fd()) {
        // Container runtimes' seccomp filters commonly refuse `clone3`.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM | libc::E2BIG)) => {
            fork_then_move(&plan, cgroup)?
        }
        other => other.on("fork into", cgroup.path())?,
    };
    let gate = Gate { socket, program: launch.program.clone(), directory: launch.directory.clone() };
    Ok(Child { pid, pidfd, gate })
}

fn clone_into(plan: &Plan<'_>, cgroup: BorrowedFd<'_>) -> io::Result<(u32, Pidfd)> {
    let mut pidfd: c_int = -1;
    // SAFETY: all zeroes is a valid `clone_args`.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = libc::CLONE_PIDFD as u64 | CLONE_INTO_CGROUP;
    arguments.pidfd = &raw mut pidfd as u64;
    arguments.exit_signal = libc::SIGCHLD as u64;
    arguments.cgroup = cgroup.as_raw_fd() as u64;
    // SAFETY: without `CLONE_VM` this is a fork, and the child runs only `Plan::run`.
    match unsafe { libc::syscall(libc::SYS_clone3, &raw mut arguments, size_of::<libc::clone_args>()) } {
        0 => plan.run(),
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the kernel has just stored a new descriptor there.
        pid => Ok((pid as u32, unsafe { OwnedFd::from_raw_fd(pidfd) }.into())),
    }
}

/// As good as `clone_into`, because the child does nothing before its gate opens.
fn fork_then_move(plan: &Plan<'_>, cgroup: &Cgroup) -> Result<(u32, Pidfd)> {
    // SAFETY: the child runs only `Plan::run`.
    let pid = match unsafe { libc::fork() } {
        0 => plan.run(),
        ..0 => return Err(Error::new("fork for", cgroup.path(), io::Error::last_os_error())),
        pid => pid,
    };
    let moved = cgroup.add(pid as u32).and_then(|()| Pidfd::open(pid as u32));
    let moved = moved.and_then(|pidfd| pidfd.ok_or(Errno::SRCH).on("watch the child in", cgroup.path()));
    if moved.is_err() {
        // SAFETY: it is our unreaped child, so the pid is still its own. It is idle, and dies at once.
        unsafe {
            libc::kill(pid, libc::SIGKILL);
            libc::waitpid(pid, std::ptr::null_mut(), 0);
        }
    }
    Ok((pid as u32, moved?))
}

/// A null-terminated array of C strings.
struct Strings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl Strings {
    fn new(strings: impl Iterator<Item = String>) -> io::Result<Self> {
        let owned = strings.map(|text| c_string(text.as_bytes())).collect::<io::Result<Vec<_>>>()?;
        Ok(Self { pointers: owned.iter().map(|text| text.as_ptr()).chain([null()]).collect(), _owned: owned })
    }
}

fn c_string(bytes: &[u8]) -> io::Result<CString> {
    CString::new(bytes).map_err(|_| io::Error::other("an argument, path or variable holds a NUL byte"))
}

/// All that the child needs, made beforehand. It is a copy of a threaded process, in which another
/// thread may hold any lock, so it must not allocate, and must not call libc's `setuid` family,
/// which waits for the other threads.
struct Plan<'a> {
    gate: c_int,
    program: CString,
    arguments: Strings,
    environment: Strings,
    directory: CString,
    /// The standard streams are in one of these two. The runtime keeps 0 to 2 open, so no
    /// descriptor here is among them.
    descriptors: Vec<c_int>,
    paths: Vec<CString>,
    terminal: bool,
    oom_score_adj: Option<String>,
    open_files: Rlimit,
    user: Option<&'a User>,
}

impl<'a> Plan<'a> {
    fn new(launch: &'a Launch, streams: Streams<'_>, gate: c_int) -> io::Result<Self> {
        let path = |path: &Path| c_string(path.as_os_str().as_bytes());
        let (descriptors, paths) = match streams {
            Streams::Outputs([stdout, stderr]) => {
                (Vec::new(), vec![c"/dev/null".into(), path(stdout)?, path(stderr)?])
            }
            Streams::Pipes(pipes) => (pipes.iter().map(AsRawFd::as_raw_fd).collect(), Vec::new()),
            Streams::Terminal(terminal) => (vec![terminal.as_raw_fd(); 3], Vec::new()),
        };
        Ok(Self {
            gate,
            program: path(&launch.program)?,
            arguments: Strings::new(launch.arguments.iter().cloned())?,
            environment: Strings::new(
                launch.environment.iter().map(|(name, value)| format!("{name}={value}")),
            )?,
            directory: path(&launch.directory)?,
            descriptors,
            paths,
            terminal: matches!(streams, Streams::Terminal(_)),
            oom_score_adj: launch.oom_score_adj.map(|score| score.to_string()),
            open_files: limits::inherited_open_files(),
            user: launch.user.as_ref(),
        })
    }

    fn run(&self) -> ! {
        // SAFETY: these calls take only numbers and live buffers. Closing descriptors that Rust
        // values own is sound, because this process never returns to them.
        unsafe {
            for (target, &fd) in (0..).zip(&self.descriptors) {
                libc::dup2(fd, target);
            }
            // Before waiting, or this child would keep its own gate open after the supervisor's death.
            libc::dup2(self.gate, GATE);
            libc::fcntl(GATE, libc::F_SETFD, libc::FD_CLOEXEC);
            libc::syscall(libc::SYS_close_range, GATE + 1, u32::MAX, 0);

            let mut byte = 0_u8;
            if libc::read(GATE, (&raw mut byte).cast(), 1) != 1 {
                libc::_exit(0);
            }
            let Err((step, errno)) = self.exec();
            let message = [step as u8, errno as u8];
            libc::send(GATE, message.as_ptr().cast(), message.len(), libc::MSG_NOSIGNAL);
            libc::_exit(errno)
        }
    }

    fn exec(&self) -> std::result::Result<std::convert::Infallible, (Step, c_int)> {
        let check = |step: Step, result: c_long| match result {
            ..0 => Err((step, io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO))),
            _ => Ok(result as c_int),
        };
        // SAFETY: every pointer is to a null-terminated string or array, or a buffer of the given
        // length, that `self` keeps alive.
        unsafe {
            reset_signals();
            libc::setsid();
            libc::umask(0o022);
            if self.terminal {
                check(Step::Descriptors, libc::ioctl(0, libc::TIOCSCTTY, 0).into())?;
            }

            // A task that can read its own pipe never gets SIGPIPE, whoever else has died.
            for (target, path) in (0..).zip(&self.paths) {
                let fd = check(
                    Step::Descriptors,
                    libc::open(path.as_ptr(), libc::O_RDWR | libc::O_CLOEXEC).into(),
                )?;
                check(Step::Descriptors, libc::dup2(fd, target).into())?;
            }
            if let Some(score) = &self.oom_score_adj {
                let file = libc::open(c"/proc/self/oom_score_adj".as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC);
                let file = check(Step::Settings, file.into())?;
                check(Step::Settings, libc::write(file, score.as_ptr().cast(), score.len()) as c_long)?;
            }
            rustix::process::setrlimit(Resource::Nofile, self.open_files)
                .map_err(|errno| (Step::Settings, errno.raw_os_error()))?;
            check(Step::Directory, libc::chdir(self.directory.as_ptr()).into())?;

            if let Some(User { uid, gid, groups }) = self.user {
                check(Step::User, libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()))?;
                check(Step::User, libc::syscall(libc::SYS_setresgid, *gid, *gid, *gid))?;
                check(Step::User, libc::syscall(libc::SYS_setresuid, *uid, *uid, *uid))?;
            }
            let (arguments, environment) =
                (self.arguments.pointers.as_ptr(), self.environment.pointers.as_ptr());
            check(Step::Exec, libc::execve(self.program.as_ptr(), arguments, environment).into())?;
        }
        Err((Step::Exec, libc::EIO))
    }
}

/// Ignored and blocked signals survive an exec. The system calls are made directly, because libc
/// hides the signals that it keeps for itself.
fn reset_signals() {
    const SET_BYTES: usize = 8;
    let zeroes = [0_u64; 4];
    // SAFETY: zeroes are the kernel's default `sigaction`, and its empty signal set.
    unsafe {
        for signal in 1..=64 {
            libc::syscall(libc::SYS_rt_sigaction, signal, zeroes.as_ptr(), 0_usize, SET_BYTES);
        }
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, zeroes.as_ptr(), 0_usize, SET_BYTES);
    }
}
