//! `teardown` leaves no process, cgroup, mount or pin.

use taskward_tests::{Node, mounts_under, names, need};

fn leaves_nothing(prepare: impl FnOnce(&Node)) {
    let node = need!(Node::start_with_bpf("taskward { enforce_host_ports = true }"));
    let (web, stranger) = (node.service("web", &[8001]), node.stranger());
    web.does("block SIGTERM").child("hold");
    stranger.cannot("bind tcp 127.0.0.1:8001");
    assert!(!mounts_under(&node.data_dir()).is_empty());
    prepare(&node);

    node.cli(&["teardown"]).success();

    assert_eq!(node.pids(), [0; 0]);
    assert!(node.tasks_cgroup().children().is_empty(), "{:?}", node.tasks_cgroup().children());
    assert!(mounts_under(&node.data_dir()).is_empty(), "{:?}", mounts_under(&node.data_dir()));
    assert_eq!(names(node.data_dir().join("bpf")), [""; 0]);
    // The kernel detaches an unpinned link a moment later. The stranger itself was not ours to end.
    taskward_tests::wait_until("the guard to go", || stranger.ask("bind tcp 127.0.0.1:8001") == "ok");
    node.cli(&["teardown"]).success();
}

#[test]
fn teardown_under_a_running_agent_leaves_nothing() {
    leaves_nothing(|_| ());
}

#[test]
fn teardown_with_no_agent_or_supervisor_leaves_nothing() {
    leaves_nothing(Node::kill_both);
}
