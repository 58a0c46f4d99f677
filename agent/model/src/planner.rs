//! The local planner: compares a job with its allocations, and says what would make them agree.
//!
//! It looks only at how things stand, so it may be asked at any time and any number of times.

use std::collections::BTreeMap;

use crate::ids::{AllocId, GroupName};
use crate::lifecycle::{Alloc, JobVersion};

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Place {
        group: GroupName,
        index: u32,
        previous: Option<AllocId>,
    },
    /// Nothing that it runs has changed, so it only moves to the new version.
    Keep(AllocId),
    Stop(AllocId, &'static str),
}

/// `allocs` are all of the job's, oldest first.
pub fn plan<'a>(current: &JobVersion, stopped: bool, allocs: impl Iterator<Item = &'a Alloc>) -> Vec<Action> {
    let mut actions = Vec::new();
    // For each place in a group: its latest allocation, and whether one of them fills it.
    let mut places: BTreeMap<(&GroupName, u32), (AllocId, bool)> = BTreeMap::new();

    for alloc in allocs {
        let state = &alloc.state;
        let (_, was_filled) = places.get(&(&state.group, state.index)).copied().unwrap_or((state.id, false));
        let wanted = current.job.group(&state.group).filter(|group| state.index < group.count);
        let is_current = state.version == current.version;

        let verdict = match wanted {
            _ if stopped => Err("the job was stopped"),
            None => Err("the job no longer needs it"),
            Some(_) if was_filled => Err("another allocation has its index"),
            Some(_) if is_current => Ok(()),
            Some(group) if !alloc.has_ended() && alloc.runs_the_same_as(&current.job, group) => Ok(()),
            Some(_) => Err("a new version of the job replaces it"),
        };
        match verdict {
            _ if state.stop.is_some() => {}
            Ok(()) if !is_current => actions.push(Action::Keep(state.id)),
            Err(reason) if !alloc.has_ended() => actions.push(Action::Stop(state.id, reason)),
            Ok(()) | Err(_) => {}
        }
        places.insert(
            (&state.group, state.index),
            (state.id, was_filled || (verdict.is_ok() && state.stop.is_none())),
        );
    }

    for group in current.job.groups.iter().filter(|_| !stopped) {
        for index in 0..group.count {
            let place = places.get(&(&group.name, index));
            if !place.is_some_and(|(_, filled)| *filled) {
                actions.push(Action::Place {
                    group: group.name.clone(),
                    index,
                    previous: place.map(|(id, _)| *id),
                });
            }
        }
    }
    actions
}
