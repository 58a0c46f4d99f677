//! The servers place containers, sandboxes, volumes, bridges and cores by what the node tells them.

use serde_json::Value;
use taskward_tests::{
    Cluster, Driver, Engine, Job, Release, Signal, Task, assert_mentions, await_answer, need, read, wait_for,
    wait_until,
};

fn await_docker(cluster: &Cluster, healthy: bool) -> Value {
    wait_for("the driver's health", || {
        Some(cluster.await_node(cluster, "ready"))
            .filter(|node| node["Drivers"]["docker"]["Healthy"] == healthy)
    })
}

#[test]
fn a_bridged_group_of_a_container_and_a_sandbox_runs_and_outlasts_a_frozen_engine() {
    let cluster = need!(Cluster::new(Release::Current));
    let engine = need!(Engine::start(&cluster));
    cluster.start_servers(1, "");
    cluster.join(&cluster, "");
    assert_mentions!(await_docker(&cluster, true)["Attributes"]["driver.docker.version"], ".");

    let container =
        Task::workload(&["answer container tcp 0.0.0.0:80", "say up", "hold"]).on(Driver::Docker, &cluster);
    let sandbox = cluster
        .puppet_task("sandbox")
        .named("sandbox")
        .on(Driver::Exec, &cluster)
        .with("resources { cores = 1 }");
    cluster.register(
        Job::service("shop", container.with("kill_timeout = \"10ms\""))
            .with(sandbox)
            .bridged()
            .port_with("http", "to = 80"),
    );
    let alloc = wait_for("both to run", || {
        Some(cluster.await_one("shop", "running"))
            .filter(|alloc| alloc.task_states.values().all(|task| task.state == "running"))
    });
    assert_eq!(await_answer(&format!("127.0.0.1:{}", alloc.ports()["http"].1)), "container");

    let sandbox = cluster.puppet("sandbox");
    let granted = &cluster.api("GET", &format!("/v1/allocation/{}", alloc.id))["AllocatedResources"]["Tasks"]
        ["sandbox"]["Cpu"]["ReservedCores"][0];
    assert_mentions!(
        read(format!("/proc/{}/status", sandbox.does("connect 127.0.0.1:80").pid())),
        format!("Cpus_allowed_list:\t{granted}\n")
    );
    for (task, program) in [("main", "workload\n"), ("sandbox", "taskward-init\n")] {
        assert_eq!(
            cluster
                .nomad(&["alloc", "exec", "-i=false", "-task", task, &alloc.id, "cat", "/proc/1/comm"])
                .success(),
            program
        );
    }
    wait_until("its output", || {
        cluster.nomad(&["alloc", "logs", "-task", "main", &alloc.id]).success() == "up\n"
    });
    assert_mentions!(
        cluster.nomad(&["alloc", "status", "-stats", &alloc.id]).success(),
        "Cache",
        "Throttled Periods"
    );

    engine.process().signal(Signal::SIGSTOP);
    let node = await_docker(&cluster, false);
    assert_mentions!(node["Drivers"]["docker"]["HealthDescription"], "does not answer");
    assert_eq!(node["Drivers"]["exec"]["Healthy"], true);
    cluster.kill_both();
    cluster.start_agent();
    wait_until("a new session", || cluster.sessions() == 2);
    cluster.register(Job::batch("errand", Task::shell("true").by(Driver::Exec)));
    cluster.await_one("errand", "complete");
    assert_eq!(cluster.summary("shop"), "Running=1");
    engine.process().signal(Signal::SIGCONT);
    await_docker(&cluster, true);
    assert_eq!(cluster.await_one("shop", "running").id, alloc.id);
}

#[test]
fn a_tasks_own_network_block_gets_the_servers_ports_and_a_denied_task_says_why() {
    let cluster = need!(Cluster::start(""));
    let task = Task::workload(&["answer old tcp ${NOMAD_ADDR_http}", "hold"])
        .with("resources {\nnetwork {\nport \"http\" { static = 8080 }\n}\n}");
    cluster.register(Job::service("old", task));
    assert_eq!(await_answer("127.0.0.1:8080"), "old");

    cluster.register(Job::batch(
        "greedy",
        Task::shell("true").by(Driver::Exec).with_config("cap_add = [\"sys_admin\"]"),
    ));
    assert_mentions!(
        cluster.await_one("greedy", "failed").main().only("Driver Failure").display_message,
        "allow_caps"
    );
}

#[test]
fn a_job_is_placed_by_the_nodes_host_volume_and_mounts_it() {
    let cluster = need!(Cluster::new(Release::Current));
    let path = cluster.path("volume");
    std::fs::create_dir(&path).unwrap();
    std::os::unix::fs::chown(&path, Some(65534), None).unwrap();
    cluster.start_servers(1, "");
    cluster.join(&cluster, &format!("client {{\nhost_volume \"data\" {{ path = {path:?} }}\n}}"));
    let task = Task::shell("echo kept > /data/file")
        .by(Driver::Exec)
        .with("volume_mount {\nvolume = \"v\"\ndestination = \"/data\"\n}");
    cluster
        .register(Job::batch("writer", task).with("volume \"v\" {\ntype = \"host\"\nsource = \"data\"\n}"));
    cluster.await_one("writer", "complete");
    assert_eq!(read(path.join("file")), "kept\n");
}
