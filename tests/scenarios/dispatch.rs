//! Parameterized jobs.

use std::fs;

use taskward_tests::{Job, Node, Task, assert_mentions, need};

/// Submits `greet`, which needs `who`, and prints its parameters and payload.
fn register(node: &Node, payload: &str) {
    let script = "echo $NOMAD_META_greeting $NOMAD_META_who; cat local/input; test $NOMAD_META_who != nobody";
    let task = Task::shell(script).with(r#"dispatch_payload { file = "input" }"#);
    let job = Job::batch("greet", task).with_top(&format!(
        "meta {{ greeting = \"hello\" }}\nparameterized {{\npayload = {payload:?}\n\
         meta_required = [\"who\"]\nmeta_optional = [\"greeting\"]\n}}"
    ));
    node.cli(&["run", &node.job_file(job)]).success();
}

fn payload(node: &Node, contents: impl AsRef<[u8]>) -> String {
    let path = node.path("payload");
    fs::write(&path, contents).expect("write a payload");
    path.to_string_lossy().into_owned()
}

/// Dispatches `greet`, and returns the child's id.
#[track_caller]
fn dispatch(node: &Node, args: &[&str]) -> String {
    let outcome = node.cli(&[&["dispatch", "greet"], args].concat());
    let text = outcome.text();
    outcome.success();
    let child = text.split('"').find(|part| part.starts_with("greet/dispatch-"));
    child.unwrap_or_else(|| panic!("no child in:\n{text}")).to_owned()
}

#[test]
fn each_dispatch_is_a_child_with_its_own_meta_and_payload() {
    let node = need!(Node::start(""));
    register(&node, "optional");
    assert!(node.allocs("greet").is_empty());
    assert_mentions!(node.why("greet").to_lowercase(), "dispatch");

    let first = dispatch(&node, &["--meta", "who=ada", "--payload", &payload(&node, "a letter\n")]);
    assert_eq!(node.alloc(&first).client_status, "complete");
    let second = dispatch(&node, &["--meta", "who=a=b", "--meta", "greeting=bye", "--detach"]);

    node.await_output(&first, "hello ada\na letter\n");
    node.await_output(&second, "bye a=b\n");
    node.await_count("greet", 2, "complete");
}

#[test]
fn a_payload_arrives_byte_for_byte_and_the_parent_outlives_the_agent() {
    let node = need!(Node::start(""));
    register(&node, "required");
    let bytes: Vec<u8> = (0..=255).cycle().take(16 << 10).collect();
    node.kill_both();
    node.start_agent();

    let child = dispatch(&node, &["--meta", "who=ada", "--payload", &payload(&node, &bytes)]);

    assert!(fs::read(node.alloc_dir(&node.alloc(&child)).join("main/local/input")).unwrap() == bytes);
}

#[test]
fn dispatch_fails_when_its_child_does() {
    let node = need!(Node::start(""));
    register(&node, "optional");

    node.cli(&["dispatch", "greet", "--meta", "who=nobody"]).failure();

    assert_eq!(node.await_status("greet", "failed").main().exit(), (1, 0));
}

#[test]
fn a_dispatch_that_breaks_the_jobs_terms_is_refused_with_the_reason() {
    let node = need!(Node::start(""));
    let refusal = |args: &[&str]| node.cli(&[&["dispatch", "greet"], args].concat()).failure().to_lowercase();

    register(&node, "forbidden");
    assert_mentions!(refusal(&[]), "who");
    assert_mentions!(refusal(&["--meta", "who=ada", "--meta", "colour=red"]), "colour");
    assert_mentions!(refusal(&["--meta", "who=ada", "--payload", &payload(&node, "x")]), "payload");

    register(&node, "required");
    assert_mentions!(refusal(&["--meta", "who=ada"]), "payload");
    let too_large = payload(&node, vec![0; (16 << 10) + 1]);
    assert_mentions!(refusal(&["--meta", "who=ada", "--payload", &too_large]), "payload");

    assert!(node.all_allocs().is_empty());
}

#[test]
fn a_stopped_or_ordinary_job_cannot_be_dispatched() {
    let node = need!(Node::start(""));
    register(&node, "optional");
    node.cli(&["stop", "greet"]).success();
    node.run_short_job("plain");

    assert_mentions!(node.cli(&["dispatch", "greet", "--meta", "who=ada"]).failure(), "stopped");
    assert_mentions!(node.cli(&["dispatch", "plain"]).failure(), "parameterized");

    assert_eq!(node.all_allocs().len(), 1);
}
