//! Threads that make children, each with an empty table of descriptors.
//!
//! A child of any other thread would copy and close the descriptors of all other tasks, and keep a table of that size
//! for life. A thread is suspended for as long as its child shares our memory, so each such child has its own.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use rustix::thread::futex::{self, Timespec};
use taskward_sys::cgroup::Cgroup;

use super::plan::{Inherited, Plan};
use super::{clone, gate};

/// Enough that a burst of starts seldom needs a new thread.
const MAX_IDLE: usize = 4;
static IDLE: Mutex<Vec<SyncSender<Job>>> = Mutex::new(Vec::new());

struct Job {
    plan: Plan,
    cgroup: Cgroup,
    /// These two are numbers in the table of the thread that waits for the answer.
    gate: RawFd,
    empty_namespace: Option<RawFd>,
    answer: Arc<Answer>,
}

/// The child's pid. The kernel stores it here before the child runs.
#[derive(Default)]
pub struct Answer(AtomicU32);

impl Answer {
    const NO_CHILD: u32 = u32::MAX;

    pub fn address(&self) -> u64 {
        self.0.as_ptr() as u64
    }

    /// This makes one system call, so a child may use it.
    pub fn announce(&self) {
        let _ = futex::wake(&self.0, futex::Flags::PRIVATE, 1);
    }

    fn fail(&self) {
        self.0.store(Self::NO_CHILD, Ordering::Release);
        self.announce();
    }

    fn wait(&self) -> Option<u32> {
        // A child that is frozen or killed at once announces nothing.
        const RECHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
        loop {
            match self.0.load(Ordering::Acquire) {
                0 => _ = futex::wait(&self.0, futex::Flags::PRIVATE, 0, Some(&RECHECK)),
                pid => return Some(pid).filter(|&pid| pid != Self::NO_CHILD),
            }
        }
    }
}

/// Returns the pid of the child, or `None` if none was made. It waits for nothing that the child does.
pub fn spawn(plan: Plan, inherited: Inherited<'_>, cgroup: &Cgroup) -> Option<u32> {
    let idle = idle().pop();
    let (thread, answer) = (idle.or_else(start)?, Arc::<Answer>::default());
    let (gate, empty_namespace) =
        (inherited.gate.as_raw_fd(), inherited.empty_namespace.map(|it| it.as_raw_fd()));
    thread
        .send(Job { plan, cgroup: cgroup.clone(), gate, empty_namespace, answer: Arc::clone(&answer) })
        .ok()?;
    answer.wait()
}

fn idle() -> MutexGuard<'static, Vec<SyncSender<Job>>> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn start() -> Option<SyncSender<Job>> {
    let (sender, jobs) = sync_channel::<Job>(1);
    let own = sender.clone();
    let work = move || {
        let process = drop_descriptors();
        while let Ok(job) = jobs.recv() {
            if process.as_ref().ok().and_then(|process| make_child(&job, process.as_fd())).is_none() {
                job.answer.fail();
            }
            drop(job);
            match idle() {
                mut idle if idle.len() < MAX_IDLE => idle.push(own.clone()),
                _ => return,
            }
        }
    };
    std::thread::Builder::new().name("spawner".into()).spawn(work).ok().map(|_| sender)
}

/// Returns a pidfd of this process, through which the thread can get the few descriptors that it needs.
fn drop_descriptors() -> rustix::io::Result<OwnedFd> {
    // SAFETY: this thread gets a table of its own, and goes on to use only what it opens there.
    gate::checked(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) })?;
    pidfd_open(getpid(), PidfdFlags::empty())
}

fn make_child(job: &Job, process: BorrowedFd<'_>) -> Option<()> {
    let copy = |fd| pidfd_getfd(process, fd, PidfdGetfdFlags::empty());
    let (gate, empty_namespace) = (copy(job.gate).ok()?, job.empty_namespace.map(copy).transpose().ok()?);
    let inherited =
        Inherited { gate: gate.as_fd(), empty_namespace: empty_namespace.as_ref().map(AsFd::as_fd) };
    clone::for_spawner(&job.plan, inherited, job.cgroup.open().ok()?.as_fd(), &job.answer).ok()
}
