//! The routes that read allocations.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use taskward_model::ids::AllocId;
use taskward_model::job::{NetworkMode, Task};
use taskward_model::ports::PortKind;
use taskward_nomad::messages::calls::AllocUsage;
use taskward_operations::{Operations, views};
use taskward_reconciler::Command;

use crate::answers::Turn;
use crate::error::{Error, Result};
use crate::job_views::{self, set};
use crate::query::{Query, Scope, Selection, has_id_prefix, refuse_any};
use crate::rollouts;

pub async fn list(
    State(api): State<Operations>,
    job: Option<Path<String>>,
    Extension(scope): Extension<Scope>,
    Query(selection): Query<Selection>,
) -> Result<(HeaderMap, Response)> {
    selection.refuse_filter()?;
    let key = job.map(|Path(id)| scope.key(id));
    let turn = Turn::for_state(key.as_ref()).await?;
    let mut found = api.allocations(key.as_ref()).await?;

    let prefix = &selection.prefix;
    found.retain(|alloc| {
        scope.covers(&alloc.namespace) && (prefix.is_empty() || has_id_prefix(&alloc.id.to_string(), prefix))
    });
    Ok((selection.page(&mut found, |alloc| alloc.id.to_string()), turn.answer(|| found).await?))
}

pub async fn read(State(api): State<Operations>, Path(id): Path<AllocId>) -> Result<Response> {
    let job = api.reconciler.read().alloc(id).map(|alloc| alloc.state.job.clone());
    let turn = Turn::for_source(&job.ok_or_else(|| Error::no_alloc(id))?).await?;
    turn.answer(whole(&api, id).ok_or_else(|| Error::no_alloc(id))?).await
}

fn whole(api: &Operations, id: AllocId) -> Option<impl FnOnce() -> Value + use<>> {
    let (mut json, reconciler) = (without_job(api, id)?, api.reconciler.read());
    let alloc = reconciler.alloc(id)?;
    let job = reconciler.job_state(&alloc.state.job).ok()?;
    let source = job_views::whole(job.status, job.entry.record_of(alloc.state.version)?, &alloc.job);
    Some(move || {
        json["Job"] = source();
        json
    })
}

/// The allocation's list entry, plus its resources and as little of its job as Nomad's CLI needs.
pub fn without_job(api: &Operations, id: AllocId) -> Option<Value> {
    let reconciler = api.reconciler.read();
    let stored = reconciler.stored_alloc(id)?;
    let (alloc, item) = (stored.alloc, views::allocation(&api.host, &stored));
    let (job, group) = (reconciler.job_state(&alloc.state.job).ok()?, alloc.group()?);
    let record = job.entry.record_of(alloc.state.version)?;

    let ports = |is_dynamic: bool| -> Vec<_> {
        let both = item.allocated_resources.shared.ports.iter().zip(&alloc.state.ports);
        both.filter(|(_, port)| (port.kind == PortKind::Dynamic) == is_dynamic)
            .map(|(shown, _)| shown)
            .collect()
    };
    let mode = match group.network.mode {
        NetworkMode::Host => String::new(),
        NetworkMode::Bridge => "bridge".into(),
        NetworkMode::Cni => format!("cni/{}", group.network.cni_name),
        NetworkMode::None => "none".into(),
    };
    let resources = |task: &Task| {
        let it = task.resources;
        json!({
            "CPU": it.cpu_mhz, "Cores": it.cores, "MemoryMB": it.memory_mb,
            "MemoryMaxMB": it.memory_max_mb.filter(|&most| most > 0),
        })
    };
    let tasks: BTreeMap<_, _> = group.tasks.iter().map(|(name, task)| (name, resources(task))).collect();
    let disk = group.disk_mb;
    let sum =
        |amount: fn(&Task) -> u32| group.tasks.values().map(|task| u64::from(amount(task))).sum::<u64>();
    let next = job.allocs.iter().find(|other| other.state.previous == Some(id));

    let mut json = json!(item);
    let network = json!({"Mode": mode, "DynamicPorts": ports(true), "ReservedPorts": ports(false)});
    set(&mut json["AllocatedResources"]["Shared"], json!({"DiskMB": disk, "Networks": [network]}));
    let rest = json!({
        "EvalID": rollouts::eval_id(&record.key, record.version), "DeploymentID": rollouts::deployment_id(record),
        "NextAllocation": next.map(|next| next.state.id), "Metrics": {"NodesEvaluated": 1},
        "Resources": {"CPU": sum(|it| it.resources.cpu_mhz), "MemoryMB": sum(|it| it.resources.memory_mb), "DiskMB": disk},
        "Job": {"ID": record.key.id, "Type": alloc.job.job.kind.as_str(), "Version": record.shown_version()},
        "TaskResources": tasks,
    });
    set(&mut json, rest);
    Some(json)
}

pub async fn stats(State(api): State<Operations>, Path(id): Path<AllocId>) -> Result<Json<AllocUsage>> {
    Ok(Json(api.usage(id, "").await?))
}

pub async fn checks(State(api): State<Operations>, Path(id): Path<AllocId>) -> Result<Response> {
    Ok(Json(api.checks(id, None)?).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stop {
    no_shutdown_delay: Option<bool>,
    /// This is accepted and ignored, since the allocation is always replaced.
    #[serde(rename = "reschedule")]
    _reschedule: Option<bool>,
}

pub async fn stop(
    State(api): State<Operations>,
    Path(id): Path<AllocId>,
    Query(options): Query<Stop>,
) -> Result<Json<Value>> {
    refuse_any([(options.no_shutdown_delay, "no_shutdown_delay on a standalone node")])?;
    let key = api.alloc(id)?.state.job;
    api.reconciler.send(Command::Replace(id)).await?;
    api.reconciler.stored().await;
    Ok(Json(
        json!({"EvalID": rollouts::eval_id(&key, api.reconciler.read().job_state(&key)?.entry.record.version)}),
    ))
}
