//! The event stream.

use serde_json::Value;
use taskward_tests::{Job, Node, Signal, Task, assert_mentions, need, wait_until};

use super::json_lines;

fn events(node: &Node, args: &[&str]) -> Vec<Value> {
    json_lines(&node.cli(&[&["events", "--json"], args].concat()).success())
}

fn kinds(events: &[Value]) -> Vec<&str> {
    events.iter().map(|line| line["Event"]["Type"].as_str().expect("a type")).collect()
}

#[test]
fn a_follower_gets_each_event_once_through_the_death_of_both() {
    let node = need!(Node::start_with_bpf(""));
    node.run_short_job("earlier");
    let follower = node.spawn(&mut node.command(&["events", "--json", "--follow"]));
    let task = node.service("web", &[]);
    // The errand is stored later than all before it.
    node.run_short_job("fence");
    wait_until("the start to be shown", || follower.stdout().matches("\"Started\"").count() == 3);

    node.kill_both();
    task.ends("exit 42");
    node.start_agent();
    node.await_status("web", "failed");
    let stored = events(&node, &[]);
    wait_until("the follower to catch up", || follower.stdout().lines().count() >= stored.len());
    let followed = json_lines(&follower.stdout());
    let of_web =
        |all: &[Value]| all.iter().filter(|line| line["JobID"] == "web").cloned().collect::<Vec<_>>();
    assert_eq!(of_web(&followed), of_web(&stored));
    assert!(followed.is_sorted_by(|a, b| a["Index"].as_u64() < b["Index"].as_u64()), "{followed:#?}");
    assert_mentions!(follower.stderr(), "Waiting for it to return");

    let web = events(&node, &["web"]);
    assert_eq!(kinds(&web), ["Received", "Task Setup", "Started", "Terminated", "Not Restarting"]);
    assert_eq!(web[3]["Event"]["ExitCode"], 42);
    assert_eq!(
        events(&node, &[&node.alloc("web").id[..8], "--index", &web[2]["Index"].to_string()]),
        web[3..]
    );
    follower.process().signal(Signal::SIGTERM);
}

#[test]
fn a_reader_that_has_fallen_behind_is_told_so() {
    let node = need!(Node::start(""));
    node.submit(Job::batch("often", Task::workload(&["exit 1"])).restart(15, "0s", "1h", "fail"));
    node.await_status("often", "failed");
    let all = events(&node, &["often"]);
    assert_eq!((kinds(&all)[0], all.len()), ("Events Dropped", 33));
    assert_eq!(events(&node, &["often", "--index", &all[0]["Index"].to_string()]), all[1..]);
}
