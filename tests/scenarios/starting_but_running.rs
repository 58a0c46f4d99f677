//! `starting-but-running`: after a Nomad client restart that also killed its helpers, a log hook failed, a
//! running task showed as pending, and the job's summary counted an allocation that did not exist.

use std::fs;
use std::net::UdpSocket;
use std::time::Duration;

use taskward_tests::{Blocker, Driver, Engine, Job, Node, Signal, need, read, wait_for_within, wait_until};

const COUNT: usize = 100;

fn sorted(mut pids: Vec<u32>) -> Vec<u32> {
    pids.sort_unstable();
    pids
}

#[test]
fn a_hundred_tasks_show_as_running_after_a_restart_that_breaks_or_hangs_their_logs() {
    [Driver::RawExec, Driver::Exec].into_iter().for_each(a_hundred_show_as_running);
}

fn a_hundred_show_as_running(driver: Driver) {
    let node = need!(Node::alone());
    node.start_agent();
    let task = node.puppet_task("member-${NOMAD_ALLOC_INDEX}").on(driver, &node);
    node.submit(
        Job::service("fleet", task).restart(3, "10ms", "10m", "fail").with(format!("count = {COUNT}")),
    );
    let mut allocs = node.await_count("fleet", COUNT, "running");
    allocs.sort_by_key(|alloc| alloc.index());
    let members: Vec<_> = (0..COUNT).map(|index| node.puppet(&format!("member-{index}"))).collect();
    members.iter().for_each(|member| _ = member.does("say before"));
    let pids = sorted(node.tasks_cgroup().pids());
    assert_eq!(pids.len(), if driver == Driver::Exec { 2 * COUNT } else { COUNT });
    let logs: Vec<_> = allocs.iter().map(|alloc| node.alloc_dir(alloc).join("alloc/logs")).collect();
    wait_until("every first line", || logs.iter().all(|it| read(it.join("main.stdout.0")) == "before\n"));

    node.kill_both();
    for directory in &logs[1..30] {
        fs::remove_dir_all(directory).expect("prepare its files");
        fs::write(directory, "not a directory").expect("prepare its files");
    }
    let blocker = need!(Blocker::on_open(&logs[0].join("main.stdout.0")));
    for member in &members {
        member.does("say after");
    }
    node.start_agent();

    let all_run_as_before = || {
        let allocs = node.allocs("fleet");
        assert_eq!(allocs.len(), COUNT);
        for alloc in allocs {
            let state = (alloc.client_status.as_str(), alloc.main().state.as_str(), alloc.main().restarts);
            assert_eq!(state, ("running", "running", 0), "{alloc:#?}");
        }
        assert_eq!(node.metric("taskward_allocations", &[("status", "running")]), COUNT as f64);
        assert_eq!(node.metric("taskward_allocations", &[]), COUNT as f64);
        assert_eq!(sorted(node.tasks_cgroup().pids()), pids);
    };
    // The very first answer must be right, and not only a later one.
    all_run_as_before();
    blocker.await_catch();
    all_run_as_before();

    drop(blocker);
    for directory in [&logs[0], &logs[COUNT - 1]] {
        wait_until("the second line", || read(directory.join("main.stdout.0")) == "before\nafter\n");
    }
    node.await_metric("taskward_log_dropped_bytes_total", &[], 1.0);
    all_run_as_before();
    node.cli(&["stop", "fleet"]).success();
    assert_eq!(node.tasks_cgroup().pids(), [0; 0]);
}

/// In the form in which Nomad 0.9 exported jobs.
const EXPORT: &str = include_str!("starting_but_running.json");

/// More than the 24 at which it was seen to get worse.
const EXPORTED: usize = 26;

#[test]
fn containers_of_an_old_export_show_as_running_after_a_restart_with_broken_logs_and_a_frozen_engine() {
    let node = need!(Node::alone());
    let engine = need!(Engine::start(&node));
    node.configure("plugin \"docker\" { config {\nallow_caps = [\"sys_nice\", \"setuid\"]\nvolumes { enabled = true }\n} }");
    node.start_agent();
    let syslog = UdpSocket::bind("127.0.0.1:5514").unwrap();
    let file = node.path("export.json");
    fs::write(&file, EXPORT.replace("/srv/shared", &node.path("shared").to_string_lossy())).unwrap();
    node.cli(&["run", "--detach", &file.to_string_lossy()]).success();

    let allocs = wait_for_within(Duration::from_secs(120), "all to run", || {
        Some(node.allocs("fleet")).filter(|allocs| {
            allocs.iter().filter(|alloc| alloc.client_status == "running").count() == EXPORTED
        })
    });
    let logs: Vec<_> = allocs.iter().map(|alloc| node.alloc_dir(alloc).join("alloc/logs")).collect();
    wait_until("every first line", || logs.iter().all(|it| read(it.join("main.stdout.0")) == "before\n"));
    assert!(syslog.recv(&mut [0; 64]).is_ok());
    let container = engine.inspect("fleet");
    assert_eq!(
        [
            &container["Config"]["Labels"]["team"],
            &container["Config"]["Labels"]["tier"],
            &container["HostConfig"]["NetworkMode"]
        ],
        ["core", "", "host"]
    );

    node.kill_both();
    for directory in &logs[1..10] {
        fs::remove_dir_all(directory).unwrap();
        fs::write(directory, "not a directory").unwrap();
    }
    let blocker = need!(Blocker::on_open(&logs[0].join("main.stdout.0")));
    let started = || {
        node.allocs("fleet")
            .iter()
            .map(|alloc| alloc.main().only("Started").detail("pid").parse().unwrap())
            .collect::<Vec<u32>>()
    };
    engine.process().signal(Signal::SIGSTOP);
    node.start_agent();

    let all_run_as_before = || {
        for alloc in node.allocs("fleet") {
            assert_eq!(
                (&*alloc.client_status, &*alloc.main().state, alloc.main().restarts),
                ("running", "running", 0),
                "{alloc:#?}"
            );
        }
        assert_eq!(node.metric("taskward_allocations", &[("status", "running")]), EXPORTED as f64);
        assert_eq!(node.metric("taskward_allocations", &[]), EXPORTED as f64);
        assert!(started().iter().all(|pid| node.tasks_cgroup().pids().contains(pid)));
    };
    all_run_as_before();
    node.cli(&["signal", "fleet", "-s", "SIGHUP"]).success();
    engine.process().signal(Signal::SIGCONT);
    blocker.await_catch();
    wait_until("the second line", || read(logs[EXPORTED - 1].join("main.stdout.0")) == "before\nafter\n");
    node.await_metric("taskward_log_dropped_bytes_total", &[], 1.0);
    all_run_as_before();
    drop(blocker);
    wait_until("the held line", || read(logs[0].join("main.stdout.0")) == "before\nafter\n");

    node.cli(&["stop", "fleet"]).success();
    for alloc in node.allocs("fleet") {
        assert_eq!(alloc.main().exit(), (2, 0), "it was not SIGINT that ended it");
        alloc.main().only("Killing").has("kill_timeout", "15s");
    }
}
