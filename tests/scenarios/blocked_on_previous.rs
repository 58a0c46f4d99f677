//! `blocked-on-previous`, after <https://github.com/hashicorp/nomad/issues/2711>: an allocation queued behind
//! a predecessor that had been stopped before it started, and so never got its wake-up.

use std::process::Command;

use taskward_tests::{Blocker, Job, Node, Signal, Task, need, read, workload};

fn noting(node: &Node, name: &str) -> Job {
    Job::service("web", Task::workload(&[&node.append_step("ran", name), &node.puppet(name).obey()]))
}

#[test]
fn behind_a_predecessor_that_never_started_an_allocation_waits_only_for_the_one_that_did() {
    let node = need!(Node::start(""));
    node.submit(Job::service("web", node.lingering_task("first")));
    let first = node.puppet("first");
    first.process();
    let lingering = node.alloc("web");
    node.submit(noting(&node, "second"));
    first.does("await-signal SIGTERM");

    node.submit(noting(&node, "third"));

    let third = node.await_alloc("web", "have a third version", |alloc| alloc.job_version == 2);
    node.await_why(&third.id, &[&lingering.id[..8]]);
    node.run_short_job("errand");
    assert_eq!(node.tasks_cgroup().pids(), [first.pid()]);
    first.ends("exit 0");
    node.puppet("third").process();
    node.await_count("web", 2, "complete");
    assert_eq!(read(node.path("ran")), "third\n");
}

#[test]
fn a_job_that_is_stopped_and_resubmitted_at_once_over_and_over_ends_up_running_once() {
    let node = need!(Node::start(""));
    // With the supervisor stopped, the first of them are stopped before they can start.
    let supervisor = node.supervisor();
    supervisor.signal(Signal::SIGSTOP);
    for _ in 0..20 {
        node.submit(noting(&node, "earlier"));
        node.cli(&["stop", "web", "--detach"]).success();
    }

    node.submit(noting(&node, "last"));

    let pid = node.puppet("last").pid();
    assert_eq!(node.tasks_cgroup().pids(), [pid]);
    node.await_count("web", 1, "running");
    node.await_count("web", 0, "pending");
}

#[test]
fn a_predecessor_that_ends_while_the_agent_is_dead_releases_its_successor() {
    let node = need!(Node::start(""));
    node.submit(Job::service("web", node.lingering_task("old")));
    let old = node.puppet("old");
    old.process();
    node.submit(noting(&node, "new"));
    old.does("await-signal SIGTERM");

    node.kill_both();
    old.ends("exit 0");
    node.start_agent();

    node.puppet("new").process();
    assert_eq!(read(node.path("ran")), "new\n");
}

#[test]
fn a_frozen_predecessor_is_killed_at_its_kill_timeout_and_its_successor_starts() {
    let node = need!(Node::start(""));
    node.submit(Job::service("web", node.puppet_task("old").with(r#"kill_timeout = "1s""#)));
    let old = node.puppet("old").does("block SIGINT").does("block SIGTERM").process();
    node.freeze_task(&old);

    node.submit(noting(&node, "new"));

    node.puppet("new").process();
    assert!(!old.is_alive());
    assert_eq!(node.await_count("web", 1, "complete")[0].main().exit(), (137, 9));
}

#[test]
fn a_predecessor_that_is_blocked_in_exec_is_ended_and_its_successor_starts() {
    let node = need!(Node::start(""));
    let program = node.path("program");
    // By another process: a fork of ours could keep the copy open for writing, and so unfit to execute.
    node.spawn(Command::new("cp").arg(workload()).arg(&program)).finish().success();
    let blocker = need!(Blocker::on_exec(&program));
    let task = Task::command(program.to_str().unwrap(), &[&node.append_step("ran", "blocked"), "hold"]);
    node.submit(Job::service("web", task.with(r#"kill_timeout = "1s""#)));
    blocker.await_catch();
    node.run_short_job("errand");
    assert_eq!(node.alloc("web").client_status, "pending");
    node.await_why("web", &["start"]);

    node.submit(noting(&node, "new"));

    let pid = node.puppet("new").pid();
    assert_eq!((node.tasks_cgroup().pids(), blocker.has_caught()), (vec![pid], false));
    assert_eq!(read(node.path("ran")), "new\n");
}
