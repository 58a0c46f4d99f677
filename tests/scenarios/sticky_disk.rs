//! What a replacement inherits from its predecessor's directory.

use std::fs;
use std::path::PathBuf;

use taskward_tests::{Job, Node, Task, assert_mentions, names, need, read};

const WRITE: &str = "sh echo shared > ../alloc/data/file && mkdir local/deep && echo own > local/deep/file \
                     && echo scratch > tmp/file && echo secret > secrets/file";

/// Lets one version do the step, replaces it, and returns the directory of the replacement.
fn replace(node: &Node, sticky: bool, step: &str) -> PathBuf {
    let version = |name| {
        Job::service("db", node.puppet_task(name)).with(format!("ephemeral_disk {{ sticky = {sticky} }}"))
    };
    node.submit(version("old"));
    node.puppet("old").does(step);
    node.submit(version("new"));
    node.puppet("new").process();
    node.alloc_dir(&node.alloc("db"))
}

#[test]
fn a_sticky_disk_hands_on_shared_data_and_local_files_and_nothing_else() {
    let node = need!(Node::start(""));

    let new = replace(&node, true, WRITE);

    assert_eq!(read(new.join("alloc/data/file")), "shared\n");
    assert_eq!(read(new.join("main/local/deep/file")), "own\n");
    assert!(!new.join("main/tmp/file").exists() && !new.join("main/secrets/file").exists());
}

#[test]
fn without_it_a_replacement_starts_empty() {
    let node = need!(Node::start(""));

    let new = replace(&node, false, WRITE);

    assert!(names(new.join("alloc/data")).is_empty() && names(new.join("main/local")).is_empty());
}

#[test]
fn collection_does_not_take_a_sticky_disk_before_it_is_handed_on() {
    let node = need!(Node::start("client { gc_disk_usage_threshold = 0.001 }"));

    let new = replace(&node, true, WRITE);

    assert_eq!(read(new.join("alloc/data/file")), "shared\n");
    assert_eq!(read(new.join("main/local/deep/file")), "own\n");
}

#[test]
fn a_link_in_place_of_a_sticky_directory_is_not_followed() {
    let node = need!(Node::start(""));
    let elsewhere = node.path("elsewhere");
    fs::create_dir(&elsewhere).unwrap();
    fs::write(elsewhere.join("file"), "private\n").unwrap();

    let new = replace(&node, true, &format!("sh rmdir local && ln -s {elsewhere:?} local"));

    assert_eq!(read(elsewhere.join("file")), "private\n");
    assert!(!new.join("main/local").is_symlink() && names(new.join("main/local")).is_empty());
}

#[test]
fn a_sticky_disk_passes_through_a_version_that_never_ran() {
    let node = need!(Node::start(""));
    let version = |task| Job::service("db", task).with("ephemeral_disk { sticky = true }");
    node.submit(version(node.puppet_task("old")));
    node.puppet("old").does(WRITE);
    let stranger = node.stranger();
    stranger.does("serve tcp 0.0.0.0:8001");
    node.submit(version(Task::workload(&["hold"])).ports(&[8001]));
    node.collision("db", "held", 8001);

    node.submit(version(node.puppet_task("new")));

    node.puppet("new").process();
    assert_eq!(read(node.alloc_dir(&node.alloc("db")).join("alloc/data/file")), "shared\n");
}

#[test]
fn a_sticky_disk_that_was_collected_starts_empty_and_says_so() {
    let node = need!(Node::start(""));
    let job = Job::service("db", node.puppet_task("db")).with("ephemeral_disk { sticky = true }");
    node.submit(&job);
    node.puppet("db").does(WRITE);
    node.cli(&["stop", "db"]).success();
    node.cli(&["gc"]).success();

    node.submit(&job);

    let new = node.await_status("db", "running");
    assert_mentions!(new.events("Task Setup")[1].display_message, "starts empty", "collected");
}
