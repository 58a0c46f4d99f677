//! Published ports, and containers on the host's network.

use std::net::UdpSocket;

use serde_json::json;
use taskward_tests::{
    Driver, Engine, Job, Node, Signal, Task, await_answer, await_datagram, need, wait_until,
};

fn answering(node: &Node, name: &str) -> Task {
    let steps = [
        format!("answer {name} tcp 0.0.0.0:${{NOMAD_PORT_http}}"),
        format!("answer {name} udp 0.0.0.0:${{NOMAD_PORT_http}}"),
        node.puppet(name).obey(),
    ];
    Task::workload(&steps.each_ref().map(String::as_str))
        .on(Driver::Docker, node)
        .with("kill_timeout = \"10ms\"")
}

fn published(node: &Node, name: &str) -> Job {
    Job::service(name, answering(node, name).with_config("ports = [\"http\"]"))
        .port_with("http", "static = 8080\nto = 80")
}

#[test]
fn the_engines_proxy_is_no_collision_and_is_not_refused_the_port() {
    let node = need!(Node::start_with_bpf("taskward { enforce_host_ports = true }"));
    let engine = need!(Engine::start(&node));
    node.submit(published(&node, "web").restart(1, "10ms", "10m", "fail"));
    assert_eq!(await_answer("127.0.0.1:8080"), "web");
    assert_eq!(await_datagram(&UdpSocket::bind("127.0.0.1:0").unwrap(), "127.0.0.1:8080"), "web");
    let lease = node.await_lease(8080, "bound");
    assert!(
        lease.holders.iter().all(|holder| holder.command.as_deref() == Some("docker-proxy")),
        "{lease:?}"
    );
    node.service("other", &[]).cannot("bind tcp 127.0.0.1:8080 reuseaddr reuseport");

    node.puppet("web").ends("exit 1");
    node.await_alloc("web", "run again", |alloc| {
        alloc.main().restarts == 1 && alloc.main().state == "running"
    });
    engine.end(Signal::SIGTERM);
    engine.resume();
    node.kill_both();
    node.start_agent();
    assert_eq!(await_answer("127.0.0.1:8080"), "web");
    node.await_lease(8080, "bound");
    assert!(
        node.alloc("web")
            .events("Port Collision")
            .iter()
            .all(|event| event.detail("kind") == "attempted"
                && event.detail("contender_command") == "workload")
    );

    // The port passes to the next allocation with no collision.
    node.cli(&["stop", "web"]).success();
    wait_until("the container to be removed", || engine.containers().is_empty());
    node.submit(published(&node, "next"));
    assert_eq!(await_answer("127.0.0.1:8080"), "next");
    assert!(node.await_status("next", "running").events("Port Collision").is_empty());
}

#[test]
fn a_host_listener_that_the_mapping_would_hide_is_a_collision_also_without_the_proxy() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start_with(&node, json!({"userland-proxy": false})));
    let stranger = node.stranger();
    stranger.does("serve tcp 0.0.0.0:8080");
    node.submit(published(&node, "web"));
    node.collision("web", "held", 8080).has("holder_pid", stranger.pid());
    assert!(engine.containers().is_empty());

    stranger.does("close");
    assert_eq!(await_answer("127.0.0.1:8080"), "web");
    node.await_lease(8080, "bound");
    assert_eq!(node.await_status("web", "running").events("Port Collision").len(), 1);
}

#[test]
fn a_container_on_the_hosts_network_is_guarded_as_any_task() {
    let node = need!(Node::start_with_bpf(""));
    let _engine = need!(Engine::start(&node));
    is_guarded_on_the_hosts_network(&node);
}

pub fn is_guarded_on_the_hosts_network(node: &Node) {
    node.service("owner", &[9090]);
    node.submit(
        Job::service(
            "web",
            answering(node, "web").with_config("network_mode = \"host\"\nports = [\"http\"]"),
        )
        .port_with("http", "static = 8080"),
    );
    let web = node.puppet("web");
    assert_eq!(node.await_lease(8080, "bound").holders[0].pid, Some(web.pid()));
    web.cannot("bind tcp 0.0.0.0:9090");
    node.collision("web", "refused", 9090).has("holder_alloc", node.alloc("owner").id);
    assert_eq!(node.alloc("web").events("Port Collision").len(), 1);
}

#[test]
fn the_older_network_block_gives_each_task_its_own_labels() {
    let node = need!(Node::start(""));
    let _engine = need!(Engine::start(&node));
    let own = "resources {\nnetwork {\nmbits = 10\nport \"http\" {}\n}\n}";
    let other = Task::workload(&["answer other tcp ${NOMAD_ADDR_http}", &node.puppet("other").obey()])
        .named("other")
        .with(own);
    node.submit(
        Job::service("old", answering(&node, "old").with_config("port_map { http = 80 }").with(own))
            .with(other),
    );
    let (container, other) = (node.puppet("old"), node.puppet("other"));
    assert_eq!(container.ask("env NOMAD_PORT_http"), "80");
    assert_eq!(await_answer(&other.ask("env NOMAD_ADDR_main_http")), "old");
    assert_eq!(await_answer(&container.ask("env NOMAD_ADDR_other_http")), "other");
}
