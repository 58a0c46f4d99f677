//! Jobs: changes to them, and the allocations that follow.

use std::sync::Arc;

use taskward_model::ids::{AllocId, JobKey};
use taskward_model::job::Job;
use taskward_model::lifecycle::{Alloc, Input, JobVersion};
use taskward_model::planner::{self, Action};
use tokio::sync::oneshot;

use super::Reconciler;
use crate::clock;
use crate::store::JobRecord;

pub struct JobEntry {
    pub record: JobRecord,
    pub current: Arc<JobVersion>,
    /// Oldest first.
    pub allocs: Vec<AllocId>,
}

pub enum Change {
    Submit(Box<Job>, serde_json::Value),
    Stop(JobKey),
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("there is no job {:?} in the namespace {:?}", .0.id.0, .0.namespace.0)]
    NoSuchJob(JobKey),
    #[error("the job {0:?} is a {1} job, and its type cannot change while it runs; stop it first")]
    TypeChanged(String, &'static str),
    #[error("too many changes are waiting for the store; is its disk stalled?")]
    Busy,
    #[error("the job was not accepted, because it could not be stored: {0}")]
    NotStored(String),
    #[error("the job is being stopped, but that could not be stored, so a new agent may start it again: {0}")]
    StopNotStored(String),
}

/// The job's version after the change.
pub type Reply = oneshot::Sender<Result<u64, Refusal>>;

impl Change {
    pub(super) fn key(&self) -> &JobKey {
        match self {
            Self::Submit(job, _) => &job.key,
            Self::Stop(key) => key,
        }
    }
}

impl Reconciler {
    /// The answer comes once the change is safe from a power cut.
    pub fn change(&mut self, change: Change) -> oneshot::Receiver<Result<u64, Refusal>> {
        let (reply, answer) = oneshot::channel();
        self.store.queue(change, reply);
        answer
    }

    /// What the job would be after the change. Nothing changes until that is stored.
    pub(super) fn propose(&self, change: Change) -> Result<(JobRecord, Arc<JobVersion>), Refusal> {
        let existing = self.jobs.get(change.key());
        match (change, existing) {
            (Change::Stop(key), None) => Err(Refusal::NoSuchJob(key)),
            (Change::Stop(_), Some(job)) => {
                Ok((JobRecord { stopped: true, ..job.record.clone() }, Arc::clone(&job.current)))
            }
            (Change::Submit(_, source), Some(job)) if !job.record.stopped && *job.record.source == source => {
                Ok((job.record.clone(), Arc::clone(&job.current)))
            }
            (Change::Submit(new, _), Some(job))
                if !job.record.stopped && new.kind != job.current.job.kind =>
            {
                Err(Refusal::TypeChanged(new.key.id.0, job.current.job.kind.as_str()))
            }
            (Change::Submit(job, source), _) => {
                let version = existing.map_or(0, |job| job.record.version + 1);
                let (key, submitted) = (job.key.clone(), clock::now().wall);
                let record = JobRecord { key, version, stopped: false, submitted, source: Arc::new(source) };
                Ok((record, Arc::new(JobVersion { job: *job, version })))
            }
        }
    }

    pub(super) fn adopt_job(&mut self, record: JobRecord, current: Arc<JobVersion>) {
        let key = record.key.clone();
        tracing::info!(
            job = key.id.0,
            version = record.version,
            "job {}",
            if record.stopped { "stopped" } else { "accepted" }
        );
        let allocs = self.jobs.remove(&key).map(|job| job.allocs).unwrap_or_default();
        self.jobs.insert(key.clone(), JobEntry { record, current, allocs });
        self.index.send_modify(|index| *index += 1);
        self.plan(&key);
    }

    pub(super) fn plan(&mut self, key: &JobKey) {
        let Some(job) = self.jobs.get(key) else { return };
        let current = Arc::clone(&job.current);
        for action in
            planner::plan(&current, job.record.stopped, job.allocs.iter().filter_map(|&id| self.alloc(id)))
        {
            match action {
                Action::Stop(id, reason) => self.step(id, Input::Stop(reason.to_owned())),
                Action::Keep(id) => {
                    self.allocs
                        .entry(id)
                        .and_modify(|entry| entry.alloc.update_in_place(Arc::clone(&current)));
                    self.touch(id);
                }
                Action::Place { group, index, previous } => {
                    let (id, sequence) = (AllocId(uuid::Uuid::new_v4()), *self.index.borrow());
                    self.insert(Alloc::place(
                        id,
                        Arc::clone(&current),
                        group,
                        index,
                        previous,
                        sequence,
                        clock::now(),
                    ));
                    self.touch(id);
                    self.step(id, Input::Tick);
                }
            }
        }
    }
}
