//! Runs one check once.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::Result;
use reqwest::Client;
use reqwest::redirect::Policy;
use taskward_config::Endpoint;
use taskward_model::job::service::{Probe, Status};
use taskward_model::time::Span;
use taskward_runtime::blocking::aside;
use taskward_runtime::budget::{Budget, is_shortage};
use taskward_runtime::exec;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::Target;
use super::checks::{CheckContext, CheckOutcome};
use crate::{script, web};

const MAX_REDIRECTS: usize = 10;

static CONNECTIONS: LazyLock<Budget> = LazyLock::new(|| Budget::of_descriptors(1, 4096).with_rate(1000));

/// Returns `None` if the check could not be run, which says nothing about the task. `report_wait` runs if the check has
/// to wait long for its turn.
pub(super) async fn probe(
    context: &CheckContext,
    target: &Target,
    report_wait: impl Future<Output = ()>,
) -> Option<CheckOutcome> {
    let Target { address, check, .. } = target;
    // The large futures are boxed, so that a check holds little memory between its runs.
    let outcome = match &check.probe {
        Probe::Script(command) => Box::pin(run_script(context, target, command)).await,
        probe => {
            let _permit = CONNECTIONS.take_or_report(&context.alloc.family(), report_wait).await;
            let attempt = match probe {
                Probe::Http { protocol, method, path, headers, body } => {
                    let client = Box::pin(client(protocol == "https" && !check.skips_tls_check)).await;
                    let client = client.inspect_err(|error| tracing::warn!("run a check: {error:#}")).ok()?;
                    timeout(
                        check.timeout,
                        Box::pin(request(client, method, url(protocol, address, path), headers, body)),
                    )
                    .await
                }
                _ => timeout(check.timeout, Box::pin(connect(address))).await,
            };
            attempt.ok().transpose()
        }
    };
    let problem = match outcome {
        Ok(Some(outcome)) => return Some(outcome),
        Ok(None) => format!("no answer within {}", Span(check.timeout)),
        Err(error) if is_shortage(error.as_ref()) => return None,
        // The outer errors add only the URL, which may hold a password.
        Err(error) => error.root_cause().to_string(),
    };
    Some(CheckOutcome::new(Status::Critical, &problem))
}

async fn run_script(
    context: &CheckContext,
    Target { check, .. }: &Target,
    command: &[String],
) -> Result<Option<CheckOutcome>> {
    let name = || check.task.as_ref().map(ToString::to_string).unwrap_or_default();
    let task =
        context.task.as_ref().ok_or_else(|| exec::Error::NotRunning(context.alloc.state.id, name()))?;
    // Even a group's script is interpolated for the task that it runs in.
    let node = task.host.node();
    let command: Vec<_> = {
        let environment = command.iter().any(|word| word.contains("${")).then(|| task.environment(&node));
        command
            .iter()
            .map(|word| environment.as_ref().map_or_else(|| word.clone(), |it| it.expand(word)))
            .collect()
    };
    let outcome = |(code, output): (u8, String)| {
        let status = match code {
            0 => Status::Passing,
            1 => Status::Warning,
            _ => Status::Critical,
        };
        CheckOutcome::new(status, &output)
    };
    Ok(script::run(&context.drivers, task, &command, check.timeout).await?.map(outcome))
}

async fn connect(address: &str) -> Result<CheckOutcome> {
    TcpStream::connect(address).await?;
    Ok(CheckOutcome::new(Status::Passing, "it accepts connections"))
}

async fn request(
    client: &Client,
    method: &str,
    url: String,
    headers: &BTreeMap<String, Vec<String>>,
    body: &str,
) -> Result<CheckOutcome> {
    let mut request = client.request(method.parse()?, url);
    for (name, values) in headers {
        request = values.iter().fold(request, |request, value| request.header(name, value));
    }
    // Close the connection each time, since a reused one would not test the listener.
    let request = request.header("Connection", "close").body(body.to_owned());
    let status = request.send().await.map_err(reqwest::Error::without_url)?.status();
    let verdict = if status.as_u16() < 400 { Status::Passing } else { Status::Critical };
    Ok(CheckOutcome {
        status_code: status.as_u16(),
        ..CheckOutcome::new(verdict, &format!("it answers {status}"))
    })
}

pub(super) fn url(protocol: &str, address: &str, path: &str) -> String {
    format!(
        "{}://{address}/{}",
        if protocol == "https" { "https" } else { "http" },
        path.strip_prefix('/').unwrap_or(path)
    )
}

async fn client(verifies: bool) -> Result<&'static Client> {
    static CLIENTS: [OnceCell<Client>; 2] = [const { OnceCell::const_new() }; 2];
    let url = if verifies { "https" } else { "http" }.into();
    let endpoint = Endpoint { url, skips_tls_check: !verifies, ..Endpoint::default() };
    CLIENTS[usize::from(verifies)]
        .get_or_try_init(async || {
            aside(move || web::client(&endpoint, Policy::limited(MAX_REDIRECTS))).await?
        })
        .await
}
