//! Log files, and the `logs` command.

use std::fs;

use taskward_tests::{Job, Node, Task, names, need, read, wait_until};

const SMALL_FILES: &str = "logs {\nmax_files = 3\nmax_file_size = 1\n}";

fn line(number: u64) -> String {
    format!("{number:099}\n")
}

#[test]
fn logs_selects_by_job_or_allocation_and_by_task_and_stream() {
    let node = need!(Node::start(""));
    let task =
        |name| Task::workload(&[&format!("say {name} out"), &format!("complain {name} err")]).named(name);
    node.submit(Job::batch("pair", task("a")).with(task("b")));
    let alloc = node.await_status("pair", "complete");
    let logs = node.alloc_dir(&alloc).join("alloc/logs");
    wait_until("every stream", || {
        ["a.stdout.0", "a.stderr.0", "b.stdout.0", "b.stderr.0"]
            .iter()
            .all(|it| !read(logs.join(it)).is_empty())
    });

    assert_eq!(node.cli(&["logs", "pair", "a"]).success(), "a out\n");
    assert_eq!(node.cli(&["logs", &alloc.id, "b"]).success(), "b out\n");
    assert_eq!(node.cli(&["logs", "pair", "b", "--stderr"]).text(), "b err\n");
    taskward_tests::assert_mentions!(node.cli(&["logs", "pair", "nonesuch"]).failure(), "nonesuch");
}

#[test]
fn rotation_keeps_the_newest_files_within_their_size_and_loses_nothing_between_them() {
    let node = need!(Node::start(""));
    node.submit(Job::batch("chatty", Task::workload(&["lines 55000"]).with(SMALL_FILES)));
    let logs = node.alloc_dir(&node.await_status("chatty", "complete")).join("alloc/logs");
    wait_until("the last line", || read(logs.join("main.stdout.5")).ends_with(&line(54_999)));

    let files: Vec<_> = names(&logs).into_iter().filter(|name| name.starts_with("main.stdout")).collect();
    assert_eq!(files, ["main.stdout.3", "main.stdout.4", "main.stdout.5"]);
    let parts: Vec<_> = files.iter().map(|name| read(logs.join(name))).collect();
    assert!(parts.iter().all(|part| part.len() <= 1 << 20));
    let kept = parts.concat();
    assert!((0..55_000).map(line).collect::<String>().ends_with(&kept), "the files are not the output's end");
    assert!(node.cli(&["logs", "chatty"]).success() == kept, "`logs` differs from the files");
}

#[test]
fn following_prints_new_output_across_a_rotation() {
    let node = need!(Node::start(""));
    node.submit(Job::service("web", node.puppet_task("web").with(SMALL_FILES)));
    let web = node.puppet("web");
    web.does("say before");
    let follower = node.spawn(&mut node.command(&["logs", "web", "-f"]));
    wait_until("the earlier output", || follower.stdout() == "before\n");

    web.does("lines 15000").does("say after");

    wait_until("the later output", || follower.stdout().ends_with("after\n"));
    let expected = format!("before\n{}after\n", (0..15_000).map(line).collect::<String>());
    assert!(follower.stdout() == expected, "lines were lost or repeated");
}

#[test]
fn a_task_with_a_full_pipe_and_no_supervisor_waits_and_loses_nothing() {
    let node = need!(Node::start(""));
    let web = node.service("web", &[]);
    node.kill_both();

    let writer = web.child("lines 30000");
    wait_until("the pipe to fill", || writer.status("State").starts_with('S'));
    node.start_agent();

    writer.await_death();
    let expected: String = (0..30_000).map(line).collect();
    wait_until("every line", || node.cli(&["logs", "web"]).stdout == expected);
}

#[test]
fn links_and_pipes_among_the_log_files_neither_redirect_nor_hang_us() {
    let node = need!(Node::start(""));
    let (victim, absent) = (node.path("victim"), node.path("absent"));
    fs::write(&victim, "private\n").unwrap();
    node.submit(Job::service("sly", node.puppet_task("sly").with("logs {\nmax_file_size = 1\n}")));
    let sly = node.puppet("sly");
    sly.does("say hello");
    node.await_output("sly", "hello\n");

    // At the names that rotation takes next, and at one that a new supervisor reopens.
    sly.does(&format!(
        "sh cd $NOMAD_ALLOC_DIR/logs && ln -s {victim:?} main.stdout.1 && mkfifo main.stdout.2 \
         && ln -s {absent:?} main.stdout.3 && rm -f main.stderr.0 && mkfifo main.stderr.0"
    ));
    for stream in [&["logs", "sly"][..], &["logs", "sly", "--stderr"]] {
        assert!(!node.cli(stream).text().contains("private"));
    }
    node.supervisor().kill();
    sly.does("complain still here").does("lines 35000").does("say the end");

    wait_until("the last line", || node.cli(&["logs", "sly"]).stdout.ends_with("the end\n"));
    assert_eq!(read(&victim), "private\n");
    assert!(!absent.exists());
    node.await_status("sly", "running");
    node.cli(&["stop", "sly"]).success();
}

#[test]
fn a_link_in_place_of_the_log_directory_is_not_followed_and_the_task_runs_on() {
    let node = need!(Node::start(""));
    let elsewhere = node.path("elsewhere");
    fs::create_dir(&elsewhere).unwrap();
    fs::write(elsewhere.join("main.stdout.0"), "private\n").unwrap();
    node.submit(Job::service("sly", node.puppet_task("sly").with(SMALL_FILES)));
    let sly = node.puppet("sly");

    sly.does(&format!("sh cd $NOMAD_ALLOC_DIR && mv logs moved && ln -s {elsewhere:?} logs"));
    sly.does("lines 45000");

    assert!(!node.cli(&["logs", "sly"]).text().contains("private"));
    node.await_metric("taskward_log_dropped_bytes_total", &[], 1.0);
    node.await_status("sly", "running");
    node.cli(&["teardown"]).success();
    assert_eq!(names(&elsewhere), ["main.stdout.0"]);
    assert_eq!(read(elsewhere.join("main.stdout.0")), "private\n");
}

#[test]
fn pipes_that_outlived_their_allocations_cgroup_are_removed() {
    let node = need!(Node::start(""));
    let pipes = node.data_dir().join("run/pipes").join(node.run_short_job("errand").id);
    node.kill_both();
    std::fs::create_dir_all(&pipes).unwrap();

    node.start_agent();

    taskward_tests::wait_until("the pipes to go", || !pipes.exists());
}

#[test]
fn a_log_file_that_hangs_holds_up_the_output_of_no_other_task() {
    let node = need!(Node::start(""));
    let [stuck, other] = ["stuck", "other"].map(|name| node.service(name, &[]));
    stuck.does("say before");
    node.await_output("stuck", "before\n");
    let file = node.alloc_dir(&node.alloc("stuck")).join("alloc/logs/main.stdout.0");
    let blocker = need!(taskward_tests::Blocker::on_open(&file));
    node.supervisor().kill();
    blocker.await_catch();

    stuck.does("say meanwhile");
    other.does("say unhindered");

    node.await_output("other", "unhindered\n");
    drop(blocker);
    node.await_output("stuck", "before\nmeanwhile\n");
}
