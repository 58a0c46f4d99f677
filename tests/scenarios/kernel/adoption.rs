//! Tasks live through the death of either Taskward process, or both.

use taskward_tests::{Node, Puppet, Signal, need, wait_until};

/// Stops the counting, and checks that the log has each number once and in order.
fn no_line_is_lost_or_repeated(node: &Node, job: &str, counter: &Puppet) {
    let count: u64 = counter.ask("finish").parse().expect("a count");
    assert!(count > 0);
    node.await_output(job, &(0..count).map(|number| format!("{number}\n")).collect::<String>());
}

fn bytes_written(puppet: &Puppet) -> u64 {
    let io = taskward_tests::read(format!("/proc/{}/io", puppet.pid()));
    io.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse().ok()).expect("a count of bytes written")
}

fn await_more_lines(counter: &Puppet) {
    let before = bytes_written(counter);
    wait_until("more lines", || bytes_written(counter) > before + 200);
}

#[test]
fn a_service_outlives_agent_and_supervisor_with_its_pid_and_every_line() {
    let node = need!(Node::start(""));
    let counter = node.service("counter", &[]);
    let process = counter.does("count").process();
    await_more_lines(&counter);

    node.kill_both();
    await_more_lines(&counter);
    node.start_agent();

    let alloc = node.await_status("counter", "running");
    alloc.main().only("Started").has("pid", process.pid);
    assert_eq!((alloc.main().state.as_str(), alloc.main().restarts), ("running", 0));
    assert_eq!(node.tasks_cgroup().pids(), [process.pid]);
    await_more_lines(&counter);
    no_line_is_lost_or_repeated(&node, "counter", &counter);

    node.cli(&["stop", "counter"]).success();
    assert!(!process.is_alive());
    assert!(node.await_status("counter", "complete").events("Log Gap").is_empty());
}

#[test]
fn a_dead_supervisor_is_replaced_and_its_successor_knows_how_a_task_ends() {
    let node = need!(Node::start_with_bpf(""));
    let counter = node.service("counter", &[]);
    let pid = counter.does("count").pid();
    await_more_lines(&counter);

    let first = node.supervisor();
    first.kill();
    assert_ne!(node.supervisor().pid, first.pid);

    await_more_lines(&counter);
    no_line_is_lost_or_repeated(&node, "counter", &counter);
    node.await_status("counter", "running").main().only("Started").has("pid", pid);
    node.service("newcomer", &[]);
    counter.ends("exit 5");
    assert_eq!(node.await_status("counter", "failed").main().exit(), (5, 0));
}

#[test]
fn sigterm_leaves_tasks_running_and_an_exit_in_between_is_reported_once() {
    let node = need!(Node::start(""));
    let (stays, leaves) = (node.service("stays", &[]), node.service("leaves", &[]));
    let (pid, supervisor) = (stays.pid(), node.supervisor());

    node.end_agent(Signal::SIGTERM).success();
    leaves.does("say last words").ends("exit 6");
    node.start_agent();
    node.await_status("leaves", "failed");
    let _ = node.end_agent(Signal::SIGKILL);
    node.start_agent();

    assert!(supervisor.is_alive());
    node.await_status("stays", "running").main().only("Started").has("pid", pid);
    let left = node.await_status("leaves", "failed");
    assert_eq!(left.main().exit(), (6, 0));
    assert!(left.events("Log Gap").is_empty());
    node.await_output("leaves", "last words\n");
}
