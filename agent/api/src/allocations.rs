//! The routes that read allocations.

use std::collections::BTreeMap;

use axum::extract::{Path, Query, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};
use taskward_model::ids::AllocId;
use taskward_model::job::{NetworkMode, Task};
use taskward_model::ports::PortKind;
use taskward_nomad::messages::calls::AllocUsage;
use taskward_operations::{Operations, views};

use crate::answers::Turn;
use crate::error::{Error, Result};
use crate::job_views::{self, set};
use crate::query::{Scope, Selection};
use crate::rollouts;

pub async fn list(
    State(api): State<Operations>,
    job: Option<Path<String>>,
    Extension(scope): Extension<Scope>,
    Query(selection): Query<Selection>,
) -> Result<(HeaderMap, Response)> {
    let key = job.map(|Path(id)| scope.key(id));
    let turn = Turn::for_state(key.as_ref()).await?;
    let mut found = api.allocations(key.as_ref()).await?;
    // Nomad's CLI may drop an id's dashes.
    let prefix = selection.prefix.replace('-', "");
    found.retain(|alloc| {
        scope.covers(&alloc.namespace)
            && (prefix.is_empty() || alloc.id.0.simple().to_string().starts_with(&prefix))
    });
    Ok((selection.page(&mut found, |alloc| alloc.id.to_string()), turn.answer(|| found).await?))
}

pub async fn read(State(api): State<Operations>, Path(id): Path<AllocId>) -> Result<Response> {
    let job = api.reconciler.read().alloc(id).map(|alloc| alloc.state.job.clone());
    let turn = Turn::for_source(&job.ok_or_else(|| Error::no_alloc(id))?).await?;
    turn.answer(whole(&api, id).ok_or_else(|| Error::no_alloc(id))?).await
}

/// The full allocation: its list entry, plus its job and its resources.
fn whole(api: &Operations, id: AllocId) -> Option<impl FnOnce() -> Value + use<>> {
    let reconciler = api.reconciler.read();
    let stored = reconciler.stored_alloc(id)?;
    let (alloc, item) = (stored.alloc, views::allocation(&api.host, &stored));
    let (job, group) = (reconciler.job_state(&alloc.state.job).ok()?, alloc.group()?);
    let record = job.entry.record_of(alloc.state.version)?;
    let source = job_views::whole(&job, record, &alloc.job);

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
    let next = job.allocs.iter().find(|other| other.state.previous == Some(id));

    let mut json = json!(item);
    let network = json!({"Mode": mode, "DynamicPorts": ports(true), "ReservedPorts": ports(false)});
    set(&mut json["AllocatedResources"]["Shared"], json!({"DiskMB": disk, "Networks": [network]}));
    let rest = json!({
        "EvalID": rollouts::eval_id(&record.key, record.version), "DeploymentID": rollouts::deployment_id(record),
        "NextAllocation": next.map(|next| next.state.id), "Metrics": {"NodesEvaluated": 1},
        "Resources": {"DiskMB": disk}, "TaskResources": tasks,
    });
    set(&mut json, rest);
    Some(move || {
        json["Job"] = source();
        json
    })
}

pub async fn stats(State(api): State<Operations>, Path(id): Path<AllocId>) -> Result<Json<AllocUsage>> {
    Ok(Json(api.usage(id, "").await?))
}

pub async fn checks(State(api): State<Operations>, Path(id): Path<AllocId>) -> Result<Response> {
    Ok(Json(api.checks(id, None)?).into_response())
}
