//! `dev`, the throwaway agent.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use nix::sys::signal::killpg;
use nix::unistd::Pid;
use taskward_tests::{Job, Node, Puppet, Running, Signal, assert_mentions, mounts_under, need, wait_until};

/// Starts `dev` as a shell would, in its own process group. Returns it, its task and its data directory.
fn start(node: &Node, kind: &str) -> (Running, Puppet, PathBuf) {
    let file = node.job_file(Job::new(kind, "trial", node.puppet_task("trial")).dynamic_ports(1));
    let dev = node.spawn(node.bare_command(&["dev", &file]).process_group(0));
    let task = node.puppet("trial");
    let shared = PathBuf::from(task.does("serve-leases").ask("env NOMAD_ALLOC_DIR"));
    let data_dir = shared.ancestors().nth(3).expect("<data>/alloc/<id>/alloc").to_owned();
    (dev, task, data_dir)
}

#[track_caller]
fn nothing_remains(node: &Node, data_dir: &std::path::Path) {
    assert_eq!(node.pids(), [0; 0]);
    assert!(node.tasks_cgroup().children().is_empty(), "{:?}", node.tasks_cgroup().children());
    assert!(mounts_under(data_dir).is_empty(), "{:?}", mounts_under(data_dir));
    assert!(!data_dir.exists(), "{data_dir:?} remains");
}

#[test]
fn dev_shows_events_and_logs_and_removes_everything_when_the_job_ends() {
    let node = need!(Node::new());
    let (dev, task, data_dir) = start(&node, "batch");

    task.does("say to-stdout").does("complain to-stderr").ends("exit 0");

    let outcome = dev.finish();
    assert_mentions!(outcome.text(), "Started", "to-stdout", "to-stderr", "Terminated");
    outcome.success();
    nothing_remains(&node, &data_dir);
}

#[test]
fn dev_fails_when_its_job_does() {
    let node = need!(Node::new());
    let (dev, task, data_dir) = start(&node, "batch");

    task.ends("exit 73");

    assert_mentions!(dev.finish().failure(), 73);
    nothing_remains(&node, &data_dir);
}

#[test]
fn dev_removes_everything_on_ctrl_c() {
    let node = need!(Node::new());
    let (dev, task, data_dir) = start(&node, "service");
    task.does("say serving").child("hold");
    wait_until("the output to be shown", || (dev.stdout() + &dev.stderr()).contains("serving"));

    // A terminal signals the whole group.
    killpg(Pid::from_raw(dev.process().pid.try_into().unwrap()), Signal::SIGINT).unwrap();

    let _ = dev.finish();
    nothing_remains(&node, &data_dir);
}
