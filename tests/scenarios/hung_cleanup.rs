//! `hung-cleanup`, after <https://github.com/hashicorp/nomad/issues/6461>: two destroys that never returned
//! used up the collector's slots, new allocations waited on the collector, and nothing could be stopped.

use std::fs;

use taskward_tests::{
    Blocker, Job, Missing, Node, Task, assert_mentions, mounts_under, need, read, wait_until,
};

const STUCK: &str = "taskward_collections_stuck";
const HUNG: [&str; 2] = ["hung-a", "hung-b"];

/// Starts a node that is always over its limit, and blocks both of its collector's slots in the kernel.
fn hang_both_slots(node: &Node, timeout: &str) -> Result<Vec<Blocker>, Missing> {
    node.configure(&format!(
        "client {{\ngc_disk_usage_threshold = 0.001\ngc_parallel_destroys = 2\ngc_interval = \"300ms\"\n}}\n\
         taskward {{ gc_timeout = {timeout:?} }}"
    ));
    node.start_agent();
    node.service("resident", &[]);
    let hang = |job| {
        node.submit(Job::batch(job, node.puppet_task(job)));
        let trap = node.alloc_dir(&node.await_status(job, "running")).join("alloc/data");
        fs::write(trap.join("file"), "").expect("write a file");
        let blocker = Blocker::on_open(&trap)?;
        node.puppet(job).ends("exit 0");
        blocker.await_catch();
        Ok(blocker)
    };
    HUNG.into_iter().map(hang).collect()
}

#[test]
fn with_every_collection_hung_new_work_starts_and_old_work_stops() {
    let node = need!(Node::new());
    let blockers = need!(hang_both_slots(&node, "10m"));

    node.submit(Job::service("fleet", Task::workload(&["hold"])).with("count = 10"));
    node.await_count("fleet", 10, "running");
    node.cli(&["stop", "fleet"]).success();
    node.cli(&["stop", "resident"]).success();

    assert!(blockers.iter().all(Blocker::has_caught));
    assert_eq!(node.tasks_cgroup().pids(), [0; 0]);
    assert!(node.all_allocs().iter().all(|alloc| alloc.client_status == "complete"));
    let allocs = node.data_dir().join("alloc");
    wait_until("the secrets to go without a collection", || mounts_under(&allocs).is_empty());
}

#[test]
fn a_hung_collection_is_given_up_visibly_frees_its_slot_and_is_finished_later() {
    let node = need!(Node::new());
    let blockers = need!(hang_both_slots(&node, "1s"));

    for job in HUNG {
        node.await_event(job, "Collection Stuck");
        node.await_why(job, &["collect"]);
    }
    node.run_short_job("later");
    node.await_event("later", "Collected");
    let [a, b] = HUNG.map(|job| node.alloc(job).id);
    assert_mentions!(node.cli(&["gc"]).failure(), a[..8], b[..8]);
    assert_eq!(node.metric(STUCK, &[]), 2.0);

    drop(blockers);

    for job in HUNG {
        node.await_event(job, "Collected");
        assert!(!node.alloc_dir(&node.alloc(job)).exists());
    }
    wait_until("nothing to be stuck", || node.metric(STUCK, &[]) == 0.0);
}

#[test]
fn a_hung_collection_does_not_keep_the_agent_from_ending_and_the_next_one_finishes_it() {
    let node = need!(Node::new());
    let blockers = need!(hang_both_slots(&node, "10m"));

    node.end_agent(taskward_tests::Signal::SIGTERM).success();
    drop(blockers);
    node.start_agent();

    for job in HUNG {
        node.await_event(job, "Collected");
    }
}

#[test]
fn a_log_file_that_never_opens_holds_up_neither_a_stop_nor_other_work() {
    let node = need!(Node::start(""));
    let web = node.service("web", &[]);
    let process = web.does("say before").process();
    let log = node.alloc_dir(&node.alloc("web")).join("alloc/logs/main.stdout.0");
    wait_until("the first line", || read(&log) == "before\n");
    let blocker = need!(Blocker::on_open(&log));
    // Its successor has to open the file again.
    node.supervisor().kill();
    web.does("say after");
    blocker.await_catch();

    node.run_short_job("errand");
    node.cli(&["stop", "web"]).success();

    assert!(!process.is_alive());
    assert_eq!(node.alloc("web").client_status, "complete");
}
