//! The supervisor, which may be lost. Its records of runs last until a reboot, and its journal of ends may last longer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use taskward_supervisor::protocol::{End, ExternalProcess, Name, Notice, Outcome, Request, RunState};

use super::machine::{Fate, Life, RunKey};
use super::sim::{Event, Sim};
use crate::message::SupervisorEvent;

#[derive(Default)]
pub struct Supervisor {
    pub is_alive: bool,
    /// It has an agent to tell.
    pub is_connected: bool,
    pub runs: BTreeMap<RunKey, RunState>,
    /// Those that have had a run, and have not been released.
    pub groups: BTreeSet<Name>,
    /// The runs that are being stopped.
    kill_at: BTreeMap<RunKey, Duration>,
}

impl Supervisor {
    /// A reserved run's process is not watched until it has been attached.
    pub fn watches(&self, run: &RunKey) -> bool {
        matches!(self.runs.get(run), Some(RunState::Starting | RunState::Running(_) | RunState::Emptying(..)))
    }

    /// Only ends that had reached the journal are left.
    pub fn reboot(&mut self, random: &mut fastrand::Rng) {
        self.runs.retain(|_, state| matches!(state, RunState::Ended(..)) && random.bool());
        *self = Self { runs: std::mem::take(&mut self.runs), ..Self::default() };
    }
}

impl Sim {
    pub fn connect(&mut self) {
        if self.supervisor.is_alive && !std::mem::replace(&mut self.supervisor.is_connected, true) {
            let runs = self.supervisor.runs.iter().map(|(run, state)| (run.id(), state.clone())).collect();
            let groups = self.supervisor.groups.iter().cloned().collect();
            self.in_order(Event::Supervisor(SupervisorEvent::Connected(runs, groups)));
        }
    }

    pub fn serve(&mut self, request: Request) {
        match request {
            _ if !self.supervisor.is_alive => {}
            Request::Start(run, launch) => {
                let run = RunKey::of(&run);
                if self.create(&run, RunState::Starting) {
                    self.launch(&run, launch.arguments.iter().flat_map(|port| port.parse()).collect());
                }
            }
            Request::Reserve(run, ..) => _ = self.create(&RunKey::of(&run), RunState::Reserved),
            Request::Attach(run, process) => self.attach(&RunKey::of(&run), process),
            Request::Abandon(run, outcome) => self.end_reserved(&RunKey::of(&run), outcome),
            Request::Stop { run, timeout, .. } => self.stop(&RunKey::of(&run), timeout),
            Request::Acknowledge(run) => {
                let run = RunKey::of(&run);
                if let Some(RunState::Ended(..)) = self.supervisor.runs.get(&run) {
                    self.judge_forgetting(&run);
                    self.supervisor.runs.remove(&run);
                    self.supervisor.kill_at.remove(&run);
                }
            }
            Request::Release(group) => {
                if self.supervisor.runs.keys().all(|run| run.id().task.group != group) {
                    self.supervisor.groups.remove(&group);
                }
            }
            Request::Ping => {}
        }
    }

    /// Returns whether it is new.
    fn create(&mut self, run: &RunKey, state: RunState) -> bool {
        let is_new = !self.supervisor.runs.contains_key(run);
        self.supervisor.runs.entry(run.clone()).or_insert(state);
        self.supervisor.groups.insert(run.id().task.group);
        self.report(run);
        is_new
    }

    fn launch(&mut self, run: &RunKey, ports: Vec<u16>) {
        let pid = self.fork(run, ports);
        // With bad luck twice over, its filesystem hangs for good.
        if !self.hangs(run.alloc) {
            let delay = self.latency(90);
            self.after(delay, Event::Process(pid, Fate::Exec));
        }
    }

    fn attach(&mut self, run: &RunKey, ExternalProcess { started, .. }: ExternalProcess) {
        if self.supervisor.runs.get(run) == Some(&RunState::Reserved) {
            let gone = self.end_now(Outcome::Unknown("it ended before it could be watched".into()));
            let is_running = self.machine.is_running(run);
            let state =
                if is_running { RunState::Running(started) } else { RunState::Ended(Some(started), gone) };
            self.supervisor.runs.insert(run.clone(), state);
            if self.supervisor.kill_at.contains_key(run) {
                self.send_stop_signal(run);
            }
        }
        self.report(run);
    }

    fn end_reserved(&mut self, run: &RunKey, outcome: Outcome) {
        if self.supervisor.runs.get(run) == Some(&RunState::Reserved) {
            self.supervisor.runs.insert(run.clone(), RunState::Ended(None, self.end_now(outcome)));
        }
        self.report(run);
    }

    fn stop(&mut self, run: &RunKey, timeout: Duration) {
        if !self.supervisor.runs.contains_key(run) {
            return self.report(run);
        }
        let (earlier, at) = (self.supervisor.kill_at.get(run).copied(), self.clock + timeout);
        self.supervisor.kill_at.insert(run.clone(), earlier.map_or(at, |earlier| earlier.min(at)));
        self.after(timeout, Event::KillDeadline);
        if earlier.is_none() && self.supervisor.watches(run) {
            self.send_stop_signal(run);
        }
    }

    pub fn enforce_deadlines(&mut self) {
        let is_due = |at: &Duration| self.supervisor.is_alive && *at <= self.clock;
        let overdue = self.supervisor.kill_at.iter().filter(|(_, at)| is_due(at));
        for run in overdue.map(|(run, _)| run.clone()).collect::<Vec<_>>() {
            match self.supervisor.runs[&run] {
                RunState::Reserved => {
                    self.end_reserved(&run, Outcome::Unknown("nobody said whether it started".into()))
                }
                RunState::Ended(..) => {}
                _ => self.kill(&run),
            }
        }
    }

    pub fn end_now(&self, outcome: Outcome) -> End {
        End {
            outcome,
            unix_nanos: self.now().wall,
            pipes_unheld: !self.supervisor.is_alive,
            oom_killed: false,
            causes: Box::default(),
        }
    }

    /// Changes the state of a run whose process is being watched.
    pub fn watch(&mut self, run: &RunKey, next: impl FnOnce(RunState) -> RunState) {
        if self.supervisor.watches(run) {
            let state = next(self.supervisor.runs[run].clone());
            self.supervisor.runs.insert(run.clone(), state);
            self.report(run);
        }
    }

    /// With bad luck, twice.
    pub fn report(&mut self, run: &RunKey) {
        let state = self.supervisor.runs.get(run).cloned().unwrap_or(RunState::Absent);
        for _ in 0..usize::from(self.supervisor.is_connected) * (1 + usize::from(self.unlucky())) {
            self.in_order(Event::Supervisor(SupervisorEvent::Notice(Notice::Run(run.id(), state.clone()))));
        }
    }

    /// Killed or frozen. The agent notices within seconds, but a successor may be slow to come.
    pub fn lose_supervisor(&mut self) {
        if !std::mem::take(&mut self.supervisor.is_alive) {
            return;
        }
        self.queue.retain(|_, event| !matches!(event, Event::Request(_)));
        if std::mem::take(&mut self.supervisor.is_connected) {
            self.in_order(Event::Supervisor(SupervisorEvent::Disconnected));
        }
        let forked = self.machine.processes.iter().filter(|(_, process)| process.life == Life::Forked);
        for run in forked.map(|(run, _)| run.clone()).collect::<Vec<_>>() {
            if self.random.bool() {
                self.end(&run, Outcome::NeverRan);
            }
        }
        let delay = if self.one_in(6) { self.up_to(100) } else { self.up_to(4) };
        self.after(delay, Event::StartSupervisor);
    }

    pub fn start_supervisor(&mut self) {
        self.supervisor.is_alive = true;
        self.enforce_deadlines();
        if self.agent.is_some() {
            self.after(Duration::from_millis(1), Event::Connect);
        }
    }
}
