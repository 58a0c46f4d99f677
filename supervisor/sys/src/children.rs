//! Reaps every child, as a namespace's pid 1 must, and keeps the statuses that are wanted.

use std::collections::BTreeMap;
use std::io;
use std::process::{Child, Command};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{WaitOptions, wait};

struct Statuses {
    claimed: BTreeMap<u32, Option<i32>>,
    /// The number of spawns in progress. Any reaped child could be one of those, so every status is kept meanwhile.
    spawns: usize,
    unclaimed: BTreeMap<u32, i32>,
}

fn statuses() -> MutexGuard<'static, Statuses> {
    static STATUSES: Mutex<Statuses> =
        Mutex::new(Statuses { claimed: BTreeMap::new(), spawns: 0, unclaimed: BTreeMap::new() });
    STATUSES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Reaps the children that have exited, without waiting for any others.
pub fn reap_all() {
    // The lock is held throughout, so that nobody finds a child reaped and its status not yet stored.
    let statuses = &mut *statuses();
    while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
        let pid = pid.as_raw_pid().cast_unsigned();
        match statuses.claimed.get_mut(&pid) {
            Some(slot @ None) => *slot = Some(status.as_raw()),
            _ if statuses.spawns > 0 => _ = statuses.unclaimed.insert(pid, status.as_raw()),
            _ => {}
        }
    }
}

/// Starts a child whose status is kept however soon it exits. Get the status from the claim, never from the `Child`.
pub fn spawn(command: &mut Command) -> io::Result<(Child, Claim)> {
    statuses().spawns += 1;
    let child = command.spawn();
    let statuses = &mut *statuses();
    let claimed = child.map(|child| {
        statuses.claimed.insert(child.id(), statuses.unclaimed.remove(&child.id()));
        let claim = Claim(child.id());
        (child, claim)
    });
    statuses.spawns -= 1;
    if statuses.spawns == 0 {
        statuses.unclaimed.clear();
    }
    claimed
}

/// An interest in one child's wait status.
pub struct Claim(u32);

impl Claim {
    pub fn new(pid: u32) -> Self {
        statuses().claimed.insert(pid, None);
        Self(pid)
    }

    /// `None` if the child is still alive, or was reaped before it was claimed.
    pub fn status(&self) -> Option<i32> {
        reap_all();
        statuses().claimed.get(&self.0).copied().flatten()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        statuses().claimed.remove(&self.0);
    }
}
