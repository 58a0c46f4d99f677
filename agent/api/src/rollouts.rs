//! Evaluations and deployments, which Nomad's CLI follows after a change.
//!
//! Each version of a job has one of each, with an id derived from it. Only a deployment's verdict is
//! stored, with its job. The rest is counted from the allocations.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use taskward_model::ids::{GroupName, JobKey};
use taskward_model::job::Group;
use taskward_model::lifecycle::Alloc;
use taskward_model::planner::{Deployment, Hold};
use taskward_operations::types::GroupProgress;
use taskward_operations::{Operations, views};
use taskward_reconciler::store::JobRecord;
use taskward_reconciler::{JobState, Reconciler};

use crate::answers::Turn;
use crate::error::{Error, Result};
use crate::job_views;
use crate::query::Scope;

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
        let mut failed: BTreeMap<&GroupName, Value> = BTreeMap::new();
        for ((group, hold), count) in self.job.entry.holds.iter().filter(|_| self.is_wanted()) {
            let metrics = match hold {
                Hold::Constraint(text) => json!({"NodesFiltered": 1, "ConstraintFiltered": {text: 1}}),
                Hold::Capacity(text) => json!({"NodesExhausted": 1, "DimensionExhausted": {text: 1}}),
                Hold::Reschedule(_) | Hold::NotRescheduled(_) | Hold::Rollout => continue,
            };
            let known =
                failed.entry(group).or_insert(json!({"NodesEvaluated": 1, "CoalescedFailures": count - 1}));
            job_views::set(known, metrics);
        }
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
            let progress = GroupProgress {
                auto_revert: group.update?.auto_revert,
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
