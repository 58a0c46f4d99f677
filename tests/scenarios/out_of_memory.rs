//! Of 200 tasks that die as soon as they start, each is reported with its true cause.

use taskward_tests::{Driver, Engine, Job, Node, Task, need, wait_for_within};

/// What the task does, and its exit code and `oom_killed`. A container's first process cannot kill itself.
const CASES: [(&str, &[&str], &str, &str); 4] = [
    ("main", &["devour"], "137", "true"),
    ("child", &["await-child devour", "exit 3"], "3", "true"),
    ("killed-child", &["await-child raise SIGKILL", "exit 137"], "137", "false"),
    ("killed", &["raise SIGKILL", "exit 137"], "137", "false"),
];

fn every_run_has_its_cause(node: &Node, driver: Driver, runs: usize) {
    const AT_ONCE: usize = 5;
    for round in 0..runs / AT_ONCE / CASES.len() {
        for (case, steps, code, is_oom) in CASES {
            let (name, task) = (format!("{driver}-{case}-{round}"), Task::workload(steps).on(driver, node));
            node.submit(
                Job::batch(&name, task.with("resources { memory = 16 }")).with(format!("count = {AT_ONCE}")),
            );
            let allocs = wait_for_within(std::time::Duration::from_secs(60), "their ends", || {
                Some(node.allocs(&name))
                    .filter(|allocs| allocs.len() == AT_ONCE && allocs.iter().all(|alloc| alloc.has_ended()))
            });
            for alloc in allocs {
                alloc.main().only("Terminated").has("oom_killed", is_oom).has("exit_code", code);
            }
        }
    }
}

#[test]
fn two_hundred_runs_of_each_plain_driver_have_their_true_causes() {
    let node = need!(Node::start(""));
    for driver in [Driver::RawExec, Driver::Exec] {
        every_run_has_its_cause(&node, driver, 200);
    }
}

#[test]
fn two_hundred_containers_have_their_true_causes() {
    let node = need!(Node::start_with_bpf(""));
    let _engine = need!(Engine::start_with(&node, serde_json::json!({"bridge": "none"})));
    every_run_has_its_cause(&node, Driver::Docker, 200);
}
