//! Many tasks, and many binds.

use std::collections::BTreeSet;
use std::fs::File;
use std::time::Duration;

use taskward_tests::{Job, Node, Task, need, read, wait_for_within};

const TASKS: usize = 1000;
const LIMIT: Duration = Duration::from_secs(180);

/// Lets a thousand tasks exit at once, with `before` and `after` around the deaths.
fn each_gets_its_own_code(node: &Node, before: impl FnOnce(), after: impl FnOnce()) {
    let gate = File::create(node.path("gate")).expect("create the gate");
    gate.lock().expect("close the gate");
    let wait = format!("gate {}", node.path("gate").display());
    let task = Task::workload(&[&node.append_step("ran", "ran"), &wait, "exit ${NOMAD_ALLOC_INDEX}"]);
    node.submit(Job::batch("crowd", task).with(format!("count = {TASKS}")));
    let runs = || read(node.path("ran")).lines().count();
    wait_for_within(LIMIT, "every task to start", || (runs() >= TASKS).then_some(()));
    node.await_count("crowd", TASKS, "running");

    before();
    gate.unlock().expect("open the gate");
    wait_for_within(LIMIT, "every task to exit", || node.tasks_cgroup().pids().is_empty().then_some(()));
    after();

    let allocs = wait_for_within(LIMIT, "every exit to be reported", || {
        Some(node.allocs("crowd")).filter(|allocs| allocs.iter().all(|alloc| alloc.has_ended()))
    });
    for alloc in &allocs {
        assert_eq!(alloc.main().exit(), (alloc.index() as i32 % 256, 0), "{}", alloc.name);
    }
    let indexes: BTreeSet<_> = allocs.iter().map(|alloc| alloc.index()).collect();
    assert_eq!((allocs.len(), indexes.len(), runs()), (TASKS, TASKS, TASKS));
}

#[test]
fn a_thousand_tasks_that_exit_at_once_each_get_their_own_code() {
    let node = need!(Node::alone());
    node.start_agent();
    each_gets_its_own_code(&node, || (), || ());
}

#[test]
fn a_thousand_tasks_that_exit_while_taskward_is_dead_each_get_their_own_code() {
    let node = need!(Node::alone());
    node.start_agent();
    need!(node.bpf());
    each_gets_its_own_code(&node, || node.kill_both(), || node.start_agent());
}

#[test]
fn a_flood_of_binds_costs_bounded_memory() {
    let node = need!(Node::alone());
    node.start_agent();
    need!(node.bpf());
    node.service("owner", &[8001]);
    let flooder = node.service("flooder", &[]);
    let resident_kib_after = |binds: u32| {
        flooder
            .does(&format!("flood {binds} udp 127.0.0.1:0"))
            .does(&format!("flood {binds} udp 127.0.0.1:8001"));
        node.await_scan();
        let resident = [node.agent(), node.supervisor()].map(|process| process.status("VmRSS"));
        resident.iter().map(|text| text.trim_end_matches(" kB").parse::<u64>().unwrap()).sum::<u64>()
    };

    let (warm, flooded) = (resident_kib_after(10_000), resident_kib_after(250_000));

    assert!(flooded < warm + 8 * 1024, "grew from {warm} KiB to {flooded} KiB");
    assert!(node.ports().binds.len() < 5000, "every bind is remembered");
    assert!(node.agent_log().lines().count() < 1000, "every refusal is logged");
}
