//! Periodic jobs.

use std::collections::BTreeSet;

use taskward_tests::{Alloc, Job, Node, Task, assert_mentions, need, now, wait_for};

const EVERY_SECOND: &str = "* * * * * * *";

fn periodic(name: &str, task: Task, cron: &str, more: &str) -> Job {
    Job::batch(name, task).with_top(&format!("periodic {{\ncrons = [{cron:?}]\n{more}\n}}"))
}

fn brief() -> Task {
    Task::workload(&["exit 0"])
}

/// The second that its job was launched for.
fn launch(alloc: &Alloc) -> u64 {
    let time = alloc.job_id.split_once("/periodic-").and_then(|(_, time)| time.parse().ok());
    time.unwrap_or_else(|| panic!("{} is not a periodic child", alloc.job_id))
}

#[track_caller]
fn await_completed(node: &Node, job: &str, count: usize) -> Vec<Alloc> {
    wait_for(&format!("{count} launches of {job} to complete"), || {
        let mut allocs = node.allocs(job);
        allocs.retain(|alloc| alloc.client_status == "complete");
        (allocs.len() >= count).then_some(allocs)
    })
}

/// Waits until another job shows that a few launch times have gone by.
#[track_caller]
fn let_launches_pass(node: &Node) {
    node.submit(periodic("clock", brief(), EVERY_SECOND, ""));
    await_completed(node, "clock", 3);
}

#[test]
fn each_time_of_the_schedule_launches_a_child_named_after_it() {
    let node = need!(Node::start(""));

    node.cli(&["run", &node.job_file(periodic("tick", brief(), "*/2 * * * * * *", ""))]).success();

    for alloc in await_completed(&node, "tick", 2) {
        let launch = launch(&alloc);
        assert_eq!((alloc.job_id.clone(), launch % 2), (format!("tick/periodic-{launch}"), 0));
        assert!(alloc.main().only("Started").time().as_secs() >= launch, "early: {alloc:#?}");
    }
}

#[test]
fn a_job_whose_time_has_not_come_or_that_was_stopped_launches_nothing() {
    let node = need!(Node::start(""));
    node.submit(periodic("distant", brief(), "0 0 0 1 1 * 2099", ""));
    node.submit(periodic("disabled", brief(), EVERY_SECOND, "enabled = false"));
    node.submit(periodic("stopped", brief(), EVERY_SECOND, ""));
    await_completed(&node, "stopped", 1);
    node.cli(&["stop", "stopped"]).success();
    let stopped = now().as_secs();

    let_launches_pass(&node);

    assert!(node.allocs("distant").is_empty() && node.allocs("disabled").is_empty());
    assert_mentions!(node.why("disabled"), "not enabled");
    assert_mentions!(node.why("distant").to_lowercase(), "next launch");
    assert!(node.allocs("stopped").iter().all(|alloc| launch(alloc) <= stopped));
}

#[test]
fn prohibit_overlap_launches_nothing_while_a_child_runs() {
    let node = need!(Node::start(""));
    node.submit(periodic("single", node.puppet_task("single"), EVERY_SECOND, "prohibit_overlap = true"));
    node.puppet("single").process();

    // Without it the children pile up, which also shows that launch times have gone by.
    node.submit(periodic("many", Task::workload(&["hold"]), EVERY_SECOND, ""));
    wait_for("children to overlap", || (node.allocs("many").len() >= 3).then_some(()));
    node.cli(&["stop", "many", "--detach"]).success();

    assert_eq!(node.allocs("single").len(), 1);
    node.puppet("single").ends("exit 0");
    node.puppet("single").process();
    assert_eq!(node.allocs("single").len(), 2);
}

#[test]
fn the_schedule_is_read_in_its_time_zone() {
    let node = need!(Node::start(""));
    // Tokyo is nine hours ahead all year. The next hour too, in case this one is about to end.
    let hour = now().as_secs() / 3600 + 9;
    let cron = format!("* * {},{} * * * *", hour % 24, (hour + 1) % 24);

    node.submit(periodic("utc", brief(), &cron, ""));
    node.submit(periodic("tokyo", brief(), &cron, r#"time_zone = "Asia/Tokyo""#));

    await_completed(&node, "tokyo", 2);
    assert!(node.allocs("utc").is_empty());
}

#[test]
fn launches_go_on_after_the_agent_dies_and_none_is_made_twice() {
    let node = need!(Node::start(""));
    node.submit(periodic("tick", brief(), EVERY_SECOND, ""));

    for launches in 1..=3 {
        await_completed(&node, "tick", launches);
        let _ = node.end_agent(taskward_tests::Signal::SIGKILL);
        node.start_agent();
    }

    await_completed(&node, "tick", 4);
    let allocs = node.allocs("tick");
    assert_eq!(allocs.iter().map(launch).collect::<BTreeSet<_>>().len(), allocs.len(), "{allocs:#?}");
}

#[test]
fn a_bad_schedule_or_time_zone_is_refused_by_name() {
    let node = need!(Node::start(""));
    for (cron, more, cause) in
        [("61 * * * *", "", "61"), (EVERY_SECOND, r#"time_zone = "Mars/Olympus""#, "Mars/Olympus")]
    {
        let file = node.job_file(periodic("tick", brief(), cron, more));
        assert_mentions!(node.cli(&["run", "--detach", &file]).failure(), cause);
    }
}

#[test]
fn dispatching_a_periodic_job_shows_its_schedule_and_claims_no_run() {
    let node = need!(Node::start(""));
    node.submit(periodic("both", brief(), "0 0 0 1 1 * 2099", "").with_top("parameterized {}"));

    let output = node.cli(&["dispatch", "both"]).success();

    assert!(output.contains("next launch") && !output.contains("complete"), "{output}");
}
