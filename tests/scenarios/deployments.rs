//! Rolling updates, health and `auto_revert`.

use std::time::{Duration, Instant};

use taskward_tests::{Alloc, Job, Node, Task, assert_mentions, need, wait_for};

const ONE_BY_ONE: &str = "max_parallel = 1\nmin_healthy_time = \"100ms\"";

/// A version that stays up. The name only makes it differ from the others.
fn good(name: &str) -> Job {
    Job::service("web", Task::workload(&[&format!("say {name}"), "hold"])).update(ONE_BY_ONE)
}

/// A version that dies. With no progress deadline, its first failure is the deployment's.
fn bad(more: &str) -> Job {
    let update = format!("max_parallel = 1\nmin_healthy_time = \"1m\"\nprogress_deadline = \"0s\"\n{more}");
    Job::service("web", Task::workload(&["exit 73"])).update(&update)
}

/// A version whose allocations are not healthy until the test ends the puppet `gate-<index>`.
fn gated(node: &Node) -> Job {
    good("gated").with(node.puppet_task("gate-${NOMAD_ALLOC_INDEX}").named("gate").hook("prestart"))
}

#[track_caller]
fn deploy(node: &Node, job: Job) {
    node.cli(&["run", &node.job_file(job)]).success();
}

fn live(node: &Node, version: u64) -> Vec<Alloc> {
    let mut allocs = node.allocs("web");
    allocs
        .retain(|alloc| alloc.job_version == version && alloc.desired_status == "run" && !alloc.has_ended());
    allocs
}

#[track_caller]
fn await_undecided(node: &Node, version: u64) -> Alloc {
    wait_for("the next replacement", || live(node, version).into_iter().find(|it| it.healthy().is_none()))
}

#[test]
fn run_waits_until_every_allocation_has_been_up_for_min_healthy_time() {
    let node = need!(Node::start(""));
    let asked = Instant::now();

    deploy(&node, good("first").update("min_healthy_time = \"2s\"").with("count = 2"));

    assert!(asked.elapsed() >= Duration::from_secs(2), "healthy after {:?}", asked.elapsed());
    assert_eq!(node.allocs("web").iter().map(Alloc::healthy).collect::<Vec<_>>(), [Some(true); 2]);
    assert_mentions!(node.why("web").to_lowercase(), "deployment", "successful");
}

/// Rolls three allocations, with `between` done while each replacement is not yet healthy.
fn rolls_one_by_one(node: &Node, between: impl Fn()) {
    deploy(node, good("first").with("count = 3"));

    node.submit(gated(node).with("count = 3"));

    for replaced in 1..=3 {
        let gate = node.puppet(&format!("gate-{}", await_undecided(node, 1).index()));
        gate.process();
        between();
        node.run_short_job(&format!("errand-{replaced}"));
        assert_eq!((live(node, 0).len(), live(node, 1).len()), (3 - replaced, replaced));
        assert_mentions!(node.why("web").to_lowercase(), "deployment");
        gate.ends("exit 0");
        let healthy = || live(node, 1).iter().filter(|alloc| alloc.healthy() == Some(true)).count();
        taskward_tests::wait_until("the replacement to be healthy", || healthy() == replaced);
    }
    node.await_why("web", &["deployment", "successful"]);
    assert_eq!(node.allocs("web").len(), 6);
}

#[test]
fn an_update_replaces_max_parallel_allocations_and_goes_on_when_they_are_healthy() {
    rolls_one_by_one(&need!(Node::start("")), || ());
}

#[test]
fn an_update_goes_on_from_where_it_was_when_agent_and_supervisor_die() {
    let node = need!(Node::start_with_bpf(""));
    rolls_one_by_one(&node, || {
        node.kill_both();
        node.start_agent();
    });
}

#[test]
fn a_failed_deployment_fails_run_and_leaves_the_remaining_old_allocations_running() {
    let node = need!(Node::start(""));
    deploy(&node, good("first").with("count = 3"));

    assert_mentions!(node.cli(&["run", &node.job_file(bad("").with("count = 3"))]).failure(), 73);

    node.await_why("web", &["deployment", "failed"]);
    node.await_alloc("web", "be unhealthy", |alloc| alloc.healthy() == Some(false));
    node.run_short_job("errand");
    assert_eq!((live(&node, 0).len(), node.allocs("web").len()), (2, 4));
}

#[test]
fn a_deployment_that_makes_no_progress_fails_at_its_deadline() {
    let node = need!(Node::start(""));
    let update = "min_healthy_time = \"100ms\"\nhealthy_deadline = \"1s\"\nprogress_deadline = \"2s\"";
    let asked = Instant::now();

    node.cli(&["run", &node.job_file(gated(&node).update(update))]).failure();

    node.await_why("web", &["deployment", "failed", "progress"]);
    assert!(asked.elapsed() >= Duration::from_secs(2), "failed after {:?}", asked.elapsed());
    assert_eq!(node.alloc("web").healthy(), Some(false));
}

#[test]
fn auto_revert_makes_a_new_version_of_the_last_stable_one() {
    let node = need!(Node::start(""));
    deploy(&node, good("stable"));
    // Superseded before it was healthy, so not one to go back to.
    node.submit(gated(&node));
    node.puppet("gate-0").process();

    node.cli(&["run", &node.job_file(bad("auto_revert = true"))]).failure();

    let reverted = node.await_alloc("web", "revert", |it| it.job_version == 3 && it.healthy() == Some(true));
    assert_eq!(node.cli(&["logs", &reverted.id, "main"]).success(), "stable\n");
    assert_eq!(node.tasks_cgroup().pids().len(), 1);
}

#[test]
fn a_failed_deployment_with_nothing_to_go_back_to_does_not_block_the_next() {
    let node = need!(Node::start(""));
    node.cli(&["run", &node.job_file(bad("auto_revert = true").with("count = 2"))]).failure();
    node.await_why("web", &["deployment", "failed"]);

    deploy(&node, good("mended").with("count = 2"));

    assert!(node.await_count("web", 2, "running").iter().all(|alloc| alloc.job_version == 1));
}

#[test]
fn resubmitting_an_unchanged_job_disturbs_no_deployment() {
    let node = need!(Node::start(""));
    node.submit(gated(&node));
    let first = await_undecided(&node, 0);

    node.submit(gated(&node));
    node.puppet("gate-0").ends("exit 0");
    deploy(&node, gated(&node));
    deploy(&node, gated(&node));

    let [alloc] = &node.allocs("web")[..] else { panic!("not one allocation") };
    assert_eq!((&alloc.id, alloc.job_version, alloc.healthy()), (&first.id, 0, Some(true)));
}

#[test]
fn manual_health_is_refused_by_name() {
    let node = need!(Node::start(""));
    assert_mentions!(node.refusal(good("first").update(r#"health_check = "manual""#)), "manual");
    assert!(node.all_allocs().is_empty());
}
