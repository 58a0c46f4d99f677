//! The routes that say what a submission would do, and change nothing.

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use serde_json::{Value, json};
use taskward_model::ids::{GroupName, TaskName};
use taskward_model::job::Job;
use taskward_model::job::diff::{Diff, Edit};
use taskward_model::planner::{Preview, Updates};
use taskward_model::time::rfc3339;
use taskward_operations::Operations;
use taskward_runtime::clock;

use crate::answers::Turn;
use crate::error::{Error, Result};
use crate::query::Scope;
use crate::rollouts;
use crate::submission::Submission;

pub async fn plan(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Extension(scope): Extension<Scope>,
    body: Bytes,
) -> Result<Response> {
    let Submission { job, source, warnings, .. } = Submission::from_body(&api, Some(id), scope, body).await?;
    let turn = Turn::for_source(&job.key).await?;
    let (preview, before) = {
        let reconciler = api.reconciler.read();
        let before =
            reconciler.job_state(&job.key).ok().map(|it| (it.entry.record.clone(), it.entry.current.clone()));
        (reconciler.preview(job.clone(), &source)?, before)
    };
    turn.answer(move || {
        let (record, version) = before.unzip();
        let mut diff = Diff::between(record.as_ref().map_or(&Value::Null, |record| &record.source), &source);
        annotate(&mut diff, &preview, version.as_ref().map(|version| &version.job), &job);
        let periodic = job.periodic.as_ref().filter(|periodic| periodic.enabled && job.parameters.is_none());
        json!({
            "JobModifyIndex": record.map_or(0, |record| record.modify_index()),
            "Diff": diff,
            "Annotations": {"DesiredTGUpdates": preview.updates},
            "FailedTGAllocs": rollouts::failures(&preview.holds),
            "NextPeriodicLaunch": periodic.and_then(|it| rfc3339(it.schedule.next_after(clock::now().wall)?)),
            "Warnings": warnings,
        })
    })
    .await
}

/// The words are those that Nomad's CLI has colours for.
fn annotate(diff: &mut Diff, preview: &Preview, before: Option<&Job>, job: &Job) {
    for group in &mut diff.task_groups {
        let name = GroupName(group.name.clone());
        let updates: Updates = preview.updates.get(&name).copied().unwrap_or_default();
        let counts = [
            ("create", updates.place),
            ("destroy", updates.stop),
            ("create/destroy update", updates.destructive_update),
            ("in-place update", updates.in_place_update),
            ("canary", updates.canary),
            ("ignore", updates.ignore),
        ];
        group.updates = counts
            .into_iter()
            .filter(|(_, count)| *count > 0)
            .map(|(kind, count)| (kind.into(), count))
            .collect();
        for task in &mut group.tasks {
            let [old, new] =
                [before, Some(job)].map(|job| job?.group(&name)?.tasks.get(&TaskName(task.name.clone())));
            let effect = match (old, new) {
                _ if task.edit == Edit::None => continue,
                (Some(old), Some(new)) if old.runs_the_same_as(new) => "forces in-place update",
                (Some(_), Some(_)) => "forces create/destroy update",
                (None, _) => "forces create",
                (_, None) => "forces destroy",
            };
            task.annotations.push(effect.into());
        }
    }
    // Nomad's CLI takes a diff with no edit to mean that nothing would happen, which is not so for a stopped job.
    if diff.edit == Edit::None
        && preview.updates.values().any(|it| it.place + it.stop + it.destructive_update > 0)
    {
        diff.edit = Edit::Edited;
    }
}

pub async fn validate(
    State(api): State<Operations>,
    Extension(scope): Extension<Scope>,
    body: Bytes,
) -> Result<Json<Value>> {
    match Submission::from_body(&api, None, scope, body).await {
        Ok(submission) => Ok(Json(json!({"DriverConfigValidated": true, "Warnings": submission.warnings}))),
        Err(Error(StatusCode::BAD_REQUEST, failure)) => Ok(Json(
            json!({"ValidationErrors": failure.error.lines().collect::<Vec<_>>(), "Error": failure.error}),
        )),
        Err(error) => Err(error),
    }
}
