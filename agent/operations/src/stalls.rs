//! Finds the runs that are alive and cannot work: stopped, frozen, or stuck in the kernel. All of it blocks.

use std::time::Duration;

use procfs::process::{Process, Task};
use taskward_causes::SentSignal;
use taskward_ebpf::CauseRecords;
use taskward_model::lifecycle::sender;
use taskward_model::lifecycle::wording::{Sent, Who};
use taskward_model::time::Span;
use taskward_runtime::account;
use taskward_runtime::host::Host;
use taskward_supervisor::main_cgroup;
use taskward_sys::cgroup::Cgroup;
use taskward_sys::{clock, process};

use crate::types::{Problem, ProblemKind};

/// A thread that has not run for this long is stuck, and not merely busy with a disk.
const STUCK_AFTER: Duration = Duration::from_secs(1);

/// A thread that cannot be interrupted, or that a debugger holds, with how often it has been switched.
#[derive(PartialEq)]
struct Blocked {
    pid: i32,
    thread: i32,
    tracer: Option<i32>,
    switches: u64,
}

enum Condition {
    Fine,
    Paused(Problem),
    Blocked(Vec<Blocked>),
}

/// The problem of each run, if it has one.
pub fn of(host: &Host, runs: &[Cgroup]) -> Vec<Option<Problem>> {
    let records = CauseRecords::open(&host.layout.pins()).ok();
    let conditions: Vec<_> = runs.iter().map(|run| condition(host, records.as_ref(), run)).collect();
    if conditions.iter().any(|condition| matches!(condition, Condition::Blocked(_))) {
        std::thread::sleep(STUCK_AFTER);
    }
    let problem = |condition| match condition {
        Condition::Fine => None,
        Condition::Paused(problem) => Some(problem),
        Condition::Blocked(threads) => threads.iter().find_map(still_blocked),
    };
    conditions.into_iter().map(problem).collect()
}

fn condition(host: &Host, records: Option<&CauseRecords>, run: &Cgroup) -> Condition {
    let Some(cgroup) = main_cgroup(run) else { return Condition::Fine };
    let pauses =
        || records.map(|it| it.pauses([run.id(), cgroup.id()].into_iter().flatten())).unwrap_or_default();
    let user = |sent: &SentSignal| account::user_name(sender(sent)?.uid);
    let paused = |kind, sent: Option<SentSignal>, text, advice| {
        let since = sent.map(|sent| clock::boot_to_unix_nanos(sent.time));
        Condition::Paused(Problem { kind, since, text, advice: Some(advice) })
    };
    if host.controllers.is_frozen(&cgroup) {
        // The record is of an earlier freeze if this one comes from above, or from the freezer of version 1.
        let freeze = pauses()
            .freeze
            .filter(|_| [run, &cgroup].iter().any(|it| it.read("cgroup.freeze").trim() == "1"));
        let who = freeze
            .as_ref()
            .and_then(|sent| Some(format!(" by {}", Who(sender(sent)?, user(sent).as_deref()))));
        let frozen =
            cgroup.path().ancestors().map(Cgroup::at).find(|it| it.read("cgroup.freeze").trim() == "1");
        let advice = match frozen.filter(|frozen| cgroup == *run || *frozen != cgroup) {
            Some(frozen) => format!("Writing 0 to {}/cgroup.freeze thaws it.", frozen.path().display()),
            None => "If it was paused with `docker pause`, `docker unpause` thaws it.".into(),
        };
        return paused(
            ProblemKind::Frozen,
            freeze,
            format!("it is frozen{}", who.unwrap_or_default()),
            advice,
        );
    }

    let processes =
        cgroup.members().unwrap_or_default().into_iter().flat_map(|pid| Process::new(pid.cast_signed()));
    let (mut stopped, mut threads) = (Vec::new(), Vec::new());
    for thread in processes.flat_map(|process| process.tasks()).flatten().flatten() {
        match thread.stat().map(|stat| stat.state) {
            Ok('T') => stopped.push(thread.pid.cast_unsigned()),
            Ok('D' | 't') => threads.extend(blocked(&thread)),
            _ => {}
        }
    }
    let Some(&first) = stopped.first() else {
        return if threads.is_empty() { Condition::Fine } else { Condition::Blocked(threads) };
    };
    let stop = pauses().stop.filter(|sent| sent.target.pid.is_some_and(|pid| stopped.contains(&pid)));
    let pid = stop.as_ref().and_then(|sent| sent.target.pid).unwrap_or(first);
    let cause = stop
        .as_ref()
        .map_or("a signal such as SIGSTOP".into(), |sent| Sent(sent, user(sent).as_deref()).to_string());
    let text = format!(
        "its process {} (pid {pid}) is stopped by {cause}",
        process::command(pid).unwrap_or_default()
    );
    paused(ProblemKind::Stopped, stop, text, format!("`kill -CONT {pid}` lets it go on."))
}

fn blocked(thread: &Task) -> Option<Blocked> {
    let status = thread.status().ok().filter(|status| status.state.starts_with(['D', 't']))?;
    let switches = status.voluntary_ctxt_switches? + status.nonvoluntary_ctxt_switches?;
    let tracer = status.state.starts_with('t').then_some(status.tracerpid);
    Some(Blocked { pid: thread.pid, thread: thread.tid, tracer, switches })
}

fn still_blocked(before: &Blocked) -> Option<Problem> {
    let Blocked { pid, thread, tracer, .. } = *before;
    blocked(&Process::new(pid).ok()?.task_from_tid(thread).ok()?).filter(|now| now == before)?;
    let name =
        |pid: i32| format!("{} (pid {pid})", process::command(pid.cast_unsigned()).unwrap_or_default());
    let (kind, text, advice) = match tracer {
        Some(tracer) => (
            ProblemKind::Stopped,
            format!("is stopped by the debugger {}", name(tracer)),
            "Detach the debugger.".into(),
        ),
        None => {
            let function =
                std::fs::read_to_string(format!("/proc/{pid}/task/{thread}/wchan")).unwrap_or_default();
            let place =
                if matches!(&*function, "" | "0") { String::new() } else { format!(", in {function}") };
            let text =
                format!("has been stuck in the kernel for over {} (state D{place})", Span(STUCK_AFTER));
            let advice = format!(
                "Check the disks and mounts that it uses. /proc/{pid}/task/{thread}/stack says more."
            );
            (ProblemKind::Stuck, text, advice)
        }
    };
    Some(Problem {
        kind,
        since: None,
        text: format!("its process {} {text}", name(pid)),
        advice: Some(advice),
    })
}
