//! The power is cut between two boots, with the data directory on a disk.

use std::fs;
use std::os::unix::fs::symlink;

use taskward_tests::{Job, Node, Task, read, wait_until};

/// The guest mounts the disk at `/disk`.
const DATA_DIR: &str = "/disk/data";
const UNSYNCED: &str = "/disk/unsynced";
/// In memory, so it tells of this boot alone, and the tasks sync nothing on the agent's behalf.
const LEDGER: &str = "/tmp/ledger";

pub fn work_is_under_way_when_the_power_is_cut() {
    fs::create_dir(DATA_DIR).expect("create the data directory on a new disk");
    let node = start();
    node.submit(Job::service("plain", task("plain", "exec sleep 86400")).dynamic_ports(1));
    let prestart = task("prestart", "true").named("prepare").with("lifecycle {\nhook = \"prestart\"\n}");
    node.submit(Job::service("staged", task("staged", "exec sleep 86400")).with(prestart));
    await_services(&node);

    node.submit(Job::batch("finished", task("finished", "true")));
    node.await_status("finished", "complete");
    node.submit(Job::batch("cut-off", task("cut-off", "exec sleep 86400")));
    wait_until("the batch task to run", || read(LEDGER).contains("cut-off"));

    fs::write(UNSYNCED, "written").expect("write to the disk");
    // Everything must still be running when the power goes, and the guest goes with it.
    std::mem::forget(node);
}

pub fn services_return_and_batch_tasks_do_not() {
    assert_eq!(read(UNSYNCED), "", "the disk was synced, so this was no power cut");
    let node = start();

    await_services(&node);
    let cut_off = node.await_status("cut-off", "failed");
    assert_eq!(cut_off.main().exit(), (-1, 0));
    assert_ne!(cut_off.main().only("Terminated").detail("unknown_reason"), "", "{cut_off:#?}");
    assert_eq!(node.await_status("finished", "complete").main().exit(), (0, 0));

    let allocs = node.all_allocs();
    assert_eq!(allocs.len(), 4, "an allocation was replaced: {allocs:#?}");
    assert_eq!(read(LEDGER).lines().count(), 3, "more than the services ran:\n{}", read(LEDGER));
}

/// A node whose data directory and cgroups have the same paths in each boot, as a real one's have.
fn start() -> Node {
    let node = Node::new().expect("a node");
    fs::remove_dir(node.data_dir())
        .and_then(|()| symlink(DATA_DIR, node.data_dir()))
        .expect("link to the disk");
    node.configure("taskward {\ncgroup_parent = \"reboot\"\n}");
    node.start_agent();
    node
}

/// Before all else it notes its name, and the filesystem that a first write to `secrets` would reach.
fn task(name: &str, rest: &str) -> Task {
    Task::shell(&format!("echo {name} $(stat -f -c %T $NOMAD_SECRETS_DIR) >> {LEDGER}; {rest}"))
}

fn await_services(node: &Node) {
    for service in ["plain", "staged"] {
        node.await_status(service, "running");
        wait_until(&format!("{service} to run"), || read(LEDGER).contains(service));
    }
    let ledger = read(LEDGER);
    let (plain, staged): (Vec<_>, Vec<_>) = ledger.lines().partition(|line| line.starts_with("plain"));
    assert_eq!(plain, ["plain tmpfs"]);
    assert_eq!(staged, ["prestart tmpfs", "staged tmpfs"]);
}
