//! Output outlives the agent, the supervisor and the task together.

use taskward_tests::{Driver, Job, Node, Process, Signal, assert_mentions, need, wait_until};

fn start(node: &Node, driver: Driver) {
    node.submit(Job::batch("work", node.puppet_task("work").on(driver, node)));
    node.await_status("work", "running");
}

fn pipes(process: &Process) -> usize {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", process.pid)).into_iter().flatten().flatten();
    let links = descriptors.flat_map(|entry| entry.path().read_link());
    links.filter(|link| link.to_string_lossy().contains("run/pipes")).count()
}

#[track_caller]
fn last_words_survive(node: &Node) {
    node.kill_both();
    node.puppet("work").does("say last words").does("complain last complaint").ends("exit 0");
    node.start_agent();

    node.await_output("work", "last words\n");
    let alloc = node.await_alloc("work", "to end", |alloc| alloc.has_ended());
    assert_eq!(node.log_bytes(&alloc, "stderr"), b"last complaint\n");
    assert!(alloc.events("Log Gap").is_empty());
}

#[test]
fn a_task_that_prints_and_exits_while_both_are_dead_loses_nothing() {
    for driver in [Driver::RawExec, Driver::Exec] {
        let node = need!(Node::start(""));
        start(&node, driver);
        last_words_survive(&node);
    }
}

#[test]
fn a_holder_that_dies_is_replaced_and_given_every_pipe() {
    let node = need!(Node::start(""));
    start(&node, Driver::RawExec);

    node.holder().kill();

    wait_until("the next holder to have the pipes", || pipes(&node.holder()) == 2);
    last_words_survive(&node);
    wait_until("the holder to let go of them", || pipes(&node.holder()) == 0);
}

#[test]
fn a_frozen_holder_holds_up_no_task() {
    let node = need!(Node::start(""));
    node.holder().signal(Signal::SIGSTOP);
    node.supervisor().kill();

    node.run_short_job("errand");
}

#[test]
fn a_task_that_exits_while_all_three_are_dead_has_its_gap_reported_and_counted() {
    let node = need!(Node::start(""));
    start(&node, Driver::RawExec);
    node.kill_both();
    node.holder().kill();

    node.puppet("work").does("say lost").ends("exit 0");
    node.start_agent();

    assert_mentions!(node.await_event("work", "Log Gap").display_message, "may be lost");
    node.await_metric("taskward_log_gaps_total", &[], 1.0);
}
