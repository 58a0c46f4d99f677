//! A store that is damaged, or from a newer release.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use taskward_tests::{Job, Node, Signal, Task, assert_mentions, fill, names, need, read};

/// Edits the store's bytes, and returns the result. Its write-ahead log goes, since it could hide the edit.
fn rewrite(node: &Node, edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let path = node.data_dir().join("state.db");
    let mut bytes = fs::read(&path).expect("read the store");
    edit(&mut bytes);
    fs::write(&path, &bytes).expect("write the store");
    for name in ["state.db-wal", "state.db-shm"] {
        let _ = fs::remove_file(node.data_dir().join(name));
    }
    bytes
}

fn overwrite(node: &Node) {
    rewrite(node, |bytes| bytes.fill(0xa5));
}

fn set_aside(node: &Node) -> Vec<PathBuf> {
    let is_one =
        |name: &String| name.strip_prefix("state.db.damaged-").is_some_and(|n| n.parse::<u64>().is_ok());
    names(node.data_dir()).into_iter().filter(is_one).map(|name| node.data_dir().join(name)).collect()
}

fn is_rebuilt_after(damage: impl FnOnce(&mut Vec<u8>)) {
    let node = need!(Node::start(""));
    let web = node.service("web", &[8001]).process();
    let done = Job::batch("done", Task::workload(&[&node.append_step("ran", "once")]));
    node.submit(&done);
    node.await_status("done", "complete");
    node.service("stopped", &[]);
    node.cli(&["stop", "stopped"]).success();
    let id = node.alloc("web").id;
    let _ = node.end_agent(Signal::SIGKILL);
    let damaged = rewrite(&node, damage);

    node.start_agent();

    let [file] = &set_aside(&node)[..] else {
        panic!("not one file set aside: {:?}", names(node.data_dir()))
    };
    assert!(fs::read(file).expect("read the damaged file") == damaged, "the evidence was changed");
    assert_mentions!(node.agent_log(), "rebuilt", "state.db.damaged-", "lost");
    assert_eq!(node.await_status("web", "running").id, id);
    assert!(node.ports().leases.iter().any(|lease| lease.port == 8001 && lease.alloc_id == id));
    node.submit(&done);
    node.run_short_job("errand");
    assert_eq!(node.tasks_cgroup().pids(), [web.pid]);
    assert_eq!(
        (node.alloc("done").client_status.as_str(), read(node.path("ran")).as_str()),
        ("complete", "once\n")
    );
    node.cli(&["stop", "web"]).success();
    assert!(!web.is_alive());
}

#[test]
fn an_overwritten_store_is_set_aside_and_rebuilt_and_no_task_stops_or_runs_again() {
    is_rebuilt_after(|bytes| bytes.fill(0xa5));
}

#[test]
fn a_truncated_store_is_set_aside_and_rebuilt_and_no_task_stops_or_runs_again() {
    is_rebuilt_after(|bytes| bytes.truncate(1000));
}

#[test]
fn an_emptied_store_is_not_taken_for_a_new_one() {
    is_rebuilt_after(Vec::clear);
}

#[test]
fn a_task_that_has_restarted_is_found_again_after_each_of_two_rebuilds() {
    let node = need!(Node::start(""));
    node.submit(Job::service("web", node.puppet_task("web")).restart(9, "10ms", "10m", "fail"));
    let web = node.puppet("web");
    for round in 1..=2 {
        web.ends("exit 1");
        let pid = web.pid();
        node.kill_both();
        overwrite(&node);

        node.start_agent();

        node.await_status("web", "running");
        node.run_short_job(&format!("errand-{round}"));
        assert_eq!((node.tasks_cgroup().pids(), set_aside(&node).len()), (vec![pid], round));
    }
}

#[test]
fn a_batch_task_that_ends_while_the_store_is_damaged_keeps_its_exit() {
    let node = need!(Node::start(""));
    node.submit(Job::batch("work", node.puppet_task("work")));
    node.await_status("work", "running");
    let _ = node.end_agent(Signal::SIGKILL);
    overwrite(&node);
    node.puppet("work").ends("exit 7");

    node.start_agent();

    assert_eq!(node.await_status("work", "failed").main().exit(), (7, 0));
}

#[test]
fn a_task_whose_jobs_record_is_lost_too_runs_on_and_can_be_stopped() {
    let node = need!(Node::start(""));
    let orphan = node.service("orphan", &[]).process();
    node.kill_both();
    overwrite(&node);
    let jobs = node.data_dir().join("records/jobs");
    for name in names(&jobs) {
        fs::remove_file(jobs.join(name)).unwrap();
    }
    let logged = node.agent_log().len();

    node.start_agent();

    assert_mentions!(node.agent_log()[logged..], "rebuilt", "orphan");
    // The rebuilt store must keep it too.
    node.kill_both();
    node.start_agent();
    node.run_short_job("errand");
    assert_eq!(node.await_status("orphan", "running").desired_status, "run");
    assert_eq!(node.tasks_cgroup().pids(), [orphan.pid]);
    node.cli(&["stop", "orphan"]).success();
    assert!(!orphan.is_alive());
}

#[test]
fn with_its_jobs_record_lost_a_task_outlives_a_sibling_and_is_not_restarted_on_request() {
    let node = need!(Node::start(""));
    let (side, after) = (node.puppet_task("side").named("side"), Task::workload(&["exit 0"]).named("after"));
    node.submit(Job::service("web", node.puppet_task("web")).with(side).with(after.hook("poststop")));
    let (web, _) = (node.puppet("web").process(), node.puppet("side").process());
    node.await_alloc("web", "run both", |alloc| alloc.events("Started").len() == 2);
    node.kill_both();
    overwrite(&node);
    fs::remove_dir_all(node.data_dir().join("records/jobs")).unwrap();
    node.start_agent();

    assert_mentions!(node.cli(&["restart", "web"]).failure(), "record was lost");
    node.puppet("side").ends("exit 1");

    node.await_alloc("web", "lose a task", |alloc| alloc.task_states["side"].state == "dead");
    node.run_short_job("errand");
    assert_eq!(node.tasks_cgroup().pids(), [web.pid]);
}

#[test]
fn a_store_that_has_gone_back_in_time_runs_nothing_again() {
    let node = need!(Node::start(""));
    node.submit(Job::batch("work", node.puppet_task("work")).restart(3, "10ms", "10m", "fail"));
    node.await_status("work", "running");
    node.service("web", &[]);
    let _ = node.end_agent(Signal::SIGKILL);
    let files = ["state.db", "state.db-wal"].map(|name| node.data_dir().join(name));
    let earlier = files.clone().map(|file| fs::read(file).unwrap());
    node.start_agent();
    node.puppet("work").ends("exit 0");
    node.await_status("work", "complete");
    node.cli(&["stop", "web"]).success();
    node.run_short_job("first");
    let _ = node.end_agent(Signal::SIGKILL);
    files.iter().zip(earlier).for_each(|(file, bytes)| fs::write(file, bytes).unwrap());

    node.start_agent();

    node.run_short_job("second");
    assert_mentions!(node.agent_log(), "rebuilt");
    assert_eq!(["work", "web"].map(|job| node.alloc(job).client_status), ["complete", "complete"]);
    assert!(node.tasks_cgroup().pids().is_empty());
}

#[test]
fn a_store_that_is_damaged_on_a_full_disk_is_rebuilt_once_there_is_room() {
    let node = need!(Node::new());
    need!(node.use_small_disk());
    node.start_agent();
    let web = node.service("web", &[]).process();
    node.run_short_job("first");
    let _ = node.end_agent(Signal::SIGKILL);
    overwrite(&node);
    fill(&node.data_dir().join("filler"));

    node.start_agent();

    node.await_status("web", "running");
    fs::remove_file(node.data_dir().join("filler")).unwrap();
    node.run_short_job("second");
    let _ = node.end_agent(Signal::SIGKILL);
    // So that only the database can know of it.
    fs::remove_dir_all(node.data_dir().join("records/allocs")).unwrap();
    node.start_agent();
    node.run_short_job("third");
    assert_eq!(node.tasks_cgroup().pids(), [web.pid]);
}

#[test]
fn the_records_are_for_root_only() {
    let node = need!(Node::start(""));
    node.service("web", &[]);
    node.end_agent(Signal::SIGTERM).success();

    for kind in ["jobs", "allocs"] {
        let directory = node.data_dir().join("records").join(kind);
        assert!(!names(&directory).is_empty(), "no record of {kind}");
        for name in names(&directory) {
            let metadata = fs::metadata(directory.join(&name)).unwrap();
            assert_eq!((metadata.uid(), metadata.mode() & 0o077), (0, 0), "{name}");
        }
    }
}

#[test]
fn a_store_of_a_newer_format_is_refused_untouched_and_tasks_run_on() {
    let node = need!(Node::start(""));
    let web = node.service("web", &[]).process();
    node.end_agent(Signal::SIGTERM).success();
    // Where SQLite keeps `user_version`.
    let newer = rewrite(&node, |bytes| bytes[60..64].copy_from_slice(&1000_u32.to_be_bytes()));

    assert_mentions!(node.cli(&["agent"]).failure(), "newer", "state.db");

    assert!(fs::read(node.data_dir().join("state.db")).unwrap() == newer, "the store was changed");
    assert!(set_aside(&node).is_empty() && web.is_alive());
}
