//! `kill_signal`, then the whole cgroup at `kill_timeout`.

use std::time::{Duration, Instant};

use taskward_tests::{Job, Missing, Node, Signal, Task, need, wait_until};

#[test]
fn stop_sends_the_tasks_kill_signal_and_waits_for_its_exit() {
    let node = need!(Node::start(""));
    let steps = ["block SIGUSR1", "say ready", "await-signal SIGUSR1", "say leaving", "exit 17"];
    let task = Task::workload(&steps).with("kill_signal = \"SIGUSR1\"\nkill_timeout = \"30s\"");
    node.submit(Job::service("web", task).restart(5, "10ms", "10m", "fail"));
    node.await_output("web", "ready\n");

    node.cli(&["stop", "web"]).success();

    let alloc = node.alloc("web");
    assert_eq!((alloc.desired_status.as_str(), alloc.client_status.as_str()), ("stop", "complete"));
    assert_ne!(alloc.desired_description, "");
    let task = alloc.main();
    assert_eq!((task.exit(), task.failed, task.restarts), ((17, 0), false, 0));
    assert!(task.only("Killing").time() <= task.only("Killed").time());
    node.await_output("web", "ready\nleaving\n");
}

#[test]
fn a_task_that_ignores_the_signal_is_killed_with_its_children_at_kill_timeout() {
    let node = need!(Node::start(""));
    node.submit(Job::service("deaf", node.puppet_task("deaf").with(r#"kill_timeout = "1s""#)));
    let deaf = node.puppet("deaf");
    deaf.does("block SIGTERM").does("block SIGINT").child("block SIGTERM; hold");
    // An orphan in its own session, which neither parentage nor process group would find.
    deaf.does("sh setsid sleep 1000 &");
    let asked = Instant::now();

    node.cli(&["stop", "deaf"]).success();

    assert!(asked.elapsed() >= Duration::from_secs(1), "killed after {:?}", asked.elapsed());
    assert_eq!(node.tasks_cgroup().pids(), [0; 0]);
    assert_eq!(node.await_status("deaf", "complete").main().exit(), (137, 9));
}

#[test]
fn max_kill_timeout_caps_a_tasks_own() {
    let node = need!(Node::start(r#"client { max_kill_timeout = "1s" }"#));
    node.submit(Job::service("deaf", node.puppet_task("deaf").with(r#"kill_timeout = "9m""#)));
    node.puppet("deaf").does("block SIGTERM").does("block SIGINT");

    node.cli(&["stop", "deaf"]).success();

    assert_eq!(node.await_status("deaf", "complete").main().exit(), (137, 9));
}

#[test]
fn a_stop_under_way_is_finished_after_agent_and_supervisor_die() {
    let node = need!(Node::start(""));
    let task = node.puppet_task("deaf").with("kill_signal = \"SIGTERM\"\nkill_timeout = \"3s\"");
    node.submit(Job::service("deaf", task));
    let deaf = node.puppet("deaf");
    let process = deaf.does("block SIGTERM").process();
    node.cli(&["stop", "deaf", "--detach"]).success();
    deaf.does("await-signal SIGTERM");

    node.kill_both();
    node.start_agent();

    node.await_status("deaf", "complete");
    assert!(!process.is_alive());
}

/// A stop waits only 0.5 s to be stored, which a disk that other tests keep busy can outlast.
fn node_with_quick_store() -> Result<Node, Missing> {
    let node = Node::new()?;
    node.use_small_disk()?;
    node.start_agent();
    Ok(node)
}

/// Runs the command on a task that answers its stop signal by killing the agent, and starts the next.
fn lose_the_agent_at_the_signal(node: &Node, command: &[&str]) {
    let kill = format!("kill -KILL {}; exit 1", node.agent().pid);
    let script = format!("trap '{kill}' INT; echo ready; sleep 1000 & wait");
    node.submit(Job::service("web", Task::shell(&script)));
    node.await_output("web", "ready\n");
    node.await_status("web", "running");
    // Its answer may go with the agent.
    let _ = node.cli(command);
    let _ = node.await_agents_end();
    wait_until("the task to end", || node.tasks_cgroup().pids().is_empty());
    node.start_agent();
}

#[test]
fn an_exit_that_a_stop_caused_is_no_failure_to_the_next_agent() {
    let node = need!(node_with_quick_store());
    lose_the_agent_at_the_signal(&node, &["stop", "web", "--detach"]);

    let alloc = node.await_status("web", "complete");
    assert_eq!((alloc.desired_status.as_str(), alloc.main().exit()), ("stop", (1, 0)));
}

#[test]
fn an_exit_that_a_restart_caused_is_no_failure_to_the_next_agent() {
    let node = need!(node_with_quick_store());
    lose_the_agent_at_the_signal(&node, &["restart", "--all-at-once", "web"]);

    node.await_output("web", "ready\nready\n");
    assert_eq!(node.await_status("web", "running").main().restarts, 1);
}

#[test]
fn a_supervisor_that_does_not_answer_is_replaced_and_cannot_prevent_a_stop() {
    let node = need!(Node::start(""));
    let web = node.service("web", &[]).process();
    let frozen = node.supervisor();
    frozen.signal(Signal::SIGSTOP);

    node.cli(&["stop", "web"]).success();

    assert!(!web.is_alive());
    wait_until("the frozen supervisor to be killed", || !frozen.is_alive());
    node.service("next", &[]);
}
