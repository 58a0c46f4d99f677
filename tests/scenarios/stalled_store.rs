//! A write to the store that does not return.

use std::time::{Duration, Instant};

use taskward_tests::{Blocker, Job, Missing, Node, names, need};

/// How long an answer waits for its command to be stored.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Returns a time from before the write began, too.
fn stall(node: &Node) -> Result<(Blocker, Instant), Missing> {
    node.run_short_job("errand");
    let jobs = node.data_dir().join("records/jobs");
    let record = names(&jobs).into_iter().find(|name| name.starts_with("errand")).expect("its record");
    let rewritten = jobs.join(record).with_extension("new");
    std::fs::write(&rewritten, "").expect("write a file");
    let (blocker, began) = (Blocker::on_open(&rewritten)?, Instant::now());
    let _waiting = node.spawn(&mut node.command(&["stop", "errand"]));
    blocker.await_catch();
    Ok((blocker, began))
}

#[test]
fn a_restart_goes_ahead_and_is_answered_only_when_the_store_has_had_its_time() {
    let node = need!(Node::start(""));
    node.submit(Job::service("web", node.lingering_task("web")));
    node.puppet("web").process();
    node.await_status("web", "running");
    let (blocker, began) = need!(stall(&node));

    node.cli(&["restart", "--all-at-once", "web"]).success();

    assert!(began.elapsed() >= TIMEOUT);
    node.puppet("web").does("await-signal SIGTERM");
    assert!(blocker.has_caught());
}

#[test]
fn a_collection_goes_ahead_and_is_answered_only_when_the_store_has_had_its_time() {
    let node = need!(Node::start(""));
    let (blocker, began) = need!(stall(&node));

    node.cli(&["gc"]).success();

    assert!(began.elapsed() >= TIMEOUT);
    assert!(!node.alloc_dir(&node.alloc("errand")).exists());
    assert!(blocker.has_caught());
}
