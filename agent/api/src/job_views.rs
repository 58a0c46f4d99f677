//! A job in Nomad's JSON: as an item of a list, as a summary, and whole.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};
use taskward_model::ids::GroupName;
use taskward_model::job::Job;
use taskward_model::lifecycle::{ClientStatus, JobVersion};
use taskward_model::planner::{Deployment, Hold};
use taskward_operations::types::{ChildrenSummary, GroupSummary, JobStub, JobSummary};
use taskward_operations::views;
use taskward_reconciler::store::JobRecord;
use taskward_reconciler::{JobState, JobStatus};

const DEFAULT_PRIORITY: i64 = 50;

pub fn stub(state: &JobState<'_>) -> JobStub {
    let (version, record) = (&state.entry.current, &state.entry.record);
    let job = &version.job;
    JobStub {
        id: job.key.id.clone(),
        parent_id: parent(version),
        name: job.name.clone(),
        namespace: job.key.namespace.clone(),
        datacenters: job.datacenters.clone(),
        kind: job.kind.as_str().into(),
        priority: priority(record),
        periodic: job.periodic.is_some(),
        parameterized_job: job.parameters.is_some(),
        version: record.shown_version(),
        stop: record.stopped,
        status: views::job_status(state.status),
        job_summary: summary(state),
        submit_time: record.submitted,
    }
}

fn parent(version: &JobVersion) -> String {
    version.parent.as_ref().map(ToString::to_string).unwrap_or_default()
}

pub fn priority(record: &JobRecord) -> i64 {
    record.source["Priority"].as_i64().filter(|&priority| priority > 0).unwrap_or(DEFAULT_PRIORITY)
}

/// Counted from the allocations that are still on record, so it cannot drift from them.
pub fn summary(state: &JobState<'_>) -> JobSummary {
    let job = &state.entry.current.job;
    let mut groups: BTreeMap<_, _> =
        job.groups.iter().map(|group| (group.name.clone(), GroupSummary::default())).collect();
    for alloc in &state.allocs {
        let group = groups.entry(alloc.state.group.clone()).or_default();
        *match alloc.client_status() {
            ClientStatus::Pending => &mut group.starting,
            ClientStatus::Running => &mut group.running,
            ClientStatus::Complete => &mut group.complete,
            ClientStatus::Failed => &mut group.failed,
        } += 1;
    }
    for ((group, hold), count) in &state.entry.holds {
        if matches!(hold, Hold::Constraint(_) | Hold::Capacity(_)) {
            groups.entry(group.clone()).or_default().queued += count;
        }
    }
    let count = |status| state.children.iter().filter(|&&child| child == status).count();
    JobSummary {
        job_id: job.key.id.clone(),
        namespace: job.key.namespace.clone(),
        summary: groups,
        children: ChildrenSummary {
            pending: count(JobStatus::Pending),
            running: count(JobStatus::Running),
            dead: count(JobStatus::Dead),
        },
    }
}

/// The job as it was submitted, plus its state and the defaults that Nomad's CLI relies on. Copying a large job takes
/// long, so that is left to the function that this returns.
pub fn whole(
    status: JobStatus,
    record: &JobRecord,
    version: &Arc<JobVersion>,
) -> impl FnOnce() -> Value + use<> {
    let job = &version.job;
    let fields = json!({
        "ID": job.key.id, "Name": job.name, "Namespace": job.key.namespace, "Region": job.region,
        "Type": job.kind.as_str(), "Priority": priority(record), "Datacenters": job.datacenters,
        "NodePool": job.node_pool, "ParentID": parent(version), "Status": views::job_status(status),
        "JobModifyIndex": record.modify_index(),
        "Stop": record.stopped, "Version": record.shown_version(), "SubmitTime": record.submitted,
        "Stable": record.deployment == Some(Deployment::Successful),
    });
    let (source, version) = (Arc::clone(&record.source), Arc::clone(version));
    move || with_defaults(&source, fields, &version.job)
}

fn with_defaults(source: &Value, fields: Value, job: &Job) -> Value {
    let mut json = source.clone();
    set(&mut json, fields);
    if let (Some(periodic), Some(written)) = (&job.periodic, json.get_mut("Periodic")) {
        set(written, json!({"Enabled": periodic.enabled, "SpecType": "cron"}));
    }
    for written in items(&mut json, "TaskGroups") {
        let Some(group) = job.group(&GroupName(name(written))) else { continue };
        set(written, json!({"Count": group.count}));
        for written in items(written, "Tasks") {
            for mount in items(written, "VolumeMounts") {
                set(mount, json!({"ReadOnly": mount["ReadOnly"] == true}));
            }
        }
    }
    json
}

fn name(object: &Value) -> String {
    object["Name"].as_str().unwrap_or_default().to_owned()
}

fn items<'a>(object: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    object.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten()
}

/// Adds or replaces fields.
pub fn set(object: &mut Value, fields: Value) {
    if let (Value::Object(object), Value::Object(fields)) = (object, fields) {
        object.extend(fields);
    }
}
