//! Templates, services, secrets and artifacts on a standalone node, against a real Consul and Vault.

mod artifacts;
mod services;
mod stack;
mod templates;
mod vault;

use taskward_tests::{Node, Task, read, wait_until};

/// It says `up $V` as it starts and `hup` for each SIGHUP.
fn listener() -> Task {
    Task::shell("trap 'echo hup' HUP; trap exit TERM; echo up $V; while :; do sleep 1000 & wait; done")
        .with("kill_signal = \"SIGTERM\"")
}

#[track_caller]
fn await_file(node: &Node, job: &str, path: &str, expected: &str) {
    let path = node.alloc_dir(&node.alloc(job)).join("main").join(path);
    wait_until(&format!("{path:?} to hold {expected:?}"), || read(&path) == expected);
}
