//! The routes about a job's versions: its history, and the new ones that a revert or a change of scale makes.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use taskward_model::ids::JobKey;
use taskward_model::job::diff::Diff;
use taskward_operations::Operations;
use taskward_operations::types::Accepted;
use taskward_reconciler::store::{JobRecord, Origin};
use taskward_runtime::blocking::PARSING;

use crate::answers::Turn;
use crate::error::{Error, Result};
use crate::job_views;
use crate::query::{Body, Query, Scope};
use crate::submission::Submission;

/// The job's versions, the latest first.
fn records(api: &Operations, key: &JobKey) -> Result<Vec<JobRecord>> {
    let reconciler = api.reconciler.read();
    let job = reconciler.job_state(key)?.entry;
    Ok([&job.record].into_iter().chain(job.earlier.values().rev()).cloned().collect())
}

fn find(records: &[JobRecord], version: u64) -> Result<&JobRecord> {
    records.iter().find(|record| record.version == version).ok_or_else(|| {
        let kept: Vec<_> = records.iter().rev().map(|record| record.version.to_string()).collect();
        Error::new(
            StatusCode::NOT_FOUND,
            format!("the job has no version {version}; those on record are {}", kept.join(", ")),
        )
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct History {
    #[serde(default)]
    diffs: bool,
    /// The version to compare each with, in place of the one before it.
    diff_version: Option<u64>,
}

pub async fn history(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Extension(scope): Extension<Scope>,
    Query(options): Query<History>,
) -> Result<Response> {
    let key = scope.key(id);
    let turn = Turn::for_source(&key).await?;
    let (records, status) = (records(&api, &key)?, api.reconciler.read().job_state(&key)?.status);
    let base = options.diff_version.map(|version| find(&records, version).cloned()).transpose()?;
    turn.answer(move || {
        let whole = |record: &JobRecord| {
            let mut job = job_views::whole(status, record, &record.read())();
            job["StatusDescription"] = describe(record).into();
            job
        };
        let before = |at: usize| base.as_ref().or(records.get(at + 1)).filter(|_| options.diffs);
        let diffs = records
            .iter()
            .enumerate()
            .map_while(|(at, record)| Some(Diff::between(&before(at)?.source, &record.source)));
        json!({"Versions": records.iter().map(whole).collect::<Value>(), "Diffs": diffs.collect::<Vec<_>>()})
    })
    .await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Which {
    version: u64,
}

/// A version as it was submitted. That is JSON, since the agent never gets a job's HCL.
pub async fn submitted(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Extension(scope): Extension<Scope>,
    Query(which): Query<Which>,
) -> Result<Response> {
    let key = scope.key(id);
    let source = Arc::clone(&find(&records(&api, &key)?, which.version)?.source);
    Turn::for_source(&key)
        .await?
        .answer(move || json!({"Format": "json", "Source": source.to_string()}))
        .await
}

fn describe(record: &JobRecord) -> String {
    match &record.origin {
        Origin::Restored(version) if version + 1 == record.version => "started again".into(),
        Origin::Submitted | Origin::Servers { .. } => "submitted".into(),
        Origin::Reverted(version) => format!("reverted to version {version} after a failed deployment"),
        Origin::Restored(version) => format!("reverted to version {version}"),
        Origin::Scaled => "scaled".into(),
        Origin::Child { .. } => "launched".into(),
        Origin::StandIn => "its record was lost".into(),
    }
}

/// A launch cannot become a job of its own, and a placeholder has nothing to run.
fn check_reusable(record: &JobRecord) -> Result<()> {
    match record.origin {
        Origin::Child { .. } => Err(Error::invalid("this is a launch of another job; change that one")),
        Origin::StandIn => Err(Error::invalid("the job's record was lost; submit it again")),
        _ => Ok(()),
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Revert {
    job_version: u64,
    enforce_prior_version: Option<u64>,
}

/// Reverting a stopped job to its latest version starts it again.
pub async fn revert(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Extension(scope): Extension<Scope>,
    Body(request): Body<Revert>,
) -> Result<Json<Accepted>> {
    let records = records(&api, &scope.key(id))?;
    let (latest, wanted) = (&records[0], find(&records, request.job_version)?);
    check_reusable(wanted)?;
    let is_latest = wanted.version == latest.version;
    if (is_latest && !latest.stopped)
        || request.enforce_prior_version.is_some_and(|prior| prior != latest.version)
    {
        return Err(Error::new(
            StatusCode::CONFLICT,
            format!("the job is at version {} now", latest.version),
        ));
    }
    let submission = Submission::check(&api, Arc::clone(&wanted.source), Some(latest.modify_index())).await?;
    submission.submit(&api, Origin::Restored(wanted.version)).await.map(Json)
}

/// The changes of a group's scale among the versions on record.
fn scalings(records: &[JobRecord], group: &str) -> Value {
    let count = |record: &JobRecord| {
        record.source["TaskGroups"]
            .as_array()?
            .iter()
            .find(|it| it["Name"] == group)
            .map(|it| it["Count"].as_u64().unwrap_or(1))
    };
    let changes = records
        .windows(2)
        .filter(|pair| pair[0].origin == Origin::Scaled && count(&pair[0]) != count(&pair[1]));
    changes.map(|pair| json!({"Time": pair[0].submitted, "Count": count(&pair[0]), "PreviousCount": count(&pair[1])})).collect()
}

pub async fn scale_status(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Extension(scope): Extension<Scope>,
) -> Result<Json<Value>> {
    let (key, reconciler) = (scope.key(id), api.reconciler.read());
    let job = reconciler.job_state(&key)?;
    let (summary, records) = (job_views::summary(&job).summary, records(&api, &key)?);
    let groups = job.entry.current.job.groups.iter().map(|group| {
        let (running, starting) = summary.get(&group.name).map_or((0, 0), |it| (it.running, it.starting));
        (&group.name, json!({"Desired": group.count, "Placed": running + starting, "Running": running, "Events": scalings(&records, &group.name.0)}))
    });
    let (groups, record) = (groups.collect::<BTreeMap<_, _>>(), &job.entry.record);
    Ok(Json(json!({
        "JobID": key.id, "Namespace": key.namespace, "JobModifyIndex": record.modify_index(),
        "JobStopped": record.stopped, "TaskGroups": groups,
    })))
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Scale {
    count: u32,
    /// It may leave out the group if the job has only one.
    #[serde(default)]
    target: BTreeMap<String, String>,
    /// Zero asks for no check.
    #[serde(default)]
    job_modify_index: u64,
}

pub async fn scale(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Extension(scope): Extension<Scope>,
    Body(request): Body<Scale>,
) -> Result<Json<Accepted>> {
    let record = api.reconciler.read().job_state(&scope.key(id))?.entry.record.clone();
    check_reusable(&record)?;
    if record.stopped {
        return Err(Error::new(StatusCode::CONFLICT, "the job is stopped; start it first"));
    }
    let if_index =
        if request.job_modify_index == 0 { record.modify_index() } else { request.job_modify_index };
    let source = PARSING.run(move || scaled(&record.source, &request)).await.map_err(Error::internal)??;
    Submission::check(&api, Arc::new(source), Some(if_index))
        .await?
        .submit(&api, Origin::Scaled)
        .await
        .map(Json)
}

fn scaled(source: &Value, request: &Scale) -> Result<Value> {
    let groups = source["TaskGroups"].as_array().into_iter().flatten();
    let names: Vec<&str> = groups.map(|group| group["Name"].as_str().unwrap_or_default()).collect();
    let wanted = request.target.get("Group").filter(|name| !name.is_empty());
    let at =
        wanted.map_or((names.len() == 1).then_some(0), |wanted| names.iter().position(|name| name == wanted));
    let at =
        at.ok_or_else(|| Error::invalid(format!("name one of the job's groups: {}", names.join(", "))))?;
    let mut source = source.clone();
    source["TaskGroups"][at]["Count"] = request.count.into();
    Ok(source)
}
