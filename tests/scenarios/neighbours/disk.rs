//! Tasks that use up the data directory's disk.

use std::fs;

use taskward_tests::{
    Bystander, Job, Missing, Node, Signal, Task, assert_mentions, fill, fill_inodes, need, wait_until,
};

use super::sleeper;

/// It collects ended allocations at Nomad's default thresholds.
fn on_small_disk() -> Result<Node, Missing> {
    let node = Node::new()?;
    node.use_small_disk()?;
    node.configure("client {\ngc_disk_usage_threshold = 80\ngc_inode_usage_threshold = 70\n}");
    node.start_agent();
    Ok(node)
}

fn sized(name: &str, script: &str, megabytes: u32) -> Job {
    Job::service(name, Task::shell(script)).with(format!("ephemeral_disk {{ size = {megabytes} }}"))
}

#[test]
fn a_new_agent_starts_and_stops_a_task_that_takes_every_inode_as_soon_as_it_is_free() {
    let node = need!(on_small_disk());
    let bystander = Bystander::start(&node);
    let go = node.path("shared/go");
    let script = format!(
        "until [ -e {go:?} ]; do sleep 0.05; done; while :; do true >local/$n && n=$((n+1)); done 2>&-"
    );
    node.submit(Job::service("hog", Task::shell(&format!("n=0; {script}"))));
    node.await_status("hog", "running");
    fs::write(go, "").expect("let it begin");
    wait_until("the inodes to be gone", || {
        rustix::fs::statvfs(node.data_dir()).is_ok_and(|disk| disk.f_ffree == 0)
    });

    let _ = node.end_agent(Signal::SIGTERM);
    node.start_agent();
    node.kill_both();
    node.start_agent();

    bystander.assert_unharmed();
    node.cli(&["stop", "hog"]).success();
    wait_until("its files to go", || {
        rustix::fs::statvfs(node.data_dir()).is_ok_and(|disk| disk.f_ffree > 1000)
    });
    node.run_short_job("after");
}

#[test]
fn crash_loops_wait_for_a_store_that_fails_and_resume_when_it_has_room() {
    let node = need!(on_small_disk());
    let bystander = Bystander::start(&node);
    node.submit(Job::service("loop", node.puppet_task("loop")).restart(1_000_000, "0s", "1h", "fail"));
    node.await_status("loop", "running");
    let log =
        fs::File::options().write(true).open(node.data_dir().join("state.db-wal")).expect("open the log");
    log.set_len(log.metadata().expect("measure the log").len()).expect("free the store's reserve");
    fill(&node.data_dir().join("ballast"));
    fill_inodes(&node.data_dir().join("files"));
    node.refusal(Job::batch("refused", sleeper()));

    (0..17).for_each(|_| node.puppet("loop").ends("exit 1"));

    node.await_why("loop", &["waiting for the store to record", "starts by itself"]);
    assert_eq!(node.alloc("loop").main().restarts, 17);
    bystander.assert_unharmed();
    fs::remove_file(node.data_dir().join("ballast")).expect("make room");
    fs::remove_dir_all(node.data_dir().join("files")).expect("make room");
    (0..20).for_each(|_| node.puppet("loop").ends("exit 1"));
    let runs = || {
        node.tasks_cgroup()
            .children()
            .iter()
            .flat_map(|it| it.children())
            .flat_map(|it| it.children())
            .count()
    };
    wait_until("the ended runs to go", || runs() == 2);
    bystander.assert_unharmed();
}

#[test]
fn a_group_over_its_size_is_told_and_only_the_worst_is_stopped_when_the_disk_is_about_to_be_full() {
    let node = need!(on_small_disk());
    let bystander = Bystander::start(&node);
    node.submit(sized("modest", "head -c 2M /dev/zero >local/data; exec sleep 1000", 1));
    assert_mentions!(node.await_event("modest", "Disk Resources Exceeded").display_message, "size of 1 MiB");
    node.await_why("modest", &["running", "more than its ephemeral_disk size"]);

    node.submit(sized("hog", "cat /dev/zero >local/data; exec sleep 1000", 1));

    let hog = node.await_status("hog", "failed");
    assert_mentions!(hog.main().only("Killing").display_message, "about to be full", "furthest over");
    node.await_event("hog", "Collected");
    node.run_short_job("after");
    let modest = node.await_status("modest", "running");
    modest.main().only("Disk Resources Exceeded");
    bystander.assert_unharmed();
}

#[test]
fn a_group_that_takes_the_inodes_beyond_its_size_is_stopped() {
    let node = need!(on_small_disk());
    let bystander = Bystander::start(&node);

    node.submit(sized("hog", "cd local; seq 5000 | xargs touch 2>&-; exec sleep 1000", 5));

    assert_mentions!(
        node.await_status("hog", "failed").main().only("Killing").display_message,
        "run out of inodes"
    );
    node.await_event("hog", "Collected");
    bystander.assert_unharmed();
}
