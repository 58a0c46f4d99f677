//! The kernel: the processes of one boot, whoever started them and whoever watches.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use taskward_model::ids::{AllocId, TaskName};
use taskward_runtime::naming;
use taskward_supervisor::protocol::{Exit, Outcome, RunId, RunState, Started, Witness};

use super::sim::{Event, Sim};

/// A [`RunId`] in the model's terms.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunKey {
    pub alloc: AllocId,
    pub task: TaskName,
    pub number: u32,
}

impl RunKey {
    pub fn of(run: &RunId) -> Self {
        let (alloc, task) = naming::parse_task(&run.task).unwrap();
        Self { alloc, task, number: run.number }
    }

    pub fn id(&self) -> RunId {
        naming::run(self.alloc, &self.task, self.number)
    }
}

impl fmt::Debug for RunKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}.{}", self.alloc.short(), self.task, self.number)
    }
}

#[derive(Debug)]
pub enum Fate {
    Exec,
    /// Of its own accord.
    Exit(Exit),
    /// On its stop signal.
    Obey(Exit),
    Emptied,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Life {
    Forked,
    Running,
    /// The main process is gone, and has left a daemon that may be stuck in the kernel.
    Emptying,
}

/// A run's cgroup, for as long as it has a process.
pub struct Process {
    /// Never reused, even across boots.
    pub pid: u32,
    pub started: Started,
    pub life: Life,
    pub ports: Vec<u16>,
}

#[derive(Default)]
pub struct Machine {
    pub boot: u32,
    pub booted: Duration,
    pub processes: BTreeMap<RunKey, Process>,
    /// The port guard's map.
    pub guarded: BTreeMap<u16, Vec<(IpAddr, Option<AllocId>)>>,
    /// Without it there is no guard, and an exit that no supervisor sees is unknown.
    pub has_bpf: bool,
    last_pid: u32,
}

impl Machine {
    pub fn new(has_bpf: bool) -> Self {
        Self { has_bpf, ..Self::default() }
    }

    pub fn is_running(&self, run: &RunKey) -> bool {
        self.processes.get(run).is_some_and(|process| process.life == Life::Running)
    }
}

impl Sim {
    pub fn fork(&mut self, run: &RunKey, ports: Vec<u16>) -> u32 {
        self.judge_spawn(run, &ports);
        self.machine.last_pid += 1;
        let pid = self.machine.last_pid;
        let started = Started { pid: Some(pid), unix_nanos: self.now().wall };
        self.machine.processes.insert(run.clone(), Process { pid, started, life: Life::Forked, ports });
        pid
    }

    pub fn on_fate(&mut self, pid: u32, fate: Fate) {
        let Some((run, process)) = self.machine.processes.iter().find(|(_, it)| it.pid == pid) else {
            return;
        };
        let run = run.clone();
        match (fate, process.life) {
            (Fate::Exec, Life::Forked) if self.unlucky() && self.one_in(3) => {
                self.end(&run, Outcome::Failed("no such program".into()));
            }
            (Fate::Exec, Life::Forked) => self.exec(&run),
            (Fate::Exit(exit), Life::Running) => self.exit(&run, exit, true),
            (Fate::Obey(exit), Life::Running) => self.exit(&run, exit, false),
            (Fate::Emptied, Life::Emptying) => self.empty(&run),
            _ => {}
        }
    }

    pub fn exec(&mut self, run: &RunKey) {
        let process = self.machine.processes.get_mut(run).unwrap();
        process.life = Life::Running;
        let (pid, started) = (process.pid, process.started);
        self.note_exec(run);
        self.watch(run, |_| RunState::Running(started));
        let crashes = self.unlucky();
        if crashes || self.ledger.ends_by_itself(run) {
            let lifetime = if self.one_in(3) { self.latency(1) } else { self.up_to(15) };
            self.after(lifetime, Event::Process(pid, Fate::Exit(Exit::Code(crashes.into()))));
        }
    }

    /// Most programs obey.
    pub fn send_stop_signal(&mut self, run: &RunKey) {
        let Some(pid) = self.machine.processes.get(run).map(|process| process.pid) else { return };
        if !self.one_in(4) {
            let exit = [Exit::Code(0), Exit::Code(123), Exit::Signal(2)][self.random.usize(..3)];
            let delay = self.latency(20);
            self.after(delay, Event::Process(pid, Fate::Obey(exit)));
        }
    }

    pub fn kill(&mut self, run: &RunKey) {
        self.exit(run, Exit::Signal(9), false);
    }

    pub fn exit(&mut self, run: &RunKey, exit: Exit, unprompted: bool) {
        if self.machine.processes.get(run).is_some_and(|process| process.life != Life::Emptying) {
            let is_seen = self.supervisor.is_alive || self.machine.has_bpf;
            let driver_knows = self.driver.note_exit(self.machine.boot, run, exit, self.now().wall);
            self.note_exit(run, (is_seen || driver_knows).then_some(exit), unprompted);
            let unknown = || Outcome::Unknown("nobody saw it".into());
            let witness = if self.machine.has_bpf { Witness::Slot } else { Witness::Wait };
            self.end(run, if is_seen { Outcome::Exited(exit, witness) } else { unknown() });
        }
    }

    pub fn end(&mut self, run: &RunKey, outcome: Outcome) {
        let (end, is_watched) = (self.end_now(outcome), self.supervisor.watches(run));
        let process = self.machine.processes.get_mut(run).unwrap();
        process.life = Life::Emptying;
        let (pid, started) = (process.pid, Some(process.started));
        if is_watched && self.random.bool() {
            self.watch(run, |_| RunState::Emptying(started, end));
            let delay = self.latency(120);
            self.after(delay, Event::Process(pid, Fate::Emptied));
        } else {
            self.machine.processes.remove(run);
            self.watch(run, |_| RunState::Ended(started, end));
        }
    }

    fn empty(&mut self, run: &RunKey) {
        self.machine.processes.remove(run);
        self.watch(run, |state| match state {
            RunState::Emptying(started, end) => RunState::Ended(started, end),
            other => other,
        });
    }
}
