//! A kill by the OOM killer is an event at once, also if the task lives on.

use taskward_tests::{Driver, Event, Job, Node, Task, assert_mentions, need};

use super::deaths::start;

const LIMIT: u64 = 32 << 20;

fn await_kills(node: &Node, job: &str, count: usize) -> Vec<Event> {
    let alloc =
        node.await_alloc(job, "have its OOM kills", |alloc| alloc.events("Out of Memory").len() >= count);
    alloc.events("Out of Memory").into_iter().cloned().collect()
}

pub fn each_kill_is_reported_once(node: &Node, driver: Driver) {
    let [(job, task)] = start(node, driver, ["hungry"], "resources { memory = 32 }");
    task.ask("await-child devour");
    let kill = &await_kills(node, &job, 1)[0];
    kill.has("victim_command", "workload").has("oom_scope", "task").has("memory_limit_bytes", LIMIT);
    assert!(
        kill.detail("memory_peak_bytes").parse::<u64>().expect("a peak").abs_diff(LIMIT) < 1 << 20,
        "{kill:?}"
    );
    assert_ne!(kill.detail("victim_pid").parse::<u32>().expect("a pid"), task.pid());
    assert_mentions!(node.why(&job), "is running", "reached its memory limit (limit 32 MiB", "Raise");

    node.kill_both();
    task.ask("await-child devour");
    let restarted = taskward_tests::now();
    node.start_agent();
    assert!(await_kills(node, &job, 2)[1].time() < restarted + std::time::Duration::from_millis(25));

    let pid = task.pid();
    task.ends("devour");
    node.await_end(&job).has("cause", "oom").has("oom_killed", true);
    let kills = await_kills(node, &job, 3);
    assert_eq!(kills.len(), 3);
    kills[2].has("victim_pid", pid).has("oom_scope", "task");
}

#[test]
fn a_workers_kill_is_reported_at_once_and_also_if_nothing_of_ours_was_alive() {
    let node = need!(Node::start_with_bpf(""));
    [Driver::RawExec, Driver::Exec].into_iter().for_each(|driver| each_kill_is_reported_once(&node, driver));
}

#[test]
fn a_kill_in_a_pipeline_is_the_cause_though_it_breaks_the_pipe() {
    let node = need!(Node::start_with_bpf(""));
    let script = format!("yes | {} devour", taskward_tests::workload().display());
    for (name, script) in [("passed-on", script.clone()), ("swallowed", script + "; exit 0")] {
        node.submit(Job::batch(name, Task::shell(&script).with("resources { memory = 32 }")));
    }
    node.await_end("passed-on").has("cause", "oom").has("exit_code", 137);
    node.await_end("swallowed").has("cause", "exit");
    assert_eq!(node.cli(&["why"]).success().matches("reached its memory limit").count(), 2);
}

#[test]
fn memory_that_runs_out_above_the_task_is_not_blamed_on_its_limit() {
    let node = need!(Node::start_with_bpf(""));
    let [(job, task)] = start(&node, Driver::RawExec, ["modest"], "resources { memory = 400 }");
    let parent = node.tasks_cgroup();
    for cgroup in parent.twins().into_iter().chain([parent]) {
        // Only one hierarchy has each file.
        for file in ["memory.max", "memory.limit_in_bytes"].map(|file| cgroup.path().join(file)) {
            file.exists().then(|| std::fs::write(file, LIMIT.to_string()).unwrap());
        }
    }
    task.ask("await-child devour");
    await_kills(&node, &job, 1)[0].has("oom_scope", "host").has("memory_limit_bytes", 400 << 20);
    assert_mentions!(node.why(&job), "A higher limit would not help");
}

#[test]
fn without_bpf_a_kill_has_no_victim_and_a_signal_no_sender() {
    let node = need!(Node::start(r#"taskward { bpf = "off" }"#));
    let [(job, task), (killed, other)] =
        start(&node, Driver::RawExec, ["hungry", "killed"], "resources { memory = 32 }");
    task.ask("await-child devour");
    await_kills(&node, &job, 1)[0].has("victim_pid", "").has("memory_limit_bytes", LIMIT);
    task.ends("exit 3");
    node.await_end(&job).has("cause", "exit").has("oom_killed", true);
    assert_eq!(await_kills(&node, &job, 1).len(), 1);

    other.ends("crash segv");
    node.await_end(&killed).has("cause", "signal").has("sender_pid", "").has("fault_address", "");
}
