//! Changes to a job that leave its tasks running.

use taskward_tests::{Job, Node, Task, need};

#[test]
fn a_change_of_policy_keeps_the_allocation_and_its_process() {
    let node = need!(Node::start(""));
    let web = |hcl| Job::service("web", node.puppet_task("web").with(hcl));
    let pid = node.service("web", &[]).pid();
    let id = node.alloc("web").id;

    let changes = [
        web("").restart(5, "1s", "10m", "delay"),
        web(r#"kill_timeout = "7s""#),
        web(r#"kill_signal = "SIGUSR1""#),
        web(r#"shutdown_delay = "10ms""#),
        web("").reschedule("delay = \"30s\"\nunlimited = true"),
        web("constraint {\nattribute = \"${attr.kernel.name}\"\nvalue = \"linux\"\n}"),
        web("").update("max_parallel = 2\nmin_healthy_time = \"10ms\""),
    ];
    for (version, job) in (1..).zip(changes) {
        node.submit(&job);

        let alloc = node.await_alloc("web", "take the new version", |alloc| alloc.job_version == version);
        assert_eq!((&alloc.id, node.puppet("web").pid(), node.allocs("web").len()), (&id, pid, 1), "{job}");
    }
}

#[test]
fn policies_changed_in_place_take_effect_and_outlive_the_agent() {
    let node = need!(Node::start(""));
    let web = node.service("web", &[]);
    let task = node.puppet_task("web").with("kill_signal = \"SIGUSR1\"\nkill_timeout = \"30s\"");
    node.submit(Job::service("web", task).restart(1, "10ms", "10m", "fail"));
    node.await_alloc("web", "take the new version", |alloc| alloc.job_version == 1);
    node.kill_both();
    node.start_agent();

    web.ends("exit 1");
    web.does("block SIGUSR1");
    node.cli(&["stop", "web", "--detach"]).success();

    web.does("await-signal SIGUSR1").ends("exit 0");
    assert_eq!((node.await_status("web", "complete").main().restarts, node.allocs("web").len()), (1, 1));
}

#[test]
fn a_change_of_count_adds_or_removes_the_highest_indexes_only() {
    let node = need!(Node::start(""));
    let scale_to = |count: usize| {
        node.submit(Job::service("web", Task::workload(&["hold"])).with(format!("count = {count}")));
        let allocs = node.await_count("web", count, "running");
        let pid = |alloc: &taskward_tests::Alloc| alloc.main().only("Started").detail("pid").to_owned();
        allocs.iter().map(|alloc| (alloc.index(), pid(alloc))).collect::<Vec<_>>()
    };

    let (two, four, one) = (scale_to(2), scale_to(4), scale_to(1));

    assert_eq!(four.iter().map(|it| it.0).collect::<Vec<_>>(), [0, 1, 2, 3]);
    assert_eq!((&four[..2], &one[..]), (&two[..], &two[..1]));
    assert_eq!(node.allocs("web").len(), 4);
}

#[test]
fn a_change_of_environment_replaces_the_allocation() {
    let node = need!(Node::start(""));
    let old = node.service("web", &[]).process();

    node.submit(Job::service("web", node.puppet_task("web").with(r#"env { COLOUR = "red" }"#)));

    old.await_death();
    assert_eq!(node.puppet("web").ask("env COLOUR"), "red");
    assert_eq!(node.allocs("web").len(), 2);
}
