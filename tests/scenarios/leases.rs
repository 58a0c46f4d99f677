//! Which ports are handed out.

use std::net::Ipv4Addr;

use taskward_tests::{Job, Node, Task, add_address, assert_mentions, need, set_ephemeral_ports, wait_until};

fn idle(name: &str) -> Job {
    Job::service(name, Task::workload(&["serve-leases", "hold"]))
}

fn leased(node: &Node) -> Vec<(String, u16)> {
    let mut leases: Vec<_> = node.ports().leases.into_iter().map(|it| (it.address, it.port)).collect();
    leases.sort();
    leases
}

#[test]
fn dynamic_ports_come_from_the_range_less_the_reserved_ones_and_return_at_the_end() {
    let node = need!(Node::start(
        "client {\nmin_dynamic_port = 21000\nmax_dynamic_port = 21007\n\
         reserved { reserved_ports = \"21001,21003-21005\" }\n}"
    ));
    let free = [21000, 21002, 21006, 21007].map(|port| ("127.0.0.1".to_owned(), port));

    node.submit(idle("first").dynamic_ports(2).with("count = 2"));
    node.await_count("first", 2, "running");
    assert_eq!(leased(&node), free);
    assert!(node.await_lease(21000, "bound").dynamic);

    node.cli(&["stop", "first"]).success();
    wait_until("the leases to end", || leased(&node).is_empty());
    node.submit(idle("second").dynamic_ports(4));
    node.await_status("second", "running");
    assert_eq!(leased(&node), free);
}

#[test]
fn a_reserved_port_is_not_given_as_a_static_one() {
    let node = need!(Node::start(
        "client {\nreserved { reserved_ports = \"8001\" }\n}\ntaskward { port_wait = \"1s\" }"
    ));

    let refusal = node.cli(&["run", &node.job_file(idle("web").ports(&[8001]))]).failure();

    assert_mentions!(refusal, 8001, "reserved");
    assert!(node.all_allocs().iter().all(|alloc| alloc.events("Started").is_empty()));
}

#[test]
fn a_named_host_network_gives_its_address_and_keeps_its_reserved_ports() {
    let node = need!(Node::new());
    add_address(Ipv4Addr::new(127, 0, 0, 2));
    node.configure(
        "client {\nmin_dynamic_port = 21000\nmax_dynamic_port = 21009\n\
         host_network \"lan\" {\ncidr = \"127.0.0.2/32\"\nreserved_ports = \"21000-21008\"\n}\n}",
    );
    node.start_agent();

    node.submit(Job::service("web", node.puppet_task("web")).port_with("http", r#"host_network = "lan""#));

    assert_eq!(node.puppet("web").does("serve-leases").ask("env NOMAD_ADDR_http"), "127.0.0.2:21009");
    assert_eq!(node.await_lease(21009, "bound").address, "127.0.0.2");
    let unknown = idle("lost").port_with("http", r#"host_network = "nonesuch""#);
    assert_mentions!(node.cli(&["run", &node.job_file(unknown)]).failure(), "nonesuch");
}

#[test]
fn leases_survive_the_death_of_agent_and_supervisor() {
    let node = need!(Node::start("client {\nmin_dynamic_port = 21000\nmax_dynamic_port = 21009\n}"));
    // It binds nothing, so only the remembered leases keep its ports from the next job.
    node.submit(Job::service("first", Task::workload(&["hold"])).dynamic_ports(5));
    let first = node.await_status("first", "running").ports();

    node.kill_both();
    node.start_agent();
    node.submit(idle("second").dynamic_ports(5));

    let second = node.await_status("second", "running").ports();
    assert_eq!(node.alloc("first").ports(), first);
    assert!(second.values().all(|port| first.values().all(|other| other != port)), "{first:?} {second:?}");
}

#[test]
fn a_dynamic_range_that_overlaps_the_ephemeral_one_gets_a_warning() {
    let node = need!(Node::new());
    set_ephemeral_ports(&node, 32001, 60000);
    node.start_agent();
    node.kill_both();
    assert!(!node.agent_log().contains("ephemeral"));

    set_ephemeral_ports(&node, 32000, 60000);
    node.start_agent();

    assert_mentions!(node.agent_log(), "ephemeral");
}

#[test]
fn a_holder_on_another_address_is_waited_for_once_it_has_failed_a_wildcard_bind() {
    let node = need!(Node::start_with_bpf(""));
    let stranger = node.stranger();
    stranger.does("serve tcp 127.0.0.2:8001");
    let task = Task::workload(&["serve tcp 0.0.0.0:8001", "hold"]);

    node.submit(Job::service("web", task).ports(&[8001]).restart(1, "10ms", "10m", "fail"));

    node.await_why("web", &["waiting, because", "127.0.0.2", "stranger"]);
    stranger.does("close");
    node.await_lease(8001, "bound");
    assert_eq!(node.await_status("web", "running").main().restarts, 1);
}
