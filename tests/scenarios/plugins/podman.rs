//! `nomad-driver-podman`, with a real podman.

use std::time::Duration;

use taskward_tests::{
    Alloc, Job, Node, Podman, Signal, Task, assert_mentions, await_answer, chaos_settings, names, need, read,
    wait_for, wait_until,
};

const ON_HOST: &str = "network_mode = \"host\"";

fn await_empty(node: &Node, podman: &Podman<'_>) {
    wait_until("every run to be removed", || {
        names(node.data_dir().join("run/plugins-v1").join(Podman::PLUGIN)) == ["output", "process"]
    });
    assert_eq!(podman.containers(), "");
}

#[test]
fn services_and_batch_jobs_run_with_logs_exec_ports_and_a_bridge_group() {
    let node = need!(Node::new());
    let (podman, config) = need!(Podman::start(&node));
    node.configure(&config);
    node.start_agent();
    let server = |name: &str| {
        podman
            .task(Task::workload(&[&format!("answer {name} tcp 0.0.0.0:80"), "say up", "hold"]))
            .with("kill_timeout = \"1s\"")
    };

    node.submit(
        Job::service("grouped", server("grouped")).bridged().port_with("http", "static = 8001\nto = 80"),
    );
    node.submit(
        Job::service("mapped", server("mapped").with_config("ports = [\"http\"]"))
            .port_with("http", "static = 8002\nto = 80"),
    );
    node.submit(Job::batch(
        "errand",
        podman.task(Task::shell("echo $NOMAD_TASK_DIR; exit 3")).with_config(ON_HOST),
    ));

    assert_eq!(node.await_status("errand", "failed").main().exit(), (3, 0));
    wait_until("its output", || node.cli(&["logs", "errand"]).success().ends_with(" /local\n"));
    assert_eq!([8001, 8002].map(|port| await_answer(&format!("127.0.0.1:{port}"))), ["grouped", "mapped"]);
    node.await_status("grouped", "running");
    wait_until("its output", || node.cli(&["logs", "grouped"]).success().ends_with(" up\n"));
    let command = node.exec(&["grouped", "sh", "-c", "cat /proc/1/comm; exit 4"]);
    assert_eq!((&*command.stdout, command.status.code()), ("workload\n", Some(4)), "{}", command.text());
    assert!(node.usage("grouped")["MemoryStats"]["Usage"].as_u64() > Some(0));
    node.await_scan();
    assert!(node.alloc("mapped").events("Port Collision").is_empty(), "{:#?}", node.alloc("mapped"));
    assert_mentions!(
        node.refusal(Job::batch("typo", Task::of("podman", "imgae = \"a\""))),
        "did you mean `image`?"
    );

    for name in ["grouped", "mapped"] {
        node.cli(&["stop", name]).success();
        assert_eq!(node.await_end(name).detail("cause"), "stopped");
    }
    await_empty(&node, &podman);
}

#[test]
fn an_exit_and_its_cause_survive_the_death_of_the_plugin_and_of_us() {
    let node = need!(Node::new());
    let (podman, config) = need!(Podman::start(&node));
    node.configure(&config);
    node.start_agent();
    need!(node.bpf());
    let pids = ["exits", "killed", "lives"].map(|name| {
        node.submit(Job::batch(
            name,
            podman.task(node.puppet_task(name)).with_config(ON_HOST).with("kill_timeout = \"1s\""),
        ));
        node.await_status(name, "running");
        node.puppet(name).process()
    });

    let plugin = node.plugin(Podman::PLUGIN);
    node.kill_both();
    plugin.kill();
    node.puppet("exits").ends("exit 42");
    pids[1].kill();
    node.start_agent();

    assert_eq!(node.await_status("exits", "failed").main().exit(), (42, 0));
    let end = node.await_end("killed");
    assert_eq!((end.signal, end.detail("sender_pid")), (9, &*std::process::id().to_string()));
    assert_eq!(node.exec(&["lives", "echo", "here"]).success(), "here\n");
    assert!(pids[2].is_alive());
    node.cli(&["stop", "lives"]).success();
    await_empty(&node, &podman);
}

#[test]
fn no_container_of_a_plugin_is_doubled_or_left_running_whatever_is_killed() {
    let node = need!(Node::new());
    let (podman, config) = need!(Podman::start(&node));
    node.configure(&config);
    node.start_agent();
    need!(node.bpf());
    let (kills, seed) = chaos_settings(10, 8);
    let mut rng = fastrand::Rng::with_seed(seed);
    node.submit(Job::service(
        "steady",
        podman.task(node.puppet_task("steady")).with_config(ON_HOST).with("kill_timeout = \"1s\""),
    ));
    node.await_status("steady", "running");
    let steady = node.puppet("steady").process();

    for number in 0..kills {
        let (file, pause) = (node.path(&format!("shared/ran-{number}")), [0.0, 0.3, 1.0][rng.usize(..3)]);
        let script = format!("echo ran >> {}; sleep {pause}; exit {}", file.display(), number % 100 + 1);
        node.submit(Job::batch(
            &format!("job-{number}"),
            podman.task(Task::shell(&script)).with_config(ON_HOST),
        ));
        let (plugin, supervisor, victims) = (node.plugin(Podman::PLUGIN), node.supervisor(), rng.u8(1..8));
        // This waits for nothing: it places the fault.
        std::thread::sleep(Duration::from_millis(rng.u64(..1200)));
        let agent = (victims & 1 != 0).then(|| node.end_agent(Signal::SIGKILL));
        [(2, supervisor), (4, plugin)]
            .iter()
            .filter(|(bit, _)| victims & bit != 0)
            .for_each(|(_, process)| process.kill());
        agent.inspect(|_| node.start_agent());
    }

    let mut unknown = 0;
    for number in 0..kills {
        let alloc = node.await_alloc(&format!("job-{number}"), "end", Alloc::has_ended);
        let (runs, end) = (
            read(node.path(&format!("shared/ran-{number}"))).lines().count(),
            alloc.main().only("Terminated"),
        );
        // Only the plugin knows the exit of a container that had ended before we found it.
        if end.detail("cause") == "unknown" {
            unknown += 1;
            assert!(
                runs <= 1 && end.display_message.contains("plugin"),
                "seed {seed}: {runs} runs of {alloc:#?}"
            );
        } else {
            assert_eq!((runs, end.exit_code as u64), (1, number % 100 + 1), "seed {seed}: {alloc:#?}");
        }
    }
    eprintln!("chaos of podman: {kills} kills, {unknown} exits unknown");
    assert!(steady.is_alive());
    let expected = format!("main-{}\n", node.alloc("steady").id);
    wait_for("only the service to run", || {
        (podman.run(&["ps", "--format", "{{.Names}}"]) == expected).then_some(())
    });
}
