//! The routes that list, read, submit and stop jobs.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::Value;
use taskward_model::job::{Finding, Job, Severity};
use taskward_operations::Operations;
use taskward_operations::types::{Accepted, Failure, JobStub, JobSummary};
use taskward_reconciler::store::Origin;
use taskward_reconciler::{Change, Command};
use taskward_runtime::blocking::PARSING;
use taskward_runtime::clock;

use crate::answers::Turn;
use crate::error::{Error, Result};
use crate::query::{Scope, Selection};
use crate::{admission, job_report, job_views, rollouts};

pub async fn list(
    State(api): State<Operations>,
    Extension(scope): Extension<Scope>,
    Query(selection): Query<Selection>,
) -> Result<(HeaderMap, Response)> {
    let turn = Turn::for_state(None).await?;
    api.reconciler.send(Command::CheckSupervisor).await?;
    let mut jobs: Vec<JobStub> =
        api.reconciler.read().job_states().map(|job| job_views::stub(&job)).collect();
    jobs.retain(|job| scope.covers(&job.namespace) && job.id.0.starts_with(&selection.prefix));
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
        .map(|job| job_views::whole(&job, &job.entry.record, &job.entry.current));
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

/// Fields that may accompany the job in a submission, and would change its meaning.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Conditions {
    enforce_index: Option<bool>,
    preserve_counts: Option<bool>,
    preserve_resources: Option<bool>,
}

fn parse(body: &[u8], scope: &Scope) -> Result<Value> {
    let mut source = taskward_jobspec::parse_json(body).map_err(Error::invalid)?;
    let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let conditions: Conditions = serde_json::from_slice(text).map_err(Error::invalid)?;
    refuse_any([
        (conditions.enforce_index, "EnforceIndex (-check-index)"),
        (conditions.preserve_counts, "PreserveCounts (-preserve-counts)"),
        (conditions.preserve_resources, "PreserveResources (-preserve-resources)"),
    ])?;
    // As in Nomad, the request's namespace prevails over the job's.
    let namespace = source["Namespace"].as_str().filter(|name| !name.is_empty()).unwrap_or("default");
    if scope.0.as_ref().is_some_and(|name| !name.is_empty() && name != "*" && name != namespace) {
        source["Namespace"] = scope.namespace().into();
    }
    Ok(source)
}

fn refuse_any<const N: usize>(options: [(Option<bool>, &str); N]) -> Result<()> {
    match options.iter().find(|(is_set, _)| *is_set == Some(true)) {
        Some((_, name)) => Err(Error::invalid(format!("Taskward does not support {name}"))),
        None => Ok(()),
    }
}

pub async fn submit(
    State(api): State<Operations>,
    id: Option<Path<String>>,
    Extension(scope): Extension<Scope>,
    body: Bytes,
) -> Result<Json<Accepted>> {
    // A large job takes long enough to read that it would delay others.
    let read = PARSING.run(move || parse(&body, &scope).map(|source| (Job::read(&source), source)));
    let ((job, mut findings), source) = read.await.map_err(Error::internal)??;
    api.drivers.detect_for(&job).await;
    let node = api.clone();
    let check = PARSING.run(move || {
        findings.extend(taskward_hooks::precheck::check(&job, &source));
        findings.extend(admission::check(&node, &job, &source));
        job.precompute(&node.host.node().facts, clock::now().wall);
        (source, job, findings)
    });
    let (source, job, findings) = check.await.map_err(Error::internal)?;
    if let Some(Path(id)) = id.filter(|id| id.0 != job.key.id.0) {
        return Err(Error::invalid(format!(
            "the path names the job {id:?}, and the body {:?}",
            job.key.id.0
        )));
    }

    let (warnings, findings): (Vec<_>, Vec<_>) =
        findings.into_iter().partition(|finding| finding.severity == Severity::Warning);
    let text = |findings: &[Finding]| {
        findings.iter().map(|finding| &*finding.message).collect::<Vec<_>>().join("\n")
    };
    if !findings.is_empty() {
        return Err(Error(StatusCode::BAD_REQUEST, Failure { error: text(&findings), findings }));
    }
    let (key, is_template) = (job.key.clone(), job.is_template());
    let change = Change::Submit(Box::new(job), Arc::new(source), Origin::Submitted);
    let version = api.reconciler.send(Command::ChangeJob(change)).await?;
    let eval_id = if is_template { String::new() } else { rollouts::eval_id(&key, version) };
    Ok(Json(Accepted { version, eval_id, warnings: text(&warnings) }))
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
    refuse_any([
        (options.purge, "purge: stop the job without it, and it is forgotten after `taskward.history`"),
        (options.no_shutdown_delay, "no_shutdown_delay on a standalone node"),
    ])?;
    let key = scope.key(id);
    let version = api.reconciler.send(Command::ChangeJob(Change::Stop(key.clone()))).await?;
    Ok(Json(Accepted { version, eval_id: rollouts::eval_id(&key, version), warnings: String::new() }))
}
