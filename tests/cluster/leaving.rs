//! `pending-on-down-node`, after <https://github.com/hashicorp/nomad/issues/2576>: periodic children stayed
//! pending on nodes that had been drained and shut down, so the nodes were never collected.

use taskward_tests::{Cluster, Job, Missing, Release, Signal, Task, need, read, wait_until};

use crate::{fleet, idle};

fn start(config: &str) -> Result<Cluster, Missing> {
    Cluster::start_with(Release::Current, Cluster::IMPATIENT, config)
}

/// One a second, none of which ends by itself.
fn launch_children(cluster: &Cluster) {
    let task = Task::workload(&[&cluster.append_step("ran", "${NOMAD_ALLOC_ID}"), "hold"]);
    cluster.register(Job::batch("tick", task).with_top("periodic { crons = [\"* * * * * * *\"] }"));
    wait_until("a child to run", || cluster.placed("tick").iter().any(|it| it.client_status == "running"));
}

/// Stops the agent until children have been placed that it knows nothing of.
fn fall_behind(cluster: &Cluster) {
    cluster.agent().signal(Signal::SIGSTOP);
    let known = cluster.placed("tick").len();
    wait_until("a pending child", || cluster.placed("tick").len() > known);
}

fn await_collection(cluster: &Cluster) {
    cluster.await_node(cluster, "down");
    wait_until("the node to be collected", || {
        cluster.nomad(&["system", "gc"]).success();
        cluster.api("GET", "/v1/nodes") == serde_json::json!([])
    });
}

#[test]
fn a_node_that_drains_on_shutdown_leaves_nothing_unfinished_and_can_be_collected() {
    let cluster =
        need!(start("leave_on_terminate = true\nclient { drain_on_shutdown { deadline = \"1s\" } }"));
    cluster.register(fleet("web", idle(), 3));
    cluster.register(Job::new("system", "daemon", cluster.lingering_task("daemon")));
    let daemon = cluster.puppet("daemon");
    daemon.process();
    launch_children(&cluster);
    fall_behind(&cluster);

    cluster.agent().signal(Signal::SIGTERM);
    cluster.agent().signal(Signal::SIGCONT);

    daemon.does("await-signal SIGTERM");
    cluster.await_drained(&cluster);
    assert!(cluster.agent().is_alive());
    daemon.ends("exit 0");
    cluster.await_agents_end().success();
    for job in ["web", "daemon", "tick"] {
        assert!(
            cluster.placed(job).iter().all(|it| it.client_status == "complete"),
            "{:#?}",
            cluster.placed(job)
        );
    }
    assert_eq!(cluster.tasks_cgroup().pids(), [0; 0]);
    await_collection(&cluster);
}

#[test]
fn a_killed_nodes_lost_work_is_stopped_when_it_returns_and_never_started() {
    let cluster = need!(start(""));
    let task =
        Task::workload(&[&cluster.append_step("ran", "${NOMAD_ALLOC_ID}"), &cluster.puppet("web").obey()]);
    cluster.register(Job::service("web", task).restart(5, "10ms", "10m", "fail"));
    cluster.await_one("web", "running");
    launch_children(&cluster);
    fall_behind(&cluster);
    cluster.kill_both();
    // A child that is placed just as the node goes down would stay pending: Nomad never finds it lost.
    cluster.nomad(&["job", "stop", "-detach", "tick"]).success();
    cluster.puppet("web").ends("exit 1");
    cluster.await_node(&cluster, "down");
    wait_until("all to be lost", || {
        ["web", "tick"].iter().flat_map(|job| cluster.placed(job)).all(|it| it.client_status == "lost")
    });
    let (lost, ran) = ([cluster.placed("web"), cluster.placed("tick")].concat(), read(cluster.path("ran")));

    cluster.start_agent();

    cluster.await_one("web", "running");
    wait_until("the lost work to end", || {
        cluster.all_allocs().iter().all(|it| it.has_ended() || lost.iter().all(|lost| lost.id != it.id))
    });
    let since = read(cluster.path("ran")).split_off(ran.len());
    assert!(lost.iter().all(|alloc| !since.contains(&alloc.id)), "{since}");
    cluster.await_placed("tick", 0, "pending");
}

#[test]
fn a_killed_node_is_collected_and_joins_again_with_its_old_work_stopped() {
    let cluster = need!(start(""));
    launch_children(&cluster);
    fall_behind(&cluster);
    cluster.kill_both();
    cluster.nomad(&["job", "stop", "-detach", "tick"]).success();
    await_collection(&cluster);
    let old = cluster.tasks_cgroup().pids();

    cluster.start_agent();

    cluster.await_node(&cluster, "ready");
    wait_until("the old tasks to end", || cluster.tasks_cgroup().pids().iter().all(|pid| !old.contains(pid)));
    assert!(!old.is_empty());
}

#[test]
fn with_acls_a_forced_drain_can_spare_system_jobs_and_an_empty_node_leaves_at_once() {
    const CONFIG: &str = "acl { enabled = true }\nleave_on_interrupt = true\n\
                          client { drain_on_shutdown { force = true ignore_system_jobs = true } }";
    let cluster = need!(Cluster::new(Release::Current));
    cluster.start_servers(1, "acl { enabled = true }");
    cluster.bootstrap_acls();
    cluster.join(&cluster, CONFIG);
    need!(cluster.second_node(CONFIG)).end_agent(Signal::SIGINT).success();
    cluster.register(Job::batch("work", idle()));
    cluster.register(Job::new("system", "daemon", cluster.puppet_task("daemon")));
    cluster.await_one("work", "running");
    let daemon = cluster.puppet("daemon").pid();

    cluster.end_agent(Signal::SIGINT).success();

    assert_eq!((cluster.summary("work"), cluster.tasks_cgroup().pids()), ("Complete=1".into(), vec![daemon]));
}

#[test]
fn a_drain_with_no_deadline_waits_until_a_second_signal() {
    let cluster = need!(Cluster::start(
        "leave_on_terminate = true\nclient { drain_on_shutdown { deadline = \"0s\" } }"
    ));
    cluster.register(Job::batch("work", cluster.puppet_task("work")));
    cluster.register(fleet("web", idle(), 1));
    let work = cluster.puppet("work").process();
    cluster.await_one("web", "running");

    cluster.agent().signal(Signal::SIGTERM);

    cluster.await_one("web", "complete");
    cluster.end_agent(Signal::SIGTERM).success();
    assert!(work.is_alive());
}
