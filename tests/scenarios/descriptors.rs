//! The limit on open files.

use rustix::process::Resource;
use taskward_tests::{Alloc, Job, Node, Signal, Task, assert_mentions, need, read, wait_until, write};

#[test]
fn near_the_limit_new_tasks_wait_and_running_ones_restart_and_are_replaced() {
    let node = need!(Node::new());
    // Room for 20.
    node.start_agent_with_limit(Resource::Nofile, 200);
    let web = |task: Task| Job::service("web", task).restart(5, "0s", "1h", "fail");
    node.submit(web(node.puppet_task("web")));
    node.await_status("web", "running");

    node.submit(Job::service("many", Task::shell("exec sleep 1000")).with("count = 50"));

    node.await_count("many", 19, "running");
    node.await_why("many", &["room for 20 tasks", "ulimit -Hn", "starts by itself"]);
    let _ = node.end_agent(Signal::SIGKILL);
    node.start_agent_with_limit(Resource::Nofile, 200);
    node.puppet("web").ends("exit 1");
    node.await_alloc("web", "restart", |alloc| alloc.events("Started").len() == 2);
    node.submit(web(node.puppet_task("next")));
    node.puppet("next").process();
    node.submit(Job::batch("late", Task::shell("true")));
    node.await_why("late", &["room for 20 tasks"]);
    node.await_count("many", 31, "pending");
    node.cli(&["stop", "many"]).success();
    node.await_status("late", "complete");
    node.await_count("many", 50, "complete");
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

#[test]
fn with_more_streams_than_open_log_files_none_loses_output() {
    let node = need!(Node::new());
    // Room for 12 open files.
    node.start_agent_with_limit(Resource::Nofile, 200);
    let before = node.supervisor().descriptors();
    let go = node.path("shared/go");
    let script = format!(
        "echo a; echo b >&2; until [ -e {go:?} ]; do sleep 0.1; done; echo c; echo d >&2; exec sleep 1000"
    );
    node.submit(Job::service("many", Task::shell(&script)).with("count = 20"));
    node.await_count("many", 20, "running");
    let await_all = |stdout: &[u8], stderr: &[u8]| {
        let has_both = |alloc: &Alloc| {
            node.log_bytes(alloc, "stdout") == stdout && node.log_bytes(alloc, "stderr") == stderr
        };
        wait_until("every stream's output", || node.allocs("many").iter().all(has_both));
    };

    await_all(b"a\n", b"b\n");
    write(go, "");
    await_all(b"a\nc\n", b"b\nd\n");

    // The few others are the supervisor's own, which it may not have had yet.
    wait_until("three descriptors for each task", || {
        node.supervisor().descriptors() <= before + 20 * 3 + 12 + 4
    });
}

#[test]
fn a_tasks_settings_do_not_reach_the_supervisor_whose_memory_it_shares_at_first() {
    let node = need!(Node::start(""));
    let score = || read(format!("/proc/{}/oom_score_adj", node.supervisor().pid));
    let before = score();

    let task = Task::shell("cat /proc/self/oom_score_adj").with_config("oom_score_adj = 777");
    assert_eq!(node.output_of(Job::batch("work", task)), "777\n");
    assert_eq!(score(), before);
}
