//! Cluster mode: applies what the servers assign, and tracks what has yet to be reported to them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use taskward_model::ids::{AllocId, JobKey};
use taskward_model::job::Job;
use taskward_model::lifecycle::{Alloc, ClientStatus, Input, JobVersion, Placement, Predecessor, Stage};
use taskward_model::time::Span;

use super::Reconciler;
use crate::message::{Assigned, ServerCommand, ServerStatus};
use crate::store::{JobRecord, Origin};

/// What the servers have been told. It is not stored: a new agent asks the servers and reports everything again.
#[derive(Default)]
pub struct ServerSync {
    /// Allocations that have changed since they were last put in a report.
    unreported: BTreeSet<AllocId>,
    /// Allocations in the report that is in flight.
    in_flight: Vec<AllocId>,
    /// Allocations in reports that were never answered.
    unanswered: BTreeSet<AllocId>,
    /// Allocations that the servers marked lost. Any report but the final one would make them count as live again.
    lost: BTreeSet<AllocId>,
    /// Allocations whose final state the servers have, or that the servers have deleted.
    settled: BTreeSet<AllocId>,
    /// Allocations restored with nothing running, which wait until the servers say whether they are still wanted.
    pub unconfirmed: BTreeSet<AllocId>,
    /// Allocations whose predecessor on another node has ended.
    unblocked: BTreeSet<AllocId>,
}

impl ServerSync {
    pub fn note_change(&mut self, id: AllocId) {
        if !self.settled.contains(&id) {
            self.unreported.insert(id);
        }
    }

    /// Whether the servers need no more reports about the allocation.
    pub fn is_settled(&self, alloc: &Alloc) -> bool {
        alloc.state.assignment.is_none() || self.settled.contains(&alloc.state.id)
    }

    fn settle(&mut self, id: AllocId) {
        self.unreported.remove(&id);
        self.settled.insert(id);
    }

    pub fn forget(&mut self, id: AllocId) {
        self.unreported.remove(&id);
        for set in [
            &mut self.unanswered,
            &mut self.lost,
            &mut self.settled,
            &mut self.unconfirmed,
            &mut self.unblocked,
        ] {
            set.remove(&id);
        }
    }
}

impl Reconciler {
    pub(super) fn on_servers(&mut self, command: ServerCommand) {
        match command {
            ServerCommand::KeepOnly(listed) => self.keep_only(&listed),
            ServerCommand::Assign(all) => all.into_iter().for_each(|assigned| self.assign(assigned)),
            ServerCommand::Stop(id, reason) => self.step(id, Input::Stop(reason)),
            ServerCommand::ConfirmAll => self.confirm_all(),
            ServerCommand::BeginReport(most) => self.begin_report(most),
            ServerCommand::ReportAccepted(ended) => self.settle_reported(ended),
            ServerCommand::HeldBack(ids) => ids.into_iter().for_each(|id| self.server_sync.note_change(id)),
            ServerCommand::RepeatUnanswered { is_last_time } => self.repeat_unanswered(is_last_time),
            ServerCommand::Disconnected(silence) => self.stop_disconnected(silence),
            ServerCommand::PredecessorEnded(id, disk) => self.predecessor_has_ended(id, disk),
        }
    }

    fn assigned(&self) -> impl Iterator<Item = &Alloc> {
        self.allocs.values().map(|entry| &entry.alloc).filter(|alloc| alloc.state.assignment.is_some())
    }

    fn keep_only(&mut self, listed: &BTreeSet<AllocId>) {
        let gone: Vec<AllocId> =
            self.assigned().map(|alloc| alloc.state.id).filter(|id| !listed.contains(id)).collect();
        for id in gone {
            self.server_sync.settle(id);
            self.step(id, Input::Stop("the servers no longer have it".into()));
            self.discard(id);
        }
    }

    fn assign(&mut self, assigned: Assigned) {
        let Assigned {
            id,
            job,
            source,
            origin,
            group,
            index,
            previous,
            mut assignment,
            cores,
            stop,
            server_status,
        } = assigned;
        let key = job.key.clone();
        self.drop_left_out(&key);
        let (is_known, now) = (self.allocs.contains_key(&id), self.clock.now());
        if is_known {
            // A job that we refuse is not applied, so that the allocation can still restart what it runs.
            if let (Some(refusal), Some(alloc)) =
                (&assignment.refusal, self.alloc(id).filter(|alloc| alloc.has_run()))
            {
                assignment.ports.clone_from(&alloc.state.ports);
                self.step(
                    id,
                    Input::GroupNotice(format!("It goes on as it was, since its job is refused: {refusal}")),
                );
            }
            // A stop may come with a newer job than the one that the allocation runs, so that job is ignored.
            let job = (stop.is_none() && assignment.refusal.is_none())
                .then(|| self.version_of(job, source, origin));
            self.allocs.entry(id).and_modify(|entry| entry.alloc.reassign(job, assignment, now.instant));
        } else if matches!(server_status, ServerStatus::Live | ServerStatus::Unknown) {
            // Create it even if it is already stopped, since the servers keep it pending until we report its end.
            let job = self.version_of(job, source, origin);
            let placement = Placement { job, group, index, is_canary: false, previous, failures: Vec::new() };
            let mut alloc = Alloc::place(id, placement, *self.index.borrow(), now);
            alloc.reassign(None, assignment, now.instant);
            alloc.state.cores = cores;
            self.insert(alloc);
        } else {
            return;
        }

        // After a power cut we may have forgotten an end that we had already reported.
        let has_failed = self.alloc(id).is_some_and(|alloc| alloc.client_status() == ClientStatus::Failed);
        match server_status {
            ServerStatus::Live | ServerStatus::Unknown => _ = self.server_sync.settled.remove(&id),
            ServerStatus::Lost => _ = self.server_sync.lost.insert(id),
            ServerStatus::Failed if has_failed => {}
            ServerStatus::Failed | ServerStatus::Complete => self.server_sync.settle(id),
        }
        self.touch(id);
        if server_status == ServerStatus::Unknown && is_known {
            self.step(id, Input::Rejoined);
        }
        self.step(id, stop.map_or(Input::Tick, Input::Stop));
        self.forget_old_versions(&key);
    }

    /// Returns the stored version for a job. Allocations of the same group and version share one.
    fn version_of(&mut self, job: Job, source: Arc<Value>, origin: Origin) -> Arc<JobVersion> {
        let key: JobKey = job.key.clone();
        let known = self.jobs.get(&key);
        let is_same =
            |record: &&JobRecord| !record.stopped && record.origin == origin && record.source == source;
        if let Some(known) = known {
            if is_same(&&known.record) {
                return Arc::clone(&known.current);
            } else if let Some(record) = known.earlier.values().rfind(is_same) {
                // An allocation's copy is shared, and may be a placeholder.
                let mut allocs = known.allocs.iter().filter_map(|&id| self.alloc(id));
                let shared = allocs.find(|alloc| alloc.state.version == record.version);
                return shared.map_or_else(|| record.with_job(job), |alloc| Arc::clone(&alloc.job));
            }
        }
        let now = self.clock.now().wall;
        let version = known.map_or(0, |known| known.record.version + 1);
        let record = JobRecord {
            key,
            version,
            stopped: false,
            submitted: now,
            source,
            origin,
            deployment: None,
            launched_until: now,
            purged: false,
            promoted: Default::default(),
        };
        let current = record.with_job(job);
        self.store.dirty.insert(record.id());
        self.insert_job(record, Arc::clone(&current));
        current
    }

    /// Called once we have all the servers' assignments. Every allocation is reported again, since a report may have
    /// been lost, and a node that was disconnected is not ready until it has reported.
    fn confirm_all(&mut self) {
        self.server_sync.unanswered.extend(self.server_sync.in_flight.drain(..));
        let ids: Vec<AllocId> = self.assigned().map(|alloc| alloc.state.id).collect();
        ids.into_iter().for_each(|id| self.server_sync.note_change(id));
        let waiting = std::mem::take(&mut self.server_sync.unconfirmed);
        if !waiting.is_empty() {
            self.recovered = self.clock.now().instant;
        }
        waiting.into_iter().for_each(|id| self.step(id, Input::Tick));
    }

    fn begin_report(&mut self, most: usize) {
        let ids = std::iter::from_fn(|| self.server_sync.unreported.pop_first());
        let allocs = ids.filter_map(|id| self.allocs.get(&id)).map(|entry| &entry.alloc);
        let is_due = |alloc: &&Alloc| {
            alloc.state.assignment.is_some()
                && (alloc.has_ended() || !self.server_sync.lost.contains(&alloc.state.id))
        };
        self.server_sync.in_flight = allocs.filter(is_due).take(most).map(|alloc| alloc.state.id).collect();
    }

    /// The allocations in the report that is in flight.
    pub fn in_report(&self) -> impl Iterator<Item = &Alloc> {
        self.server_sync.in_flight.iter().filter_map(|&id| self.alloc(id))
    }

    fn repeat_unanswered(&mut self, is_last: bool) {
        let server_sync = &mut self.server_sync;
        server_sync.unreported.extend(&server_sync.unanswered);
        self.index.send_modify(|index| *index += u64::from(!server_sync.unanswered.is_empty()));
        server_sync.unanswered.retain(|_| !is_last);
    }

    /// Records that the servers accepted the report, which held the final state of the `ended` allocations.
    fn settle_reported(&mut self, ended: Vec<AllocId>) {
        self.server_sync.in_flight.clear();
        ended
            .into_iter()
            .filter(|id| self.allocs.contains_key(id))
            .for_each(|id| self.server_sync.settle(id));
    }

    /// The allocations that the servers may still count as holding their ports.
    pub fn unsettled(&self) -> impl Iterator<Item = &Alloc> {
        self.assigned().filter(|alloc| !alloc.has_ended() || !self.server_sync.is_settled(alloc))
    }

    /// Stops the allocations whose limit on disconnection is no longer than `silence`.
    fn stop_disconnected(&mut self, silence: Duration) {
        let limit =
            |alloc: &Alloc| Some((alloc.state.id, alloc.state.assignment.as_ref()?.stop_after_disconnect?));
        let due: Vec<_> = self.assigned().filter_map(limit).filter(|&(_, limit)| limit <= silence).collect();
        for (id, limit) in due {
            self.step(id, Input::Stop(format!("the servers were out of reach for {}", Span(limit))));
        }
    }

    /// The allocation's predecessor, if that is not on this node.
    pub(super) fn elsewhere(&self, alloc: &Alloc) -> Option<AllocId> {
        let is_new = alloc.state.assignment.is_some() && !alloc.has_run();
        alloc.state.previous.filter(|previous| is_new && !self.allocs.contains_key(previous))
    }

    fn awaited_elsewhere(&self, alloc: &Alloc) -> Option<AllocId> {
        let waits = alloc.state.stage == Stage::AwaitingPredecessor
            && !self.server_sync.unblocked.contains(&alloc.state.id);
        self.elsewhere(alloc).filter(|_| waits)
    }

    /// Pairs of an allocation and the predecessor on another node that it waits for.
    pub fn waiting_for_other_nodes(&self) -> Vec<(AllocId, AllocId)> {
        let waiting = self.deadlines.iter().filter_map(|&(_, id)| self.alloc(id));
        waiting.filter_map(|alloc| Some((alloc.state.id, self.awaited_elsewhere(alloc)?))).collect()
    }

    fn predecessor_has_ended(&mut self, id: AllocId, disk: Option<Result<(), String>>) {
        let Some(earlier) = self.alloc(id).and_then(|alloc| self.awaited_elsewhere(alloc)) else { return };
        self.server_sync.unblocked.insert(id);
        self.step(
            id,
            match disk {
                None => Input::Tick,
                Some(Ok(())) => Input::DiskMigrated(earlier),
                Some(Err(cause)) => Input::DiskLeftBehind(cause),
            },
        );
    }

    /// Whether the cluster client has said what became of the predecessor that we did not run.
    pub(super) fn is_unblocked(&self, id: AllocId) -> bool {
        self.server_sync.unblocked.contains(&id)
    }

    /// The allocation that this one must wait for, other than its own predecessors on this node.
    pub(super) fn assigned_predecessor(&self, alloc: &Alloc) -> Option<Predecessor> {
        let max_kill_timeout = self.settings.config.client.max_kill_timeout;
        let preempted = alloc.state.assignment.as_ref()?.preempted.iter().filter_map(|&id| self.alloc(id));
        // The servers name no predecessor if it was lost or stopped before its replacement could be placed.
        let siblings = self
            .jobs
            .get(&alloc.state.job)?
            .allocs
            .iter()
            .map_while(|&id| self.alloc(id).filter(|_| id != alloc.state.id));
        let namesakes = siblings.filter(|other| {
            other.is_stopping()
                && (other.state.index, &other.state.group) == (alloc.state.index, &alloc.state.group)
        });
        preempted
            .chain(namesakes)
            .find(|other| !other.has_ended())
            .map(|other| other.as_predecessor(max_kill_timeout))
            .or_else(|| {
                // This allocation's own group is the best guess at how long the remote predecessor takes to stop.
                let migrates = alloc.group().is_some_and(|group| group.migrates);
                let time_limit = alloc.as_predecessor(max_kill_timeout).time_limit.filter(|_| !migrates);
                Some(Predecessor { id: self.awaited_elsewhere(alloc)?, time_limit })
            })
    }
}
