//! Collects ended allocations' directories.
//!
//! No start waits for this. Each collection has a thread of its own, so one that hangs holds only
//! that thread: at its deadline it is marked as stuck, and its turn goes to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use taskward_model::collection::{Limits, Usage};
use taskward_model::ids::AllocId;
use taskward_model::lifecycle::{Alloc, ClientStatus, Collection, Input, Stage};
use taskward_model::time::{Instant, Span};

use super::Reconciler;
use crate::action::Action;

/// A short delay, so that many allocations that end together cause only one check.
const GATHER: Duration = Duration::from_millis(100);
/// How long an ended allocation's disk is kept for a replacement on another node to fetch.
const MIGRATION_GRACE: Duration = Duration::from_mins(15);
/// With this much of the disk in use, the allocations that still run come first.
const TOO_FULL_PERCENT: f64 = 95.0;
/// Beyond this the disk itself is stuck, and more threads would not help.
const MAX_THREADS: usize = 64;

#[derive(Default)]
pub struct Collector {
    look_at: Option<Instant>,
    measuring: bool,
    /// Collections in progress, each with its reason and, until that has passed, its deadline.
    threads: BTreeMap<AllocId, (String, Option<Instant>)>,
    retry_at: BTreeMap<AllocId, Instant>,
    /// Collections that the `gc` command asked for and that have not begun.
    forced: BTreeSet<AllocId>,
    /// Allocations to collect as soon as they end, because the servers no longer have them.
    discarded: BTreeSet<AllocId>,
}

impl Collector {
    pub fn deadline(&self) -> Option<Instant> {
        let look_at = self.look_at.filter(|_| !self.measuring);
        self.threads.values().filter_map(|(_, deadline)| *deadline).chain(look_at).min()
    }

    pub fn forget(&mut self, id: AllocId) {
        self.discarded.remove(&id);
    }

    pub fn is_taking(&self, id: AllocId) -> bool {
        self.threads.contains_key(&id)
    }

    pub fn look_soon(&mut self, now: Instant) {
        self.look_at(now + GATHER);
    }

    fn look_at(&mut self, at: Instant) {
        self.look_at = Some(self.look_at.map_or(at, |earlier| earlier.min(at)));
    }
}

/// The outcome of collecting a set of allocations.
#[derive(Default)]
pub struct Collected {
    pub done: Vec<AllocId>,
    /// The collections that are stuck, each with its cause.
    pub stuck: BTreeMap<AllocId, String>,
}

pub(super) fn is_collected(alloc: &Alloc) -> bool {
    matches!(alloc.state.collection, Some(Collection::Done(_)))
}

impl Reconciler {
    pub(super) fn collect_now(&mut self, ids: Vec<AllocId>) {
        self.collector.forced.extend(ids.iter().filter(|id| !self.collector.threads.contains_key(id)));
        self.collector.look_at(self.clock.now().instant);
    }

    /// Whether the allocation's directory is whole: its removal has not begun.
    pub fn has_directory(&self, id: AllocId) -> bool {
        !self.collector.is_taking(id) && self.alloc(id).is_some_and(|alloc| alloc.state.collection.is_none())
    }

    pub(super) fn discard(&mut self, id: AllocId) {
        if self.alloc(id).is_some_and(|alloc| !is_collected(alloc)) && self.collector.discarded.insert(id) {
            self.collector.look_soon(self.clock.now().instant);
        }
    }

    /// The outcome for these allocations, or `None` while any is still being collected.
    pub fn collected(&self, ids: &[AllocId]) -> Option<Collected> {
        let collector = &self.collector;
        let is_pending = |id: &AllocId| {
            collector.forced.contains(id)
                || collector.threads.get(id).is_some_and(|(_, deadline)| deadline.is_some())
        };
        if ids.iter().any(is_pending) {
            return None;
        }
        let mut report = Collected::default();
        for &id in ids {
            match self.alloc(id).map(|alloc| &alloc.state.collection) {
                // An allocation that ended long ago is forgotten as soon as it is collected.
                None | Some(Some(Collection::Done(_))) => report.done.push(id),
                Some(Some(Collection::Stuck(cause))) => _ = report.stuck.insert(id, cause.clone()),
                Some(None) if collector.threads.len() >= MAX_THREADS => {
                    report.stuck.insert(id, format!("{MAX_THREADS} earlier removals have not returned"));
                }
                // It was skipped because a successor now needs its directory.
                Some(None) => {}
            }
        }
        Some(report)
    }

    pub(super) fn update_collector(&mut self) {
        let (now, collector) = (self.clock.now().instant, &mut self.collector);
        let overdue = collector
            .threads
            .iter_mut()
            .filter_map(|(&id, (_, deadline))| deadline.take_if(|at| *at <= now).map(|_| id));
        for id in overdue.collect::<Vec<_>>() {
            let cause = format!(
                "its removal has not returned within {}",
                Span(self.settings.config.taskward.gc_timeout)
            );
            self.step(id, Input::Collected(Collection::Stuck(cause)));
            self.collector.look_at(self.clock.now().instant);
        }
        if !self.collector.measuring && self.collector.look_at.take_if(|at| *at <= now).is_some() {
            self.collector.measuring = true;
            self.actions.push(Action::MeasureDisk);
        }
    }

    pub(super) fn on_measured(&mut self, usage: Usage) {
        self.collector.measuring = false;
        let (now, client) = (self.clock.now().instant, self.settings.config.client.clone());
        let limits = Limits {
            max_allocs: client.gc_max_allocs,
            disk_percent: client.gc_disk_usage_threshold,
            inode_percent: client.gc_inode_usage_threshold,
        };
        let collectable = self.collectable();
        self.collector.forced =
            collectable.iter().copied().filter(|id| self.collector.forced.contains(id)).collect();
        let mut active = self.collector.threads.values().filter(|(_, deadline)| deadline.is_some()).count();
        let kept = self
            .allocs
            .values()
            .filter(|entry| entry.alloc.has_ended() && !is_collected(&entry.alloc))
            .count();

        for id in collectable {
            let may_be_fetched = usage.disk_percent < TOO_FULL_PERCENT
                && self.alloc(id).is_some_and(|alloc| {
                    alloc.may_migrate() && now.since(alloc.state.since.instant) < MIGRATION_GRACE
                });
            let is_purged = self.alloc(id).is_some_and(|alloc| self.is_purged(&alloc.state.job));
            let collector = &mut self.collector;
            if active >= client.gc_parallel_destroys as usize {
                break;
            } else if collector.threads.len() >= MAX_THREADS {
                collector.forced.clear();
                break;
            }
            let is_resting = collector.threads.contains_key(&id)
                || collector.retry_at.get(&id).is_some_and(|&at| at > now);
            let reason = match collector.forced.remove(&id) {
                true => Some("the gc command was given".to_owned()),
                false if is_resting => None,
                false if collector.retry_at.contains_key(&id) => {
                    Some("an earlier attempt had failed".to_owned())
                }
                false if collector.discarded.contains(&id) => {
                    Some("the servers no longer have it".to_owned())
                }
                false if is_purged => Some("its job was purged".to_owned()),
                false if may_be_fetched => None,
                false => limits.pressure(kept.saturating_sub(active), usage),
            };
            if let Some(reason) = reason {
                self.collect(id, reason);
                active += 1;
            }
        }
        self.forget_old();
        let has_ended = self.allocs.values().any(|entry| entry.alloc.has_ended());
        if has_ended || self.jobs.values().any(|job| self.is_over(job)) {
            self.collector.look_at(now + client.gc_interval);
        }
    }

    /// The ended allocations whose directories are no longer needed, in the order in which they ended.
    pub fn collectable(&self) -> Vec<AllocId> {
        let allocs = || self.allocs.values().map(|entry| &entry.alloc);
        let unprepared = allocs()
            .filter(|alloc| matches!(alloc.state.stage, Stage::AwaitingPredecessor | Stage::Preparing));
        let inherited: BTreeSet<AllocId> =
            unprepared.flat_map(|alloc| self.sticky_sources(alloc)).map(|source| source.state.id).collect();
        let replaced: BTreeSet<AllocId> = allocs().filter_map(|alloc| alloc.state.previous).collect();
        let awaits_replacement = |alloc: &Alloc| {
            // In a cluster the replacement may go to another node, which we would never hear of.
            alloc.state.assignment.is_none()
                && alloc.group().is_some_and(|group| group.sticky)
                && alloc.client_status() == ClientStatus::Failed
                && !replaced.contains(&alloc.state.id)
                && self.jobs.get(&alloc.state.job).is_some_and(|job| self.is_alive(job))
        };
        let entries = self.allocs.values().filter(|entry| entry.alloc.has_ended() && !entry.preparing);
        let mut found: Vec<&Alloc> = entries.map(|entry| &entry.alloc).collect();
        found.retain(|alloc| {
            !is_collected(alloc) && !inherited.contains(&alloc.state.id) && !awaits_replacement(alloc)
        });
        found.sort_by_key(|alloc| (alloc.state.since.instant, alloc.state.sequence));
        found.iter().map(|alloc| alloc.state.id).collect()
    }

    fn collect(&mut self, id: AllocId, reason: String) {
        self.actions.push(Action::Collect(id));
        self.collector
            .threads
            .insert(id, (reason, Some(self.clock.now().instant + self.settings.config.taskward.gc_timeout)));
    }

    pub(super) fn on_collected(&mut self, id: AllocId, result: Result<(), String>) {
        let Some((reason, _)) = self.collector.threads.remove(&id) else { return };
        match result {
            Ok(()) => self.collector.retry_at.remove(&id),
            Err(_) => self
                .collector
                .retry_at
                .insert(id, self.clock.now().instant + self.settings.config.client.gc_interval),
        };
        self.step(id, Input::Collected(result.map_or_else(Collection::Stuck, |()| Collection::Done(reason))));
        self.collector.look_at(self.clock.now().instant);
    }
}
