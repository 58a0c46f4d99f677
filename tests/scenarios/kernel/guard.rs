//! The kernel refuses a task another allocation's port. The owners here bind nothing, so only the
//! guard can be the cause of a refusal.

use taskward_tests::{Job, Node, assert_mentions, ipv6, need};

#[test]
fn a_task_is_refused_another_allocations_port_and_both_are_told() {
    let node = need!(Node::start_with_bpf(""));
    let (owner, thief) = (node.service("owner", &[8001, 8002, 8003, 8004]), node.service("thief", &[]));
    let (owner_id, thief_id) = (node.alloc("owner").id, node.alloc("thief").id);

    for (port, protocol, address) in [
        (8001, "tcp", "127.0.0.1"),
        (8002, "tcp", "0.0.0.0"),
        (8003, "udp", "127.0.0.1"),
        (8004, "udp", "0.0.0.0"),
    ] {
        thief.cannot(&format!("bind {protocol} {address}:{port} reuseaddr reuseport"));
        node.collision("thief", "refused", port).has("protocol", protocol).has("holder_alloc", &owner_id);
        node.collision("owner", "attempted", port)
            .has("contender_alloc", &thief_id)
            .has("contender_pid", thief.pid());
    }
    assert_eq!(thief.ask("await-child bind tcp 127.0.0.1:8001"), "1", "a child is guarded too");
    assert_mentions!(node.agent_log(), "port collision");
    node.await_metric("taskward_port_collisions_total", &[("kind", "refused")], 4.0);

    owner.does("serve tcp 127.0.0.1:8001").does("bind udp 0.0.0.0:8001");
    node.cli(&["stop", "owner"]).success();
    thief.does("serve tcp 127.0.0.1:8002");
}

#[test]
fn the_guard_knows_which_ipv6_binds_cover_a_lease() {
    let node = need!(Node::start_with_bpf(r#"client { host_network "six" { cidr = "::1/128" } }"#));
    need!(ipv6());
    let six = "static = 8006\nhost_network = \"six\"";
    node.submit(Job::service("owner", node.puppet_task("owner")).ports(&[8004]).port_with("six", six));
    assert_eq!(node.await_status("owner", "running").ports()["six"], ("::1".into(), 8006));
    let thief = node.service("thief", &[]);

    for protocol in ["tcp", "udp"] {
        for covering in
            ["[::]:8004", "[::ffff:127.0.0.1]:8004", "[::1]:8006", "[::]:8006", "[::]:8006 v6only"]
        {
            thief.cannot(&format!("bind {protocol} {covering}"));
        }
        for apart in ["[::]:8004 v6only", "[::1]:8004", "0.0.0.0:8006", "127.0.0.1:8006"] {
            thief.does(&format!("bind {protocol} {apart}")).does("close");
        }
    }
    node.collision("thief", "refused", 8004);
    node.collision("thief", "refused", 8006);
}

#[test]
fn the_guard_holds_while_taskward_is_dead_and_the_attempt_is_reported_afterwards() {
    let node = need!(Node::start_with_bpf(""));
    let (owner, thief) = (node.service("owner", &[8001]), node.service("thief", &[]));
    let pid = thief.pid();

    node.kill_both();
    thief.cannot("bind tcp 127.0.0.1:8001").ends("exit 1");
    owner.does("serve tcp 127.0.0.1:8001");
    node.start_agent();

    node.collision("thief", "refused", 8001).has("holder_alloc", node.alloc("owner").id);
    node.collision("owner", "attempted", 8001).has("contender_pid", pid);
    let alloc = node.await_status("thief", "failed");
    assert_mentions!(alloc.main().only("Terminated").detail("likely_cause"), 8001);
    node.await_lease(8001, "bound");
}

#[test]
fn enforcement_refuses_host_processes_leased_ports_and_nothing_else() {
    let node = need!(Node::start_with_bpf("taskward { enforce_host_ports = true }"));
    let (owner, stranger) = (node.service("owner", &[8001]), node.stranger());

    stranger.cannot("bind tcp 0.0.0.0:8001").cannot("bind udp 127.0.0.1:8001");
    node.collision("owner", "attempted", 8001).has("contender_pid", stranger.pid());

    stranger.does("serve tcp 127.0.0.1:9001").does("serve tcp 127.0.0.2:8001");
    node.unwatched_stranger().does("bind udp 127.0.0.1:8001").does("close");
    owner.does("serve tcp 127.0.0.1:8001");
}
