//! Follows one check. We run Nomad checks and script checks, and Consul runs its other checks itself.

use std::time::Duration;

use anyhow::Result;
use reqwest::Client;
use taskward_config::Endpoint;
use taskward_model::ids::TaskName;
use taskward_model::job::service::{Probe, Provider, Status};
use taskward_model::lifecycle::{Alloc, Input, StopCause};
use taskward_model::time::{Span, Wall};
use taskward_runtime::blocking::aside;
use taskward_runtime::context::TaskContext;
use taskward_runtime::driver::Drivers;
use taskward_runtime::report::{Report, Reporter};
use taskward_runtime::{clock, exec};
use tokio::sync::{OnceCell, watch};
use tokio::time::{Instant, sleep, timeout};

use super::failing::{FailingCheck, Streak};
use super::{Services, Target, consul};
use crate::{script, web};

const MAX_OUTPUT: usize = 1024;
/// The interval until a check first passes, so that a deployment does not wait out a long interval.
const EAGER: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq)]
pub struct CheckOutcome {
    pub status: Status,
    pub output: String,
    pub time: Wall,
    pub failing_since: Option<Wall>,
}

impl CheckOutcome {
    pub fn new(status: Status, output: &str) -> Self {
        Self {
            status,
            output: output.chars().take(MAX_OUTPUT).collect(),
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
    /// The runs that the check's result applies to.
    pub runs: Vec<(TaskName, u32)>,
}

/// What a check needs to run a script and to report.
pub struct CheckContext {
    /// The allocation, without its tasks' states.
    pub alloc: Alloc,
    pub reporter: Reporter,
    pub drivers: Drivers,
    /// The context of the check's task, if that task is running.
    pub task: Option<TaskContext>,
    /// Where the latest outcome goes.
    pub outcome: watch::Sender<Option<CheckOutcome>>,
}

pub async fn follow(registry: &Services, context: CheckContext, spec: CheckSpec) {
    let (Target { id, name, check, .. }, mut outcomes) = (&spec.target, registry.consul_outcomes.subscribe());
    let is_ours = spec.provider == Provider::Nomad || matches!(check.probe, Probe::Script(_));
    let (began, mut failing_since, mut has_passed) = (Instant::now(), None, false);
    let (mut streak, mut is_consul_reported) =
        (Streak::resume(registry, context.alloc.state.id, &spec), false);
    loop {
        // `None` says nothing about the task's health, so it is no reason to restart the task.
        let mut outcome = if is_ours {
            probe(&context, &spec.target).await
        } else {
            let _ = outcomes.changed().await;
            outcomes.borrow().get(id).cloned()
        };
        if let Some(outcome) = &mut outcome {
            outcome.failing_since = streak.note(&spec, outcome.status != Status::Passing);
            if let Some(failing) = FailingCheck::new(&spec, outcome) {
                streak.report(registry, &context, failing).await;
            }
        } else if let Some((trouble, (task, _))) =
            registry.consul_trouble(context.alloc.state.id).zip(spec.runs.first())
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
            for (task, run) in spec.runs.clone() {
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
                let _ = consul::report(registry, id, &outcome).await;
            };
            let pause = if has_passed || began.elapsed() > check.interval { check.interval } else { EAGER };
            let _ = tokio::join!(timeout(pause, report), sleep(pause));
        }
    }
}

async fn probe(context: &CheckContext, Target { address, check, .. }: &Target) -> Option<CheckOutcome> {
    let attempt = async {
        anyhow::Ok(Some(match &check.probe {
            Probe::Tcp => tokio::net::TcpStream::connect(address)
                .await
                .map(|_| CheckOutcome::new(Status::Passing, "it accepts connections"))?,
            Probe::Http { is_tls, method, path, headers, body } => {
                let mut request = client(*is_tls && !check.skips_tls_check)
                    .await?
                    .request(method.parse()?, url(*is_tls, address, path));
                for (name, value) in
                    headers.iter().flat_map(|(name, values)| values.iter().map(move |value| (name, value)))
                {
                    request = request.header(name, value);
                }
                // Close the connection each time, since a reused one would not test the listener.
                let status = request
                    .header("Connection", "close")
                    .body(body.clone())
                    .send()
                    .await
                    .map_err(web::root_cause)?
                    .status();
                CheckOutcome::new(
                    if status.as_u16() < 400 { Status::Passing } else { Status::Critical },
                    &format!("it answers {status}"),
                )
            }
            Probe::Script(command) => {
                let Some(task) = &check.task else { return Ok(None) };
                let not_running = || exec::Error::NotRunning(context.alloc.state.id, task.0.clone());
                match script::run(
                    &context.drivers,
                    context.task.clone().ok_or_else(not_running)?,
                    command.clone(),
                )
                .await
                {
                    Ok((0, output)) => CheckOutcome::new(Status::Passing, &output),
                    Ok((1, output)) => CheckOutcome::new(Status::Warning, &output),
                    Ok((_, output)) => CheckOutcome::new(Status::Critical, &output),
                    Err(exec::Error::Busy | exec::Error::Stalled) => return Ok(None),
                    Err(error) => Err(error)?,
                }
            }
            Probe::Grpc { .. } => return Ok(None),
        }))
    };
    match timeout(check.timeout, attempt).await {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(error)) => Some(CheckOutcome::new(Status::Critical, &format!("{error:#}"))),
        Err(_) => {
            Some(CheckOutcome::new(Status::Critical, &format!("no answer within {}", Span(check.timeout))))
        }
    }
}

pub fn url(is_tls: bool, address: &str, path: &str) -> String {
    format!(
        "{}://{address}/{}",
        if is_tls { "https" } else { "http" },
        path.strip_prefix('/').unwrap_or(path)
    )
}

async fn client(verifies: bool) -> Result<&'static Client> {
    static CLIENTS: [OnceCell<Client>; 2] = [const { OnceCell::const_new() }; 2];
    let endpoint = Endpoint {
        url: if verifies { "https" } else { "http" }.into(),
        skips_tls_check: !verifies,
        ..Endpoint::default()
    };
    CLIENTS[usize::from(verifies)]
        .get_or_try_init(async || aside(move || web::client(&endpoint)).await?)
        .await
}
