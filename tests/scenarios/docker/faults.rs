//! An Engine that is frozen, restarted or absent holds up only what needs it.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::json;
use taskward_tests::{
    Alloc, Driver, Engine, Job, Missing, Node, Signal, Task, need, read, scaled_timeout, wait_until,
    write_executable,
};

use super::{script, service};

fn await_health(node: &Node, healthy: bool) {
    wait_until("the driver's health", || {
        node.metric("taskward_docker_healthy", &[]) == f64::from(u8::from(healthy))
    });
}

#[test]
fn a_frozen_engine_changes_no_status_and_delays_no_other_task() {
    let node = need!(Node::start_with_bpf(""));
    let engine = need!(Engine::start(&node));
    let [stays, exits, stopped] = ["stays", "exits", "stopped"].map(|name| service(&node, name));
    let (pid, stopped) = (stays.pid(), stopped.process());
    await_health(&node, true);

    engine.process().signal(Signal::SIGSTOP);
    await_health(&node, false);
    node.kill_both();
    node.start_agent();
    assert!(
        node.all_allocs()
            .iter()
            .all(|alloc| alloc.client_status == "running" && alloc.main().state == "running")
    );
    node.run_short_job("other");
    stays.does("say meanwhile");
    assert!(node.usage("stays")["MemoryStats"]["Usage"].as_u64() > Some(0));

    exits.ends("exit 5");
    assert_eq!(node.await_status("exits", "failed").main().exit(), (5, 0));
    let began = Instant::now();
    node.cli(&["stop", "stopped"]).success();
    assert!(began.elapsed() < scaled_timeout(Duration::from_secs(1 + 5)) && !stopped.is_alive());

    for name in ["waits", "called-off"] {
        node.submit(Job::batch(
            name,
            Task::shell(&format!("echo {name} >> {}", node.path("shared/ran").display()))
                .on(Driver::Docker, &node),
        ));
        node.await_why(name, &["waiting for the Docker Engine", "does not answer"]);
    }
    assert!(node.metric("taskward_oldest_wait_seconds", &[("reason", "engine")]) > 0.0);
    node.cli(&["stop", "called-off"]).success();

    engine.process().signal(Signal::SIGCONT);
    await_health(&node, true);
    node.await_status("waits", "complete");
    assert_eq!(read(node.path("shared/ran")), "waits\n");
    node.await_output("stays", "meanwhile\n");
    let alloc = node.await_status("stays", "running");
    alloc.main().only("Started").has("pid", pid);
    wait_until("the ended containers to go", || engine.containers() == [format!("main-{}", alloc.id)]);
}

#[test]
fn a_task_waits_for_an_absent_engine_and_runs_on_through_its_restart() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    engine.end(Signal::SIGTERM);
    node.submit(Job::service("web", node.puppet_task("web").on(Driver::Docker, &node)));
    node.await_why("web", &["waiting for the Docker Engine", "no socket at"]);
    engine.resume();
    node.await_status("web", "running");

    let pid = node.puppet("web").pid();
    engine.end(Signal::SIGKILL);
    await_health(&node, false);
    node.kill_both();
    node.start_agent();
    assert_eq!(node.alloc("web").client_status, "running");
    engine.resume();
    await_health(&node, true);
    node.puppet("web").does("say after");
    node.await_output("web", "after\n");
    node.await_status("web", "running").main().only("Started").has("pid", pid);
}

#[test]
fn a_job_that_is_constrained_to_the_driver_is_placed_when_the_engine_returns() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    node.submit(Job::service("web", node.puppet_task("web").on(Driver::Docker, &node)));
    node.await_status("web", "running");
    engine.end(Signal::SIGKILL);
    node.kill_both();
    node.start_agent();

    let constraint = "constraint {\nattribute = \"${attr.driver.docker.version}\"\noperator = \"is_set\"\n}";
    node.submit(Job::service("helper", Task::workload(&["hold"])).with(constraint));
    node.await_why("helper", &["attr.driver.docker.version"]);
    engine.resume();
    node.await_status("helper", "running");
}

#[test]
fn an_engine_that_stops_its_containers_as_it_ends_costs_each_one_restart() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start_with(&node, json!({})));
    let task = script("trap 'exit 7' TERM; echo up; while :; do sleep 1 & wait; done");
    node.submit(Job::service("web", task).restart(1, "10ms", "10m", "fail"));
    node.await_output("web", "up\n");
    engine.end(Signal::SIGTERM);
    node.await_why("web", &["waiting for the Docker Engine"]);
    engine.resume();
    node.await_output("web", "up\nup\n");
    let alloc = node.await_status("web", "running");
    assert_eq!((alloc.main().exit(), alloc.main().restarts), ((7, 0), 1));
}

/// An Engine whose starts each add a byte to the node's file `waiting`, and hang until its file `gate` exists.
/// Its kills hang while the file `deaf` exists.
fn gated_engine(node: &Node) -> Result<Engine<'_>, Missing> {
    let (runtime, gate, waiting) = (node.path("runtime"), node.path("gate"), node.path("waiting"));
    let wrapper = format!(
        "#!/bin/sh\ncase \" $* \" in *' create '*) echo >>{}; until [ -e {} ]; do sleep 0.05; done;;\n\
         *' kill '*) while [ -e {} ]; do sleep 0.05; done;; esac\nexec runc \"$@\"\n",
        waiting.display(),
        gate.display(),
        node.path("deaf").display()
    );
    write_executable(&runtime, &wrapper);
    Engine::start_with(node, json!({"runtimes": {"gated": {"path": runtime}}, "default-runtime": "gated"}))
}

#[test]
fn a_start_that_hangs_in_the_engine_is_neither_doubled_by_our_death_nor_holds_up_a_stop() {
    let node = need!(Node::start(""));
    let engine = need!(gated_engine(&node));
    let (ran, gate, waiting) = (node.path("shared/ran"), node.path("gate"), node.path("waiting"));
    for name in ["kept", "called-off"] {
        let task = Task::shell(&format!("echo {name} >> {}; exec sleep 1000", ran.display()));
        node.submit(Job::service(name, task.on(Driver::Docker, &node).with("kill_timeout = \"1s\"")));
    }
    wait_until("both starts to hang", || read(&waiting).len() == 2);

    node.kill_both();
    node.start_agent();
    node.cli(&["stop", "called-off"]).success();
    assert_eq!(node.alloc("called-off").client_status, "complete");
    fs::write(&gate, "").unwrap();

    let kept = node.await_status("kept", "running");
    wait_until("the late container to go", || engine.containers() == [format!("main-{}", kept.id)]);
    wait_until("only one task to be left", || node.tasks_cgroup().pids().len() == 1);
    wait_until("its line", || read(&ran).contains("kept"));
    assert_eq!((read(&ran).matches("kept").count(), node.alloc("kept").main().restarts), (1, 0));
    wait_until("the other's cgroup to go", || node.tasks_cgroup().children().len() == 1);
}

/// Stops job `late` while a gated Engine holds its start, and returns when the stop has run out.
fn stop_a_hung_start(node: &Node, meanwhile: impl FnOnce()) {
    let ran = node.path("shared/ran");
    let task = Task::shell(&format!("echo ran > {}; exec sleep 1000", ran.display()));
    node.submit(Job::service("late", task.on(Driver::Docker, node).with("kill_timeout = \"1s\"")));
    wait_until("its start to hang", || !read(node.path("waiting")).is_empty());
    let run = node.tasks_cgroup().children()[0].child(&node.alloc("late").id).child("main.1");

    node.cli(&["stop", "--detach", "late"]).success();
    wait_until("the supervisor to have the stop", || !run.record()["kill_at"].is_null());
    meanwhile();
    wait_until("the supervisor to give up on it", || run.record()["settled"] == true);
}

/// Has a gated Engine start the container of job `late` after its stop has run out. It leaves the agent dead.
fn start_too_late(node: &Node) {
    stop_a_hung_start(node, || _ = node.end_agent(Signal::SIGKILL));
    fs::write(node.path("gate"), "").expect("open the gate");
    wait_until("it to run", || !read(node.path("shared/ran")).is_empty());
}

#[test]
fn a_stop_waits_for_an_engine_that_is_only_slow() {
    // Alone, since a stop gives the Engine only 4 s to answer.
    let node = need!(Node::alone());
    node.start_agent();
    let _engine = need!(gated_engine(&node));
    stop_a_hung_start(&node, || {});
    // The delay is the fault: longer than an exit that is known would wait.
    std::thread::sleep(Duration::from_millis(2100));
    fs::write(node.path("gate"), "").unwrap();

    assert_eq!(node.await_alloc("late", "end", Alloc::has_ended).main().exit(), (137, 0));
    assert_eq!(node.tasks_cgroup().pids(), [0; 0]);
}

#[test]
fn a_container_that_starts_after_its_kill_timeout_is_dead_before_its_task_is() {
    // Alone, since a stop gives the Engine only 4 s to answer.
    let node = need!(Node::alone());
    node.start_agent();
    let _engine = need!(gated_engine(&node));
    start_too_late(&node);

    node.start_agent();
    assert_eq!(node.await_alloc("late", "end", Alloc::has_ended).main().exit(), (137, 0));
    assert_eq!(node.tasks_cgroup().pids(), [0; 0]);
}

#[test]
fn an_engine_that_hangs_in_killing_a_late_container_holds_up_no_stop() {
    let node = need!(Node::start(""));
    let engine = need!(gated_engine(&node));
    start_too_late(&node);
    fs::write(node.path("deaf"), "").unwrap();

    node.start_agent();
    let began = Instant::now();
    node.await_alloc("late", "end", Alloc::has_ended);
    assert!(began.elapsed() < scaled_timeout(Duration::from_secs(1 + 5)));
    fs::remove_file(node.path("deaf")).unwrap();
    wait_until("the container to go", || engine.containers().is_empty());
}
