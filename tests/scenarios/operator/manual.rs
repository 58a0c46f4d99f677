//! The manual's own commands.

use taskward_tests::{Node, assert_mentions, need, program, read, taskward};

use super::checkout;

#[test]
fn the_quick_start_works_as_it_is_written() {
    let (node, bash) = (need!(Node::start("")), need!(program("bash")));
    need!(program("curl").and(program("perl")));
    let page = read(checkout("docs").join("quick-start.md"));
    let script: String = page.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    let script = script
        .replace("/usr/share/taskward/examples", &checkout("examples").to_string_lossy())
        .replace("/var/lib/taskward", &node.data_dir().to_string_lossy());
    let mut command = node.outsider(&bash);
    command.args(["-euo", "pipefail", "-c", &format!("taskward() {{ {:?} \"$@\"; }}\n{script}", taskward())]);
    let output = node
        .spawn(command.env("TASKWARD_DATA_DIR", node.data_dir()).env("DOCKER_HOST", "unix:///nonexistent"))
        .finish()
        .success();
    assert_mentions!(output, "2/2 healthy", "Hello from web", "listening on", "Hi from web", "is stopped");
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
