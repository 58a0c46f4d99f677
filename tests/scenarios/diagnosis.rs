//! What `why` says of a start that fails, of a task that is sick, and of the node.

use serde_json::Value;
use taskward_tests::{
    Driver, Job, Node, Signal, Task, add_address, assert_mentions, fill, need, program, wait_until,
    write_executable,
};

fn checked(provider: &str) -> String {
    let check = "check {\nname = \"alive\"\ntype = \"tcp\"\ninterval = \"1s\"\ntimeout = \"1s\"\n}";
    format!("service {{\nname = \"web\"\nprovider = {provider:?}\nport = \"p8001\"\n{check}\n}}")
}

/// A node whose leases are on an address other than loopback.
fn start_on_an_interface(node: &Node) {
    add_address([10, 9, 0, 2].into());
    node.configure("client {\nhost_network \"lan\" { cidr = \"10.9.0.2/32\" }\n}");
    node.start_agent();
}

#[test]
fn a_start_that_fails_names_the_flaw_in_the_program() {
    let node = need!(Node::start(""));
    let cases = [
        ("crlf", "#!/bin/sh\r\ntrue\r\n", "CRLF"),
        ("env-crlf", "#!/usr/bin/env sh\r\ntrue\r\n", "CRLF"),
        (
            "env-absent",
            "#!/usr/bin/env node99\n",
            "its interpreter \"node99\" is missing from the task's PATH",
        ),
        ("marked", "\u{feff}#!/bin/sh\ntrue\n", "byte order mark"),
        ("absent", "#!/opt/ruby -w\n", "its interpreter \"/opt/ruby\" is missing"),
        ("bare", "true\n", "does not start with a `#!` line"),
    ];
    for (driver, (name, text, flaw)) in
        [Driver::RawExec, Driver::Exec].into_iter().flat_map(|it| cases.map(|case| (it, case)))
    {
        let (path, job) = (node.path(&format!("shared/{name}")), format!("{name}-{driver}"));
        write_executable(&path, text);
        node.submit(Job::batch(&job, Task::command(&path.to_string_lossy(), &[]).on(driver, &node)));
        let kind = if name.starts_with("env") { "Terminated" } else { "Driver Failure" };
        assert_mentions!(node.await_event(&job, kind).display_message, flaw);
    }

    write_executable(node.path("shared/lacks"), "#!/usr/bin/env sh \nexit 127\n");
    node.submit(Job::batch("lacks", Task::command(&node.path("shared/lacks").to_string_lossy(), &[])));
    assert_eq!(node.await_end("lacks").display_message, "Exit Code: 127");

    write_executable(node.path("tool"), "#!/bin/sh\n");
    for (name, is_on_host) in [("tool", true), ("typo", false)] {
        node.submit(Job::batch(
            name,
            Task::command(&node.path(name).to_string_lossy(), &[]).by(Driver::Exec),
        ));
        let message = node.await_event(name, "Driver Failure").display_message;
        assert_eq!(
            message.contains("the host has that file, but an `exec` task cannot see it"),
            is_on_host,
            "{message}"
        );
    }
}

#[test]
fn only_a_service_that_leaves_children_is_told_that_it_has_daemonised() {
    let node = need!(Node::start(""));
    for driver in [Driver::RawExec, Driver::Exec] {
        for (kind, script, is_told) in
            [("service", "sleep 1000 &", true), ("service", "true", false), ("batch", "sleep 1000 &", false)]
        {
            let name = format!("{driver}-{kind}-{is_told}");
            node.submit(Job::new(kind, &name, Task::shell(script).by(driver)));
            assert_eq!(
                node.await_end(&name).display_message.contains("probably daemonised"),
                is_told,
                "{name}"
            );
        }
    }
}

#[test]
fn a_failed_run_and_why_show_the_last_output_and_no_event_does() {
    let node = need!(Node::start(""));
    let job = Job::batch("report", Task::shell("seq 1 50; printf 'no such\\ttable\\033[2J\\n' >&2; exit 3"));
    for text in
        [node.cli(&["run", &node.job_file(job)]).failure(), node.why("report"), node.cli(&["why"]).success()]
    {
        assert_mentions!(text, "Exit Code: 3", "| 41\n", "| 50\n", "| no such    table\u{fffd}[2J");
        assert!(!text.contains("| 40\n"), "{text}");
    }
    assert!(!node.cli(&["status", "--json"]).success().contains("no such"));
    assert!(!node.http("GET", "/").1.contains("no such"));
}

#[test]
fn a_failing_check_shows_everywhere_beside_where_the_task_listens() {
    let node = need!(Node::start(""));
    node.submit(Job::service("web", node.puppet_task("web")).ports(&[8001]).with(checked("nomad")));
    let task = node.puppet("web");
    task.does("serve tcp 0.0.0.0:8000");
    let diagnosis = [
        "check \"alive\" is failing: Connection refused",
        "the check asks 127.0.0.1:8001, but the task listens on 0.0.0.0:8000",
    ];
    node.await_why("web", &diagnosis);
    for text in [
        node.cli(&["status"]).success(),
        node.cli(&["status", "web"]).success(),
        node.cli(&["why"]).success(),
    ] {
        assert_mentions!(text, diagnosis[0], diagnosis[1], " ago)");
    }
    assert_mentions!(node.http("GET", "/").1, "Needs attention", diagnosis[1]);
    assert_eq!(node.metric("taskward_job_failing_checks", &[("job_id", "web")]), 1.0);

    let since = || node.json::<Value>(&["why", "web", "--json"])["Tasks"][0]["Problems"][0]["Since"].as_i64();
    let first = since().unwrap();
    let _ = node.end_agent(Signal::SIGKILL);
    node.start_agent();
    assert_eq!(taskward_tests::wait_for("the check's result", since), first);
    assert_mentions!(node.await_event("web", "Check Failing").display_message, diagnosis[1]);

    task.does("serve tcp 127.0.0.1:8001");
    wait_until("the check to pass", || since().is_none());
    assert_eq!(node.metric("taskward_job_failing_checks", &[("job_id", "web")]), 0.0);
}

#[test]
fn a_lease_whose_address_is_not_served_is_not_called_bound() {
    let node = need!(Node::new());
    start_on_an_interface(&node);
    node.submit(
        Job::service("lo", node.puppet_task("lo")).port_with("http", "static = 8099\nhost_network = \"lan\""),
    );
    node.puppet("lo").does("serve tcp 127.0.0.1:8099");
    node.await_lease(8099, "unserved");
    assert_mentions!(node.cli(&["ports"]).success(), "10.9.0.2:8099", "on 127.0.0.1:8099");
    assert_mentions!(
        node.why("lo"),
        "leased at 10.9.0.2:8099, which is not served",
        "listens only on 127.0.0.1:8099"
    );
    node.puppet("lo").does("serve tcp 10.9.0.2:8099");
    node.await_lease(8099, "bound");
    assert!(!node.why("lo").contains("not served"));
}

#[test]
fn in_a_bridge_the_tasks_own_sockets_are_examined() {
    let node = need!(Node::start_with_bpf(""));
    need!(program("portmap").and(program("iptables")));
    let rival = node.puppet_task("rival").named("rival");
    let job =
        Job::service("web", node.puppet_task("web")).bridged().port_with("p8001", "static = 8001\nto = 80");
    node.submit(job.with(rival).with(checked("nomad")));
    let pid = node.puppet("web").does("serve tcp 127.0.0.1:80").pid();
    node.await_why(
        "web",
        &["which is forwarded to its port 80, but the task listens on 127.0.0.1:80 in its own network"],
    );
    node.await_lease(8001, "unserved");
    node.puppet("rival").cannot("bind tcp 0.0.0.0:80").ends("exit 1");
    node.await_why(
        "web",
        &[&format!("failed to bind port 80/tcp on 0.0.0.0, which is held by \"workload\" (pid {pid})")],
    );
}

#[test]
fn a_deployment_that_waits_for_an_absent_consul_says_so() {
    let node = need!(Node::start(""));
    node.submit(
        Job::service("web", node.puppet_task("web"))
            .default_policies()
            .ports(&[8001])
            .with(checked("consul")),
    );
    node.await_why("web", &["the deployment of version 0 is waiting for Consul", "Consul cannot be reached"]);
    assert_mentions!(
        node.await_event("web", "Task hook message").display_message,
        "Its checks wait for Consul"
    );
}

#[test]
fn why_alone_lists_what_needs_attention_and_nothing_else() {
    let node = need!(Node::new());
    need!(node.use_small_disk());
    node.start_agent();
    need!(node.bpf());
    node.service("fine", &[]);
    node.run_short_job("done");
    node.submit(Job::batch("mended", Task::shell("exit 1")));
    node.await_status("mended", "failed");
    node.submit(Job::batch("mended", Task::shell("exit 0")));
    node.await_alloc("mended", "succeed", |alloc| alloc.client_status == "complete");
    assert_eq!(node.cli(&["why"]).success(), "Nothing needs attention.\n");

    node.submit(Job::service("loops", Task::shell("exit 7")).restart(1, "1h", "24h", "fail"));
    node.submit(Job::service("huge", Task::shell("true").with("resources { memory = 100000000 }")));
    node.submit(Job::service("undeployed", Task::shell("exit 8")).update("progress_deadline = \"0s\""));
    node.await_why("undeployed", &["version 0 failed", "will not be replaced"]);
    assert_eq!(node.why("undeployed").to_lowercase().matches("submit ").count(), 1, "one piece of advice");
    node.await_why("loops", &["restarting in"]);
    node.service("hog", &[]);
    let hog = node.alloc("hog");
    fill(&node.alloc_dir(&hog).join("main/local/heap"));
    let holder = format!("{} (hog.group[0]) holds the most", &hog.id[..8]);
    let text = node.cli(&["why"]).success();
    assert_mentions!(
        text,
        "loops.group[0]",
        "Exit Code: 7",
        "Job \"huge\"",
        "cannot be placed",
        "Job \"undeployed\"",
        holder
    );
    assert!(!["fine.group", "done.group", "mended.group"].iter().any(|name| text.contains(name)), "{text}");
    assert_mentions!(node.why("fine"), holder);
    assert_mentions!(node.cli(&["doctor"]).text(), holder);
}

#[test]
fn metrics_count_by_job_and_a_launch_counts_for_its_parent() {
    let node = need!(Node::start("taskward { history = \"1s\" }\nclient { gc_interval = \"100ms\" }"));
    node.submit(Job::service("loops", Task::shell("exit 7")).restart(2, "10ms", "1h", "fail"));
    node.await_status("loops", "failed");
    let of = |job, name: &str, cause: &[(&str, &str)]| {
        node.metric(&format!("taskward_job_{name}"), &[&[("job_id", job)], cause].concat())
    };
    let counts = [
        of("loops", "failures_total", &[("cause", "exit")]),
        of("loops", "failures_total", &[]),
        of("loops", "restarts_total", &[]),
    ];
    assert_eq!(counts, [3.0, 3.0, 2.0]);

    let script = format!("[ ! -e {0} ] && touch {0}", node.path("once").display());
    node.submit(
        Job::batch("cron", Task::shell(&script))
            .with_top("periodic {\ncrons = [\"* * * * * * *\"]\nprohibit_overlap = true\n}"),
    );
    wait_until("three failed launches", || of("cron", "failures_total", &[]) >= 3.0);
    let success = of("cron", "last_success_timestamp_seconds", &[]);
    assert!(0.0 < success && success < of("cron", "last_failure_timestamp_seconds", &[]));
    assert!(!node.http("GET", "/metrics").1.contains("taskward_job_restarts_total{job_id=\"cron/"));

    node.cli(&["stop", "loops"]).success();
    wait_until("the failed job to be forgotten with its series", || {
        node.cli(&["gc"]).success();

        !node.http("GET", "/metrics").1.contains("job_id=\"loops\"")
    });
    let _ = node.end_agent(Signal::SIGTERM);
    node.start_agent();
    assert_eq!(of("cron", "last_success_timestamp_seconds", &[]), success);
}

#[test]
fn stats_and_metrics_show_throttling_and_pressure() {
    let node = need!(Node::start(""));
    let cgroup = taskward_tests::Cgroup::of(node.service("busy", &[]).does("spin").pid());
    need!(cgroup.setting("cpu.pressure").ok_or(taskward_tests::Missing("a kernel that measures pressure")));
    for cgroup in cgroup.twins().into_iter().chain([cgroup]) {
        // Only one hierarchy has either file.
        for file in ["cpu.max", "cpu.cfs_quota_us"].map(|file| cgroup.path().join(file)) {
            file.exists().then(|| std::fs::write(file, "10000").unwrap());
        }
    }
    node.await_metric("taskward_task_cpu_throttled_seconds_total", &[("job_id", "busy")], 0.5);
    node.await_metric(
        "taskward_task_pressure_seconds_total",
        &[("job_id", "busy"), ("resource", "cpu")],
        0.1,
    );
    let text = node.cli(&["stats", "busy"]).success();
    assert_mentions!(text, "THROTTLED", "CPU PRESSURE");
    assert!(!text.contains(" 0.0s") && text.matches('%').count() == 4, "{text}");
}
