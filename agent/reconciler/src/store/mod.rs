//! What the agent stores: jobs as they were submitted, and allocations. All of it blocks on the disk.
//!
//! `database` is the store proper. `copies` keeps each job and allocation as a file too, from which
//! a damaged database is rebuilt.

mod copies;
mod database;
mod recovery;
mod reserve;
pub mod unstored;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use taskward_model::ids::{AllocId, GroupName, JobId, JobKey};
use taskward_model::job::Job;
use taskward_model::lifecycle::{AllocState, JobVersion};
use taskward_model::planner::Deployment;
use taskward_model::time::Wall;
use taskward_supervisor::layout::Layout;

use self::copies::Copies;
use self::database::Database;

/// One version of a job. The latest says whether the job is stopped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub key: JobKey,
    pub version: u64,
    pub stopped: bool,
    /// It is to be forgotten as soon as its tasks have ended.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub purged: bool,
    pub submitted: Wall,
    /// Nomad's JSON, before defaults, so that a later release can honour more of it.
    pub source: Arc<serde_json::Value>,
    pub origin: Origin,
    pub deployment: Option<Deployment>,
    /// The groups whose canaries have been promoted.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub promoted: BTreeSet<GroupName>,
    /// A periodic job's launches up to this time have been handled.
    pub launched_until: Wall,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    Submitted,
    /// A copy of this earlier version, after a failed deployment.
    Reverted(u64),
    /// A copy of this earlier version, which a user asked for.
    Restored(u64),
    /// The version before it, with another `count`.
    Scaled,
    Child {
        parent: JobId,
        payload: Vec<u8>,
    },
    /// A placeholder for a record that was lost, so that its tasks can be watched and stopped.
    StandIn,
    /// A job from the servers, reduced to one group. The record's own `version` is only a local counter.
    Servers {
        version: u64,
        parent: Option<JobId>,
        payload: Vec<u8>,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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

/// Changes that are written in one transaction.
#[derive(Debug)]
pub struct Batch {
    pub changes: Contents,
    pub removed: Vec<RecordId>,
    /// Whether the batch must survive a power cut.
    pub durable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Written {
    Whole,
    /// The batch was written into the database's reserved space. There is no space for new work.
    DiskFull,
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
    path: PathBuf,
    /// `None` if a damaged database could not be replaced for lack of space.
    database: Option<Database>,
    copies: Copies,
    /// The rebuilt contents, until they have been written to the database.
    backlog: Option<Contents>,
    writes: u64,
}

impl JobRecord {
    pub fn id(&self) -> RecordId {
        RecordId::Job(self.key.clone(), self.version)
    }

    /// The version as shown to users.
    pub fn shown_version(&self) -> u64 {
        match self.origin {
            Origin::Servers { version, .. } => version,
            _ => self.version,
        }
    }

    /// Nomad's `JobModifyIndex`, which rises with each version and each stop. It is 0 for a job that does not exist.
    pub fn modify_index(&self) -> u64 {
        2 * self.version + 1 + u64::from(self.stopped)
    }

    pub fn read(&self) -> Arc<JobVersion> {
        self.with_job(Job::read_stored(&self.source))
    }

    pub fn with_job(&self, job: Job) -> Arc<JobVersion> {
        self.version_of(job, None)
    }

    /// A placeholder that names only the tasks of this version's allocations, for a job that must not be read.
    pub fn set_aside(&self, allocs: &[AllocState], reason: String) -> Arc<JobVersion> {
        self.version_of(
            Job::read_stored(&recovery::placeholder(&self.key, self.version, allocs)),
            Some(reason),
        )
    }

    fn version_of(&self, mut job: Job, set_aside: Option<String>) -> Arc<JobVersion> {
        let is_stand_in = self.origin == Origin::StandIn || set_aside.is_some();
        job.groups.iter_mut().for_each(|group| group.is_stand_in = is_stand_in);
        let (parent, payload) = match &self.origin {
            Origin::Child { parent, payload } => (Some(parent.clone()), payload.clone()),
            Origin::Servers { parent, payload, .. } => (parent.clone(), payload.clone()),
            Origin::Submitted
            | Origin::Reverted(_)
            | Origin::Restored(_)
            | Origin::Scaled
            | Origin::StandIn => (None, Vec::new()),
        };
        Arc::new(JobVersion { job, version: self.version, parent, payload, set_aside })
    }
}

/// Whether the allocation is one of ours, without opening the store.
pub fn knows(layout: &Layout, alloc: AllocId) -> bool {
    copies::alloc_path(&layout.records(), alloc).exists()
}

impl Store {
    /// Whatever the database lacks is taken from the copies, and the other way round.
    pub fn open(layout: &Layout) -> Result<(Self, Contents), Error> {
        let path = layout.store();
        let (copies, found) = Copies::open(&layout.records())?;
        let has_copies = !found.jobs.is_empty() || !found.allocs.is_empty();
        let (database, mut contents, mut writes) = match Database::open(&path, has_copies) {
            Ok((database, contents, writes)) => (Some(database), contents, writes),
            Err(damage @ Error::Damaged(..)) => {
                tracing::error!("{damage}; it is set aside as {}", recovery::set_aside(&path)?.display());
                (None, Contents::default(), 0)
            }
            Err(error) => return Err(error),
        };
        let (jobs, allocs) = recovery::complete(&mut contents, &mut writes, found);

        let is_whole = database.is_some() && (jobs, allocs) == (0, 0);
        let backlog = (!is_whole).then(|| contents.clone());
        let mut store = Self { path, database, copies, backlog, writes };
        let saved = if is_whole {
            let staged = store.copies.stage(writes, &contents, false);
            staged.and_then(|staged| store.copies.commit(staged)).map_err(Error::from)
        } else {
            tracing::warn!(
                "rebuilt {jobs} job versions and {allocs} allocations from {}; lost: their latest events, and the list of ports that they bound",
                layout.records().display()
            );
            store.write_backlog()
        };
        // A full disk must not keep us from watching what runs.
        saved.unwrap_or_else(|error| tracing::warn!("{error}"));
        Ok((store, contents))
    }

    /// Removes and writes records in one transaction. The result survives a crash, and a power cut too if `durable`.
    pub fn write(
        &mut self,
        changes: &Contents,
        removed: &[RecordId],
        durable: bool,
    ) -> Result<Written, Error> {
        self.write_backlog()?;
        self.write_both(changes, removed, durable)?;
        Ok(if self.copies.are_behind() { Written::DiskFull } else { Written::Whole })
    }

    fn write_backlog(&mut self) -> Result<(), Error> {
        let Some(backlog) = self.backlog.take() else { return Ok(()) };
        self.write_both(&backlog, &[], true).inspect_err(|_| self.backlog = Some(backlog))
    }

    fn write_both(&mut self, changes: &Contents, removed: &[RecordId], durable: bool) -> Result<(), Error> {
        let database = match &mut self.database {
            Some(database) => database,
            none => none.insert(Database::open(&self.path, false)?.0),
        };
        self.writes += 1;
        // A copy must not bring back what was removed, nor show what the database refused.
        self.copies.remove(removed)?;
        let staged = self.copies.stage(self.writes, changes, durable)?;
        database.write(self.writes, changes, removed, durable)?;
        if let Err(error) = self.copies.commit(staged) {
            tracing::warn!("{error}");
        }
        Ok(())
    }
}
