//! A task that dies after a failed bind says which port and why, though its job has declared no port.

use taskward_tests::{Driver, Job, Node, Task, assert_mentions, need};

pub fn end_after(node: &Node, name: &str, task: Task) -> String {
    node.submit(Job::batch(name, task));
    node.await_end(name).display_message
}

#[test]
fn a_failed_bind_names_the_holder_or_what_the_task_lacks() {
    let node = need!(Node::start_with_bpf(""));
    let stranger = node.stranger();
    stranger.does("serve tcp 127.0.0.1:8001").does("bind udp [::]:8002");
    let holder = format!("held by host process \"stranger\" (pid {})", stranger.pid());
    let binds = |request: &str| Task::workload(&[&format!("bind {request}")]);

    assert_mentions!(end_after(&node, "tcp", binds("tcp 0.0.0.0:8001")), "port 8001/tcp", holder);
    node.collision("tcp", "held", 8001).has("holder_pid", stranger.pid());
    assert_mentions!(
        end_after(&node, "udp", binds("udp 127.0.0.1:8002").on(Driver::Exec, &node)),
        "port 8002/udp",
        holder
    );
    let low = binds("tcp 0.0.0.0:80").with("user = \"nobody\"");
    assert_mentions!(end_after(&node, "low", low), "port 80/tcp", "CAP_NET_BIND_SERVICE");
    assert_mentions!(
        end_after(&node, "far", binds("tcp 192.0.2.77:8003")),
        "8003/tcp on 192.0.2.77",
        "no such address"
    );

    let [retried, unseen] = ["retried", "unseen"].map(|name| node.service(name, &[]));
    node.kill_both();
    unseen.cannot("bind tcp 127.0.0.1:8001").ends("exit 1");
    retried.cannot("bind udp 127.0.0.1:8002");
    stranger.does("close").does("serve tcp 127.0.0.1:8001");
    retried.does("bind udp 127.0.0.1:8002").ends("exit 1");
    node.start_agent();
    assert_mentions!(node.await_end("unseen").display_message, "port 8001/tcp", holder);
    assert_eq!(node.await_end("retried").display_message, "Exit Code: 1");
}
