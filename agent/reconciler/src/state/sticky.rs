//! Decides whose sticky disk an allocation takes over.

use taskward_model::ids::AllocId;
use taskward_model::lifecycle::Alloc;

use super::Reconciler;
use super::collect::is_collected;

impl Reconciler {
    /// The predecessors that may hold this allocation's sticky data. Even one that never ran may have received it.
    pub(super) fn sticky_sources<'a>(&'a self, alloc: &'a Alloc) -> impl Iterator<Item = &'a Alloc> {
        let inherits = !alloc.has_run() && alloc.group().is_some_and(|group| group.sticky);
        self.lineage(alloc).take_while(move |_| inherits)
    }

    /// The allocations in which to look for sticky data, oldest first, or the reason that it is unavailable.
    pub(super) fn inheritance(&self, alloc: &Alloc) -> Result<Vec<AllocId>, String> {
        // A disk that has arrived is in the allocation's own directory, and one that has not has had its event.
        let is_missed = alloc.group().is_some_and(|group| group.sticky && !group.migrates)
            && !self.is_unblocked(alloc.state.id);
        if let Some(earlier) = self.elsewhere(alloc).filter(|_| is_missed) {
            return Err(format!("allocation {} has not ended", earlier.short()));
        }
        let mut sources = Vec::new();
        for source in self.sticky_sources(alloc) {
            let id = source.state.id;
            let is_gone = is_collected(source) || self.collector.is_taking(id);
            match (source.has_ended(), is_gone) {
                (false, _) => return Err(format!("allocation {} has not ended", id.short())),
                (true, false) => sources.insert(0, id),
                (true, true) if sources.is_empty() && source.has_run() => {
                    return Err(format!("allocation {} has been collected", id.short()));
                }
                (true, true) => {}
            }
        }
        Ok(sources)
    }
}
