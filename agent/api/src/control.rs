//! The routes that act on what is already there: restart, signal, dispatch and collect.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use taskward_model::ids::AllocId;
use taskward_model::job::Job;
use taskward_operations::Operations;
use taskward_operations::types::{Collected, Dispatched};
use taskward_reconciler::store::Origin;
use taskward_reconciler::{Change, Command};
use taskward_runtime::blocking::PARSING;
use taskward_runtime::clock;

use crate::error::{Error, Result};
use crate::query::{Body, Scope};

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
    let change = PARSING.run(read).await.map_err(Error::internal)??;
    let dispatched_job_id = change.key().id.clone();
    api.reconciler.send(Command::ChangeJob(change)).await?;
    Ok(Json(Dispatched { dispatched_job_id }))
}

pub async fn collect(State(api): State<Operations>) -> Result<Json<Collected>> {
    Ok(Json(api.collect(None).await?))
}
