//! Commands run beside a task.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Command, Stdio};

use taskward_tests::{
    Job, Missing, Node, Process, Seat, Signal, Task, assert_mentions, need, read, wait_for, wait_until,
};

fn idle() -> Task {
    Task::command("sleep", &["1000"])
}

/// A node that runs the task as the job `web`.
fn serving(task: Task) -> Result<Node, Missing> {
    let node = Node::start("")?;
    node.submit(Job::service("web", task));
    node.await_status("web", "running");
    Ok(node)
}

fn shell(node: &Node, script: &str) -> Command {
    node.exec_command(&["web", "sh", "-c", script])
}

/// The process whose pid a script writes to this file.
fn named_in(node: &Node, file: &str) -> Process {
    wait_for("a pid", || Process::open(read(node.path(file)).trim().parse().ok()?))
}

fn code(child: &mut Child) -> Option<i32> {
    wait_for("exec to end", || child.try_wait().expect("wait for exec")).code()
}

#[test]
fn a_command_has_the_tasks_cgroup_user_environment_and_directory_and_nothing_else() {
    let node = need!(serving(idle().with("user = \"nobody\"\nenv { COLOUR = \"teal\" }")));
    let directory = node.alloc_dir(&node.alloc("web")).join("main");
    let task = node.tasks_cgroup().pids()[0];

    let script = "id -un; echo $COLOUR $NOMAD_TASK_NAME; pwd; echo aside >/dev/stderr";
    let outcome = node.spawn(&mut shell(&node, script)).finish();
    assert_eq!(outcome.stderr, "aside\n");
    assert_eq!(outcome.success(), format!("nobody\nteal main\n{}\n", directory.display()));
    assert_eq!(
        node.exec(&["web", "cat", "/proc/self/cgroup"]).success(),
        read(format!("/proc/{task}/cgroup"))
    );
    // The fourth is the directory being listed.
    assert_eq!(node.exec(&["web", "--", "ls", "-1", "/proc/self/fd"]).success(), "0\n1\n2\n3\n");
    let status = node.exec(&["web", "cat", "/proc/self/status"]).success();
    assert_mentions!(status, "SigBlk:\t0000000000000000", "SigIgn:\t0000000000000000");
}

#[test]
fn a_commands_exit_is_the_clients_and_never_the_tasks() {
    let node = need!(serving(idle()));
    let escapes = "setsid sh -c 'touch left; exec yes' & until [ -e left ]; do :; done; exit 4";
    for (script, code) in [("exit 7", 7), ("kill -TERM $$", 143), ("sleep 1000 & exit 3", 3), (escapes, 4)] {
        assert_eq!(node.spawn(&mut shell(&node, script)).finish().status.code(), Some(code), "{script}");
    }
    let together: Vec<_> =
        (0..20).map(|code| node.spawn(&mut shell(&node, &format!("exit {code}")))).collect();
    for (code, client) in (0..).zip(together) {
        assert_eq!(client.finish().status.code(), Some(code));
    }
    assert!(node.await_status("web", "running").events("Terminated").is_empty());
}

#[test]
fn what_cannot_run_is_a_clear_error() {
    let node = need!(serving(idle()));
    assert_mentions!(node.exec(&["web", "no-such-thing"]).failure(), "\"no-such-thing\" not found");
    assert_mentions!(node.exec(&["web", "/etc/passwd"]).failure(), "execute /etc/passwd", "denied");
    assert_mentions!(node.exec(&["--task", "other", "web", "true"]).failure(), "no task \"other\"");
    node.cli(&["stop", "web"]).success();
    assert_mentions!(node.exec(&["web", "true"]).failure(), "is not running");
}

#[test]
fn input_and_its_end_are_passed_on_unchanged() {
    let node = need!(serving(idle()));
    let bytes: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(5 << 20).collect();
    fs::write(node.path("in"), &bytes).unwrap();
    let copy = |args: &[&str]| {
        let (input, output) = (File::open(node.path("in")).unwrap(), File::create(node.path("out")).unwrap());
        assert_eq!(code(&mut node.exec_command(args).stdin(input).stdout(output).spawn().unwrap()), Some(0));
        fs::read(node.path("out")).unwrap()
    };
    assert!(copy(&["web", "cat"]) == bytes);
    assert_eq!(copy(&["web", "head", "-c", "3"]), bytes[..3]);
    fs::write(node.path("in"), "unfinished").unwrap();
    assert!(copy(&["-t", "web", "wc", "-c"]).ends_with(b"10\r\n"));
}

#[test]
fn a_client_that_goes_with_every_stream_full_takes_the_session_along() {
    let node = need!(serving(idle()));
    let at = |name| node.path(name).display().to_string();
    // `timeout` moves to a process group of its own.
    let script =
        format!("timeout 1000 sleep 1000 & echo $! >{}; echo $$ >{}; exec yes", at("child"), at("leader"));
    let zeroes = File::open("/dev/zero").unwrap();
    let mut client = shell(&node, &script).stdin(zeroes).stdout(Stdio::piped()).spawn().unwrap();
    let (leader, child) = (named_in(&node, "leader"), named_in(&node, "child"));
    let written = || {
        let io = read(format!("/proc/{}/io", leader.pid));
        io.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse::<u64>().ok()).unwrap()
    };
    let mut before = 0;
    wait_until("the output to back up", || {
        std::mem::replace(&mut before, written()) == before && before > 1 << 17
    });
    assert!(before < 8 << 20, "{before} bytes are buffered");

    client.kill().unwrap();
    client.wait().unwrap();

    leader.await_death();
    child.await_death();
    wait_until("only the task to be left", || node.tasks_cgroup().pids().len() == 1);
}

#[test]
fn the_end_of_the_run_kills_the_command() {
    let node = need!(serving(idle()));
    let client = node.spawn(&mut shell(&node, "echo ready; exec sleep 1000"));
    wait_until("the command", || client.stdout() == "ready\n");
    node.cli(&["stop", "web"]).success();
    assert_eq!(client.finish().status.code(), Some(137));
}

#[test]
fn a_terminal_carries_keys_and_its_size() {
    let node = need!(serving(idle().with("user = \"nobody\"")));
    let script = "trap 'stty size' WINCH; trap 'exit 9' INT; echo $TERM $(stty size) >/dev/tty
        read name; echo hello $name >$(tty); while :; do sleep 0.05; done";
    let mut seat = Seat::new(shell(&node, script));
    seat.sees("vt220 30 100\r\n");
    assert!(seat.is_raw());
    seat.keyboard.write_all(b"you\r").unwrap();
    seat.sees("hello you\r\n");
    seat.resize(41, 132);
    seat.sees("41 132\r\n");
    seat.keyboard.write_all(b"\x03").unwrap();
    assert_eq!(code(&mut seat.client), Some(9));
    assert!(!seat.is_raw());

    Seat::new(node.exec_command(&["-T", "web", "tty"])).sees("not a tty");
    assert!(node.exec(&["-t", "web", "seq", "20000"]).success().ends_with("\r\n20000\r\n"));
}

#[test]
fn the_terminal_is_restored_when_the_client_is_signalled_or_the_agent_ends() {
    let node = need!(serving(idle()));
    let sit = || {
        let mut seat = Seat::new(shell(&node, "echo ready; exec sleep 1000"));
        seat.sees("ready");
        seat
    };
    let mut seat = sit();
    Process::open(seat.client.id()).unwrap().signal(Signal::SIGTERM);
    assert_eq!(code(&mut seat.client), Some(143));
    assert!(!seat.is_raw());

    let mut seat = sit();
    let _ = node.end_agent(Signal::SIGKILL);
    seat.sees("the agent went away");
    assert_eq!(code(&mut seat.client), Some(1));
    assert!(!seat.is_raw());
    wait_until("only the task to be left", || node.tasks_cgroup().pids().len() == 1);
}
