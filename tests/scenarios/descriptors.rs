//! The limit on open files.

use std::os::unix::process::CommandExt;

use rustix::process::{Resource, Rlimit, setrlimit};
use taskward_tests::{Job, Node, Signal, Task, assert_mentions, need};

fn start_agent(node: &Node, limit: u64) {
    let mut command = node.command(&["agent"]);
    let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
    // SAFETY: between fork and exec this makes one system call.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
    node.spawn_agent(&mut command);
    node.await_agent();
}

#[test]
fn near_the_limit_new_tasks_are_refused_and_running_ones_kept() {
    let node = need!(Node::new());
    // Room for 12.
    start_agent(&node, 200);
    node.submit(Job::service("web", node.puppet_task("web")).restart(5, "0s", "1h", "fail"));
    node.await_status("web", "running");
    node.submit(Job::service("many", Task::shell("exec sleep 1000")).with("count = 50"));
    node.await_count("many", 11, "running");
    let refused = node.await_count("many", 39, "failed");
    assert_mentions!(
        refused[0].main().only("Driver Failure").display_message,
        "room for 12 tasks",
        "ulimit -Hn"
    );

    let _ = node.end_agent(Signal::SIGKILL);
    start_agent(&node, 200);
    node.puppet("web").ends("exit 1");
    node.await_alloc("web", "restart", |alloc| alloc.events("Started").len() == 2);
    node.submit(Job::batch("late", Task::shell("true")));
    node.await_status("late", "failed");
    node.cli(&["stop", "many"]).success();
    node.run_short_job("after");
}

#[test]
fn among_many_tasks_a_new_one_gets_no_share_of_their_descriptors() {
    let node = need!(Node::alone());
    node.start_agent();
    node.submit(Job::service("many", Task::command("sleep", &["1000"])).with("count = 170"));
    node.await_count("many", 170, "running");
    let last = node.service("last", &[]);
    assert_eq!(last.process().status("FDSize"), "64");
    last.ends("exit 9");
    assert_eq!(node.await_status("last", "failed").main().exit(), (9, 0));

    let sandboxed = Task::shell("echo $$; ls /proc/self/fd").by(taskward_tests::Driver::Exec);
    assert_eq!(node.output_of(Job::batch("sandboxed", sandboxed)), "2\n0\n1\n2\n3\n");
    node.submit(Job::batch("absent", Task::command("/etc/passwd", &[])));
    assert_mentions!(node.await_event("absent", "Driver Failure").display_message, "Permission denied");
}
