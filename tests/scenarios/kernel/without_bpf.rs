//! With BPF off, pidfds and socket diagnostics do what they can, and the rest is called unknown.

use taskward_tests::{Node, assert_mentions, names, need, wait_until};

const OFF: &str = r#"taskward { bpf = "off" }"#;

#[test]
fn the_log_doctor_and_a_metric_say_that_bpf_is_off() {
    let node = need!(Node::start(OFF));

    assert_mentions!(node.agent_log(), "BPF");
    assert_mentions!(node.http("GET", "/metrics").1, "taskward_bpf_active 0");
    let report = node.cli(&["doctor"]).text();
    assert!(report.lines().any(|line| line.contains("BPF") && line.contains("off")), "{report}");
    assert_eq!(names(node.data_dir().join("bpf")), [""; 0]);
}

#[test]
fn a_witnessed_exit_is_exact_and_an_unwitnessed_one_is_unknown_with_the_reason() {
    let node = need!(Node::start(OFF));
    let [seen, unseen, survivor] = ["seen", "unseen", "survivor"].map(|name| node.service(name, &[]));
    seen.ends("exit 42");
    assert_eq!(node.await_status("seen", "failed").main().exit(), (42, 0));

    node.kill_both();
    let process = unseen.process();
    unseen.ends("exit 0");
    wait_until("its zombie to go, which would tell its exit", || process.status("State").is_empty());
    node.start_agent();

    let alloc = node.await_status("unseen", "failed");
    assert_eq!(alloc.main().exit(), (-1, 0));
    assert_ne!(alloc.main().only("Terminated").has("oom_killed", false).detail("unknown_reason"), "");
    let process = survivor.process();
    node.await_status("survivor", "running").main().only("Started").has("pid", process.pid);
    node.cli(&["stop", "survivor"]).success();
    assert!(!process.is_alive());
}

#[test]
fn socket_diagnostics_find_holders_before_a_start_and_while_a_task_runs() {
    let node = need!(Node::start(OFF));
    let stranger = node.stranger();
    stranger.does("serve tcp 127.0.0.1:8001");
    let web = node.submit_service("web", &[8001, 8002, 8003]);
    node.collision("web", "held", 8001).has("holder_pid", stranger.pid());
    stranger.does("close");

    web.does("serve tcp 127.0.0.1:8001").does("serve tcp 127.0.0.1:8002 reuseport");
    assert_eq!(node.await_lease(8001, "bound").holders[0].pid, Some(web.pid()));
    stranger.does("serve tcp 127.0.0.1:8002 reuseport");
    node.collision("web", "shared", 8002).has("holder_pid", stranger.pid());

    stranger.does("bind udp 0.0.0.0:8003");
    web.cannot("bind udp 127.0.0.1:8003").ends("exit 1");
    node.collision("web", "held", 8003).has("protocol", "udp").has("holder_command", "stranger");
    assert_ne!(node.await_status("web", "failed").main().only("Terminated").detail("likely_cause"), "");
}
