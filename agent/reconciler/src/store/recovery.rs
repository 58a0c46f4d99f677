//! Recovers from a database that is damaged, or older than the copies.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};
use taskward_model::ids::JobKey;
use taskward_model::lifecycle::{AllocState, TaskState};
use taskward_sys::On;

use super::copies::{Copied, Found};
use super::{Contents, Error, JobRecord, Origin, RecordId};

/// Takes each copy that the database lacks, or that was made after its last write, as happens when
/// its log is lost. Returns how many job versions and allocations that were.
pub fn complete(contents: &mut Contents, writes: &mut u64, found: Found) -> (usize, usize) {
    let last = *writes;
    let numbers = found.jobs.iter().map(|copy| copy.write).chain(found.allocs.iter().map(|copy| copy.write));
    *writes = numbers.fold(last.max(found.boot_id.write), u64::max);
    if contents.boot_id.is_empty() || found.boot_id.write > last {
        contents.boot_id = found.boot_id.record;
    }
    let jobs = merge(&mut contents.jobs, found.jobs, last, JobRecord::id);
    let allocs = merge(&mut contents.allocs, found.allocs, last, |alloc| RecordId::Alloc(alloc.id));
    contents.index = contents.allocs.iter().map(|alloc| alloc.sequence).fold(contents.index, u64::max);
    contents.jobs.extend(stand_ins(contents));
    contents.jobs.sort_by_key(|job| job.version);
    (jobs, allocs)
}

fn merge<T>(
    records: &mut Vec<T>,
    mut copies: Vec<Copied<T>>,
    last: u64,
    id: impl Fn(&T) -> RecordId,
) -> usize {
    let known: HashSet<RecordId> = records.iter().map(&id).collect();
    copies.retain(|copy| copy.write > last || !known.contains(&id(&copy.record)));
    let taken: HashSet<RecordId> = copies.iter().map(|copy| id(&copy.record)).collect();
    records.retain(|record| !taken.contains(&id(record)));
    records.extend(copies.into_iter().map(|copy| copy.record));
    taken.len()
}

pub fn set_aside(path: &Path) -> Result<PathBuf, Error> {
    let with = |path: &Path, suffix: &str| PathBuf::from(format!("{}{suffix}", path.display()));
    let aside =
        (1..).map(|n| with(path, &format!(".damaged-{n}"))).find(|aside| !aside.exists()).unwrap_or_default();
    // Move the database last, so that a new database never finds the old one's WAL.
    for suffix in ["-shm", "-wal", ""] {
        match std::fs::rename(with(path, suffix), with(&aside, suffix)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            other => other.on("set aside", with(path, suffix))?,
        }
    }
    Ok(aside)
}

/// Makes a placeholder for each lost job version that still has allocations. It names their tasks, but cannot start or
/// restart them.
fn stand_ins(contents: &Contents) -> Vec<JobRecord> {
    let mut known: HashSet<RecordId> = contents.jobs.iter().map(JobRecord::id).collect();
    let orphans =
        contents.allocs.iter().filter(|alloc| known.insert(RecordId::Job(alloc.job.clone(), alloc.version)));
    let stand_in = |orphan: &AllocState| {
        tracing::error!(
            "lost: version {} of job {:?}. Its tasks go on running, but cannot be restarted until it is submitted again",
            orphan.version,
            orphan.job.id.0
        );
        JobRecord {
            key: orphan.job.clone(),
            version: orphan.version,
            stopped: false,
            submitted: orphan.created,
            source: Arc::new(placeholder(&orphan.job, orphan.version, &contents.allocs)),
            origin: Origin::StandIn,
            deployment: None,
            launched_until: orphan.created,
            purged: false,
            promoted: Default::default(),
        }
    };
    orphans.map(stand_in).collect()
}

/// A job that has only the names of the tasks that this version's allocations have.
pub fn placeholder(key: &JobKey, version: u64, allocs: &[AllocState]) -> Value {
    let mut groups = BTreeMap::new();
    for alloc in allocs.iter().filter(|alloc| (&alloc.job, alloc.version) == (key, version)) {
        // A task that has not run yet could only fail, so it is made to wait until the others end.
        let hook = |task: &TaskState| (!task.has_run()).then(|| json!({"Hook": "poststop"}));
        let tasks: Vec<_> =
            alloc.tasks.iter().map(|(name, task)| json!({"Name": name, "Lifecycle": hook(task)})).collect();
        groups.insert(
            &alloc.group,
            json!({"Name": alloc.group, "RestartPolicy": {"Attempts": 0}, "Tasks": tasks}),
        );
    }
    let groups: Vec<_> = groups.into_values().collect();
    json!({"ID": key.id, "Namespace": key.namespace, "Type": "batch", "TaskGroups": groups})
}
