//! Follows one check. We run Nomad checks and script checks, and Consul runs its other checks itself.

use std::sync::Arc;
use std::time::Duration;

use taskward_model::ids::TaskName;
use taskward_model::job::service::{Probe, Provider, Status};
use taskward_model::lifecycle::{Alloc, Input, StopCause};
use taskward_model::time::Wall;
use taskward_runtime::clock;
use taskward_runtime::context::TaskContext;
use taskward_runtime::driver::Drivers;
use taskward_runtime::report::{Report, Reporter};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::failing::{FailingCheck, Streak};
use super::probe::probe;
use super::{Services, Target, consul};

const MAX_OUTPUT: usize = 1024;
/// The interval until a check first passes, so that a deployment does not wait out a long interval.
const EAGER: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq)]
pub struct CheckOutcome {
    pub status: Status,
    pub output: String,
    /// That of an HTTP answer, or 0.
    pub status_code: u16,
    pub time: Wall,
    pub failing_since: Option<Wall>,
}

impl CheckOutcome {
    pub fn new(status: Status, output: &str) -> Self {
        Self {
            status,
            output: output.chars().take(MAX_OUTPUT).collect(),
            status_code: 0,
            time: clock::now().wall,
            failing_since: None,
        }
    }

    pub fn word(&self) -> &'static str {
        match self.status {
            Status::Passing => "passing",
            Status::Warning => "warning",
            Status::Critical => "critical",
        }
    }
}

/// A change to any field restarts the check and its grace period.
#[derive(Clone, PartialEq)]
pub struct CheckSpec {
    pub target: Target,
    pub provider: Provider,
    pub service: String,
    /// The run that the check follows: that of its task, or else that of the main task that has been up longest. So a
    /// task that keeps crashing cannot keep a group's check in its grace period.
    pub run: Option<(TaskName, u32)>,
}

/// What a check needs to run a script and to report.
pub struct CheckContext {
    /// The allocation, without its tasks' states.
    pub alloc: Arc<Alloc>,
    /// Whether a failure gets an event and outlives the agent. With thousands of checks that would cost too much.
    pub is_recorded: bool,
    pub reporter: Reporter,
    pub drivers: Drivers,
    /// The context of the check's task, if that task is running.
    pub task: Option<Box<TaskContext>>,
    /// The runs of the group's running tasks, all of which a group's check restarts.
    pub running: watch::Receiver<Vec<(TaskName, u32)>>,
    /// Where the latest outcome goes.
    pub outcome: watch::Sender<Option<CheckOutcome>>,
}

pub async fn follow(registry: &Services, context: CheckContext, spec: CheckSpec) {
    let (Target { id, name, check, .. }, mut outcomes) = (&spec.target, registry.consul_outcomes.subscribe());
    let is_ours = spec.provider == Provider::Nomad || matches!(check.probe, Probe::Script(_));
    let (began, mut failing_since, mut has_passed) = (Instant::now(), None, false);
    let (mut streak, mut is_consul_reported) = (Streak::resume(registry, &context, &spec), false);
    let mut is_wait_reported = false;
    loop {
        // `None` says nothing about the task's health, so it is no reason to restart the task.
        let mut outcome = if is_ours {
            let report_wait = async {
                if let Some((task, _)) = spec
                    .run
                    .clone()
                    .filter(|_| context.is_recorded && !std::mem::replace(&mut is_wait_reported, true))
                {
                    let text =
                        "Its checks wait for a turn, since many on this node have not been answered yet";
                    context
                        .reporter
                        .send(Report::Input(context.alloc.state.id, Input::Notice(task, text.into())))
                        .await;
                }
            };
            // A check that could not be run keeps its last result.
            let Some(outcome) = probe(&context, &spec.target, report_wait).await else {
                sleep(EAGER).await;
                continue;
            };
            Some(outcome)
        } else {
            let _ = outcomes.changed().await;
            outcomes.borrow().get(id).cloned()
        };
        if let Some(outcome) = &mut outcome {
            outcome.failing_since = streak.note(&spec, outcome.status != Status::Passing);
            if let Some(failing) = FailingCheck::new(&spec, outcome) {
                Box::pin(streak.report(registry, &context, failing)).await;
            }
        } else if let Some((trouble, (task, _))) =
            registry.consul_trouble(context.alloc.state.id).zip(spec.run.as_ref())
            && !std::mem::replace(&mut is_consul_reported, true)
        {
            let input = Input::Notice(
                task.clone(),
                format!("Its checks wait for Consul, which is to run them. {}", trouble.text),
            );
            context.reporter.send(Report::Input(context.alloc.state.id, input)).await;
        }
        has_passed |= outcome.as_ref().is_some_and(|outcome| outcome.status == Status::Passing);
        let status = |outcome: &Option<CheckOutcome>| outcome.as_ref().map(|outcome| outcome.status);
        if status(&context.outcome.send_replace(outcome.clone())) != status(&outcome) {
            context.reporter.send(Report::Checked(context.alloc.state.id)).await;
        }

        let rule = check.restart.filter(|rule| {
            began.elapsed() >= rule.grace
                && outcome.as_ref().is_some_and(|outcome| outcome.status > rule.tolerates)
        });
        failing_since = rule.map(|_| failing_since.unwrap_or_else(Instant::now));
        if rule.zip(failing_since).is_some_and(|(rule, since)| {
            since.elapsed() >= check.interval.saturating_mul((rule.limit - 1).into())
        }) {
            let is_of_group = check.task.is_none() && spec.run.is_some();
            let runs = if is_of_group {
                context.running.borrow().clone()
            } else {
                spec.run.iter().cloned().collect()
            };
            for (task, run) in runs {
                let input = Input::StopRun(
                    task,
                    run,
                    StopCause::FailingCheck,
                    format!("its check {name:?} is failing"),
                );
                context.reporter.send(Report::Input(context.alloc.state.id, input)).await;
            }
        }
        if is_ours {
            let report = async {
                let Some(outcome) = outcome.filter(|_| spec.provider == Provider::Consul) else { return };
                // The check may not be registered yet. Errors are ignored, since `consul::run` reports trouble with
                // Consul.
                let _ = outcomes.wait_for(|outcomes| outcomes.contains_key(id)).await.map(drop);
                let _ = Box::pin(consul::report(registry, context.alloc.family(), id, &outcome)).await;
            };
            let pause = if has_passed || began.elapsed() > check.interval { check.interval } else { EAGER };
            let _ = tokio::join!(timeout(pause, report), sleep(pause));
        }
    }
}
