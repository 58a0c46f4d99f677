//! Drops a child's privileges before it executes its program. Nothing here allocates.
//!
//! rustix changes only the calling thread, where libc would wait for threads that a fork has left behind.

use rustix::io::{Errno, Result};
use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::protocol::User;

pub struct Account {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl Account {
    pub fn new(user: &User) -> Self {
        let groups = user.groups.iter().map(|&gid| Gid::from_raw(gid)).collect();
        Self { uid: Uid::from_raw(user.uid), gid: Gid::from_raw(user.gid), groups }
    }

    pub fn assume(&self) -> Result<()> {
        thread::set_thread_groups(&self.groups)?;
        thread::set_thread_res_gid(self.gid, self.gid, self.gid)?;
        thread::set_thread_res_uid(self.uid, self.uid, self.uid)
    }
}

/// Keeps only these capabilities, if we have them, across any exec, and prevents gaining more.
pub fn confine(account: Option<&Account>, capabilities: u64) -> Result<()> {
    let kept = CapabilitySet::from_bits_retain(capabilities) & thread::capabilities(None)?.permitted;
    let each = || (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in each().filter(|&capability| !kept.contains(capability)) {
        match thread::remove_capability_from_bounding_set(capability) {
            // This capability is beyond the last one that the kernel knows.
            Err(Errno::INVAL) => break,
            other => other?,
        }
    }
    thread::set_keep_capabilities(true)?;
    account.map_or(Ok(()), Account::assume)?;
    thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: kept })?;
    for capability in each().filter(|&capability| kept.contains(capability)) {
        thread::configure_capability_in_ambient_set(capability, true)?;
    }
    thread::set_no_new_privs(true)?;
    // With `SYS_ADMIN` the task already has all that a user namespace would give it, so no filter is needed.
    if kept.contains(CapabilitySet::SYS_ADMIN) { Ok(()) } else { super::filter::install() }
}
