//! Keeps new tasks from using up the descriptors that running ones need to rotate logs and to restart.

use std::collections::{BTreeMap, VecDeque};

use taskward_model::ids::AllocId;
use taskward_model::job::DriverName;
use taskward_model::lifecycle::Alloc;
use taskward_supervisor::protocol::RunId;
use taskward_sys::limits::FOR_EACH_TASK;

/// An allocation counts with all its tasks, from its first start to its end.
pub struct FdBudget {
    /// How many descriptors there are for tasks, if there is a limit.
    room: Option<u64>,
    holders: BTreeMap<AllocId, u64>,
    taken: u64,
    /// The runs that have been refused, oldest first. Some may no longer be wanted.
    pub waiting: VecDeque<RunId>,
}

impl FdBudget {
    pub fn new(room: Option<u64>) -> Self {
        Self { room, holders: BTreeMap::new(), taken: 0, waiting: VecDeque::new() }
    }

    /// If there is no room, the error says how many tasks there is room for in all.
    pub fn request(&mut self, alloc: &Alloc) -> Result<(), u64> {
        let is_short = |room: &u64| self.taken + needed_by(alloc) > *room;
        match self.room.filter(is_short) {
            Some(room) if !self.holders.contains_key(&alloc.state.id) => return Err(room / FOR_EACH_TASK),
            _ => self.take(alloc),
        }
        Ok(())
    }

    /// Whether a request of the allocation's could succeed.
    pub fn has_room_for(&self, id: AllocId) -> bool {
        self.room.is_none_or(|room| self.taken + FOR_EACH_TASK <= room) || self.holders.contains_key(&id)
    }

    /// Counts the allocation's tasks, even if that exceeds the budget.
    pub fn take(&mut self, alloc: &Alloc) {
        let needed = needed_by(alloc);
        self.give_up(alloc.state.id);
        self.holders.insert(alloc.state.id, needed);
        self.taken += needed;
    }

    pub fn give_up(&mut self, id: AllocId) {
        self.taken -= self.holders.remove(&id).unwrap_or(0);
    }
}

/// A container also has the socket that carries its output.
fn needed_by(alloc: &Alloc) -> u64 {
    let tasks = alloc.group().into_iter().flat_map(|group| group.tasks.values());
    FOR_EACH_TASK * alloc.state.tasks.len() as u64
        + tasks.filter(|task| task.driver.is(DriverName::Docker)).count() as u64
}
