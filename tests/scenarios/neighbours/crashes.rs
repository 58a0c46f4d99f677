//! A stored job that crashes or hangs the agent, through the driver in `agent/examples/faulty_driver.rs`.

use std::fs;

use serde_json::{Value, json};
use taskward_tests::{
    Bystander, Endpoint, Job, Missing, Node, Signal, assert_mentions, need, read, taskward, workload,
};

use super::sleeper;

#[test]
fn a_job_that_ends_the_agent_twice_is_set_aside_until_it_is_submitted_again() {
    let program = taskward().with_file_name("examples/faulty_driver");
    need!(
        program
            .is_file()
            .then_some(())
            .ok_or(Missing("the example `faulty_driver`, which `cargo test` builds"))
    );
    let node = need!(Node::new());
    let spawn = || {
        let mut agent = node.outsider(&program);
        node.spawn_agent(
            agent.args(node.command(&["agent"]).get_args()).env("DOCKER_HOST", "unix:///nonexistent"),
        );
    };
    spawn();
    node.await_agent();
    let (bystander, fault) = (Bystander::start(&node), node.path("fault"));
    let steady = json!({"Name": "main", "Driver": "raw_exec", "Config": {"command": workload(), "args": [node.puppet("steady").obey()]}});
    let wait = json!({"Name": "wait", "Driver": "raw_exec", "Lifecycle": {"Hook": "prestart"},
        "Config": {"command": workload(), "args": [node.puppet("wait").obey()]}});
    let faulty = json!({"Name": "main", "Driver": "faulty", "Config": {"file": fault}});
    let groups = json!([{"Name": "steady", "Tasks": [steady]}, {"Name": "faulty", "Tasks": [wait, faulty]}]);
    Endpoint::Socket(node.api_socket()).call(
        "POST",
        "/v1/jobs",
        &json!({"ID": "bad", "TaskGroups": groups}).to_string(),
    );
    let steady = node.puppet("steady").process();

    node.puppet("wait").ends("exit 0");
    assert_mentions!(node.await_agents_end().stderr, "the faulty driver was asked to");
    fs::write(&fault, "hang").expect("choose the fault");
    spawn();
    let _ = node.await_agents_end();
    spawn();

    node.await_agent();
    node.await_why("bad", &["set aside", "ended 2 times", "it hung for 20s", "Submit the job again"]);
    assert!(steady.is_alive());
    bystander.assert_unharmed();

    // No fault of a driver reaches a placeholder, so two more crashes are written down as if it had.
    let _ = node.end_agent(Signal::SIGKILL);
    let record = node.data_dir().join("run/crashes-v1.json");
    let crashes: Vec<Value> = serde_json::from_str(&read(&record)).expect("the crashes");
    fs::write(record, json!([crashes.clone(), crashes].concat()).to_string()).expect("add crashes");
    spawn();
    node.await_agent();
    node.await_why("bad", &["ended 4 times", "run unwatched"]);
    assert!(steady.is_alive() && node.allocs("bad").is_empty());

    node.submit(Job::service("bad", sleeper()));
    steady.await_death();
    node.await_status("bad", "running");
    let _ = node.end_agent(Signal::SIGKILL);
    spawn();
    node.await_agent();
    assert_eq!(node.allocs("bad").len(), 1);
    bystander.assert_unharmed();
}
