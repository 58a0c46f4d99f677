//! From a job to its allocations.

use taskward_tests::{Job, Node, Task, assert_mentions, need, read};

#[test]
fn count_gives_each_allocation_its_own_index() {
    let node = need!(Node::start(""));
    let task = Task::workload(&[&node.append_step("ran", "${NOMAD_ALLOC_INDEX}")]);

    node.cli(&["run", &node.job_file(Job::batch("many", task).with("count = 3"))]).success();

    let names: Vec<_> = node.await_count("many", 3, "complete").into_iter().map(|alloc| alloc.name).collect();
    assert_eq!(names, ["many.group[0]", "many.group[1]", "many.group[2]"]);
    let mut ran: Vec<_> = read(node.path("ran")).lines().map(String::from).collect();
    ran.sort();
    assert_eq!(ran, ["0", "1", "2"]);
}

#[test]
fn each_group_is_an_allocation_that_holds_its_tasks() {
    let node = need!(Node::start(""));
    let [a, b, c] = ["a", "b", "c"].map(|name| node.puppet_task(name).named(name));

    node.submit(format!("job \"shop\" {{\ngroup \"back\" {{\n{a}\n{b}\n}}\ngroup \"front\" {{\n{c}\n}}\n}}"));

    let allocs = node.await_count("shop", 2, "running");
    for (alloc, (group, tasks)) in allocs.iter().zip([("back", &["a", "b"][..]), ("front", &["c"])]) {
        assert_eq!(alloc.task_group, group);
        assert_eq!(alloc.task_states.keys().collect::<Vec<_>>(), tasks);
        for task in tasks {
            assert_eq!(node.puppet(task).ask("env NOMAD_ALLOC_ID"), alloc.id);
        }
    }
}

#[test]
fn success_completes_batch_and_sysbatch_tasks_but_restarts_service_and_system_ones() {
    let node = need!(Node::start(""));
    for (kind, restarts) in [("batch", 0), ("sysbatch", 0), ("service", 1), ("system", 1)] {
        node.submit(Job::new(kind, kind, node.puppet_task(kind)).restart(1, "10ms", "10m", "fail"));

        node.puppet(kind).ends("exit 0");

        let alloc = node.await_alloc(kind, "complete or run again", |alloc| {
            alloc.has_ended() || (alloc.events("Started").len() == 2 && alloc.client_status == "running")
        });
        let status = if restarts == 0 { "complete" } else { "running" };
        assert_eq!((alloc.client_status.as_str(), alloc.main().restarts), (status, restarts), "{kind}");
        assert_eq!(node.allocs(kind).len(), 1);
    }
}

#[test]
fn a_task_that_succeeds_has_nomads_events_in_order() {
    let node = need!(Node::start(""));
    node.submit(Job::batch("once", Task::workload(&["exit 0"])));

    let alloc = node.await_status("once", "complete");

    let kinds: Vec<_> = alloc.main().events.iter().map(|event| event.kind.as_str()).collect();
    assert_eq!(kinds, ["Received", "Task Setup", "Started", "Terminated"]);
    assert!(alloc.main().events.iter().all(|event| !event.display_message.is_empty()), "{alloc:#?}");
    assert_eq!(alloc.desired_status, "run");
}

#[test]
fn a_missing_binary_or_unknown_user_is_a_start_failure_that_names_the_cause() {
    let node = need!(Node::start(""));
    for (job, task, cause) in [
        ("binary", Task::command("/no/such/program", &[]), "/no/such/program"),
        ("name", Task::command("no-such-program", &[]), "no-such-program"),
        ("user", Task::shell("true").with(r#"user = "no-such-user""#), "no-such-user"),
    ] {
        assert_mentions!(node.cli(&["run", &node.job_file(Job::batch(job, task))]).failure(), cause);

        let alloc = node.await_status(job, "failed");
        assert_mentions!(alloc.main().only("Driver Failure").display_message, cause);
        assert!(alloc.events("Started").is_empty() && alloc.events("Terminated").is_empty(), "{alloc:#?}");
        assert_mentions!(node.why(job), cause);
    }
}

#[test]
fn a_failed_task_takes_its_siblings_with_it() {
    let node = need!(Node::start(""));
    node.submit(
        Job::service("pair", node.puppet_task("main")).with(node.puppet_task("other").named("other")),
    );
    let other = node.puppet("other").process();

    node.puppet("main").ends("exit 1");

    other.await_death();
    let alloc =
        node.await_alloc("pair", "end", |alloc| alloc.task_states.values().all(|it| it.state == "dead"));
    assert_eq!(alloc.client_status, "failed");
    alloc.task_states["other"].only("Sibling Task Failed");
    assert!(alloc.main().failed && !alloc.task_states["other"].failed);
}

#[test]
fn an_unchanged_job_changes_nothing() {
    let node = need!(Node::start(""));
    let pid = node.service("web", &[8001]).pid();
    let first = node.alloc("web");

    node.cli(&["run", &node.job_file(Job::service("web", node.puppet_task("web")).ports(&[8001]))]).success();

    let [alloc] = &node.allocs("web")[..] else { panic!("not one allocation") };
    assert_eq!((&alloc.id, alloc.job_version, alloc.desired_status.as_str()), (&first.id, 0, "run"));
    assert_eq!(node.puppet("web").pid(), pid);
}

#[test]
fn a_changed_job_starts_only_when_its_predecessor_has_ended() {
    let node = need!(Node::start(""));
    let version = |name| {
        Job::service("web", node.puppet_task(name).with("kill_signal = \"SIGTERM\"\nkill_timeout = \"30s\""))
    };
    node.submit(version("old"));
    let old = node.puppet("old");
    old.does("block SIGTERM");

    node.submit(version("new"));
    old.does("await-signal SIGTERM");
    let waiting = node.await_status("web", "pending");
    assert!(waiting.events("Started").is_empty());
    assert_mentions!(node.why(&waiting.id), waiting.previous_allocation[..8]);
    old.ends("exit 0");

    let new = node.await_status("web", "running");
    let [old] = &node.await_count("web", 1, "complete")[..] else { unreachable!() };
    assert_eq!((new.job_version, &new.previous_allocation), (1, &old.id));
    assert_eq!(old.desired_status, "stop");
    assert_ne!(old.desired_description, "");
}

#[test]
fn a_predecessor_that_never_started_holds_nothing_up() {
    let node = need!(Node::start(""));
    node.stranger().does("serve tcp 127.0.0.1:8001");
    node.submit_service("web", &[8001]);
    node.collision("web", "held", 8001);

    node.service("web", &[8002]);

    assert!(node.await_count("web", 1, "complete")[0].events("Started").is_empty());
}

#[test]
fn jobs_that_ended_or_were_stopped_stay_so_after_a_restart() {
    let node = need!(Node::start(""));
    node.submit(Job::batch("done", Task::workload(&[&node.append_step("ran", "once")])));
    node.await_status("done", "complete");
    node.service("stopped", &[]);
    node.cli(&["stop", "stopped"]).success();

    node.kill_both();
    node.start_agent();

    let later = node.service("later", &[]);
    assert_eq!(node.tasks_cgroup().pids(), [later.pid()]);
    assert_eq!(node.all_allocs().len(), 3);
    assert_eq!(node.await_status("stopped", "complete").desired_status, "stop");
    assert_eq!(read(node.path("ran")), "once\n");
}

#[test]
fn a_job_whose_id_could_not_be_named_in_a_url_is_refused() {
    let node = need!(Node::start(""));
    for id in [".", ".."] {
        assert_mentions!(node.refusal(Job::service(id, Task::workload(&["hold"]))), "cannot be named");
        assert_mentions!(node.cli(&["var", "put", id, "k=v"]).failure(), "cannot be used as names");
    }
}
