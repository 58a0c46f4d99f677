//! A supervisor that lives and does nothing.

use std::time::{Duration, Instant};

use taskward_tests::{Job, Node, Signal, need, scaled_timeout};

fn a_stop_ends_in_time_and_new_work_starts(node: &Node, freeze: impl FnOnce()) {
    node.submit(Job::service("deaf", node.puppet_task("deaf").with(r#"kill_timeout = "1s""#)));
    let deaf = node.puppet("deaf").does("block SIGINT").does("block SIGTERM").process();
    let bystander = node.service("bystander", &[]).process();
    freeze();
    let asked = Instant::now();

    node.cli(&["stop", "deaf"]).success();

    let limit = Duration::from_secs(1) + scaled_timeout(Duration::from_secs(5));
    assert!(asked.elapsed() <= limit, "stopped after {:?}", asked.elapsed());
    assert!(!deaf.is_alive() && bystander.is_alive());
    node.service("next", &[]);
    assert_eq!(node.await_status("bystander", "running").main().restarts, 0);
}

#[test]
fn after_sigstop_a_stop_ends_within_five_seconds_of_kill_timeout_and_new_work_starts() {
    let node = need!(Node::alone());
    node.start_agent();
    a_stop_ends_in_time_and_new_work_starts(&node, || node.supervisor().signal(Signal::SIGSTOP));
}

#[test]
fn in_a_frozen_cgroup_a_stop_ends_within_five_seconds_of_kill_timeout_and_new_work_starts() {
    let node = need!(Node::alone());
    node.start_agent();
    a_stop_ends_in_time_and_new_work_starts(&node, || node.freeze_supervisor());
}

#[test]
fn a_start_that_a_frozen_supervisor_was_given_happens_once() {
    let node = need!(Node::start(""));
    let frozen = node.supervisor();
    node.freeze_supervisor();

    let pid = node.service("web", &[]).pid();

    assert!(!frozen.is_alive());
    assert_eq!(node.tasks_cgroup().pids(), [pid]);
    node.alloc("web").main().only("Started");
}
