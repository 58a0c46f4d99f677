//! Records the signals that a run's processes are sent, and who freezes its cgroup.
//!
//! Both tracepoints fire in the sender. A signal's fires after the kernel has acted on it, but under the target's
//! signal lock, so the target cannot exit before the record is whole.

use aya_ebpf::macros::{btf_tracepoint, raw_tracepoint};
use aya_ebpf::programs::{BtfTracePointContext, RawTracePointContext};

use crate::abi::{
    ORIGIN_FAULT, ORIGIN_INIT_ENDED, ORIGIN_KERNEL, ORIGIN_PROCESS, SIGNAL_CRASH, SIGNAL_FATAL,
    SIGNAL_FREEZE, SIGNAL_HANDLED, SIGNAL_PAUSE, SIGNAL_STOP_REQUEST, SIGNAL_TO_CHILD, SignalRecord,
};
use crate::kernel::{Run, SIGNAL_GROUP_EXIT, Task, address_of, field, may_have_causes, now, read, setting};
use crate::{memory, sender};

const SIGABRT: u32 = 6;
const SIGKILL: u32 = 9;
const SIGPIPE: u32 = 13;
const SIGSYS: u32 = 31;

// Sets of signals, by their numbers on x86, Arm and RISC-V.
/// INT, QUIT and TERM.
const STOP_REQUESTS: u64 = bit(2) | bit(3) | bit(15);
/// STOP, TSTP, TTIN and TTOU.
const PAUSES: u64 = bit(19) | bit(20) | bit(21) | bit(22);
/// CHLD, CONT and URG, which are frequent and end nothing.
const ROUTINE: u64 = bit(17) | bit(18) | bit(23);
const WINCH: u64 = bit(28);
/// ILL, TRAP, BUS, FPE, SEGV and SYS.
const FAULTS: u64 = bit(4) | bit(5) | bit(7) | bit(8) | bit(11) | bit(SIGSYS);
/// PIPE, XCPU and XFSZ.
const REFUSALS: u64 = bit(SIGPIPE) | bit(24) | bit(25);

// From `trace/events/signal.h`.
const DELIVERED: u32 = 0;
const DELIVERED_WITHOUT_INFO: u32 = 4;

// What `linux/sched/signal.h` passes in place of a `siginfo`.
const SEND_SIG_NOINFO: u64 = 0;
const SEND_SIG_PRIV: u64 = 1;

// From `linux/sched.h`.
const PF_EXITING: u32 = 0x4;
const PF_KTHREAD: u32 = 0x20_0000;

const fn bit(signal: u32) -> u64 {
    1 << (signal.wrapping_sub(1) & 63)
}

#[btf_tracepoint(function = "signal_generate")]
pub fn record_signal(context: BtfTracePointContext) -> i32 {
    let signal: u32 = context.arg(0);
    if bit(signal) & ROUTINE != 0 {
        return 0;
    }
    // Every signal on the machine comes this far, so its target is judged by plain loads, which unlike the
    // helper's reads cost next to nothing.
    // SAFETY: in this kind of program the verifier checks each load against the kernel's types.
    let load = |address: u64| Some(unsafe { (address as *const u64).read_volatile() });
    let target: *const u8 = context.arg(2);
    if let Some(run) =
        Task(target as u64).cgroup(load).and_then(|cgroup| Run::of_cgroup(cgroup, load, may_have_causes))
        && let Some(target) = address_of(target)
        && let Some(info) = address_of(context.arg::<*const u8>(1))
    {
        record(run, Task(target), signal, info, context.arg::<u32>(3) != 0, context.arg(4));
    }
    0
}

#[raw_tracepoint(tracepoint = "cgroup_freeze")]
pub fn record_freeze(context: RawTracePointContext) -> i32 {
    if let Some(run) = Run::of_cgroup(context.arg(0), read, may_have_causes)
        && let Some(causes) = run.causes()
    {
        let record = &mut causes.signals[SIGNAL_FREEZE];
        sender::record(&mut record.sender, run, false);
        (record.origin, record.time) = (ORIGIN_PROCESS, now());
    }
    0
}

#[inline(always)]
fn record(run: Run, target: Task, signal: u32, info: u64, is_for_process: bool, result: u32) -> Option<()> {
    let (causes, slot, process) = (run.causes()?, run.slot(), target.signal()?);
    let is_own = Task::current().signal()? == process;
    let is_delivered = result == DELIVERED || result == DELIVERED_WITHOUT_INFO;
    // The first process of a pid namespace is not sent its own SIGABRT, so `abort` goes on to cause a fault.
    let is_ignored_abort = !is_delivered && is_own && signal == SIGABRT;
    if !is_delivered && !is_ignored_abort {
        return None;
    }
    let (origin, code) = origin(signal, info, is_for_process)?;
    let is_main = match slot.pid {
        // A container is running before its slot is armed.
        0 => target.is_init()?,
        pid => target.pid_in(slot.pid_namespace) == Some(pid),
    };
    if info == SEND_SIG_PRIV && signal == SIGKILL {
        memory::note_kill(target);
    }
    if origin == ORIGIN_INIT_ENDED && !is_main {
        causes.left_behind = target.command()?;
        return None;
    }

    // What is sent after the exit, such as our own killing of the rest, explains nothing.
    if slot.flags != 0 {
        return None;
    }

    let is_ending = field!(process, signal_flags).is_some_and(|flags: u32| flags & SIGNAL_GROUP_EXIT != 0);
    let is_final = is_ending && field!(process, signal_exit_code) == Some(signal);
    let is_fatal = is_final || (bit(signal) & WINCH == 0 && gets_default_action(target, signal)?);
    let is_among = |set: u64| bit(signal) & set != 0;
    let record = match () {
        () if is_ignored_abort && is_main => &mut causes.signals[SIGNAL_HANDLED],
        () if is_among(PAUSES) => &mut causes.signals[SIGNAL_PAUSE],
        () if !is_main && is_aftermath(run, &causes.signals[SIGNAL_TO_CHILD], signal, origin) => return None,
        () if !is_main && (is_fatal || is_among(STOP_REQUESTS)) => &mut causes.signals[SIGNAL_TO_CHILD],
        () if !is_main => return None,
        () if is_fatal && causes.signals[SIGNAL_FATAL].is_final != 0 => return None,
        () if is_fatal => &mut causes.signals[SIGNAL_FATAL],
        () if origin == ORIGIN_FAULT => &mut causes.signals[SIGNAL_CRASH],
        // A process's timers, and what it sends itself, are part of its own work.
        () if (origin == ORIGIN_PROCESS && is_own) || (origin == ORIGIN_KERNEL && !is_among(REFUSALS)) => {
            return None;
        }
        () if is_among(STOP_REQUESTS) => &mut causes.signals[SIGNAL_STOP_REQUEST],
        () => &mut causes.signals[SIGNAL_HANDLED],
    };

    (record.signal, record.origin, record.code) = (signal as u16, origin, code);
    (record.time, record.is_final) = (now(), is_final.into());
    record.sleeps = field!(target.0, task_sleeps)?;
    target.describe(&mut record.target);
    match origin {
        ORIGIN_PROCESS => sender::record(&mut record.sender, run, is_own),
        ORIGIN_FAULT if signal == SIGSYS => record.detail = read::<u32>(info + SI_SYSCALL)?.into(),
        ORIGIN_FAULT => record.detail = read(info + SI_ADDR)?,
        _ => {}
    }
    Some(())
}

/// One process's death brings on others', through a broken pipe or a parent that cleans up. The first is the cause.
#[inline(always)]
fn is_aftermath(run: Run, earlier: &SignalRecord, signal: u32, origin: u8) -> bool {
    const AFTERMATH_NANOS: u64 = 1_000_000_000;
    let is_from_run =
        || origin == ORIGIN_PROCESS && Task::current().run().is_some_and(|own| own.cgroup == run.cgroup);
    now() - earlier.time < AFTERMATH_NANOS
        && (signal == SIGPIPE || (u32::from(earlier.signal) != SIGPIPE && is_from_run()))
}

// Offsets in a 64-bit `siginfo`, which are part of the kernel's interface.
const SI_CODE: u64 = 8;
const SI_ADDR: u64 = 16;
const SI_SYSCALL: u64 = 24;

/// Whether the current process has sent the signal, or merely happens to be running. Also returns the `si_code`.
#[inline(always)]
fn origin(signal: u32, info: u64, is_for_process: bool) -> Option<(u8, i32)> {
    let flags: u32 = field!(Task::current().0, task_flags)?;
    let is_exiting = flags & PF_EXITING != 0;
    let code = if info > SEND_SIG_PRIV { read(info + SI_CODE)? } else { 0 };
    let origin = match (info, code) {
        _ if flags & PF_KTHREAD != 0 => ORIGIN_KERNEL,
        // `kill` on newer kernels, or a write to `cgroup.kill`. The kernel's own, such as SIGPIPE, are for one thread.
        (SEND_SIG_NOINFO, _) if is_for_process || signal == SIGKILL => ORIGIN_PROCESS,
        (SEND_SIG_PRIV, _) if signal == SIGKILL && is_exiting => ORIGIN_INIT_ENDED,
        // The codes are those of timers, message queues and asynchronous I/O.
        (SEND_SIG_NOINFO | SEND_SIG_PRIV, _) | (_, -5..=-2) => ORIGIN_KERNEL,
        (_, ..=0) => ORIGIN_PROCESS,
        _ if bit(signal) & FAULTS != 0 => ORIGIN_FAULT,
        _ => ORIGIN_KERNEL,
    };
    Some((origin, code))
}

/// A thread that blocks a signal may take it with `sigwait` or a signalfd, whatever the signal's action is.
#[inline(always)]
fn gets_default_action(target: Task, signal: u32) -> Option<bool> {
    let handlers: u64 = field!(target.0, task_sighand)?;
    let action =
        u64::from(setting!(offsets.sighand_actions) + signal.wrapping_sub(1) * setting!(offsets.action_size));
    let handler: u64 = field!(handlers + action, action_handler)?;
    let blocked: [u64; 2] = [field!(target.0, task_blocked)?, field!(target.0, task_real_blocked)?];
    Some(handler == 0 && (blocked[0] | blocked[1]) & bit(signal) == 0)
}
