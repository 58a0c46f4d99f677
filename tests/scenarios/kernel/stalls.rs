//! A task that is alive and cannot work is shown as that.

use taskward_tests::{Cgroup, Node, Signal, assert_mentions, need};

#[test]
fn a_stopped_frozen_or_stuck_task_is_shown_with_who_did_it() {
    let node = need!(Node::start_with_bpf(""));
    let [stopped, frozen, stuck] = ["stopped", "frozen", "stuck"].map(|name| node.service(name, &[]));
    let (stranger, process) = (node.stranger(), stopped.process());
    let who = format!("stranger (pid {}, user root", stranger.pid());

    stranger.does(&format!("kill SIGSTOP {}", process.pid));
    let freezer = Cgroup::of(frozen.pid()).path().join("cgroup.freeze");
    stranger.does(&format!("append {} 1", freezer.display()));
    stuck.begins("stick");
    node.await_why(
        "stopped",
        &[&format!("is stopped by SIGSTOP from {who}"), &format!("kill -CONT {}", process.pid)],
    );
    node.await_why("frozen", &[&format!("it is frozen by {who}")]);
    node.await_why("stuck", &["stuck in the kernel", "state D"]);
    assert_mentions!(node.cli(&["status"]).success(), "is stopped by", "is frozen by", "stuck in the kernel");

    process.signal(Signal::SIGCONT);
    std::fs::write(freezer, "0").unwrap();
    [stopped, frozen].iter().for_each(|task| _ = task.does("say awake"));
    let everything = node.cli(&["why"]).success();
    assert!(
        everything.contains("stuck.group")
            && !everything.contains("stopped")
            && !everything.contains("frozen"),
        "{everything}"
    );
}
