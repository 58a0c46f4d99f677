//! A standalone node as Nomad's CLI expects to find it: as the one node of a cluster, with a search for any id.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use taskward_operations::usage::MOMENT;
use taskward_operations::{Operations, host_usage};
use taskward_runtime::driver::Fingerprint;

use crate::answers::Turn;
use crate::error::{Error, Result};
use crate::job_views::set;
use crate::query::{Body, Query, Scope, Selection, has_id_prefix};
use crate::{allocations, rollouts};

/// A search gives this many ids of each kind, as in Nomad.
const MAX_MATCHES: usize = 20;

pub fn routes() -> Router<Operations> {
    Router::new()
        .route("/v1/nodes", get(list))
        .route("/v1/node/pools", get(crate::error::lacking))
        .route("/v1/node/{id}", get(read))
        .route("/v1/node/{id}/allocations", get(allocs))
        .route("/v1/client/stats", get(stats))
        .route("/v1/agent/self", get(agent))
        .route("/v1/search", post(search).put(search))
}

fn own_id(api: &Operations) -> String {
    api.host.node().fact("node.unique.id")
}

fn check_id(api: &Operations, id: &str) -> Result<()> {
    (id == own_id(api))
        .then_some(())
        .ok_or_else(|| Error::new(StatusCode::NOT_FOUND, format!("there is no node {id:?}")))
}

/// It has no `HTTPAddr`, so the CLI asks for logs and files on the connection that it has.
fn describe(api: &Operations) -> Value {
    let (node, resources) = (api.host.node(), &api.host.resources);
    let family = |prefix: &str| -> BTreeMap<_, _> {
        node.facts.iter().filter_map(|(name, value)| Some((name.strip_prefix(prefix)?, value))).collect()
    };
    let drivers = api.drivers.all().iter().map(|driver| {
        let (is_detected, problem) = match driver.fingerprint() {
            Fingerprint::Healthy => (true, None),
            Fingerprint::Unhealthy(cause) => (true, Some(cause)),
            Fingerprint::Undetected(cause) => (false, Some(cause)),
            Fingerprint::Pending => (false, Some("it has not been needed yet".into())),
        };
        (
            driver.name(),
            json!({"Detected": is_detected, "Healthy": problem.is_none(), "HealthDescription": problem}),
        )
    });
    let settings = api.host.reloadable.borrow();
    let volumes = settings
        .host_volumes
        .iter()
        .map(|(name, it)| (name, json!({"Path": it.path, "ReadOnly": it.read_only})));
    let amounts = |cpu_mhz, memory_mb, disk_mb| json!({"Cpu": {"CpuShares": cpu_mhz}, "Memory": {"MemoryMB": memory_mb}, "Disk": {"DiskMB": disk_mb}});
    let (total, reserved) = (resources.total, resources.total - resources.capacity);
    let mut json = json!({
        "ID": own_id(api), "Status": "ready", "SchedulingEligibility": "eligible",
        "Attributes": family("attr."), "Meta": family("meta."),
        "Drivers": drivers.collect::<BTreeMap<_, _>>(), "HostVolumes": volumes.collect::<BTreeMap<_, _>>(),
        "NodeResources": amounts(total.cpu_mhz, total.memory_mb, resources.disk_mb),
        "ReservedResources": amounts(reserved.cpu_mhz, reserved.memory_mb, 0),
    });
    let facts = [
        ("Name", "node.unique.name"),
        ("Datacenter", "node.datacenter"),
        ("NodeClass", "node.class"),
        ("NodePool", "node.pool"),
        ("Address", "attr.unique.network.ip-address"),
        ("Version", "attr.nomad.version"),
    ];
    set(&mut json, facts.into_iter().map(|(key, name)| (key, node.fact(name))).collect());
    json
}

async fn list(State(api): State<Operations>, Query(selection): Query<Selection>) -> Result<Json<Value>> {
    selection.refuse_filter()?;
    Ok(Json(has_id_prefix(&own_id(&api), &selection.prefix).then(|| describe(&api)).into_iter().collect()))
}

async fn read(State(api): State<Operations>, Path(id): Path<String>) -> Result<Json<Value>> {
    check_id(&api, &id).map(|()| Json(describe(&api)))
}

async fn allocs(State(api): State<Operations>, Path(id): Path<String>) -> Result<Response> {
    check_id(&api, &id)?;
    let turn = Turn::for_state(None).await?;
    let ids: Vec<_> = api.reconciler.read().allocs().map(|alloc| alloc.state.id).collect();
    let all: Vec<_> = ids.into_iter().filter_map(|id| allocations::without_job(&api, id)).collect();
    turn.answer(|| all).await
}

async fn stats(State(api): State<Operations>) -> Result<Response> {
    Ok(Json(host_usage::measure(&api.host, MOMENT).await?).into_response())
}

async fn agent(State(api): State<Operations>) -> Json<Value> {
    let config = &api.host.config;
    Json(json!({
        "config": {"Region": config.region, "Datacenter": config.datacenter, "UI": {"Enabled": false, "ShowCLIHints": false}},
        "member": {"Status": "none"},
        "stats": {"client": {"node_id": own_id(&api)}, "taskward": {"version": env!("CARGO_PKG_VERSION")}},
    }))
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Search {
    prefix: String,
    context: String,
}

async fn search(
    State(api): State<Operations>,
    Extension(scope): Extension<Scope>,
    Body(Search { prefix, context }): Body<Search>,
) -> Result<Json<Value>> {
    let reconciler = api.reconciler.read();
    let jobs: Vec<_> =
        reconciler.job_states().filter(|job| scope.covers(&job.entry.record.key.namespace)).collect();
    let records = jobs.iter().flat_map(|job| job.entry.earlier.values().chain([&job.entry.record]));
    let mut matches: BTreeMap<&str, Vec<String>> = BTreeMap::from([
        ("jobs", jobs.iter().map(|job| job.entry.record.key.id.0.clone()).collect()),
        ("allocs", jobs.iter().flat_map(|job| &job.allocs).map(|alloc| alloc.state.id.to_string()).collect()),
        ("deployment", records.map(rollouts::deployment_id).filter(|id| !id.is_empty()).collect()),
        ("nodes", vec![own_id(&api)]),
    ]);
    matches.retain(|kind, _| context == "all" || context == *kind);
    if matches.is_empty() {
        return Err(Error::invalid(format!("Taskward does not support a search of {context:?}")));
    }
    let mut truncations = BTreeMap::new();
    for (kind, ids) in &mut matches {
        ids.retain(|id| id.starts_with(&prefix));
        ids.sort();
        truncations.insert(*kind, ids.len() > MAX_MATCHES);
        ids.truncate(MAX_MATCHES);
    }
    Ok(Json(json!({"Matches": matches, "Truncations": truncations})))
}
