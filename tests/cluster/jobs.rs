//! Each kind of job, and each way of deploying one, on both releases of the servers.

use taskward_tests::{
    Cluster, Job, Release, Signal, Task, assert_mentions, need, read, wait_for, wait_until,
};

use crate::{fleet, idle};

/// Declares a test of each scenario for each release.
macro_rules! on_both_releases {
    ($($scenario:ident),*) => {$(
        mod $scenario {
            use super::*;

            #[test]
            fn current() {
                super::$scenario(&need!(Cluster::start_with(Release::Current, "", "")));
            }

            #[test]
            fn old() {
                super::$scenario(&need!(Cluster::start_with(Release::Old, "", "")));
            }
        }
    )*};
}

on_both_releases!(
    every_kind_of_job_runs,
    deployments_roll_wait_for_canaries_and_revert,
    fifty_allocations_are_drained
);

fn every_kind_of_job_runs(cluster: &Cluster) {
    let task = |step: &str| Task::workload(&["say hello", step]);
    cluster
        .nomad(&["job", "run", &cluster.job_file(Job::service("web", task("hold")).dynamic_ports(1))])
        .success();
    cluster.register(Job::new("system", "daemon", task("hold")));
    cluster.register(Job::new("sysbatch", "chore", task("exit 0")));
    cluster.register(Job::batch("fails", task("exit 3")));
    cluster.register(Job::batch("tick", task("exit 0")).with_top("periodic { crons = [\"* * * * * * *\"] }"));
    let reader = Task::shell("cat local/input").with("dispatch_payload { file = \"input\" }");
    cluster.register(Job::batch("reader", reader).with_top("parameterized {}"));
    std::fs::write(cluster.path("tmp/payload"), b"\x01 the payload").expect("write a payload");
    cluster.nomad(&["job", "dispatch", "-detach", "reader", "payload"]).success();

    let web = cluster.await_one("web", "running");
    cluster.await_one("daemon", "running");
    cluster.await_one("chore", "complete");
    assert_eq!(cluster.await_one("fails", "failed").main().exit(), (3, 0));
    wait_until("two launches", || {
        cluster.placed("tick").iter().filter(|it| it.client_status == "complete").count() >= 2
    });
    let reader = cluster.await_one("reader", "complete");
    assert_eq!(cluster.nomad(&["alloc", "logs", &reader.id]).success(), "\x01 the payload");
    assert_eq!(cluster.alloc("web").ports(), web.ports());
    let port = cluster.nomad(&["alloc", "exec", "-i=false", &web.id, "printenv", "NOMAD_PORT_d0"]).success();
    assert_eq!(port.trim(), web.ports()["d0"].1.to_string());

    cluster.nomad(&["job", "stop", "-detach", "web"]).success();
    assert_eq!(cluster.await_one("web", "complete").main().exit(), (130, 2));
    assert_mentions!(cluster.cli(&["stop", "daemon"]).failure(), "in a cluster");
}

fn deployments_roll_wait_for_canaries_and_revert(cluster: &Cluster) {
    let version = |step: &str, update: &str| {
        let job = fleet("web", Task::workload(&[step, "hold"]), 2);
        job.update(&format!("max_parallel = 1\nmin_healthy_time = \"300ms\"\nauto_revert = true\n{update}"))
    };
    cluster.register(version("say 0", ""));
    cluster.await_deployment("web", 0, "successful");

    cluster.register(version("say 1", ""));
    cluster.await_deployment("web", 1, "successful");
    let started: Vec<_> =
        cluster.await_placed("web", 2, "running").iter().map(|it| it.main().only("Started").time()).collect();
    assert!((started[1] - started[0]).as_millis() >= 300, "the second did not wait for the first's health");

    cluster.register(version("say 2", "canary = 1"));
    wait_until("a healthy canary", || {
        cluster.placed("web").iter().any(|it| it.job_version == 2 && it.healthy() == Some(true))
    });
    cluster.await_placed("web", 3, "running");
    cluster.nomad(&["job", "promote", "-detach", "web"]).success();
    cluster.await_deployment("web", 2, "successful");
    cluster.await_placed("web", 2, "running");

    // Only the deployment is new, so the tasks stay, and are judged again.
    let pids = cluster.tasks_cgroup().pids();
    cluster.register(version("say 2", "healthy_deadline = \"1m\""));
    cluster.await_deployment("web", 3, "successful");
    assert_eq!(cluster.tasks_cgroup().pids(), pids);

    cluster.register(version("exit 1", "progress_deadline = \"0\""));
    cluster.await_deployment("web", 4, "failed");
    cluster.await_deployment("web", 5, "successful");
    assert_eq!(cluster.await_one("web", "failed").events("Alloc Unhealthy").len(), 1);
    cluster.await_placed("web", 2, "running");
}

fn fifty_allocations_are_drained(cluster: &Cluster) {
    cluster.register(fleet("web", idle(), 50).dynamic_ports(1));
    cluster.await_placed("web", 50, "running");
    let other = need!(cluster.second_node(""));

    cluster.drain(cluster, &[]);

    cluster.await_placed("web", 50, "complete");
    assert!(
        cluster.await_placed("web", 50, "running").iter().all(|it| it.node_id == Cluster::node_id(&other))
    );
    cluster.await_drained(cluster);
    assert_eq!((cluster.tasks_cgroup().pids().len(), other.tasks_cgroup().pids().len()), (0, 50));
    assert_eq!(cluster.summary("web"), "Complete=50 Running=50");
}

#[test]
fn what_we_lack_goes_elsewhere_or_fails_by_name() {
    let cluster = need!(Cluster::start(""));
    let plan = |job: String| cluster.nomad(&["job", "plan", &cluster.job_file(job)]).text();
    assert_mentions!(
        plan(Job::service("a", idle()).to_string().replace("raw_exec", "docker")),
        "missing drivers"
    );
    let service = "service {\nname = \"b\"\n}";
    assert_mentions!(plan(Job::service("b", idle()).with(service).to_string()), "consul.version");

    cluster.register(Job::service("c", idle().with("artifact { source = \"gcs::x\" }")));

    let failed = cluster.await_one("c", "failed");
    assert_mentions!(failed.main().only("Driver Failure").display_message, "`gcs`");

    cluster.register(
        Job::service("d", idle()).with(Task::workload(&["exit 0"]).named("before").hook("prestart")),
    );
    wait_until("its main task", || cluster.await_one("d", "running").main().state == "running");
    let id = cluster.await_one("d", "running").id;
    let exec =
        |task, command| cluster.nomad(&["alloc", "exec", "-i=false", "-task", task, &id, command]).failure();
    assert_mentions!(exec("before", "true"), "is not running");
    assert_mentions!(exec("main", &"x".repeat(200)), "command \"xxx");
    assert_mentions!(
        cluster.nomad(&["node", "identity", "get", &Cluster::node_id(&cluster)]).failure(),
        "not support"
    );
}

#[test]
fn an_allocation_that_cannot_be_read_fails_alone() {
    let cluster = need!(Cluster::start(""));
    cluster.agent().signal(Signal::SIGSTOP);
    cluster.register(Job::batch(
        "deep",
        idle().with_config(&format!("nested = {}{}", "[".repeat(70), "]".repeat(70))),
    ));
    cluster.register(Job::service("web", idle()));
    cluster.await_one("web", "pending");

    cluster.agent().signal(Signal::SIGCONT);

    cluster.await_one("deep", "failed");
    cluster.await_one("web", "running");
}

#[test]
fn a_purge_between_two_polls_is_seen() {
    let cluster = need!(Cluster::start(""));
    let [_, first, second] = ["stays", "first", "second"].map(|job| {
        cluster.register(Job::service(job, cluster.puppet_task(job)));
        cluster.await_one(job, "running");
        cluster.puppet(job).process()
    });
    cluster.agent().signal(Signal::SIGSTOP);
    for job in ["first", "second"] {
        cluster.api("DELETE", &format!("/v1/job/{job}?purge=true"));
        wait_until("the purge", || cluster.placed(job).is_empty());
    }

    cluster.agent().signal(Signal::SIGCONT);

    first.await_death();
    second.await_death();
}

#[test]
fn a_purged_job_is_stopped_and_collected() {
    let cluster = need!(Cluster::start(""));
    cluster.register(Job::service("web", cluster.puppet_task("web")));
    let (web, directory) =
        (cluster.puppet("web").process(), cluster.alloc_dir(&cluster.await_one("web", "running")));

    cluster.nomad(&["job", "stop", "-detach", "-purge", "web"]).success();

    web.await_death();
    wait_until("its directory to go", || !directory.exists());
    cluster.await_why("web", &["servers no longer have it"]);
}

#[test]
fn metadata_is_changed_live_and_kept_through_a_restart() {
    let cluster = need!(Cluster::start("client { meta { rack = \"a\" row = \"1\" } }"));
    let id = Cluster::node_id(&cluster);
    let job = Job::batch("picky", Task::workload(&[&cluster.append_step("ran", "${meta.rack}")]));
    cluster.register(job.with_top("constraint {\nattribute = \"${meta.rack}\"\nvalue = \"b\"\n}"));

    cluster.nomad(&["node", "meta", "apply", "-node-id", &id, "-unset", "row", "rack=b"]).success();

    cluster.await_one("picky", "complete");
    assert_eq!(read(cluster.path("ran")), "b\n");
    cluster.kill_both();
    cluster.start_agent();
    let read = || {
        serde_json::from_str(&cluster.nomad(&["node", "meta", "read", "-json", "-node-id", &id]).stdout).ok()
    };
    let meta: serde_json::Value = wait_for("the metadata", read);
    assert_eq!((&meta["Meta"], &meta["Static"]["row"]), (&serde_json::json!({"rack": "b"}), &"1".into()));
}
