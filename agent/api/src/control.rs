//! The routes that act on what is already there: restart, signal, dispatch, launch and collect.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use taskward_model::ids::{AllocId, JobKey};
use taskward_model::job::{Job, child};
use taskward_operations::Operations;
use taskward_operations::types::{Collected, Dispatched};
use taskward_reconciler::store::Origin;
use taskward_reconciler::{Change, Command};
use taskward_runtime::blocking::PARSING;
use taskward_runtime::clock;

use crate::error::{Error, Result};
use crate::query::{Body, Scope, refuse_any};
use crate::rollouts;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
pub struct Restart {
    #[serde(default)]
    task_name: String,
    #[serde(default)]
    all_tasks: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
pub struct SignalRequest {
    #[serde(default)]
    task: String,
    signal: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
pub struct Dispatch {
    meta: Option<BTreeMap<String, String>>,
    /// In base64.
    payload: Option<String>,
    id_prefix_template: Option<String>,
    // These are accepted and ignored: the path names the job, and a single machine has no queue.
    #[serde(rename = "JobID")]
    _job_id: Option<String>,
    #[serde(rename = "Priority")]
    _priority: Option<u32>,
}

pub async fn restart(
    State(api): State<Operations>,
    Path(id): Path<AllocId>,
    Body(request): Body<Restart>,
) -> Result<Json<()>> {
    Ok(Json(api.restart(id, &request.task_name, request.all_tasks).await?))
}

pub async fn signal(
    State(api): State<Operations>,
    Path(id): Path<AllocId>,
    Body(request): Body<SignalRequest>,
) -> Result<Json<()>> {
    Ok(Json(api.signal(id, &request.task, &request.signal).await?))
}

pub async fn dispatch(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Extension(scope): Extension<Scope>,
    Body(request): Body<Dispatch>,
) -> Result<Json<Dispatched>> {
    refuse_any([(
        request.id_prefix_template.map(|text| !text.is_empty()),
        "IdPrefixTemplate (-id-prefix-template)",
    )])?;
    let payload = BASE64_STANDARD.decode(request.payload.unwrap_or_default());
    let payload = payload.map_err(|error| {
        Error::new(StatusCode::BAD_REQUEST, format!("the payload is not base64: {error}"))
    })?;
    let (key, meta) = (scope.key(id), request.meta.unwrap_or_default());
    if meta.values().any(|value| value.contains('\0')) {
        return Err(Error::new(StatusCode::BAD_REQUEST, "a meta value holds a NUL character"));
    }
    let ((parent, parameters), node) = (api.reconciler.read().dispatchable(&key)?, api.host.node());
    let read = move || {
        let now = clock::now().wall;
        let unique = format!("{}-{:08x}", now / 1_000_000_000, uuid::Uuid::new_v4().as_fields().0);
        let source =
            parameters.dispatch(&key.id, &parent, meta, &payload, &unique).map_err(Error::invalid)?;
        let job = Job::read_stored(&source);
        if let Some(finding) = job.check_sizes(&source).pop() {
            return Err(Error::invalid(finding.message));
        }
        job.precompute(&node.facts, now);
        Ok(Change::Submit(Box::new(job), Arc::new(source), Origin::Child { parent: key.id, payload }))
    };
    submit_child(&api, PARSING.run(read).await.map_err(Error::internal)??).await
}

/// Launches a periodic job now. As in Nomad, `prohibit_overlap` does not prevent that.
pub async fn launch(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Extension(scope): Extension<Scope>,
) -> Result<Json<Dispatched>> {
    let key = scope.key(id);
    let (source, payload) = api.reconciler.read().launchable(&key)?;
    // A launch is named after its second, so there can be only one in each.
    let is_taken = |time| {
        api.reconciler
            .read()
            .job_state(&JobKey { id: child::periodic_id(&key.id, time), ..key.clone() })
            .is_ok()
    };
    let mut now = clock::now().wall;
    while is_taken(now) {
        tokio::time::sleep(Duration::from_millis(100)).await;
        now = clock::now().wall;
    }
    let node = api.host.node();
    let read = move || {
        let source = child::periodic(&key.id, &source, now);
        let job = Job::read_stored(&source);
        job.precompute(&node.facts, now);
        Change::Submit(Box::new(job), Arc::new(source), Origin::Child { parent: key.id, payload })
    };
    submit_child(&api, PARSING.run(read).await.map_err(Error::internal)?).await
}

async fn submit_child(api: &Operations, change: Change) -> Result<Json<Dispatched>> {
    let key = change.key().clone();
    let version = api.reconciler.send(Command::ChangeJob(change)).await?;
    Ok(Json(Dispatched { eval_id: rollouts::eval_id(&key, version), dispatched_job_id: key.id }))
}

pub async fn collect(State(api): State<Operations>) -> Result<Json<Collected>> {
    Ok(Json(api.collect(None).await?))
}
