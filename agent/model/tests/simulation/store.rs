//! The disk, and the batches in which the agent writes to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use taskward_model::ids::AllocId;
use taskward_model::job::Job;
use taskward_model::lifecycle::{AllocState, Effect, JobVersion};
use taskward_model::planner::Deployment;
use taskward_model::time::Instant;

use crate::agent::Done;
use crate::rules::Death;
use crate::sim::{Event, Sim};

const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct JobRecord {
    /// Every version, the latest last.
    pub versions: Vec<Arc<JobVersion>>,
    pub stopped: bool,
    pub deployment: Option<Deployment>,
}

#[derive(Clone, Default)]
pub struct Contents {
    pub boot: u32,
    pub sequence: u64,
    pub jobs: BTreeMap<usize, JobRecord>,
    pub allocs: BTreeMap<AllocId, Arc<AllocState>>,
}

#[derive(Default)]
pub struct Disk {
    /// What survives a power cut.
    pub synced: Contents,
    /// The contents after each later commit.
    unsynced: Vec<Contents>,
    pub full_until: Duration,
}

impl Disk {
    pub fn contents(&self) -> &Contents {
        self.unsynced.last().unwrap_or(&self.synced)
    }

    /// A write-ahead log loses a tail, never a middle.
    pub fn cut_power(&mut self, random: &mut fastrand::Rng) {
        let kept = if random.bool() { 0 } else { random.usize(..=self.unsynced.len()) };
        self.unsynced.truncate(kept);
        self.sync();
    }

    fn sync(&mut self) {
        if let Some(latest) = std::mem::take(&mut self.unsynced).pop() {
            self.synced = latest;
        }
    }
}

/// What the next batch will carry.
#[derive(Default)]
pub struct Pending {
    pub allocs: BTreeSet<AllocId>,
    pub jobs: BTreeSet<usize>,
    /// The exits that have been told, for the judge.
    pub deaths: Vec<Death>,
    effects: Vec<(AllocId, Effect)>,
    durable: bool,
    stops_due: Option<Instant>,
}

struct Batch {
    pending: Pending,
    changes: Contents,
    proposal: Option<(usize, JobRecord)>,
}

#[derive(Default)]
pub struct Persistence {
    pub pending: Pending,
    /// A job's new definition, or `None` to stop it.
    pub changes: Vec<(usize, Option<Job>)>,
    pub last_sent: u64,
    pub last_written: u64,
    pub retry_at: Option<Instant>,
    in_flight: Option<Batch>,
}

impl Persistence {
    pub fn defer(&mut self, id: AllocId, effect: Effect, durable: bool) {
        self.pending.effects.push((id, effect));
        self.pending.durable |= durable;
    }

    pub fn defer_stop(&mut self, id: AllocId, stop: Effect, due: Instant) {
        self.pending.stops_due.get_or_insert(due);
        self.defer(id, stop, false);
    }

    pub fn deadline(&self) -> Option<Instant> {
        let waiting = self.in_flight.iter().map(|batch| &batch.pending).chain([&self.pending]);
        waiting.filter_map(|pending| pending.stops_due).chain(self.retry_at).min()
    }

    pub fn take_overdue_stops(&mut self, now: Instant) -> Vec<(AllocId, Effect)> {
        let is_failing = self.retry_at.is_some();
        let mut stops = Vec::new();
        for pending in self.in_flight.iter_mut().map(|batch| &mut batch.pending).chain([&mut self.pending]) {
            if pending.stops_due.take_if(|due| is_failing || *due <= now).is_some() {
                stops.extend(
                    pending.effects.extract_if(.., |(_, effect)| matches!(effect, Effect::Stop { .. })),
                );
            }
        }
        stops
    }
}

impl Sim {
    pub fn flush(&mut self) {
        let now = self.now().instant;
        let store = &mut self.agent.store;
        if store.in_flight.is_some() {
            store.retry_at = store.retry_at.map(|at| at.max(now + RETRY));
            return;
        }
        let proposal = self.take_proposal();
        let agent = &mut self.agent;
        let Pending { allocs, jobs, effects, .. } = &agent.store.pending;
        let idle = allocs.is_empty() && jobs.is_empty() && effects.is_empty();
        if proposal.is_none() && !agent.store.retry_at.map_or(!idle, |at| at <= now) {
            return;
        }

        let changes = Contents {
            boot: self.machine.boot,
            sequence: agent.sequence,
            jobs: jobs.iter().map(|job| (*job, agent.jobs[job].clone())).chain(proposal.clone()).collect(),
            allocs: allocs.iter().map(|id| (*id, Arc::new(agent.allocs[id].alloc.state.clone()))).collect(),
        };
        agent.store.in_flight =
            Some(Batch { pending: std::mem::take(&mut agent.store.pending), changes, proposal });
        agent.store.last_sent += 1;
        let delay = if self.one_in(4) { self.latency(150) } else { self.latency(1) };
        self.after(delay, Event::Done(Done::Commit));
    }

    /// The agent hears of it a moment later, and may die in between.
    pub fn commit(&mut self) {
        let batch = self.agent.store.in_flight.as_ref().expect("a commit has a batch");
        let has_room = self.clock >= self.disk.full_until;
        if has_room {
            let mut contents = self.disk.contents().clone();
            (contents.boot, contents.sequence) = (batch.changes.boot, batch.changes.sequence);
            contents.jobs.extend(batch.changes.jobs.clone());
            contents.allocs.extend(batch.changes.allocs.clone());
            self.disk.unsynced.push(contents);
            if batch.pending.durable || !batch.changes.jobs.is_empty() {
                self.disk.sync();
            }
            self.ledger.stored.extend(batch.pending.deaths.iter().cloned());
        }
        self.after(Duration::from_millis(1), Event::Done(Done::Written(has_room)));
    }

    pub fn on_written(&mut self, succeeded: bool) {
        let now = self.now().instant;
        let store = &mut self.agent.store;
        let Batch { mut pending, proposal, .. } = store.in_flight.take().expect("an answer has a batch");
        if succeeded {
            store.last_written = store.last_sent;
            if store.retry_at.take().is_some() {
                self.agent.recovered = now;
            }
            proposal.into_iter().for_each(|(job, record)| self.adopt_job(job, record));
            return pending.effects.into_iter().for_each(|(id, effect)| self.carry_out_stored(id, effect));
        }

        store.retry_at = Some(now + RETRY);
        let later = std::mem::take(&mut store.pending);
        pending.allocs.extend(later.allocs);
        pending.jobs.extend(later.jobs);
        pending.deaths.extend(later.deaths);
        pending.effects.extend(later.effects);
        pending.stops_due = pending.stops_due.or(later.stops_due);
        store.pending = Pending { durable: pending.durable || later.durable, ..pending };
        // A stop takes effect though it could not be stored.
        if let Some((job, record)) = proposal.filter(|(_, record)| record.stopped) {
            store.pending.jobs.insert(job);
            self.adopt_job(job, record);
        }
    }
}
