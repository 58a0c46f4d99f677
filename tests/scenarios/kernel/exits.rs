//! An exit is reported as it happened, whoever was there to see it.

use std::time::Duration;

use taskward_tests::{Driver, Job, Node, Task, need, now, read};

struct Case {
    name: &'static str,
    /// Steps before the task becomes a puppet.
    first: &'static [&'static str],
    last: &'static str,
    exit: (i32, i32),
}

const CASES: &[Case] = &[
    Case { name: "success", first: &[], last: "exit 0", exit: (0, 0) },
    Case { name: "code", first: &[], last: "exit 42", exit: (42, 0) },
    Case { name: "code-like-a-signal", first: &[], last: "exit 137", exit: (137, 0) },
    Case { name: "killed", first: &[], last: "raise SIGKILL", exit: (137, 9) },
    Case { name: "threads", first: &["threads 4"], last: "exit 43", exit: (43, 0) },
    Case { name: "threads-signal", first: &["threads 4"], last: "raise SIGUSR1", exit: (138, 10) },
    Case { name: "leader-first", first: &["leader-leaves 3"], last: "exit 7", exit: (7, 0) },
    Case { name: "last-thread", first: &["leader-leaves 3"], last: "exit-thread 8", exit: (8, 0) },
    Case { name: "children", first: &["await-child exit 9", "child hold"], last: "exit 44", exit: (44, 0) },
    Case { name: "children-signal", first: &["child hold"], last: "raise SIGTERM", exit: (143, 15) },
];

/// Ends a task in each way, with `before` and `after` around all the deaths.
fn every_exit_is_exact(node: &Node, driver: Driver, before: impl FnOnce(), after: impl FnOnce()) {
    for case in CASES {
        let (record, obey) =
            (node.append_step(&format!("shared/{}", case.name), "ran"), node.puppet(case.name).obey());
        let steps = [&[record.as_str()], case.first, &[obey.as_str()]].concat();
        node.submit(Job::batch(case.name, Task::workload(&steps).on(driver, node)));
    }
    for case in CASES {
        node.puppet(case.name).process();
        node.await_status(case.name, "running");
    }

    before();
    // Room for converting between clocks, and far less than an agent takes to start.
    let slack = Duration::from_millis(25);
    let end = |case: &Case| {
        let earliest = now() - slack;
        node.puppet(case.name).ends(case.last);
        earliest..now() + slack
    };
    let deaths: Vec<_> = CASES.iter().map(end).collect();
    after();

    for (case, death) in CASES.iter().zip(deaths) {
        let name = case.name;
        let alloc = node.await_status(name, if case.exit == (0, 0) { "complete" } else { "failed" });
        let task = alloc.main();
        assert_eq!(task.exit(), case.exit, "{name}");
        assert_eq!((task.state.as_str(), task.failed, task.restarts), ("dead", case.exit != (0, 0), 0));
        let terminated = task.only("Terminated").has("oom_killed", false).has("exit_code", case.exit.0);
        assert!(death.contains(&terminated.time()), "{name} died in {death:?}: {terminated:?}");
        assert_eq!(read(node.path("shared").join(name)), "ran\n", "{name}");
    }
    assert_eq!(node.tasks_cgroup().pids(), [0; 0], "children outlived their tasks");
}

#[test]
fn an_exit_has_its_exact_cause_and_time() {
    for driver in [Driver::RawExec, Driver::Exec] {
        let node = need!(Node::start_with_bpf(""));
        every_exit_is_exact(&node, driver, || (), || ());
        node.await_metric("taskward_task_exits_total", &[], CASES.len() as f64);
    }
}

#[test]
fn an_exit_while_agent_and_supervisor_are_dead_has_its_exact_cause_and_time() {
    for driver in [Driver::RawExec, Driver::Exec] {
        let node = need!(Node::start_with_bpf(""));
        every_exit_is_exact(&node, driver, || node.kill_both(), || node.start_agent());
        node.await_metric("taskward_task_exits_total", &[("witness", "slot")], CASES.len() as f64);
        assert!(node.alloc("code").events("Log Gap").is_empty());
    }
}
