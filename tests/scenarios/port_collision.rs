//! `port-collision`, after <https://github.com/hashicorp/nomad/issues/14850>: under repeated deployments
//! a port was handed out twice, an allocation was killed for no stated reason, and two shared an index.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use taskward_tests::{Alloc, Job, Node, Task, need, read, wait_for_within};

const DEPLOYMENTS: u64 = 30;
const COUNT: usize = 50;
const PORTS: usize = 11;
/// Small enough that the grabber often hits a leased port.
const RANGE: (u16, u16) = (20_000, 22_999);

/// Each task binds its ports, and writes in a ledger when it has them and when it lets go.
fn job(node: &Node, version: u64) -> Job {
    let entry = |verb| node.append_step("ledger", &format!("{verb} {version} ${{NOMAD_ALLOC_INDEX}}"));
    let steps = ["block SIGTERM", "serve-leases", &entry("up"), "await-signal SIGTERM", &entry("down")];
    let task = Task::workload(&steps).with("kill_signal = \"SIGTERM\"\nkill_timeout = \"30s\"");
    // The grabber can win a port between its lease and its bind, which costs the task a restart.
    let job = Job::service("fleet", task).restart(100, "50ms", "10m", "fail");
    let job = job.update("max_parallel = 25\nmin_healthy_time = \"10ms\"");
    job.dynamic_ports(PORTS).with(format!("count = {COUNT}"))
}

fn no_port_is_leased_twice(node: &Node) {
    let mut owners = BTreeMap::new();
    for lease in node.ports().leases {
        assert!((RANGE.0..=RANGE.1).contains(&lease.port), "{lease:?}");
        let other = owners.insert(lease.port, lease.alloc_id.clone());
        assert_eq!(other, None, "leased twice: {lease:?}");
    }
}

fn the_allocations_are_consistent(allocs: &[Alloc], version: u64) {
    let (mut indexes, mut ports) = (BTreeSet::new(), BTreeSet::new());
    for alloc in allocs {
        assert!(indexes.insert((alloc.job_version, alloc.index())), "a shared index: {alloc:#?}");
        assert_ne!(alloc.client_status, "failed", "{alloc:#?}");
        if alloc.job_version == version {
            assert!(alloc.desired_status == "run" && alloc.events("Killing").is_empty(), "{alloc:#?}");
        } else {
            assert!(alloc.desired_status == "stop" && !alloc.desired_description.is_empty(), "{alloc:#?}");
        }
        if !alloc.has_ended() {
            assert!(alloc.ports().values().all(|port| ports.insert(port.1)), "a shared port: {alloc:#?}");
        }
        // A task binds only what it was given, so meeting another allocation means a double lease.
        for event in alloc.events("Port Collision") {
            let others = [event.detail("holder_alloc"), event.detail("contender_alloc")];
            assert!(others.iter().all(|other| other.is_empty() || *other == alloc.id), "{alloc:#?}");
        }
    }
}

/// The tasks' own account, which covers the moments between our looks.
fn no_index_ran_twice_at_once(ledger: &str) {
    let mut live = BTreeMap::new();
    for line in ledger.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["up", version, index] => assert_eq!(live.insert(index, version), None, "{line}"),
            ["down", version, index] => assert_eq!(live.remove(index), Some(version), "{line}"),
            _ => panic!("a torn line: {line}"),
        }
    }
    assert!(live.is_empty(), "killed without their signal: {live:?}");
    assert_eq!(ledger.lines().count(), 2 * COUNT * DEPLOYMENTS as usize);
}

#[test]
fn repeated_deployments_beside_a_port_grabber_all_finish_and_share_no_port_or_index() {
    let node = need!(Node::alone());
    let (low, high) = RANGE;
    // A look shows this version and the two before it. With all thirty, looking takes longer than deploying.
    node.configure(&format!(
        "client {{\nmin_dynamic_port = {low}\nmax_dynamic_port = {high}\ngc_max_allocs = {}\n}}\n\
         taskward {{ history = \"1ms\" }}",
        3 * COUNT
    ));
    node.start_agent();
    let grabber = node.stranger();
    grabber.does(&format!("grab {low} {high}"));

    for version in 0..DEPLOYMENTS {
        node.submit(job(&node, version));
        let (what, up) = (format!("deployment {version} to finish"), format!("up {version} "));
        wait_for_within(Duration::from_secs(120), &what, || {
            no_port_is_leased_twice(&node);
            (read(node.path("ledger")).matches(&up).count() >= COUNT).then_some(())
        });
        wait_for_within(Duration::from_secs(60), &what, || {
            let allocs = node.allocs("fleet");
            the_allocations_are_consistent(&allocs, version);
            let replaced = allocs.iter().filter(|alloc| alloc.job_version + 1 == version).count();
            assert!(version == 0 || replaced == COUNT, "only {replaced} of the last version were checked");
            let live: Vec<_> = allocs.iter().filter(|alloc| !alloc.has_ended()).collect();
            let is_up = |alloc: &&Alloc| {
                alloc.job_version == version
                    && alloc.client_status == "running"
                    && alloc.healthy() == Some(true)
                    && alloc.ports().len() == PORTS
            };
            (live.len() == COUNT && live.iter().all(is_up)).then_some(())
        });
    }

    assert!(grabber.ask("finish").parse::<u64>().unwrap() > 100, "the grabber hardly grabbed");
    node.cli(&["stop", "fleet"]).success();
    no_index_ran_twice_at_once(&read(node.path("ledger")));
    taskward_tests::wait_until("the leases to end", || node.ports().leases.is_empty());
}
