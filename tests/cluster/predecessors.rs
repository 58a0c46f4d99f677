//! `blocked-on-previous` and `hung-cleanup` across two nodes, and preemption.

use taskward_tests::{Blocker, Cluster, Job, Task, assert_mentions, need, read, wait_until};

use crate::{QUICK_MIGRATION, fleet, idle};

#[test]
fn a_replacement_waits_for_its_predecessor_on_another_node_and_says_that_its_disk_is_empty() {
    let cluster = need!(Cluster::start(""));
    let job = Job::service("db", cluster.lingering_task("db")).with(QUICK_MIGRATION);
    cluster.register(job.with("ephemeral_disk { migrate = true }"));
    let (old, db) = (cluster.await_one("db", "running").id, cluster.puppet("db"));
    let other = need!(cluster.second_node(""));

    cluster.drain(&cluster, &[]);

    db.does("await-signal SIGTERM");
    wait_until("the replacement to arrive", || !other.all_allocs().is_empty());
    other.await_why("db", &["waiting for allocation", &old[..8]]);
    assert_eq!(other.tasks_cgroup().pids(), [0; 0]);
    db.ends("exit 0");
    let new = other.await_status("db", "running");
    assert_mentions!(
        new.events("Task Setup")[0].display_message,
        "starts empty",
        "only on loopback",
        "bind_addr"
    );
}

#[test]
fn a_job_that_is_replaced_and_stopped_over_and_over_ends_up_running_once_for_each_index() {
    // Predecessors are collected as soon as they end.
    let cluster = need!(Cluster::start("client { gc_disk_usage_threshold = 0.001 }"));
    let other = need!(cluster.second_node("client { gc_disk_usage_threshold = 0.001 }"));
    let version = |name: &str| {
        let job = fleet("web", Task::workload(&[&cluster.append_step("ran", name), "hold"]), 4);
        job.with_top("spread { attribute = \"${node.unique.id}\" }")
    };
    // With a supervisor stopped, some are stopped before they can start.
    other.supervisor().signal(taskward_tests::Signal::SIGSTOP);
    for round in 0..8 {
        cluster.register(version(&round.to_string()));
        if round % 3 == 0 {
            cluster.nomad(&["job", "stop", "-detach", "web"]).success();
        }
    }

    cluster.register(version("last"));

    wait_until("the last version to run", || read(cluster.path("ran")).matches("last").count() == 4);
    cluster.await_placed("web", 4, "running");
    cluster.await_placed("web", 0, "pending");
    let counts = [&*cluster, &other].map(|node| node.tasks_cgroup().pids().len());
    assert!(counts[0] + counts[1] == 4 && !counts.contains(&0), "{counts:?}");
}

#[test]
fn with_every_collection_hung_a_node_starts_new_work_and_is_drained() {
    let cluster = need!(Cluster::start(
        "client { gc_disk_usage_threshold = 0.001 }\ntaskward { gc_timeout = \"10m\" }"
    ));
    cluster.register(fleet("resident", idle(), 1));
    let mut blockers = Vec::new();
    for job in ["hung-a", "hung-b"] {
        cluster.register(Job::batch(job, cluster.puppet_task(job)));
        blockers.push(need!(Blocker::on_open(
            &cluster.alloc_dir(&cluster.await_one(job, "running")).join("alloc/data")
        )));
        cluster.puppet(job).ends("exit 0");
        blockers.iter().for_each(Blocker::await_catch);
    }

    cluster.register(fleet("fleet", idle(), 10));
    cluster.await_placed("fleet", 10, "running");
    let other = need!(cluster.second_node(""));
    cluster.drain(&cluster, &[]);

    cluster.await_placed("fleet", 10, "complete");
    wait_until("all to have moved", || {
        (cluster.tasks_cgroup().pids().len(), other.tasks_cgroup().pids().len()) == (0, 11)
    });
    assert!(blockers.iter().all(Blocker::has_caught));
}

#[test]
fn an_allocation_waits_for_the_one_that_it_preempts() {
    let cluster = need!(Cluster::start("client { memory_total_mb = 400 }"));
    cluster.register(Job::service("low", cluster.lingering_task("low")).with_top("priority = 10"));
    let (id, low) = (cluster.await_one("low", "running").id, cluster.puppet("low"));

    cluster.register(Job::new("system", "high", idle()).with_top("priority = 90"));

    low.does("await-signal SIGTERM");
    wait_until("it to arrive", || cluster.all_allocs().len() == 2);
    cluster.await_why("high", &["waiting for allocation", &id[..8]]);
    cluster.await_why("low", &["preempted"]);
    low.ends("exit 0");
    cluster.await_one("high", "running");
}
