//! The kernel, which keeps every run until a reboot, and the supervisor, which may be lost.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{Exit, Finish, Outcome, Process, RunStatus, Witness};

use crate::agent::Notice;
use crate::sim::{Event, Sim};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunId {
    pub alloc: AllocId,
    pub task: TaskName,
    pub number: u32,
}

impl fmt::Debug for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}.{}", self.alloc.short(), self.task, self.number)
    }
}

#[derive(Clone, Debug)]
pub enum Request {
    Connect,
    Start { run: RunId, finite: bool, ports: Vec<u16> },
    Stop(RunId, Duration),
    Acknowledge(RunId),
}

#[derive(Debug)]
pub enum Fate {
    Exec,
    /// Of its own accord.
    Exit(Exit),
    /// On its stop signal.
    Obey(Exit),
    KillDeadline,
    Emptied,
}

pub struct Run {
    /// Never reused, so it also names the run across boots.
    pub pid: u32,
    pub status: RunStatus,
    pub ports: Vec<u16>,
    process: Process,
    finite: bool,
    kill_at: Option<Duration>,
}

impl Run {
    pub fn is_alive(&self) -> bool {
        matches!(self.status, RunStatus::Running(_))
    }

    pub fn is_populated(&self) -> bool {
        !matches!(self.status, RunStatus::Ended(_))
    }
}

#[derive(Default)]
pub struct Machine {
    pub boot: u32,
    pub booted: Duration,
    pub runs: BTreeMap<RunId, Run>,
    pub supervised: bool,
    /// The supervisor has an agent to tell.
    pub connected: bool,
    /// Without it, an exit that no supervisor sees is unknown.
    bpf: bool,
    last_pid: u32,
}

impl Machine {
    pub fn new(bpf: bool) -> Self {
        Self { bpf, supervised: true, ..Self::default() }
    }
}

impl Sim {
    pub fn serve(&mut self, request: Request) {
        match request {
            _ if !self.machine.supervised => {}
            Request::Connect => {
                self.machine.connected = true;
                let runs = self.machine.runs.iter().map(|(id, run)| (id.clone(), run.status.clone()));
                self.in_order(Event::Notice(Notice::Connected(runs.collect())));
            }
            Request::Start { run, finite, ports } => {
                if !self.machine.runs.contains_key(&run) {
                    self.spawn(&run, finite, ports);
                }
                self.report(&run);
            }
            Request::Stop(id, timeout) => self.stop(&id, timeout),
            Request::Acknowledge(id) => {
                if let Some(RunStatus::Ended(finish)) =
                    self.machine.runs.get(&id).map(|run| run.status.clone())
                {
                    self.judge_acknowledgement(&id, &finish);
                    self.machine.runs.remove(&id);
                }
            }
        }
    }

    fn spawn(&mut self, id: &RunId, finite: bool, ports: Vec<u16>) {
        self.judge_spawn(id, &ports);
        self.machine.last_pid += 1;
        let pid = self.machine.last_pid;
        let process = Process { pid, started: self.now().wall };
        let run = Run { pid, status: RunStatus::Starting, ports, process, finite, kill_at: None };
        self.machine.runs.insert(id.clone(), run);
        // With bad luck twice over, its filesystem hangs for good.
        if !(self.unlucky() && self.one_in(4)) {
            let delay = self.latency(90);
            self.after(delay, Event::Run(pid, Fate::Exec));
        }
    }

    fn stop(&mut self, id: &RunId, timeout: Duration) {
        let Some(run) = self.machine.runs.get_mut(id) else { return self.report(id) };
        let (pid, earlier, at) = (run.pid, run.kill_at, self.clock + timeout);
        run.kill_at = Some(earlier.map_or(at, |earlier| earlier.min(at)));
        self.after(timeout, Event::Run(pid, Fate::KillDeadline));
        if earlier.is_none() && !self.one_in(4) {
            let exits = [
                Exit::Code(0, Witness::Wait),
                Exit::Code(123, Witness::Wait),
                Exit::Signal(2, Witness::Wait),
            ];
            let (delay, exit) = (self.latency(20), exits[self.random.usize(..3)].clone());
            self.after(delay, Event::Run(pid, Fate::Obey(exit)));
        }
    }

    pub fn befall(&mut self, pid: u32, fate: Fate) {
        let Some((id, run)) = self.machine.runs.iter().find(|(_, run)| run.pid == pid) else { return };
        let id = id.clone();
        match (fate, run.status.clone()) {
            (Fate::Exec, RunStatus::Starting) => self.exec(&id),
            (Fate::Exit(exit), RunStatus::Running(_)) => self.exit(&id, exit, true),
            (Fate::Obey(exit), RunStatus::Running(_)) => self.exit(&id, exit, false),
            (Fate::KillDeadline, _) if self.machine.supervised => self.kill(&id),
            (Fate::Emptied, RunStatus::Emptying(finish)) => self.set_status(&id, RunStatus::Ended(finish)),
            _ => {}
        }
    }

    fn exec(&mut self, id: &RunId) {
        if self.unlucky() && self.one_in(3) {
            return self.end(id, Outcome::Failed("no such program".into()));
        }
        let Run { pid, process, finite, .. } = self.machine.runs[id];
        self.note_exec(id);
        self.set_status(id, RunStatus::Running(process));
        let crashes = self.unlucky();
        if finite || crashes {
            let lifetime = if self.one_in(3) { self.latency(1) } else { self.up_to(15) };
            self.after(lifetime, Event::Run(pid, Fate::Exit(Exit::Code(crashes.into(), Witness::Wait))));
        }
    }

    pub fn kill(&mut self, id: &RunId) {
        self.exit(id, Exit::Signal(9, Witness::Wait), false);
    }

    pub fn exit(&mut self, id: &RunId, exit: Exit, unprompted: bool) {
        let Some(run) = self.machine.runs.get(id) else { return };
        if matches!(run.status, RunStatus::Starting | RunStatus::Running(_)) {
            let witnessed = self.machine.supervised || self.machine.bpf;
            let exit = if witnessed { exit } else { Exit::Unknown("nobody saw it".into()) };
            self.note_exit(id, &exit, unprompted);
            self.end(id, Outcome::Exited(exit));
        }
    }

    fn end(&mut self, id: &RunId, outcome: Outcome) {
        let Run { pid, process, .. } = self.machine.runs[id];
        let log_gap = !self.machine.supervised;
        let finish =
            Finish { oom_killed: false, process: Some(process), time: self.now().wall, outcome, log_gap };
        if self.random.bool() {
            return self.set_status(id, RunStatus::Ended(finish));
        }
        // It has left a daemon behind, which may be stuck in the kernel.
        self.set_status(id, RunStatus::Emptying(finish));
        let delay = self.latency(120);
        self.after(delay, Event::Run(pid, Fate::Emptied));
    }

    fn set_status(&mut self, id: &RunId, status: RunStatus) {
        self.machine.runs.entry(id.clone()).and_modify(|run| run.status = status);
        self.report(id);
    }

    pub fn report(&mut self, id: &RunId) {
        let status = self.machine.runs.get(id).map_or(RunStatus::Absent, |run| run.status.clone());
        for _ in 0..usize::from(self.machine.connected) * (1 + usize::from(self.unlucky())) {
            self.in_order(Event::Notice(Notice::Run(id.clone(), status.clone())));
        }
    }

    /// Killed or frozen. The agent notices within seconds, but a successor may be slow to come.
    pub fn lose_supervisor(&mut self) {
        if !std::mem::take(&mut self.machine.supervised) {
            return;
        }
        self.queue.retain(|_, event| !matches!(event, Event::Request(_)));
        if std::mem::take(&mut self.machine.connected) {
            self.in_order(Event::Notice(Notice::Disconnected));
        }
        let launching = self.machine.runs.iter().filter(|(_, run)| run.status == RunStatus::Starting);
        for id in launching.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            if self.random.bool() {
                self.end(&id, Outcome::NeverRan);
            }
        }
        let delay = if self.one_in(6) { self.up_to(100) } else { self.up_to(4) };
        self.after(delay, Event::StartSupervisor);
    }

    pub fn start_supervisor(&mut self) {
        self.machine.supervised = true;
        let overdue =
            self.machine.runs.iter().filter(|(_, run)| run.kill_at.is_some_and(|at| at <= self.clock));
        overdue.map(|(id, _)| id.clone()).collect::<Vec<_>>().iter().for_each(|id| self.kill(id));
        if self.agent.exists() {
            self.in_order(Event::Request(Request::Connect));
        }
    }
}
