//! Tells a group that it exceeds its `ephemeral_disk` size, and stops the worst when the disk is about to be full.

use std::collections::BTreeMap;

use taskward_model::disk::{Held, Shortage};
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::wording::Size;
use taskward_model::lifecycle::{Alloc, Collection, Input, StopCause, TaskState};

use super::Reconciler;
use crate::action::Action;

/// A group that is just below its size must not have the disk walked all the time.
const LEAST_GROWTH: u64 = 1 << 20;

fn size_of(alloc: &Alloc) -> Option<u64> {
    // A placeholder does not know the size that its job asked for.
    alloc.group().filter(|group| !group.is_stand_in).map(|group| u64::from(group.disk_mb) << 20)
}

impl Reconciler {
    pub(super) fn on_disk_use(&mut self, all: &BTreeMap<AllocId, Held>, shortage: Option<Shortage>) {
        let (mut headroom, mut over) = (u64::MAX, Vec::new());
        for alloc in self.allocs().filter(|alloc| !alloc.has_ended()) {
            let Some(size) = size_of(alloc) else { continue };
            let bytes = all.get(&alloc.state.id).map_or(0, |held| held.bytes);
            match size.checked_sub(bytes) {
                Some(left) => headroom = headroom.min(left),
                None => over.push((alloc.state.id, bytes, size)),
            }
        }
        self.actions.push(Action::MeasureAfter(headroom.max(LEAST_GROWTH)));
        for (id, bytes, size) in over {
            let (bytes, size) = (Size(bytes), Size(size));
            let text = format!(
                "Its group holds {bytes}, which is more than its ephemeral_disk size of {size}. It may be stopped if the disk fills up"
            );
            self.step(id, Input::DiskExceeded(text));
        }
        if let Some(shortage) = shortage {
            self.collector.look_soon(self.clock.now().instant);
            self.stop_worst(all, shortage);
        }
    }

    /// If the worst has been stopped already, its collection is about to end the shortage, and no other is stopped.
    fn stop_worst(&mut self, all: &BTreeMap<AllocId, Held>, shortage: Shortage) {
        let measure = |(&id, &held): (&AllocId, &Held)| {
            let alloc = self
                .alloc(id)
                .filter(|alloc| !matches!(alloc.state.collection, Some(Collection::Stuck(_))))?;
            let size = size_of(alloc)?;
            Some((shortage.excess(held, size)?, alloc, held, size))
        };
        let Some((_, alloc, held, size)) = all.iter().filter_map(measure).max_by_key(|&(excess, ..)| excess)
        else {
            return;
        };
        let lack = match shortage {
            Shortage::Bytes(_) => "be full",
            Shortage::Inodes(_) => "run out of inodes",
        };
        let reason = format!(
            "the disk is about to {lack}, and its group, with {} in {} files, is furthest over its ephemeral_disk size of {}",
            Size(held.bytes),
            held.files,
            Size(size)
        );
        let stop = |(name, task): (&TaskName, &TaskState)| {
            Input::StopRun(name.clone(), task.run, StopCause::FullDisk, reason.clone())
        };
        let (id, stops): (_, Vec<_>) = (
            alloc.state.id,
            alloc.state.tasks.iter().filter(|(_, task)| task.is_running()).map(stop).collect(),
        );
        stops.into_iter().for_each(|stop| self.step(id, stop));
    }
}
