//! Follows one check: we run Nomad's and scripts, and Consul runs its own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use reqwest::Client;
use taskward_config::Endpoint;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::service::{Probe, Provider, Status};
use taskward_model::lifecycle::{Input, StopCause};
use taskward_model::time::{Span, Wall};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep, timeout};

use super::{Target, consul};
use crate::blocking::aside;
use crate::host::Host;
use crate::reconciler::Handle;
use crate::{clock, exec, web};

const MAX_OUTPUT: usize = 1024;
/// Until a check first passes, so that a deployment does not wait out a long interval.
const EAGER: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq)]
pub struct CheckOutcome {
    pub status: Status,
    pub output: String,
    pub time: Wall,
}

impl CheckOutcome {
    pub fn new(status: Status, output: &str) -> Self {
        Self { status, output: output.chars().take(MAX_OUTPUT).collect(), time: clock::now().wall }
    }

    pub fn word(&self) -> &'static str {
        match self.status {
            Status::Passing => "passing",
            Status::Warning => "warning",
            Status::Critical => "critical",
        }
    }
}

/// A change in any of it starts the check, and its grace, anew.
#[derive(Clone, PartialEq)]
pub struct CheckSpec {
    pub target: Target,
    pub provider: Provider,
    pub service: String,
    /// The runs that it speaks of.
    pub runs: Vec<(TaskName, u32)>,
}

pub async fn follow(host: Arc<Host>, reconciler: Handle, alloc: AllocId, spec: CheckSpec) {
    let (Target { id, name, check, .. }, mut outcomes) = (&spec.target, host.consul_verdicts.subscribe());
    let is_ours = spec.provider == Provider::Nomad || matches!(check.probe, Probe::Script(_));
    let (began, mut failing_since, mut has_passed) = (Instant::now(), None, false);
    loop {
        // `None` is no news of the task, and so no reason to restart it.
        let outcome = if is_ours {
            probe(&reconciler, alloc, &spec.target).await
        } else {
            let _ = outcomes.changed().await;
            outcomes.borrow().get(id).cloned()
        };
        has_passed |= outcome.as_ref().is_some_and(|outcome| outcome.status == Status::Passing);
        let (key, seen) = (id.clone(), outcome.clone());
        reconciler.call(move |reconciler| reconciler.checked(alloc, &key, seen)).await;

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
                reconciler.call(move |reconciler| reconciler.step(alloc, input)).await;
            }
        }
        if is_ours {
            let report = async {
                let Some(outcome) = outcome.filter(|_| spec.provider == Provider::Consul) else { return };
                // Its registration may be on its way yet, and Consul's keeper says if Consul is in trouble.
                let _ = outcomes.wait_for(|outcomes| outcomes.contains_key(id)).await.map(drop);
                let _ = consul::report(&host, id, &outcome).await;
            };
            let pause = if has_passed || began.elapsed() > check.interval { check.interval } else { EAGER };
            let _ = tokio::join!(timeout(pause, report), sleep(pause));
        }
    }
}

async fn probe(
    reconciler: &Handle,
    alloc: AllocId,
    Target { address, check, .. }: &Target,
) -> Option<CheckOutcome> {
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
                // A kept connection would say nothing of the listener.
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
                match exec::script::run(reconciler, alloc, task, command.clone()).await {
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
