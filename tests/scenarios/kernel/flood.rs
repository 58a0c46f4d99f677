//! One task's flood of binds harms no other task.

use taskward_tests::{Node, Signal, need};

#[test]
fn a_flood_pushes_out_no_exit_and_no_collision_and_is_counted_and_followed_by_a_scan() {
    let node = need!(Node::start_with_bpf(""));
    node.service("owner", &[8001, 8002]);
    let flooder = node.service("flooder", &[8003]);
    let (thief, quitter) = (node.service("thief", &[]), node.service("quitter", &[]));
    let scans = node.metric("taskward_port_scans_total", &[]);

    // With nobody reading, each half alone is more than the kernel's buffer holds.
    node.agent().signal(Signal::SIGSTOP);
    node.supervisor().kill();
    flooder.does("flood 8000 udp 127.0.0.1:0").does("flood 8000 udp 127.0.0.1:8001");
    flooder.does("serve tcp 127.0.0.1:8003");
    thief.cannot("bind tcp 127.0.0.1:8002");
    quitter.ends("exit 42");
    node.agent().signal(Signal::SIGCONT);

    assert_eq!(node.await_status("quitter", "failed").main().exit(), (42, 0));
    node.collision("thief", "refused", 8002);
    node.collision("owner", "attempted", 8002);
    node.await_metric("taskward_bind_events_dropped_total", &[], 1.0);
    node.await_metric("taskward_port_scans_total", &[], scans + 1.0);
    assert_eq!(node.await_lease(8003, "bound").holders[0].pid, Some(flooder.pid()));
    // The flooder's own history survives its flood too.
    node.await_status("flooder", "running").main().only("Started");
}
