//! What a service manager sees, and an upgrade. `cargo xtask systemd` tries the real one.

use std::io::Write;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::time::Duration;

use taskward_tests::{
    Job, Node, Signal, Task, assert_mentions, need, read, scaled_timeout, taskward, wait_for,
};

use super::{checkout, json_lines};

#[test]
fn the_agent_says_when_it_is_ready_and_that_it_lives() {
    let node = need!(Node::new());
    let manager = UnixDatagram::bind(node.path("notify.sock")).unwrap();
    manager.set_read_timeout(Some(scaled_timeout(Duration::from_secs(30)))).unwrap();
    let mut agent = node.command(&["agent"]);
    node.spawn_agent(agent.env("NOTIFY_SOCKET", node.path("notify.sock")).env("WATCHDOG_USEC", "90000"));
    for _ in 0..3 {
        let mut message = [0; 128];
        let length = manager.recv(&mut message).unwrap();
        assert_mentions!(String::from_utf8_lossy(&message[..length]), "READY=1\n", "WATCHDOG=1\n");
        node.cli(&["status"]).success();
    }
    // Nobody reads the socket any more, which must hold up nothing.
    let environment = node.output_of(Job::batch("env", Task::command("env", &[])));
    assert!(!environment.contains("NOTIFY_SOCKET") && !environment.contains("WATCHDOG"), "{environment}");
}

/// Replaces the agent with one that runs from another file.
fn upgrade(node: &Node) {
    let _ = node.end_agent(Signal::SIGTERM);
    // By a process of its own: a child that another test forks would keep our copy open for writing.
    node.spawn(node.outsider("cp".as_ref()).arg(taskward()).arg(node.path("upgraded"))).finish().success();
    let usual = node.command(&["agent"]);
    let mut upgraded = node.outsider(&node.path("upgraded"));
    node.spawn_agent(upgraded.args(usual.get_args()).env("DOCKER_HOST", "unix:///nonexistent"));
    node.await_agent();
}

#[test]
fn a_new_agent_replaces_the_old_supervisor_and_keeps_its_tasks() {
    let node = need!(Node::start_with_bpf(""));
    let (task, old) = (node.service("web", &[]), node.supervisor());

    upgrade(&node);

    assert_eq!(node.alloc("web").client_status, "running");
    node.run_short_job("errand");
    old.await_death();
    assert_mentions!(node.agent_log(), "replacing the supervisor: it is of another build");

    task.ends("exit 7");
    assert_eq!(node.await_status("web", "failed").main().exit(), (7, 0));
    assert_eq!(node.metric("taskward_supervisor_starts_total", &[]), 1.0);
}

#[test]
fn without_bpf_a_new_agent_keeps_the_old_supervisor_of_running_tasks() {
    let node = need!(Node::start(r#"taskward { bpf = "off" }"#));
    let (task, old) = (node.service("web", &[]), node.supervisor());

    upgrade(&node);

    node.await_log("keeping an earlier build's supervisor");
    task.ends("exit 7");
    assert_eq!(node.await_status("web", "failed").main().exit(), (7, 0));
    assert!(old.is_alive());
}

#[test]
fn a_supervisor_of_another_protocol_is_replaced_and_its_tasks_are_kept() {
    let node = need!(Node::start_with_bpf(""));
    let (task, old) = (node.service("web", &[]), node.supervisor());
    let _ = node.end_agent(Signal::SIGTERM);
    // No build speaks another protocol, so the test greets in the supervisor's place.
    let socket = node.data_dir().join("run/supervisor.sock");
    std::fs::remove_file(&socket).unwrap();
    let listener = UnixListener::bind(&socket).unwrap();
    listener.set_nonblocking(true).unwrap();

    node.spawn_agent(&mut node.command(&["agent"]));
    let (mut agent, _) = wait_for("the agent to call", || listener.accept().ok());
    drop(listener);
    agent.write_all(b"{\"Hello\":{\"version\":999}}\n").unwrap();

    old.await_death();
    node.await_agent();
    node.await_log("it speaks protocol 999");
    node.await_metric("taskward_supervisor_connected", &[], 1.0);
    task.ends("exit 7");
    assert_eq!(node.await_status("web", "failed").main().exit(), (7, 0));
}

#[test]
fn the_log_can_be_json_to_its_last_line() {
    let node = need!(Node::start("log_json = true\nlog_levle = \"info\""));
    node.run_short_job("job");
    let second = node.cli(&["agent"]).failure();
    assert_mentions!(json_lines(&second).last().unwrap()["message"], "another agent");
    let lines = json_lines(&node.end_agent(Signal::SIGTERM).stderr);
    assert!(
        lines.iter().any(|line| line["level"] == "WARN" && line["message"].to_string().contains("log_levle"))
    );
    assert!(lines.iter().any(|line| line["task"] == "main" && line["name"] == "job.group[0]"), "{lines:#?}");
}

#[test]
fn the_packaged_configuration_is_valid_as_it_is_and_with_every_line_turned_on() {
    let node = need!(Node::new());
    // The group that it names is the operator's to create.
    let text = read(checkout("packaging").join("taskward.hcl"))
        .replace("api_group = \"taskward\"", "api_group = \"root\"");
    let turn_on = |line: &str| match line.trim_start().strip_prefix('#') {
        Some(rest) if rest.contains(['=', '{', '}']) => format!("{rest}\n"),
        _ => format!("{line}\n"),
    };
    for (text, is_on) in [(text.clone(), false), (text.lines().map(turn_on).collect(), true)] {
        assert_eq!(text.lines().any(|line| line.starts_with("servers")), is_on);
        let report = node.cli(&["doctor", "--json", "--config", &node.job_file(text)]).success();
        assert!(report.contains("cgroup v2") && !report.contains("\"configuration\""), "{report}");
    }
}
