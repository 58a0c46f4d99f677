//! Handles what the supervisor reports.

use std::collections::{BTreeMap, BTreeSet};

use taskward_causes::OomKill;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{Effect, Exit, Finish, Input, Outcome, Process, RunStatus, Witness};
use taskward_runtime::driver::Detachment;
use taskward_runtime::metrics::METRICS;
use taskward_runtime::naming;
use taskward_supervisor::protocol::{self, End, Name, Notice, Request, RunId, RunState, Started, TaskId};

use super::Reconciler;
use crate::message::SupervisorEvent;

#[derive(Default)]
pub struct SupervisorView {
    pub is_connected: bool,
    /// The runs that the supervisor has, or has been asked to start.
    pub runs: BTreeSet<RunId>,
}

impl Reconciler {
    pub(super) fn on_supervisor(&mut self, event: SupervisorEvent) {
        match event {
            SupervisorEvent::Connected(runs, groups) => self.on_connected(runs, &groups),
            SupervisorEvent::Disconnected => self.supervisor.is_connected = false,
            SupervisorEvent::Notice(Notice::Run(run, state)) => self.on_run(&run, state),
            SupervisorEvent::Notice(Notice::LogTrouble { task, dropped_bytes, cause }) => {
                self.lost_output(&task, dropped_bytes, cause)
            }
            SupervisorEvent::Notice(Notice::Detached { run, was_attached }) => self
                .recover_output(&run, if was_attached { Detachment::Cut } else { Detachment::NeverAttached }),
            SupervisorEvent::Notice(Notice::OomKills(run, kills)) => self.on_oom_kills(&run, kills),
            SupervisorEvent::Notice(Notice::Warning(warning)) => tracing::warn!("supervisor: {warning}"),
            SupervisorEvent::Notice(Notice::Hello { .. } | Notice::Synced { .. } | Notice::Pong) => {}
        }
    }

    fn lost_output(&mut self, task: &TaskId, bytes: u64, cause: String) {
        METRICS.log_bytes_dropped.inc_by(bytes);
        if let Some((id, task)) = naming::parse_task(task) {
            self.step(id, Input::LogTrouble(task, cause));
        }
    }

    fn on_oom_kills(&mut self, run: &RunId, kills: Vec<OomKill>) {
        let (now, since_boot) = (self.clock.now().wall, self.clock.since_boot());
        let age =
            |kill: &OomKill| kill.time.map_or(0, |time| since_boot.saturating_sub(time).as_nanos() as i64);
        if let Some((id, task)) = naming::parse_task(&run.task) {
            let kills = kills.into_iter().map(|kill| (now - age(&kill), kill)).collect();
            self.step(id, Input::OomKills(task, run.number, kills));
        }
    }

    /// Converts the supervisor's state of a run into the status to give to the lifecycle.
    fn review(&mut self, id: AllocId, task: &TaskName, run: &RunId, state: RunState) -> RunStatus {
        match state {
            RunState::Reserved => self.start_external(id, task, run),
            RunState::Running(_) => self.cpusets.admit(run),
            _ => {}
        }
        let status = status(state);
        self.time_start(id, task, run.number, &status);
        if self.is_external(id, task) { self.review_external(id, task, run, status) } else { status }
    }

    /// Applies the supervisor's full state. Any run that we expect and that is not in `runs` is absent.
    pub(super) fn resynchronise(&mut self, runs: Vec<(RunId, RunState)>, groups: &[Name]) {
        (self.supervisor.is_connected, self.recovered) = (true, self.clock.now().instant);
        self.supervisor.runs = runs.iter().map(|(run, _)| run.clone()).collect();
        let live = self.allocs.keys().copied().filter(|&id| !self.has_ended(id));
        let mut found: BTreeMap<AllocId, Vec<_>> = live.map(|id| (id, Vec::new())).collect();
        for (run, state) in runs {
            match naming::parse_task(&run.task).filter(|(id, _)| found.contains_key(id)) {
                Some((id, task)) => {
                    let status = self.review(id, &task, &run, state);
                    found.entry(id).or_default().push((task, run.number, status));
                }
                None => self.on_run(&run, state),
            }
        }
        for (id, mut runs) in found {
            self.add_unconcluded_runs(id, &mut runs);
            // An allocation that is still running continues without waiting for the servers to confirm it.
            if runs.iter().any(|(.., status)| matches!(status, RunStatus::Running(_))) {
                self.server_sync.unconfirmed.remove(&id);
            }
            self.step(id, Input::Reconnected(runs));
        }
        for id in groups.iter().filter_map(|group| group.as_str().parse().ok()) {
            if self.has_ended(id) {
                self.defer(id, Effect::Release, false);
            }
        }
    }

    fn on_run(&mut self, run: &RunId, state: RunState) {
        let known = naming::parse_task(&run.task).filter(|(id, _)| self.allocs.contains_key(id));
        let Some((id, task)) = known else { return self.on_unknown_run(run, &state) };
        let status = self.review(id, &task, run, state);
        self.step(id, Input::Run(task, run.number, status));
    }

    /// A missing record is our failure, and no reason to stop someone's task.
    fn on_unknown_run(&mut self, run: &RunId, state: &RunState) {
        match state {
            RunState::Running(started) => {
                tracing::warn!(
                    run = run.cgroup(),
                    pid = started.pid,
                    "the store knows nothing of this run; leaving it alone"
                );
            }
            RunState::Ended(_, end) => {
                tracing::warn!(run = run.cgroup(), outcome = ?end.outcome, "a run that the store knows nothing of has ended");
                self.supervisor.runs.remove(run);
                self.send(Request::Acknowledge(run.clone()));
                self.send(Request::Release(run.task.group.clone()));
            }
            RunState::Absent | RunState::Reserved | RunState::Starting | RunState::Emptying(..) => {}
        }
    }
}

pub(super) fn status(state: RunState) -> RunStatus {
    match state {
        RunState::Absent => RunStatus::Absent,
        RunState::Reserved | RunState::Starting => RunStatus::Starting,
        RunState::Running(started) => RunStatus::Running(process(started)),
        RunState::Emptying(started, end) => RunStatus::Emptying(finish(started, end)),
        RunState::Ended(started, end) => RunStatus::Ended(finish(started, end)),
    }
}

fn process(started: Started) -> Process {
    Process { pid: started.pid, started: started.unix_nanos }
}

fn finish(started: Option<Started>, end: End) -> Finish {
    let outcome = match end.outcome {
        protocol::Outcome::Exited(exit, witness) => {
            let witness = match witness {
                protocol::Witness::Wait => Witness::Wait,
                protocol::Witness::Slot => Witness::Slot,
                protocol::Witness::Pidfd => Witness::Pidfd,
                protocol::Witness::Zombie => Witness::Zombie,
            };
            Outcome::Exited(match exit {
                protocol::Exit::Code(code) => Exit::Code(code, witness),
                protocol::Exit::Signal(signal) => Exit::Signal(signal, witness),
                protocol::Exit::OutOfMemory => Exit::OutOfMemory(witness),
            })
        }
        protocol::Outcome::Unknown(reason) => Outcome::Exited(Exit::Unknown(reason)),
        protocol::Outcome::Failed(cause) => Outcome::Failed(cause),
        protocol::Outcome::Hindered(cause) => Outcome::Hindered(cause),
        protocol::Outcome::NeverRan => Outcome::NeverRan,
    };
    Finish {
        process: started.map(process),
        time: end.unix_nanos,
        outcome,
        log_gap: end.pipes_unheld,
        oom_killed: end.oom_killed,
        causes: end.causes,
    }
}
