//! What `/proc` says of supervising processes.

use std::time::Duration;

use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;
use taskward_tests::{names, read};

fn number(text: &str, field: &str) -> f64 {
    let value =
        text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok());
    value.unwrap_or(0.0)
}

pub fn pss_kib(pids: &[u32]) -> f64 {
    pids.iter().map(|pid| number(&read(format!("/proc/{pid}/smaps_rollup")), "Pss:")).sum()
}

/// The whole machine's, so it is only as exact as the machine is quiet.
pub fn kernel_kib() -> f64 {
    let text = read("/proc/meminfo");
    ["Slab:", "Percpu:", "VmallocUsed:", "PageTables:"].iter().map(|field| number(&text, field)).sum()
}

/// The part that is no copy of a file, and so cannot be dropped.
pub fn anonymous_kib(pids: &[u32]) -> f64 {
    pids.iter().map(|pid| number(&read(format!("/proc/{pid}/smaps_rollup")), "Pss_Anon:")).sum()
}

/// With that of threads that have ended.
pub fn cpu_time(pids: &[u32]) -> Duration {
    let time = |pid: &u32| clock_getcpuclockid(Pid::from_raw(pid.cast_signed())).and_then(ClockId::now);
    pids.iter().map(|pid| Duration::from(time(pid).expect("read a process's clock"))).sum()
}

/// How often any of its threads has been run.
pub fn wakes(pid: u32) -> u64 {
    let runs =
        |id| read(format!("/proc/{pid}/task/{id}/schedstat")).split_whitespace().nth(2)?.parse::<u64>().ok();
    names(format!("/proc/{pid}/task")).into_iter().map(|id| runs(id).expect("a count of runs")).sum()
}

pub fn written_bytes(pid: u32) -> f64 {
    number(&read(format!("/proc/{pid}/io")), "wchar:")
}

pub fn descriptors(pids: &[u32]) -> usize {
    pids.iter().map(|pid| names(format!("/proc/{pid}/fd")).len()).sum()
}
