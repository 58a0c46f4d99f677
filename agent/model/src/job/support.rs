//! What becomes of each field that `read` does not use. A field in no list here is refused, so
//! nothing is ever ignored by oversight.

use super::Severity;
use super::cursor::Cursor;

/// Fields to ignore: Nomad's servers set or display them, or they matter only with a feature that we refuse.
const INERT: &[&str] = &[
    "AllAtOnce",
    "ConsulNamespace",
    "CreateIndex",
    "JobModifyIndex",
    "ModifyIndex",
    "NomadTokenID",
    "Priority",
    "Stable",
    "Status",
    "StatusDescription",
    "SubmitTime",
    "UI",
    "VaultNamespace",
    "Version",
    "VersionTag",
];

const ONE_MACHINE: &str = "has no effect on a single machine";

/// Fields that only cause a warning, as (field, name in a job file, warning).
const TOLERATED: &[(&str, &str, &str)] = &[
    ("Affinities", "affinity", ONE_MACHINE),
    ("Disconnect", "disconnect", ONE_MACHINE),
    ("DiskMB", "disk", "has no effect, as in Nomad"),
    ("IOPS", "iops", "has no effect, as in Nomad"),
    ("MBits", "mbits", "has no effect, as in Nomad"),
    ("MaxClientDisconnect", "max_client_disconnect", ONE_MACHINE),
    ("Migrate", "migrate", ONE_MACHINE),
    ("PreventRescheduleOnLost", "prevent_reschedule_on_lost", ONE_MACHINE),
    ("Spreads", "spread", ONE_MACHINE),
    ("StopAfterClientDisconnect", "stop_after_client_disconnect", ONE_MACHINE),
];

/// Names in a job file that are not the field's own in snake case.
const FILE_NAMES: &[(&str, &str)] = &[("Devices", "device"), ("ScalingPolicies", "scaling")];

/// Reports every field of the object that is set and is not among those `used`.
pub fn check_rest(object: &Cursor<'_>, used: &[&str]) {
    for key in object.keys().filter(|key| !used.contains(key) && !INERT.contains(key)) {
        let field = object.at(key);
        if !field.is_set() {
            continue;
        }
        match TOLERATED.iter().find(|(known, ..)| *known == key) {
            Some((_, name, remark)) => field.report(Severity::Warning, format!("`{name}` {remark}"), None),
            None => refuse(&field, &format!("`{}`", file_name(key))),
        }
    }
}

pub fn refuse(field: &Cursor<'_>, feature: &str) {
    let place = field.items().into_iter().next().unwrap_or_else(|| field.clone());
    place.report(Severity::Unsupported, format!("Taskward does not support {feature}"), None);
}

pub fn only_default(field: &Cursor<'_>, feature: &str) {
    if field.text().is_some_and(|name| name != "default") {
        refuse(field, feature);
    }
}

/// Checks a group's or a task's `consul` block.
pub fn check_consul(owner: &Cursor<'_>) {
    for (key, feature) in [
        ("Cluster", "a second Consul cluster"),
        ("Namespace", "Consul namespaces"),
        ("Partition", "Consul partitions"),
    ] {
        only_default(&owner.at("Consul").at(key), feature);
    }
}

fn file_name(key: &str) -> String {
    if let Some((_, name)) = FILE_NAMES.iter().find(|(known, _)| *known == key) {
        return (*name).to_owned();
    }
    let mut name = String::new();
    let mut after_lower = false;
    for letter in key.chars() {
        if letter.is_uppercase() && after_lower {
            name.push('_');
        }
        after_lower = letter.is_lowercase();
        name.push(letter.to_ascii_lowercase());
    }
    name
}
