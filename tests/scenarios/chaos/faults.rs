//! What is done to the agent and the supervisor, and when.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::{Pid, PidfdFlags, pidfd_open, pidfd_send_signal};
use taskward_tests::{Cgroup, Node, Process, Signal};

/// A process of the node's that may end by itself at any time, so a signal may come too late.
pub struct Target {
    pidfd: OwnedFd,
    process: Process,
}

impl Target {
    pub fn open(node: &Node, pid: u32) -> Option<Self> {
        let pidfd = pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
        let process = Process::open(pid)?;
        // Asked once it is held, so that a reused pid never leads to a stranger.
        node.pids().contains(&pid).then_some(Self { pidfd, process })
    }

    /// Returns whether it was still there.
    pub fn send(&self, signal: Signal) -> bool {
        let signal = rustix::process::Signal::from_named_raw(signal as i32).expect("a named signal");
        self.process.is_alive() && pidfd_send_signal(&self.pidfd, signal).is_ok()
    }

    /// Like `send`, from a new process that does this step first, and is gone when this returns.
    pub fn send_from_stranger(&self, node: &Node, signal: Signal, step: &str) -> bool {
        let mut command = node.watched(&node.path("stranger"));
        command
            .args([step, &format!("kill-stdin {signal}")])
            .stdin(self.pidfd.try_clone().expect("copy a pidfd"));
        command.output().expect("run a stranger").status.success()
    }

    #[track_caller]
    pub fn await_death(&self) {
        self.process.await_death();
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Spare,
    Kill,
    FreezeThenThaw,
    FreezeThenKill,
}

impl Fault {
    /// One for the agent and one for the supervisor, of which at most one is spared.
    pub fn pair(rng: &mut Rng) -> [Self; 2] {
        use Fault::*;
        let mut one = || [Kill, Kill, Kill, Kill, FreezeThenThaw, FreezeThenKill][rng.usize(..6)];
        let [agent, supervisor] = [one(), one()];
        [[agent, Spare], [Spare, supervisor], [agent, supervisor]][rng.usize(..3)]
    }

    /// The signal that begins it, and the one that ends it.
    pub fn signals(self) -> [Option<Signal>; 2] {
        match self {
            Self::Spare => [None, None],
            Self::Kill => [Some(Signal::SIGKILL), None],
            Self::FreezeThenThaw => [Some(Signal::SIGSTOP), Some(Signal::SIGCONT)],
            Self::FreezeThenKill => [Some(Signal::SIGSTOP), Some(Signal::SIGKILL)],
        }
    }

    pub fn is_fatal(self) -> bool {
        matches!(self, Self::Kill | Self::FreezeThenKill)
    }
}

/// Lets a random time pass, more often short than long. It waits for nothing: it places a fault.
pub fn drift(rng: &mut Rng, longest: Duration) {
    std::thread::sleep(longest.mul_f64(rng.f64().powi(2)));
}

/// Returns at a random instant, or just as a run's cgroup comes or goes, and says whether the latter.
/// Chance alone would seldom hit the millisecond that a start or an end takes.
pub fn await_instant(node: &Node, mut rng: Rng) -> bool {
    const LONGEST: Duration = Duration::from_millis(150);
    if rng.bool() {
        drift(&mut rng, LONGEST);
        return false;
    }
    let (before, since) = (run_cgroups(node), Instant::now());
    while since.elapsed() < LONGEST {
        if run_cgroups(node) != before {
            drift(&mut rng, Duration::from_millis(2));
            return true;
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    false
}

pub fn alloc_cgroups(node: &Node) -> Vec<Cgroup> {
    node.tasks_cgroup().children().iter().flat_map(Cgroup::children).collect()
}

fn run_cgroups(node: &Node) -> BTreeSet<String> {
    alloc_cgroups(node).iter().flat_map(Cgroup::children).map(|run| format!("{run:?}")).collect()
}
