//! Canaries: allocations of a new version that run beside the old ones until they are promoted.
//!
//! A canary has an index, but does not occupy it. Once promoted it does, and the old allocation there is stopped.

use std::collections::BTreeMap;

use super::{Deployment, Hold, Planner, is_wanted_and_live};
use crate::job::Group;
use crate::lifecycle::{Alloc, Health};

/// One group's allocations.
pub(super) struct Slots<'a> {
    pub group: &'a Group,
    /// The allocation at each index.
    pub occupants: Vec<Option<&'a Alloc>>,
    /// Each index that should have a canary, with its latest. Empty unless the group waits for promotion.
    pub canaries: BTreeMap<u32, Option<&'a Alloc>>,
}

impl Slots<'_> {
    pub fn are_canaries_healthy(&self, version: u64) -> bool {
        let is_healthy = |alloc: &Alloc| {
            alloc.state.version == version
                && is_wanted_and_live(alloc)
                && matches!(alloc.state.health, Health::Healthy(_))
        };
        self.canaries.values().all(|canary| canary.is_some_and(is_healthy))
    }
}

impl Planner<'_> {
    /// The first indexes whose allocations would be replaced. There are none if the group needs no promotion.
    pub(super) fn canary_indexes(&mut self, group: &Group, occupants: &[Option<&Alloc>]) -> Vec<u32> {
        let is_due = matches!(self.situation.deployment, Some(Deployment::Running { .. }))
            && !self.situation.promoted.contains(&group.name);
        let count = group.update.filter(|_| is_due).map_or(0, |update| update.canary as usize);
        let outdated = occupants.iter().flatten().filter(|alloc| {
            (alloc.state.stop.is_none() || alloc.is_moved()) && !self.runs_the_same(alloc, group)
        });
        outdated.map(|alloc| alloc.state.index).take(count).collect()
    }

    /// Keeps the group's canaries running, and its other allocations on the version that they have.
    pub(super) fn plan_canaries(&mut self, slots: &Slots<'_>) {
        let (current, group) = (self.situation.job, slots.group);
        for (&index, &canary) in &slots.canaries {
            match canary.filter(|alloc| alloc.state.version == current.version && alloc.state.stop.is_none())
            {
                Some(alloc) => self.reschedule(alloc, group, false),
                None => _ = self.place(current, group, (index, true), canary, Vec::new()),
            }
        }
        let hold = if slots.are_canaries_healthy(current.version) { Hold::Promotion } else { Hold::Canaries };
        for occupant in &slots.occupants {
            occupant.iter().for_each(|alloc| self.keep_version(alloc, group, false));
            self.hold(group, hold.clone());
        }
    }
}
