//! A data directory that the latest release wrote opens whole.
//!
//! `upgrade/6d1822c` has its store and records, and what its `status --json` printed.

use std::path::Path;

use serde_json::Value;
use taskward_tests::{Node, assert_mentions, need, read};

fn opens_whole(node: &Node, prepare: impl FnOnce(&Path)) {
    let release = Path::new(env!("CARGO_MANIFEST_DIR")).join("scenarios/upgrade/6d1822c");
    let mut copy = node.outsider(Path::new("cp"));
    node.spawn(copy.arg("-r").arg(release.join("data/.")).arg(node.data_dir())).finish().success();
    prepare(&node.data_dir());
    node.boot();

    // The service reads a stored variable.
    node.await_output("web", "kept\n");
    assert_eq!(node.await_status("cut-off", "failed").main().exit(), (-1, 0));
    let before: Vec<Value> = serde_json::from_str(&read(release.join("status.json"))).expect("JSON");
    let now: Vec<Value> = node.json(&["status", "--json"]);
    assert_eq!(now.len(), before.len());
    for (now, before) in now.iter().zip(&before) {
        for field in ["ID", "NodeID", "JobID", "JobVersion", "DesiredStatus", "CreateTime"] {
            assert_eq!(now[field], before[field], "{field}");
        }
        let events =
            |alloc: &Value| alloc["TaskStates"]["main"]["Events"].as_array().cloned().expect("events");
        let kinds = |alloc| {
            events(alloc).iter().map(|it| (it["Type"].clone(), it["Time"].clone())).collect::<Vec<_>>()
        };
        assert!(kinds(now).starts_with(&kinds(before)), "{now:#}");
        assert!(
            before["ClientStatus"] == "running" || now["ClientStatus"] == before["ClientStatus"],
            "{now:#}"
        );
    }
    assert_mentions!(node.cli(&["why", "yearly"]).success(), "2099");
    node.cli(&["dispatch", "report"]).success();
}

#[test]
fn the_store_and_the_records_open_whole() {
    let node = need!(Node::new());
    opens_whole(&node, |_| {});
    assert!(!node.agent_log().contains("rebuilt"));
}

#[test]
fn the_records_alone_rebuild_the_store() {
    opens_whole(&need!(Node::new()), |data| std::fs::remove_file(data.join("state.db")).unwrap());
}
