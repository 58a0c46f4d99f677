//! What `/proc` says of supervising processes.

use std::time::Duration;

use taskward_tests::{names, read};

fn kibibytes(text: &str, field: &str) -> f64 {
    let value =
        text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok());
    value.unwrap_or(0.0)
}

pub fn pss_kib(pids: &[u32]) -> f64 {
    pids.iter().map(|pid| kibibytes(&read(format!("/proc/{pid}/smaps_rollup")), "Pss:")).sum()
}

/// The whole machine's, so it is only as exact as the machine is quiet.
pub fn kernel_kib() -> f64 {
    let text = read("/proc/meminfo");
    ["Slab:", "Percpu:", "VmallocUsed:", "PageTables:"].iter().map(|field| kibibytes(&text, field)).sum()
}

/// The processor time of all their threads, and how often one was run.
pub fn activity(pids: &[u32]) -> (Duration, u64) {
    let threads = pids.iter().flat_map(|pid| {
        names(format!("/proc/{pid}/task"))
            .into_iter()
            .map(move |id| read(format!("/proc/{pid}/task/{id}/schedstat")))
    });
    threads.fold((Duration::ZERO, 0), |(time, runs), text| {
        let field = |index| text.split_whitespace().nth(index).and_then(|it| it.parse().ok()).unwrap_or(0);
        (time + Duration::from_nanos(field(0)), runs + field(2))
    })
}

pub fn descriptors(pids: &[u32]) -> usize {
    pids.iter().map(|pid| names(format!("/proc/{pid}/fd")).len()).sum()
}
