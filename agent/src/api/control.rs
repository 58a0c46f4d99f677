//! The routes that act on what is already there: restart, signal, dispatch and collect.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::Signal;

use super::error::{Error, Result};
use super::query::{Body, Scope};
use super::routes::Api;
use super::types::{Collected, Dispatched};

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

/// No name means every task.
fn task(name: String) -> Option<TaskName> {
    (!name.is_empty()).then_some(TaskName(name))
}

pub async fn restart(
    State(api): State<Api>,
    Path(id): Path<AllocId>,
    Body(request): Body<Restart>,
) -> Result<Json<()>> {
    if request.all_tasks {
        return Err(Error::invalid(
            "Taskward does not support AllTasks; without it every running task restarts",
        ));
    }
    api.ask(move |reconciler| reconciler.restart(id, task(request.task_name))).await??.await;
    Ok(Json(()))
}

pub async fn signal(
    State(api): State<Api>,
    Path(id): Path<AllocId>,
    Body(request): Body<SignalRequest>,
) -> Result<Json<()>> {
    let unknown = || {
        Error::new(StatusCode::BAD_REQUEST, format!("{:?} is not a signal like \"SIGHUP\"", request.signal))
    };
    let signal = Signal::named(&request.signal).ok_or_else(unknown)?;
    Ok(Json(api.ask(move |reconciler| reconciler.signal(id, task(request.task), signal)).await??))
}

pub async fn dispatch(
    State(api): State<Api>,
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
    let change = api.ask(move |reconciler| reconciler.dispatch(key, meta, payload)).await??;
    let dispatched_job_id = change.key().id.clone();
    api.change(change).await?;
    Ok(Json(Dispatched { dispatched_job_id }))
}

pub async fn collect(State(api): State<Api>) -> Result<Json<Collected>> {
    Ok(Json(api.reconciler.collect(|_| true).await.ok_or_else(Error::ending)?))
}
