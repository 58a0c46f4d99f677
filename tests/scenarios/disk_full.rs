//! A data directory with no room left.

use std::fs;

use taskward_tests::{Job, Missing, Node, Signal, Task, assert_mentions, fill, need, wait_until};

fn on_small_disk() -> Result<Node, Missing> {
    let node = Node::new()?;
    node.use_small_disk()?;
    node.start_agent();
    Ok(node)
}

fn use_up_room(node: &Node) {
    fill(&node.data_dir().join("ballast"));
}

fn make_room(node: &Node) {
    fs::remove_file(node.data_dir().join("ballast")).expect("remove the ballast");
    let _ = fs::remove_file(node.data_dir().join("more-ballast"));
}

/// Makes every write of the store fail, as on a filesystem that cannot reserve room.
fn overrun_reserve(node: &Node) {
    let log =
        fs::File::options().write(true).open(node.data_dir().join("state.db-wal")).expect("open the log");
    log.set_len(log.metadata().expect("measure the log").len()).expect("free what lies beyond the log's end");
    fill(&node.data_dir().join("more-ballast"));
}

#[track_caller]
fn await_health(node: &Node, status: u16) {
    wait_until(&format!("health to be {status}"), || node.http("GET", "/v1/agent/health").0 == status);
}

#[test]
fn a_task_writes_on_with_its_dropped_bytes_counted_and_its_log_resumes_when_there_is_room() {
    let node = need!(on_small_disk());
    let web = node.service("web", &[]);
    let pid = web.pid();
    use_up_room(&node);

    web.does("lines 20000");

    // Of 2 MB, a little may fit in room that something else gives back.
    node.await_metric("taskward_log_dropped_bytes_total", &[], 1_900_000.0);
    node.await_event("web", "Log Gap");
    make_room(&node);
    web.does("say room again");
    wait_until("the log to resume", || node.cli(&["logs", "web"]).stdout.ends_with("room again\n"));
    assert!(node.metric("taskward_log_dropped_bytes_total", &[]) <= 2_000_000.0);
    assert_eq!((web.pid(), node.alloc("web").client_status.as_str()), (pid, "running"));
}

#[test]
fn a_new_job_is_refused_clearly_and_for_good_and_accepted_when_there_is_room() {
    let node = need!(on_small_disk());
    let web = node.service("web", &[]).process();
    let refused = node.job_file(Job::service("refused", Task::workload(&["hold"])));
    use_up_room(&node);

    assert_mentions!(node.cli(&["run", "--detach", &refused]).failure(), "could not be stored");
    await_health(&node, 500);

    make_room(&node);
    await_health(&node, 200);
    node.run_short_job("errand");
    node.kill_both();
    node.start_agent();
    assert!(node.all_allocs().iter().all(|alloc| alloc.job_id != "refused"));
    assert_eq!(node.tasks_cgroup().pids(), [web.pid]);
}

#[test]
fn a_service_that_crashes_is_restarted_all_the_same() {
    let node = need!(on_small_disk());
    node.submit(Job::service("web", node.puppet_task("web")).restart(1, "10ms", "10m", "fail"));
    node.await_status("web", "running");
    use_up_room(&node);

    node.puppet("web").ends("exit 1");

    let pid = node.puppet("web").pid();
    make_room(&node);
    await_health(&node, 200);
    assert_eq!((node.await_status("web", "running").main().restarts, node.puppet("web").pid()), (1, pid));
}

#[test]
fn an_exit_that_could_not_be_stored_outlives_the_agent() {
    let node = need!(on_small_disk());
    node.submit(Job::batch("work", node.puppet_task("work")));
    node.await_status("work", "running");
    use_up_room(&node);

    overrun_reserve(&node);

    node.puppet("work").ends("exit 7");
    node.await_status("work", "failed");
    let _ = node.end_agent(Signal::SIGKILL);
    make_room(&node);
    node.start_agent();

    assert_eq!(node.await_status("work", "failed").main().exit(), (7, 0));
    assert_eq!(node.tasks_cgroup().pids(), [0; 0]);
}

#[test]
fn restarts_are_not_each_held_for_another_try_at_the_store() {
    let node = need!(on_small_disk());
    let task = Task::workload(&["hold"]).with("resources {\ncpu = 1\nmemory = 16\n}");
    node.submit(Job::service("web", task).with("count = 20"));
    node.await_count("web", 20, "running");
    use_up_room(&node);
    overrun_reserve(&node);
    node.cli(&["run", "--detach", &node.job_file(Job::batch("refused", Task::shell("true")))]).failure();
    let failures = || node.metric("taskward_store_failures_total", &[]);
    let before = failures();

    node.cli(&["restart", "--all-at-once", "web"]).success();

    assert!(before > 0.0 && failures() - before < 20.0, "from {before} to {}", failures());
}

#[test]
fn the_store_has_room_of_its_own_for_stops_and_restarts() {
    let node = need!(on_small_disk());
    let (first, _) = (node.service("web", &[]).process(), node.service("old", &[]));
    use_up_room(&node);

    node.cli(&["stop", "old"]).success();
    node.cli(&["restart", "--all-at-once", "web"]).success();

    first.await_death();
    node.await_alloc("web", "to run again", |alloc| alloc.events("Started").len() == 2);
    assert_eq!(node.metric("taskward_store_failures_total", &[]), 0.0);
    node.kill_both();
    node.start_agent();
    assert_eq!(node.alloc("old").client_status, "complete");
    assert_eq!(node.tasks_cgroup().pids(), [node.puppet("web").pid()]);
}

#[test]
fn a_stop_and_a_restart_that_could_not_be_stored_outlive_the_agent() {
    let node = need!(on_small_disk());
    let processes = ["web", "old"].map(|name| node.service(name, &[]).process());
    use_up_room(&node);
    overrun_reserve(&node);

    assert_mentions!(node.cli(&["stop", "old"]).failure(), "being stopped", "after a reboot");
    node.cli(&["restart", "--all-at-once", "web"]).success();
    processes.iter().for_each(|process| process.await_death());
    // The second agent cannot store them either.
    for _ in 0..2 {
        let _ = node.end_agent(Signal::SIGKILL);
        node.start_agent();
    }
    let _ = node.end_agent(Signal::SIGKILL);
    make_room(&node);
    node.start_agent();

    assert_eq!(node.await_status("web", "running").main().restarts, 1);
    assert_eq!(node.await_status("old", "complete").desired_status, "stop");
    assert_eq!(node.all_allocs().len(), 2);
}

#[test]
fn after_a_clean_exit_the_agent_and_a_shutdown_start_on_a_full_disk() {
    let node = need!(on_small_disk());
    let web = node.service("web", &[]).process();
    let _ = node.end_agent(Signal::SIGTERM);
    use_up_room(&node);

    node.start_agent();
    assert_eq!(node.alloc("web").client_status, "running");
    let _ = node.end_agent(Signal::SIGTERM);
    fill(&node.data_dir().join("more-ballast"));
    node.cli(&["shutdown"]).success();

    web.await_death();
}
