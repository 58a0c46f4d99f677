//! What an `exec` task has, and what it cannot reach.

use std::fs;

use taskward_tests::{
    Cgroup, Driver, Job, Node, Process, Signal, Task, assert_mentions, names, need, read, wait_until,
};

fn script(name: &str, script: &str) -> Job {
    Job::batch(name, Task::shell(script).by(Driver::Exec))
}

/// The commands that succeed, of those given.
fn succeeding(node: &Node, name: &str, commands: &[&str]) -> String {
    let each: String = commands
        .iter()
        .enumerate()
        .map(|(index, it)| format!("({it}) >/dev/null 2>&1 && echo {index}; "))
        .collect();
    let output = node.output_of(script(name, &format!("{each}true")));
    output
        .lines()
        .map(|index| commands[index.parse::<usize>().expect("an index")])
        .collect::<Vec<_>>()
        .join("\n")
}

#[test]
fn a_task_sees_its_own_files_and_the_systems_and_no_others() {
    let node = need!(Node::new());
    // As if the data directory and the configuration lay under /usr.
    let system =
        ["/bin", "/etc", "/lib", "/lib64", "/usr"].map(|path| format!("{path:?} = {path:?}\n")).concat();
    node.configure(&format!("client {{\nchroot_env {{\n{system}{:?} = \"/opt/node\"\n}}\n}}", node.path("")));
    node.start_agent();
    node.service("neighbour", &[]);
    fs::write(node.path("visible"), "").unwrap();

    let own = "echo $NOMAD_ALLOC_DIR $NOMAD_TASK_DIR $NOMAD_SECRETS_DIR $PWD $(id -un) $$; echo out >/dev/stdout; \
               touch /file /local/file /secrets/file /tmp/file /alloc/data/file /dev/shm/file; ls /opt/node/visible";
    assert_eq!(
        node.output_of(script("own", own)),
        "/alloc /local /secrets / nobody 2\nout\n/opt/node/visible\n"
    );
    let directory = node.alloc_dir(&node.alloc("own"));
    assert!(
        ["main/file", "main/local/file", "main/tmp/file", "alloc/data/file"]
            .iter()
            .all(|file| directory.join(file).exists())
    );
    assert_eq!(names(directory.join("main/usr")), [""; 0], "the system was copied, or is still mounted");

    let (data, neighbour) = (node.data_dir().display().to_string(), node.puppet("neighbour").pid());
    let forbidden = [
        &format!("ls {data}"),
        &format!("ls /proc/1/root/{data}"),
        "ls /opt/node/data/api.sock",
        "ls /opt/node/data/alloc",
        "ls /opt/node/config/base.hcl",
        "ls /root",
        "ls /var",
        &format!("ls /proc/{neighbour}"),
        "grep . /etc/shadow",
        "touch /usr/file",
        "touch /etc/file",
        "touch /dev/file",
        "touch /alloc/logs/file",
        "mknod /local/zero c 1 5 && head -c1 /local/zero",
        "mknod /dev/shm/zero c 1 5 && head -c1 /dev/shm/zero",
        "mount -t tmpfs none /tmp",
        "grep -c ' /proc/sys rw' /proc/self/mountinfo",
        "! grep -c ' /proc/sys ro' /proc/self/mountinfo",
        "ls /sys/fs/cgroup/cgroup.procs",
    ];
    assert_eq!(succeeding(&node, "forbidden", &forbidden), "");
    assert_eq!(succeeding(&node, "control", &["ls /nothing", "head -c1 /dev/zero"]), "head -c1 /dev/zero");
}

#[test]
fn only_root_has_nomads_default_capabilities() {
    let node = need!(Node::start("client {\noptions { \"user.denylist\" = \"daemon\" }\n}"));
    let sets = |name, user: &str| {
        let task = Task::shell("grep ^Cap /proc/self/status | cut -f2 | uniq").by(Driver::Exec).with(user);
        node.output_of(Job::batch(name, task))
    };
    assert_eq!(sets("nobody", ""), "0000000000000400\n");
    assert_eq!(sets("root", "user = \"root\""), "00000000a80405fb\n");
}

#[test]
fn a_task_has_the_capabilities_that_it_asks_for_within_what_the_operator_allows() {
    let node = need!(Node::start(
        r#"plugin "exec" { config { allow_caps = ["chown", "kill", "net_bind_service", "sys_time"] } }"#
    ));
    let status = |name, config| {
        let task = Task::shell("grep -E '^(Cap|NoNewPrivs)' /proc/self/status | cut -f2 | uniq")
            .by(Driver::Exec)
            .with_config(config);
        node.output_of(Job::batch(name, task))
    };
    assert_eq!(status("default", ""), "0000000000000400\n1\n");
    assert_eq!(
        status("changed", "cap_add = [\"CAP_SYS_TIME\", \"chown\"]\ncap_drop = [\"net_bind_service\"]"),
        "0000000002000001\n1\n"
    );
    assert_eq!(status("none", "cap_drop = [\"all\"]"), "0000000000000000\n1\n");

    let greedy = Task::shell("true").by(Driver::Exec).with_config("cap_add = [\"sys_admin\"]");
    assert_mentions!(node.refusal(Job::batch("greedy", greedy)), "sys_admin", "allow_caps");
    node.submit(Job::batch("root", Task::shell("true").by(Driver::Exec).with("user = \"root\"")));
    assert_mentions!(node.await_event("root", "Driver Failure").display_message, "run as the user \"root\"");
    node.submit(Job::batch("missing", Task::command("no-such-program", &[]).by(Driver::Exec)));
    assert_mentions!(
        node.await_event("missing", "Driver Failure").display_message,
        "\"no-such-program\"",
        "/local"
    );
}

#[test]
fn the_init_reaps_and_outlives_us_and_the_task_takes_signals_as_any_process() {
    let node = need!(Node::start(""));
    node.submit(Job::service("web", node.puppet_task("web").on(Driver::Exec, &node)));
    let (web, alloc) = (node.puppet("web"), node.await_status("web", "running"));
    let (task, run) = (web.process(), Cgroup::of(web.pid()));
    alloc.main().only("Started").has("pid", task.pid);
    assert_eq!(task.inner_pid(), Some(2));
    let init = run.pids().into_iter().find(|&pid| pid != task.pid).and_then(Process::open).unwrap();
    assert_eq!(
        (read(format!("/proc/{}/comm", init.pid)), init.inner_pid(), init.descriptors()),
        ("taskward-init\n".into(), Some(1), 0)
    );
    for kind in ["mnt", "pid", "ipc"] {
        let namespace =
            |pid: &dyn ToString| fs::read_link(format!("/proc/{}/ns/{kind}", pid.to_string())).unwrap();
        assert_ne!(namespace(&task.pid), namespace(&"self"), "{kind}");
    }

    node.kill_both();
    web.does("sh (true &) ; (true &)");
    let children = || read(format!("/proc/{0}/task/{0}/children", init.pid));
    wait_until("the orphans to be reaped", || children().trim() == task.pid.to_string());
    node.start_agent();

    let beside = node.exec(&[
        "web",
        "sh",
        "-c",
        "id -un; cat /proc/1/comm; ls -d /local; grep NoNewPrivs /proc/self/status",
    ]);
    assert_eq!(beside.success(), "nobody\ntaskward-init\n/local\nNoNewPrivs:\t1\n");
    assert_eq!(
        node.exec(&["web", "cat", "/proc/self/cgroup"]).success(),
        read(format!("/proc/{}/cgroup", task.pid))
    );
    assert_mentions!(node.exec(&["web", "no-such-program"]).failure(), "no-such-program");

    let other = node.service("other", &[]).ask("env NOMAD_ALLOC_ID");
    let mounts = node.output_of(script("mounts", "cat /proc/self/mountinfo /proc/1/mountinfo"));
    assert!(mounts.contains(" /secrets ") && !mounts.contains(&other), "{mounts}");

    // As a namespace's first process it would ignore this.
    node.cli(&["stop", "web"]).success();
    assert_eq!(node.await_status("web", "complete").main().exit(), (130, Signal::SIGINT as i32));
    assert!(!init.is_alive());
}

#[test]
fn no_init_is_left_unreaped() {
    let node = need!(Node::start(""));
    node.submit(script("many", "true").with("count = 10"));
    node.await_count("many", 10, "complete");
    wait_until("the supervisor to have no child", || {
        read(format!("/proc/{0}/task/{0}/children", node.supervisor().pid)).is_empty()
    });
}

#[test]
fn a_task_has_no_hold_on_the_hosts_null_device_our_program_or_its_cgroup() {
    let node = need!(Node::start(""));
    // None would change anything if it worked.
    let commands = ["chmod 666 /dev/stdin", "unshare -U true", "sleep 0 & wait"];
    assert_eq!(succeeding(&node, "tries", &commands), "sleep 0 & wait");
    for process in [node.agent(), node.supervisor()] {
        let program = format!("/proc/{}/exe", process.pid);
        let mode = fs::metadata(&program).unwrap().permissions();
        assert_eq!(
            fs::set_permissions(&program, mode).unwrap_err().kind(),
            std::io::ErrorKind::ReadOnlyFilesystem
        );
    }
}

#[test]
fn a_root_task_that_climbs_out_of_a_chroot_gets_no_further_than_its_own_root() {
    let node = need!(Node::start("client {\noptions { \"user.denylist\" = \"daemon\" }\n}"));
    let task =
        Task::workload(&["climb", "sh ls -d /secrets"]).on(Driver::Exec, &node).with("user = \"root\"");

    assert_eq!(node.output_of(Job::batch("climb", task)), "/secrets\n");
}

#[test]
fn a_volume_cannot_take_the_place_of_the_root() {
    let node = need!(Node::start(""));
    let job = |destination: &str| {
        let mount = format!("volume_mount {{\nvolume = \"shared\"\ndestination = {destination:?}\n}}");
        Job::batch("work", Task::shell("true").by(Driver::Exec).with(&mount))
    };
    assert_mentions!(node.cli(&["validate", &node.job_file(job("/"))]).text(), "in place of the task's root");

    node.submit(job("/local/.."));
    assert_mentions!(node.await_event("work", "Driver Failure").display_message, "place of the task's root");
}
