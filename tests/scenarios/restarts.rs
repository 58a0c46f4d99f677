//! Nomad's restart policy.

use std::time::Duration;

use taskward_tests::{Job, Node, Task, assert_mentions, need, read};

#[test]
fn in_fail_mode_a_task_is_restarted_after_each_delay_until_its_attempts_are_spent() {
    let node = need!(Node::start(""));
    let task = Task::workload(&[&node.append_step("ran", "ran"), "exit 3"]);

    node.submit(Job::batch("flaky", task).restart(2, "300ms", "10m", "fail"));

    let alloc = node.await_status("flaky", "failed");
    let task = alloc.main();
    assert_eq!((task.restarts, task.all("Restarting").len(), task.failed), (2, 2, true));
    task.only("Not Restarting");
    assert_eq!(read(node.path("ran")).lines().count(), 3);
    for (end, next) in task.all("Terminated").iter().zip(&task.all("Started")[1..]) {
        assert!(next.time() >= end.time() + Duration::from_millis(300), "{end:?} then {next:?}");
    }
    node.await_metric("taskward_task_restarts_total", &[], 2.0);
}

#[test]
fn in_delay_mode_a_task_with_no_attempts_left_waits_out_the_interval() {
    let node = need!(Node::start(""));

    node.submit(Job::service("flaky", Task::workload(&["exit 3"])).restart(1, "10ms", "5s", "delay"));

    let alloc = node.await_alloc("flaky", "start a third time", |alloc| alloc.events("Started").len() >= 3);
    assert!(!alloc.has_ended() && alloc.events("Not Restarting").is_empty(), "{alloc:#?}");
    let waited = alloc.events("Started")[2].time() - alloc.main().only("Received").time();
    assert!(waited >= Duration::from_millis(4900), "the third start came after {waited:?}");
}

#[test]
fn a_batch_task_that_succeeds_on_a_later_attempt_is_complete() {
    let node = need!(Node::start(""));
    node.submit(Job::batch("flaky", node.puppet_task("flaky")).restart(3, "10ms", "10m", "fail"));
    let flaky = node.puppet("flaky");

    flaky.does("say first").ends("exit 1");
    flaky.does("say second").ends("exit 0");

    let alloc = node.await_status("flaky", "complete");
    assert_eq!((alloc.main().restarts, alloc.main().failed), (1, false));
    node.await_output("flaky", "first\nsecond\n");
}

#[test]
fn spent_attempts_are_remembered_across_a_restart_of_the_agent() {
    let node = need!(Node::start(""));
    node.submit(Job::batch("flaky", node.puppet_task("flaky")).restart(1, "10ms", "10m", "fail"));
    node.puppet("flaky").ends("exit 1");
    node.await_alloc("flaky", "run again", |alloc| alloc.events("Started").len() == 2);

    node.kill_both();
    node.start_agent();
    node.puppet("flaky").ends("exit 1");

    assert_eq!(node.await_status("flaky", "failed").main().restarts, 1);
}

#[test]
fn a_task_waiting_to_restart_says_so_and_can_be_stopped() {
    let node = need!(Node::start(""));
    node.submit(Job::service("flaky", Task::workload(&["exit 73"])).restart(1, "5m", "10m", "fail"));
    node.await_alloc("flaky", "wait to restart", |alloc| !alloc.events("Restarting").is_empty());
    assert_mentions!(node.why("flaky").to_lowercase(), "restart", 73);

    node.cli(&["stop", "flaky"]).success();

    node.await_status("flaky", "complete").main().only("Started");
}

#[test]
fn a_start_failure_that_may_pass_is_tried_again() {
    let node = need!(Node::start(""));
    let program = node.path("program");
    std::fs::copy("/bin/true", &program).unwrap();
    let being_written = std::fs::File::options().write(true).open(&program).unwrap();
    let task = Task::command(&program.to_string_lossy(), &[]);

    node.submit(Job::batch("job", task).restart(500, "100ms", "10m", "fail"));

    assert_mentions!(node.await_event("job", "Driver Failure").display_message, "Text file busy");
    drop(being_written);
    assert!(node.await_status("job", "complete").main().restarts > 0);
}

#[test]
fn run_does_not_follow_a_service_that_its_policy_restarts_for_ever() {
    let node = need!(Node::start(""));
    for (name, attempts) in [("delayed", 1), ("looping", 1000)] {
        let job = Job::service(name, Task::workload(&["exit 1"])).restart(attempts, "10ms", "1h", "delay");
        taskward_tests::assert_mentions!(node.cli(&["run", &node.job_file(job)]).failure(), "keeps failing");
    }
}
