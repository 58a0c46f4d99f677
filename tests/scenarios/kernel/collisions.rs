//! Collisions with host processes while a task runs, and the report of who holds what.

use taskward_tests::{Job, Node, assert_mentions, ipv6, need, wait_for};

#[test]
fn a_failed_bind_names_the_holder_and_is_the_likely_cause_of_the_exit() {
    let node = need!(Node::start_with_bpf(""));
    let (web, stranger) = (node.service("web", &[8001, 8002]), node.stranger());

    // Only observed: the stranger gets the ports, and that is reported before the task tries them.
    stranger.does("serve tcp 0.0.0.0:8001").does("bind udp 127.0.0.1:8002");
    for (protocol, port) in [("tcp", 8001), ("udp", 8002)] {
        node.collision("web", "held", port)
            .has("protocol", protocol)
            .has("holder_pid", stranger.pid())
            .has("holder_command", "stranger");
    }
    let conflict = &node.await_lease(8001, "conflict").conflicts[0];
    assert_eq!((conflict.pid, conflict.command.as_deref()), (Some(stranger.pid()), Some("stranger")));
    assert_mentions!(node.agent_log(), "port collision", 8001, 8002);
    node.await_metric("taskward_port_collisions_total", &[("kind", "held")], 2.0);

    // One that no hook saw arrive is found when the task's own bind fails.
    let (api, unseen) = (node.service("api", &[8003]), node.unwatched_stranger());
    unseen.does("serve tcp 127.0.0.1:8003");
    api.cannot("bind tcp 127.0.0.1:8003").ends("exit 1");
    let alloc = node.await_status("api", "failed");
    alloc.main().only("Port Collision").has("kind", "held").has("holder_pid", unseen.pid());
    assert_mentions!(alloc.main().only("Terminated").detail("likely_cause"), 8003);
    assert_mentions!(node.why("api"), 8003, "stranger");

    web.cannot("bind tcp 127.0.0.1:8001");
    node.await_status("web", "running");
}

#[test]
fn a_conflict_that_first_shows_at_listen_is_reported() {
    let node = need!(Node::start_with_bpf(""));
    let (web, stranger) = (node.service("web", &[8001]), node.stranger());

    web.does("bind tcp 127.0.0.1:8001 reuseaddr");
    stranger.does("serve tcp 127.0.0.1:8001 reuseaddr");
    web.cannot("listen").ends("exit 1");

    let alloc = node.await_status("web", "failed");
    let collisions = alloc.events("Port Collision");
    let pid = stranger.pid().to_string();
    assert!(collisions.iter().any(|event| event.detail("holder_pid") == pid), "{collisions:#?}");
    assert_mentions!(alloc.main().only("Terminated").detail("likely_cause"), 8001);
}

#[test]
fn silent_sharing_is_reported_in_either_order() {
    let node = need!(Node::start_with_bpf(""));
    need!(ipv6());
    let (web, stranger) = (node.service("web", &[8001, 8002, 8003, 8004, 8005]), node.stranger());

    for (port, protocol, address, option, first, second) in [
        (8001, "tcp", "127.0.0.1", "reuseport", &web, &stranger),
        (8002, "tcp", "127.0.0.1", "reuseport", &stranger, &web),
        (8003, "udp", "0.0.0.0", "reuseport", &web, &stranger),
        (8004, "udp", "127.0.0.1", "reuseaddr", &stranger, &web),
        (8005, "tcp", "[::]", "reuseport", &web, &stranger),
    ] {
        let step = format!("serve {protocol} {address}:{port} {option}");
        first.does(&step);
        second.does(&step);
        node.collision("web", "shared", port).has("protocol", protocol).has("holder_pid", stranger.pid());
        node.await_lease(port, "conflict");
    }

    node.await_metric("taskward_port_collisions_total", &[("kind", "shared")], 5.0);
    assert_eq!(node.await_status("web", "running").main().restarts, 0);
    stranger.does("close");
    node.await_lease(8001, "bound");
}

#[test]
fn a_host_process_that_fails_to_take_a_port_is_reported_to_its_owner() {
    let node = need!(Node::start_with_bpf(""));
    let (web, stranger) = (node.service("web", &[8001]), node.stranger());
    web.does("serve tcp 127.0.0.1:8001");

    stranger.cannot("bind tcp 0.0.0.0:8001");

    node.collision("web", "attempted", 8001)
        .has("contender_pid", stranger.pid())
        .has("contender_command", "stranger");
}

#[test]
fn a_port_taken_between_two_runs_is_reported_and_waited_for() {
    let node = need!(Node::start(""));
    node.submit(Job::service("web", node.puppet_task("web")).ports(&[8001]).restart(1, "1s", "10m", "fail"));
    let (web, stranger) = (node.puppet("web"), node.stranger());
    web.does("serve tcp 127.0.0.1:8001");
    node.await_lease(8001, "bound");

    // Paused, so that the next run cannot win the race for the port.
    node.agent().signal(taskward_tests::Signal::SIGSTOP);
    web.ends("exit 1");
    stranger.does("serve tcp 127.0.0.1:8001");
    node.agent().signal(taskward_tests::Signal::SIGCONT);

    node.collision("web", "held", 8001).has("holder_pid", stranger.pid());
    let restarting = node.await_alloc("web", "restart", |alloc| !alloc.events("Restarting").is_empty());
    // Past the delay and its jitter, only the port holds it back.
    let due = restarting.main().only("Restarting").time() + std::time::Duration::from_secs(2);
    let waiting = node.await_alloc("web", "be overdue", |_| taskward_tests::now() > due);
    assert_eq!((waiting.main().state.as_str(), waiting.events("Started").len()), ("pending", 1));

    stranger.does("close");
    web.does("serve tcp 127.0.0.1:8001");
    assert_eq!(node.await_status("web", "running").main().restarts, 1);
}

#[test]
fn ports_shows_what_a_task_really_bound_and_what_it_never_did() {
    let node = need!(Node::start_with_bpf(""));
    need!(ipv6());
    let web = node.service("web", &[8001, 8002, 8003]);
    let alloc = node.alloc("web");

    web.does("serve tcp 127.0.0.1:8003").does("bind udp 127.0.0.1:9001").does("close");
    web.does("serve tcp 0.0.0.0:8001").does("serve tcp [::1]:9002");
    taskward_tests::set_ephemeral_ports(&node, 9003, 9003);
    web.does("bind udp 127.0.0.1:0");

    let bound = node.await_lease(8001, "bound");
    assert_eq!((bound.address.as_str(), bound.label.as_str(), bound.dynamic), ("127.0.0.1", "p8001", false));
    assert_eq!((&bound.alloc_id, bound.job_id.as_str()), (&alloc.id, "web"));
    assert_eq!((bound.holders[0].protocol.as_str(), bound.holders[0].pid), ("tcp", Some(web.pid())));
    assert!(node.await_lease(8002, "never-bound").holders.is_empty());
    node.await_lease(8003, "closed");

    let mut binds = wait_for("five binds", || Some(node.ports().binds).filter(|binds| binds.len() >= 5));
    binds.sort_by_key(|bind| bind.port);
    let seen: Vec<_> =
        binds.iter().map(|it| (&*it.protocol, &*it.address, it.port, it.leased, it.open)).collect();
    assert_eq!(
        seen,
        [
            ("tcp", "0.0.0.0", 8001, true, true),
            ("tcp", "127.0.0.1", 8003, true, false),
            ("udp", "127.0.0.1", 9001, false, false),
            ("tcp", "::1", 9002, false, true),
            ("udp", "127.0.0.1", 9003, false, true),
        ]
    );
    for bind in &binds {
        assert_eq!((&bind.alloc_id, bind.task.as_str(), bind.pid), (&alloc.id, "main", Some(web.pid())));
    }
    assert_mentions!(node.cli(&["ports"]).success(), 8001, 8002, 9002, "web");
}
