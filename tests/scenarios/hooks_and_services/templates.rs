//! Rendering, waiting, and what follows a change.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use taskward_tests::{
    Consul, Driver, Endpoint, Engine, Job, Node, Signal, Task, assert_mentions, installed, need, read,
    wait_until,
};

use super::{await_file, listener};

#[test]
fn every_driver_gets_its_files_and_variables_from_local_variables() {
    let node = need!(Node::start(""));
    let _engine = need!(Engine::start(&node));
    node.cli(&["var", "put", "app/db", "user=ada", "word=a \"b\" #c"]).success();
    for (name, driver) in [("raw", Driver::RawExec), ("exec", Driver::Exec), ("docker", Driver::Docker)] {
        let task =
            Task::shell("echo $WORD; cat $NOMAD_TASK_DIR/a/b; stat -c %a $NOMAD_TASK_DIR/a/b").by(driver);
        let task = task.template(
            "$${NOMAD_SECRETS_DIR}/env",
            r#"WORD={{ (nomadVar "app/db").word | toJSON }}"#,
            "env = true",
        );
        let other = "left_delimiter = \"[[\"\nright_delimiter = \"]]\"\nperms = \"640\"";
        let task = task.template(
            "local/a/b",
            r#"{{ [[ with nomadVar "app/db" ]][[ .user ]][[ end ]] [[ env "NOMAD_JOB_NAME" ]]"#,
            other,
        );
        assert_eq!(node.output_of(Job::batch(name, task)), format!("a \"b\" #c\n{{{{ ada {name}640\n"));
    }
    assert_eq!(node.cli(&["var", "get", "app/db", "--item", "user"]).success(), "ada\n");
    assert_eq!(node.cli(&["var", "list", "app"]).success(), "app/db\n");
    assert_eq!(
        node.data_dir().join("records/variables.v1.json").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert_mentions!(node.cli(&["var", "put", "a b", "k=v"]).failure(), "letters, digits");
    node.cli(&["var", "purge", "app/db"]).success();
    assert_mentions!(node.cli(&["var", "get", "app/db"]).failure(), "no variable");
}

#[test]
fn a_missing_key_is_named_and_each_change_mode_fires_once_for_a_change_even_while_we_were_down() {
    let node = need!(Node::start(""));
    let consul = need!(Consul::start(&node));
    let script = "change_mode = \"script\"\nchange_script {\ncommand = \"sh\"\nargs = [\"-c\", \"cat local/v >> local/seen\"]\n}";
    let signal = "change_mode = \"signal\"\nchange_signal = \"SIGHUP\"";
    for (name, mode) in [
        ("restart", "env = true"),
        ("signal", signal),
        ("script", script),
        ("noop", "change_mode = \"noop\""),
        ("once", "once = true"),
    ] {
        node.submit(Job::service(name, listener().template("local/v", r#"V={{ key "app/v" }}"#, mode)));
    }
    node.await_why("restart", &["the Consul key \"app/v\" to exist", "local/v"]);
    let all_have = |value: &str, starts: &str, signals: &str, seen: &str| {
        ["restart", "signal", "script", "noop"]
            .iter()
            .for_each(|job| await_file(&node, job, "local/v", &format!("V={value}")));
        node.await_output("restart", starts);
        node.await_output("signal", signals);
        await_file(&node, "script", "local/seen", seen);
    };
    consul.put("kv/app/v", "1");
    all_have("1", "up 1\n", "up\n", "");
    ["script", "noop", "once"].iter().for_each(|job| node.await_output(job, "up\n"));
    consul.put("kv/app/v", "2");
    all_have("2", "up 1\nup 2\n", "up\nhup\n", "V=2");

    // An errand is stored after all that came before it.
    node.run_short_job("first");
    node.kill_both();
    consul.put("kv/app/v", "3");
    node.start_agent();
    all_have("3", "up 1\nup 2\nup 3\n", "up\nhup\nhup\n", "V=2V=3");

    // The files' return shows that the next agent has rendered what has not changed.
    node.run_short_job("second");
    let files =
        ["restart", "signal", "script"].map(|job| node.alloc_dir(&node.alloc(job)).join("main/local/v"));
    node.kill_both();
    files.iter().for_each(|file| std::fs::remove_file(file).unwrap());
    node.start_agent();
    wait_until("the files", || files.iter().all(|file| read(file) == "V=3"));
    consul.put("kv/app/v", "4");
    all_have("4", "up 1\nup 2\nup 3\nup 4\n", "up\nhup\nhup\nhup\n", "V=2V=3V=4");
    await_file(&node, "once", "local/v", "V=1");
    assert_eq!(["noop", "once", "restart"].map(|job| node.alloc(job).main().restarts), [0, 0, 3]);
}

#[test]
fn tasks_share_a_watch_and_neither_a_frozen_consul_nor_a_change_in_a_delay_fails_a_restart() {
    let node = need!(Node::start(""));
    let consul = need!(Consul::start(&node));
    consul.put("kv/v", "1");
    let task = || node.puppet_task("web").template("local/v", r#"{{ key "v" | parseInt }}"#, "");
    node.submit(Job::service("web", task()).restart(2, "1h", "24h", "fail"));
    node.submit(
        Job::service("many", listener().template("local/v", r#"{{ key "v" }}"#, "change_mode = \"noop\""))
            .with("count = 10"),
    );
    node.await_count("many", 10, "running");
    let connections = read(format!("/proc/{}/net/tcp", node.agent().pid));
    assert!(connections.matches(":2134 01 ").count() <= 2, "{connections}");

    node.puppet("web").ends("exit 1");
    node.await_event("web", "Restarting");
    consul.put("kv/v", "2");
    await_file(&node, "web", "local/v", "2");
    consul.put("kv/v", "not a number");
    wait_until("the failure", || {
        node.alloc("web").main().events.iter().any(|event| event.display_message.contains("`parseInt`"))
    });
    consul.process().signal(Signal::SIGSTOP);
    node.kill_both();
    node.start_agent();
    node.cli(&["restart", "web"]).success();
    node.await_alloc("web", "a second start", |alloc| alloc.main().all("Started").len() == 2);
    node.cli(&["stop", "many"]).success();
    assert_eq!((&*node.alloc("web").client_status, node.alloc("web").main().restarts), ("running", 1));
}

#[test]
fn a_template_cannot_leave_its_directories_or_run_away() {
    let node = need!(Node::start(""));
    let outside = node.path("outside");
    std::fs::write(&outside, "private").unwrap();
    let plant =
        Task::shell(&format!("ln -s {outside:?} ../alloc/file; ln -s {:?} ../alloc/folder", node.path("")));
    let source = |path: &str| format!("template {{\nsource = {path:?}\ndestination = \"local/x\"\n}}");
    let quiet = || Task::shell("true");
    for (index, (task, cause)) in [
        (quiet().template("$${NOMAD_TASK_DIR}/../../../x", "x", ""), "outside the task's directories"),
        (quiet().template("../plant/x", "x", ""), "outside the task's directories"),
        (quiet().template("../alloc/folder/outside", "x", ""), "folder"),
        (quiet().with(&source("../alloc/file")), "file"),
        (quiet().with(&source(&outside.to_string_lossy())), "No such file"),
        (quiet().template("local/x", r#"{{ file "/etc/passwd" }}"#, ""), "disable_file_sandbox"),
        (
            quiet().template(
                "local/x",
                r#"{{ $s := "x" }}{{ range loop 99 }}{{ $s = print $s $s }}{{ end }}"#,
                "",
            ),
            "more memory",
        ),
        (
            quiet().template(
                "local/x",
                r#"{{ define "a" }}{{ executeTemplate "a" }}{{ end }}{{ template "a" }}"#,
                "",
            ),
            "deeper than",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let name = format!("bad-{index}");
        node.submit(Job::batch(&name, task).with(plant.clone().named("plant").hook("prestart")));
        assert_mentions!(
            node.await_status(&name, "failed").main().only("Driver Failure").display_message,
            cause
        );
    }
    // A link in the file's own place is replaced.
    let task = Task::shell("cat ../alloc/file").template("../alloc/file", "ours", "");
    node.submit(Job::batch("replaces", task).with(plant.named("plant").hook("prestart")));
    node.await_status("replaces", "complete");
    assert_eq!(read(&outside), "private");
}

#[test]
fn a_failing_change_script_fails_the_task_only_if_the_job_says_so() {
    let node = need!(Node::start(""));
    node.cli(&["var", "put", "v", "k=1"]).success();
    for (name, fails) in [("strict", true), ("lenient", false)] {
        let mode = format!(
            "change_mode = \"script\"\nchange_script {{\ncommand = \"false\"\nfail_on_error = {fails}\n}}"
        );
        node.submit(Job::service(name, listener().template("local/v", r#"{{ nomadVar "v" }}"#, &mode)));
        node.await_output(name, "up\n");
    }
    node.cli(&["var", "put", "v", "k=2"]).success();
    assert_mentions!(
        node.await_status("strict", "failed").main().only("Killing").display_message,
        "exited with 1"
    );
    let told = node.await_alloc("lenient", "the failure", |alloc| {
        alloc.main().events.iter().any(|event| event.display_message.contains("exited with 1"))
    });
    assert_eq!(told.client_status, "running");
}

#[test]
fn wait_and_splay_put_a_change_off_and_a_file_has_the_owner_that_is_named() {
    let node = need!(Node::start(""));
    let data = r#"{{ (nomadVar "v").k }}"#;
    node.cli(&["var", "put", "v", "k=1"]).success();
    let task = listener()
        .template("local/prompt", data, "change_mode = \"noop\"\nuid = 7\ngid = 8")
        .template("local/waits", data, "wait {\nmin = \"1h\"\nmax = \"2h\"\n}")
        .with(&format!(
            "template {{\ndestination = \"local/splayed\"\ndata = {data:?}\nsplay = \"1000000h\"\n}}"
        ));
    node.submit(Job::service("web", task));
    node.await_output("web", "up\n");
    for value in ["2", "3"] {
        node.cli(&["var", "put", "v", &format!("k={value}")]).success();
        ["local/prompt", "local/splayed"].iter().for_each(|file| await_file(&node, "web", file, value));
    }
    let local = node.alloc_dir(&node.alloc("web")).join("main/local");
    let owner = local.join("prompt").metadata().map(|meta| (meta.uid(), meta.gid())).unwrap();
    assert_eq!((&*read(local.join("waits")), owner), ("1", (7, 8)));
    assert!(node.alloc("web").main().all("Restart Signaled").is_empty());

    let strict = Task::shell("true").template(
        "local/x",
        r#"{{ (nomadVar "v").typo }}"#,
        "error_on_missing_key = true",
    );
    node.submit(Job::batch("strict", strict));
    assert_mentions!(
        node.await_status("strict", "failed").main().only("Driver Failure").display_message,
        "typo"
    );
}

#[test]
fn runaway_templates_hold_up_no_other() {
    let node = need!(Node::start(""));
    let endless = r#"{{ $s := "x" }}{{ range loop 20 }}{{ $s = print $s $s }}{{ end }}
        {{ range loop 999999 }}{{ $hash := sha256Hex $s }}{{ end }}"#;
    node.submit(Job::service("slow", Task::shell("true").template("local/x", endless, "")).with("count = 4"));
    wait_until("every one to be rendering", || {
        node.why("slow").matches("waiting for the template").count() == 4
    });

    let quick = Task::shell("cat local/x").template("local/x", "{{ add 1 1 }}", "");
    assert_eq!(node.output_of(Job::batch("quick", quick)), "2");
    assert!(node.allocs("slow").iter().all(|alloc| alloc.client_status == "pending"), "it waited for one");
    node.cli(&["stop", "slow"]).success();
}

#[test]
fn a_task_that_rewrites_its_templates_source_reads_no_more_than_before() {
    let node = need!(Node::start(""));
    let put = |path, item| node.cli(&["var", "put", path, item]).success();
    put("own", "v=1");
    put("other", "v=hunter2");
    let read = |path: &str| format!("{{{{ (nomadVar \"{path}\").v }}}}");
    let author =
        Task::shell(&format!("echo '{}' > ../alloc/source", read("own"))).named("author").hook("prestart");
    let task = (node.puppet_task("web")).with(
        "template {\nsource = \"../alloc/source\"\ndestination = \"local/out\"\nchange_mode = \"noop\"\n}",
    );
    node.submit(Job::service("web", task).with(author));
    node.puppet("web").does(&format!("sh echo '{}' > ../alloc/source", read("other")));

    put("own", "v=2");
    await_file(&node, "web", "local/out", "2\n");
    let _ = node.end_agent(Signal::SIGKILL);
    node.start_agent();
    put("own", "v=3");
    await_file(&node, "web", "local/out", "3\n");

    node.cli(&["stop", "web"]).success();
    let copies = node.data_dir().join("records/template-sources-v1");
    wait_until("the copy to go", || taskward_tests::names(&copies).is_empty());
}

#[test]
fn the_operator_can_deny_functions_open_the_hosts_files_and_bound_a_wait() {
    let settings =
        "function_denylist = [\"sprig_*\"]\ndisable_file_sandbox = true\nwait_bounds { max = \"10ms\" }";
    let node = need!(Node::start(&format!("client {{\ntemplate {{\n{settings}\n}}\n}}")));
    node.submit(Job::batch("denied", Task::shell("true").template("local/x", "{{ sprig_upper `a` }}", "")));
    assert_mentions!(node.await_event("denied", "Driver Failure").display_message, "function_denylist");

    let path = node.path("on-host");
    let block = format!(
        "template {{\ndata = {:?}\ndestination = \"local/x\"\nchange_mode = \"noop\"\nwait {{\nmin = \"1h\"\nmax = \"2h\"\n}}\n}}",
        format!("{{{{ file {path:?} }}}}")
    );
    std::fs::write(&path, "one").unwrap();
    node.submit(Job::service("reads", listener().with(&block)));
    await_file(&node, "reads", "local/x", "one");
    std::fs::write(&path, "two").unwrap();
    await_file(&node, "reads", "local/x", "two");
}

#[test]
fn a_task_starts_while_consul_has_no_leader() {
    let node = need!(Node::start(""));
    let program = need!(installed("TASKWARD_CONSUL"));
    let server = |address: &str| {
        let settings =
            "disable_update_check = true\nperformance { raft_multiplier = 1 }\nretry_interval = \"200ms\"";
        let mut command = node.outsider(&program);
        command.args(["agent", "-server", "-bootstrap-expect=2", "-retry-join=127.0.0.1", "-hcl", settings]);
        command.args(["-node", &address.replace('.', "-"), "-bind", address, "-client", address]);
        node.spawn(command.arg("-data-dir").arg(node.path(address)).env("CHECKPOINT_DISABLE", "1"))
    };
    let (_first, second, api) = (server("127.0.0.1"), server("127.0.0.2"), Endpoint::Port(8500));
    api.call("PUT", "/v1/kv/word", "kept");
    wait_until("the key to reach this server", || api.try_call("GET", "/v1/kv/word?stale", "").is_ok());
    drop(second);
    wait_until("the leader to be gone", || api.get("/v1/status/leader") == "");
    let task = Task::shell("cat local/x").template("local/x", "{{ key `word` }}", "");
    assert_eq!(node.output_of(Job::batch("reads", task)), "kept");
}
