//! Writes the exit of a run's main process into its slot.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;

use crate::abi::{EXIT_BEFORE_EXEC, EXIT_OOM_VICTIM, EXIT_RECORDED};
use crate::kernel::{SIGNAL_GROUP_EXIT, Task, field, now};

/// From `linux/sched.h`.
const PF_FORKNOEXEC: u32 = 0x40;

#[raw_tracepoint(tracepoint = "sched_process_exit")]
pub fn record_exit(_: RawTracePointContext) -> i32 {
    record(Task::current());
    0
}

#[inline(always)]
fn record(task: Task) -> Option<()> {
    // The tracepoint fires for every thread, and the leader may be the first to leave.
    let signal = task.signal()?;
    let live: u32 = field!(signal, signal_live)?;
    if live != 0 {
        return None;
    }

    let run = task.run()?;
    let slot = run.slot;
    let oom_mm: u64 = field!(signal, signal_oom_mm)?;
    if oom_mm != 0 {
        // SAFETY: a map value stays valid while the program runs.
        unsafe { (&raw mut (*slot).oom_killed).write_volatile(1) };
    }
    let before = run.slot();
    // Several last threads may get here at once. They all write the same status.
    if before.flags != 0 || task.pid_in(before.pid_namespace)? != before.pid {
        return None;
    }

    // The same choice as `wait_task_zombie` in `kernel/exit.c`.
    let leader = task.leader()?;
    let signal_flags: u32 = field!(signal, signal_flags)?;
    let status: u32 = match signal_flags & SIGNAL_GROUP_EXIT {
        0 => field!(leader, task_exit_code)?,
        _ => field!(signal, signal_exit_code)?,
    };

    let leader_flags: u32 = field!(leader, task_flags)?;
    let flags = EXIT_RECORDED
        | if leader_flags & PF_FORKNOEXEC != 0 { EXIT_BEFORE_EXEC } else { 0 }
        | if oom_mm != 0 { EXIT_OOM_VICTIM } else { 0 };

    if let Some(causes) = run.causes() {
        let pending: u64 =
            field!(signal, signal_pending).unwrap_or(0) | field!(leader, task_pending).unwrap_or(0);
        // The signal that ends a process stays pending, and may be one that it has taken before and raised again.
        let fatal = if status & 0x7f == 0 { 0 } else { 1 << ((status - 1) & 63) };
        causes.pending_at_exit = pending & !fatal;
        causes.sleeps_at_exit = field!(task.0, task_sleeps).unwrap_or(0);
    }
    // SAFETY: a map value stays valid while the program runs. User space reads the slot only once the process is gone.
    unsafe {
        (&raw mut (*slot).status).write_volatile(status);
        (&raw mut (*slot).time).write_volatile(now());
        (&raw mut (*slot).flags).write_volatile(flags);
    }
    Some(())
}
