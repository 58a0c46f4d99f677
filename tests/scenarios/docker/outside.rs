//! Containers whose cgroups the Engine chooses, outside our tree.

use serde_json::json;
use taskward_tests::{Driver, Engine, Job, Missing, Node, need, read};

use super::{ports, script, service};
use crate::kernel::limits;

fn is_watched_as_any_run(node: &Node, engine: &Engine<'_>, place: &str) {
    let [exits, killed, stopped, torn_down] =
        ["exits", "killed", "stopped", "torn-down"].map(|name| service(node, name));
    let cgroups = read(format!("/proc/{}/cgroup", exits.pid()));
    assert!(cgroups.lines().any(|line| line.starts_with("0::") && line.contains(place)), "{cgroups}");

    node.kill_both();
    exits.ends("exit 137");
    killed.process().kill();
    node.start_agent();
    assert_eq!(
        ["exits", "killed"].map(|job| node.await_status(job, "failed").main().exit()),
        [(137, 0), (137, 9)]
    );
    stopped.does("occupy 20");
    assert!(node.usage("stopped")["MemoryStats"]["RSS"].as_u64() > Some(20 << 20));
    node.cli(&["stop", "stopped"]).success();
    assert_eq!(node.await_status("stopped", "complete").main().exit(), (137, 9));

    ports::is_guarded_on_the_hosts_network(node);
    limits::out_of_memory_is_told_from_any_other_sigkill(node, Driver::Docker, true);

    let process = torn_down.process();
    node.cli(&["teardown"]).success();
    assert!(!process.is_alive() && engine.containers().is_empty());
}

#[test]
fn a_parent_that_v1_cannot_have_still_gives_limits_and_watched_containers() {
    let node = need!(Node::new());
    let engine = need!(Engine::start(&node));
    node.configure(&format!("taskward {{ cgroup_parent = \"{}/runs/tasks\" }}", node.name()));
    node.start_agent();
    need!(node.bpf());
    limits::memory_is_limited(&node, Driver::RawExec);
    let is_hybrid = read("/proc/self/cgroup").lines().count() > 1;
    is_watched_as_any_run(&node, &engine, if is_hybrid { "/host/containers/" } else { "/runs/tasks/" });
}

/// systemd puts them among its own, so only a machine of the test's may run it.
#[test]
#[ignore = "`cargo xtask vm --only docker` runs it, in a guest with systemd"]
fn an_engine_that_leaves_cgroups_to_systemd_has_its_containers_watched() {
    need!(taskward_tests::is_guest().then_some(()).ok_or(Missing("a guest of `cargo xtask vm`")));
    for (driver, parent, place) in
        [("systemd", "", "/system.slice/docker-"), ("cgroupfs", "/docker", "/runs/")]
    {
        let node = need!(Node::start_with_bpf(
            "taskward { host_cgroup = \"/\" }\nplugin \"docker\" { config { allow_privileged = true } }"
        ));
        let settings = json!({
            "exec-opts": [format!("native.cgroupdriver={driver}")], "cgroup-parent": parent, "storage-driver": "vfs",
            "bridge": "none", "iptables": false, "ip-forward": false, "ip-masq": false,
        });
        let engine = need!(Engine::start_with(&node, settings));
        // It takes an Engine that has every capability itself, which one in a container may not.
        node.output_of(Job::batch(
            "privileged",
            script("mount -t tmpfs none /local").with_config("privileged = true"),
        ));
        is_watched_as_any_run(&node, &engine, place);
    }
}
