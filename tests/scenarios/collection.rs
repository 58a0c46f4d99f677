//! Removing the directories of allocations that have ended.

use std::fs;

use taskward_tests::{
    Job, Node, Signal, Task, assert_mentions, bind_mount, mounts_under, names, need, read, unmount,
    wait_until,
};

const STUCK: &str = "taskward_collections_stuck";

#[track_caller]
fn await_collected(node: &Node, job: &str, reason: &str) {
    assert_mentions!(node.await_event(job, "Collected").display_message, reason);
    assert!(!node.alloc_dir(&node.alloc(job)).exists());
}

#[test]
fn the_gc_command_takes_every_ended_allocation_and_no_other() {
    let node = need!(Node::start(""));
    let web = node.service("web", &[]).process();
    node.service("stopped", &[]);
    node.cli(&["stop", "stopped"]).success();
    node.run_short_job("done");

    node.cli(&["gc"]).success();

    assert_eq!(names(node.data_dir().join("alloc")), [node.alloc("web").id]);
    await_collected(&node, "done", "gc command");
    await_collected(&node, "stopped", "gc command");
    assert!(web.is_alive());
}

#[test]
fn a_collected_batch_job_stays_complete_and_never_runs_again() {
    let node = need!(Node::start(""));
    let done = node.run_short_job("done");
    node.cli(&["gc"]).success();

    node.kill_both();
    node.start_agent();
    node.run_short_job("done");
    node.run_short_job("later");

    let [alloc] = &node.allocs("done")[..] else { panic!("not one allocation") };
    assert_eq!((&alloc.id, alloc.main().exit()), (&done.id, (0, 0)));
    await_collected(&node, "done", "gc command");
}

#[test]
fn beyond_gc_max_allocs_the_allocations_that_ended_first_are_taken() {
    let node = need!(Node::start("client { gc_max_allocs = 2 }"));
    node.service("web", &[]);

    for job in ["a", "b", "c", "d"] {
        node.run_short_job(job);
    }

    await_collected(&node, "a", "gc_max_allocs");
    await_collected(&node, "b", "gc_max_allocs");
    let mut kept = ["web", "c", "d"].map(|job| node.alloc(job).id);
    kept.sort();
    assert_eq!(names(node.data_dir().join("alloc")), kept);
}

#[test]
fn a_disk_that_passes_its_threshold_is_noticed_at_the_next_interval() {
    let node = need!(Node::new());
    need!(node.use_small_disk());
    node.configure("client {\ngc_disk_usage_threshold = 60\ngc_interval = \"200ms\"\n}");
    node.start_agent();
    let done = node.run_short_job("done");
    node.service("web", &[]);
    assert!(node.alloc_dir(&done).exists());

    fs::write(node.data_dir().join("ballast"), vec![1; 10 << 20]).unwrap();

    await_collected(&node, "done", "gc_disk_usage_threshold");
    assert!(node.alloc_dir(&node.alloc("web")).exists());
}

#[test]
fn an_allocation_that_ends_with_inodes_past_their_threshold_is_taken_at_once() {
    let node = need!(Node::new());
    need!(node.use_small_disk());
    node.configure("client {\ngc_inode_usage_threshold = 50\ngc_interval = \"1h\"\n}");
    node.start_agent();
    node.submit(Job::batch("litter", node.puppet_task("litter")));

    node.puppet("litter").does("sh cd local && seq 1200 | xargs touch").ends("exit 0");

    await_collected(&node, "litter", "gc_inode_usage_threshold");
}

#[test]
fn collection_follows_no_link_and_is_not_stopped_by_pipes_or_depth() {
    let node = need!(Node::start(""));
    let elsewhere = node.path("elsewhere");
    fs::create_dir(&elsewhere).unwrap();
    fs::write(elsewhere.join("file"), "private\n").unwrap();
    node.submit(Job::batch("sly", node.puppet_task("sly")));
    let sly = node.puppet("sly");
    sly.does(&format!("sh ln -s {elsewhere:?} local/link && rmdir tmp && ln -s {elsewhere:?} tmp"));
    sly.does(&format!("sh mkfifo local/pipe && mkdir -p local/{}", "d/".repeat(1500))).ends("exit 0");
    node.await_status("sly", "complete");

    node.cli(&["gc"]).success();

    await_collected(&node, "sly", "gc command");
    assert_eq!(read(elsewhere.join("file")), "private\n");
}

#[test]
fn a_foreign_mount_is_left_alone_and_its_allocation_is_visibly_stuck_until_it_goes() {
    let node = need!(Node::start(""));
    let elsewhere = node.path("elsewhere");
    fs::create_dir(&elsewhere).unwrap();
    fs::write(elsewhere.join("file"), "private\n").unwrap();
    let done = node.run_short_job("done");
    node.run_short_job("other");
    // From the same filesystem, so that its device number does not give it away.
    let point = node.alloc_dir(&done).join("alloc/data");
    need!(bind_mount(&elsewhere, &point));

    assert_mentions!(node.cli(&["gc"]).failure(), done.id[..8]);

    assert_eq!(read(elsewhere.join("file")), "private\n");
    assert!(mounts_under(&point).contains(&point));
    await_collected(&node, "other", "gc command");
    node.await_event("done", "Collection Stuck");
    node.await_why("done", &["mount"]);
    assert_eq!((node.metric(STUCK, &[]), node.alloc("done").client_status.as_str()), (1.0, "complete"));

    unmount(&point);
    node.cli(&["gc"]).success();
    await_collected(&node, "done", "gc command");
    wait_until("nothing to be stuck", || node.metric(STUCK, &[]) == 0.0);
}

#[test]
fn after_its_history_a_finished_job_is_forgotten_whole_and_a_live_one_keeps_what_it_needs() {
    let node = need!(Node::start("taskward {\nhistory = \"1ms\"\n}"));
    node.run_short_job("errand");
    for version in ["a", "b"] {
        node.submit(Job::service("web", Task::workload(&[&format!("say {version}"), "hold"])));
        node.await_status("web", "running");
    }

    node.cli(&["gc"]).success();

    let copies = |kind: &str| taskward_tests::names(node.data_dir().join("records").join(kind)).len();
    taskward_tests::wait_until("the records to go", || {
        node.cli(&["gc"]).success();
        // The earlier version of `web` stays, for a revert.
        (copies("jobs"), copies("allocs")) == (2, 1)
    });
    node.kill_both();
    node.start_agent();
    let left: Vec<_> = node
        .all_allocs()
        .into_iter()
        .map(|alloc| (alloc.job_id, alloc.job_version, alloc.client_status))
        .collect();
    assert_eq!(left, [("web".to_owned(), 1, "running".to_owned())]);
}

#[test]
fn a_stopped_job_that_never_had_an_allocation_is_forgotten() {
    let node = need!(Node::start("taskward {\nhistory = \"1ms\"\n}"));
    node.submit(Job::service("none", Task::workload(&["hold"])).with("count = 0"));

    node.cli(&["stop", "none", "--detach"]).success();

    wait_until("the job to go", || !node.cli(&["status", "none"]).status.success());
}

#[test]
fn only_so_many_collected_allocations_are_remembered_also_of_an_earlier_agents() {
    let node = need!(Node::start("taskward { history_limit = 2 }"));
    for name in ["first", "second", "third", "fourth"] {
        node.run_short_job(name);
    }
    node.kill_both();
    node.start_agent();
    node.cli(&["gc"]).success();
    let jobs = || node.all_allocs().into_iter().map(|alloc| alloc.job_id).collect::<Vec<_>>();
    taskward_tests::wait_until("the oldest to be forgotten", || jobs() == ["fourth", "third"]);
}

#[test]
fn the_gc_command_counts_what_it_forgets_at_once() {
    let node = need!(Node::start("taskward { history = \"1ms\" }"));
    node.run_short_job("first");
    node.run_short_job("second");

    assert_eq!(node.cli(&["gc"]).success(), "Collected 2 allocations.\n");
}

#[test]
fn running_allocations_do_not_count_against_gc_max_allocs() {
    let node = need!(Node::start("client { gc_max_allocs = 1 }"));
    node.submit(Job::service("web", Task::workload(&["hold"])).with("count = 3"));
    node.await_count("web", 3, "running");
    let (first, second) = (node.run_short_job("first"), node.run_short_job("second"));

    assert_mentions!(node.await_event("first", "Collected").display_message, "2 ended allocations");
    assert!(!node.alloc_dir(&first).exists() && node.alloc_dir(&second).exists());
}

#[test]
fn the_end_of_a_collected_allocations_output_stays_until_it_is_forgotten() {
    let node = need!(Node::start("client { gc_disk_usage_threshold = 0.001 }"));
    node.submit(Job::batch("work", Task::workload(&["lines 2000", "complain why it failed", "exit 1"])));
    node.await_event("work", "Collected");
    // An event is shown a moment before it is stored, and `gc` returns only once it is.
    node.cli(&["gc"]).success();
    let _ = node.end_agent(Signal::SIGKILL);
    node.start_agent();

    let shown = node.cli(&["logs", "work"]);
    assert_mentions!(shown.stderr, "collected", "gc_disk_usage_threshold", "64 KiB");
    assert!(shown.success() == (1345..2000).map(|number| format!("{number:099}\n")).collect::<String>());
    assert_eq!(node.cli(&["logs", "work", "--stderr"]).success(), "why it failed\n");

    let _ = node.end_agent(Signal::SIGKILL);
    node.configure("taskward { history = \"1ms\" }");
    node.start_agent();
    let kept = node.data_dir().join("records/output-v1");
    wait_until("the output to go with the allocation", || taskward_tests::names(&kept).is_empty());
}
