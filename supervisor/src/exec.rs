//! Runs a command in a run's cgroup, as the leader of a new session.
//!
//! This runs in the agent, which is the command's parent. It is here to share the way runs are spawned.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Uid;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
use serde::{Deserialize, Serialize};
use taskward_sys::cgroup::Cgroup;
use taskward_sys::children::Claim;
use taskward_sys::controllers::Controllers;
use taskward_sys::process::{self, Pidfd};
use taskward_sys::{On, Result};

use crate::protocol::Launch;
use crate::record::Record;
use crate::spawn::{self, Destination, Streams};
pub use crate::spawn::{Gate, Progress};

/// Limits the attempts to kill a session that forks as fast as it is killed. The run's end kills any survivors.
const KILL_ROUNDS: usize = 100;

/// The size of a terminal.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "PascalCase")]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

/// Our ends of the command's streams. None of them blocks.
pub struct Ends {
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
    /// `None` with a terminal, which has only one output.
    pub stderr: Option<OwnedFd>,
    /// The command's end of its terminal. While it is held ours never hangs up, so the command may
    /// close the terminal and open it again.
    pub terminal: Option<OwnedFd>,
}

pub struct Session {
    id: u32,
    leader: Pidfd,
    claim: Claim,
    cgroup: Cgroup,
}

/// Forks the command, which waits until the gate is opened. `None` if the run is over.
pub fn fork(
    launch: &Launch,
    terminal: Option<Size>,
    cgroup: &Cgroup,
    controllers: &Controllers,
) -> Result<Option<(Session, Gate, Ends)>> {
    let main = Record::read(cgroup).ok().flatten().and_then(|record| record.main);
    let beside = match (&launch.sandbox, main) {
        (Some(_), Some(main)) => main.find()?,
        _ => None,
    };
    if launch.sandbox.is_some() && beside.is_none() {
        return Ok(None);
    }
    let place = Destination { cgroup, twins: &controllers.v1_task_files(cgroup), beside: beside.as_ref() };

    let owner = launch.user.as_ref().map(|user| Uid::from_raw(user.uid));
    let (child, ends) = match terminal {
        Some(size) => {
            let (ours, theirs) = open_terminal(size, owner).on("open", "a terminal")?;
            let stdin = ours.try_clone().on("open", "a terminal")?;
            let child = fork_at(place, launch, Streams::Terminal(theirs.as_fd()));
            (child, Ends { stdin, stdout: ours, stderr: None, terminal: Some(theirs) })
        }
        None => {
            let ([stdin, stdout, stderr], theirs) = open_pipes(owner).on("open", "pipes")?;
            let child = fork_at(place, launch, Streams::Pipes(theirs.each_ref().map(AsFd::as_fd)));
            (child, Ends { stdin, stdout, stderr: Some(stderr), terminal: None })
        }
    };
    // An end is recorded before the cgroup is emptied. So if there is none now that the child is
    // inside, the run's end will kill it.
    let record = Record::read(cgroup);
    if !cgroup.exists() || record?.is_none_or(|record| record.end.is_some()) {
        return Ok(None);
    }
    let spawn::Child { pid, pidfd, gate } = child?;
    Ok(Some((Session { id: pid, leader: pidfd, claim: Claim::new(pid), cgroup: cgroup.clone() }, gate, ends)))
}

fn fork_at(place: Destination<'_>, launch: &Launch, streams: Streams<'_>) -> Result<spawn::Child> {
    let Some(beside) = place.beside else { return spawn::fork(launch, streams, place) };
    // Fork from a new thread, since `setns` changes the pid namespace for all of that thread's later children.
    let fork = || {
        move_into_thread_name_spaces(beside.as_fd(), ThreadNameSpaceType::PROCESS_ID)
            .on("enter the pid namespace of", place.cgroup.path())?;
        spawn::fork(launch, streams, place)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, fork).on("start", "a thread")?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Returns our end and the command's. The command's user must own its end, or it could not open `/dev/stdout`.
fn open_terminal(size: Size, owner: Option<Uid>) -> rustix::io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    rustix::fs::fchown(&theirs, owner, None)?;
    rustix::io::ioctl_fionbio(&ours, true)?;
    resize(&ours, size)?;
    Ok((ours, theirs))
}

/// Our ends of three pipes, and the command's.
pub fn open_pipes(owner: Option<Uid>) -> rustix::io::Result<([OwnedFd; 3], [OwnedFd; 3])> {
    let pipe = || pipe_with(PipeFlags::CLOEXEC);
    let (stdin, stdout, stderr) = (pipe()?, pipe()?, pipe()?);
    let ours = [stdin.1, stdout.0, stderr.0];
    for end in &ours {
        rustix::fs::fchown(end, owner, None)?;
        rustix::io::ioctl_fionbio(end, true)?;
    }
    Ok((ours, [stdin.0, stdout.1, stderr.1]))
}

/// Resizes the terminal. The kernel signals its foreground processes.
pub fn resize(terminal: impl AsFd, size: Size) -> rustix::io::Result<()> {
    tcsetwinsize(terminal, Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 })
}

impl Session {
    /// The session of a command that a driver has started in the cgroup. `None` if the process is not there.
    pub fn led_by(pid: u32, cgroup: Cgroup) -> Result<Option<Self>> {
        let leader =
            Pidfd::open(pid)?.filter(|_| cgroup.members().is_ok_and(|members| members.contains(&pid)));
        Ok(leader.map(|leader| Self { id: pid, leader, claim: Claim::new(pid), cgroup }))
    }

    /// Readable once the command has exited.
    pub fn leader(&self) -> BorrowedFd<'_> {
        self.leader.as_fd()
    }

    /// The exit code as a shell would give it. `None` if the command is still alive, or was killed while being forked.
    pub fn exit_code(&self) -> Option<u8> {
        let status = self.claim.status()?;
        let code =
            if libc::WIFSIGNALED(status) { 128 + libc::WTERMSIG(status) } else { libc::WEXITSTATUS(status) };
        Some(code as u8)
    }

    /// Kills the command, and whatever of its session is in the run's cgroup. It reads `/proc`,
    /// which may block.
    pub fn kill(&self) -> Result<()> {
        self.leader.signal(libc::SIGKILL)?;
        let mut killed = BTreeSet::new();
        for _ in 0..KILL_ROUNDS {
            let (before, members) = (killed.len(), self.cgroup.members()?);
            // The kernel reuses a session's id only once it is empty.
            if self.id_was_reused()? {
                break;
            }
            for pid in members {
                // Open the pidfd before checking, so that a reused pid cannot get an unrelated process killed.
                let Some(member) = Pidfd::open(pid)? else { continue };
                if process::session(pid) == Some(self.id) && killed.insert(pid) {
                    member.signal(libc::SIGKILL)?;
                }
            }
            if killed.len() == before {
                break;
            }
        }
        Ok(())
    }

    fn id_was_reused(&self) -> Result<bool> {
        let is_dead = |process: &Pidfd| process.wait_for_exit(Duration::ZERO);
        Ok(is_dead(&self.leader) && Pidfd::open(self.id)?.is_some_and(|holder| !is_dead(&holder)))
    }
}
