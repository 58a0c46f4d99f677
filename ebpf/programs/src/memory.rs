//! Records the kills of the OOM killer.
//!
//! It sends SIGKILL and then marks its victim, without leaving the processor. The mark's tracepoint cannot be used
//! alone: some kernels give it only a thread's id, and it also fires for a process that was exiting anyway.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;

use crate::abi::OOM_KILLS_KEPT;
use crate::kernel::{Task, field, now};
use crate::maps::{LAST_KILLED, OOM_WAKEUPS};

/// A mark that comes later than this, in nanoseconds, does not belong to the kill.
const MARK_DELAY: u64 = 1_000_000_000;
/// How many memory cgroups, going up, are searched for a limit.
const MAX_DEPTH: u32 = 8;
/// A limit of more pages than this stands for none.
const UNLIMITED: u64 = 1 << 40;
/// A cgroup is charged for this many pages at a time.
const CHARGE_BATCH: u64 = 64;

/// Called when the kernel itself sends SIGKILL to a thread of a run.
#[inline(always)]
pub fn note_kill(target: Task) {
    if let Some(last) = LAST_KILLED.get_ptr_mut(0) {
        // SAFETY: a map value stays valid while the program runs.
        unsafe { last.write([target.0, now()]) };
    }
}

#[raw_tracepoint(tracepoint = "mark_victim")]
pub fn record_oom_kill(context: RawTracePointContext) -> i32 {
    record(context.arg(0));
    0
}

/// `marked` is the thread's `task_struct` or its id, depending on the kernel.
#[inline(always)]
fn record(marked: u64) -> Option<()> {
    // SAFETY: a map value stays valid while the program runs.
    let [killed, time] = unsafe { LAST_KILLED.get_ptr_mut(0)?.replace([0; 2]) };
    let victim = Task(killed);
    let id: u32 = field!(killed, task_pid)?;
    if (marked != killed && marked != id.into()) || now() - time > MARK_DELAY {
        return None;
    }
    let run = victim.run()?;
    let causes = run.causes()?;
    let (memcg, limit_pages) = limiting_memcg(victim)?;
    // The cgroup counts each time that it runs out. One such time can lead to several kills, and it is then still full.
    let (hits, usage): (u64, u64) = (field!(memcg, memcg_limit_hits)?, field!(memcg, memcg_usage)?);
    let is_at_limit = limit_pages != 0 && (hits != causes.limit_hits || usage + CHARGE_BATCH >= limit_pages);
    causes.limit_hits = hits;

    let kill = &mut causes.oom_kills[causes.oom_count as usize % OOM_KILLS_KEPT];
    (kill.time, kill.limit_pages, kill.is_at_limit) = (time, limit_pages, is_at_limit.into());
    kill.peak_pages = field!(memcg, memcg_peak)?;
    victim.describe(&mut kill.victim);
    // SAFETY: the reference is valid. The count is written last, since user space may be reading.
    unsafe { (&raw mut causes.oom_count).write_volatile(causes.oom_count + 1) };
    OOM_WAKEUPS.output::<u64>(run.cgroup, 0).ok()
}

/// The nearest memory cgroup that has a limit, with that limit, or else the victim's own with zero.
#[inline(always)]
fn limiting_memcg(victim: Task) -> Option<(u64, u64)> {
    let css_set: u64 = field!(victim.0, task_css_set)?;
    let own: u64 = field!(css_set, css_set_memory)?;
    let mut memcg = own;
    for _ in 0..MAX_DEPTH {
        let limit: u64 = field!(memcg, memcg_limit)?;
        if limit < UNLIMITED {
            return Some((memcg, limit));
        }
        memcg = field!(memcg, css_parent)?;
        if memcg == 0 {
            break;
        }
    }
    Some((own, 0))
}
