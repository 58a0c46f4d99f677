//! Secrets reach a container's environment without lying on the Engine's disk.

use std::path::Path;

use taskward_tests::{Engine, Job, Node, Task, assert_mentions, need};

use super::script;

/// The job's text does not hold it, so only a rendered template can.
const SECRET: &str = "HUNTER2-SECRET";

fn with_secret(task: Task) -> Task {
    task.template("secrets/env", "PASSWORD={{ \"hunter2-secret\" | toUpper }}", "env = true")
}

fn holds_secret(path: &Path) -> bool {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|entry| holds_secret(&entry.path())),
        Err(_) => String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).contains(SECRET),
    }
}

#[test]
fn a_secret_is_in_the_environment_and_the_arguments_and_not_in_the_engines_files() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    let check = "[ \"$PASSWORD\" = \"${PASSWORD}\" ] && echo pid $$ has ${PASSWORD} | wc -c; exec sleep 1000";
    let task = with_secret(script(check)).with("user = \"nobody\"\nkill_timeout = \"1s\"");
    node.submit(Job::service("web", task.with_config("readonly_rootfs = true")));

    node.await_output("web", &format!("{}\n", format!("pid 1 has {SECRET}\n").len()));
    assert_eq!(
        node.exec(&["web", "--", "sh", "-c", "echo $PASSWORD $NOMAD_JOB_NAME"]).success(),
        format!("{SECRET} web\n")
    );
    assert!(!engine.inspect("web").to_string().contains(SECRET));
    assert!(!holds_secret(&node.path("docker/data/containers")));
}

#[test]
fn the_images_own_entrypoint_command_and_variables_apply_as_they_do_without_secrets() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    let lines = [
        r#"ENTRYPOINT ["echo", "entry"]"#,
        r#"CMD ["cmd", ""]"#,
        "ENV PATH=/nowhere:/bin PASSWORD=old KEPT=yes",
    ];
    engine.import("own:1", &lines);
    let show = r#"entrypoint = ["sh", "-c", "env | grep -e KEPT -e PASSWORD | sort"]"#;
    let cases = [
        ("", "entry cmd \n".to_owned()),
        ("args = [\"given\"]", "entry given\n".into()),
        ("entrypoint = [\"/bin/echo\"]", "\n".into()),
        (show, format!("KEPT=yes\nPASSWORD={SECRET}\n")),
    ];
    for (index, (config, expected)) in cases.into_iter().enumerate() {
        let task = with_secret(Task::image("own:1").with_config(config));
        assert_eq!(node.output_of(Job::batch(&format!("case-{index}"), task)), expected, "{config}");
    }

    node.submit(Job::batch(
        "absent",
        with_secret(Task::image("own:1").with_config("entrypoint = [\"absent\"]")),
    ));
    assert_eq!(node.await_status("absent", "failed").main().exit(), (127, 0));
    assert_mentions!(node.cli(&["logs", "absent", "--stderr"]).success(), "cannot find absent");
}
