//! The routes that list, read, submit and stop jobs.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::response::Response;
use axum::{Extension, Json};
use serde::Deserialize;
use taskward_operations::Operations;
use taskward_operations::types::{Accepted, JobStub, JobSummary};
use taskward_reconciler::store::Origin;
use taskward_reconciler::{Change, Command};

use crate::answers::Turn;
use crate::error::Result;
use crate::query::{Query, Scope, Selection, refuse_any};
use crate::submission::Submission;
use crate::{job_report, job_views, rollouts};

/// Nomad's users expect a purged job to be gone at once, so the answer waits this long for that.
const PURGE_WAIT: Duration = Duration::from_secs(8);

pub async fn list(
    State(api): State<Operations>,
    Extension(scope): Extension<Scope>,
    Query(selection): Query<Selection>,
) -> Result<(HeaderMap, Response)> {
    // These are the filters with which Nomad's CLI looks for a job to launch.
    let is_wanted: fn(&JobStub) -> bool = match &*selection.filter {
        "Periodic is not nil" => |job| job.periodic,
        "ParentID == \"\" and ParameterizedJob is not nil" => {
            |job| job.parameterized_job && job.parent_id.is_empty()
        }
        _ => selection.refuse_filter().map(|()| |_: &JobStub| true)?,
    };
    let turn = Turn::for_state(None).await?;
    api.reconciler.send(Command::CheckSupervisor).await?;
    let mut jobs: Vec<JobStub> =
        api.reconciler.read().job_states().map(|job| job_views::stub(&job)).collect();
    jobs.retain(|job| {
        scope.covers(&job.namespace) && job.id.0.starts_with(&selection.prefix) && is_wanted(job)
    });
    // A space separates the parts, as an id has none. Among jobs with one id, the default namespace sorts first.
    let key = |job: &JobStub| match &*job.namespace.0 {
        "default" => format!("{} ", job.id),
        other => format!("{} {other}", job.id),
    };
    Ok((selection.page(&mut jobs, key), turn.answer(|| jobs).await?))
}

pub async fn read(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Extension(scope): Extension<Scope>,
) -> Result<Response> {
    let key = scope.key(id);
    let turn = Turn::for_source(&key).await?;
    let job = api
        .reconciler
        .read()
        .job_state(&key)
        .map(|job| job_views::whole(job.status, &job.entry.record, &job.entry.current));
    turn.answer(job?).await
}

pub async fn summary(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Extension(scope): Extension<Scope>,
) -> Result<Json<JobSummary>> {
    let key = scope.key(id);
    Ok(Json(job_views::summary(&api.reconciler.read().job_state(&key)?)))
}

pub async fn report(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Extension(scope): Extension<Scope>,
) -> Result<Response> {
    let key = scope.key(id);
    let turn = Turn::for_state(Some(&key)).await?;
    api.reconciler.send(Command::CheckSupervisor).await?;
    api.reconciler.send(Command::PlanNow(key.clone())).await?;
    let report = job_report::report(&api, &key)?;
    turn.answer(|| report).await
}

pub async fn submit(
    State(api): State<Operations>,
    id: Option<Path<String>>,
    Extension(scope): Extension<Scope>,
    body: Bytes,
) -> Result<Json<Accepted>> {
    Submission::from_body(&api, id.map(|id| id.0), scope, body)
        .await?
        .submit(&api, Origin::Submitted)
        .await
        .map(Json)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stop {
    purge: Option<bool>,
    no_shutdown_delay: Option<bool>,
    // These are accepted and ignored: a single machine has one region and no evaluation queue.
    #[serde(rename = "global")]
    _global: Option<bool>,
    #[serde(rename = "eval_priority")]
    _eval_priority: Option<u32>,
}

pub async fn stop(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Extension(scope): Extension<Scope>,
    Query(options): Query<Stop>,
) -> Result<Json<Accepted>> {
    refuse_any([(options.no_shutdown_delay, "no_shutdown_delay on a standalone node")])?;
    let key = scope.key(id);
    if options.purge != Some(true) {
        let version = api.reconciler.send(Command::ChangeJob(Change::Stop(key.clone()))).await?;
        return Ok(Json(Accepted {
            version,
            eval_id: rollouts::eval_id(&key, version),
            warnings: String::new(),
        }));
    }

    let version = api.reconciler.send(Command::ChangeJob(Change::Purge(key.clone()))).await?;
    let mut index = api.reconciler.index.clone();
    let gone =
        async { while api.reconciler.read().job_state(&key).is_ok() && index.changed().await.is_ok() {} };
    let _ = tokio::time::timeout(PURGE_WAIT, gone).await;
    // The evaluation goes with the job, so there is none to follow.
    Ok(Json(Accepted { version, eval_id: String::new(), warnings: String::new() }))
}
