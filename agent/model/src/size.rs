//! The limits on what interpolation makes of a job, which are the last check of a new one.

use std::cell::RefCell;

use serde_json::Value;

use crate::environment::{self, Environment, Variables};
use crate::ids::TaskName;
use crate::job::cursor::Cursor;
use crate::job::{Finding, Group, Job, Severity, Task, read};

const MAX_GROUP_BYTES: u64 = 16 << 20;
const MAX_JOB_BYTES: u64 = 128 << 20;
/// What a variable or a string costs beyond its text.
const ITEM_BYTES: u64 = 64;
/// Each port gives every task of its group this many variables, at most.
const VARIABLES_FOR_PORT: u64 = 10;

impl Job {
    /// Reads Nomad's JSON form. The job may be run only if no finding is worse than a warning.
    pub fn read(json: &Value) -> (Self, Vec<Finding>) {
        read::new_job(json, check)
    }

    /// Checks only the limits on sizes, for a dispatched job whose parent was accepted with less `meta`.
    pub fn check_sizes(&self, json: &Value) -> Vec<Finding> {
        let findings = RefCell::default();
        check(self, &Cursor::root(json, &findings));
        findings.take()
    }
}

/// Stops at the first excess, so its own work is bounded by the limits too.
fn check(job: &Job, root: &Cursor<'_>) {
    let mut job_bytes = 0;
    for (group, written) in job.groups.iter().zip(root.at("TaskGroups").items()) {
        let Some(bytes) = group_bytes(group, &written) else { return };
        job_bytes += bytes * u64::from(group.count.max(1));
        if job_bytes > MAX_JOB_BYTES {
            return too_large(&written, "all of a job's allocations", MAX_JOB_BYTES);
        }
    }
}

/// `None` if the group is too large, which has then been reported.
fn group_bytes(group: &Group, written: &Cursor<'_>) -> Option<u64> {
    let for_port = |label: &String| VARIABLES_FOR_PORT * (ITEM_BYTES + label.len() as u64);
    let ports: u64 = group.ports.iter().map(|port| for_port(&port.label)).sum();
    let mut bytes = 0;
    for place in written.at("Tasks").items() {
        let name = TaskName(place.at("Name").text().unwrap_or_default());
        let Some(task) = group.tasks.get(&name) else { continue };
        let own =
            ["Config", "Services", "Artifacts", "VolumeMounts", "Templates"].map(|key| &place.value[key]);
        // The group's own services are interpolated with the environment of its first task.
        let shared = (group.tasks.keys().next() == Some(&name)).then(|| &written.value["Services"]);
        match task_bytes(task, own.into_iter().chain(shared)) {
            Ok(own) => bytes += own + ports,
            Err(error) => {
                place.report(Severity::Unsupported, error.to_string(), Some(ADVICE));
                return None;
            }
        }
        if bytes > MAX_GROUP_BYTES {
            too_large(written, "one allocation", MAX_GROUP_BYTES);
            return None;
        }
    }
    Some(bytes)
}

const ADVICE: &str =
    "put large values in a `template`, and remember that all `meta` goes into each task's environment";

fn too_large(place: &Cursor<'_>, what: &str, most: u64) {
    let message = format!(
        "the environments, configs and services of {what} come to more than the limit of {} MiB",
        most >> 20
    );
    place.report(Severity::Unsupported, message, Some(ADVICE));
}

fn task_bytes<'a>(task: &Task, parts: impl Iterator<Item = &'a Value>) -> Result<u64, environment::Error> {
    let no_facts = Variables::new();
    let environment = Environment::from_job_alone(task, &no_facts);
    let variables =
        environment.variables.iter().map(|(name, value)| ITEM_BYTES + (name.len() + value.len()) as u64);
    let bytes = variables.chain(parts.map(|part| expanded_bytes(part, &environment))).sum();
    environment.check().map(|_| bytes)
}

fn expanded_bytes(value: &Value, environment: &Environment<'_>) -> u64 {
    match value {
        Value::String(text) if !text.is_empty() => ITEM_BYTES + environment.expand(text).len() as u64,
        Value::Array(items) => items.iter().map(|item| expanded_bytes(item, environment)).sum(),
        // A template's text is not interpolated, and its allocations share one copy.
        Value::Object(fields) => fields
            .iter()
            .filter(|(key, _)| *key != "EmbeddedTmpl")
            .map(|(_, field)| expanded_bytes(field, environment))
            .sum(),
        _ => 0,
    }
}
