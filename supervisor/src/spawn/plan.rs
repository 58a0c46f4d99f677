//! The child, from the fork to its program.
//!
//! It is a copy of a threaded process, in which another thread may hold any lock, or it even shares that process's
//! memory. So it must not allocate, and all that it needs is made beforehand.

use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char, c_int};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::null;

use rustix::fs::{FileType, MemfdFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Resource, Rlimit};
use rustix::thread::{LinkNameSpaceType, ThreadNameSpaceType};
use taskward_sys::limits;

use super::gate::{During, ENV_WILL_FAIL, Failure, Step, checked};
use super::privileges::{self, Account};
use super::sandbox::Root;
use super::{Destination, Streams, c_path, c_string};
use crate::program;
use crate::protocol::Launch;

const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));
/// Where the child keeps its end of the gate.
const GATE: c_int = 3;
/// Where the init of a new sandbox keeps the empty mount namespace.
const EMPTY_NAMESPACE: c_int = 4;

/// The descriptors that every way to fork must pass on.
#[derive(Clone, Copy)]
pub struct Inherited<'a> {
    pub gate: BorrowedFd<'a>,
    /// Set for a new sandbox.
    pub empty_namespace: Option<BorrowedFd<'a>>,
}

/// A null-terminated array of C strings.
struct Strings {
    pointers: Vec<*const c_char>,
    owned: Vec<CString>,
}

// SAFETY: its pointers lead only into what it owns.
unsafe impl Send for Strings {}

impl Strings {
    fn new(strings: impl Iterator<Item = String>) -> io::Result<Self> {
        let owned = strings.map(|text| c_string(text.as_bytes())).collect::<io::Result<Vec<_>>>()?;
        Ok(Self { pointers: owned.iter().map(|text| text.as_ptr()).chain([null()]).collect(), owned })
    }
}

/// The first bytes of the program, which explain a failed exec. Only the child can see a sandbox's files.
struct Head {
    /// The bytes follow the four that say what has failed.
    message: [u8; 4 + program::HEAD_BYTES],
    length: usize,
}

impl Head {
    fn read(&mut self, program: &CStr) -> &[u8] {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = rustix::fs::open(program, flags, Mode::empty());
        self.length = file.and_then(|file| rustix::io::pread(file, &mut self.message[4..], 0)).unwrap_or(0);
        &self.message[4..4 + self.length]
    }

    fn send(&mut self, failure: [u8; 4]) {
        self.message[..4].copy_from_slice(&failure);
        send(&self.message[..4 + self.length]);
    }
}

pub struct Plan {
    program: CString,
    /// If this is not empty, the program is the first of these paths that is a file.
    candidates: Vec<CString>,
    arguments: Strings,
    environment: Strings,
    directory: CString,
    /// The standard streams come from either these descriptors or `paths`. Rust's runtime keeps 0 to 2 open, so no
    /// descriptor here is one of those.
    descriptors: Vec<c_int>,
    paths: Vec<CString>,
    terminal: bool,
    oom_score_adj: Option<String>,
    open_files: Rlimit,
    account: Option<Account>,
    twins: Vec<CString>,
    network: Option<CString>,
    /// Set for a new sandbox.
    root: Option<Root>,
    /// The pidfd of a process whose sandbox the child shares.
    beside: Option<c_int>,
    /// Set for any sandbox, new or shared.
    capabilities: Option<u64>,
}

impl Plan {
    pub fn new(launch: &Launch, streams: Streams<'_>, place: Destination<'_>) -> io::Result<Self> {
        let (descriptors, paths) = match streams {
            Streams::Outputs([stdout, stderr]) => {
                (Vec::new(), vec![c"/dev/null".into(), c_path(stdout)?, c_path(stderr)?])
            }
            Streams::Pipes(pipes) => (pipes.iter().map(AsRawFd::as_raw_fd).collect(), Vec::new()),
            Streams::Terminal(terminal) => (vec![terminal.as_raw_fd(); 3], Vec::new()),
        };
        let candidates = launch.search.iter().map(|directory| c_path(&directory.join(&launch.program)));
        Ok(Self {
            program: c_path(&launch.program)?,
            candidates: candidates.collect::<io::Result<_>>()?,
            arguments: Strings::new(launch.arguments.iter().cloned())?,
            environment: Strings::new(
                launch.environment.iter().map(|(name, value)| format!("{name}={value}")),
            )?,
            directory: c_path(&launch.directory)?,
            descriptors,
            paths,
            terminal: matches!(streams, Streams::Terminal(_)),
            oom_score_adj: launch.oom_score_adj.map(|score| score.to_string()),
            open_files: limits::inherited_open_files(),
            account: launch.user.as_ref().map(Account::new),
            twins: place.twins.iter().map(|path| c_path(path)).collect::<io::Result<_>>()?,
            network: launch.network.as_deref().map(c_path).transpose()?,
            root: launch.sandbox.as_ref().filter(|_| place.beside.is_none()).map(Root::new).transpose()?,
            beside: place.beside.map(|process| process.as_fd().as_raw_fd()),
            capabilities: launch.sandbox.as_ref().map(|sandbox| sandbox.capabilities),
        })
    }

    /// Whether the child begins a pid namespace, and forks the task.
    pub fn is_init(&self) -> bool {
        self.root.is_some()
    }

    /// Whether the child needs any of our descriptors but its gate.
    pub fn borrows_descriptors(&self) -> bool {
        !self.descriptors.is_empty() || self.beside.is_some()
    }

    /// Whether the child stays root. One that becomes another user must not have our memory, even for a moment.
    #[cfg(target_arch = "x86_64")]
    pub fn may_share_memory(&self) -> bool {
        self.account.is_none() && self.capabilities.is_none()
    }

    pub fn run(&self, Inherited { gate, empty_namespace }: Inherited<'_>) -> ! {
        // Join the namespaces now, while the descriptor that refers to them is still open.
        let kinds = ThreadNameSpaceType::MOUNT
            | ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION
            | ThreadNameSpaceType::NETWORK;
        let placed = self.join_twins().and_then(|()| match self.beside {
            Some(process) => {
                // SAFETY: whoever made the plan keeps it open until the fork has returned.
                let process = unsafe { BorrowedFd::borrow_raw(process) };
                rustix::thread::move_into_thread_name_spaces(process, kinds).during(Step::Namespaces)
            }
            None => Ok(()),
        });
        // SAFETY: these calls take only numbers. Closing descriptors that Rust values own is sound,
        // because this process never returns to them.
        unsafe {
            for (target, &fd) in (0..).zip(&self.descriptors) {
                libc::dup2(fd, target);
            }
            // The namespace is copied first, since it may have the number that the gate is to get.
            let namespace =
                empty_namespace.map(|it| libc::fcntl(it.as_raw_fd(), libc::F_DUPFD, EMPTY_NAMESPACE + 1));
            libc::dup2(gate.as_raw_fd(), GATE);
            libc::fcntl(GATE, libc::F_SETFD, libc::FD_CLOEXEC);
            let last =
                namespace.map_or(GATE, |copy| libc::dup3(copy, EMPTY_NAMESPACE, libc::O_CLOEXEC).max(GATE));
            // Close the other descriptors before waiting, or the child would keep its own gate open after the
            // supervisor died.
            libc::syscall(libc::SYS_close_range, last + 1, u32::MAX, 0);
        }
        let mut head = Head { message: [0; 4 + program::HEAD_BYTES], length: 0 };
        let Err(failure) = self.start(placed, &mut head);
        head.send(failure.message());
        exit(failure.errno.raw_os_error())
    }

    fn join_twins(&self) -> Result<(), Failure> {
        self.twins.iter().try_for_each(|tasks| write_file(tasks, b"0")).during(Step::Cgroups)
    }

    fn start(&self, placed: Result<(), Failure>, head: &mut Head) -> Result<Infallible, Failure> {
        reset_signals();
        let entered = placed.and_then(|()| self.enter_network());
        let Some(root) = &self.root else {
            await_gate();
            entered.and_then(|()| self.settle())?;
            return self.exec(head);
        };
        entered.and_then(|()| self.settle())?;
        // SAFETY: `run` has put it there, and nothing closes it before the exec.
        root.enter(unsafe { BorrowedFd::borrow_raw(EMPTY_NAMESPACE) })?;
        // Reopen the sandbox's `/dev/null`: through the host's, the task could change that device's owner and mode.
        let null = rustix::fs::open(c"/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
            .during(Step::Descriptors)?;
        // SAFETY: it takes numbers, and no Rust value owns descriptor 0.
        checked(unsafe { libc::dup2(null.as_raw_fd(), 0) }).during(Step::Descriptors)?;
        let init = self.fork_task()?;
        send(&[1]);
        await_gate();
        let _ = rustix::process::setsid();
        // Until its exec the init holds a copy of the supervisor's memory.
        match rustix::io::read(&init, &mut [0][..]) {
            Ok(0) => self.exec(head),
            _ => Err(Errno::CHILD).during(Step::Init),
        }
    }

    fn enter_network(&self) -> Result<(), Failure> {
        let Some(path) = self.network.as_deref().filter(|_| self.beside.is_none()) else { return Ok(()) };
        rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
            .and_then(|namespace| {
                rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
            })
            .during(Step::Namespaces)
    }

    /// Forks the task, and returns in it with a pipe that closes without data once its parent has become the init.
    fn fork_task(&self) -> Result<OwnedFd, Failure> {
        let (ready, not_ready) = pipe_with(PipeFlags::CLOEXEC).during(Step::Init)?;
        let program = load_init().during(Step::Init)?;
        // SAFETY: a fork with no flags and no new stack. libc's own would take its locks.
        if checked(unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) }).during(Step::Init)?
            == 0
        {
            return Ok(ready);
        }
        let became = privileges::confine(self.account.as_ref(), 0).and_then(|()| {
            let (arguments, environment) = ([c"taskward-init".as_ptr(), null()], [null::<c_char>()]);
            // SAFETY: both arrays end in a null, and it needs no standard stream.
            checked(unsafe {
                libc::syscall(libc::SYS_close_range, 0, 2, 0);
                libc::syscall(
                    libc::SYS_execveat,
                    program.as_raw_fd(),
                    c"".as_ptr(),
                    arguments.as_ptr(),
                    environment.as_ptr(),
                    libc::AT_EMPTY_PATH,
                )
            })
        });
        let _ = rustix::io::write(&not_ready, &[1]);
        became.map(|_| ready).during(Step::Init)
    }

    /// Does the setup that needs the host's files.
    fn settle(&self) -> Result<(), Failure> {
        // SAFETY: these take numbers, and null-terminated strings that `self` keeps alive.
        unsafe {
            libc::setsid();
            libc::umask(0o022);
            if self.terminal {
                checked(libc::ioctl(0, libc::TIOCSCTTY, 0)).during(Step::Descriptors)?;
            }
            // A task that can read its own pipe never gets SIGPIPE, whoever else has died.
            for (target, path) in (0..).zip(&self.paths) {
                let fd = checked(libc::open(path.as_ptr(), libc::O_RDWR | libc::O_CLOEXEC))
                    .during(Step::Descriptors)?;
                checked(libc::dup2(fd, target)).during(Step::Descriptors)?;
            }
        }
        if let Some(score) = &self.oom_score_adj {
            write_file(c"/proc/self/oom_score_adj", score.as_bytes()).during(Step::Settings)?;
        }
        rustix::process::setrlimit(Resource::Nofile, self.open_files).during(Step::Settings)
    }

    fn is_on_path(&self, name: &[u8]) -> bool {
        let path =
            self.environment.owned.iter().find_map(|variable| variable.as_bytes().strip_prefix(b"PATH="));
        path.unwrap_or(b"/bin:/usr/bin").split(|&byte| byte == b':').any(|directory| {
            let (mut file, directory) =
                ([0; libc::PATH_MAX as usize], if directory.is_empty() { b"." } else { directory });
            file.iter_mut().zip(directory.iter().chain(b"/").chain(name)).for_each(|(to, &from)| *to = from);
            CStr::from_bytes_until_nul(&file)
                .is_ok_and(|file| rustix::fs::access(file, rustix::fs::Access::EXEC_OK).is_ok())
        })
    }

    fn exec(&self, head: &mut Head) -> Result<Infallible, Failure> {
        rustix::process::chdir(&*self.directory).during(Step::Directory)?;
        match (self.capabilities, &self.account) {
            (Some(capabilities), account) => privileges::confine(account.as_ref(), capabilities),
            (None, account) => account.as_ref().map_or(Ok(()), Account::assume),
        }
        .during(Step::User)?;

        let is_file = |path: &&CString| {
            rustix::fs::stat(&***path).is_ok_and(|status| FileType::from_raw_mode(status.st_mode).is_file())
        };
        let program = match &self.candidates[..] {
            [] => &self.program,
            candidates => candidates.iter().find(is_file).ok_or(Errno::NOENT).during(Step::Search)?,
        };
        if program::name_for_env(head.read(program)).is_some_and(|name| !self.is_on_path(name)) {
            head.send(ENV_WILL_FAIL);
        }
        let (arguments, environment) = (self.arguments.pointers.as_ptr(), self.environment.pointers.as_ptr());
        // SAFETY: each is a null-terminated string or array that `self` keeps alive.
        checked(unsafe { libc::execve(program.as_ptr(), arguments, environment) })
            .and(Err(Errno::IO))
            .during(Step::Exec)
    }
}

/// Puts the init in a memfd, so that it needs no filesystem that allows execution.
fn load_init() -> rustix::io::Result<OwnedFd> {
    let create = |flags| rustix::fs::memfd_create(c"taskward-init", MemfdFlags::CLOEXEC | flags);
    // Before Linux 6.3 the flag is unknown, and every such file is executable.
    let file = create(MemfdFlags::EXEC).or_else(|_| create(MemfdFlags::empty()))?;
    if rustix::io::write(&file, INIT)? == INIT.len() { Ok(file) } else { Err(Errno::NOMEM) }
}

fn write_file(path: &CStr, text: &[u8]) -> rustix::io::Result<()> {
    rustix::io::write(rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, text)
        .map(drop)
}

fn send(message: &[u8]) {
    // SAFETY: the buffer has that length. A parent that has gone needs no message.
    unsafe { libc::send(GATE, message.as_ptr().cast(), message.len(), libc::MSG_NOSIGNAL) };
}

fn await_gate() {
    let mut byte = 0_u8;
    // SAFETY: there is room for the byte.
    if unsafe { libc::read(GATE, (&raw mut byte).cast(), 1) } != 1 {
        exit(0);
    }
}

fn exit(code: c_int) -> ! {
    // SAFETY: the call takes a number, and runs none of the parent's handlers.
    unsafe { libc::_exit(code) }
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
