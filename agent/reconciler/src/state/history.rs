//! Forgets collected allocations and the jobs that they leave, which is what bounds the store.

use std::collections::BTreeSet;
use std::time::Duration;

use taskward_model::ids::{AllocId, JobKey};
use taskward_model::lifecycle::{Alloc, AllocState};
use taskward_model::time::Instant;

use super::collect::is_collected;
use super::{JobEntry, Reconciler};
use crate::action::Action;
use crate::store::{Origin, RecordId};

/// How many earlier versions a user can go back to, beside those that are needed anyway.
const RECENT_VERSIONS: usize = 5;

impl Reconciler {
    pub(super) fn is_over(&self, job: &JobEntry) -> bool {
        let is_assigned = matches!(job.record.origin, Origin::Servers { .. });
        (job.record.stopped || is_assigned || job.current.job.kind.runs_to_completion())
            && !self.is_alive(job)
    }

    /// Whether the job, or the one that launched it, has been purged.
    pub(super) fn is_purged(&self, key: &JobKey) -> bool {
        self.jobs.get(key).is_some_and(|job| {
            job.record.purged || self.jobs.get(&job.family()).is_some_and(|parent| parent.record.purged)
        })
    }

    /// How long history is kept. The time is shortened when there are too many allocations.
    fn history(&self, now: Instant) -> Duration {
        let settings = &self.settings.config.taskward;
        let collected = self.allocs.values().map(|entry| &entry.alloc).filter(|alloc| is_collected(alloc));
        let mut ages: Vec<Duration> = collected.map(|alloc| now.since(alloc.state.since.instant)).collect();
        ages.sort_unstable();
        ages.get(settings.history_limit as usize).map_or(settings.history, |&age| age.min(settings.history))
    }

    /// The last allocation of each group and index stays as long as its job, or the planner would place it again.
    /// Nothing is forgotten before its end is stored, or the next agent would bring it back.
    pub(super) fn forget_old(&mut self) {
        let now = self.clock.now().instant;
        let usual = self.history(now);
        let history = |job: &JobKey| if self.is_purged(job) { Duration::ZERO } else { usual };
        let is_old = |id: &AllocId| {
            self.alloc(*id).is_some_and(|alloc| {
                // The servers would assign it again if they did not know of its end.
                let is_known = self.server_sync.is_settled(alloc) || self.settings.config.cluster().is_none();
                is_collected(alloc)
                    && is_known
                    && !self.store.is_unwritten(&RecordId::Alloc(*id))
                    && now.since(alloc.state.since.instant) >= history(&alloc.state.job)
            })
        };
        let (mut forgotten, kept_launches) = (Vec::new(), self.kept_launches());
        for job in self
            .jobs
            .values()
            .filter(|job| !kept_launches.contains(&job.record.key) && !self.left_out.has(&job.record.key))
        {
            let is_stale = now.since(job.changed) >= history(&job.record.key)
                && self.children(&job.record.key).next().is_none();
            if is_stale
                && (job.record.stopped || job.current.set_aside.is_none())
                && self.is_over(job)
                && !self.store.is_unwritten(&job.record.id())
                && job.allocs.iter().all(is_old)
            {
                forgotten.extend(job.allocs.iter().map(|&id| RecordId::Alloc(id)));
                forgotten.extend(job.earlier.values().chain([&job.record]).map(|record| record.id()));
                continue;
            }
            let allocs = || job.allocs.iter().filter_map(|&id| self.alloc(id));
            let replaced: BTreeSet<AllocId> = allocs().filter_map(|alloc| alloc.state.previous).collect();
            let is_spent = |alloc: &Alloc| {
                let AllocState { id, stop, assignment, is_canary, version, .. } = &alloc.state;
                let is_past_canary = *is_canary && *version < job.record.version;
                is_old(id)
                    && (replaced.contains(id) || stop.is_some() || assignment.is_some() || is_past_canary)
            };
            forgotten.extend(
                allocs().filter(|alloc| is_spent(alloc)).map(|alloc| RecordId::Alloc(alloc.state.id)),
            );
            forgotten.extend(self.unneeded_versions(job));
        }
        // A purged job goes only after its children.
        let may_free_parent = !forgotten.is_empty() && self.jobs.values().any(|job| job.record.purged);
        forgotten.into_iter().for_each(|id| self.forget(id));
        self.forget_job_counters();
        let is_held_back =
            |alloc: &Alloc| is_collected(alloc) && self.store.is_unwritten(&RecordId::Alloc(alloc.state.id));
        if may_free_parent || (self.has_room_to_store() && self.allocs().any(is_held_back)) {
            self.collector.look_soon(now);
        }
    }

    /// The earlier versions that no allocation has, and that no revert can go back to.
    fn unneeded_versions(&self, job: &JobEntry) -> Vec<RecordId> {
        let used = job.allocs.iter().filter_map(|&id| self.alloc(id)).map(|alloc| alloc.state.version);
        let needed: BTreeSet<u64> = used.chain(job.last_stable().map(|stable| stable.version)).collect();
        // A cluster's servers keep its history.
        let recent = if self.settings.config.cluster().is_some() { 0 } else { RECENT_VERSIONS };
        job.earlier
            .values()
            .rev()
            .filter(|record| !needed.contains(&record.version))
            .skip(recent)
            .map(|record| record.id())
            .collect()
    }

    /// A job that is only ever updated in place has no collection that would lead to [`Self::forget_old`].
    pub(super) fn forget_old_versions(&mut self, key: &JobKey) {
        let unneeded = self.jobs.get(key).map(|job| self.unneeded_versions(job)).unwrap_or_default();
        unneeded.into_iter().for_each(|id| self.forget(id));
    }

    fn forget(&mut self, id: RecordId) {
        match &id {
            RecordId::Alloc(id) => {
                self.server_sync.forget(*id);
                self.collector.forget(*id);
                self.actions.push(Action::RemoveKeptOutput(*id));
                let job = self.allocs.remove(id).and_then(|entry| self.jobs.get_mut(&entry.alloc.state.job));
                job.into_iter().for_each(|job| job.allocs.retain(|other| other != id));
            }
            RecordId::Job(key, version) => {
                if self.jobs.get_mut(key).is_some_and(|job| job.earlier.remove(version).is_none()) {
                    self.jobs.remove(key);
                }
            }
        }
        self.raise_index();
        self.store.dirty.insert(id);
    }
}
