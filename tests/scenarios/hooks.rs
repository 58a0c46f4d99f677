//! The order of a group's tasks: `lifecycle` and `leader`.

use taskward_tests::{Job, Node, Signal, Task, assert_mentions, need, read};

fn noting(node: &Node, name: &str) -> Task {
    Task::workload(&[&node.append_step("ran", name)]).named(name)
}

#[test]
fn prestart_main_poststart_and_poststop_tasks_run_in_that_order_and_once() {
    let node = need!(Node::start(""));
    let job = Job::batch("staged", node.puppet_task("main"))
        .with(node.puppet_task("prepare").named("prepare").hook("prestart"))
        .with(noting(&node, "announce").hook("poststart"))
        .with(noting(&node, "tidy").hook("poststop"));
    node.submit(job);

    let prepare = node.puppet("prepare");
    prepare.process();
    node.await_why("staged", &["prepare"]);
    assert_eq!(node.tasks_cgroup().pids(), [prepare.pid()]);
    assert_eq!(node.alloc("staged").main().state, "pending");
    prepare.ends("exit 0");

    let alloc = node.await_alloc("staged", "announce", |it| it.task_states["announce"].state == "dead");
    assert_eq!((alloc.client_status.as_str(), read(node.path("ran")).as_str()), ("running", "announce\n"));
    node.puppet("main").ends("exit 0");

    let alloc = node.await_status("staged", "complete");
    assert_eq!(read(node.path("ran")), "announce\ntidy\n");
    let starts =
        ["prepare", "main", "announce", "tidy"].map(|it| alloc.task_states[it].only("Started").time());
    assert!(starts.is_sorted(), "{alloc:#?}");
}

#[test]
fn a_services_prestart_task_is_not_repeated_when_the_main_task_or_the_agent_restarts() {
    let node = need!(Node::start(""));
    let job = Job::service("web", node.puppet_task("web")).restart(3, "10ms", "10m", "fail");
    node.submit(job.with(noting(&node, "prepare").hook("prestart")));
    let web = node.puppet("web");
    web.ends("exit 1");
    web.process();

    node.kill_both();
    node.start_agent();
    node.run_short_job("errand");

    assert_eq!(read(node.path("ran")), "prepare\n");
    assert_eq!(node.await_status("web", "running").main().restarts, 1);
}

#[test]
fn a_failed_prestart_task_fails_the_allocation_and_the_main_task_never_runs() {
    let node = need!(Node::start(""));
    let prepare = Task::workload(&["exit 73"]).named("prepare").hook("prestart");

    node.cli(&["run", &node.job_file(Job::batch("staged", noting(&node, "main")).with(prepare))]).failure();

    let alloc = node.await_alloc("staged", "give up", |alloc| alloc.main().state == "dead");
    assert_eq!(alloc.client_status, "failed");
    assert!(alloc.main().all("Started").is_empty() && !node.path("ran").exists(), "{alloc:#?}");
    assert_mentions!(node.why("staged"), "prepare", 73);
}

#[test]
fn a_poststop_task_runs_after_a_failure_too() {
    let node = need!(Node::start(""));

    node.submit(Job::batch("bad", Task::workload(&["exit 1"])).with(noting(&node, "tidy").hook("poststop")));

    let alloc =
        node.await_alloc("bad", "tidy up", |it| it.has_ended() && it.task_states["tidy"].state == "dead");
    assert_eq!((alloc.client_status.as_str(), alloc.task_states["tidy"].exit()), ("failed", (0, 0)));
    assert_eq!(read(node.path("ran")), "tidy\n");
}

#[test]
fn a_sidecar_is_restarted_even_after_success_and_stopped_when_the_main_tasks_end() {
    let node = need!(Node::start(""));
    for hook in ["prestart", "poststart"] {
        let job = Job::batch(hook, node.puppet_task("main")).restart(1, "10ms", "10m", "fail");
        node.submit(job.with(node.puppet_task("proxy").named("proxy").sidecar(hook)));
        let (main, proxy) = (node.puppet("main"), node.puppet("proxy"));
        main.process();

        proxy.ends("exit 0");
        let second = proxy.process();
        main.ends("exit 0");

        let alloc = node.await_status(hook, "complete");
        let sidecar = &alloc.task_states["proxy"];
        sidecar.only("Main Tasks Dead");
        assert_eq!((sidecar.restarts, sidecar.failed, second.is_alive()), (1, false, false), "{hook}");
    }
}

#[test]
fn the_end_of_the_leader_stops_the_other_tasks() {
    let node = need!(Node::start(""));
    let job = Job::batch("led", node.puppet_task("main").with("leader = true"));
    node.submit(job.with(node.puppet_task("follower").named("follower")));
    let follower = node.puppet("follower").process();

    node.puppet("main").ends("exit 0");

    let alloc = node.await_status("led", "complete");
    alloc.task_states["follower"].only("Leader Task Dead");
    assert!(!follower.is_alive() && !alloc.task_states["follower"].failed);
}

/// Stops a group of every kind of task, with `between` done while each of them lingers.
fn stops_in_order(node: &Node, between: impl Fn()) {
    let order = ["leader", "follower", "proxy"];
    let [leader, follower, proxy] = order.map(|name| node.lingering_task(name).named(name));
    let job =
        Job::service("web", proxy.sidecar("prestart")).with(follower).with(leader.with("leader = true"));
    node.submit(job.with(noting(node, "tidy").hook("poststop")));
    let processes = order.map(|name| node.puppet(name).process());

    node.cli(&["stop", "web", "--detach"]).success();

    for (turn, name) in order.into_iter().enumerate() {
        node.puppet(name).does("await-signal SIGTERM");
        between();
        node.run_short_job(&format!("errand-{turn}"));
        assert!(processes[turn + 1..].iter().all(|later| !later.has_pending(Signal::SIGTERM)), "with {name}");
        assert!(!node.path("ran").exists(), "the poststop task ran beside {name}");
        node.puppet(name).ends("exit 0");
    }
    node.await_status("web", "complete");
    assert_eq!(read(node.path("ran")), "tidy\n");
}

#[test]
fn a_stop_takes_the_leader_then_the_others_then_the_sidecars_and_then_runs_poststop() {
    stops_in_order(&need!(Node::start("")), || ());
}

#[test]
fn the_order_of_a_stop_holds_when_the_agent_is_killed_at_each_step() {
    let node = need!(Node::start(""));
    stops_in_order(&node, || {
        let _ = node.end_agent(Signal::SIGKILL);
        node.start_agent();
    });
}

#[test]
fn a_poststop_task_that_does_not_end_is_a_named_wait_with_a_way_out() {
    let node = need!(Node::start(""));
    node.submit(
        Job::batch("work", Task::workload(&["exit 0"]))
            .with(Task::workload(&["hold"]).named("after").hook("poststop")),
    );

    node.await_why("work", &["poststop task does", "taskward signal"]);

    node.await_metric("taskward_oldest_wait_seconds", &[("reason", "poststop")], f64::MIN_POSITIVE);
    node.cli(&["signal", "-s", "SIGKILL", "work", "after"]).success();
    node.await_status("work", "failed");
}
