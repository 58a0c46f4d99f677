//! Exit slots: reserve before the spawn, arm before the exec, read after the death, then free.

use std::path::Path;
use std::time::Duration;

use aya::maps::{HashMap, MapData, MapError};

use crate::abi::{EXIT_BEFORE_EXEC, EXIT_OOM_VICTIM, EXIT_RECORDED, Slot};
use crate::error::During;
use crate::{Error, owner_words, pins};

/// Marks a run's binds. The guard lets a run bind the ports leased to its `owner`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tag {
    pub owner: u128,
    pub member: u32,
}

/// Where a slot's cgroup lies, which decides which hooks handle its binds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CgroupLocation {
    AmongRuns,
    Outside,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordedExit {
    /// The status as `wait` would give it.
    pub status: i32,
    /// On `CLOCK_BOOTTIME`.
    pub time: Duration,
    /// The process never reached its program.
    pub before_exec: bool,
    /// The OOM killer had chosen the process, though it may have been exiting already.
    pub oom_victim: bool,
}

/// The slots, keyed by cgroup id.
pub struct Slots(HashMap<MapData, u64, Slot>);

impl Slots {
    pub fn open(bpffs: &Path) -> Result<Self, Error> {
        pins::open_map(bpffs, "slots").map(Self)
    }

    /// Arms the slot for the process. Call it before that process can exec or exit by itself.
    pub fn arm(
        &mut self,
        cgroup: u64,
        place: CgroupLocation,
        tag: Tag,
        pid_namespace: u32,
        pid: u32,
    ) -> Result<(), Error> {
        let (owner, outside) = (owner_words(tag.owner), (place == CgroupLocation::Outside).into());
        let slot = Slot { owner, member: tag.member, pid_namespace, pid, outside, ..Slot::default() };
        self.0.insert(cgroup, slot, 0).during(|| format!("write the exit slot of cgroup {cgroup}"))
    }

    /// Takes a slot that matches no process yet, so that a full map shows before the spawn.
    pub fn reserve(&mut self, cgroup: u64, tag: Tag) -> Result<(), Error> {
        self.arm(cgroup, CgroupLocation::AmongRuns, tag, 0, 0)
    }

    /// `None` if there is no such slot, or nothing has been recorded in it.
    pub fn exit(&self, cgroup: u64) -> Result<Option<RecordedExit>, Error> {
        Ok(self.get(cgroup)?.filter(|slot| slot.flags & EXIT_RECORDED != 0).map(|slot| RecordedExit {
            status: slot.status.cast_signed(),
            time: Duration::from_nanos(slot.time),
            before_exec: slot.flags & EXIT_BEFORE_EXEC != 0,
            oom_victim: slot.flags & EXIT_OOM_VICTIM != 0,
        }))
    }

    /// Whether the OOM killer has ended any process that the slot covers.
    pub fn oom_killed(&self, cgroup: u64) -> Result<bool, Error> {
        Ok(self.get(cgroup)?.is_some_and(|slot| slot.oom_killed != 0))
    }

    fn get(&self, cgroup: u64) -> Result<Option<Slot>, Error> {
        match self.0.get(&cgroup, 0) {
            Err(MapError::KeyNotFound) => Ok(None),
            other => other.map(Some).during(|| format!("read the exit slot of cgroup {cgroup}")),
        }
    }

    pub fn free(&mut self, cgroup: u64) -> Result<(), Error> {
        pins::tolerate_absence(self.0.remove(&cgroup))
            .during(|| format!("free the exit slot of cgroup {cgroup}"))
    }

    pub fn cgroups(&self) -> Result<Vec<u64>, Error> {
        self.0.keys().collect::<Result<_, _>>().during(|| "list the exit slots".into())
    }
}
