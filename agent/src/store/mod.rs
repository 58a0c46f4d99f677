//! What the agent stores: jobs as they were submitted, and allocations. All of it blocks on the disk.
//!
//! `database` is the store proper. `copies` keeps each job and allocation as a file too, from which
//! a damaged database is rebuilt.

mod copies;
mod database;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use taskward_model::ids::{AllocId, JobId, JobKey};
use taskward_model::job::Job;
use taskward_model::lifecycle::{AllocState, JobVersion};
use taskward_model::planner::Deployment;
use taskward_model::time::Wall;
use taskward_supervisor::layout::Layout;
use taskward_sys::On;

use self::copies::Copies;
use self::database::Database;

/// One version of a job. The latest says whether the job is stopped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub key: JobKey,
    pub version: u64,
    pub stopped: bool,
    pub submitted: Wall,
    /// Nomad's JSON, before defaults, so that a later release can honour more of it.
    pub source: Arc<serde_json::Value>,
    pub origin: Origin,
    pub deployment: Option<Deployment>,
    /// A periodic job's launches up to this time are done with.
    pub launched_until: Wall,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    Submitted,
    /// A copy of this earlier version, after a failed deployment.
    Reverted(u64),
    Child {
        parent: JobId,
        payload: Vec<u8>,
    },
    /// The record was lost. This stands in for it, so that its tasks can be watched and stopped.
    StandIn,
}

#[derive(Debug, Default, PartialEq)]
pub struct Contents {
    /// The boot to which the allocations' instants and pids belong.
    pub boot_id: String,
    pub index: u64,
    pub jobs: Vec<JobRecord>,
    pub allocs: Vec<AllocState>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum RecordId {
    Job(JobKey, u64),
    Alloc(AllocId),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} {path}: {2}", path = .1.display())]
    Failed(&'static str, PathBuf, String),
    #[error("{} is damaged: {}", .0.display(), .1)]
    Damaged(PathBuf, String),
    #[error("{} has format {}, from a newer Taskward; this one has not changed it", .0.display(), .1)]
    Newer(PathBuf, u32),
    #[error(transparent)]
    System(#[from] taskward_sys::Error),
}

pub struct Store {
    database: Database,
    copies: Copies,
}

impl JobRecord {
    pub fn id(&self) -> RecordId {
        RecordId::Job(self.key.clone(), self.version)
    }

    /// It was valid when it was accepted, and a later release's rules must not unseat it.
    pub fn read(&self) -> Arc<JobVersion> {
        self.with_job(Job::read(&self.source).0)
    }

    pub fn with_job(&self, job: Job) -> Arc<JobVersion> {
        let (parent, payload) = match &self.origin {
            Origin::Child { parent, payload } => (Some(parent.clone()), payload.clone()),
            Origin::Submitted | Origin::Reverted(_) | Origin::StandIn => (None, Vec::new()),
        };
        Arc::new(JobVersion { job, version: self.version, parent, payload })
    }
}

impl Store {
    /// Whatever the database lacks is taken from the copies, and the other way round.
    pub fn open(layout: &Layout) -> Result<(Self, Contents), Error> {
        let path = layout.store();
        let (copies, copied) = Copies::open(&layout.records())?;
        let has_copies = !copied.jobs.is_empty() || !copied.allocs.is_empty();
        let (database, mut contents) = match Database::open(&path, has_copies) {
            Err(damage @ Error::Damaged(..)) => {
                tracing::error!("{damage}; it is set aside as {}", set_aside(&path)?.display());
                Database::open(&path, false)?
            }
            other => other?,
        };

        let known: HashSet<RecordId> = contents.ids().collect();
        let mut missing = copied;
        missing.jobs.retain(|job| !known.contains(&job.id()));
        missing.allocs.retain(|alloc| !known.contains(&RecordId::Alloc(alloc.id)));
        let rebuilt = (missing.jobs.len(), missing.allocs.len());
        if contents.boot_id.is_empty() {
            contents.boot_id = missing.boot_id;
        }
        contents.jobs.append(&mut missing.jobs);
        contents.allocs.append(&mut missing.allocs);
        contents.index = contents.allocs.iter().map(|alloc| alloc.sequence).fold(contents.index, u64::max);
        contents.jobs.extend(stand_ins(&contents));
        contents.jobs.sort_by_key(|job| job.version);

        let mut store = Self { database, copies };
        if rebuilt != (0, 0) {
            tracing::warn!(
                "rebuilt {} job versions and {} allocations from {}; lost: their latest events, and the list of ports that they bound",
                rebuilt.0,
                rebuilt.1,
                layout.records().display()
            );
            store.write(&contents, &[], true)?;
        } else if let Err(error) =
            store.copies.stage(&contents, false).and_then(|staged| store.copies.commit(staged))
        {
            // A full disk must not keep us from watching what runs.
            tracing::warn!("{error}");
        }
        Ok((store, contents))
    }

    /// Removes, then writes, as one. It survives our death, and a power cut too if `durable`.
    pub fn write(&mut self, changes: &Contents, removed: &[RecordId], durable: bool) -> Result<(), Error> {
        // A copy must not bring back what was removed, nor show what the database refused.
        self.copies.remove(removed)?;
        let staged = self.copies.stage(changes, durable)?;
        self.database.write(changes, removed, durable)?;
        if let Err(error) = self.copies.commit(staged) {
            tracing::warn!("{error}");
        }
        Ok(())
    }
}

impl Contents {
    fn ids(&self) -> impl Iterator<Item = RecordId> {
        self.jobs.iter().map(JobRecord::id).chain(self.allocs.iter().map(|alloc| RecordId::Alloc(alloc.id)))
    }
}

fn set_aside(path: &std::path::Path) -> Result<PathBuf, Error> {
    let with = |path: &std::path::Path, suffix: &str| PathBuf::from(format!("{}{suffix}", path.display()));
    let aside =
        (1..).map(|n| with(path, &format!(".damaged-{n}"))).find(|aside| !aside.exists()).unwrap_or_default();
    // The database last, so that a new one never meets the old one's log.
    for suffix in ["-shm", "-wal", ""] {
        match std::fs::rename(with(path, suffix), with(&aside, suffix)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            other => other.on("set aside", with(path, suffix))?,
        }
    }
    Ok(aside)
}

/// A record for each job version that has allocations and is lost. It names their tasks, restarts
/// none of them, and cannot start one.
fn stand_ins(contents: &Contents) -> Vec<JobRecord> {
    use serde_json::json;
    let mut known: HashSet<RecordId> = contents.jobs.iter().map(JobRecord::id).collect();
    let orphans =
        contents.allocs.iter().filter(|alloc| known.insert(RecordId::Job(alloc.job.clone(), alloc.version)));
    let stand_in = |orphan: &AllocState| {
        tracing::error!(
            "lost: version {} of job {:?}. Its tasks go on running, but cannot be restarted until it is submitted again",
            orphan.version,
            orphan.job.id.0
        );
        let mut groups = std::collections::BTreeMap::new();
        for alloc in contents
            .allocs
            .iter()
            .filter(|alloc| (&alloc.job, alloc.version) == (&orphan.job, orphan.version))
        {
            let tasks: Vec<_> = alloc.tasks.keys().map(|name| json!({"Name": name})).collect();
            groups.insert(
                &alloc.group,
                json!({"Name": alloc.group, "RestartPolicy": {"Attempts": 0}, "Tasks": tasks}),
            );
        }
        let groups: Vec<_> = groups.into_values().collect();
        let source = json!({"ID": orphan.job.id, "Namespace": orphan.job.namespace, "Type": "batch", "TaskGroups": groups});
        JobRecord {
            key: orphan.job.clone(),
            version: orphan.version,
            stopped: false,
            submitted: orphan.created,
            source: Arc::new(source),
            origin: Origin::StandIn,
            deployment: None,
            launched_until: orphan.created,
        }
    };
    orphans.map(stand_in).collect()
}
