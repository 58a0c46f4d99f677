//! A container's output reaches its files whole, and once.

use std::fs;

use taskward_tests::{Driver, Engine, Job, Node, Signal, Task, need, read, wait_until};

use super::{script, service};

#[test]
fn no_line_is_lost_or_repeated_across_kills_of_the_agent_and_the_engine() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    let counter = service(&node, "counter");
    let file = node.alloc_dir(&node.alloc("counter")).join("alloc/logs/main.stdout.0");
    counter.does("complain once").does("count");
    for round in 0..12 {
        let before = read(&file).len();
        wait_until("more lines", || read(&file).len() > before + 20);
        match round {
            4 | 8 => {
                engine.end(if round == 4 { Signal::SIGTERM } else { Signal::SIGKILL });
                engine.resume();
            }
            _ => {
                node.kill_both();
                node.start_agent();
            }
        }
    }
    let count: u64 = counter.ask("finish").parse().unwrap();
    let copied = || read(&file).lines().map(|line| line.parse().unwrap()).collect::<Vec<u64>>();
    wait_until("the last line", || copied().last() == Some(&(count - 1)));
    // An Engine that is killed loses what it had read and not written, so only its own record can be asked for.
    let recorded = engine.docker(&["logs", &format!("main-{}", node.alloc("counter").id)]);
    assert_eq!(read(&file), recorded);
    assert!(copied().is_sorted() && copied().len() as u64 > count / 2);
    assert_eq!(node.cli(&["logs", "counter", "--stderr"]).success(), "once\n");
    assert!(node.alloc("counter").events("Log Gap").is_empty());
}

#[test]
fn a_flood_is_rotated_and_whole_though_the_agent_dies_in_the_middle() {
    const LINES: u64 = 100_000;
    let node = need!(Node::start(""));
    let _engine = need!(Engine::start(&node));
    let task = Task::workload(&[&format!("lines {LINES}")])
        .on(Driver::Docker, &node)
        .with("logs {\nmax_files = 50\nmax_file_size = 1\n}");
    node.submit(Job::batch("flood", task));
    let logs = node.alloc_dir(&node.alloc("flood")).join("alloc/logs");
    for index in [0, 2, 4] {
        wait_until("another file", || logs.join(format!("main.stdout.{index}")).exists());
        let _ = node.end_agent(Signal::SIGKILL);
        node.start_agent();
    }
    node.await_status("flood", "complete");
    let whole = || {
        (0..50)
            .flat_map(|index| fs::read(logs.join(format!("main.stdout.{index}"))))
            .flatten()
            .collect::<Vec<u8>>()
    };
    wait_until("the last line", || whole().ends_with(format!("{:099}\n", LINES - 1).as_bytes()));
    assert!(
        whole() == (0..LINES).flat_map(|number| format!("{number:099}\n").into_bytes()).collect::<Vec<_>>()
    );
}

#[test]
fn long_and_unfinished_lines_are_kept_and_what_the_engine_has_dropped_is_told() {
    let node = need!(Node::start(""));
    let _engine = need!(Engine::start(&node));
    let long = script("head -c 40000 /dev/zero | tr '\\0' x; echo; printf unfinished");
    assert_eq!(node.output_of(Job::batch("long", long)), format!("{}\nunfinished", "x".repeat(40_000)));

    let task = node
        .puppet_task("small")
        .on(Driver::Docker, &node)
        .with_config("logging {\ntype = \"json-file\"\nconfig {\nmax-size = \"10k\"\nmax-file = 2\n}\n}");
    node.submit(Job::service("small", task));
    node.puppet("small").does("say first");
    node.await_output("small", "first\n");
    // Once this shows, the agent has noted how far it came with the first.
    node.puppet("small").does("say second");
    node.await_output("small", "first\nsecond\n");
    let _ = node.end_agent(Signal::SIGKILL);
    node.puppet("small").does("lines 2000");
    node.start_agent();
    taskward_tests::assert_mentions!(node.await_event("small", "Log Gap").display_message, "rotated");
}
