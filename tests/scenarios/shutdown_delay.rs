//! `shutdown_delay`, the pause before the stop signal.

use std::time::{Duration, Instant};

use taskward_tests::{Job, Node, Signal, need};

const DELAY: &str = r#"shutdown_delay = "1s""#;

/// Gives the command, and returns once the task has been signalled, which must be no sooner than the delay.
#[track_caller]
fn is_delayed(node: &Node, job: Job, command: &[&str]) {
    node.submit(job);
    let web = node.puppet("web");
    web.process();
    node.await_status("web", "running");
    let asked = Instant::now();

    node.cli(command).success();

    web.does("await-signal SIGTERM");
    assert!(asked.elapsed() >= Duration::from_secs(1), "signalled after {:?}", asked.elapsed());
    web.ends("exit 0");
}

#[test]
fn a_tasks_shutdown_delay_comes_before_its_stop_signal() {
    let node = need!(Node::start(""));

    is_delayed(
        &node,
        Job::service("web", node.lingering_task("web").with(DELAY)),
        &["stop", "web", "--detach"],
    );

    node.await_status("web", "complete").main().only("Waiting for shutdown delay");
}

#[test]
fn a_groups_shutdown_delay_does_too() {
    let node = need!(Node::start(""));

    is_delayed(
        &node,
        Job::service("web", node.lingering_task("web")).with(DELAY),
        &["stop", "web", "--detach"],
    );

    assert_eq!(node.await_status("web", "complete").main().exit(), (0, 0));
}

#[test]
fn a_restart_observes_the_shutdown_delay() {
    let node = need!(Node::start(""));

    is_delayed(
        &node,
        Job::service("web", node.lingering_task("web").with(DELAY)),
        &["restart", "--all-at-once", "web"],
    );

    let alloc = node.await_alloc("web", "run again", |alloc| alloc.events("Started").len() == 2);
    alloc.main().only("Waiting for shutdown delay");
}

#[test]
fn a_shutdown_delay_is_explained_and_ends_with_its_task() {
    let node = need!(Node::start(""));
    node.submit(Job::service("web", node.lingering_task("web").with(r#"shutdown_delay = "10m""#)));
    let web = node.puppet("web").process();
    node.await_status("web", "running");

    node.cli(&["stop", "web", "--detach"]).success();

    node.await_event("web", "Waiting for shutdown delay");
    node.await_why("web", &["shutdown", "delay"]);
    assert!(!web.has_pending(Signal::SIGTERM));
    node.puppet("web").ends("exit 0");
    node.await_status("web", "complete");
}
