//! The limits on one job, which bound the work and the memory that it can cost the node.
//!
//! [`check_counts`] comes before the job is read, since reading takes longer than the job's size if these are not
//! bounded. The `size` module comes after, and measures what interpolation makes of each task.

use serde_json::{Value, json};

use super::cursor::Cursor;
use super::support::refuse;

/// This is within the capacity of the BPF map of exit slots.
pub const MAX_TASKS: u64 = 10_000;
pub const MAX_GROUPS: u64 = 1_000;
/// Each step of an allocation looks at all of its tasks.
pub const MAX_TASKS_IN_GROUP: u64 = 1_000;
pub const MAX_PORTS_IN_GROUP: u64 = 4_096;
pub const MAX_CHECKS_IN_GROUP: u64 = 2_000;
/// Each of a job's services, checks, templates and identities is followed for as long as its task lives.
pub const MAX_FOLLOWED: u64 = 50_000;
/// The limit on each of a task's lists of blocks, such as its templates.
pub const MAX_BLOCKS: u64 = 500;
pub const MAX_LIST: u64 = 10_000;
pub const MAX_CONSTRAINTS: u64 = 5_000;
/// A job's own constraints count for each of its groups.
pub const MAX_OWN_CONSTRAINTS: u64 = 100;
pub const MAX_PATTERNS: u64 = 50;
pub const MAX_CONSTRAINT_BYTES: u64 = 4_096;
pub const MAX_CRONS: u64 = 32;
/// Names go into URLs, events and every task's environment.
pub const MAX_NAME_BYTES: u64 = 1_024;
/// Returns whether `found` is within the limit.
fn limit(place: &Cursor<'_>, found: u64, most: u64, what: &str) -> bool {
    if found > most {
        refuse(place, &format!("more than {most} {what}, and this has {found}"));
    }
    found <= most
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn count(list: &Value) -> u64 {
    items(list).len() as u64
}

fn limit_text(field: &Cursor<'_>, most: u64, what: &str) {
    limit(field, field.value.as_str().map_or(0, |text| text.len() as u64), most, what);
}

fn limit_name(field: &Cursor<'_>) {
    limit_text(field, MAX_NAME_BYTES, "bytes in a name");
}

/// The counts that have a limit for the job as a whole.
#[derive(Default)]
struct Totals {
    tasks: u64,
    followed: u64,
    constraints: u64,
    patterns: u64,
}

pub(super) fn check_counts(job: &Cursor<'_>) {
    ["ID", "Name", "Namespace"].into_iter().for_each(|key| limit_name(&job.at(key)));
    let (groups, crons) = (job.at("TaskGroups"), job.at("Periodic").at("Specs"));
    limit(&groups, count(groups.value), MAX_GROUPS, "groups in a job");
    limit(&crons, count(crons.value), MAX_CRONS, "cron expressions in a job");
    for cron in crons.items().iter().chain([&job.at("Periodic").at("Spec")]) {
        limit_text(cron, MAX_NAME_BYTES, "bytes in a cron expression");
    }
    let mut totals = Totals::default();
    count_constraints(job, &mut totals);
    groups.items().iter().for_each(|group| count_group(group, &mut totals));
    limit(&groups, totals.tasks, MAX_TASKS, "tasks in a job");
    limit(&groups, totals.followed, MAX_FOLLOWED, "services, checks, templates and identities in a job");
    limit(job, totals.constraints, MAX_CONSTRAINTS, "constraints in a job");
    limit(job, totals.patterns, MAX_PATTERNS, "regexp constraints in a job");
    limit_lists(job);
}

fn count_group(group: &Cursor<'_>, totals: &mut Totals) {
    let tasks = group.at("Tasks").items();
    limit_name(&group.at("Name"));
    limit(group, tasks.len() as u64, MAX_TASKS_IN_GROUP, "tasks in a group");
    let (mut checks, mut hooks, mut ports) = (0, 0, 0);
    for owner in tasks.iter().chain([group]) {
        count_constraints(owner, totals);
        for service in owner.at("Services").items() {
            limit_name(&service.at("Name"));
            checks += 1 + count(&service.value["Checks"]);
        }
        let networks =
            items(&owner.value["Networks"]).iter().chain(items(&owner.value["Resources"]["Networks"]));
        for port in
            networks.flat_map(|it| items(&it["ReservedPorts"]).iter().chain(items(&it["DynamicPorts"])))
        {
            let label = port["Label"].as_str().map_or(0, str::len) as u64;
            limit(owner, label, MAX_NAME_BYTES, "bytes in a port's label");
            ports += 1;
        }
    }
    for task in &tasks {
        for (key, what) in [
            ("Templates", "templates in a task"),
            ("Identities", "identities in a task"),
            ("Artifacts", "artifacts in a task"),
            ("VolumeMounts", "volume mounts in a task"),
        ] {
            limit(task, count(&task.value[key]), MAX_BLOCKS, what);
        }
        hooks += count(&task.value["Templates"]) + count(&task.value["Identities"]);
    }
    limit(group, checks, MAX_CHECKS_IN_GROUP, "services and checks in a group");
    limit(group, ports, MAX_PORTS_IN_GROUP, "ports in a group");
    // A count that is not valid is reported when the job is read.
    let copies = group.at("Count").text().and_then(|text| text.parse::<u32>().ok()).map_or(1, u64::from);
    totals.tasks = totals.tasks.saturating_add(copies * tasks.len() as u64);
    totals.followed = totals.followed.saturating_add(copies * (checks + hooks));
}

fn count_constraints(owner: &Cursor<'_>, totals: &mut Totals) {
    let constraints = owner.at("Constraints").items();
    limit(owner, constraints.len() as u64, MAX_OWN_CONSTRAINTS, "constraints in one block");
    for constraint in constraints {
        limit_text(&constraint.at("LTarget"), MAX_NAME_BYTES, "bytes in a constraint's attribute");
        limit_text(&constraint.at("RTarget"), MAX_CONSTRAINT_BYTES, "bytes in a constraint's value");
        totals.constraints += 1;
        totals.patterns += u64::from(constraint.value["Operand"] == "regexp");
    }
}

fn limit_lists(place: &Cursor<'_>) {
    if limit(place, count(place.value), MAX_LIST, "items in a list") {
        let fields = place.keys().filter(|&key| place.value[key].is_array() || place.value[key].is_object());
        fields.map(|key| place.at(key)).chain(place.items()).for_each(|inner| limit_lists(&inner));
    }
}

/// Only the names of a job that is refused, which is enough to report the refusal on its tasks.
pub fn outline(job: &Value) -> Value {
    let group = |group: &Value| {
        let tasks = items(&group["Tasks"]).iter().take(MAX_TASKS_IN_GROUP as usize);
        json!({"Name": group["Name"], "Tasks": tasks.map(|task| json!({"Name": task["Name"]})).collect::<Value>()})
    };
    let groups: Value = items(&job["TaskGroups"]).iter().take(MAX_GROUPS as usize).map(group).collect();
    let id = if job["ID"].is_null() { &job["Name"] } else { &job["ID"] };
    json!({"ID": id, "Namespace": job["Namespace"], "Type": job["Type"], "TaskGroups": groups})
}
