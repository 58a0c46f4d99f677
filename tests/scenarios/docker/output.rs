//! A container's output reaches its files whole, once and unchanged.

use taskward_tests::{Driver, Engine, Job, Node, Signal, assert_mentions, fill, need, wait_until};

use super::{script, service};

fn output(node: &Node, job: &str) -> Vec<u8> {
    node.log_bytes(&node.alloc(job), "stdout")
}

fn numbers(range: std::ops::Range<u64>) -> Vec<u8> {
    range.flat_map(|number| format!("{number}\n").into_bytes()).collect()
}

/// Disturbs a container that counts, and returns the count once the last number has been saved.
#[track_caller]
fn count_through(node: &Node, rounds: usize, disturb: impl Fn(usize)) -> u64 {
    let counter = service(node, "counter");
    counter.does("complain once").does("count");
    for round in 0..rounds {
        let before = output(node, "counter").len();
        wait_until("more lines", || output(node, "counter").len() > before + 20);
        disturb(round);
    }
    let before = output(node, "counter").len();
    wait_until("more lines", || output(node, "counter").len() > before + 20);
    let count: u64 = counter.ask("finish").parse().expect("a count");
    wait_until("the last line", || output(node, "counter").ends_with(&numbers(count - 1..count)));
    assert_eq!(node.cli(&["logs", "counter", "--stderr"]).success(), "once\n");
    count
}

#[test]
fn no_line_is_lost_or_repeated_across_kills_of_the_agent_and_the_supervisor() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    let count = count_through(&node, 8, |_| {
        node.kill_both();
        node.start_agent();
    });

    assert!(output(&node, "counter") == numbers(0..count));
    assert!(node.alloc("counter").events("Log Gap").is_empty());
    let name = format!("main-{}", node.alloc("counter").id);
    wait_until("the Engine's own log", || engine.docker(&["logs", &name]).into_bytes() == numbers(0..count));
}

#[test]
fn what_is_printed_while_every_process_of_ours_is_dead_comes_from_the_engines_log() {
    let node = need!(Node::start(""));
    let _engine = need!(Engine::start(&node));
    let count = count_through(&node, 3, |_| {
        node.kill_both();
        node.holder().kill();
        node.start_agent();
    });

    assert!(output(&node, "counter") == numbers(0..count));
    assert_eq!(node.alloc("counter").events("Log Gap").len(), 3);
}

#[test]
fn each_restart_of_the_engine_is_reported_and_counted_and_repeats_nothing() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    let count = count_through(&node, 2, |round| {
        engine.end([Signal::SIGTERM, Signal::SIGKILL][round]);
        engine.resume();
    });

    let saved = String::from_utf8(output(&node, "counter")).unwrap();
    let saved: Vec<u64> = saved.lines().map(|line| line.parse().unwrap()).collect();
    // An Engine that ends loses what it had read and not passed on.
    assert!(saved.is_sorted_by(|a, b| a < b) && saved.len() as u64 > count * 9 / 10, "{saved:?}");
    assert_eq!(node.alloc("counter").events("Log Gap").len(), 2);
    node.await_metric("taskward_log_gaps_total", &[], 2.0);
}

#[test]
fn a_flood_is_whole_though_the_agent_and_the_supervisor_die_in_the_middle() {
    const LINES: u64 = 2_000_000;
    let node = need!(Node::start(""));
    let _engine = need!(Engine::start(&node));
    // The Engine's own log is far smaller than the flood.
    let task = script(&format!("seq 0 {}", LINES - 1)).with("logs {\nmax_files = 50\nmax_file_size = 1\n}");
    node.submit(Job::batch("flood", task));
    let logs = node.alloc_dir(&node.alloc("flood")).join("alloc/logs");
    for index in [1, 3, 5] {
        wait_until("another file", || logs.join(format!("main.stdout.{index}")).exists());
        node.kill_both();
        node.start_agent();
    }

    wait_until("the last file", || logs.join("main.stdout.14").exists());
    node.await_alloc("flood", "to end", |alloc| alloc.has_ended());
    wait_until("the last line", || output(&node, "flood").ends_with(&numbers(LINES - 1..LINES)));
    assert!(output(&node, "flood") == numbers(0..LINES));
}

#[test]
fn long_lines_and_bytes_that_are_not_text_are_unchanged_with_the_agent_down() {
    let node = need!(Node::start(""));
    let _engine = need!(Engine::start(&node));
    let mut random = fastrand::Rng::with_seed(1);
    let noise = std::iter::repeat_with(|| random.u8(..)).take(300_000);
    let bytes: Vec<u8> = [b'x'; 40_000].into_iter().chain(noise).chain(*b"unfinished").collect();
    std::fs::write(node.path("shared/bytes"), &bytes).unwrap();
    for (job, config) in
        [("plain", ""), ("terminal", "tty = true"), ("unlogged", "logging { type = \"none\" }")]
    {
        node.submit(Job::batch(job, node.puppet_task(job).on(Driver::Docker, &node).with_config(config)));
        let alloc = node.await_status(job, "running");
        let _ = node.end_agent(Signal::SIGKILL);

        // A terminal would otherwise change line breaks.
        let print = format!("sh stty -opost <&1 2>/dev/null; cat {}", node.path("shared/bytes").display());
        node.puppet(job).does(&print).ends("exit 0");

        wait_until("the output", || node.log_bytes(&alloc, "stdout").len() >= bytes.len());
        node.start_agent();
        assert!(node.await_status(job, "complete").events("Log Gap").is_empty());
        assert!(output(&node, job) == bytes, "{job}");
    }
}

#[test]
fn a_container_that_prints_and_exits_while_both_are_dead_loses_nothing() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    let task = node.puppet_task("work").on(Driver::Docker, &node).with_config("logging { type = \"none\" }");
    node.submit(Job::batch("work", task));
    node.await_status("work", "running");
    node.kill_both();

    node.puppet("work").does("sh seq 0 99999").ends("exit 0");
    wait_until("the Engine to see the exit", || engine.docker(&["ps", "--quiet"]).is_empty());
    node.start_agent();

    assert!(node.await_status("work", "complete").events("Log Gap").is_empty());
    assert!(output(&node, "work") == numbers(0..100_000));
}

#[test]
fn output_that_the_engine_gave_up_on_is_reported() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    let flooder = service(&node, "flooder");
    let process = flooder.process();
    node.kill_both();

    flooder.child("lines 100000");
    let logged = || engine.docker(&["logs", &engine.containers()[0]]).len();
    wait_until("the Engine's buffer to fill", || logged() > 1_000_000);
    process.kill();
    // The Engine gives up after two seconds, and shows no sign of it.
    std::thread::sleep(std::time::Duration::from_millis(2500));
    node.start_agent();

    assert_mentions!(node.await_event("flooder", "Log Gap").display_message, "buffer was full");
}

#[test]
fn output_goes_on_when_the_engines_disk_is_full() {
    let node = need!(Node::start(""));
    let _engine = need!(Engine::start(&node));
    let containers = node.path("docker/data/containers");
    need!(taskward_tests::mount_small_disk(&containers));
    let web = service(&node, "web");

    fill(&containers.join("ballast"));
    web.does("sh seq 0 4999");
    std::fs::remove_file(containers.join("ballast")).unwrap();
    node.kill_both();
    node.start_agent();
    web.does("sh seq 5000 9999");

    wait_until("all of the output", || output(&node, "web") == numbers(0..10_000));
}

#[test]
fn following_waits_for_what_was_printed_while_the_engine_was_down() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    node.submit(Job::batch("work", node.puppet_task("work").on(Driver::Docker, &node)));
    node.await_status("work", "running");
    engine.end(Signal::SIGKILL);
    node.await_event("work", "Log Gap");
    node.puppet("work").does("sh seq 0 999");
    engine.resume();
    node.puppet("work").ends("exit 0");

    assert!(node.cli(&["logs", "-f", "work"]).success().into_bytes() == numbers(0..1000));
}

#[test]
fn lines_that_are_printed_in_parts_are_not_repeated_after_two_restarts_of_the_engine() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    // The Engine splits the long ones in its log.
    let jobs = [("short", 1), ("long", 5000)];
    for (job, words) in jobs {
        let print = format!("seq $i $((i + {words} - 1)) | xargs printf '%s '; usleep 100000; echo .");
        node.submit(Job::service(
            job,
            script(&format!("i=1000000; while :; do {print}; i=$((i + {words})); done")),
        ));
    }
    let await_lines = || {
        for (job, _) in jobs {
            let lines = || output(&node, job).iter().filter(|&&byte| byte == b'\n').count();
            let before = lines();
            wait_until("more lines", || lines() > before + 10);
        }
    };
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        await_lines();
        engine.end(signal);
        engine.resume();
    }
    await_lines();

    for (job, _) in jobs {
        let text = String::from_utf8(output(&node, job)).unwrap();
        let whole = text.split_whitespace().filter(|word| word.len() == 7);
        let numbers: Vec<u64> = whole.flat_map(str::parse).collect();
        assert_eq!(numbers.windows(2).find(|pair| pair[0] >= pair[1]), None, "{job}");
    }
}
