//! Nothing of a run outlasts it, nothing runs twice, and no other process is taken for a task.

use std::path::Path;
use std::time::{Duration, Instant};

use taskward_tests::{Job, Node, Signal, Task, names, need, read, scaled_timeout, wait_until};

#[test]
fn a_daemon_left_by_a_crash_is_gone_before_the_next_run() {
    let node = need!(Node::start(""));
    // The daemon inherits the lock, so a run gets it only if the one before has left nothing.
    let script = format!(
        "exec 9> local/lock; flock -n 9 && echo alone >> {ran:?}; setsid sleep 1000 & exit 1",
        ran = node.path("ran")
    );

    node.submit(Job::batch("leaky", Task::shell(&script)).restart(9, "1ms", "10m", "fail"));

    node.await_status("leaky", "failed");
    assert_eq!(read(node.path("ran")), "alone\n".repeat(10));
    assert_eq!(node.tasks_cgroup().pids(), [0; 0]);
}

#[test]
fn a_task_that_exits_123_on_its_stop_signal_is_reported_as_123() {
    let node = need!(Node::start(""));
    node.submit(Job::service("web", node.lingering_task("web")));
    let web = node.puppet("web");
    web.child("hold");

    node.cli(&["stop", "web", "--detach"]).success();
    web.does("await-signal SIGTERM").ends("exit 123");

    assert_eq!(node.await_status("web", "complete").main().exit(), (123, 0));
}

#[test]
fn a_finished_batch_task_never_runs_again_wherever_the_agent_was_killed() {
    const ROUNDS: usize = 40;
    let node = need!(Node::start_with_bpf(""));
    let allocs = node.data_dir().join("alloc");
    for round in 0..ROUNDS {
        let name = format!("once-{round}");
        // It has attempts left, so an exit that went missing would show as a second run.
        let job = Job::batch(&name, Task::workload(&[&node.append_step("ran", &name)]));
        let file = node.job_file(job.restart(3, "1ms", "10m", "fail"));
        let (agent, supervisor) = (node.agent(), node.supervisor());
        let submission = node.spawn(&mut node.command(&["run", "--detach", &file]));

        // A run takes milliseconds, which the harness's waits would step over.
        let deadline = Instant::now() + scaled_timeout(Duration::from_secs(30));
        while names(&allocs).len() <= round {
            assert!(Instant::now() < deadline, "{name} got no directory: {}", submission.stderr());
            std::thread::sleep(Duration::from_micros(100));
        }
        // Not a wait: it moves the kill through the run, from its set-up to past its end.
        std::thread::sleep(Duration::from_micros(30 * (round * round) as u64));
        agent.signal(Signal::SIGKILL);
        if round % 2 == 1 {
            supervisor.kill();
        }
        let _ = (node.end_agent(Signal::SIGKILL), submission.finish());
        node.start_agent();

        node.await_status(&name, "complete");
    }

    assert_eq!(
        read(node.path("ran")),
        (0..ROUNDS).map(|round| format!("once-{round}\n")).collect::<String>()
    );
    assert_eq!(node.all_allocs().len(), ROUNDS);
}

fn a_stranger_with_the_saved_pid_is_left_alone(bpf: &str) {
    let mut node = need!(Node::new());
    need!(node.enter_pid_namespace());
    node.configure(&format!("taskward {{ bpf = {bpf:?} }}"));
    node.start_agent();
    node.submit(Job::service("web", node.lingering_task("web")).restart(1, "10ms", "10m", "fail"));
    node.await_status("web", "running");
    let web = node.puppet("web");
    let (outer, saved) = (web.pid(), web.process().inner_pid().expect("a pid in the namespace"));
    node.kill_both();
    web.ends("exit 1");
    wait_until("the pid to be free", || !Path::new(&format!("/proc/{outer}")).exists());
    let stranger = need!(node.stranger_with_pid(saved));

    node.start_agent();

    node.await_alloc("web", "run again", |alloc| alloc.events("Started").len() == 2);
    node.cli(&["stop", "web", "--detach"]).success();
    web.does("await-signal SIGTERM").ends("exit 0");
    node.await_status("web", "complete");
    node.cli(&["teardown"]).success();
    // It blocks no signal, so either of a stop's would have ended it.
    assert_eq!(stranger.does("say unharmed").process().inner_pid(), Some(saved));
}

#[test]
fn a_stranger_with_a_tasks_saved_pid_is_neither_adopted_nor_signalled() {
    a_stranger_with_the_saved_pid_is_left_alone("auto");
}

#[test]
fn without_bpf_a_stranger_with_a_tasks_saved_pid_is_neither_adopted_nor_signalled() {
    a_stranger_with_the_saved_pid_is_left_alone("off");
}

#[test]
fn a_task_that_has_left_its_cgroup_is_still_adopted_and_can_be_stopped() {
    let node = need!(Node::start(""));
    let task = node.service("wanderer", &[]).process();
    node.move_out(&task);

    node.kill_both();
    node.start_agent();

    assert_eq!(
        node.await_status("wanderer", "running").main().only("Started").detail("pid"),
        task.pid.to_string()
    );
    node.cli(&["stop", "wanderer"]).success();
    task.await_death();
}
