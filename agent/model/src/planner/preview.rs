//! What submitting a job would do to its allocations, once its deployment has ended.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Action, Hold, Situation, is_wanted_and_live, plan};
use crate::ids::GroupName;
use crate::lifecycle::{Alloc, JobVersion};

/// How many of a group's allocations get each kind of update. Nomad's API has the same shape.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Updates {
    pub place: u32,
    pub stop: u32,
    pub destructive_update: u32,
    pub in_place_update: u32,
    /// So many of the replacements come first, as canaries.
    pub canary: u32,
    pub ignore: u32,
}

#[derive(Default)]
pub struct Preview {
    pub updates: BTreeMap<GroupName, Updates>,
    pub holds: BTreeMap<(GroupName, Hold), u32>,
}

impl Preview {
    /// For a job that has not changed.
    pub fn of_same(allocs: &[&Alloc]) -> Self {
        let mut preview = Self::default();
        for alloc in allocs.iter().filter(|alloc| is_wanted_and_live(alloc)) {
            preview.updates.entry(alloc.state.group.clone()).or_default().ignore += 1;
        }
        preview
    }

    /// For the version that the situation has.
    pub fn of(situation: &Situation<'_>) -> Self {
        // With no `update` block the planner makes every change at once, which shows where a deployment ends.
        let JobVersion { job, version, .. } = &**situation.job;
        let mut at_once = job.clone();
        at_once.groups.iter_mut().for_each(|group| group.update = None);
        let at_once = Arc::new(JobVersion {
            job: at_once,
            version: *version,
            parent: None,
            payload: Vec::new(),
            set_aside: None,
        });
        let plan = plan(&Situation { job: &at_once, allocs: situation.allocs.clone(), ..*situation });

        let live: BTreeMap<_, _> = situation
            .allocs
            .iter()
            .filter(|alloc| is_wanted_and_live(alloc))
            .map(|alloc| (alloc.state.id, &alloc.state.group))
            .collect();
        let (mut updates, mut replaced) = (BTreeMap::<GroupName, Updates>::new(), BTreeSet::new());
        // An allocation's replacement comes after its stop.
        for action in plan.actions.iter().rev() {
            match action {
                Action::Place(placement) => {
                    let counts = updates.entry(placement.group.clone()).or_default();
                    match placement.previous.filter(|id| live.contains_key(id)) {
                        Some(id) => counts.destructive_update += u32::from(replaced.insert(id)),
                        None => counts.place += 1,
                    }
                }
                Action::Keep(id) => updates.entry(live[id].clone()).or_default().in_place_update += 1,
                Action::Stop(id, _) if !replaced.contains(id) => {
                    updates.entry(live[id].clone()).or_default().stop += 1
                }
                Action::Stop(..) | Action::Promote(..) => {}
            }
        }
        for group in &job.groups {
            let counts = updates.entry(group.name.clone()).or_default();
            counts.canary = group.update.map_or(0, |update| update.canary).min(counts.destructive_update);
        }
        Self { updates, holds: plan.holds }
    }
}
