//! A task's runs, reconstructed from its events.

use taskward_model::job::Signal;
use taskward_model::lifecycle::{EventKind, Exit, Finding, TaskState, sender};
use taskward_model::time::Wall;

pub struct Run {
    /// When the run started, or `None` if that event is no longer kept.
    pub started: Option<Wall>,
    pub end: Option<End>,
}

pub struct End {
    pub time: Wall,
    pub text: String,
    /// The run neither succeeded nor was stopped at our request.
    pub is_failure: bool,
}

/// The task's runs, oldest first.
pub fn runs(task: &TaskState) -> Vec<Run> {
    let (mut runs, mut started, mut was_asked) = (Vec::new(), None, false);
    for event in &task.events {
        let (text, is_failure) = match &event.kind {
            EventKind::Started { .. } => {
                (started, was_asked) = (Some(event.time), false);
                continue;
            }
            EventKind::Killing { .. } | EventKind::RestartSignaled => {
                was_asked = true;
                continue;
            }
            EventKind::Terminated { exit, findings, .. } => {
                (describe(exit, findings), !exit.is_success() && !was_asked)
            }
            EventKind::DriverFailure(_) | EventKind::SetupFailure(_) => {
                started = started.or(Some(event.time));
                ("did not start".into(), true)
            }
            _ => continue,
        };
        runs.push(Run { started: started.take(), end: Some(End { time: event.time, text, is_failure }) });
    }
    let current = task.process.filter(|_| task.is_running());
    runs.extend(current.map(|process| Run { started: Some(process.started), end: None }));
    runs
}

fn describe(exit: &Exit, findings: &[Finding]) -> String {
    let end = match exit {
        Exit::Code(code, _) => format!("exit {code}"),
        Exit::Signal(signal, _) => Signal(*signal).to_string(),
        Exit::OutOfMemory(_) => return "out of memory".into(),
        Exit::Unknown(_) => return "unknown exit".into(),
    };
    let cause = match findings.first() {
        Some(Finding::Stopped) => ", stopped".into(),
        Some(Finding::TimedOut(_)) => ", kill_timeout".into(),
        Some(Finding::OutOfMemory(_)) => ", out of memory".into(),
        Some(Finding::FailedBind(..)) => ", failed bind".into(),
        Some(Finding::Daemonised(_)) => ", daemonised".into(),
        Some(Finding::Signalled { sent, .. }) => {
            sender(sent).map(|it| format!(" by {}", it.process.command)).unwrap_or_default()
        }
        Some(Finding::BadProgram(_) | Finding::HandledFault(_)) | None => String::new(),
    };
    end + &cause
}

/// An event's message, without the findings that name a file.
pub fn public_text(event: &EventKind) -> String {
    let mut event = event.clone();
    if let EventKind::Terminated { findings, .. } = &mut event {
        findings.retain(|finding| !matches!(finding, Finding::BadProgram(_)));
    }
    event.to_string()
}
