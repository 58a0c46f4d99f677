//! Evaluations and deployments, which Nomad's CLI follows after a change.
//!
//! Each version of a job has one of each, with an id derived from it. Only a deployment's verdict is
//! stored, with its job. The rest is counted from the allocations.

use std::collections::{BTreeMap, BTreeSet};

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use taskward_model::ids::{GroupName, JobKey};
use taskward_model::job::Group;
use taskward_model::lifecycle::Alloc;
use taskward_model::planner::{Deployment, Hold};
use taskward_operations::types::{Accepted, GroupProgress};
use taskward_operations::{Operations, views};
use taskward_reconciler::store::{JobRecord, Origin};
use taskward_reconciler::{Change, Command, JobState, Reconciler};

use crate::answers::Turn;
use crate::error::{Error, Result};
use crate::job_views;
use crate::query::{Body, Query, Scope, Selection, has_id_prefix};

fn derived_id(kind: &str, key: &JobKey, version: u64) -> String {
    let digest = Sha256::digest(format!("{kind}\0{}\0{}\0{version}", key.namespace, key.id));
    uuid::Uuid::from_bytes(std::array::from_fn(|at| digest[at])).to_string()
}

pub fn eval_id(key: &JobKey, version: u64) -> String {
    derived_id("evaluation", key, version)
}

/// The id of this version's deployment, or an empty string if it has none.
pub fn deployment_id(record: &JobRecord) -> String {
    record
        .deployment
        .as_ref()
        .map(|_| derived_id("deployment", &record.key, record.version))
        .unwrap_or_default()
}

/// Why groups cannot be placed, as Nomad's metrics of a placement.
pub fn failures(holds: &BTreeMap<(GroupName, Hold), u32>) -> BTreeMap<&GroupName, Value> {
    let mut failed = BTreeMap::new();
    for ((group, hold), count) in holds {
        let metrics = match hold {
            Hold::Constraint(text) => json!({"NodesFiltered": 1, "ConstraintFiltered": {text: 1}}),
            Hold::Capacity(text) => json!({"NodesExhausted": 1, "DimensionExhausted": {text: 1}}),
            Hold::Reschedule(_)
            | Hold::NotRescheduled(_)
            | Hold::Rollout
            | Hold::Canaries
            | Hold::Promotion => continue,
        };
        let known =
            failed.entry(group).or_insert(json!({"NodesEvaluated": 1, "CoalescedFailures": count - 1}));
        job_views::set(known, metrics);
    }
    failed
}

/// One version of a job.
struct Rollout<'a> {
    job: &'a JobState<'a>,
    record: &'a JobRecord,
}

impl<'a> Rollout<'a> {
    fn latest(job: &'a JobState<'a>) -> Self {
        Self { job, record: &job.entry.record }
    }

    fn is_wanted(&self) -> bool {
        self.record.version == self.job.entry.record.version && !self.record.stopped
    }

    fn allocs(&self) -> impl Iterator<Item = &'a Alloc> {
        self.job.allocs.iter().copied().filter(|alloc| alloc.state.version == self.record.version)
    }

    /// An earlier version is known only while an allocation has it, since reading a large job again would take long.
    fn groups(&self) -> &'a [Group] {
        let mut versions = [&self.job.entry.current].into_iter().chain(self.allocs().map(|alloc| &alloc.job));
        versions.find(|it| it.version == self.record.version).map_or(&[], |it| &it.job.groups)
    }

    fn evaluation(&self) -> Value {
        let record = self.record;
        let failed = if self.is_wanted() { failures(&self.job.entry.holds) } else { BTreeMap::new() };
        let placed = self.allocs().filter(|alloc| alloc.state.created >= record.submitted);
        json!({
            "ID": eval_id(&record.key, record.version), "Namespace": record.key.namespace, "JobID": record.key.id,
            "Type": self.job.entry.current.job.kind.as_str(), "Priority": job_views::priority(record),
            "TriggeredBy": if record.stopped { "job-deregister" } else { "job-register" },
            "Status": "complete", "FailedTGAllocs": failed, "CreateTime": record.submitted,
            "DeploymentID": if record.stopped { String::new() } else { deployment_id(record) },
            // Nomad's CLI reports an allocation older than this index as modified, and any other as created.
            "CreateIndex": placed.map(|alloc| alloc.state.sequence).min().unwrap_or(u64::from(u32::MAX)),
        })
    }

    fn deployment(&self) -> Option<Value> {
        let record = self.record;
        let (status, description) = match record.deployment.as_ref()? {
            Deployment::Running { .. }
                if self.is_wanted() && self.job.entry.unpromoted().next().is_some() =>
            {
                ("running", "It waits for its canaries to be healthy and promoted".into())
            }
            Deployment::Running { .. } if self.is_wanted() => {
                ("running", "It waits for healthy allocations".into())
            }
            Deployment::Running { .. } => ("cancelled", "The job was stopped, or has a later version".into()),
            Deployment::Successful => ("successful", "Every allocation became healthy".into()),
            Deployment::Failed { reason, .. } => ("failed", format!("It failed: {reason}")),
        };
        Some(json!({
            "ID": deployment_id(record), "Namespace": record.key.namespace, "JobID": record.key.id,
            "JobVersion": record.shown_version(), "Status": status, "StatusDescription": description,
            "TaskGroups": self.progress(self.groups()),
        }))
    }

    fn progress(&self, groups: &[Group]) -> BTreeMap<GroupName, GroupProgress> {
        let progress = |group: &Group| {
            let placed = || self.allocs().filter(|alloc| alloc.state.group == group.name);
            let judged =
                |verdict| placed().filter(|alloc| alloc.state.health.is_healthy() == Some(verdict)).count();
            let promoted = self.record.promoted.contains(&group.name);
            let has_canaries = promoted || placed().any(|alloc| alloc.state.is_canary);
            let progress = GroupProgress {
                auto_revert: group.update?.auto_revert,
                promoted,
                desired_canaries: if has_canaries { group.update?.canary.min(group.count) } else { 0 },
                desired_total: group.count,
                placed_allocs: placed().count(),
                healthy_allocs: judged(true),
                unhealthy_allocs: judged(false),
            };
            Some((group.name.clone(), progress))
        };
        groups.iter().filter_map(progress).collect()
    }
}

/// The latest version's progress, for each group that has rolling updates.
pub fn progress(job: &JobState<'_>) -> BTreeMap<GroupName, GroupProgress> {
    Rollout::latest(job).progress(&job.entry.current.job.groups)
}

/// Looks at the version whose evaluation or deployment has this id.
fn find<T>(api: &Operations, id: String, look: impl Fn(&Reconciler, Rollout<'_>) -> Option<T>) -> Result<T> {
    let missing = Error::new(StatusCode::NOT_FOUND, format!("no version of a job has the id {id:?}"));
    let reconciler = api.reconciler.read();
    let found = reconciler.job_states().find_map(|job| {
        let mut records = job.entry.earlier.values().chain([&job.entry.record]);
        let record = records.find(|it| eval_id(&it.key, it.version) == id || deployment_id(it) == id)?;
        look(&reconciler, Rollout { job: &job, record })
    });
    found.ok_or(missing)
}

pub async fn evaluation(State(api): State<Operations>, Path(id): Path<String>) -> Result<Json<Value>> {
    find(&api, id, |_, rollout| Some(rollout.evaluation())).map(Json)
}

pub async fn deployment(State(api): State<Operations>, Path(id): Path<String>) -> Result<Json<Value>> {
    find(&api, id, |_, rollout| rollout.deployment()).map(Json)
}

pub async fn allocations(State(api): State<Operations>, Path(id): Path<String>) -> Result<Response> {
    let job = find(&api, id.clone(), |_, rollout| Some(rollout.record.key.clone()))?;
    let turn = Turn::for_state(Some(&job)).await?;
    let found = find(&api, id, |reconciler, rollout| {
        let stored = rollout.allocs().filter_map(|alloc| reconciler.stored_alloc(alloc.state.id));
        Some(stored.map(|stored| views::allocation(&api.host, &stored)).collect::<Vec<_>>())
    })?;
    turn.answer(|| found).await
}

pub async fn evaluations(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Extension(scope): Extension<Scope>,
) -> Result<Json<[Value; 1]>> {
    let key = scope.key(id);
    let mut evaluation = Rollout::latest(&api.reconciler.read().job_state(&key)?).evaluation();
    // `nomad job status` shows placement failures only if there is a blocked evaluation.
    if evaluation["FailedTGAllocs"] != json!({}) {
        evaluation["Status"] = "blocked".into();
    }
    Ok(Json([evaluation]))
}

pub async fn latest_deployment(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Extension(scope): Extension<Scope>,
) -> Result<Json<Option<Value>>> {
    let key = scope.key(id);
    Ok(Json(Rollout::latest(&api.reconciler.read().job_state(&key)?).deployment()))
}

/// The deployments of one job or of all, each job's latest first.
pub async fn deployments(
    State(api): State<Operations>,
    job: Option<Path<String>>,
    Extension(scope): Extension<Scope>,
    Query(selection): Query<Selection>,
) -> Result<(HeaderMap, Json<Vec<Value>>)> {
    selection.refuse_filter()?;
    let reconciler = api.reconciler.read();
    let jobs = match job {
        Some(Path(id)) => vec![reconciler.job_state(&scope.key(id))?],
        None => reconciler.job_states().filter(|job| scope.covers(&job.entry.record.key.namespace)).collect(),
    };
    let rollouts = jobs.iter().flat_map(|job| {
        [&job.entry.record]
            .into_iter()
            .chain(job.entry.earlier.values().rev())
            .map(move |record| Rollout { job, record })
    });
    let mut found = rollouts
        .filter(|it| has_id_prefix(&deployment_id(it.record), &selection.prefix))
        .filter_map(|it| it.deployment())
        .collect();
    Ok((selection.page(&mut found, |it: &Value| it["ID"].to_string()), Json(found)))
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Promotion {
    /// All groups are promoted if this names none.
    groups: Option<BTreeSet<GroupName>>,
}

pub async fn promote(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Body(request): Body<Promotion>,
) -> Result<Json<Accepted>> {
    let (key, version) = find(&api, id, |_, it| Some((it.record.key.clone(), it.record.version)))?;
    api.reconciler.send(Command::PlanNow(key.clone())).await?;
    api.reconciler
        .send(Command::ChangeJob(Change::Promote(key.clone(), version, request.groups.unwrap_or_default())))
        .await?;
    Ok(Json(Accepted { version, eval_id: eval_id(&key, version), warnings: String::new() }))
}

pub async fn fail(State(api): State<Operations>, Path(id): Path<String>) -> Result<Json<Value>> {
    let (key, version) = find(&api, id, |_, it| Some((it.record.key.clone(), it.record.version)))?;
    api.reconciler.send(Command::ChangeJob(Change::Fail(key.clone(), version))).await?;
    // The planner would revert too. Asking for it here lets the answer name the new version.
    let latest = api.reconciler.send(Command::ChangeJob(Change::Revert(key.clone(), version))).await?;
    let reconciler = api.reconciler.read();
    Ok(Json(match reconciler.job_state(&key)?.entry.record_of(latest).map(|record| &record.origin) {
        Some(Origin::Reverted(stable)) if latest > version => {
            json!({"RevertedJobVersion": stable, "Version": latest, "EvalID": eval_id(&key, latest)})
        }
        _ => json!({}),
    }))
}
