//! Living with a job: plans, versions, scaling, canaries and rolling restarts.

use taskward_tests::{
    Alloc, Job, Node, Signal, Task, assert_mentions, need, read, wait_for, wait_until, write,
};

const QUICK: &str = "min_healthy_time = \"50ms\"";

fn web(word: &str, update: &str) -> Job {
    Job::service("web", Task::workload(&[&format!("say {word}"), "hold"]))
        .update(&format!("{QUICK}\n{update}"))
        .with("count = 3")
}

#[track_caller]
fn run(node: &Node, job: Job) -> String {
    node.cli(&["run", &node.job_file(job)]).success()
}

fn live(node: &Node) -> Vec<Alloc> {
    node.allocs("web")
        .into_iter()
        .filter(|alloc| alloc.desired_status == "run" && !alloc.has_ended())
        .collect()
}

fn versions(node: &Node) -> Vec<u64> {
    let mut versions: Vec<_> = live(node).iter().map(|alloc| alloc.job_version).collect();
    versions.sort();
    versions
}

#[test]
fn a_plan_says_what_is_replaced_and_what_is_not_and_changes_nothing() {
    let node = need!(Node::start(""));
    let job = |text: &str, more: &str, count: u32| {
        let task =
            Task::workload(&["hold"]).template("local/a", &format!("one\n{text}\nthree\n"), "").with(more);
        Job::service("web", task).update(QUICK).with(format!("count = {count}"))
    };
    let plan = |job| node.cli(&["plan", &node.job_file(job)]).success();
    assert_mentions!(plan(job("two", "", 2)), "is new", "2 started");
    run(&node, job("two", "", 2));

    assert_mentions!(plan(job("two", "", 2)), "is unchanged", "2 left running");
    assert_mentions!(
        plan(job("two", "kill_timeout = \"9s\"", 3)),
        "(keeps running)",
        "KillTimeout: \"9s\"",
        "1 started, 2 updated in place"
    );
    assert_mentions!(
        plan(job("2", "", 1)),
        "(needs new allocations)",
        "- two\n",
        "+ 2\n",
        "1 replaced, 1 stopped"
    );
    assert_mentions!(
        plan(job("two", "resources { memory = 100000000 }", 2)),
        "could not all be placed",
        "100000000 MiB"
    );
    assert_eq!(versions(&node), [0, 0]);
}

#[test]
fn versions_are_bounded_outlive_the_agent_and_can_be_gone_back_to() {
    let node = need!(Node::start(""));
    run(&node, web("first", ""));
    run(&node, web("second", ""));
    node.cli(&["gc"]).success();
    node.kill_both();
    node.start_agent();

    assert_mentions!(
        node.cli(&["history", "web", "-diff"]).success(),
        "From version 0 to 1",
        "\"say first\" => \"say second\""
    );
    assert_mentions!(node.cli(&["revert", "web"]).success(), "to version 0", "3/3 healthy");
    node.await_output("web", "first\n");
    assert_mentions!(node.cli(&["revert", "web", "2"]).failure(), "at version 2 now");
    assert_mentions!(node.cli(&["revert", "web", "9"]).failure(), "0, 1, 2");

    let kept = live(&node).into_iter().find(|alloc| alloc.index() == 0).unwrap().id;
    for count in ["1", "2", "1", "2", "1", "2", "1", "2", "1", "2", "1"] {
        node.cli(&["scale", "web", count]).success();
    }
    assert_eq!(live(&node).iter().map(|alloc| &alloc.id).collect::<Vec<_>>(), [&kept]);
    assert_mentions!(node.cli(&["scale", "web", "nonesuch", "1"]).failure(), "groups: group");
    let _ = node.end_agent(Signal::SIGTERM);
    node.configure("client { gc_interval = \"200ms\" }\ntaskward { history = \"1ms\" }");
    node.start_agent();
    wait_until("old versions to go", || {
        node.cli(&["gc"]).success();
        node.cli(&["history", "web"]).success().lines().count() == 1 + 7
    });
}

#[test]
fn a_stopped_job_starts_again_and_a_purged_one_leaves_nothing() {
    let node = need!(Node::start(""));
    run(&node, web("first", ""));
    assert_mentions!(node.cli(&["start", "web"]).failure(), "not stopped");
    node.cli(&["stop", "web"]).success();
    assert_mentions!(node.cli(&["scale", "web", "1"]).failure(), "start it first");
    node.cli(&["start", "web"]).success();
    assert_eq!(versions(&node), [1; 3]);
    let directory = node.alloc_dir(&live(&node)[0]);

    assert_mentions!(node.cli(&["stop", "-purge", "web"]).success(), "is purged");

    assert!(!directory.exists() && node.all_allocs().is_empty());
    assert_mentions!(run(&node, web("again", "")), "version 0");
}

#[test]
fn canaries_run_beside_the_old_version_until_they_are_promoted_even_by_a_new_agent() {
    let node = need!(Node::start(""));
    let update = "canary = 1\nhealthy_deadline = \"1s\"\nprogress_deadline = \"2s\"";
    run(&node, web("first", "canary = 1"));
    assert_mentions!(node.cli(&["deployment", "promote", "web"]).failure(), "is over");

    assert_mentions!(run(&node, web("second", "canary = 2")), "deployment promote");
    assert_eq!(versions(&node), [0, 0, 0, 1, 1]);
    assert_mentions!(node.cli(&["deployment", "status", "web"]).success(), "2, not promoted");
    node.cli(&["deployment", "fail", "web"]).success();
    assert_eq!(versions(&node), [0; 3]);

    run(&node, web("third", "canary = 1"));
    let canary = live(&node).into_iter().find(|alloc| alloc.job_version == 2).unwrap();
    node.kill_both();
    node.start_agent();
    assert_mentions!(node.cli(&["status", "web"]).success(), "2 (canary)");
    node.cli(&["deployment", "promote", "web"]).success();
    assert_eq!(versions(&node), [2; 3]);
    assert!(live(&node).iter().any(|alloc| alloc.id == canary.id));

    run(&node, web("fourth", "canary = 5\nauto_promote = true"));
    assert_eq!(versions(&node), [3; 3]);
    let broken = Job::service("web", Task::workload(&["exit 1"]))
        .update(&format!("min_healthy_time = \"900ms\"\n{update}"))
        .with("count = 3");
    node.cli(&["run", &node.job_file(broken)]).failure();
    assert_eq!(versions(&node), [3; 3]);
    node.cli(&["scale", "web", "0"]).success();
    assert_mentions!(node.cli(&["revert", "web", "--detach"]).success(), "to version 3");
    assert_mentions!(node.refusal(web("fixed", "canary = 1").ports(&[8001])), "static port");
}

#[test]
fn a_restart_takes_one_allocation_at_a_time_and_stops_at_one_that_fails() {
    let node = need!(Node::start(""));
    let (log, broken) = (node.path("shared/starts"), node.path("shared/broken"));
    let script = format!(
        "echo $NOMAD_ALLOC_INDEX >> {}; [ -e {} ] && exit 1; exec sleep 1000",
        log.display(),
        broken.display()
    );
    run(
        &node,
        Job::service("web", Task::shell(&script)).update("min_healthy_time = \"700ms\"").with("count = 3"),
    );
    write(&log, "");

    let output = node.cli(&["restart", "web"]).success();
    let steps: Vec<_> = output
        .lines()
        .filter_map(|line| ["accepted", "is healthy."].into_iter().find(|end| line.ends_with(end)))
        .collect();
    assert_eq!((steps, read(&log)), (["accepted", "is healthy."].repeat(3), "0\n1\n2\n".into()));

    write(&broken, "");
    assert_mentions!(node.cli(&["restart", "web"]).failure(), "2 of the 3", "failed after its restart");
    assert_eq!(read(&log), "0\n1\n2\n0\n");
}

#[test]
fn a_periodic_job_is_launched_on_demand_and_shows_how_its_launches_ended() {
    let node = need!(Node::start(""));
    let flag = node.path("shared/works");
    node.submit(
        Job::batch("backup", Task::shell(&format!("test -e {}", flag.display())))
            .with_top("periodic { crons = [\"0 0 0 1 6 * 2099\"] }"),
    );

    node.cli(&["launch", "backup"]).failure();
    assert_mentions!(node.cli(&["status"]).success(), "2099-0", "failed  1 of the last 1");
    assert_mentions!(node.cli(&["status", "backup"]).success(), "its last launch", "has failed");
    write(&flag, "");
    node.cli(&["launch", "backup"]).success();
    assert_mentions!(node.cli(&["status"]).success(), "complete  1 of the last 2");

    assert_mentions!(node.cli(&["stop", "--purge", "backup"]).success(), "is purged");
    assert!(node.all_allocs().is_empty());
}

#[test]
fn a_folder_is_submitted_whole_or_not_at_all() {
    let node = need!(Node::start(""));
    let folder = node.path("folder");
    std::fs::create_dir(&folder).unwrap();
    let run = |more: &[&str]| node.cli(&[&["run", &*folder.to_string_lossy()], more].concat());
    write(
        folder.join("a.nomad.hcl"),
        &format!("variable \"word\" {{}}\n{}", Job::batch("a", Task::shell("echo ${var.word}"))),
    );
    write(
        folder.join("b.nomad"),
        &Job::batch("b", Task::shell("true"))
            .with("volume \"v\" {\ntype = \"host\"\nsource = \"absent\"\n}")
            .to_string(),
    );
    ["README.md", ".#a.hcl"].into_iter().for_each(|name| write(folder.join(name), "not a job"));

    assert_mentions!(run(&["-var", "word=hi", "-var", "wrod=hi"]).failure(), "has a variable `wrod`");
    assert_mentions!(run(&["-var", "word=hi"]).failure(), "nothing was submitted", "absent");
    assert!(node.all_allocs().is_empty());

    node.configure(&format!(
        "client {{\nhost_volume \"absent\" {{ path = {folder:?} }}\nmeta {{ rack = \"r1\" }}\n}}"
    ));
    node.submit(
        Job::batch("racked", Task::shell("true"))
            .with("constraint {\nattribute = \"${meta.rack}\"\nvalue = \"r1\"\n}"),
    );
    node.agent().signal(Signal::SIGHUP);
    wait_for("the metadata to apply", || node.allocs("racked").pop());
    assert_mentions!(run(&["-var=word=hi"]).success(), "Job \"a\" is complete", "Job \"b\" is complete");
    node.await_output("a", "hi\n");
}

#[test]
fn logs_take_the_last_lines_of_every_allocation_and_follow_a_deployment() {
    let node = need!(Node::start(""));
    let job = |word: &str| {
        let task = Task::shell(&format!("seq 100000; echo {word}; echo bad-{word} >&2; exec sleep 1000"));
        Job::service("web", task)
            .with(Task::shell("true").named("init").hook("prestart"))
            .update(QUICK)
            .with("count = 2")
    };
    let logs = |line: &str| node.cli(&format!("logs web {line}").split(' ').collect::<Vec<_>>()).success();
    run(&node, job("first"));

    wait_until("the output", || logs("--all -n 1").lines().count() == 4);
    assert_eq!(logs("--tail 2"), "100000\nfirst\n");
    assert_eq!((logs("--tail 0"), logs("-n 200000").lines().count()), (String::new(), 100_001));
    assert_eq!(logs("-stdout -stderr -tail -n 1"), "main | first\nmain ! bad-first\n");
    assert_mentions!(logs("-a -n 1"), "web.group[0] main | first\n", "web.group[1] main ! bad-first\n");
    assert_eq!(node.exec(&["web", "printenv", "NOMAD_TASK_NAME"]).success(), "main\n");

    let [one, all] = [&[][..], &["-a"]]
        .map(|more| node.spawn(&mut node.command(&[&["logs", "web", "-f", "--stderr"], more].concat())));
    wait_until("the followers", || (one.stdout().lines().count(), all.stdout().lines().count()) == (1, 2));
    run(&node, job("second"));
    wait_until("the new output", || all.stdout().matches("bad-second").count() == 2);
    node.cli(&["stop", "web"]).success();
    assert_eq!(one.finish().success(), "bad-first\nbad-second\n");
    assert_eq!(all.finish().success().lines().count(), 4);
}

#[test]
fn a_mistyped_command_is_never_pointed_to_an_internal_one() {
    let node = need!(Node::new());
    for (typed, hidden) in [("rendr", "render"), ("supervise", "supervisor"), ("holdr", "holder")] {
        let error = node.cli(&[typed]).failure();
        assert!(!error.contains(&format!("'{hidden}'")), "{error}");
    }
    assert_mentions!(node.cli(&["histroy"]).failure(), "'history'");
}
