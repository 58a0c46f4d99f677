//! Sends bind events so that no source can crowd out another.
//!
//! Each source has an allowance, which the reader renews, and the less important sources may fill
//! only part of the ring. What is not sent is counted, and the reader then scans the sockets.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::{BPF_NOEXIST, BPF_RB_AVAIL_DATA};

use crate::abi::{BindEvent, RING_BYTES};
use crate::kernel::{Task, now, setting};
use crate::maps::{BINDS, DROPPED, SPENT};

#[derive(Clone, Copy)]
pub enum Source {
    /// A run, by cgroup, on a port that nobody leases: never a collision.
    Run(u64),
    RunOnLeasedPort(u64),
    /// Host processes, by port, since they can fork for a fresh allowance.
    Host(u16),
}

#[inline(always)]
pub fn report(event: &mut BindEvent, source: Source) {
    if send(event, source).is_none()
        && let Some(dropped) = DROPPED.get_ptr_mut(0)
    {
        increment(dropped);
    }
}

#[inline(always)]
fn send(event: &mut BindEvent, source: Source) -> Option<()> {
    let (key, allowance, ring_share) = match source {
        Source::Run(cgroup) => (cgroup << 2, 128, RING_BYTES / 2),
        Source::Host(port) => (u64::from(port) << 2 | 1, 32, RING_BYTES / 4 * 3),
        Source::RunOnLeasedPort(cgroup) => (cgroup << 2 | 2, 128, RING_BYTES - 4096),
    };
    if BINDS.query(BPF_RB_AVAIL_DATA.into()) >= ring_share.into() {
        return None;
    }
    let spent = SPENT.get_ptr_mut(key).or_else(|| {
        // Losing the race to insert is as good as winning it.
        let _ = SPENT.insert(key, 0, BPF_NOEXIST.into());
        SPENT.get_ptr_mut(key)
    });
    // No entry means that the reader has just renewed the allowance.
    if let Some(spent) = spent {
        // SAFETY: a map value stays valid while the program runs.
        if unsafe { spent.read_volatile() } >= allowance {
            return None;
        }
        increment(spent);
    }

    let task = Task::current();
    event.command = task.command()?;
    event.pid = task.pid_in(setting!(pid_namespace)).unwrap_or(0);
    event.time = now();
    BINDS.output::<BindEvent>(&*event, 0).ok()
}

#[inline(always)]
fn increment(counter: *mut u64) {
    // SAFETY: both callers pass an aligned map value.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, 1) };
}
