//! The `restart` and `signal` commands.

use taskward_tests::{Job, Node, Signal, Task, assert_mentions, need};

/// A service of two puppets, `a` and `b`, which block SIGHUP and have no attempts to spend.
fn pair(node: &Node) -> [u32; 2] {
    let task = |name| Task::workload(&["block SIGHUP", &node.puppet(name).obey()]).named(name);
    node.submit(Job::service("pair", task("a")).with(task("b")));
    await_starts(node, 2);
    ["a", "b"].map(|name| node.puppet(name).pid())
}

#[track_caller]
fn await_starts(node: &Node, starts: usize) {
    node.await_alloc("pair", &format!("have {starts} starts"), |it| it.events("Started").len() == starts);
}

#[test]
fn restart_gives_every_task_a_new_run_in_the_same_allocation_and_spends_no_attempt() {
    let node = need!(Node::start(""));
    let [a, b] = pair(&node);

    node.cli(&["restart", "pair"]).success();

    await_starts(&node, 4);
    assert!(node.puppet("a").pid() != a && node.puppet("b").pid() != b);
    let [alloc] = &node.allocs("pair")[..] else { panic!("not one allocation") };
    assert_eq!((alloc.client_status.as_str(), alloc.events("Restart Signaled").len()), ("running", 2));
}

#[test]
fn a_restart_that_was_answered_outlives_the_agent() {
    let node = need!(Node::start(""));
    node.submit(Job::service("web", node.lingering_task("web")));
    node.puppet("web").process();
    node.await_status("web", "running");

    node.cli(&["restart", "--all-at-once", "web"]).success();
    node.kill_both();

    node.start_agent();
    node.puppet("web").does("await-signal SIGTERM").ends("exit 0");
    let alloc = node.await_alloc("web", "run again", |alloc| alloc.events("Started").len() == 2);
    alloc.main().only("Restart Signaled");
}

#[test]
fn restart_of_one_task_leaves_the_other_alone() {
    let node = need!(Node::start(""));
    let [a, b] = pair(&node);

    node.cli(&["restart", &node.alloc("pair").id[..8], "b"]).success();

    await_starts(&node, 3);
    assert_eq!(node.puppet("a").pid(), a);
    assert_ne!(node.puppet("b").pid(), b);
}

#[test]
fn signal_reaches_the_named_task_or_all_and_restarts_nothing() {
    let node = need!(Node::start(""));
    let pids = pair(&node);
    let (a, b) = (node.puppet("a"), node.puppet("b"));

    node.cli(&["signal", &node.alloc("pair").id, "a", "-s", "SIGHUP"]).success();
    a.does("await-signal SIGHUP");
    assert!(!b.process().has_pending(Signal::SIGHUP));

    node.cli(&["signal", "pair", "-s", "SIGHUP"]).success();
    a.does("await-signal SIGHUP");
    b.does("await-signal SIGHUP");

    let alloc = node.await_alloc("pair", "record the signals", |it| it.events("Signaling").len() == 3);
    assert_mentions!(alloc.task_states["b"].only("Signaling").display_message, "SIGHUP");
    assert_eq!([a.pid(), b.pid()], pids);
}

#[test]
fn an_unknown_task_or_signal_is_refused_by_name_and_nothing_happens() {
    let node = need!(Node::start(""));
    pair(&node);

    assert_mentions!(node.cli(&["restart", "pair", "nonesuch"]).failure(), "nonesuch");
    assert_mentions!(node.cli(&["signal", "pair", "nonesuch", "-s", "SIGHUP"]).failure(), "nonesuch");
    assert_mentions!(node.cli(&["signal", "pair", "-s", "SIGNONE"]).failure(), "SIGNONE");

    let alloc = node.alloc("pair");
    assert!(
        alloc.events("Signaling").is_empty() && alloc.events("Restart Signaled").is_empty(),
        "{alloc:#?}"
    );
}

#[test]
fn a_finished_task_can_be_neither_restarted_nor_signalled() {
    let node = need!(Node::start(""));
    let done = node.run_short_job("done");

    node.cli(&["restart", &done.id]).failure();
    node.cli(&["signal", &done.id, "-s", "SIGHUP"]).failure();

    node.await_status("done", "complete").main().only("Started");
}

#[test]
fn an_allocation_that_refuses_a_signal_does_not_keep_it_from_the_others() {
    let node = need!(Node::start(""));
    // Only the second gets past its prestart task.
    let gate = Task::shell("[ $NOMAD_ALLOC_INDEX = 1 ] || exec sleep 600").named("gate").hook("prestart");
    node.submit(Job::service("web", node.puppet_task("web")).with(gate).with("count = 2"));
    node.puppet("web").does("block SIGHUP");
    taskward_tests::wait_until("it to be seen running", || node.allocs("web")[1].main().state == "running");

    assert_mentions!(node.cli(&["signal", "-s", "HUP", "web", "main"]).failure(), "1 of 2");

    node.puppet("web").does("await-signal SIGHUP");
}

#[test]
fn a_signal_is_delivered_while_the_supervisor_is_being_replaced() {
    let node = need!(Node::start(""));
    let web = node.service("web", &[]);
    let process = web.does("block SIGUSR1").process();
    node.freeze_supervisor();

    node.cli(&["signal", "web", "--signal", "SIGUSR1"]).success();

    taskward_tests::wait_until("the signal", || process.has_pending(Signal::SIGUSR1));
}
