//! The socket pair between a parent and its child.
//!
//! The child waits for one byte, and exits with 0 if the parent dies first. If it then fails to
//! reach its program, it sends the step, the errno and the program's first bytes back, and exits with the
//! errno. A successful exec just closes the socket. A child that is not the parent's own first sends one byte, to which
//! the kernel adds its pid.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, SocketFlags, SocketType,
};

use crate::program;
use crate::protocol::Launch;

const SANDBOX: &str =
    "among the files that an `exec` task sees: its own, its volumes and the host's system directories";

/// Sent with the first bytes of a script for which `env` will find no interpreter. The child executes it all the same.
pub const ENV_WILL_FAIL: [u8; 4] = [u8::MAX; 4];

pub struct Gate {
    socket: OwnedFd,
    /// Kept only to explain a failure.
    launch: Box<Launch>,
    flaw: OnceLock<String>,
}

pub enum Progress {
    Pending,
    /// The task of a new sandbox has this pid, and waits.
    Forked(u32),
    /// The child executed its program, or was killed before that.
    Passed,
    /// The child failed, with this message and errno.
    Failed(String, u8),
}

#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Step {
    Descriptors,
    Settings,
    Cgroups,
    Namespaces,
    Init,
    Root,
    Mount,
    Directory,
    User,
    Search,
    Exec,
}

pub struct Failure {
    step: Step,
    pub errno: Errno,
    /// The index of the sandbox mount that failed.
    index: u16,
}

impl Failure {
    pub fn of_mount(index: usize, errno: Errno) -> Self {
        Self { step: Step::Mount, errno, index: index as u16 }
    }

    pub fn message(&self) -> [u8; 4] {
        let [low, high] = self.index.to_le_bytes();
        [self.step as u8, self.errno.raw_os_error() as u8, low, high]
    }
}

pub trait During<T> {
    fn during(self, step: Step) -> Result<T, Failure>;
}

impl<T> During<T> for rustix::io::Result<T> {
    fn during(self, step: Step) -> Result<T, Failure> {
        self.map_err(|errno| Failure { step, errno, index: 0 })
    }
}

/// The result of a call through libc.
pub fn checked(result: impl Into<i64>) -> rustix::io::Result<i32> {
    match result.into() {
        ..0 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        value => Ok(value as i32),
    }
}

impl Gate {
    /// Returns the gate and the child's end of it.
    pub(super) fn new(launch: &Launch) -> rustix::io::Result<(Self, OwnedFd)> {
        let (socket, childs_end) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        if launch.sandbox.is_some() {
            rustix::net::sockopt::set_socket_passcred(&socket, true)?;
        }
        Ok((Self { socket, launch: Box::new(launch.clone()), flaw: OnceLock::new() }, childs_end))
    }

    /// Lets the child go on. If it is dead already, its pidfd will say so.
    pub fn open(&self) {
        let _ = rustix::net::send(&self.socket, &[1], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    }

    pub fn progress(&self) -> Progress {
        let (mut message, mut space) =
            ([0; 4 + program::HEAD_BYTES], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = rustix::net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(&mut message)],
            &mut control,
            RecvFlags::DONTWAIT,
        );
        match (received.map(|received| received.bytes), control.drain().next()) {
            (Err(Errno::AGAIN | Errno::INTR), _) => Progress::Pending,
            (Ok(1), Some(RecvAncillaryMessage::ScmCredentials(sender))) => {
                Progress::Forked(sender.pid.as_raw_pid().cast_unsigned())
            }
            (Ok(length @ 4..), _) if message.starts_with(&ENV_WILL_FAIL) => {
                let flaw =
                    program::env_flaw(&message[4..length]).map(|flaw| flaw.explain("from the task's PATH"));
                flaw.into_iter().for_each(|flaw| _ = self.flaw.set(flaw));
                self.progress()
            }
            (Ok(length @ 4..), _) => {
                let [step, errno, low, high, ..] = message;
                Progress::Failed(self.explain([step, errno, low, high], &message[4..length]), errno)
            }
            _ => Progress::Passed,
        }
    }

    /// What is wrong with a program that has been executed, and is going to fail.
    pub fn flaw(&self) -> Option<String> {
        self.flaw.get().cloned()
    }

    fn explain(&self, [step, errno, low, high]: [u8; 4], head: &[u8]) -> String {
        let Launch { program, directory, sandbox, search, .. } = &*self.launch;
        let cause = io::Error::from_raw_os_error(errno.into());
        let mut binds = sandbox.iter().flat_map(|sandbox| &sandbox.binds);
        let bind = binds.nth(u16::from_le_bytes([low, high]).into());
        let places: Vec<_> = search.iter().map(|directory| directory.to_string_lossy()).collect();
        // In the order of the steps.
        let operations = [
            "open the standard streams".to_owned(),
            "set the limits and OOM score".to_owned(),
            "join the task's v1 cgroups".to_owned(),
            "enter the task's namespaces".to_owned(),
            "start the task's init".to_owned(),
            "build the task's root".to_owned(),
            bind.map(|bind| format!("mount {} at {}", bind.source.display(), bind.target.display()))
                .unwrap_or_default(),
            format!("enter the working directory {}", directory.display()),
            "change to the task's user and capabilities".to_owned(),
            format!("find the command {program:?} among the task's files, in {}", places.join(", ")),
            format!("execute {}", program.display()),
        ];
        let hint = match i32::from(errno) {
            libc::ENOENT | libc::ENOEXEC if step == Step::Exec as u8 => program::flaw(head)
                .map(|flaw| flaw.explain(if sandbox.is_some() { SANDBOX } else { "on this machine" })),
            libc::ENOENT
                if step == Step::Search as u8 && sandbox.as_ref().is_some_and(|it| it.host_has_program) =>
            {
                Some(
                    "the host has that file, but an `exec` task cannot see it. Mount its directory \
                     as a host volume, fetch it as an artifact, or use `raw_exec`"
                        .into(),
                )
            }
            libc::EACCES if step == Step::Exec as u8 => {
                Some("the task's user must be allowed to execute it, on a filesystem without `noexec`".into())
            }
            libc::EROFS if step == Step::Mount as u8 => {
                Some("within a read-only volume, `/dev` or `/sys` the destination must exist".into())
            }
            _ => None,
        };
        let hint = hint.map(|hint| format!("; {hint}")).unwrap_or_default();
        format!("{}: {cause}{hint}", operations.get(usize::from(step)).map_or("start", String::as_str))
    }
}

impl AsFd for Gate {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
