//! What the `nomad` command asks of a node through the servers.

use std::io::Write;

use taskward_tests::{Cluster, Job, Seat, Task, assert_mentions, need, wait_for, wait_until};

#[test]
fn tasks_are_measured_signalled_restarted_stopped_and_collected() {
    let cluster = need!(Cluster::start(""));
    cluster.register(Job::service("web", cluster.puppet_task("web")).with("shutdown_delay = \"1s\""));
    let (id, web) = (cluster.await_one("web", "running").id, cluster.puppet("web"));

    assert_mentions!(
        cluster.nomad(&["alloc", "status", "-stats", &id]).success(),
        "RSS",
        "Percent",
        "Task started"
    );
    let spinner = web.child("sh cat /dev/zero > /dev/null");
    let stats = || {
        cluster.api("GET", &format!("/v1/client/allocation/{id}/stats"))["Tasks"]["main"]["ResourceUsage"]
            .clone()
    };
    let usage = wait_for("its use of a processor", || {
        Some(stats()).filter(|usage| usage["CpuStats"]["Percent"].as_f64() > Some(5.0))
    });
    assert!(usage["MemoryStats"]["RSS"].as_u64() > Some(100_000), "{usage}");
    let node = cluster.nomad(&["node", "status", "-stats", &Cluster::node_id(&cluster)]).success();
    assert_mentions!(node, "cpu0", "Available", "Uptime");

    web.does("block SIGHUP");
    cluster.nomad(&["alloc", "signal", "-s", "SIGHUP", &id]).success();
    web.does("await-signal SIGHUP");
    assert_mentions!(cluster.nomad(&["alloc", "signal", "-s", "SIGFOO", &id]).failure(), "SIGFOO");

    cluster.nomad(&["alloc", "restart", &id]).success();
    spinner.await_death();
    wait_until("the restart to show", || cluster.await_one("web", "running").main().restarts == 1);

    cluster.nomad(&["alloc", "stop", "-detach", "-no-shutdown-delay", &id]).success();
    let old = cluster.await_one("web", "complete");
    assert_eq!(old.events("Waiting for shutdown delay").len(), 1, "only the restart waits");
    assert_ne!(cluster.await_one("web", "running").id, id);

    cluster.nomad(&["job", "stop", "-detach", "web"]).success();
    cluster.await_placed("web", 2, "complete");
    wait_until("the directories to go", || {
        cluster.nomad(&["system", "gc"]).success();
        taskward_tests::names(cluster.data_dir().join("alloc")).is_empty()
    });
}

#[test]
fn a_collection_is_answered_when_it_is_done_or_with_why_it_is_stuck() {
    // So it is forgotten as soon as it is collected.
    let cluster = need!(Cluster::start("taskward { history = \"1ms\" }"));
    cluster.register(Job::batch("done", Task::workload(&["exit 0"])));
    let id = cluster.await_one("done", "complete").id;
    let directory = cluster.alloc_dir(&cluster.await_alloc("done", "end", |alloc| alloc.has_ended()));
    let (point, route) = (directory.join("alloc/data"), format!("/v1/client/allocation/{id}/gc"));
    need!(taskward_tests::bind_mount(&cluster.path("shared"), &point));

    assert_mentions!(cluster.nomad(&["operator", "api", &route]).text(), id, "is stuck", "mount");

    taskward_tests::unmount(&point);
    cluster.nomad(&["operator", "api", &route]).success();
    assert!(!directory.exists());
}

#[test]
fn logs_are_read_across_rotations_tailed_and_followed() {
    let cluster = need!(Cluster::start(""));
    cluster.register(Job::service("web", cluster.puppet_task("web").with("logs { max_file_size = 1 }")));
    let (id, web) = (cluster.await_one("web", "running").id, cluster.puppet("web"));
    let logs = |args: &[&str]| cluster.nomad(&[&["alloc", "logs"], args, &[&id]].concat()).success();
    let expected: String = (1..=400_000).map(|line| format!("{line}\n")).collect();

    web.does("sh seq 400000").does("complain oops");

    wait_until("all of the output", || logs(&[]) == expected);
    assert_eq!(logs(&["-stderr"]), "oops\n");
    assert_eq!(logs(&["-tail", "-n", "2"]), "399999\n400000\n");
    assert!(logs(&["-tail", "-c", "2000000"]) == expected[expected.len() - 2_000_000..]);
    let follower = cluster.spawn(cluster.program().args(["alloc", "logs", "-f", "-stderr", &id]));
    wait_until("the old output", || follower.stdout() == "oops\n");
    web.does("complain again");
    wait_until("the new output", || follower.stdout() == "oops\nagain\n");
    let descriptors = cluster.agent().descriptors();
    drop(follower);
    wait_until("the agent to stop following", || cluster.agent().descriptors() < descriptors);
}

#[test]
fn files_are_served_but_no_secret_and_nothing_outside_by_any_path_or_link() {
    let cluster = need!(Cluster::start(""));
    cluster.register(Job::service("web", cluster.puppet_task("web")));
    let (alloc, outside) = (cluster.await_one("web", "running"), cluster.path("outside"));
    let (id, web) = (&alloc.id, cluster.puppet("web"));
    std::fs::write(&outside, "classified").unwrap();
    web.does(
        "sh echo one > local/file && echo classified | tee secrets/key > private/key && mkfifo local/pipe",
    );
    web.does(&format!("sh ln -s {outside:?} local/out && ln {outside:?} local/hard && ln -s ../secrets local/in && mkdir local/m"));
    let task = cluster.alloc_dir(&alloc).join("main");
    need!(taskward_tests::bind_mount(&task.join("secrets"), &task.join("local/m")));

    assert_mentions!(cluster.nomad(&["alloc", "fs", id]).success(), "drwxr-xr-x", "alloc/", "main/");
    assert_mentions!(
        cluster.nomad(&["alloc", "fs", "-stat", id, "main/local/file"]).success(),
        "-rw-r--r--",
        "4 B"
    );
    assert_eq!(cluster.nomad(&["alloc", "fs", id, "alloc/../main/local/file"]).success(), "one\n");
    let read = |verb: &str, path: &str| {
        cluster.http_as("", "GET", &format!("/v1/client/fs/{verb}/{id}?path={path}"))
    };
    assert_eq!(read("readat", "main/local/file&offset=1&limit=2"), (200, "ne".into()));
    web.does("sh ln -s ../local/file local/near; ln -s $NOMAD_TASK_DIR local/far");
    assert_eq!(read("cat", "main/local/far/near"), (200, "one\n".into()));
    assert_mentions!(read("stat", "main/local/near").1, "\"ContentType\":\"text/plain; charset=utf-8\"");
    let follower = cluster.spawn(cluster.program().args(["alloc", "fs", "-f", id, "main/local/file"]));
    web.does("sh echo two >> local/file");
    wait_until("the new line", || follower.stdout() == "one\ntwo\n");

    let (round_about, absolute) = (format!("../{id}/main/secrets/key"), outside.to_string_lossy());
    for (refusal, paths) in [
        (
            "prohibited",
            &["main/secrets/key", "/main//local/../secrets/./key", "main/private/key", "main/local/in/key"][..],
        ),
        ("into a mount", &["main/local/m/key"]),
        ("not a regular file", &["main/local/hard", "main/local/pipe"]),
        ("leaves the allocation", &["../../../outside", &round_about, "main/local/out"]),
        ("No such file", &[&absolute]),
    ] {
        // The servers have sent their status before they ask the node.
        paths.iter().for_each(|path| assert_mentions!(read("cat", path).1, refusal));
    }
    for path in ["main/secrets", "main/local/in", "main/local/m", ".."] {
        assert_ne!(read("ls", path).0, 200, "{path}");
    }
    assert_eq!(
        [read("stat", "main/secrets/key").0 == 200, read("stat", "main/local/m/key").0 == 200],
        [false; 2]
    );
}

#[test]
fn a_command_runs_beside_a_task_with_pipes_or_a_terminal_and_ends_with_its_user() {
    let cluster = need!(Cluster::start(""));
    cluster.register(Job::service("web", Task::workload(&["hold"])));
    let id = cluster.await_one("web", "running").id;
    let exec = |script: &str| {
        let mut command = cluster.program();
        command.args(["alloc", "exec", &id, "sh", "-c", script]);
        command
    };

    let input = cluster.path("input");
    std::fs::write(&input, vec![0xff; 3 << 20]).unwrap();
    let output = exec("wc -c; echo $NOMAD_JOB_ID >&2; exit 7")
        .stdin(std::fs::File::open(input).unwrap())
        .output()
        .unwrap();
    assert_eq!(
        (output.status.code(), &output.stdout[..], &output.stderr[..]),
        (Some(7), &b"3145728\n"[..], &b"web\n"[..])
    );
    assert_mentions!(cluster.nomad(&["alloc", "exec", &id, "nonesuch"]).failure(), "nonesuch", "not found");

    let mut seat = Seat::new(exec(
        "echo ready; read name; echo hello $name $(stty size); trap 'stty size' WINCH; echo armed; while :; do sleep 0.05; done",
    ));
    seat.sees("ready");
    seat.keyboard.write_all(b"you\r").unwrap();
    seat.sees("hello you 30 100\r\narmed");
    seat.resize(41, 132);
    seat.sees("41 132");
    seat.client.kill().and_then(|()| seat.client.wait()).unwrap();
    wait_until("the command to be killed", || cluster.tasks_cgroup().pids().len() == 1);
}
