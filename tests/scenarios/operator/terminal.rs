//! How the command line behaves on a terminal, in a pipe, and with short names.

use std::process::Command;

use serde_json::Value;
use taskward_tests::{Job, Node, Outcome, Task, assert_mentions, need, program, taskward};

use super::json_lines;

fn shell(node: &Node, program: &std::path::Path, args: &[&str]) -> Outcome {
    let mut command: Command = node.outsider(program);
    command.args(args).env("TASKWARD", taskward()).env("TASKWARD_DATA_DIR", node.data_dir());
    node.spawn(command.env("TERM", "xterm").env_remove("NO_COLOR").env("SHELL", "/bin/sh")).finish()
}

#[test]
fn colour_and_a_rewritten_line_are_only_for_a_terminal() {
    let (node, script) = (need!(Node::start("")), need!(program("script")));
    let on_terminal = |line: &str| shell(&node, &script, &["-qec", line, "/dev/null"]).success();
    let job = |name| {
        node.job_file(
            Job::service(name, Task::shell("exec sleep 1000"))
                .with("count = 2")
                .update("min_healthy_time = \"700ms\""),
        )
    };

    let piped = node.cli(&["run", &job("日本語")]).success();
    assert_mentions!(piped, "\nDeployment of version 0: group 0/2 healthy\n", "group 2/2 healthy\n");
    assert_eq!(piped.matches("0/2 healthy").count(), 1, "{piped}");
    let shown = on_terminal(&format!("$TASKWARD run {}", job("web")));
    assert_mentions!(shown, "0/2 healthy\r\x1b[K", "2/2 healthy\r\n");

    let table = node.cli(&["status"]).success();
    assert_mentions!(table, "JOB     NAMESPACE", "\nweb     default", "\n日本語  default");
    assert!(!(piped + &table).contains('\x1b'));
    assert_mentions!(on_terminal("$TASKWARD status"), "\x1b[32mrunning\x1b[0m");
    assert_eq!(on_terminal("NO_COLOR=1 $TASKWARD status").replace('\r', ""), table);
}

#[test]
fn a_closed_pipe_ends_a_command_quietly_and_a_full_disk_does_not() {
    let (node, bash) = (need!(Node::start("")), need!(program("bash")));
    node.submit(Job::service("web", Task::shell("echo line; exec sleep 1000")));
    node.await_output("web", "line\n");
    for command in ["events -f", "logs -f web", "status web", "status --json", "completions bash"] {
        let outcome =
            shell(&node, &bash, &["-o", "pipefail", "-c", &format!("$TASKWARD {command} | head -1")]);
        assert_eq!(outcome.stderr, "", "{command}");
        assert_eq!(outcome.success().lines().count(), 1, "{command}");
    }
    let full = shell(&node, &bash, &["-c", "$TASKWARD status --json > /dev/full"]);
    assert_eq!(full.status.code(), Some(1));
    assert_mentions!(full.stderr, "No space left");
    assert_eq!(node.cli(&["status", "--jsno"]).status.code(), Some(2));
}

#[test]
fn a_prefix_names_what_to_read_and_never_a_job_to_change() {
    let node = need!(Node::start(""));
    for name in ["web-front", "web-back"] {
        node.submit(Job::service(name, Task::shell("printf 'one\\ntwo'; exec sleep 1000")));
    }
    node.await_output("web-front", "one\ntwo");
    let id = node.await_status("web-front", "running").id;
    let json = |args: &[&str]| node.json::<Value>(args);
    assert_eq!(json(&["status", "web-f", "--json"])[0]["ID"], id);
    assert_eq!(json(&["status", &id[..6], "--json"])[0]["ID"], id);
    assert_eq!(json(&["why", "web-f", "--json"])["Tasks"][0]["AllocID"], id);
    let lines = json_lines(&node.cli(&["logs", "web-f", "--json"]).success());
    assert_eq!(lines.iter().map(|line| &line["Line"]).collect::<Vec<_>>(), ["one", "two"]);

    assert_mentions!(node.cli(&["status", "web"]).failure(), "2 ids", "web-back", "give more");
    for verb in ["stop", "restart"] {
        assert_mentions!(node.cli(&[verb, "web-f"]).failure(), "did you mean \"web-front\"?");
    }
    assert_eq!(node.alloc("web-front").desired_status, "run");
}
