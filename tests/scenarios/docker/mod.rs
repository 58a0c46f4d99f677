//! The `docker` driver, against a real Engine of each test's own.

mod commands;
mod deaths;
mod faults;
mod images;
mod keys;
mod lives;
mod output;
mod outside;
mod ports;
mod secrets;

use taskward_tests::{Driver, Job, Node, Puppet, Task};

fn script(script: &str) -> Task {
    Task::shell(script).by(Driver::Docker)
}

/// A running container that obeys the test.
#[track_caller]
fn service(node: &Node, name: &str) -> Puppet {
    node.submit(Job::service(
        name,
        node.puppet_task(name).on(Driver::Docker, node).with("kill_timeout = \"1s\""),
    ));
    node.await_status(name, "running");
    node.puppet(name)
}
