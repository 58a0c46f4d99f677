//! The manual's own commands, and the examples.

use taskward_tests::{
    Engine, IMAGE, Missing, Node, assert_mentions, guide_commands, need, program, read, request, taskward,
    wait_until,
};

use super::checkout;

/// Runs a guide's commands as one script, with the test's paths in place of the packaged ones.
fn follow(guide: &str) -> Result<String, Missing> {
    let (node, bash) = (Node::start_with_bpf("")?, program("bash")?);
    program("curl").and(program("perl"))?;
    let paths = [
        ("/usr/share/taskward/examples", checkout("examples")),
        ("/etc/taskward.d", node.path("config")),
        ("/srv", node.path("shared")),
    ];
    let script = paths
        .iter()
        .fold(guide_commands(guide), |script, (usual, own)| script.replace(usual, &own.to_string_lossy()));
    let reload = format!(
        "kill -HUP {}; until taskward plan jobs > /dev/null 2>&1; do sleep 0.1; done",
        node.agent().pid
    );
    let functions = format!(
        "taskward() {{ {:?} \"$@\"; }}\nsystemctl() {{ [ \"$*\" = 'reload taskward' ]; {reload}; }}",
        taskward()
    );

    let mut command = node.outsider(&bash);
    command.args(["-euo", "pipefail", "-c", &format!("{functions}\n{script}")]).current_dir(node.path("tmp"));
    command.env("TASKWARD_DATA_DIR", node.data_dir()).env("DOCKER_HOST", "unix:///nonexistent");
    let mut running = node.spawn(&mut command);
    // A guide takes longer than any one wait may.
    while !running.has_ended() {
        let shown = running.stdout().len();
        wait_until("the guide to go on", || running.has_ended() || running.stdout().len() > shown);
    }
    Ok(running.finish().success())
}

#[test]
fn the_guide_to_a_first_job_works_as_it_is_written() {
    assert_mentions!(
        need!(follow("first-job")),
        "clock.clock[1] print | tick",
        "2 replaced",
        "\ntock ",
        "scaled",
        "is purged"
    );
}

#[test]
fn the_guide_to_a_stack_works_as_it_is_written() {
    need!(program("pg_dump"));
    let output = need!(follow("stack"));
    assert_mentions!(
        output,
        "Release 1, from",
        "1, not promoted",
        "release 2 is listening",
        "Release 2, from",
        "web 3/3 healthy",
        "is healthy.",
        "CREATE TABLE public.notes"
    );
}

#[test]
fn the_guide_to_a_death_works_as_it_is_written() {
    assert_mentions!(
        need!(follow("why-it-died")),
        "Killed by SIGKILL from deploy.sh",
        "| Ready to accept",
        "Out of Memory",
        "as planned"
    );
}

#[test]
fn the_example_container_keeps_its_files_in_its_volume() {
    let node = need!(Node::new());
    let _engine = need!(Engine::start(&node));
    node.configure(&format!("client {{ host_volume \"site\" {{ path = {:?} }} }}", node.path("shared")));
    node.start_agent();

    node.cli(&[
        "run",
        "--var",
        &format!("image={IMAGE}"),
        &checkout("examples").join("container.nomad.hcl").to_string_lossy(),
    ])
    .success();
    node.cli(&["restart", "container"]).success();

    let port = node.alloc("container").ports()["http"].1;
    wait_until("its page", || request(port, "GET", "/", "") == Some((200, "started\nstarted\n".into())));
}

#[test]
fn every_command_is_in_the_manual() {
    let help = std::process::Command::new(taskward()).arg("--help").output().unwrap().stdout;
    let (help, page) = (String::from_utf8(help).unwrap(), read(checkout("docs").join("commands.md")));
    let commands = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = commands.filter(|&name| name != "help").collect();
    assert!(commands.contains(&"why"), "{help}");
    commands.iter().for_each(|name| assert_mentions!(page, format!("| `{name}")));
}
