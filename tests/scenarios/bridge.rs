//! A group's own network namespace, through the real CNI plugins.

use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::unix::fs::symlink;

use taskward_tests::{
    Bystander, Driver, Engine, Job, Missing, Node, Signal, Task, add_address, assert_mentions, await_answer,
    await_datagram, call, mounts_under, need, program, read, wait_until, write_executable,
};

const HOST: &str = "192.0.2.1";

/// Its ports are on an address other than loopback, as a real host's are.
fn node(config: &str) -> Result<Node, Missing> {
    ["iptables", "portmap"].into_iter().try_for_each(|name| program(name).map(drop))?;
    let node = Node::new()?;
    add_address(Ipv4Addr::new(192, 0, 2, 1));
    node.configure(&format!("client {{\nhost_network \"lan\" {{ cidr = \"{HOST}/32\" }}\n}}\n{config}"));
    Ok(node)
}

fn answering(node: &Node, name: &str, driver: Driver) -> Task {
    let steps = [
        format!("answer {name} tcp 0.0.0.0:80 reuseaddr"),
        format!("answer {name} udp 0.0.0.0:80"),
        node.puppet(name).obey(),
    ];
    Task::workload(&steps.each_ref().map(String::as_str)).on(driver, node)
}

fn web(node: &Node, name: &str) -> Job {
    Job::service(name, answering(node, name, Driver::Exec))
        .bridged()
        .port_with("http", "static = 8080\nto = 80\nhost_network = \"lan\"")
}

/// Gives the node the real plugins, those named behind a script that finds each as `$real`.
fn wrap_plugins(node: &Node, wrapped: &[&str], script: &str) {
    let plugins = node.path("plugins");
    fs::create_dir(&plugins).expect("make the plugins' directory");
    for name in ["loopback", "bridge", "host-local", "firewall", "portmap"] {
        let (real, path) =
            (program("portmap").expect("the plugins").with_file_name(name), plugins.join(name));
        if wrapped.contains(&name) {
            write_executable(path, &format!("#!/bin/sh\nreal={real:?}\n{script}\n"));
        } else {
            symlink(real, path).expect("link the plugin");
        }
    }
    fs::write(node.path("config/plugins.hcl"), format!("client {{ cni_path = {plugins:?} }}"))
        .expect("configure the plugins");
}

fn rules(node: &Node) -> String {
    node.spawn(&mut node.outsider(&program("iptables-save").expect("list the rules"))).finish().success()
}

fn namespace(pid: u32) -> std::path::PathBuf {
    fs::read_link(format!("/proc/{pid}/ns/net")).expect("a live process")
}

fn await_no_trace(node: &Node) {
    wait_until("the network to be gone", || {
        !rules(node).contains("172.26.64.2") && mounts_under(&node.data_dir().join("run")).len() <= 1
    });
}

#[test]
fn tasks_of_every_driver_share_the_groups_namespace_with_its_ports_and_names_across_our_restart() {
    let node = need!(node(""));
    let engine = need!(Engine::start(&node));
    node.start_agent();
    let network = "hostname = \"shop-${NOMAD_ALLOC_INDEX}\"\ndns {\nservers = [\"192.0.2.53\"]\nsearches = [\"test\"]\n}";
    let job = Job::service(
        "shop",
        answering(&node, "container", Driver::Docker)
            .with_config("extra_hosts = [\"db:192.0.2.9\"]\nports = [\"http\"]"),
    )
    .with(node.puppet_task("sandbox").named("sandbox").on(Driver::Exec, &node))
    .with(node.puppet_task("raw").named("raw"))
    .restart(1, "10ms", "10m", "fail");
    node.submit(
        job.bridged()
            .network(network)
            .port_with("http", "to = 80\nhost_network = \"lan\"")
            .port_with("local", "to = 80"),
    );
    let [container, sandbox, raw] = ["container", "sandbox", "raw"].map(|name| node.puppet(name));
    let shared = namespace(container.pid());
    assert_eq!([namespace(sandbox.pid()), namespace(raw.pid())], [shared.clone(), shared.clone()]);
    assert_ne!(shared, fs::read_link("/proc/thread-self/ns/net").unwrap());

    let alloc = node
        .await_alloc("shop", "run", |alloc| alloc.task_states.values().all(|task| task.state == "running"));
    let [http, local] =
        ["http", "local"].map(|label| format!("{}:{}", alloc.ports()[label].0, alloc.ports()[label].1));
    assert_eq!([await_answer(&http), await_answer(&local)], ["container", "container"]);
    assert_eq!(await_datagram(&UdpSocket::bind((HOST, 0)).unwrap(), &http), "container");
    sandbox.does("connect 127.0.0.1:80");
    let variables = ["NOMAD_PORT_http", "NOMAD_ADDR_http", "NOMAD_ALLOC_ADDR_http"]
        .map(|name| container.ask(&format!("env {name}")));
    assert_eq!(variables, ["80", &http, "172.26.64.2:80"]);
    for task in ["main", "sandbox"] {
        let files = node.exec(&["--task", task, "shop", "cat", "/etc/hosts", "/etc/resolv.conf"]).success();
        assert_mentions!(
            files,
            "127.0.0.1 localhost\n",
            "172.26.64.2 shop-0\n",
            "nameserver 192.0.2.53\nsearch test\n"
        );
        assert_eq!(files.contains("192.0.2.9 db\n"), task == "main");
    }
    assert_eq!(node.exec(&["--task", "main", "shop", "hostname"]).success(), "shop-0\n");
    wait_until("no helper to be left", || engine.containers() == [format!("main-{}", alloc.id)]);
    assert_eq!(node.await_lease(alloc.ports()["http"].1, "forwarded").label, "http");

    // Another allocation reaches it through the host, though Docker has made dropping the default.
    let caller =
        Task::workload(&[&format!("connect {http}"), "connect 172.26.64.2:80"]).on(Driver::Exec, &node);
    node.output_of(Job::batch("caller", caller).bridged());

    node.kill_both();
    assert_eq!(await_answer(&http), "container");
    container.ends("exit 1");
    node.start_agent();
    assert_eq!((await_answer(&http), namespace(container.pid())), ("container".into(), shared));
    assert!(node.alloc("shop").events("Port Collision").is_empty());

    node.cli(&["stop", "shop"]).success();
    await_no_trace(&node);
}

#[test]
fn a_dead_allocations_rules_never_catch_its_successors_traffic() {
    let node = need!(node(""));
    let gate = node.path("refuse");
    wrap_plugins(
        &node,
        &["portmap"],
        &format!("[ $CNI_COMMAND = DEL -a -e {gate:?} ] && exit 1\nexec $real"),
    );
    node.start_agent();

    let (address, client) = (format!("{HOST}:8080"), UdpSocket::bind((HOST, 0)).unwrap());
    node.submit(web(&node, "old"));
    assert_eq!([await_answer(&address), await_datagram(&client, &address)], ["old", "old"]);
    fs::write(&gate, "").unwrap();
    node.cli(&["stop", "old"]).success();
    node.submit(web(&node, "new"));
    node.await_why("new", &["port 8080", "still stopping"]);
    // The next agent must find the rules, and the lease that goes with them.
    let _ = node.end_agent(Signal::SIGKILL);
    node.start_agent();
    node.await_why("new", &["port 8080", "still stopping"]);

    fs::remove_file(&gate).unwrap();
    node.await_status("new", "running");
    assert!(!rules(&node).contains(&node.alloc("old").id));
    // The same source port as before, which the kernel had been sending to the old address.
    assert_eq!([await_answer(&address), await_datagram(&client, &address)], ["new", "new"]);

    // One on the host's own network calls no plugin, which would have forgotten that flow.
    node.cli(&["stop", "new"]).success();
    node.submit(
        Job::service("host", Task::workload(&[&format!("answer host udp {address}"), "hold"]))
            .port_with("udp", "static = 8080\nhost_network = \"lan\""),
    );
    assert_eq!(await_datagram(&client, &address), "host");
    node.cli(&["stop", "host"]).success();
    node.submit(web(&node, "last"));
    assert_eq!(await_answer(&address), "last");

    node.cli(&["teardown"]).success();
    assert_eq!(call(&address), None);
    assert!(!rules(&node).contains("172.26.64.4"), "{}", rules(&node));
}

#[test]
fn a_host_listener_that_a_mapping_would_hide_is_a_collision() {
    let node = need!(node(""));
    node.start_agent();
    let stranger = node.stranger();
    stranger.does("serve tcp 0.0.0.0:8080");
    node.submit(web(&node, "web"));
    node.collision("web", "held", 8080).has("holder_pid", stranger.pid());
    assert!(!rules(&node).contains("8080"));

    stranger.does("close");
    node.await_status("web", "running");
    let late = node.stranger();
    late.does(&format!("serve tcp {HOST}:8080"));
    node.await_alloc("web", "be told", |alloc| {
        alloc
            .events("Port Collision")
            .iter()
            .any(|event| event.detail("holder_pid") == late.pid().to_string())
    });
}

#[test]
fn many_groups_use_the_same_inner_port_and_mode_none_has_only_loopback() {
    let node = need!(node(""));
    node.start_agent();
    let task =
        Task::workload(&["answer ${NOMAD_ALLOC_INDEX} tcp 0.0.0.0:80", "hold"]).on(Driver::Exec, &node);
    node.submit(Job::service("many", task).with("count = 8").bridged().port_with("http", "to = 80"));
    for alloc in node.await_count("many", 8, "running") {
        assert_eq!(
            await_answer(&format!("127.0.0.1:{}", alloc.ports()["http"].1)),
            alloc.index().to_string()
        );
    }
    let alone =
        Job::batch("alone", Task::shell("ls /sys/class/net").by(Driver::Exec)).network("mode = \"none\"");
    let interfaces = node.output_of(alone);
    assert!(interfaces.contains("lo\n") && !interfaces.contains("eth0"), "{interfaces}");
    node.cli(&["stop", "many"]).success();
    await_no_trace(&node);
    assert_eq!(read(node.data_dir().join("run/addresses/nomad/172.26.64.2")), "");
}

#[test]
fn groups_that_start_together_join_the_bridge_one_plugin_at_a_time() {
    let node = need!(node(""));
    let calls = node.path("calls");
    let script = format!(
        "[ \"$CNI_COMMAND\" = ADD ] || exec $real\nprintf '(' >>{calls:?}\n$real && printf ')' >>{calls:?}"
    );
    wrap_plugins(&node, &["bridge", "firewall", "portmap"], &script);
    node.start_agent();
    let job = Job::service("many", Task::workload(&["hold"])).with("count = 8");
    node.submit(job.bridged().port_with("http", "to = 80"));
    node.await_count("many", 8, "running");
    assert_eq!(read(calls), "()".repeat(3 * 8));
}

#[test]
fn the_line_for_the_bridge_is_named_and_holds_up_only_those_in_it() {
    let node = need!(node(""));
    let (gate, caught) = (node.path("gate"), node.path("caught"));
    let script = format!(
        "while [ \"$CNI_COMMAND\" = ADD -a -e {gate:?} ]; do : >{caught:?}; sleep 0.1; done\nexec $real"
    );
    wrap_plugins(&node, &["bridge"], &script);
    node.start_agent();
    let bridged = |name| Job::service(name, Task::workload(&["hold"])).bridged();
    node.submit(bridged("joined"));
    node.await_status("joined", "running");

    fs::write(&gate, "").unwrap();
    node.submit(bridged("many").with("count = 8"));
    wait_until("a plugin to hang", || caught.exists());
    node.submit(bridged("last"));
    node.await_why("last", &["join the bridge", "CNI plugin"]);
    node.await_metric("taskward_oldest_wait_seconds", &[("reason", "network")], 0.001);

    node.cli(&["restart", "joined"]).success();
    node.await_alloc("joined", "start again", |alloc| alloc.events("Started").len() == 2);
    node.output_of(Job::batch("alone", Task::shell("true")).network("mode = \"none\""));
    node.cli(&["stop", "last"]).success();
    node.await_status("last", "complete");
    node.await_count("many", 8, "pending");

    fs::remove_file(gate).unwrap();
    for alloc in node.await_count("many", 8, "running") {
        assert!(alloc.events("Restarting").is_empty(), "{alloc:#?}");
    }
    for job in ["joined", "many"] {
        node.cli(&["stop", job]).success();
    }
    await_no_trace(&node);
}

#[test]
fn without_the_plugins_a_bridge_is_refused_by_name() {
    let node = need!(Node::start("client { cni_path = \"/nowhere\" }"));
    assert_mentions!(
        node.refusal(Job::batch("web", Task::shell("true")).bridged()),
        "\"loopback\" is not in /nowhere",
        "cni_path"
    );
}

#[test]
fn rules_that_a_firewall_reload_has_removed_are_restored_with_an_event() {
    let node = need!(node(""));
    node.start_agent();
    let bystander = Bystander::start(&node);
    node.submit(web(&node, "web"));
    node.submit(Job::service("other", Task::shell("exec sleep 1000")).bridged().dynamic_ports(2));
    let (address, sender) = (format!("{HOST}:8080"), UdpSocket::bind((HOST, 0)).unwrap());
    assert_eq!(await_answer(&address), "web");
    node.await_status("other", "running");
    let listed = || {
        let mut lines: Vec<_> =
            rules(&node).lines().filter(|line| line.starts_with("-A")).map(String::from).collect();
        lines.sort();
        lines
    };
    let (before, pid) = (listed(), node.puppet("web").pid());
    let shell =
        |script| node.spawn(node.outsider("/bin/sh".as_ref()).args(["-ec", script])).finish().success();
    let notices = || node.alloc("web").events("Task hook message").len();

    // The first reload comes while no agent runs, and a datagram is sent while no rule forwards it.
    let _ = node.end_agent(Signal::SIGKILL);
    shell("printf '*nat\\nCOMMIT\\n*filter\\n:FORWARD DROP\\nCOMMIT\\n' | iptables-restore");
    shell("iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT");
    sender.send_to(b"lost", &address).unwrap();
    assert_eq!(call(&address), None);
    node.start_agent();
    assert_eq!([await_answer(&address), await_datagram(&sender, &address)], ["web", "web"]);
    assert_mentions!(
        node.await_event("web", "Task hook message").display_message,
        "firewall",
        "are restored"
    );
    shell("iptables -F INPUT");
    assert_eq!(listed(), before);

    for damage in ["iptables -t nat -F PREROUTING", "iptables -t nat -F", "iptables -F CNI-FORWARD"] {
        shell(damage);
        wait_until("the rules to return", || listed() == before);
    }
    wait_until("an event for each repair", || notices() == 4);
    assert_eq!(node.puppet("web").pid(), pid);
    bystander.assert_unharmed();
    ["web", "other"].into_iter().for_each(|job| _ = node.cli(&["stop", job]).success());
    await_no_trace(&node);
}

#[test]
fn a_group_joins_the_operators_network_with_its_arguments_and_leaves_it() {
    let node = need!(node(""));
    let (networks, calls) = (node.path("networks"), node.path("calls"));
    fs::create_dir(&networks).unwrap();
    let addresses = serde_json::json!({"type": "host-local", "subnet": "10.77.0.0/24", "dataDir": node.path("addresses"), "routes": [{"dst": "0.0.0.0/0"}]});
    let plugins = serde_json::json!([{"type": "bridge", "bridge": "own0", "isGateway": true, "ipam": addresses}, {"type": "portmap", "capabilities": {"portMappings": true}}]);
    let network = serde_json::json!({"cniVersion": "0.4.0", "name": "own", "plugins": plugins});
    fs::write(networks.join("own.conflist"), format!("\u{feff}{network}")).unwrap();
    wrap_plugins(&node, &["bridge"], &format!("echo $CNI_COMMAND $CNI_ARGS >> {calls:?}; exec $real"));
    node.configure(&format!(
        "{}\nclient {{ cni_config_dir = {networks:?} }}",
        read(node.path("config/test.hcl"))
    ));
    node.start_agent();
    let job = |name: &str| {
        Job::service("web", answering(&node, "web", Driver::Exec))
            .network(&format!("mode = \"cni/{name}\"\ncni {{ args = {{ TEAM = \"ops\" }} }}"))
            .port_with("http", "static = 8080\nto = 80\nhost_network = \"lan\"")
    };
    assert_mentions!(node.refusal(job("other")), "no CNI network \"other\"");
    node.submit(job("own"));
    assert_eq!([await_answer("192.0.2.1:8080"), await_answer("10.77.0.2:80")], ["web"; 2]);
    assert_mentions!(read(&calls), "ADD", "TEAM=ops", "NOMAD_JOB_ID=web");
    node.cli(&["stop", "web"]).success();
    wait_until("its address to be free", || !node.path("addresses/own/10.77.0.2").exists());
}

#[test]
fn the_bridge_has_an_ipv6_subnet_too() {
    let node = need!(node("client { bridge_network_subnet_ipv6 = \"fd00:77::/64\" }"));
    need!(taskward_tests::ipv6());
    node.start_agent();
    node.submit(Job::service("web", Task::workload(&["answer web tcp [::]:80", "hold"])).bridged());
    assert_eq!(await_answer("[fd00:77::2]:80"), "web");
}
