//! Changes to jobs. Each is proposed, stored, and only then adopted.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;
use taskward_model::ids::{AllocId, GroupName, JobKey};
use taskward_model::job::{Job, Parameters, diff};
use taskward_model::lifecycle::JobVersion;
use taskward_model::planner::{Deployment, Hold};
use taskward_model::time::Instant;

use super::Reconciler;
use crate::message::{Change, CommandError, Reply};
use crate::store::{JobRecord, Origin};

pub struct JobEntry {
    pub record: JobRecord,
    pub current: Arc<JobVersion>,
    /// The latest few earlier versions, those that allocations still run, and the last stable version.
    pub earlier: BTreeMap<u64, JobRecord>,
    /// The job's allocations, oldest first.
    pub allocs: Vec<AllocId>,
    /// How many allocations the last plan held back, by group and reason.
    pub holds: BTreeMap<(GroupName, Hold), u32>,
    /// When the job was last submitted or stopped. After a restart this is estimated from its allocations.
    pub changed: Instant,
}

impl JobEntry {
    pub fn record_of(&self, version: u64) -> Option<&JobRecord> {
        self.earlier.get(&version).or((self.record.version == version).then_some(&self.record))
    }

    /// The version that a failed deployment should go back to, unless that is what just failed.
    pub fn revert_target(&self) -> Option<&JobRecord> {
        let wanted = !self.record.stopped
            && matches!(self.record.deployment, Some(Deployment::Failed { revert: true, .. }));
        self.last_stable().filter(|stable| wanted && stable.source != self.record.source)
    }

    pub fn last_stable(&self) -> Option<&JobRecord> {
        self.earlier.values().rfind(|record| record.deployment == Some(Deployment::Successful))
    }

    /// Whether the job's record was lost or set aside.
    pub fn is_placeholder(&self) -> bool {
        self.record.origin == Origin::StandIn || self.current.set_aside.is_some()
    }

    /// After a failed deployment, the same job again means "try again".
    pub fn is_unchanged_by(&self, source: &Value) -> bool {
        let has_failed = matches!(self.record.deployment, Some(Deployment::Failed { .. }));
        !self.record.stopped
            && !self.is_placeholder()
            && !has_failed
            && diff::is_same(&self.record.source, source)
    }

    pub(super) fn check_kind(&self, next: &Job) -> Result<(), CommandError> {
        match self.record.stopped || self.is_placeholder() || next.kind == self.current.job.kind {
            true => Ok(()),
            false => Err(CommandError::TypeChanged(next.key.id.0.clone(), self.current.job.kind.as_str())),
        }
    }

    fn unchanged(&self) -> (JobRecord, Arc<JobVersion>) {
        (self.record.clone(), Arc::clone(&self.current))
    }
}

impl Reconciler {
    /// Queues a change to a job. The reply is sent once the change has been synced to disk.
    pub(super) fn change(&mut self, change: Change, reply: Reply) {
        match self.settings.config.cluster() {
            Some(_) => _ = reply.send(Err(CommandError::InCluster)),
            None => self.store.queue(change, reply),
        }
    }

    /// The JSON and the parameters of a job that may be dispatched.
    pub fn dispatchable(&self, key: &JobKey) -> Result<(Arc<Value>, Parameters), CommandError> {
        let parent = self.jobs.get(key).ok_or_else(|| CommandError::NoSuchJob(key.clone()))?;
        let parameters = parent.current.job.parameters.clone().filter(|_| !parent.record.stopped);
        Ok((
            Arc::clone(&parent.record.source),
            parameters.ok_or_else(|| CommandError::NotDispatchable(key.id.0.clone()))?,
        ))
    }

    /// The JSON and the payload of a job that may be launched.
    pub fn launchable(&self, key: &JobKey) -> Result<(Arc<Value>, Vec<u8>), CommandError> {
        let JobEntry { record, current, .. } =
            self.jobs.get(key).ok_or_else(|| CommandError::NoSuchJob(key.clone()))?;
        match current.job.periodic.is_some() && current.job.parameters.is_none() && !record.stopped {
            true => Ok((Arc::clone(&record.source), current.payload.clone())),
            false => Err(CommandError::NotLaunchable(key.id.0.clone())),
        }
    }

    /// What the job would be after the change.
    pub(super) fn propose(&self, change: Change) -> Result<(JobRecord, Arc<JobVersion>), CommandError> {
        let existing = self.jobs.get(change.key());

        let (job, source, origin) = match (change, existing) {
            (Change::If(expected, change), _) => {
                return match existing.map_or(0, |job| job.record.modify_index()) {
                    index if index == expected => self.propose(*change),
                    index => Err(CommandError::Changed(expected, index)),
                };
            }
            (
                Change::Stop(key)
                | Change::Purge(key)
                | Change::Promote(key, ..)
                | Change::Fail(key, _)
                | Change::Revert(key, _),
                None,
            ) => return Err(CommandError::NoSuchJob(key)),
            (Change::Purge(_), Some(job)) => {
                return Ok((
                    JobRecord { stopped: true, purged: true, ..job.record.clone() },
                    Arc::clone(&job.current),
                ));
            }
            (Change::Promote(_, version, groups), Some(job)) => {
                return Ok((job.promoted(version, groups)?, Arc::clone(&job.current)));
            }
            (Change::Fail(_, version), Some(job)) => {
                return Ok((job.failed(version)?, Arc::clone(&job.current)));
            }
            (Change::Stop(_), Some(job)) => {
                return Ok((JobRecord { stopped: true, ..job.record.clone() }, Arc::clone(&job.current)));
            }
            (Change::Revert(_, failed), Some(job)) => {
                match job.revert_target().filter(|_| job.record.version == failed) {
                    Some(stable) => (
                        Job::read_stored(&stable.source),
                        Arc::clone(&stable.source),
                        Origin::Reverted(stable.version),
                    ),
                    None => return Ok(job.unchanged()),
                }
            }
            (Change::Submit(_, _, Origin::Child { .. }), Some(job)) => return Ok(job.unchanged()),
            (Change::Submit(job, source, origin), _) => (*job, source, origin),
        };

        if let Some(existing) = existing {
            if existing.is_unchanged_by(&source) {
                return Ok(existing.unchanged());
            }
            existing.check_kind(&job)?;
        }

        let now = self.clock.now();
        let record = JobRecord {
            key: job.key.clone(),
            version: existing.map_or(0, |job| job.record.version + 1),
            stopped: false,
            submitted: now.wall,
            source,
            origin,
            deployment: Deployment::begin(&job, now.instant),
            launched_until: now.wall,
            purged: false,
            promoted: Default::default(),
        };
        let version = record.with_job(job);
        Ok((record, version))
    }

    pub(super) fn adopt_job(&mut self, record: JobRecord, current: Arc<JobVersion>) {
        let (key, stopped) = (record.key.clone(), record.stopped);
        match self.jobs.get_mut(&key) {
            // Our record may have changed since the proposal was copied from it.
            Some(job) if job.record.version == record.version => {
                job.record.stopped |= stopped;
                job.record.purged |= record.purged;
                job.changed = self.clock.now().instant;
                job.adopt_verdicts(&record, job.changed);
                if job.record != record {
                    self.store.dirty.insert(record.id());
                }
            }
            _ => self.insert_job(record, current),
        }
        tracing::info!(job = key.id.0, "job {}", if stopped { "stopped" } else { "accepted" });
        self.raise_index();
        self.drop_left_out(&key);
        self.plan(&key);
        self.forget_old_versions(&key);
        if self.jobs.get(&key).is_some_and(|job| job.allocs.is_empty() || job.record.purged) {
            self.collector.look_soon(self.clock.now().instant);
        }
    }

    /// Makes this the job's latest version.
    pub(super) fn insert_job(&mut self, record: JobRecord, current: Arc<JobVersion>) {
        let mut job = JobEntry {
            record,
            current,
            earlier: BTreeMap::new(),
            allocs: Vec::new(),
            holds: BTreeMap::new(),
            changed: self.clock.now().instant,
        };
        if let Some(before) = self.jobs.remove(&job.record.key) {
            (job.earlier, job.allocs) = (before.earlier, before.allocs);
            job.earlier.insert(before.record.version, before.record);
        }
        self.jobs.insert(job.record.key.clone(), job);
    }

    /// The child jobs of a periodic or parameterized job.
    pub(super) fn children<'a>(&'a self, parent: &'a JobKey) -> impl Iterator<Item = &'a JobEntry> {
        // A child's id starts with its parent's, so they follow it in the map.
        let related = self
            .jobs
            .range(parent.clone()..)
            .take_while(|(key, _)| key.namespace == parent.namespace && key.id.0.starts_with(&parent.id.0));
        related.map(|(_, job)| job).filter(|job| job.current.parent.as_ref() == Some(&parent.id))
    }
}
