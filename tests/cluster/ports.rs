//! What the scheduler learns of ports, and `port-collision` across two nodes.

use std::collections::BTreeSet;

use taskward_tests::{Cluster, Job, Node, Signal, Task, need, wait_until};

use crate::{QUICK_RESCHEDULE, fleet, idle};

fn reserved(cluster: &Cluster, node: &Node) -> Vec<String> {
    let node = cluster.await_node(node, "ready");
    let ports = node["NodeResources"]["NodeNetworks"][0]["Addresses"][0]["ReservedPorts"]
        .as_str()
        .unwrap_or_default();
    ports.split(',').map(str::to_owned).collect()
}

#[test]
fn a_host_processs_port_is_kept_from_jobs_until_it_is_freed() {
    let cluster = need!(Cluster::start("client { reserved { reserved_ports = \"22\" } }"));
    let stranger = cluster.stranger();
    stranger.does("serve tcp 0.0.0.0:8001").does("serve udp 127.0.0.1:8005").does("serve tcp 127.0.0.2:8009");
    wait_until("the ports to be reserved", || reserved(&cluster, &cluster).contains(&"8005".into()));
    let ports = reserved(&cluster, &cluster);
    assert_eq!(["22", "8001", "8009"].map(|port| ports.contains(&port.into())), [true, true, false]);

    cluster.register(Job::service("web", Task::workload(&["serve-leases", "hold"])).ports(&[8001]));
    wait_until("it to be blocked", || {
        cluster.summary("web") == "Queued=1"
            && cluster.api("GET", "/v1/job/web/evaluations").to_string().contains("blocked")
    });
    stranger.does("close");

    cluster.await_one("web", "running");
    cluster.await_lease(8001, "bound");
    stranger.does("serve tcp 0.0.0.0:8003");
    wait_until("the next look", || reserved(&cluster, &cluster).contains(&"8003".into()));
    assert!(!reserved(&cluster, &cluster).contains(&"8001".into()));
}

#[test]
fn an_allocation_on_a_taken_port_fails_with_its_holder_named_and_is_placed_on_a_good_one() {
    let cluster = need!(Cluster::start("client { min_dynamic_port = 20000 max_dynamic_port = 20001 }"));
    // So that the servers choose the port before they can hear that it is taken.
    cluster.agent().signal(Signal::SIGSTOP);
    cluster.register(Job::service("web", idle()).dynamic_ports(1).reschedule(QUICK_RESCHEDULE));
    let port = cluster.await_one("web", "pending").ports()["d0"].1;
    let stranger = cluster.stranger();
    stranger.does(&format!("serve tcp 0.0.0.0:{port}"));

    cluster.agent().signal(Signal::SIGCONT);

    let failed = cluster.await_one("web", "failed");
    failed.main().only("Port Collision").has("holder_pid", stranger.pid()).has("holder_command", "stranger");
    let good = cluster.await_one("web", "running");
    assert_eq!(good.ports()["d0"].1, 40_001 - port);
    assert_eq!(cluster.placed("web").len(), 2);
}

#[test]
fn repeated_deployments_of_many_ports_on_two_nodes_collide_with_nothing() {
    // So few that ports are handed on while their last owner is still stopping.
    let cluster = need!(Cluster::start("client { min_dynamic_port = 20000 max_dynamic_port = 20699 }"));
    let other = need!(cluster.second_node("client { min_dynamic_port = 10000 max_dynamic_port = 10699 }"));
    for version in 0..4 {
        let job = fleet("fleet", Task::workload(&["serve-leases", &format!("say {version}"), "hold"]), 50)
            .dynamic_ports(11);
        let job = job.with_top("spread { attribute = \"${node.unique.id}\" }");
        cluster.register(job.update("max_parallel = 50\nmin_healthy_time = \"100ms\""));
        cluster.await_deployment("fleet", version, "successful");
    }

    let running = cluster.await_placed("fleet", 50, "running");
    assert_eq!(running.iter().map(|alloc| alloc.index()).collect::<BTreeSet<_>>().len(), 50);
    assert_eq!(cluster.summary("fleet"), "Complete=150 Running=50");
    assert!(cluster.placed("fleet").iter().all(|alloc| alloc.events("Port Collision").is_empty()));
    let leases = [&*cluster, &other].map(|node| node.ports().leases);
    assert!(leases.iter().all(|own| !own.is_empty() && own.iter().all(|lease| lease.state == "bound")));
    assert_eq!(leases.concat().iter().map(|lease| lease.port).collect::<BTreeSet<_>>().len(), 550);
}
