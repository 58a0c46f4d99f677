//! What ended before a reboot stays ended, though no agent was there to store it.

use taskward_tests::{Driver, Engine, Job, Node, Signal, need, read, wait_until};

/// It has attempts left, so it would run again if its exit were forgotten.
fn batch(node: &Node, name: &str, driver: Driver) {
    node.submit(Job::batch(name, node.puppet_task(name).on(driver, node)).restart(3, "0s", "1h", "fail"));
    node.await_status(name, "running");
}

#[test]
fn exits_that_only_the_supervisor_saw_outlive_a_reboot() {
    let node = need!(Node::start(""));
    let jobs = [("plain", Driver::RawExec), ("sandboxed", Driver::Exec)];
    jobs.iter().for_each(|&(name, driver)| batch(&node, name, driver));
    let service = node.service("web", &[]);
    let _ = node.end_agent(Signal::SIGTERM);

    jobs.iter().for_each(|(name, _)| node.puppet(name).does("say done").ends("exit 0"));
    service.ends("exit 9");
    let journal = || read(node.data_dir().join("records/exits.v1.json"));
    wait_until("the exits to be on the disk", || journal().matches("Exited").count() == 3);
    node.lose_power();
    node.boot();

    for (name, _) in jobs {
        let alloc = node.await_status(name, "complete");
        assert_eq!((alloc.main().exit(), alloc.main().restarts), ((0, 0), 0));
        assert_eq!(node.log_bytes(&alloc, "stdout"), b"done\n");
    }
    assert_eq!(node.await_status("web", "running").main().exit(), (9, 0));
    wait_until("the journal to be emptied", || journal().trim() == "[]");
}

#[test]
fn an_earlier_boots_container_is_read_before_it_is_removed() {
    let node = need!(Node::start(""));
    let engine = need!(Engine::start(&node));
    batch(&node, "work", Driver::Docker);
    node.puppet("work").does("say first");
    node.await_output("work", "first\n");
    node.kill_both();

    node.puppet("work").does("say last").ends("exit 0");
    wait_until("the Engine to see the exit", || engine.docker(&["ps", "--quiet"]).is_empty());
    node.lose_power();
    node.boot();

    let alloc = node.await_status("work", "complete");
    assert_eq!((alloc.main().exit(), alloc.main().restarts), ((0, 0), 0));
    node.await_output("work", "first\nlast\n");
    wait_until("the container to be removed", || engine.containers().is_empty());
}
