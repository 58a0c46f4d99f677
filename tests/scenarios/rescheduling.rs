//! A failed allocation's replacement.

use std::time::Duration;

use taskward_tests::{Job, Node, Task, need, read};

/// With the shortest delay that Nomad accepts.
const ONCE: &str =
    "attempts = 1\ninterval = \"1h\"\ndelay = \"5s\"\ndelay_function = \"constant\"\nunlimited = false";

fn failing(node: &Node, name: &str) -> Job {
    Job::batch(name, Task::workload(&[&node.append_step(name, "ran"), "exit 3"])).reschedule(ONCE)
}

#[test]
fn a_failed_allocation_is_replaced_after_the_delay_until_the_attempts_are_spent() {
    let node = need!(Node::start(""));
    node.submit(failing(&node, "flaky"));
    let first = node.await_status("flaky", "failed");
    node.await_why("flaky", &["reschedul"]);

    let allocs = node.await_count("flaky", 2, "failed");

    let second = allocs.iter().find(|alloc| alloc.id != first.id).unwrap();
    assert_eq!((&second.previous_allocation, &second.name), (&first.id, &first.name));
    let waited = second.main().only("Started").time() - first.main().only("Terminated").time();
    assert!(waited >= Duration::from_millis(4900), "replaced after {waited:?}");

    // A later failure's replacement shows that the delay has passed again.
    node.submit(failing(&node, "clock"));
    node.await_count("clock", 2, "failed");
    assert_eq!((node.allocs("flaky").len(), read(node.path("flaky")).as_str()), (2, "ran\nran\n"));
}

#[test]
fn a_pending_reschedule_outlives_the_agent_and_collection_but_not_a_stop() {
    let node = need!(Node::start(""));
    node.submit(failing(&node, "stopped"));
    node.await_status("stopped", "failed");
    node.cli(&["stop", "stopped"]).success();
    node.submit(Job::service("web", node.puppet_task("web")).reschedule(ONCE));
    node.puppet("web").ends("exit 1");
    let failed = node.await_status("web", "failed");
    node.cli(&["gc"]).success();

    node.kill_both();
    node.start_agent();

    assert_eq!(node.await_count("web", 1, "running")[0].previous_allocation, failed.id);
    assert_eq!((node.allocs("web").len(), node.allocs("stopped").len()), (2, 1));
}

#[test]
fn by_default_a_failed_batch_allocation_is_replaced() {
    let node = need!(Node::start(""));
    node.submit(Job::batch("flaky", node.puppet_task("flaky")).default_policies());

    node.puppet("flaky").ends("exit 1");
    node.puppet("flaky").ends("exit 0");

    let done = node.await_count("flaky", 1, "complete");
    assert_eq!(done[0].previous_allocation, node.await_count("flaky", 1, "failed")[0].id);
}

#[test]
fn a_service_that_ends_without_a_failure_is_replaced_too() {
    let node = need!(Node::start(""));
    let leader = node.puppet_task("leader").named("leader").hook("poststart").with("leader = true");
    let job = Job::service("web", Task::workload(&["hold"])).with(leader);
    node.submit(job.reschedule("delay = \"1s\"\ndelay_function = \"constant\""));
    let first = node.await_status("web", "running").id;

    node.puppet("leader").ends("exit 0");

    node.await_count("web", 1, "complete");
    assert_eq!(node.await_count("web", 1, "running")[0].previous_allocation, first);
}
