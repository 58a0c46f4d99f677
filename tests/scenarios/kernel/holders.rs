//! A task does not start while something else holds its port.

use std::time::Duration;

use taskward_tests::{
    Job, Node, Puppet, assert_mentions, ipv6, need, now, scaled_timeout, set_ephemeral_ports, wait_until,
};

/// Submits a job for a port that the stranger holds, and checks that it waits and names the holder.
#[track_caller]
fn waits_for(node: &Node, stranger: &Puppet, protocol: &str, port: u16) {
    let job = format!("wants-{port}");
    node.submit_service(&job, &[port]);
    node.collision(&job, "held", port)
        .has("protocol", protocol)
        .has("holder_pid", stranger.pid())
        .has("holder_command", "stranger")
        .has("holder_alloc", "");
    let alloc = node.await_status(&job, "pending");
    assert!(alloc.events("Started").is_empty(), "{alloc:#?}");
}

#[test]
fn a_task_waits_for_a_held_port_without_spending_attempts_and_starts_once_it_is_free() {
    let node = need!(Node::start(""));
    let stranger = node.stranger();
    stranger.does("serve tcp 127.0.0.1:8001");

    waits_for(&node, &stranger, "tcp", 8001);
    assert_mentions!(node.why("wants-8001"), 8001, stranger.pid(), "stranger");
    assert_mentions!(node.agent_log(), "port collision", 8001);
    node.await_metric("taskward_port_collisions_total", &[("kind", "held")], 1.0);
    node.await_scan();

    stranger.does("close");
    let released = now();
    let alloc = node.await_status("wants-8001", "running");
    let delay = alloc.main().only("Started").time().saturating_sub(released);
    assert!(delay < scaled_timeout(Duration::from_secs(2)), "started {delay:?} after the release");
    assert_eq!(alloc.main().restarts, 0);
    // One event, however often the agent looked.
    alloc.main().only("Port Collision");
    node.puppet("wants-8001").does("serve tcp 127.0.0.1:8001");
}

#[test]
fn every_kind_of_ipv4_holder_is_found_before_a_start() {
    let node = need!(Node::start(""));
    let stranger = node.unwatched_stranger();
    stranger.does("serve tcp 0.0.0.0:8001").does("bind udp 127.0.0.1:8002").does("bind udp 0.0.0.0:8003");
    // With one port to pick from, the kernel makes it the connection's source.
    set_ephemeral_ports(&node, 8004, 8004);
    stranger.does("connect 127.0.0.1:8001");
    set_ephemeral_ports(&node, 8005, 8005);
    stranger.does("listen-unbound");
    set_ephemeral_ports(&node, 40000, 50000);

    for (protocol, port) in [("tcp", 8001), ("udp", 8002), ("udp", 8003), ("tcp", 8004), ("tcp", 8005)] {
        waits_for(&node, &stranger, protocol, port);
    }
}

#[test]
fn a_tcp_socket_that_is_bound_but_not_listening_holds_its_port() {
    let node = need!(Node::start(""));
    let stranger = node.stranger();
    stranger.does("bind tcp 127.0.0.1:8001");

    node.submit_service("web", &[8001]);

    // Older kernels leave such a socket out of their diagnostics, so its holder may go unnamed.
    let holder = node.collision("web", "held", 8001).detail("holder_pid").to_owned();
    assert!(["", "0", &stranger.pid().to_string()].contains(&holder.as_str()), "blamed {holder}");
    node.await_status("web", "pending");
    stranger.does("close");
    node.await_status("web", "running");
}

#[test]
fn ipv6_and_dual_stack_holders_are_found_before_a_start() {
    let node = need!(Node::start(r#"client { host_network "six" { cidr = "::1/128" } }"#));
    need!(ipv6());
    let stranger = node.stranger();
    stranger.does("serve tcp [::]:8001").does("bind udp [::]:8002").does("serve tcp [::ffff:127.0.0.1]:8003");
    stranger.does("serve tcp [::1]:8004").does("bind udp [::]:8005 v6only");

    for (protocol, port) in [("tcp", 8001), ("udp", 8002), ("tcp", 8003)] {
        waits_for(&node, &stranger, protocol, port);
    }
    for (protocol, port) in [("tcp", 8004), ("udp", 8005)] {
        let job = format!("six-{port}");
        let hcl = format!("static = {port}\nhost_network = \"six\"");
        node.submit(Job::service(&job, node.puppet_task(&job)).port_with("web", &hcl));
        node.collision(&job, "held", port).has("protocol", protocol).has("holder_pid", stranger.pid());
        node.await_status(&job, "pending");
    }
}

#[test]
fn a_port_that_stays_held_fails_the_task_at_the_deadline_and_names_the_holder() {
    let node = need!(Node::start(r#"taskward { port_wait = "2s" }"#));
    let stranger = node.stranger();
    stranger.does("serve tcp 127.0.0.1:8001");
    let submitted = now();

    node.submit_service("web", &[8001]);

    let alloc = node.await_status("web", "failed");
    let failure = alloc.main().only("Setup Failure");
    assert_mentions!(failure.display_message, 8001, stranger.pid(), "stranger");
    assert!(failure.time() >= submitted + Duration::from_secs(2), "{failure:?}");
    assert!(alloc.events("Started").is_empty());
    assert_mentions!(node.why("web"), 8001, "stranger");
}

#[test]
fn taken_dynamic_ports_are_passed_over() {
    let node = need!(Node::start("client {\nmin_dynamic_port = 21000\nmax_dynamic_port = 21009\n}"));
    let stranger = node.stranger();
    for port in (21000..=21009).filter(|&port| port != 21006) {
        stranger.does(&format!("serve {} 0.0.0.0:{port}", if port % 2 == 0 { "tcp" } else { "udp" }));
    }

    node.submit(Job::service("web", node.puppet_task("web")).dynamic_ports(1));

    assert_eq!(node.puppet("web").does("serve-leases").ask("env NOMAD_PORT_d0"), "21006");
    let alloc = node.await_status("web", "running");
    assert_eq!((alloc.ports()["d0"].1, alloc.main().restarts), (21006, 0));
}

#[test]
fn a_port_stays_with_its_allocation_until_the_last_process_has_gone() {
    let node = need!(Node::start(""));
    let old = node.puppet("old");
    let task = node.puppet_task("old").with("kill_signal = \"SIGTERM\"\nkill_timeout = \"30s\"");
    node.submit(Job::service("old", task).ports(&[8001]));
    // It never binds, so only the lease can make the other wait.
    old.does("block SIGTERM");
    let owner = node.await_status("old", "running");

    node.submit_service("new", &[8001]);
    node.collision("new", "leased", 8001).has("holder_alloc", &owner.id);

    node.cli(&["stop", "old", "--detach"]).success();
    wait_until("`why` to name the stopping allocation", || node.why("new").contains("stopping"));
    assert_mentions!(node.why("new"), 8001);
    assert!(node.await_status("new", "pending").events("Started").is_empty());

    old.ends("exit 0");
    node.puppet("new").does("serve tcp 127.0.0.1:8001");
    let heir = node.await_status("new", "running");
    assert_eq!((node.await_lease(8001, "bound").alloc_id, heir.main().restarts), (heir.id.clone(), 0));
}
