//! Decides which of the kernel's records explain the end of a run. A record that only may is left out.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use taskward_causes::{Causes, FailedBind, OomKill, Origin, Relation, Sender, SentSignal, Stop};

use super::{Exit, Finish, Witness};
use crate::job::Signal;
use crate::ports::Party;

/// The least time that a task is taken to need after a request to stop. systemd allows a service as much.
const TIME_TO_STOP: Duration = Duration::from_secs(90);
/// How long a task may take to act on another signal, or on the end of a child.
const TIME_TO_REACT: Duration = Duration::from_secs(5);
/// How long a program may take to give up after a failed bind.
const TIME_TO_GIVE_UP: Duration = Duration::from_secs(10);
const AT_ONCE: Duration = Duration::from_secs(1);

/// The kind of end that a run had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Exit,
    Signal,
    Fault,
    Oom,
    Stopped,
    Unknown,
}

/// One thing that explains the end of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Finding {
    Stopped,
    /// We killed it, because this `kill_timeout` had run out.
    TimedOut(Duration),
    Signalled {
        sent: SentSignal,
        impact: Impact,
        /// The name of the sender's user, if it has one.
        user: Option<String>,
    },
    OutOfMemory(OomKill),
    /// The main process had just handled this fault. Some runtimes do that all the time, so it is not the cause.
    HandledFault(SentSignal),
    FailedBind(FailedBind, BindFailure),
    /// A service has exited with 0, and left a process of this name.
    Daemonised(String),
    /// What is wrong with the program's file.
    BadProgram(String),
}

/// How a signal led to the end of the main process.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Impact {
    Fatal,
    /// The process took it, and ended so much later.
    Handled(Duration),
    /// It was the `abort` of a pid namespace's first process, which the kernel ignores. A fault ends that instead.
    Ignored,
    /// It ended a child, whose status the main process passed on.
    OnChild,
}

/// Why a bind failed, as far as could be found afterwards.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum BindFailure {
    NoSuchAddress,
    /// It named a particular address in a network namespace that has ended since.
    InOwnNetwork,
    NoPrivilege,
    Held(Party),
    /// The address was valid and allowed, and no process has it now.
    Released,
    #[default]
    Unknown,
}

/// What must be looked up, outside the model, to complete the findings.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Questions {
    pub uid: Option<u32>,
    pub bind: Option<FailedBind>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answers {
    pub user: Option<String>,
    pub bind: BindFailure,
}

/// What the lifecycle knows about a run, and the kernel does not.
pub(super) struct Circumstances {
    pub is_stopping: bool,
    /// The agent has killed the run without the supervisor.
    pub is_forced: bool,
    pub is_service: bool,
    /// A JVM causes a fault on purpose as it starts, and aborts after a real one.
    pub is_jvm: bool,
    pub kill_signal: Signal,
    pub kill_timeout: Duration,
}

impl Cause {
    pub const ALL: [Self; 6] =
        [Self::Exit, Self::Signal, Self::Fault, Self::Oom, Self::Stopped, Self::Unknown];

    pub fn of(exit: &Exit, findings: &[Finding]) -> Self {
        match (exit, findings.first()) {
            (Exit::Unknown(_), _) => Self::Unknown,
            (Exit::OutOfMemory(_), _) | (_, Some(Finding::OutOfMemory(_))) => Self::Oom,
            (_, Some(Finding::Stopped | Finding::TimedOut(_))) => Self::Stopped,
            (_, Some(Finding::Signalled { sent, impact: Impact::Fatal | Impact::Ignored, .. })) => {
                match sent.origin {
                    Origin::Fault { .. } => Self::Fault,
                    _ => Self::Signal,
                }
            }
            (Exit::Signal(..), _) => Self::Signal,
            (Exit::Code(..), _) => Self::Exit,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Exit => "exit",
            Self::Signal => "signal",
            Self::Fault => "fault",
            Self::Oom => "oom",
            Self::Stopped => "stopped",
            Self::Unknown => "unknown",
        }
    }
}

impl Questions {
    /// `None` if the findings are complete.
    pub(super) fn about(findings: &[Finding]) -> Option<Self> {
        let mut questions = Self::default();
        for finding in findings {
            match finding {
                Finding::Signalled { sent, user: None, .. } => {
                    questions.uid = sender(sent).map(|sender| sender.uid)
                }
                Finding::FailedBind(bind, _) => questions.bind = Some(bind.clone()),
                _ => {}
            }
        }
        (questions != Self::default()).then_some(questions)
    }
}

impl Answers {
    pub(super) fn complete(&self, findings: &mut [Finding]) {
        for finding in findings {
            match finding {
                Finding::Signalled { user: user @ None, .. } => user.clone_from(&self.user),
                Finding::FailedBind(_, failure) => *failure = self.bind.clone(),
                _ => {}
            }
        }
    }
}

/// The findings, the one that names the cause first.
pub(super) fn diagnose(exit: &Exit, finish: &Finish, known: &Circumstances) -> Vec<Finding> {
    let causes = &*finish.causes;
    let exit = match (exit, &causes.fatal) {
        // A driver gives the signal that ended a process as a code.
        (&Exit::Code(code, Witness::Driver), Some(fatal)) if code.checked_sub(128) == Some(fatal.signal) => {
            &Exit::Signal(fatal.signal, Witness::Driver)
        }
        _ => exit,
    };
    let blamed = blame(exit, causes, known);
    let is_kernels = |sent: &SentSignal| sent.signal == Signal::KILL.0 && sent.origin == Origin::Kernel;
    let oom_kill = match (exit, &blamed) {
        (Exit::OutOfMemory(_), _) => causes.oom_kills.last(),
        (_, Some((sent, _))) if is_kernels(sent) => {
            causes.oom_kills.iter().rfind(|kill| kill.victim.as_ref() == Some(&sent.target))
        }
        _ => None,
    };
    if oom_kill.is_some() || matches!(exit, Exit::OutOfMemory(_) | Exit::Unknown(_)) {
        return oom_kill.cloned().map(Finding::OutOfMemory).into_iter().collect();
    }
    if let Some(stop) = our_stop(exit, causes, known, blamed.map(|(sent, _)| sent)) {
        return vec![stop];
    }

    let mut findings = Vec::new();
    if let Some((sent, impact)) = blamed {
        // Root's name needs no lookup, which would delay the restart.
        let user = sender(sent).filter(|sender| sender.uid == 0).map(|_| "root".to_owned());
        findings.push(Finding::Signalled { sent: sent.clone(), impact, user });
    }
    let has_given_up = match (exit, blamed) {
        (_, Some((sent, _))) => sent.signal == Signal::ABRT.0 && is_from_inside(sent),
        (Exit::Code(code, _), None) => *code != 0 || known.is_service,
        _ => false,
    };
    if has_given_up {
        let fault = causes
            .crash
            .as_ref()
            .filter(|fault| causes.time.saturating_sub(fault.time) <= AT_ONCE && !exit.is_success());
        findings
            .extend(fault.filter(|_| !known.is_jvm || blamed.is_some()).cloned().map(Finding::HandledFault));
        let is_recent = |bind: &&FailedBind| {
            causes.time.saturating_sub(bind.time)
                <= if bind.has_bound_another { AT_ONCE } else { TIME_TO_GIVE_UP }
        };
        let bind = causes.failed_bind.as_ref().filter(is_recent);
        findings.extend(bind.map(|bind| Finding::FailedBind(bind.clone(), BindFailure::Unknown)));
        findings.extend(causes.left_behind.clone().filter(|_| exit.is_success()).map(Finding::Daemonised));
        findings.extend(causes.bad_program.clone().filter(|_| !exit.is_success()).map(Finding::BadProgram));
    }
    findings
}

/// Returns `None` if we were not stopping the run, or if something else ended it meanwhile.
fn our_stop(
    exit: &Exit,
    causes: &Causes,
    known: &Circumstances,
    blamed: Option<&SentSignal>,
) -> Option<Finding> {
    let (asked, is_forced) = match causes.stop {
        // The task's driver has asked it to stop.
        Some(Stop::Asked(0)) => (known.kill_signal.0, known.is_forced),
        Some(Stop::Asked(signal)) => (signal, known.is_forced),
        Some(Stop::Forced) => (known.kill_signal.0, true),
        // A record with no time has no facts at all, so the lifecycle's word is all that there is.
        None if known.is_forced || (known.is_stopping && causes.time.is_zero()) => {
            (known.kill_signal.0, known.is_forced)
        }
        None => return None,
    };
    match *exit {
        Exit::Signal(9, _) | Exit::Code(137, Witness::Driver) if is_forced => {
            Some(Finding::TimedOut(known.kill_timeout))
        }
        Exit::Signal(signal, _) if signal != asked => {
            blamed
                .filter(|sent| is_from_inside(sent) || sent.signal == asked)
                .filter(|sent| sent.signal != Signal::ABRT.0)?;
            Some(Finding::Stopped)
        }
        _ => Some(Finding::Stopped),
    }
}

/// The signal that ended the main process or led to its exit.
fn blame<'a>(exit: &Exit, causes: &'a Causes, known: &Circumstances) -> Option<(&'a SentSignal, Impact)> {
    let within = |sent: &'a Option<SentSignal>, limit: Duration| {
        sent.as_ref().filter(|sent| causes.time.saturating_sub(sent.time) <= limit)
    };
    let recent = |sent: &'a Option<SentSignal>| within(sent, TIME_TO_REACT);
    let handled = |sent: &'a SentSignal| (sent, Impact::Handled(causes.time.saturating_sub(sent.time)));
    let request = || {
        // SIGQUIT is left out, since it also asks some runtimes for a dump of their threads.
        let asks_to_stop = |sent: &&SentSignal| {
            [Signal::TERM, Signal::INT, known.kill_signal].contains(&Signal(sent.signal))
        };
        let both = [&causes.stop_request, &causes.handled]
            .map(|sent| within(sent, known.kill_timeout.max(TIME_TO_STOP)));
        both.into_iter().flatten().find(asks_to_stop).or(recent(&causes.stop_request))
    };
    let stop_request = || request().map(handled);
    match *exit {
        Exit::Signal(signal, _) => {
            let is_same = |sent: &&SentSignal| sent.signal == signal;
            // One that was blocked when it came is fatal as soon as it is unblocked.
            let last =
                [&causes.fatal, &causes.stop_request, &causes.handled].into_iter().flatten().find(is_same);
            let last = last.or(recent(&causes.crash).filter(is_same))?;
            let on_child = || recent(&causes.to_child).filter(is_same).map(|sent| (sent, Impact::OnChild));
            let earlier = match last.origin {
                Origin::InitEnded => on_child(),
                // This is how the `abort` of a container's first process ends.
                Origin::Fault { .. } => within(&causes.handled, AT_ONCE)
                    .filter(|sent| sent.signal == Signal::ABRT.0 && is_from_inside(sent))
                    .map(|sent| (sent, Impact::Ignored)),
                // Many programs handle a signal, clean up, and then raise it again.
                Origin::Process(_) if is_from_inside(last) => {
                    let taken = [request(), recent(&causes.handled), recent(&causes.crash)];
                    let original =
                        taken.into_iter().flatten().find(is_same).map(|sent| (sent, Impact::Fatal));
                    let passed_on = || on_child().filter(|(sent, _)| !is_from_inside(sent));
                    original
                        .or_else(passed_on)
                        .or_else(|| stop_request().filter(|_| signal != Signal::ABRT.0))
                }
                _ => None,
            };
            earlier.or(Some((last, Impact::Fatal)))
        }
        Exit::Code(code, _) => {
            // By convention this code stands for the signal.
            let is_named = |sent: &&SentSignal| code.checked_sub(128) == Some(sent.signal);
            let other = within(&causes.handled, AT_ONCE).filter(|_| causes.exited_at_once);
            let other = other.or(recent(&causes.handled).filter(is_named)).map(handled);
            let on_child = recent(&causes.to_child).filter(is_named).map(|sent| (sent, Impact::OnChild));
            let is_outsiders = |(sent, _): &(&SentSignal, _)| !is_from_inside(sent);
            on_child.filter(is_outsiders).or_else(stop_request).or(other).or(on_child)
        }
        Exit::OutOfMemory(_) | Exit::Unknown(_) => None,
    }
}

pub fn sender(sent: &SentSignal) -> Option<&Sender> {
    match &sent.origin {
        Origin::Process(sender) => Some(sender),
        _ => None,
    }
}

fn is_from_inside(sent: &SentSignal) -> bool {
    sender(sent).is_some_and(|sender| matches!(sender.relation, Relation::SameProcess | Relation::SameRun))
}

#[cfg(test)]
mod tests {
    use taskward_causes::Process;

    use super::*;

    const END: Duration = Duration::from_secs(1000);
    const HUP: u8 = 1;
    const TERM: u8 = 15;

    fn sent(signal: u8, seconds_before: u64, relation: Relation) -> Option<SentSignal> {
        let process = Process { pid: Some(812), command: "deploy.sh".into() };
        let cgroup = "/system.slice/ssh.service".into();
        let sender =
            Sender { process: process.clone(), uid: 7, parent_command: "sshd".into(), cgroup, relation };
        let (time, origin) = (END - Duration::from_secs(seconds_before), Origin::Process(Box::new(sender)));
        Some(SentSignal { signal, time, origin, target: process })
    }

    fn outside(signal: u8, seconds_before: u64) -> Option<SentSignal> {
        sent(signal, seconds_before, Relation::Outsider)
    }

    fn findings(exit: &Exit, causes: Causes) -> Vec<Finding> {
        let finish = Finish { causes: Box::new(Causes { time: END, ..causes }), ..Finish::of_reboot(0) };
        let (kill_signal, kill_timeout) = (Signal::INT, Duration::from_secs(20));
        let known = Circumstances {
            is_stopping: false,
            is_forced: false,
            is_service: true,
            is_jvm: false,
            kill_signal,
            kill_timeout,
        };
        diagnose(exit, &finish, &known)
    }

    /// The cause, and the signal that is blamed on an outsider.
    fn verdict(exit: Exit, causes: Causes) -> (&'static str, Option<u8>) {
        let findings = findings(&exit, causes);
        let blamed = findings.iter().find_map(|finding| match finding {
            Finding::Signalled { sent, .. } if !is_from_inside(sent) => Some(sent.signal),
            _ => None,
        });
        (Cause::of(&exit, &findings).as_str(), blamed)
    }

    #[test]
    fn a_signal_is_blamed_only_for_an_end_that_it_led_to() {
        let (code, signal) =
            (|code| Exit::Code(code, Witness::Slot), |signal| Exit::Signal(signal, Witness::Slot));
        let (none, raised) = (Causes::default, |signal| sent(signal, 0, Relation::SameProcess));
        let cases = [
            (
                signal(9),
                Causes { fatal: outside(9, 600), stop_request: outside(TERM, 1), ..none() },
                "signal",
                Some(9),
            ),
            (signal(9), Causes { stop_request: outside(TERM, 1), ..none() }, "signal", None),
            (
                signal(TERM),
                Causes { fatal: raised(TERM), stop_request: outside(TERM, 3), ..none() },
                "signal",
                Some(TERM),
            ),
            (
                signal(TERM),
                Causes { fatal: raised(TERM), stop_request: outside(TERM, 91), ..none() },
                "signal",
                None,
            ),
            (
                signal(6),
                Causes { fatal: raised(6), stop_request: outside(TERM, 3), ..none() },
                "signal",
                None,
            ),
            (
                code(0),
                Causes { stop_request: outside(TERM, 90), handled: outside(HUP, 0), ..none() },
                "exit",
                Some(TERM),
            ),
            (code(0), Causes { stop_request: outside(TERM, 91), ..none() }, "exit", None),
            (code(3), Causes { stop_request: outside(3, 6), ..none() }, "exit", None),
            (code(3), Causes { handled: outside(HUP, 0), ..none() }, "exit", None),
            (code(3), Causes { handled: outside(HUP, 0), exited_at_once: true, ..none() }, "exit", Some(HUP)),
            (code(3), Causes { handled: outside(HUP, 2), exited_at_once: true, ..none() }, "exit", None),
            (code(129), Causes { handled: outside(HUP, 2), ..none() }, "exit", Some(HUP)),
            (code(137), Causes { to_child: outside(9, 0), ..none() }, "exit", Some(9)),
            (code(1), Causes { to_child: outside(9, 0), ..none() }, "exit", None),
            (
                signal(2),
                Causes { stop: Some(Stop::Asked(2)), fatal: outside(2, 0), ..none() },
                "stopped",
                None,
            ),
            (signal(9), Causes { stop: Some(Stop::Forced), fatal: outside(9, 0), ..none() }, "stopped", None),
            (
                signal(9),
                Causes { stop: Some(Stop::Asked(2)), fatal: outside(9, 0), ..none() },
                "signal",
                Some(9),
            ),
            (signal(9), Causes { stop: Some(Stop::Asked(2)), ..none() }, "signal", None),
            (
                signal(TERM),
                Causes { stop: Some(Stop::Asked(2)), fatal: raised(TERM), ..none() },
                "stopped",
                None,
            ),
        ];
        for (exit, causes, cause, blamed) in cases {
            assert_eq!(verdict(exit.clone(), causes.clone()), (cause, blamed), "{exit:?} after {causes:?}");
        }
    }

    #[test]
    fn a_sender_is_named_by_its_unit_container_or_allocation() {
        let container = "ab".repeat(32);
        for (cgroup, relation, place) in [
            ("/system.slice/ssh.service".into(), Relation::Outsider, "ssh.service"),
            ("/user.slice/user@7.service/app.slice/run-1.scope/a".into(), Relation::Outsider, "run-1.scope"),
            (format!("/system.slice/docker-{container}.scope"), Relation::Outsider, "container abababababab"),
            (format!("/docker/{container}/init.scope"), Relation::Outsider, "container abababababab"),
            ("/batch".into(), Relation::Outsider, "cgroup /batch"),
            (
                format!("/t/a/web.1/{container}"),
                Relation::OtherRun(0xfeed_f00d << 32, 0),
                "allocation feedf00d",
            ),
        ] {
            let mut fatal = sent(9, 0, relation);
            if let Some(SentSignal { origin: Origin::Process(sender), .. }) = &mut fatal {
                sender.cgroup = cgroup;
            }
            let mut found = findings(&Exit::Signal(9, Witness::Slot), Causes { fatal, ..Causes::default() });
            assert_eq!(Questions::about(&found), Some(Questions { uid: Some(7), bind: None }));
            Answers { user: Some("ci".into()), ..Answers::default() }.complete(&mut found);
            let expected =
                format!("Killed by SIGKILL from deploy.sh (pid 812, user ci, {place}), a child of sshd");
            assert_eq!(found[0].to_string(), expected);
        }
    }
}
