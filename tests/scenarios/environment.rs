//! What a task is given, and what it is not.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;

use taskward_tests::{Driver, Job, Node, Process, Task, assert_mentions, names, need, program, read};

#[test]
fn a_task_has_nomads_variables_and_directories() {
    let node = need!(Node::start(r#"datacenter = "ams""#));
    let task = node.puppet_task("web").with(r#"meta { tier = "gold" }"#);
    node.submit(Job::service("web", task).port_with("http", "static = 8001").dynamic_ports(1));
    let (web, alloc) = (node.puppet("web"), node.await_status("web", "running"));
    let directory = node.alloc_dir(&alloc);
    let path = |name| directory.join(name).to_string_lossy().into_owned();

    for (name, value) in [
        ("NOMAD_ALLOC_ID", alloc.id.as_str()),
        ("NOMAD_SHORT_ALLOC_ID", &alloc.id[..8]),
        ("NOMAD_ALLOC_NAME", "web.group[0]"),
        ("NOMAD_ALLOC_INDEX", "0"),
        ("NOMAD_JOB_ID", "web"),
        ("NOMAD_JOB_NAME", "web"),
        ("NOMAD_GROUP_NAME", "group"),
        ("NOMAD_TASK_NAME", "main"),
        ("NOMAD_NAMESPACE", "default"),
        ("NOMAD_DC", "ams"),
        ("NOMAD_REGION", "global"),
        ("NOMAD_META_tier", "gold"),
        ("NOMAD_ALLOC_DIR", &path("alloc")),
        ("NOMAD_TASK_DIR", &path("main/local")),
        ("NOMAD_SECRETS_DIR", &path("main/secrets")),
        ("NOMAD_IP_http", "127.0.0.1"),
        ("NOMAD_PORT_http", "8001"),
        ("NOMAD_HOST_PORT_http", "8001"),
        ("NOMAD_ADDR_http", "127.0.0.1:8001"),
        ("NOMAD_PORT_d0", &alloc.ports()["d0"].1.to_string()),
    ] {
        assert_eq!(web.ask(&format!("env {name}")), value, "{name}");
    }
    for name in ["alloc/logs", "alloc/data", "alloc/tmp", "main/local", "main/secrets", "main/tmp"] {
        assert!(directory.join(name).is_dir(), "{name} is missing");
    }
    assert_mentions!(read("/proc/self/mounts"), format!("{} tmpfs", path("main/secrets")));
    assert_eq!(fs::read_link(format!("/proc/{}/cwd", web.pid())).unwrap(), directory.join("main"));
}

#[test]
fn arguments_and_variables_are_interpolated() {
    let node = need!(Node::start("name = \"box\"\nclient {\nmeta { rack = \"r4\" }\n}"));
    let step = "say ${NOMAD_PORT_p8001} ${node.unique.name} ${node.datacenter} ${meta.rack} ${attr.kernel.name} ${URL}";
    let task = Task::workload(&[step, "sh echo $URL"]).with(r#"env { URL = "http://${NOMAD_ADDR_p8001}/" }"#);

    node.submit(Job::batch("echo", task).ports(&[8001]));

    node.await_output("echo", "8001 box dc1 r4 linux http://127.0.0.1:8001/\nhttp://127.0.0.1:8001/\n");
}

#[test]
fn a_task_runs_as_its_user_in_its_work_dir_and_can_write_where_it_should() {
    let node = need!(Node::start(""));
    // Reopening /dev/stdout needs the pipe to be the user's own.
    let script = "id -un; id -G | wc -w; pwd -P; \
                  touch $NOMAD_TASK_DIR/a $NOMAD_SECRETS_DIR/a $NOMAD_ALLOC_DIR/data/a && echo wrote >/dev/stdout";
    let work_dir = node.path("tmp");
    let task =
        Task::shell(script).with(r#"user = "nobody""#).with_config(&format!("work_dir = {work_dir:?}"));

    node.submit(Job::batch("who", task));

    node.await_status("who", "complete");
    node.await_output("who", &format!("nobody\n1\n{}\nwrote\n", work_dir.display()));
}

#[test]
fn an_agent_that_was_started_with_its_signals_blocked_still_hears_them() {
    let node = need!(Node::new());
    let mut agent = node.command(&["agent"]);
    let block = || Ok(nix::sys::signal::SigSet::all().thread_block()?);
    // SAFETY: between fork and exec this makes one system call.
    node.spawn_agent(unsafe { agent.pre_exec(block) });
    node.await_agent();
    node.end_agent(taskward_tests::Signal::SIGTERM).success();
}

#[test]
fn a_task_inherits_no_stray_descriptor_signal_mask_or_secret() {
    let node = need!(Node::new());
    let secrets = ["NOMAD_TOKEN", "VAULT_TOKEN", "TASKWARD_ANYTHING", "APP_SECRET_KEY", "DB_PASSWORD"];
    let mut agent = node.command(&["agent"]);
    agent.envs(secrets.map(|name| (name, "hunter2"))).env("HARMLESS", "inherited");
    let stray = File::create(node.path("stray")).unwrap();
    let pollute = move || {
        nix::sys::signal::SigSet::from(taskward_tests::Signal::SIGUSR2).thread_block()?;
        // SAFETY: plain system calls, on an open descriptor and with no handler.
        unsafe {
            libc::dup(stray.as_raw_fd());
            libc::signal(libc::SIGHUP, libc::SIG_IGN);
        }
        Ok(())
    };
    // SAFETY: between fork and exec this only makes system calls.
    node.spawn_agent(unsafe { agent.pre_exec(pollute) });
    node.await_agent();
    node.service("neighbour", &[8001]);

    // Not the workload, whose runtime changes its own signals.
    node.submit(Job::service("idle", Task::command("sleep", &["1000"])));

    let alloc = node.await_status("idle", "running");
    let task = Process::open(alloc.main().only("Started").detail("pid").parse().unwrap()).unwrap();
    // While it starts, it has libraries and locales open.
    taskward_tests::wait_until("only the standard descriptors to be open", || {
        task.status("State").starts_with('S') && names(format!("/proc/{}/fd", task.pid)) == ["0", "1", "2"]
    });
    assert_eq!([task.status("SigBlk"), task.status("SigIgn")], ["0000000000000000"; 2]);
    let environment = read(format!("/proc/{}/environ", task.pid));
    assert_mentions!(environment, "HARMLESS=inherited");
    assert!(!environment.contains("hunter2"), "a secret reached the task");
}

#[test]
fn another_user_can_neither_plant_a_command_in_a_tasks_directories_nor_read_its_secrets() {
    let node = need!(Node::start(""));
    let script = "for file in ../main/sleep ../main/local/sleep; do touch $file && exit 1; done; \
                  ls ../main/secrets && exit 2; touch local/own ../alloc/data/shared secrets/own";
    let intruder = Task::shell(script).named("intruder").with("user = \"nobody\"");

    node.submit(Job::batch("job", Task::shell("true")).with(intruder));

    assert_eq!(node.await_status("job", "complete").task_states["intruder"].exit(), (0, 0));
}

#[test]
fn arguments_that_expand_beyond_what_linux_takes_fail_the_start_and_nothing_else() {
    let node = need!(Node::start(""));
    let supervisor = node.supervisor();
    let task = Task::command("/bin/true", &["${BIG}"; 200]).template(
        "local/env",
        &format!("BIG={}", "x".repeat(100_000)),
        "env = true",
    );

    node.submit(Job::batch("job", task));

    let alloc = node.await_status("job", "failed");
    assert_mentions!(alloc.main().only("Driver Failure").display_message, "limit of 4 MiB");
    assert!(supervisor.is_alive());
}

#[test]
fn an_exec_task_inherits_only_the_path_the_language_and_the_time_zone() {
    let node = need!(Node::new());
    let variables = [("DATABASE_URL", "postgres://u:hunter2@db"), ("TZ", "UTC"), ("LC_TIME", "C")];
    node.spawn_agent(node.command(&["agent"]).envs(variables));
    node.await_agent();
    let task = Task::shell("env; cat /local/seen").by(Driver::Exec).template(
        "local/seen",
        r#"{{ env "DATABASE_URL" }}"#,
        "",
    );

    let environment = node.output_of(Job::batch("env", task));

    assert_mentions!(environment, "TZ=UTC", "LC_TIME=C", "PATH=");
    assert!(!environment.contains("hunter2"), "{environment}");
}

#[test]
fn an_allocation_is_closed_to_all_users_of_the_host_but_those_that_its_job_names() {
    let node = need!(Node::start(""));
    need!(program("setpriv"));
    let become_user = |uid, gid| format!("setpriv --reuid={uid} --regid={gid} --clear-groups");
    let script = format!(
        "{} cat $NOMAD_SECRETS_DIR/by-uid; {} cat $NOMAD_TASK_DIR/by-uid; {} cat $NOMAD_SECRETS_DIR/by-gid; {} cat secrets/by-perms",
        become_user(4001, 4001),
        become_user(4002, 4002),
        become_user(4003, 5000),
        become_user(4004, 4004),
    );
    let dropper = Task::shell(&script)
        .template("secrets/by-uid", "1", "uid = 4001\nperms = \"600\"")
        .template("local/by-uid", "2", "uid = 4002\nperms = \"600\"")
        .template("secrets/by-gid", "3", "gid = 5000\nperms = \"640\"")
        .template("secrets/by-perms", "4", "");
    assert_eq!(node.output_of(Job::batch("dropper", dropper)), "1234");

    for (job, user) in [("as-root", ""), ("as-nobody", "user = \"nobody\"")] {
        node.output_of(Job::batch(job, Task::shell("echo private | tee $NOMAD_TASK_DIR/by-uid").with(user)));
    }
    for job in ["dropper", "as-root", "as-nobody"] {
        for file in ["main/local/by-uid", "alloc/logs/main.stdout.0"] {
            let path = node.alloc_dir(&node.alloc(job)).join(file);
            let mut cat = node.outsider("/bin/sh".as_ref());
            cat.arg("-c").arg(format!("LC_ALL=C {} cat {path:?}", become_user(4100, 4100)));
            let said = node.spawn(&mut cat).finish().failure();
            assert_mentions!(said, "Permission denied");
        }
    }
}
