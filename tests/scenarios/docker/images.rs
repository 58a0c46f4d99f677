//! Pulls from a real registry, and the removal of what was pulled.

use std::fs;

use taskward_tests::{
    Blocker, Engine, IMAGE, Job, Node, Registry, Signal, Task, assert_mentions, need, wait_until,
    write_executable,
};

fn name_of(image: &str) -> Task {
    Task::image(image).with_config("args = [\"cat\", \"/name\"]")
}

fn with_password(task: Task, password: &str) -> Task {
    task.with_config(&format!("auth {{\nusername = {:?}\npassword = {password:?}\n}}", Registry::USER))
}

fn was_pulled(node: &Node, job: &str) -> bool {
    node.alloc(job)
        .events("Driver")
        .iter()
        .any(|event| event.display_message.starts_with("Downloading image"))
}

#[test]
fn a_pull_uses_the_jobs_credentials_and_happens_when_nomads_would() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    let registry = need!(Registry::start(&node));
    let (fixed, latest) = (registry.publish(&engine, "app:1"), registry.publish(&engine, "app:latest"));

    for (name, task, cause) in [
        ("anonymous", name_of(&fixed), "no basic auth credentials"),
        ("wrong", with_password(name_of(&fixed), "not-the-secret"), "unauthorized"),
        ("missing", with_password(name_of(&format!("{fixed}0")), Registry::PASSWORD), "not found"),
    ] {
        node.submit(Job::batch(name, task));
        assert_mentions!(
            node.await_status(name, "failed").main().only("Driver Failure").display_message,
            "pull the image",
            cause
        );
    }
    let run = |name: &str, image: &str, config| {
        let output = node.output_of(Job::batch(
            name,
            with_password(name_of(image), Registry::PASSWORD).with_config(config),
        ));
        (was_pulled(&node, name), output)
    };
    let (first, original) = run("first", &fixed, "");
    assert_eq!(
        [first, run("second", &fixed, "").0, run("forced", &fixed, "force_pull = true").0],
        [true, false, true]
    );
    assert_eq!(
        [run("latest", &latest, "").0, run("latest-again", latest.trim_end_matches(":latest"), "").0],
        [true, true]
    );
    assert_ne!(run("other", &latest, "").1, original);
    let told = node.agent_log() + &node.cli(&["status", "--json"]).success();
    assert!(!told.contains(Registry::PASSWORD) && !told.contains("not-the-secret"));
}

#[test]
fn the_operators_credentials_come_from_a_file_or_a_helper() {
    let node = need!(Node::new());
    let engine = need!(Engine::start(&node));
    let image = need!(Registry::start(&node).map(|registry| (registry.publish(&engine, "app:1"), registry)));
    let helper = node.path("docker-credential-test");
    let answer = serde_json::json!({"Username": Registry::USER, "Secret": Registry::PASSWORD});
    write_executable(
        &helper,
        &format!("#!/bin/sh\n[ \"$1 $(cat)\" = \"get {}\" ] && echo '{answer}'\n", Registry::ADDRESS),
    );
    fs::write(node.path("file.json"), Registry::credentials()).unwrap();
    fs::write(
        node.path("helpers.json"),
        format!("{{\"credHelpers\": {{{:?}: \"test\"}}}}", Registry::ADDRESS),
    )
    .unwrap();

    for (name, auth, soft, failure) in [
        ("file", format!("config = {:?}", node.path("file.json")), false, None),
        ("files-helper", format!("config = {:?}", node.path("helpers.json")), false, None),
        ("helper", "helper = \"test\"".into(), false, None),
        ("broken", "helper = \"absent\"".into(), false, Some("docker-credential-absent")),
        ("soft", "helper = \"absent\"".into(), true, Some("no basic auth credentials")),
    ] {
        node.configure(&format!("plugin \"docker\" {{ config {{ auth {{ {auth} }} }} }}"));
        node.spawn_agent(
            node.command(&["agent"]).env("PATH", format!("{}:/usr/bin:/bin", node.path("").display())),
        );
        node.await_agent();
        node.submit(Job::batch(
            name,
            name_of(&image.0).with_config(&format!("force_pull = true\nauth_soft_fail = {soft}")),
        ));
        let alloc = node.await_status(name, if failure.is_some() { "failed" } else { "complete" });
        failure.inspect(|cause| assert_mentions!(alloc.main().only("Driver Failure").display_message, cause));
        node.end_agent(Signal::SIGTERM).success();
    }
}

#[test]
fn a_stalled_pull_shows_its_progress_meets_its_deadline_and_holds_up_nothing() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    let registry = need!(Registry::start(&node));
    let task = with_password(name_of(&registry.publish(&engine, "app:1")), Registry::PASSWORD);
    let blocker = need!(Blocker::on_open(&registry.layer()));

    node.submit(Job::batch("patient", task.clone()));
    node.submit(Job::batch("called-off", task.clone()));
    node.await_why("patient", &["downloading image 127.0.0.1:5000/app:1", "0 of 1 layers"]);
    node.submit(Job::batch("impatient", task.with_config("image_pull_timeout = \"1s\"")));
    assert_mentions!(
        node.await_status("impatient", "failed").main().only("Driver Failure").display_message,
        "Gave up after 1s",
        "Downloading image"
    );
    node.cli(&["stop", "called-off"]).success();
    node.output_of(Job::batch("local", Task::image(IMAGE).with_config("command = \"true\"")));

    drop(blocker);
    node.await_status("patient", "complete");
    assert!(node.alloc("called-off").events("Started").is_empty());
}

#[test]
fn only_images_that_we_pulled_are_removed_and_only_once_unused() {
    let node = need!(Node::start("plugin \"docker\" { config { gc { image_delay = \"1ms\" } } }"));
    let engine = need!(Engine::start(&node));
    let registry = need!(Registry::start(&node));
    let [brief, busy, theirs] = ["brief:1", "busy:1", "theirs:1"].map(|name| registry.publish(&engine, name));
    engine.docker(&["pull", &theirs]);
    let task = |image: &str, command: &str| {
        with_password(Task::image(image), Registry::PASSWORD)
            .with_config(&format!("args = {command}\nforce_pull = true"))
    };

    node.submit(Job::service("busy", task(&busy, "[\"sleep\", \"1000\"]").with("kill_timeout = \"10ms\"")));
    node.await_status("busy", "running");
    node.output_of(Job::batch("theirs", task(&theirs, "[\"true\"]")));
    node.output_of(Job::batch("brief", task(&brief, "[\"true\"]")));
    wait_until("the unused image to go", || engine.images() == [&*busy, &theirs, IMAGE]);

    // A later agent knows which is ours.
    node.kill_both();
    node.start_agent();
    node.cli(&["stop", "busy"]).success();
    wait_until("the other to go", || engine.images() == [&*theirs, IMAGE]);
}
