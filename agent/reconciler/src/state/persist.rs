//! Gathers changes into batches for the store, and holds back what must not happen before they are written.
//!
//! One batch is in flight at a time, and all that changes meanwhile makes up the next. So a
//! thousand starts share a few syncs, and a slow disk makes batches larger but no queue longer.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use taskward_model::ids::{AllocId, JobKey};
use taskward_model::lifecycle::{Effect, JobVersion};
use taskward_model::time::Instant;
use taskward_runtime::metrics::METRICS;
use tokio::sync::watch;

use super::Reconciler;
use crate::action::Action;
use crate::message::{Change, CommandError, Reply};
use crate::store::{Batch, Contents, JobRecord, RecordId, Written};

const RETRY: Duration = Duration::from_secs(1);
/// The delay before writing changes that no start or stop waits for. An immediate write would compete with the restart
/// that caused them.
const GATHER: Duration = Duration::from_millis(10);
/// How long a stop waits for the store. A stalled disk must not keep a task alive.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);
/// How far behind the store may be before commands that took effect are answered without it.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_WAITING_CHANGES: usize = 256;

#[derive(Default)]
pub struct StoreQueue {
    /// Records that have changed or been removed.
    pub dirty: BTreeSet<RecordId>,
    changes: VecDeque<(Change, Reply)>,
    deferred: Deferred,
    in_flight: Option<InFlight>,
    last_sent: u64,
    last_written: u64,
    /// The number of the last batch that the store answered, whether or not it was written.
    last_tried: watch::Sender<u64>,
    /// Set while the store is failing.
    pub retry_at: Option<Instant>,
    /// Set while the disk is full and the store uses its reserved space. A write at this time checks for free space.
    pub recheck_at: Option<Instant>,
    /// Set while changes are being gathered.
    write_at: Option<Instant>,
}

#[derive(Default)]
struct Deferred {
    effects: Vec<(AllocId, Effect)>,
    durable: bool,
    /// A task cannot start or stop until these effects are carried out.
    urgent: bool,
    /// When the deferred stops go ahead, even if they are not stored yet.
    stops_due: Option<Instant>,
}

struct InFlight {
    sent: Instant,
    records: BTreeSet<RecordId>,
    proposals: Vec<(JobRecord, Arc<JobVersion>, Reply)>,
    deferred: Deferred,
}

impl StoreQueue {
    pub fn deadline(&self) -> Option<Instant> {
        let waiting = self.in_flight.iter().map(|batch| &batch.deferred).chain([&self.deferred]);
        waiting
            .filter_map(|deferred| deferred.stops_due)
            .chain(self.retry_at.or(self.write_at))
            .chain(self.recheck_at.filter(|_| self.in_flight.is_none() && self.retry_at.is_none()))
            .min()
    }

    /// The stops that have waited long enough, or all of them while the store is failing.
    pub fn take_overdue_stops(&mut self, now: Instant) -> Vec<(AllocId, Effect)> {
        let is_failing = self.retry_at.is_some();
        let mut stops = Vec::new();
        for deferred in self.in_flight.iter_mut().map(|batch| &mut batch.deferred).chain([&mut self.deferred])
        {
            if deferred.stops_due.take_if(|due| is_failing || *due <= now).is_some() {
                stops.extend(
                    deferred.effects.extract_if(.., |(_, effect)| matches!(effect, Effect::Stop { .. })),
                );
            }
        }
        stops
    }

    pub fn queue(&mut self, change: Change, reply: Reply) {
        if self.changes.len() < MAX_WAITING_CHANGES {
            self.changes.push_back((change, reply));
        } else {
            let _ = reply.send(Err(CommandError::Busy));
        }
    }

    pub fn has_change_for(&self, key: &JobKey) -> bool {
        let mut proposals = self.in_flight.iter().flat_map(|batch| &batch.proposals);
        self.changes.iter().any(|(change, _)| change.key() == key)
            || proposals.any(|(record, ..)| record.key == *key)
    }

    /// The number of the batch that will hold what changes now.
    pub fn next_batch(&self) -> u64 {
        self.last_sent + 1
    }

    pub fn sync_next_batch(&mut self) {
        (self.deferred.durable, self.deferred.urgent) = (true, true);
    }

    /// Whether every change has been written, and synced if it must be.
    pub fn is_idle(&self) -> bool {
        self.in_flight.is_none()
            && self.dirty.is_empty()
            && self.deferred.effects.is_empty()
            && !self.deferred.durable
    }

    pub fn is_unwritten(&self, record: &RecordId) -> bool {
        self.dirty.contains(record) || self.in_flight.iter().any(|batch| batch.records.contains(record))
    }

    pub fn has(&self, batch: u64) -> bool {
        batch <= self.last_written
    }
}

impl Reconciler {
    pub(super) fn defer(&mut self, alloc: AllocId, effect: Effect, durable: bool) {
        if let Effect::Stop { .. } = effect {
            self.store.deferred.stops_due.get_or_insert(self.clock.now().instant + STOP_TIMEOUT);
        }
        self.store.deferred.urgent |=
            durable || matches!(effect, Effect::Prepare | Effect::Start { .. } | Effect::Stop { .. });
        self.store.deferred.effects.push((alloc, effect));
        self.store.deferred.durable |= durable;
    }

    /// Completes once every change so far would survive an agent restart, or the store has failed or stalled.
    pub(crate) fn stored(&self) -> impl Future<Output = ()> + use<> {
        let store = &self.store;
        let batch = if store.dirty.is_empty() { store.last_sent } else { store.next_batch() };
        let spent = store.in_flight.as_ref().map(|batch| self.clock.now().instant.since(batch.sent));
        let time_limit = match store.retry_at.is_some() {
            true => Duration::ZERO,
            false => ANSWER_TIMEOUT.saturating_sub(spent.unwrap_or_default()),
        };
        let mut tried = store.last_tried.subscribe();
        async move { _ = tokio::time::timeout(time_limit, tried.wait_for(|&last| last >= batch)).await }
    }

    /// Sends the next batch, if there is one and the store is free.
    pub(super) fn flush(&mut self) {
        let now = self.clock.now().instant;
        if self.store.in_flight.is_some() {
            // The retry is under way, and its deadline must not keep waking us.
            self.store.retry_at = self.store.retry_at.map(|at| at.max(now + RETRY));
            return;
        }
        let proposals = self.take_proposals();
        let store = &mut self.store;
        let idle = store.is_idle();
        let due = match store.retry_at {
            Some(at) => at <= now,
            None if store.recheck_at.is_some_and(|at| at <= now) => true,
            None => !idle && (store.deferred.urgent || *store.write_at.get_or_insert(now + GATHER) <= now),
        };
        if proposals.is_empty() && !due {
            return;
        }
        store.write_at = None;

        let (records, deferred) = (std::mem::take(&mut store.dirty), std::mem::take(&mut store.deferred));
        let (mut contents, removed) = self.contents_of(&records);
        let store = &mut self.store;
        contents.jobs.extend(proposals.iter().map(|(record, ..)| record.clone()));
        let durable = deferred.durable || !contents.jobs.is_empty();
        let batch = InFlight { sent: now, records, proposals, deferred };
        self.actions.push(Action::Store(Batch { changes: contents, removed, durable }));
        store.last_sent += 1;
        store.in_flight = Some(batch);
    }

    /// Returns the current contents of these records, and the ids of those that no longer exist.
    fn contents_of<'a>(&self, records: impl IntoIterator<Item = &'a RecordId>) -> (Contents, Vec<RecordId>) {
        let mut contents = Contents {
            boot_id: self.settings.boot_id.clone(),
            index: *self.index.borrow(),
            ..Contents::default()
        };
        let mut removed = Vec::new();
        for id in records {
            let found = match id {
                RecordId::Alloc(id) => {
                    self.allocs.get(id).map(|entry| contents.allocs.push(entry.alloc.state.clone()))
                }
                RecordId::Job(key, version) => {
                    let record = self.jobs.get(key).and_then(|job| job.record_of(*version));
                    record.map(|record| contents.jobs.push(record.clone()))
                }
            };
            removed.extend(found.is_none().then(|| id.clone()));
        }
        (contents, removed)
    }

    /// Saves the unstored changes for the next agent, before something happens that depends on them.
    pub(super) fn note_unstored(&mut self) {
        // Raise the index so that the saved changes are newer than any batch that has been sent.
        self.raise_index();
        let in_flight = self.store.in_flight.iter().flat_map(|batch| &batch.records);
        let (changes, _) =
            self.contents_of(self.store.dirty.iter().chain(in_flight).collect::<BTreeSet<_>>());
        self.actions.push(Action::NoteUnstored(changes));
    }

    /// Called for a command that may be answered before the store has written its change.
    pub(super) fn note_unstored_if_behind(&mut self) {
        if self.store.retry_at.is_some() || self.store.in_flight.is_some() {
            self.note_unstored();
        }
    }

    /// Takes at most one change for each job, since the next change must build on it.
    fn take_proposals(&mut self) -> Vec<(JobRecord, Arc<JobVersion>, Reply)> {
        let mut proposals: Vec<(JobRecord, _, _)> = Vec::new();
        for (change, reply) in std::mem::take(&mut self.store.changes) {
            if proposals.iter().any(|(record, ..)| record.key == *change.key()) {
                self.store.changes.push_back((change, reply));
                continue;
            }
            match self.propose(change) {
                Ok((record, version)) => proposals.push((record, version, reply)),
                Err(refusal) => _ = reply.send(Err(refusal)),
            }
        }
        proposals
    }

    pub(super) fn on_stored(&mut self, result: Result<Written, String>) {
        let Some(batch) = self.store.in_flight.take() else { return };
        self.store.last_tried.send_replace(self.store.last_sent);
        self.store.recheck_at = match result {
            Ok(Written::Whole) => None,
            Ok(Written::DiskFull) => Some(self.clock.now().instant + RETRY),
            Err(error) => return self.on_store_failure(batch, &error),
        };
        if self.store.retry_at.take().is_some() {
            tracing::info!("the store can be written again");
            self.recovered = self.clock.now().instant;
        }
        self.store.last_written = self.store.last_sent;
        for (record, current, reply) in batch.proposals {
            let _ = reply.send(Ok(record.version));
            self.adopt_job(record, current);
        }
        for (id, effect) in batch.deferred.effects {
            self.carry_out_stored(id, effect);
        }
    }

    /// Tasks go on, and the supervisor keeps their exits, until a retry succeeds.
    fn on_store_failure(&mut self, mut batch: InFlight, error: &str) {
        METRICS.store_failures.inc();
        let store = &mut self.store;
        if store.retry_at.replace(self.clock.now().instant + RETRY).is_none() {
            tracing::error!("{error}; new work waits until it can be written");
        }
        store.dirty.append(&mut batch.records);
        batch.deferred.effects.append(&mut store.deferred.effects);
        store.deferred = Deferred {
            durable: batch.deferred.durable || store.deferred.durable,
            stops_due: batch.deferred.stops_due.or(store.deferred.stops_due),
            ..batch.deferred
        };

        let mut answers = Vec::new();
        for (record, current, reply) in batch.proposals {
            let refusal = if record.stopped { CommandError::StopNotStored } else { CommandError::NotStored };
            answers.push((reply, refusal(error.to_owned())));
            // A stop takes effect even though it was not stored, since stopping may be how the disk gets freed.
            if record.stopped {
                self.store.dirty.insert(record.id());
                self.adopt_job(record, current);
            }
        }
        self.note_unstored();
        for (reply, refusal) in answers {
            let _ = reply.send(Err(refusal));
        }
    }
}
