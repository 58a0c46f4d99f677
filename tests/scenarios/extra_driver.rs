//! A driver that exists only in `agent/examples/echo_driver.rs`.

use serde_json::json;
use taskward_tests::{Missing, Node, assert_mentions, need, taskward};

fn start() -> Result<Node, Missing> {
    let program = taskward().with_file_name("examples/echo_driver");
    program.is_file().then_some(()).ok_or(Missing("the example `echo_driver`, which `cargo test` builds"))?;
    let node = Node::new()?;
    let usual = node.command(&["agent"]);
    node.spawn_agent(
        node.outsider(&program).args(usual.get_args()).env("DOCKER_HOST", "unix:///nonexistent"),
    );
    node.await_agent();
    Ok(node)
}

/// Through the API, because the command line knows only the built-in drivers.
fn submit(node: &Node, driver: &str, config: serde_json::Value) -> String {
    let task = json!({"Name": "main", "Driver": driver, "Config": config});
    let job =
        json!({"Job": {"ID": "job", "Type": "batch", "TaskGroups": [{"Name": "group", "Tasks": [task]}]}});
    let mut curl = node.outsider(&taskward_tests::program("curl").expect("curl"));
    curl.arg("--silent").arg("--unix-socket").arg(node.api_socket());
    node.spawn(curl.args(["--data", &job.to_string(), "http://localhost/v1/jobs"])).finish().success()
}

#[test]
fn a_new_driver_admits_and_runs_tasks_and_an_unknown_one_is_refused() {
    need!(taskward_tests::program("curl"));
    let node = need!(start());

    assert_mentions!(submit(&node, "ohce", json!({"text": "hello"})), "Error", "ohce");
    assert_mentions!(submit(&node, "echo", json!({})), "needs `text`");
    submit(&node, "echo", json!({"text": "hello"}));

    assert_eq!(node.await_status("job", "complete").main().exit(), (0, 0));
    assert_eq!(node.cli(&["logs", "job"]).success(), "hello\n");
}
