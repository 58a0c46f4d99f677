//! A container's death has the same diagnosis as any other task's.

use taskward_tests::{Driver, Engine, Job, Node, Task, assert_mentions, need};

use super::{script, service};
use crate::kernel::failed_binds::end_after;
use crate::kernel::{deaths, oom_kills};

#[test]
fn signals_crashes_and_oom_kills_are_explained() {
    let node = need!(Node::start_with_bpf(""));
    let _engine = need!(Engine::start_with(&node, serde_json::json!({"bridge": "none"})));
    deaths::every_way_of_killing_names_the_sender(&node, Driver::Docker);
    deaths::a_handled_signal_is_blamed_only_if_it_led_to_the_exit(&node, Driver::Docker);
    deaths::a_crash_is_explained(&node, Driver::Docker);
    deaths::our_own_stops_say_so(&node, Driver::Docker);
    oom_kills::each_kill_is_reported_once(&node, Driver::Docker);
}

#[test]
fn docker_kill_and_docker_pause_are_named() {
    let node = need!(Node::start_with_bpf(""));
    let engine = need!(Engine::start(&node));
    service(&node, "web");
    let container = format!("main-{}", node.alloc("web").id);
    engine.docker(&["pause", &container]);
    node.await_why("web", &["it is frozen", "docker unpause"]);
    engine.docker(&["unpause", &container]);
    engine.docker(&["kill", &container]);
    assert_mentions!(
        node.await_end("web").has("cause", "signal").display_message,
        "Killed by SIGKILL from",
        "`docker kill`"
    );
}

#[test]
fn a_paused_container_can_be_stopped_and_torn_down() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    for name in ["stopped", "torn-down"] {
        service(&node, name);
        engine.docker(&["pause", &format!("main-{}", node.alloc(name).id)]);
    }
    node.cli(&["stop", "stopped"]).success();
    node.cli(&["teardown"]).success();
    assert_eq!(engine.containers(), [""; 0]);
}

#[test]
fn a_bad_script_a_daemon_and_a_wrong_address_are_named() {
    let node = need!(Node::start_with_bpf(""));
    let _engine = need!(Engine::start(&node));
    let runs = |text| {
        Task::command("/local/run", &[]).by(Driver::Docker).template("local/run", text, "perms = \"755\"")
    };
    assert_mentions!(end_after(&node, "crlf", runs("#!/bin/sh\r\ntrue\r\n")), "CRLF");
    assert_mentions!(
        end_after(&node, "absent", runs("#!/bin/bash\ntrue\n")),
        "interpreter \"/bin/bash\" is missing"
    );
    assert_eq!(end_after(&node, "fails", runs("#!/bin/sh\nexit 1\n")), "Exit Code: 1");

    node.submit(Job::service("daemon", script("sleep 1000 & sleep 0.2")));
    assert_mentions!(node.await_end("daemon").display_message, "It left \"sleep\" running", "daemonised");

    let far = Task::workload(&["bind tcp 192.0.2.77:8003"]).on(Driver::Docker, &node);
    assert_mentions!(end_after(&node, "far", far), "8003/tcp on 192.0.2.77", "a network of its own");

    let task = node.puppet_task("inner").on(Driver::Docker, &node).with_config("ports = [\"http\"]");
    node.submit(
        Job::service("inner", task.with("kill_timeout = \"1s\"")).port_with("http", "static = 8001\nto = 80"),
    );
    node.puppet("inner").does("serve tcp 127.0.0.1:80");
    node.await_lease(8001, "unserved");
    node.await_why("inner", &["listens only on 127.0.0.1:80 in its own network"]);
}
