//! When the node is short of something, work waits. No task fails for it.

use std::net::TcpListener;

use rustix::process::Resource;
use taskward_tests::{
    Alloc, Blocker, Bystander, Consul, Job, Node, Task, assert_mentions, need, read, wait_until,
};

use super::{peak_megabytes, sleeper};

fn has_notice(alloc: &Alloc, text: &str) -> bool {
    alloc.events("Task hook message").iter().any(|event| event.display_message.contains(text))
}

#[test]
fn change_scripts_and_script_checks_beyond_the_limit_wait_their_turn_and_all_succeed() {
    let node = need!(Node::alone());
    let _consul = need!(Consul::start(&node));
    // At this limit one job may run eight scripts at a time.
    node.start_agent_with_limit(Resource::Nofile, 1024);
    let bystander = Bystander::start(&node);
    node.cli(&["var", "put", "shared", "v=1"]).success();
    let script = "command = \"/bin/sleep\"\nargs = [\"0.2\"]\ntimeout = \"2s\"";
    let change = format!("change_mode = \"script\"\nchange_script {{\n{script}\nfail_on_error = true\n}}");
    let check = format!(
        "service {{\nname = \"many\"\ncheck {{\ntype = \"script\"\n{script}\ninterval = \"1m\"\n}}\n}}"
    );
    let task = sleeper().template("local/v", r#"{{ with nomadVar "shared" }}{{ .v }}{{ end }}"#, &change);
    let job = Job::service("many", task.with(&check)).with("count = 120").update("min_healthy_time = \"1s\"");
    node.submit(job);
    node.await_count("many", 120, "running");
    wait_until("every allocation to be healthy", || {
        node.allocs("many").iter().all(|it| it.healthy() == Some(true))
    });

    node.cli(&["var", "put", "shared", "v=2"]).success();

    node.exec(&["bystander", "/bin/true"]).success();
    wait_until("every script to run", || {
        node.allocs("many").iter().all(|it| has_notice(it, "change script has run"))
    });
    node.await_count("many", 120, "running");
    bystander.assert_unharmed();
}

#[test]
fn hung_checks_wait_their_turn_and_leave_descriptors_for_everyone_else() {
    let node = need!(Node::alone());
    node.start_agent_with_limit(Resource::Nofile, 1024);
    let bystander = Bystander::start(&node);
    let _silent = TcpListener::bind("127.0.0.1:7000").expect("listen");
    let check =
        |n| format!("check {{\ntype = \"http\"\npath = \"/{n}\"\ninterval = \"1s\"\ntimeout = \"1m\"\n}}\n");
    let check: String = (0..60).map(check).collect();
    let service = format!("service {{\nname = \"hung\"\nprovider = \"nomad\"\nport = \"7000\"\n{check}}}");

    node.submit(Job::service("hung", sleeper()).with(service).with("count = 20"));

    wait_until("a check to wait", || {
        node.allocs("hung").iter().any(|it| has_notice(it, "checks wait for a turn"))
    });
    assert!(node.agent().descriptors() < 200, "{}", node.agent().descriptors());
    node.run_short_job("errand");
    bystander.assert_unharmed();
}

#[test]
fn more_watches_than_consul_allows_connections_all_get_their_keys_and_their_changes() {
    let node = need!(Node::alone());
    let consul = need!(Consul::start(&node));
    node.start_agent();
    let bystander = Bystander::start(&node);
    let keys = |job: &str| {
        let text = format!(
            r#"{{{{ range $n := loop 60 }}}}{{{{ keyOrDefault (printf "{job}/%d" $n) "" }}}}{{{{ end }}}}"#
        );
        sleeper().template("local/keys", &text, "change_mode = \"noop\"")
    };
    let jobs = ["a", "b", "c", "d", "e"];
    jobs.into_iter().for_each(|job| node.submit(Job::service(job, keys(job))));
    let files = jobs.map(|job| node.alloc_dir(&node.await_status(job, "running")).join("main/local/keys"));

    for (job, number) in jobs.into_iter().flat_map(|job| (0..60).map(move |number| (job, number))) {
        consul.put(&format!("kv/{job}/{number}"), "x");
    }

    wait_until("every change to arrive", || files.iter().all(|file| read(file) == "x".repeat(60)));
    assert!(!node.agent_log().contains("look up"), "{}", node.agent_log());
    bystander.assert_unharmed();
}

#[test]
fn a_sidecar_that_keeps_crashing_does_not_shield_a_hung_main_task_from_its_groups_check() {
    let node = need!(Node::start(""));
    let bystander = Bystander::start(&node);
    let check =
        "type = \"tcp\"\ninterval = \"1s\"\ntimeout = \"1s\"\ncheck_restart {\nlimit = 2\ngrace = \"2s\"\n}";
    let service =
        format!("service {{\nname = \"web\"\nprovider = \"nomad\"\nport = \"d0\"\ncheck {{\n{check}\n}}\n}}");
    let sidecar = Task::shell("sleep 0.3; exit 1").named("crasher").sidecar("poststart");

    node.submit(
        Job::service("web", sleeper())
            .with(sidecar)
            .with(service)
            .dynamic_ports(1)
            .restart(1000, "10ms", "1h", "fail"),
    );

    let alloc = node.await_alloc("web", "restart its main task", |alloc| alloc.main().restarts > 0);
    assert_mentions!(alloc.main().all("Killing")[0].display_message, "is failing");
    bystander.assert_unharmed();
}

#[test]
fn large_env_templates_wait_for_room_and_leave_half_of_the_shared_tmpfs() {
    let node = need!(Node::new());
    let run = node.data_dir().join("run");
    std::fs::create_dir(&run).expect("make the directory");
    need!(taskward_tests::mount_small_disk(&run));
    node.start_agent();
    let bystander = Bystander::start(&node);
    let text = format!("{{{{ range $n := loop 10 }}}}V{{{{ $n }}}}={}\n{{{{ end }}}}", "v".repeat(100_000));

    node.submit(
        Job::service("large", sleeper().template("local/env", &text, "env = true")).with("count = 18"),
    );

    node.await_why("large", &["waiting for room for the template"]);
    node.await_count("large", 8, "running");
    let small = Task::shell("echo $V").template("local/env", "V=small", "env = true");
    assert_eq!(node.output_of(Job::batch("small", small)), "small\n");
    assert!(node.allocs("large").iter().all(|alloc| !alloc.has_ended()));
    bystander.assert_unharmed();
}

#[test]
fn many_log_files_that_hang_hold_up_the_output_of_no_other_task() {
    let node = need!(Node::start(""));
    let bystander = Bystander::start(&node);
    node.submit(Job::service("stuck", Task::shell("echo up; exec sleep 1000")).with("count = 40"));
    let files = node.await_count("stuck", 40, "running").into_iter();
    let files: Vec<_> = files.map(|alloc| node.alloc_dir(&alloc).join("alloc/logs/main.stdout.0")).collect();
    wait_until("every task to print", || files.iter().all(|file| read(file) == "up\n"));
    let blockers: Vec<_> = need!(files.iter().map(|file| Blocker::on_open(file)).collect::<Result<_, _>>());

    node.supervisor().kill();

    blockers.iter().for_each(Blocker::await_catch);
    node.puppet("bystander").does("say unhindered");
    node.await_output("bystander", "unhindered\n");
    bystander.assert_unharmed();
}

#[test]
fn a_jobs_lookups_hold_up_no_other_jobs_and_fail_it_past_their_limit() {
    let node = need!(Node::alone());
    let consul = need!(Consul::start(&node));
    node.start_agent();
    let bystander = Bystander::start(&node);
    consul.put("kv/word", "here");
    let lookups = |task: Task, number| {
        let text = format!(
            r#"{{{{ range $n := loop 1000 }}}}{{{{ keyOrDefault (printf "{number}/%d" $n) "" }}}}{{{{ end }}}}"#
        );
        task.template(&format!("local/{number}"), &text, "")
    };

    node.submit(Job::service("many", (0..20).fold(sleeper(), lookups)));
    node.await_why("many", &["waiting for the Consul key"]);
    let small = Task::shell("cat local/word").template("local/word", r#"{{ key "word" }}"#, "");
    assert_eq!(node.output_of(Job::batch("small", small)), "here");
    node.submit(Job::service("many", (0..21).fold(sleeper(), lookups)));
    assert_mentions!(
        node.await_event("many", "Driver Failure").display_message,
        "limit of 20000 different lookups"
    );
    bystander.assert_unharmed();
}

#[test]
fn thousands_of_failing_checks_take_little_memory_and_leave_no_files() {
    let node = need!(Node::alone());
    node.start_agent();
    let (bystander, before) = (Bystander::start(&node), peak_megabytes(&node));
    let checks = "check {\ntype = \"tcp\"\ninterval = \"1s\"\ntimeout = \"1s\"\n}\n".repeat(1999);
    let service = format!("service {{\nname = \"closed\"\nprovider = \"nomad\"\nport = \"d0\"\n{checks}}}");

    node.submit(Job::service("many", sleeper()).with(service).dynamic_ports(1).with("count = 5"));

    let allocs = node.await_count("many", 5, "running");
    node.await_why("many", &["is failing"]);
    bystander.assert_unharmed();
    assert!(peak_megabytes(&node) < before + 100, "from {before} to {} MiB", peak_megabytes(&node));
    node.cli(&["stop", "many"]).success();
    let hook_state = node.data_dir().join("run/supplies-v1");
    wait_until("their files to go", || allocs.iter().all(|alloc| !hook_state.join(&alloc.id).exists()));
}
