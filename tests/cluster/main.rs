//! Scenarios against real Nomad servers. They need root, and `cargo xtask test` to name Nomad's binaries.

mod access;
mod calls;
mod clouds;
mod csi;
mod disks;
mod drivers;
mod faults;
mod hooks_and_services;
mod http;
mod jobs;
mod leaving;
mod monitoring;
mod moving;
mod parity;
mod ports;
mod predecessors;
mod security;
mod task_api;
mod tokens;
mod ui;

use taskward_tests::{Job, Task};

/// Healthy almost at once, outside a deployment too.
const QUICK_MIGRATION: &str = "migrate {\nmax_parallel = 50\nmin_healthy_time = \"10ms\"\n}";
/// The shortest delay that servers take.
const QUICK_RESCHEDULE: &str = "delay = \"5s\"\ndelay_function = \"constant\"\nunlimited = true";

fn idle() -> Task {
    Task::workload(&["hold"])
}

/// Many fit on any test machine's disk.
fn fleet(name: &str, task: Task, count: usize) -> Job {
    let task = task.with("logs {\nmax_files = 1\nmax_file_size = 1\n}");
    Job::service(name, task)
        .with(format!("count = {count}\nephemeral_disk {{ size = 10 }}\n{QUICK_MIGRATION}"))
}
