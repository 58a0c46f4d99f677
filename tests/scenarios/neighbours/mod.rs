//! No job can hurt the node or another job. Each test has a bystander, which must not notice.

mod crashes;
mod disk;
mod large_jobs;
mod shortages;

use taskward_tests::{Node, Task};

fn sleeper() -> Task {
    Task::command("sleep", &["1000"])
}

fn peak_megabytes(node: &Node) -> u64 {
    node.agent().status("VmHWM").trim_end_matches(" kB").parse::<u64>().expect("a size") >> 10
}
