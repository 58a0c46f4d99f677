//! Handles a task's runs: their starts, their ends, and what follows an end.

use std::time::Duration;

use super::diagnosis::{Circumstances, diagnose};
use super::restart::{Attempts, Decision};
use super::task::{Ending, Stepper};
use super::{
    Answers, Effect, EventKind, Exit, Finding, Finish, Outcome, Phase, Process, Questions, RunStatus,
    StopCause,
};
use crate::ids::TaskName;
use crate::job::{Hook, Signal};
use crate::time::Wall;

const FULL_DISK: &str =
    "It was stopped because its group exceeded its ephemeral_disk size, and the disk was about to be full";

impl Stepper<'_> {
    /// Applies the supervisor's report about a run.
    pub fn observe(&mut self, run: u32, status: RunStatus) {
        // A service's restart does not wait for the store, so the kernel may be ahead of it.
        if run > self.state.run && status != RunStatus::Absent && !self.state.is_dead() {
            self.conclude(true);
            self.begin_run(run);
        }
        if run != self.state.run || !self.state.has_open_run() {
            let task = self.name.clone();
            self.effects.extend(match status {
                RunStatus::Ended(_) => {
                    Some(Effect::Acknowledge { task, run, durable: self.ends_on_success() })
                }
                RunStatus::Starting | RunStatus::Running(_) => Some(Effect::Kill { task, run }),
                RunStatus::Absent | RunStatus::Emptying(_) | RunStatus::Died(_) => None,
            });
            return;
        }

        match status {
            RunStatus::Starting => {}
            RunStatus::Running(process) => self.started(process),
            RunStatus::Emptying(finish) => self.main_is_gone(finish),
            RunStatus::Died(finish) => {
                self.main_is_gone(finish);
                self.explain_early();
            }
            RunStatus::Ended(finish) => {
                self.main_is_gone(finish);
                self.emptied();
            }
            // Only an acknowledgement removes a run, so one that we never saw start never did.
            RunStatus::Absent if self.state.phase == Phase::Starting => match self.world.unconfirmed {
                true => self.enter(Phase::Queued),
                false => self.ask_to_start(),
            },
            RunStatus::Absent => {
                let unknown = || {
                    Outcome::Exited(Exit::Unknown("its cgroup was removed before the exit was read".into()))
                };
                self.main_is_gone(Finish::unwitnessed(
                    self.world.now.wall,
                    self.state.process.map_or(Outcome::NeverRan, |_| unknown()),
                ));
                self.emptied();
            }
        }
    }

    /// Applies the supervisor's full state. Any run that we expect and that is not in `runs` is absent.
    pub fn reconnected(&mut self, runs: &[(TaskName, u32, RunStatus)]) {
        // Do this first, so that an overdue stop is requested before it is forced.
        if let Phase::Stopping { failure, .. } = &self.state.phase {
            self.ask_to_stop(failure.clone());
        }
        let name = self.name;
        let own = || runs.iter().filter(|(task, ..)| task == name);
        own().for_each(|(_, run, status)| self.observe(*run, status.clone()));
        if self.state.has_open_run() && own().all(|(_, run, _)| *run != self.state.run) {
            self.observe(self.state.run, RunStatus::Absent);
        }
    }

    fn started(&mut self, process: Process) {
        if self.state.process.is_none() {
            self.state.process = Some(process);
            self.record_at(process.started, EventKind::Started { pid: process.pid });
        }
        if self.state.phase == Phase::Starting {
            self.enter(Phase::Running);
            self.run_first_scripts();
        }
    }

    fn main_is_gone(&mut self, mut finish: Finish) {
        let stopped = match &self.state.phase {
            Phase::Ending(_) => return self.amend(finish),
            Phase::Stopping { failure: Some(failure), .. } => {
                if self.is_our_doing(&finish) {
                    finish.outcome = Outcome::Hindered(failure.clone());
                }
                false
            }
            phase => matches!(phase, Phase::Delaying { .. } | Phase::Stopping { .. }),
        };
        if let (Some(process), Outcome::Exited(_)) = (finish.process, &finish.outcome) {
            self.started(process);
        }
        let likely_cause = self.recent_collision();
        let is_forced = matches!(self.state.phase, Phase::Stopping { is_forced: true, .. });
        let ending = Ending {
            finish,
            stopped,
            emptied: false,
            likely_cause,
            is_forced,
            findings: None,
            is_investigated: false,
            is_early: false,
            is_announced: false,
            is_of_earlier_boot: false,
        };
        self.enter(Phase::Ending(Box::new(ending)));
    }

    /// Whether a start that we gave up on ended for that reason. It may have run, and even finished, before we heard
    /// that it had started.
    fn is_our_doing(&self, finish: &Finish) -> bool {
        match finish.outcome {
            Outcome::Exited(Exit::Signal(signal, _)) => {
                [Signal::KILL, self.spec.kill_signal].contains(&Signal(signal))
            }
            Outcome::Exited(Exit::Unknown(_)) => finish.process.is_none(),
            Outcome::Exited(_) => false,
            _ => true,
        }
    }

    /// A driver that started the process may know more of its end than the kernel kept.
    fn amend(&mut self, finish: Finish) {
        let is_our_doing = self.is_our_doing(&finish);
        let Phase::Ending(ending) = &mut self.state.phase else { return };
        let is_news = |known: &Finish| {
            (&known.outcome, known.oom_killed, &known.causes)
                != (&finish.outcome, finish.oom_killed, &finish.causes)
        };
        let is_unknown = |finish: &Finish| matches!(finish.outcome, Outcome::Exited(Exit::Unknown(_)));
        // A driver that does not know the exit either may know why not.
        let is_a_reason = is_unknown(&ending.finish)
            && !ending.is_of_earlier_boot
            && finish.process.is_some()
            && finish.process == ending.finish.process;
        let says_more = !is_unknown(&finish) || is_a_reason;
        let may_change = match ending.finish.outcome {
            Outcome::Exited(_) => true,
            Outcome::Hindered(_) => !is_our_doing,
            Outcome::Failed(_) | Outcome::NeverRan => false,
        };
        if !ending.emptied && !ending.is_announced && may_change && says_more && is_news(&ending.finish) {
            ending.finish = finish;
            self.save();
        }
    }

    /// A driver's daemon may take long to clean up, and a death is shown without waiting for that.
    fn explain_early(&mut self) {
        if let Phase::Ending(ending) = &mut self.state.phase
            && !ending.stopped
            && !ending.is_announced
            && (ending.is_early || !ending.emptied)
        {
            ending.is_early = true;
            self.explain();
        }
    }

    fn emptied(&mut self) {
        let Phase::Ending(ending) = &mut self.state.phase else { return };
        (ending.emptied, ending.is_early) = (true, false);
        if ending.is_announced { self.conclude(false) } else { self.explain() }
    }

    /// Finds the causes of the exit, and then concludes the run.
    fn explain(&mut self) {
        let Phase::Ending(ending) = &self.state.phase else { return };
        let is_new = ending.findings.is_none();
        let findings = ending
            .findings
            .clone()
            .unwrap_or_else(|| self.diagnose(&ending.finish, ending.stopped, ending.is_forced));
        let Phase::Ending(ending) = &mut self.state.phase else { return };
        // An investigation is repeated until it is answered, since the agent that began it may have died.
        let questions = Questions::about(&findings).filter(|_| is_new || ending.is_investigated);
        (ending.emptied, ending.findings, ending.is_investigated) =
            (true, Some(findings), questions.is_some());
        self.state.since = self.world.now;
        self.effects.push(Effect::Save);
        match questions {
            Some(questions) => self.effects.push(Effect::Investigate {
                task: self.name.clone(),
                run: self.state.run,
                questions,
            }),
            None => self.inspect(),
        }
    }

    fn diagnose(&self, finish: &Finish, is_stopping: bool, is_forced: bool) -> Vec<Finding> {
        let Outcome::Exited(exit) = &finish.outcome else { return Vec::new() };
        let (is_service, kill_signal, kill_timeout) =
            (!self.ends_on_success(), self.spec.kill_signal, self.kill_timeout());
        let mut findings = diagnose(
            exit,
            finish,
            &Circumstances {
                is_stopping,
                is_forced,
                is_service,
                is_jvm: self.spec.driver.is(crate::job::DriverName::Java),
                kill_signal,
                kill_timeout,
            },
        );
        if let Some(Finding::OutOfMemory(kill)) = findings.first_mut() {
            *kill = self.against_own_limit(kill);
        }
        findings
    }

    pub fn investigated(&mut self, run: u32, answers: &Answers) {
        if let Phase::Ending(ending) = &mut self.state.phase
            && run == self.state.run
            && std::mem::take(&mut ending.is_investigated)
        {
            answers.complete(ending.findings.as_deref_mut().unwrap_or_default());
            self.save();
            self.inspect();
        }
    }

    fn inspect(&mut self) {
        match &self.state.phase {
            Phase::Ending(ending)
                if !ending.stopped && matches!(ending.finish.outcome, Outcome::Exited(_)) =>
            {
                self.effects.push(Effect::Inspect)
            }
            _ => self.conclude(false),
        }
    }

    /// An inspection covers the whole allocation, so it may be one that a sibling has asked for.
    pub fn inspected(&mut self) {
        if !matches!(&self.state.phase, Phase::Ending(ending) if ending.is_investigated) {
            self.conclude(false);
        }
    }

    /// Concludes a run that is over, and decides what follows it.
    /// If a later run exists, an earlier agent has already decided what follows.
    pub fn conclude(&mut self, superseded: bool) {
        let Phase::Ending(ending) = &self.state.phase else { return };
        if !ending.emptied {
            return;
        }
        let (finish, stopped, ending) = (ending.finish.clone(), ending.stopped, (**ending).clone());
        let done =
            matches!(&finish.outcome, Outcome::Exited(exit) if exit.is_success() && self.ends_on_success());
        let unexpected = !stopped && !done;
        if !ending.is_announced {
            self.announce_end(ending, unexpected);
        }
        if let Phase::Ending(ending) = &mut self.state.phase
            && ending.is_early
            && !superseded
        {
            (ending.emptied, ending.is_investigated, ending.is_announced) = (false, false, true);
            return self.save();
        }
        let (task, run) = (self.name.clone(), self.state.run);
        self.effects.push(Effect::Acknowledge { task, run, durable: self.ends_on_success() });
        self.state.collisions.clear();

        match finish.outcome {
            _ if superseded => self.restart(Duration::ZERO, "an earlier agent decided so".into()),
            _ if stopped && let Some(stop_cause) = self.state.stop_cause.filter(|_| self.halt.is_none()) => {
                match stop_cause {
                    StopCause::FailingCheck => self.apply_restart_policy(finish.time),
                    StopCause::FailedScript => self.give_up("Its change script failed".into(), finish.time),
                    StopCause::FullDisk => self.give_up(FULL_DISK.into(), finish.time),
                    StopCause::Shutdown if finish.outcome == Outcome::NeverRan => self.enter(Phase::Queued),
                    StopCause::Shutdown if done => self.die(false, finish.time),
                    StopCause::Shutdown if self.ends_on_success() => self.apply_restart_policy(finish.time),
                    StopCause::Shutdown => self.restart(Duration::ZERO, "the machine was shut down".into()),
                }
            }
            _ if stopped && self.state.restart_requested => {
                self.restart(Duration::ZERO, "it was asked for".into())
            }
            _ if stopped => {
                self.record(EventKind::Killed);
                self.die(false, finish.time);
            }
            Outcome::NeverRan => self.enter(Phase::Queued),
            Outcome::Failed(_) => self.give_up("Starting again would fail the same way".into(), finish.time),
            Outcome::Hindered(_) => self.apply_restart_policy(finish.time),
            Outcome::Exited(_) if unexpected => self.apply_restart_policy(finish.time),
            Outcome::Exited(_) => self.die(false, finish.time),
        }
    }

    fn announce_end(&mut self, Ending { finish, likely_cause, findings, .. }: Ending, unexpected: bool) {
        match &finish.outcome {
            Outcome::Exited(exit) => {
                if finish.log_gap {
                    let text = "The task ended while no Taskward process held its pipes, so its last output may be lost";
                    self.record_at(finish.time, EventKind::LogGap(text.into()));
                }
                let likely_cause = likely_cause.filter(|_| unexpected).map(Box::new);
                let mut findings = findings.unwrap_or_default();
                // A collision on the same port says more than the failed bind does.
                let port = likely_cause.as_ref().map(|collision| collision.address.port());
                findings.retain(
                    |it| !matches!(it, Finding::FailedBind(bind, _) if Some(bind.address.port()) == port),
                );
                self.last_oom_kills(&finish);
                let oom_killed = finish.oom_killed;
                self.record_at(
                    finish.time,
                    EventKind::Terminated { exit: exit.clone(), likely_cause, oom_killed, findings },
                );
            }
            Outcome::Failed(reason) | Outcome::Hindered(reason) => {
                self.record(EventKind::DriverFailure(reason.clone()))
            }
            Outcome::NeverRan => {}
        }
    }

    fn apply_restart_policy(&mut self, ended: Wall) {
        let jitter = fastrand::Rng::with_seed(self.seed ^ u64::from(self.state.run)).f64();
        match self.state.attempts.after_failure(&self.spec.restart, self.world.now.instant, jitter) {
            Decision::GiveUp(reason) => self.give_up(reason, ended),
            Decision::Restart { delay, reason } => self.restart(delay, reason),
        }
    }

    fn give_up(&mut self, reason: String, ended: Wall) {
        self.record(EventKind::NotRestarting(reason));
        self.die(true, ended);
    }

    fn restart(&mut self, delay: Duration, reason: String) {
        if self.halt.is_none() {
            self.record(EventKind::Restarting { reason, delay });
            self.state.restarts += 1;
            self.state.last_restart = Some(self.world.now.wall);
        }
        self.enter(Phase::Backoff { until: self.world.now.instant + delay });
    }

    /// Every process died with the last boot, and every instant saved is from its clock. What
    /// prestart and poststart tasks did may be gone too, so they run again if `mains_return`.
    pub fn rebooted(&mut self, ends: &[(TaskName, u32, RunStatus)], mains_return: bool) {
        self.save();
        self.state.attempts = Attempts::new(self.world.now.instant);
        self.state.collisions.clear();
        // The artifacts may not have reached the disk, so fetch them again.
        self.state.hook_outputs.has_artifacts = false;
        let name = self.name;
        let own = || ends.iter().filter(|(task, ..)| task == name);
        // A service's restart does not wait for the store, so a later run may have begun and ended in the last boot.
        let latest = own().map(|(_, run, _)| *run).fold(self.state.run, u32::max);
        if latest > self.state.run && self.state.has_open_run() {
            self.conclude(true);
            self.begin_run(latest);
        }
        let (finish, is_final) = match own().find(|(_, run, _)| *run == self.state.run) {
            Some((.., RunStatus::Ended(finish))) => (finish.clone(), true),
            Some((.., RunStatus::Emptying(finish))) => (finish.clone(), false),
            _ => (Finish::of_reboot(self.world.now.wall), true),
        };
        let runs_again = mains_return && matches!(self.spec.hook, Hook::Prestart | Hook::Poststart);
        let has_succeeded = matches!(&finish.outcome, Outcome::Exited(exit) if exit.is_success());
        let may_be_done = self.spec.hook == Hook::Poststop && (has_succeeded || !is_final);
        let simply_returns =
            runs_again || self.spec.sidecar || !(self.kind.runs_to_completion() || may_be_done);
        match self.state.phase {
            Phase::Dead { .. } => {}
            Phase::Queued | Phase::AwaitingPorts | Phase::Backoff { .. } => self.enter(Phase::Queued),
            // A reboot is not the task's fault, so it uses up no restart attempt.
            Phase::Starting | Phase::Running if simply_returns => {
                let findings = self.diagnose(&finish, false, false);
                self.last_oom_kills(&finish);
                if let Finish { outcome: Outcome::Exited(exit), time, oom_killed, .. } = finish {
                    self.record_at(
                        time,
                        EventKind::Terminated { exit, likely_cause: None, oom_killed, findings },
                    );
                }
                self.restart(Duration::ZERO, "the machine was restarted".into());
            }
            Phase::Starting
            | Phase::Running
            | Phase::Delaying { .. }
            | Phase::Stopping { .. }
            | Phase::Ending(_) => {
                self.state.since = self.world.now;
                self.main_is_gone(finish);
                if let Phase::Ending(ending) = &mut self.state.phase {
                    ending.is_of_earlier_boot = true;
                }
                if is_final || runs_again {
                    self.emptied();
                }
                self.conclude(false);
            }
        }
        if !self.state.has_open_run() {
            // No number may be used twice.
            self.state.run = latest;
        }
        if self.state.phase == (Phase::Dead { failed: false }) && runs_again {
            self.state.finished = None;
            self.enter(Phase::Queued);
        }
        if !self.state.is_dead() {
            // Clear the process, so that later tasks wait until this one has started in this boot.
            self.state.process = None;
        }
    }
}
