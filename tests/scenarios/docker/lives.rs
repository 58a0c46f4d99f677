//! A container lives and ends as any run does, by the kernel's word.

use std::time::Duration;

use serde_json::json;
use taskward_tests::{
    Driver, Engine, IMAGE, Job, Node, Signal, Task, assert_mentions, mounts_under, need, now, read,
    wait_until,
};

use super::{script, service};
use crate::kernel::limits;

#[test]
fn containers_outlive_agent_and_supervisor_and_an_exit_meanwhile_is_exact() {
    let node = need!(Node::start_with_bpf(""));
    let engine = need!(Engine::start(&node));
    let [stays, exits, killed] = ["stays", "exits", "killed"].map(|name| service(&node, name));
    let pid = stays.pid();
    assert_eq!(node.tasks_cgroup().pids().len(), 3, "a container has a helper in its run");

    node.kill_both();
    let before = now();
    exits.does("say last words").ends("exit 137");
    killed.process().kill();
    let after = now();
    node.start_agent();

    // The very first answer has them, unless the agent has waited its 500 ms for the Engine.
    let was_prompt = now() - after < Duration::from_millis(500);
    let exits = ["exits", "killed"]
        .map(|job| if was_prompt { node.alloc(job) } else { node.await_status(job, "failed") });
    // The Engine would give 137 for both.
    assert_eq!(exits.map(|alloc| alloc.main().exit()), [(137, 0), (137, 9)]);
    assert!((before..after).contains(&node.alloc("exits").main().only("Terminated").time()));
    node.await_metric("taskward_task_exits_total", &[("witness", "slot")], 2.0);
    node.await_output("exits", "last words\n");
    let alloc = node.await_status("stays", "running");
    alloc.main().only("Started").has("pid", pid);
    wait_until("the ended containers to be removed", || {
        engine.containers() == [format!("main-{}", alloc.id)]
    });
}

#[test]
fn without_bpf_the_engine_tells_an_exit_that_nobody_saw() {
    let node = need!(Node::start("taskward { bpf = \"off\" }"));
    let _engine = need!(Engine::start(&node));
    let puppet = service(&node, "web");
    node.kill_both();
    let pid = puppet.pid();
    puppet.ends("exit 42");
    wait_until("it to be reaped", || read(format!("/proc/{pid}/stat")).is_empty());
    node.start_agent();
    assert_eq!(node.await_status("web", "failed").main().exit(), (42, 0));
    node.await_metric("taskward_task_exits_total", &[("witness", "engine")], 1.0);
}

#[test]
fn a_stop_sends_the_jobs_signal_or_the_images_and_then_kills() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    engine.docker(&["create", "--name", "model", "--stop-signal", "SIGQUIT", IMAGE, "true"]);
    engine.docker(&["commit", "model", "test/quits:1"]);
    let traps = "for s in HUP:1 INT:2 QUIT:3 TERM:15; do trap \"echo $${s%:*}; [ $s = HUP:1 ] || exit $${s#*:}\" $${s%:*}; done; echo up; while :; do sleep 1 & wait; done";
    let quits = Task::image("test/quits:1").with_config(&format!("args = [\"sh\", \"-c\", {traps:?}]"));
    for (name, task, exit) in [
        ("default", script(traps), (15, 0)),
        ("images", quits.clone(), (3, 0)),
        ("jobs", quits.with("kill_signal = \"SIGINT\""), (2, 0)),
        ("stubborn", script("echo up; exec sleep 100").with("kill_timeout = \"200ms\""), (137, 9)),
    ] {
        node.submit(Job::service(name, task));
        node.await_output(name, "up\n");
        if name == "default" {
            node.cli(&["signal", name, "-s", "HUP"]).success();
            node.await_output(name, "up\nHUP\n");
        }
        node.cli(&["stop", name]).success();
        assert_eq!(node.await_status(name, "complete").main().exit(), exit, "{name}");
    }
}

#[test]
fn a_start_that_fails_says_why_and_restarts_keep_their_output_in_order() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    node.submit(
        Job::batch("missing", Task::command("no-such-program", &[]).by(Driver::Docker))
            .restart(2, "10ms", "10m", "fail"),
    );
    let alloc = node.await_status("missing", "failed");
    assert_mentions!(alloc.main().only("Driver Failure").display_message, "no-such-program");

    let counts = script("echo x >> /local/runs; n=$(wc -l < /local/runs); echo run $n; exit $((n < 4))");
    assert_eq!(
        node.output_of(Job::batch("counts", counts).restart(5, "1ms", "10m", "fail")),
        "run 1\nrun 2\nrun 3\nrun 4\n"
    );
    wait_until("all to be removed", || {
        engine.containers().is_empty() && mounts_under(&node.data_dir().join("run")).len() == 1
    });
    wait_until("their cgroups to go", || node.tasks_cgroup().groups().is_empty());
}

#[test]
fn a_containers_limits_hold() {
    let node = need!(Node::start_with_bpf("taskward { pids_limit = 6 }"));
    let _engine = need!(Engine::start(&node));
    limits::memory_is_limited(&node, Driver::Docker);
    limits::out_of_memory_is_told_from_any_other_sigkill(&node, Driver::Docker, true);
    need!(limits::cores_are_exclusive(&node, Driver::Docker));
    node.submit(Job::service("few", node.puppet_task("few").on(Driver::Docker, &node)));
    assert_eq!((0..10).take_while(|_| node.puppet("few").ask("child hold") != "EAGAIN").count(), 5);
}

#[test]
fn only_our_own_containers_are_ever_removed() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start_with(&node, json!({})));
    let other = need!(node.neighbour());
    other.configure(&format!(
        "taskward {{ http = false }}\nplugin \"docker\" {{ config {{ endpoint = \"unix://{}\" }} }}",
        node.path("docker.sock").display()
    ));
    other.start_agent();
    service(&other, "others");
    engine.docker(&[
        "create",
        "--name",
        "a-strangers",
        "--label",
        "com.hashicorp.nomad.alloc_id=1",
        IMAGE,
        "true",
    ]);
    let foreign = engine.containers();

    // Its end is stored while the Engine is away, and the agent is gone before it returns.
    let puppet = service(&node, "left");
    engine.process().signal(Signal::SIGSTOP);
    puppet.does("say last words").ends("exit 1");
    node.await_status("left", "failed");
    let _ = node.end_agent(Signal::SIGKILL);
    engine.process().signal(Signal::SIGCONT);
    assert_eq!(engine.containers().len(), 3);
    node.start_agent();
    wait_until("the leftover to go", || engine.containers() == foreign);
    node.await_output("left", "last words\n");

    let process = service(&node, "torn-down").process();
    node.cli(&["teardown"]).success();
    assert!(!process.is_alive());
    assert_eq!(engine.containers(), foreign);
    other.await_status("others", "running");
}
