//! Reaps every child, as a namespace's pid 1 must, and keeps the statuses that are wanted.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{WaitOptions, wait};

static CLAIMED: Mutex<BTreeMap<u32, Option<i32>>> = Mutex::new(BTreeMap::new());

fn claimed() -> MutexGuard<'static, BTreeMap<u32, Option<i32>>> {
    CLAIMED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Never waits for a child to die.
pub fn reap_all() {
    // Held throughout, so that nobody finds a child reaped and its status not yet stored.
    let mut claimed = claimed();
    while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
        if let Some(slot @ None) = claimed.get_mut(&pid.as_raw_pid().cast_unsigned()) {
            *slot = Some(status.as_raw());
        }
    }
}

/// An interest in one child's wait status.
pub struct Claim(u32);

impl Claim {
    pub fn new(pid: u32) -> Self {
        claimed().insert(pid, None);
        Self(pid)
    }

    /// `None` if it lives, or was reaped before it was claimed.
    pub fn status(&self) -> Option<i32> {
        reap_all();
        claimed().get(&self.0).copied().flatten()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        claimed().remove(&self.0);
    }
}
