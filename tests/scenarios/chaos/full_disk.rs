//! The same faults on a disk that keeps running out of space and of inodes. Output is lost then, so the tasks are
//! judged only by the runs that they write down elsewhere.

use std::fs;
use std::time::Duration;

use fastrand::Rng;
use taskward_tests::{Bystander, Job, Node, Signal, Task, fill, fill_inodes, need, read, wait_until};

use super::faults::{Fault, Target, drift};
use super::judge;

#[test]
fn no_run_is_doubled_or_leaked_whatever_is_killed_while_the_disk_is_full() {
    let (kills, seed) = taskward_tests::chaos_settings(1, 25);
    let (node, mut rng) = (need!(Node::new()), Rng::with_seed(seed));
    need!(node.use_small_disk());
    node.start_agent();
    need!(node.bpf());
    let (idle, bystander, ledger) =
        (judge::descriptors(&node), Bystander::start(&node), node.path("shared/runs"));
    // The lock shows two runs at once, and a run's cgroup has its number.
    let note = format!("flock -n 9 && grep ^0:: /proc/self/cgroup >>{ledger:?} || echo doubled >>{ledger:?}");
    let task = Task::shell(&format!("exec 9>{:?}; {note}; sleep 0.02; exit 1", node.path("shared/lock")));
    node.submit(Job::service("loop", task).restart(1_000_000, "0s", "1h", "fail"));
    node.await_alloc("loop", "restart", |alloc| alloc.main().restarts > 0);
    let (ballast, files) = (node.data_dir().join("ballast"), node.data_dir().join("files"));

    for _ in 0..kills.div_ceil(10) {
        [fill, fill_inodes]
            .into_iter()
            .zip([&ballast, &files])
            .skip(rng.usize(..2))
            .for_each(|(fill, path)| fill(path));
        for _ in 0..3 {
            drift(&mut rng, Duration::from_millis(200));
            let targets = [node.agent(), node.supervisor()].map(|process| Target::open(&node, process.pid));
            let fatal = Fault::pair(&mut rng).map(Fault::is_fatal);
            for (target, _) in targets.iter().flatten().zip(fatal).filter(|(_, is_fatal)| *is_fatal) {
                target.send(Signal::SIGKILL);
                target.await_death();
            }
            if fatal[0] {
                let _ = node.await_agents_end();
                node.start_agent();
            }
        }
        bystander.assert_unharmed();
        let _ = fs::remove_file(&ballast);
        fs::remove_dir_all(&files).expect("make room");
        let runs = read(&ledger).lines().count();
        wait_until("the loop to go on", || read(&ledger).lines().count() > runs + 2);
    }

    ["loop", "bystander"].into_iter().for_each(|job| _ = node.cli(&["stop", job]).success());
    let ledger = read(&ledger);
    let runs: std::collections::BTreeSet<_> = ledger.lines().collect();
    assert!(runs.len() == ledger.lines().count() && !runs.contains("doubled"), "seed {seed}:\n{ledger}");
    judge::await_none(&format!("seed {seed}, leaked"), || judge::leaks(&node, None, &idle));
}
