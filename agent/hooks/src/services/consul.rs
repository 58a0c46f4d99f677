//! Keeps the local Consul agent's services equal to the catalog, and reads what its checks find.
//!
//! Our services carry a marker in their meta, which also shows whether a registration is up to date.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use taskward_config::Endpoint;
use taskward_model::ids::JobKey;
use taskward_model::job::service::{Probe, Provider, Status};
use taskward_model::time::Wall;
use taskward_runtime::backoff::Backoff;
use taskward_runtime::blocking::{aside, block_on};
use taskward_runtime::clock;
use taskward_runtime::digest::digest;
use taskward_runtime::records::write_record;
use taskward_supervisor::layout::Layout;
use tokio::time::timeout;

use super::checks::CheckOutcome;
use super::{Catalog, Registration, Services, Target};
use crate::web::{Api, ApiError};

const MARK: &str = "taskward";
const POLL: Duration = Duration::from_secs(1);
/// How long past its interval a script check may go without a report from us. This covers an agent restart.
const SCRIPT_SLACK: Duration = Duration::from_secs(30);

/// Outcomes by check id. The map is empty while Consul is unreachable.
pub type CheckOutcomes = HashMap<String, CheckOutcome>;

/// Why services are not in Consul as they should be.
#[derive(Clone)]
pub struct Trouble {
    pub since: Wall,
    /// The service that Consul has refused, or `None` if Consul cannot be reached.
    pub service_id: Option<String>,
    pub text: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RegisteredService {
    meta: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RegisteredCheck {
    status: String,
    output: String,
}

impl RegisteredService {
    fn mark(&self) -> Option<&str> {
        Some(self.meta.as_ref()?.get(MARK)?)
    }
}

/// Syncs with Consul for as long as the agent runs. Consul is not contacted until a job uses it.
pub async fn run(registry: &Services) {
    let (mut catalog, record) = (registry.catalog.subscribe(), registry.host.layout.consul_record());
    let path = record.clone();
    let mut is_noted = aside(move || path.exists()).await.unwrap_or(true);
    let (mut may_have_ours, mut backoff) = (is_noted, Backoff::default());
    let (instance, mut wanted) = (registry.host.layout.instance(), BTreeMap::new());
    let mut defined = HashMap::new();
    loop {
        update_definitions(&catalog.borrow_and_update(), &instance, &mut defined, &mut wanted);
        may_have_ours |= !wanted.is_empty();
        if !may_have_ours {
            let _ = catalog.changed().await;
            continue;
        }
        if !is_noted {
            let (path, url) = (record.clone(), registry.clients.consul.endpoint.url.clone());
            is_noted = aside(move || write_record(&path, &url)).await.is_ok_and(|written| written.is_ok());
        }
        match reconcile(&registry.clients.consul, &instance, &wanted).await {
            Ok((outcomes, refusal)) => {
                registry.consul_outcomes.send_replace(outcomes);
                (may_have_ours, backoff) = (!wanted.is_empty() || refusal.is_some(), Backoff::default());
                note_trouble(registry, refusal.map(|(id, error)| (Some(id), error)));
                let _ = timeout(POLL, catalog.changed()).await;
            }
            Err(error) => {
                note_trouble(registry, Some((None, error)));
                registry.consul_outcomes.send_replace(CheckOutcomes::new());
                backoff.pause().await;
            }
        }
    }
}

/// Makes `wanted` match the catalog. `defined` has the registration behind each definition, so that only changed ones
/// are encoded again.
fn update_definitions(
    catalog: &Catalog,
    instance: &str,
    defined: &mut HashMap<String, Arc<Registration>>,
    wanted: &mut BTreeMap<String, Value>,
) {
    let mut before = std::mem::take(defined);
    for registration in catalog.values().flatten().filter(|it| it.service.provider == Provider::Consul) {
        if before.remove(&registration.id).is_none_or(|last| !Arc::ptr_eq(&last, registration)) {
            wanted.insert(registration.id.clone(), definition(registration, instance));
        }
        defined.insert(registration.id.clone(), Arc::clone(registration));
    }
    before.keys().for_each(|id| _ = wanted.remove(id));
}

fn note_trouble(registry: &Services, error: Option<(Option<String>, anyhow::Error)>) {
    let last = registry.consul_trouble.borrow().clone();
    let trouble = error.map(|(service_id, error)| {
        let what = if service_id.is_some() { "has refused a service" } else { "cannot be reached" };
        let since = last.as_ref().map_or_else(|| clock::now().wall, |last| last.since);
        Trouble { since, service_id, text: format!("Consul {what}: {error:#}") }
    });
    if let Some(new) = trouble.as_ref().filter(|new| last.is_none_or(|last| last.text != new.text)) {
        tracing::warn!("services in Consul may be out of date: {}", new.text);
    }
    registry.consul_trouble.send_replace(trouble);
}

/// Returns the checks' outcomes, and the last change that Consul refused. A refusal does not block other changes.
pub(super) async fn reconcile(
    consul: &Api,
    instance: &str,
    wanted: &BTreeMap<String, Value>,
) -> Result<(CheckOutcomes, Option<(String, anyhow::Error)>)> {
    const NOT_CONSUL: &str = "that is not Consul's answer";
    let registered: HashMap<String, RegisteredService> =
        consul.get("agent/services").await?.context(NOT_CONSUL)?;
    let checks: HashMap<String, RegisteredCheck> = consul.get("agent/checks").await?.context(NOT_CONSUL)?;
    let mut refusal = None;
    let mut tolerate = |sent: Result<()>, id: &str| match sent {
        Err(error) if error.is::<ApiError>() => {
            refusal = Some((id.to_owned(), error.context(format!("update {id}"))));
            Ok(())
        }
        other => other,
    };
    for (id, service) in &registered {
        if service.mark().is_some_and(|mark| mark.starts_with(instance)) && !wanted.contains_key(id) {
            tolerate(consul.call(Method::PUT, format!("agent/service/deregister/{id}")).send().await, id)?;
        }
    }
    for (id, definition) in wanted {
        let has_check = |check: &Value| check["CheckID"].as_str().is_some_and(|id| checks.contains_key(id));
        if registered.get(id).and_then(RegisteredService::mark) != definition["Meta"][MARK].as_str()
            || !definition["Checks"].as_array().into_iter().flatten().all(has_check)
        {
            let mut call = consul
                .call(Method::PUT, "agent/service/register")
                .with(with_migrated_statuses(id, definition, &checks));
            call.query.push(("replace-existing-checks".into(), "true".into()));
            tolerate(call.send().await, id)?;
        }
    }
    let outcome = |(id, check): (String, RegisteredCheck)| {
        let status = match &*check.status {
            "passing" => Status::Passing,
            "warning" => Status::Warning,
            _ => Status::Critical,
        };
        (id, CheckOutcome::new(status, &check.output))
    };
    Ok((checks.into_iter().map(outcome).collect(), refusal))
}

/// Release 0.1.0 made a check's id from its position. Its status is carried over, or an upgrade would take every service
/// out of Consul's answers until its checks had run again.
fn with_migrated_statuses(
    id: &str,
    definition: &Value,
    registered: &HashMap<String, RegisteredCheck>,
) -> Value {
    let mut definition = definition.clone();
    for (position, check) in definition["Checks"].as_array_mut().into_iter().flatten().enumerate() {
        if let Some(earlier) = registered.get(&super::check_id(&[id, &position.to_string()])) {
            check["Status"] = earlier.status.clone().into();
        }
    }
    definition
}

fn definition(
    Registration { id, service, address, port, checks, .. }: &Registration,
    instance: &str,
) -> Value {
    let tagged = service.tagged_addresses.iter().map(|(name, text)| {
        let parsed = text.parse::<std::net::SocketAddr>().map(|at| (at.ip().to_string(), at.port()));
        let (address, port) = parsed.unwrap_or((text.clone(), *port));
        (name.clone(), json!({"Address": address, "Port": port}))
    });
    let definition = json!({ "ID": id, "Name": service.name, "Tags": service.tags, "Address": address, "Port": port, "Meta": service.meta,
        "TaggedAddresses": tagged.collect::<Value>(), "EnableTagOverride": service.enable_tag_override,
        "Weights": service.weights.map(|(passing, warning)| json!({"Passing": passing, "Warning": warning})),
        "Checks": checks.iter().map(check_definition).collect::<Value>(),
    });
    marked(definition, instance)
}

pub(super) fn marked(mut definition: Value, instance: &str) -> Value {
    definition["Meta"]["external-source"] = "nomad".into();
    definition["Meta"][MARK] = format!("{instance}-{:x}", digest(&[&definition.to_string()])).into();
    definition
}

fn check_definition(Target { id, name, address, check }: &Target) -> Value {
    let span = |duration: Duration| format!("{}ms", duration.as_millis());
    let timing = json!({"Interval": span(check.interval), "Timeout": span(check.timeout), "TLSSkipVerify": check.skips_tls_check});
    let parts = match &check.probe {
        Probe::Tcp => [json!({"TCP": address}), timing],
        Probe::Http { protocol, method, path, headers, body } => {
            let body = Some(body).filter(|body| !body.is_empty());
            [
                json!({"HTTP": super::probe::url(protocol, address, path), "Method": method, "Header": headers, "Body": body}),
                timing,
            ]
        }
        Probe::Grpc { is_tls, service } => {
            [json!({"GRPC": format!("{address}/{service}"), "GRPCUseTLS": is_tls}), timing]
        }
        Probe::Script(_) => [json!({"TTL": span(check.interval.saturating_add(SCRIPT_SLACK))}), json!({})],
    };
    let parts = [json!({"CheckID": id, "Name": name}), json!(check.for_consul)].into_iter().chain(parts);
    parts.flat_map(|part| part.as_object().cloned()).flatten().filter(|(_, value)| !value.is_null()).collect()
}

/// Tells Consul what a script found.
pub async fn report(registry: &Services, job: JobKey, id: &str, outcome: &CheckOutcome) -> Result<()> {
    let body = json!({"Status": outcome.word(), "Output": outcome.output});
    registry
        .clients
        .consul
        .call(Method::PUT, format!("agent/check/update/{id}"))
        .with(body)
        .for_job(&job)
        .send()
        .await
}

/// Deregisters the services of a data directory that has no running agent. This blocks.
pub fn remove_all(layout: &Layout, configured: Endpoint) -> Result<()> {
    let Ok(url) = std::fs::read_to_string(layout.consul_record()) else { return Ok(()) };
    let consul = Api::consul(Endpoint {
        url,
        token: std::env::var("CONSUL_HTTP_TOKEN").ok().or(configured.token),
        ..configured
    });
    [layout.instance(), super::node::owner(layout)].iter().try_for_each(|owner| {
        block_on(reconcile(&consul, owner, &BTreeMap::new()))?.1.map_or(Ok(()), |(_, error)| Err(error))
    })
}
