//! `exec` in a container.

use std::io::Write;
use std::process::Stdio;

use taskward_tests::{Engine, Node, Seat, Signal, assert_mentions, need, wait_until};

use super::service;

#[test]
fn a_command_runs_in_the_container_with_its_streams_and_ends_with_its_client() {
    let node = need!(Node::start(""));
    let _engine = need!(Engine::start(&node));
    let pid = service(&node, "web").pid();

    let outcome = node.exec(&["web", "sh", "-c", "cat /proc/1/comm; echo $NOMAD_JOB_NAME >&2; exit 4"]);
    assert_eq!((&*outcome.stdout, &*outcome.stderr, outcome.status.code()), ("workload\n", "web\n", Some(4)));
    assert_mentions!(node.exec(&["web", "no-such-program"]).failure(), "no-such-program");
    assert_eq!(node.exec(&["web", "head", "-c", "3000000", "/dev/zero"]).success().len(), 3_000_000);

    let mut count =
        node.exec_command(&["web", "wc", "-c"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    count.stdin.take().unwrap().write_all(&[b'x'; 500_000]).unwrap();
    assert_eq!(count.wait_with_output().unwrap().stdout, b"500000\n");

    let client = node.spawn(&mut node.exec_command(&["web", "sh", "-c", "sleep 1000 & sleep 1000; true"]));
    wait_until("its processes", || node.tasks_cgroup().pids().len() == 4);
    client.process().signal(Signal::SIGKILL);
    wait_until("them to be killed", || node.tasks_cgroup().pids() == [pid]);
    assert_eq!(node.alloc("web").main().restarts, 0);
}

#[test]
fn a_command_in_a_container_gets_a_terminal_that_follows_the_clients() {
    let node = need!(Node::start(""));
    let _engine = need!(Engine::start(&node));
    service(&node, "web");

    let script = "echo ready; while read name; do echo hello $name $(stty size); done";
    let mut seat = Seat::new(node.exec_command(&["web", "sh", "-c", script]));
    seat.sees("ready\r\n");
    for (rows, columns) in [(30, 100), (41, 132)] {
        seat.resize(rows, columns);
        // The Engine passes a size on in its own time.
        wait_until("the size to arrive", || {
            seat.keyboard.write_all(b"you\r").unwrap();
            seat.has_seen(&format!("hello you {rows} {columns}\r\n"))
        });
    }
    seat.keyboard.write_all(b"\x04").unwrap();
    wait_until("the client to end", || {
        seat.client.try_wait().unwrap().is_some_and(|status| status.success())
    });
}
