//! A driver that exists only in `agent/examples/echo_driver.rs`.

use taskward_tests::{Job, Missing, Node, Task, assert_mentions, need, taskward};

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

#[test]
fn a_new_driver_admits_and_runs_tasks_and_an_unknown_one_is_refused() {
    let node = need!(start());
    let job = |driver, config| Job::batch("job", Task::of(driver, config));

    assert_mentions!(node.refusal(job("ohce", "text = \"hello\"")), "no driver named \"ohce\"", "echo");
    assert_mentions!(node.refusal(job("echo", "")), "needs `text`");
    node.submit(job("echo", "text = \"hello\""));

    assert_eq!(node.await_status("job", "complete").main().exit(), (0, 0));
    assert_eq!(node.cli(&["logs", "job"]).success(), "hello\n");
}
