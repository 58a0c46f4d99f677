//! Deaths of ours and of the servers', and a network that is cut or garbled.

use taskward_tests::{Cluster, Job, Proxy, Release, Signal, Task, assert_mentions, need, read, wait_until};

use crate::idle;

#[test]
fn after_agent_and_supervisor_are_killed_the_servers_have_the_true_exit_or_the_same_task() {
    let cluster = need!(Cluster::start(""));
    need!(cluster.bpf());
    cluster.register(Job::service("web", cluster.puppet_task("web")));
    let (web, id) = (cluster.puppet("web").process(), cluster.await_one("web", "running").id);

    for (job, step, status, exit) in
        [("a", "exit 0", "complete", (0, 0)), ("b", "raise SIGUSR2", "failed", (140, 12))]
    {
        cluster.register(Job::batch(job, cluster.puppet_task(job)));
        cluster.await_one(job, "running");
        cluster.kill_both();
        cluster.puppet(job).ends(step);

        cluster.spawn_agent(&mut cluster.command(&["agent"]));

        wait_until("the exit to be counted", || {
            assert_eq!(cluster.summary("web"), "Running=1");
            let summary = cluster.summary(job).to_lowercase();
            assert!(summary == "running=1" || summary == format!("{status}=1"), "{summary}");
            summary != "running=1"
        });
        assert_eq!(cluster.await_one(job, status).main().exit(), exit);
    }
    let alloc = cluster.await_one("web", "running");
    assert_eq!((&alloc.id, alloc.main().only("Started").detail("pid")), (&id, &*web.pid.to_string()));
    assert_eq!(cluster.tasks_cgroup().pids(), [web.pid]);
}

#[test]
fn what_is_not_running_when_the_agent_starts_waits_for_the_servers_unless_told_otherwise() {
    let cluster = need!(Cluster::start(""));
    for job in ["dead", "live"] {
        cluster.register(Job::service(job, cluster.puppet_task(job)).restart(5, "10ms", "10m", "fail"));
        cluster.await_one(job, "running");
    }
    cluster.kill_both();
    cluster.stop_servers();
    cluster.puppet("dead").ends("exit 1");

    cluster.start_agent();

    cluster.await_why("dead", &["waiting for the servers", "offline_start"]);
    cluster.puppet("live").ends("exit 1");
    let pid = cluster.puppet("live").pid();
    assert_eq!(cluster.tasks_cgroup().pids(), [pid]);
    assert_mentions!(cluster.http("GET", "/v1/agent/health").1, "out of reach");

    cluster.end_agent(Signal::SIGTERM).success();
    cluster.configure(&format!(
        "{}taskward {{ offline_start = true }}",
        Cluster::client_config(Cluster::rpc_port(0))
    ));
    cluster.start_agent();
    cluster.puppet("dead").process();
}

#[test]
fn the_death_of_the_leader_that_the_node_is_connected_to_stops_nothing() {
    let cluster = need!(Cluster::new(Release::Current));
    cluster.start_servers(3, "");
    // It knows only the leader, and must have learned of the others.
    let leader = cluster.api("GET", "/v1/status/leader");
    let port = leader.as_str().and_then(|address| address.rsplit(':').next()?.parse().ok()).unwrap();
    cluster.configure(&Cluster::client_config(port));
    cluster.start_agent();
    cluster.register(Job::service("web", cluster.puppet_task("web")));
    let (web, id) =
        (cluster.puppet("web").does("say hello").process(), cluster.await_one("web", "running").id);

    assert_eq!(Cluster::rpc_port(cluster.kill_leader()), port);

    wait_until("a new session", || cluster.sessions() >= 2);
    cluster.register(Job::batch("errand", Task::workload(&["exit 0"])));
    cluster.await_one("errand", "complete");
    assert_eq!(cluster.nomad(&["alloc", "logs", &id]).success(), "hello\n");
    assert_eq!((cluster.summary("web"), cluster.tasks_cgroup().pids()), ("Running=1".into(), vec![web.pid]));
}

#[test]
fn after_a_partition_each_allocation_gets_what_its_disconnect_block_asks_for() {
    let cluster = need!(Cluster::new(Release::Current));
    let proxy = Proxy::between(&cluster, Cluster::IMPATIENT);
    let jobs = [
        ("lost", ""),
        ("kept", "disconnect { lost_after = \"1h\" }"),
        ("fenced", "disconnect { stop_on_client_after = \"5s\" }"),
    ];
    let [(lost, lost_id), (kept, kept_id), (fenced, _)] = jobs.map(|(job, block)| {
        let task =
            Task::workload(&[&cluster.append_step(job, "${NOMAD_ALLOC_ID}"), &cluster.puppet(job).obey()]);
        cluster.register(Job::service(job, task.with("kill_timeout = \"30s\"")).with(block));
        (cluster.puppet(job).process(), cluster.await_one(job, "running").id)
    });

    cluster.puppet("lost").does("block SIGINT");

    proxy.cut();

    cluster.await_one("lost", "lost");
    cluster.await_one("kept", "unknown");
    fenced.await_death();
    cluster.await_why("fenced", &["servers were out of reach for 5s"]);
    assert!(lost.is_alive() && kept.is_alive());
    cluster.await_metric("taskward_heartbeat_age_seconds", &[], 5.0);

    proxy.heal();

    cluster.await_node(&cluster, "ready");
    wait_until("a fresh heartbeat", || cluster.metric("taskward_heartbeat_age_seconds", &[]) < 5.0);
    cluster.await_metric("taskward_servers_connected", &[], 1.0);
    cluster.await_metric("taskward_heartbeat_seconds_count", &[], 1.0);
    cluster.puppet("lost").does("await-signal SIGINT");
    // Reports are in order, so one that came later shows that none was made of this.
    cluster.register(Job::batch("errand", Task::workload(&["exit 0"])));
    cluster.await_one("errand", "complete");
    assert_eq!(cluster.await_one("lost", "lost").id, lost_id);
    cluster.await_one("lost", "pending");
    cluster.await_why("lost", &["waiting for allocation", &lost_id[..8]]);
    cluster.puppet("lost").ends("exit 0");
    assert_eq!(cluster.await_one("lost", "complete").id, lost_id);
    let replacement = cluster.await_one("lost", "running").id;
    wait_until("the replacement to run", || {
        read(cluster.path("lost")) == format!("{lost_id}\n{replacement}\n")
    });
    wait_until("the kept one to be the only one", || {
        cluster.placed("kept").iter().all(|it| (it.id == kept_id) == (it.client_status == "running"))
    });
    assert!(kept.is_alive() && !cluster.await_one("kept", "running").events("Reconnected").is_empty());
}

#[test]
fn a_report_that_arrives_after_a_later_one_is_put_right() {
    let cluster = need!(Cluster::new(Release::Current));
    let proxy = Proxy::between(&cluster, "");
    cluster.register(Job::batch("work", cluster.puppet_task("work")));
    cluster.await_one("work", "running");
    proxy.cut_present();
    cluster.cli(&["signal", "-s", "SIGCONT", "work"]).success();
    wait_until("a new session", || cluster.sessions() >= 2);
    cluster.puppet("work").ends("exit 0");
    cluster.await_one("work", "complete");

    proxy.heal();

    cluster.await_one("work", "running");
    cluster.await_one("work", "complete");
}

#[test]
fn a_node_whose_disk_is_full_takes_no_work_and_still_reports() {
    let cluster = need!(Cluster::new(Release::Current));
    need!(cluster.use_small_disk());
    cluster.start_servers(1, "");
    cluster.join(&cluster, "");
    let task = cluster.puppet_task("work").with("logs {\nmax_files = 1\nmax_file_size = 1\n}");
    cluster.register(Job::batch("work", task).with("ephemeral_disk { size = 10 }"));
    cluster.await_one("work", "running");
    let is_healthy = || cluster.await_node(&cluster, "ready")["Drivers"]["raw_exec"]["Healthy"] == true;
    taskward_tests::fill(&cluster.data_dir().join("filler"));

    cluster.puppet("work").ends("exit 7");

    assert_eq!(cluster.await_one("work", "failed").main().exit(), (7, 0));
    wait_until("the driver to be unhealthy", || !is_healthy());
    std::fs::remove_file(cluster.data_dir().join("filler")).unwrap();
    wait_until("it to recover", is_healthy);
}

/// A yamux frame of data.
fn frame(flags: u8, stream: &[u8], body: &[u8]) -> Vec<u8> {
    [&[0, 0, 0, flags], stream, &(body.len() as u32).to_be_bytes(), body].concat()
}

#[test]
fn truncated_oversized_and_garbled_frames_end_a_stream_or_the_connection_and_nothing_else() {
    let cluster = need!(Cluster::new(Release::Current));
    let proxy = Proxy::between(&cluster, "");
    cluster.register(Job::service("web", idle()));
    let (id, agent) = (cluster.await_one("web", "running").id, cluster.agent());
    let works = || {
        wait_until("a call to work", || {
            cluster.http_as("", "GET", &format!("/v1/client/fs/ls/{id}")).0 == 200
        });
    };

    let junk: [&[u8]; 6] = [
        b"\x07",
        b"\x01\xdb\xff\xff\xff\xff",
        b"\x01\xdd\xff\xff\xff\xff",
        b"\x05\x2a",
        b"\x01\x81\xa3Seq\xa1x",
        &[&[1], &[0x91; 5000][..]].concat(),
    ];
    for (number, body) in (0_u32..).zip(junk) {
        // On a stream that the server might have opened.
        let extra = frame(1, &(1_000_000 + 2 * number).to_be_bytes(), body);
        proxy.edit_once(move |frame| {
            frame.extend(&extra);
            true
        });
        works();
        wait_until("the stream to be dropped", || {
            cluster.agent_log().matches("dropping a server's call").count() > number as usize
        });
    }
    assert_eq!(cluster.sessions(), 1);

    let faults: [fn(&mut Vec<u8>); 5] = [
        |frame| frame.truncate(13),
        |frame| frame[8..12].fill(0xff),
        |frame| frame[0] = 9,
        |frame| frame[12..].fill(0xdb),
        |frame| frame[12..].fill(0x2a),
    ];
    for (earlier, fault) in (1..).zip(faults) {
        // In the answer to a heartbeat.
        proxy.edit_once(move |frame| {
            frame.windows(17).any(|bytes| bytes == b"Node.UpdateStatus").then(|| fault(frame)).is_some()
        });
        proxy.await_edit();
        wait_until("a new session", || cluster.sessions() > earlier);
        works();
    }
    assert!(agent.is_alive() && cluster.await_one("web", "running").id == id);
}
