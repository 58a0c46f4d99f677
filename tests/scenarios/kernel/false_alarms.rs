//! What looks like a collision and is not.

use std::net::Ipv4Addr;

use taskward_tests::{Job, Node, add_address, ipv6, need, read, wait_until};

/// Checks that nothing so far has been reported. Binds are handled in order, so once a real collision
/// is, the earlier ones have been judged. A scan then gives diagnostics their chance to be wrong.
fn nothing_was_reported(node: &Node) {
    node.service("sentinel", &[7000]);
    node.stranger().does("serve tcp 127.0.0.1:7000");
    node.collision("sentinel", "held", 7000);
    node.await_scan();

    for alloc in node.all_allocs().iter().filter(|alloc| alloc.job_id != "sentinel") {
        assert!(alloc.events("Port Collision").is_empty(), "{alloc:#?}");
        assert_eq!(alloc.client_status, "running");
    }
    for lease in node.ports().leases.iter().filter(|lease| lease.port != 7000) {
        assert!(lease.conflicts.is_empty(), "{lease:#?}");
    }
}

fn workers_share_their_port(node: &Node) {
    let sibling = node.puppet_task("sibling").named("sibling");
    node.submit(Job::service("workers", node.puppet_task("workers")).with(sibling).ports(&[8001]));
    let (main, worker) = (node.puppet("workers"), node.puppet("worker"));
    main.child(&worker.obey());
    for puppet in [&main, &worker, &node.puppet("sibling")] {
        puppet.does("serve tcp 127.0.0.1:8001 reuseport").does("bind udp 0.0.0.0:8001 reuseport");
    }
    // A client's connection has the port too, as its destination.
    node.stranger().does("connect 127.0.0.1:8001");
}

fn the_number_is_used_on_another_address(node: &Node) {
    let stranger = node.stranger();
    stranger.does("serve tcp 127.0.0.3:8002").does("serve tcp [::]:8002 v6only");
    node.service("first", &[8002]).does("serve tcp 127.0.0.1:8002");
    let second = "static = 8002\nhost_network = \"second\"";
    node.submit(Job::service("second", node.puppet_task("second")).port_with("web", second));
    node.puppet("second").does("serve tcp 127.0.0.2:8002");
    stranger.does("bind udp 127.0.0.3:8002").does("bind udp [::1]:8002");
}

fn the_number_is_used_in_another_namespace(node: &Node) {
    let stranger = node.stranger();
    stranger.does("unshare-net").does("serve tcp 0.0.0.0:8003");
    node.service("here", &[8003]).does("serve tcp 0.0.0.0:8003");
    stranger.does("bind udp 0.0.0.0:8003");
    node.service("elsewhere", &[]).does("unshare-net").does("serve tcp 0.0.0.0:8003");
}

fn a_connection_remains_in_time_wait(node: &Node) {
    let stranger = node.stranger();
    stranger.does("serve tcp 127.0.0.1:8004 reuseaddr").does("connect 127.0.0.1:8004");
    stranger.does("accept").does("close");
    let local = format!("0100007F:{:04X}", 8004);
    let remains = || {
        read("/proc/thread-self/net/tcp").lines().any(|line| {
            matches!(line.split_whitespace().collect::<Vec<_>>()[..], [_, from, _, "06", ..] if from == local)
        })
    };
    wait_until("TIME_WAIT", remains);
    node.service("after", &[8004]).does("serve tcp 127.0.0.1:8004 reuseaddr");
    assert!(remains(), "the task waited out TIME_WAIT");
}

fn an_unleased_port_is_fought_over(node: &Node) {
    let (task, stranger) = (node.service("unleased", &[]), node.stranger());
    stranger.does("serve tcp 127.0.0.1:9001").does("serve tcp 127.0.0.1:9002 reuseport");
    task.cannot("bind tcp 127.0.0.1:9001").does("serve tcp 127.0.0.1:9002 reuseport");
}

fn innocent_uses_raise_no_alarm(bpf: &str) {
    let node = need!(Node::new());
    need!(ipv6());
    add_address(Ipv4Addr::new(127, 0, 0, 2));
    node.configure(&format!(
        "client {{\nhost_network \"second\" {{ cidr = \"127.0.0.2/32\" }}\n}}\ntaskward {{ bpf = {bpf:?} }}"
    ));
    node.start_agent();

    workers_share_their_port(&node);
    the_number_is_used_on_another_address(&node);
    the_number_is_used_in_another_namespace(&node);
    a_connection_remains_in_time_wait(&node);
    an_unleased_port_is_fought_over(&node);

    nothing_was_reported(&node);
}

#[test]
fn innocent_uses_of_a_port_raise_no_alarm() {
    innocent_uses_raise_no_alarm("auto");
}

#[test]
fn innocent_uses_of_a_port_raise_no_alarm_without_bpf() {
    innocent_uses_raise_no_alarm("off");
}
