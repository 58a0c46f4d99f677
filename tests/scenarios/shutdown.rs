//! `shutdown`, which the unit of tasks runs when the machine goes down.

use taskward_tests::{Job, Node, Signal, Task, assert_mentions, need, read, wait_until};

/// It notes its name and prints when it gets its own signal, and then exits with this code.
fn polite(node: &Node, name: &str, signal: &str, code: u8) -> Task {
    let order = node.path("shared/order");
    let handler = format!("echo {name} >> {}; echo goodbye; exit {code}", order.display());
    Task::shell(&format!("trap '{handler}' {signal}; echo ready; while :; do sleep 0.05; done"))
        .with(&format!("kill_signal = \"SIG{signal}\"\nkill_timeout = \"20s\""))
}

#[track_caller]
fn await_ready(node: &Node, job: &str, tasks: &[&str]) {
    node.await_status(job, "running");
    for task in tasks {
        wait_until("the handler to be set", || node.cli(&["logs", job, task]).stdout == "ready\n");
    }
}

#[test]
fn tasks_stop_in_order_with_their_own_signals_and_services_return_after_the_boot() {
    let node = need!(Node::start(""));
    let others = [
        polite(&node, "leader", "USR1", 4).named("leader").with("leader = true"),
        polite(&node, "sidecar", "HUP", 5).named("sidecar").sidecar("prestart"),
        Task::workload(&[&node.append_step("order", "poststop")]).named("clean").hook("poststop"),
    ];
    let job = Job::service("web", polite(&node, "main", "USR2", 3)).restart(0, "1s", "1h", "fail");
    node.submit(others.into_iter().fold(job, Job::with));
    await_ready(&node, "web", &["leader", "main", "sidecar"]);
    let before = node.alloc("web");
    assert_mentions!(node.cli(&["shutdown"]).failure(), "already running");
    let _ = node.end_agent(Signal::SIGTERM);

    node.cli(&["shutdown"]).success();

    assert_eq!(read(node.path("shared/order")), "leader\nmain\nsidecar\n");
    assert_eq!(node.tasks_cgroup().pids(), [0; 0]);
    assert_eq!(node.log_bytes(&before, "stdout"), b"ready\ngoodbye\n");
    node.lose_power();
    assert_mentions!(node.cli(&["shutdown"]).success(), "nothing to stop");
    node.boot();
    wait_until("the service to return", || node.log_bytes(&before, "stdout") == b"ready\ngoodbye\nready\n");
    let after = node.await_status("web", "running");
    assert_eq!((&after.id, after.main().exit()), (&before.id, (3, 0)));
    assert_mentions!(after.main().only("Killing").display_message, "shutting down");
}

#[test]
fn a_batch_task_runs_again_only_if_it_had_not_succeeded_and_has_attempts_left() {
    let node = need!(Node::start(""));
    for (name, code, attempts) in [("finishes", 0, 1), ("retries", 7, 1), ("fails", 7, 0)] {
        node.submit(
            Job::batch(name, polite(&node, name, "TERM", code)).restart(attempts, "0s", "1h", "fail"),
        );
        await_ready(&node, name, &["main"]);
    }
    let stubborn = Task::shell("trap '' TERM; echo ready; sleep 1000")
        .with("kill_signal = \"SIGTERM\"\nkill_timeout = \"1s\"");
    node.submit(Job::batch("stubborn", stubborn));
    await_ready(&node, "stubborn", &["main"]);
    let _ = node.end_agent(Signal::SIGKILL);

    node.cli(&["shutdown"]).success();
    node.lose_power();
    node.boot();

    assert_eq!(node.await_status("finishes", "complete").main().exit(), (0, 0));
    assert_eq!(node.await_status("fails", "failed").main().exit(), (7, 0));
    assert_eq!(node.await_status("stubborn", "failed").main().exit(), (137, 9));
    node.await_output("retries", "ready\ngoodbye\nready\n");
}
