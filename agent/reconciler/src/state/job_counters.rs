//! Counts what happens to each job, for the metrics. A child job counts for its parent, and a job's counts go with
//! it, so there are never more of them than jobs.

use std::collections::{BTreeMap, BTreeSet};

use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_model::lifecycle::{Alloc, ClientStatus, Event, EventKind};
use taskward_model::time::Wall;

use super::{JobEntry, Reconciler};

#[derive(Clone, Default)]
pub struct JobCounters {
    /// By cause.
    pub failures: BTreeMap<&'static str, u64>,
    pub restarts: u64,
    pub oom_kills: u64,
}

/// When the launches of a periodic or parameterized job last ended well, and badly.
#[derive(Clone, Copy, Default)]
pub struct Launches {
    pub last_success: Option<Wall>,
    pub last_failure: Option<Wall>,
}

impl JobEntry {
    /// The job that this one counts for.
    pub fn family(&self) -> JobKey {
        let key = &self.record.key;
        JobKey {
            namespace: key.namespace.clone(),
            id: self.current.parent.as_ref().unwrap_or(&key.id).clone(),
        }
    }
}

impl Reconciler {
    pub(super) fn count_for_job(&mut self, id: AllocId, task: &TaskName, event: &Event) {
        let Some((alloc, job)) =
            self.alloc(id).and_then(|alloc| Some((alloc, self.jobs.get(&alloc.state.job)?)))
        else {
            return;
        };
        let (failure, family) = (alloc.failure(task, &event.kind), job.family());
        match (&event.kind, failure) {
            (_, Some(cause)) => {
                *self.job_counters.entry(family).or_default().failures.entry(cause).or_default() += 1
            }
            (EventKind::Restarting { .. }, _) => self.job_counters.entry(family).or_default().restarts += 1,
            (EventKind::OutOfMemory(_), _) => self.job_counters.entry(family).or_default().oom_kills += 1,
            _ => {}
        }
    }

    pub(super) fn forget_job_counters(&mut self) {
        let families: BTreeSet<JobKey> = self.jobs.values().map(JobEntry::family).collect();
        self.job_counters.retain(|key, _| families.contains(key));
    }

    /// Every job that is no child. Those that have children also have their launches.
    pub fn job_metrics(&self) -> BTreeMap<JobKey, (JobCounters, Option<Launches>)> {
        let mut all = BTreeMap::new();
        for job in self.jobs.values() {
            let counters =
                |key: &JobKey| (self.job_counters.get(key).cloned().unwrap_or_default(), None::<Launches>);
            let (_, launches) = all.entry(job.family()).or_insert_with_key(counters);
            if job.current.parent.is_some() || job.current.job.is_template() {
                let launches = launches.get_or_insert_default();
                match self.launch_outcome(job) {
                    Some((time, true)) => launches.last_success = launches.last_success.max(Some(time)),
                    Some((time, false)) => launches.last_failure = launches.last_failure.max(Some(time)),
                    None => {}
                }
            }
        }
        all
    }

    /// The launches of a job that have ended, oldest first, each with its end and whether it succeeded.
    pub fn ended_launches<'a>(&'a self, parent: &'a JobKey) -> Vec<(&'a JobKey, Wall, bool)> {
        let outcome = |job: &'a JobEntry| {
            self.launch_outcome(job).map(|(time, is_success)| (&job.record.key, time, is_success))
        };
        let mut launches: Vec<_> = self.children(parent).filter_map(outcome).collect();
        launches.sort_by_key(|&(_, time, _)| time);
        launches
    }

    /// The launches that say how a periodic job is doing, however long ago they were: its last, and its last success.
    pub(super) fn kept_launches(&self) -> BTreeSet<JobKey> {
        let parents =
            self.jobs.values().filter(|job| !job.record.stopped && job.current.job.periodic.is_some());
        let kept = parents.flat_map(|parent| {
            let launches = self.ended_launches(&parent.record.key);
            [launches.last(), launches.iter().rfind(|(.., is_success)| *is_success)]
                .map(|launch| launch.map(|(key, ..)| (*key).clone()))
        });
        kept.flatten().collect()
    }

    /// When a child job ended, and whether it succeeded. `None` while it has work left, or if it was stopped.
    fn launch_outcome(&self, job: &JobEntry) -> Option<(Wall, bool)> {
        let allocs = || job.allocs.iter().filter_map(|&id| self.alloc(id));
        let replaced: BTreeSet<AllocId> = allocs().filter_map(|alloc| alloc.state.previous).collect();
        let last: Vec<&Alloc> = allocs().filter(|alloc| !replaced.contains(&alloc.state.id)).collect();
        let time = last
            .iter()
            .flat_map(|alloc| alloc.state.tasks.values())
            .filter_map(|task| task.finished)
            .max()?;
        let has_failed = last.iter().any(|alloc| alloc.client_status() == ClientStatus::Failed);
        let is_complete = last.iter().all(|alloc| alloc.has_ended() && alloc.state.stop.is_none());
        (has_failed || is_complete).then_some((time, !has_failed))
    }
}
