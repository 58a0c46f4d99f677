//! Runs the real reconciler on a simulated machine, under faults drawn from a seed.
//!
//! | Module | Stands for |
//! |---|---|
//! | `sim` | time, and all that is under way |
//! | `jobs`, `faults` | the user, and bad luck |
//! | `agent` | the executor, with the hooks |
//! | `machine`, `supervisor`, `disk` | the kernel, the supervisor and the store |
//! | `driver` | a driver that starts its own processes |
//! | `servers` | a cluster's servers and our client of them, for a third of the seeds |
//! | `ledger`, `rules`, `rest` | what really happened, and the rules: at each step, and once all is quiet |
//!
//! `TASKWARD_SEED=7` replays one seed and prints each step. `TASKWARD_SEEDS=100000` runs more.

mod agent;
mod disk;
mod driver;
mod faults;
mod jobs;
mod ledger;
mod machine;
mod rest;
mod rules;
mod servers;
mod sim;
mod supervisor;

use std::collections::{BTreeMap, BTreeSet};

use self::ledger::Breach;
use self::sim::Sim;

const SEEDS: u64 = 120;
/// Later seeds that reach rare orders of events: an agent that dies just after a reboot, a run that is asked for twice,
/// a power cut before a restart is stored, and a start that is given up on though it has finished.
const RARE_SEEDS: [u64; 4] = [369, 460, 611, 2243];

/// Unless all of these happen, the seeds prove too little.
const EXPECTED: [&str; 13] = [
    "Collected",
    "Driver Failure",
    "Killed",
    "Leader Task Dead",
    "Main Tasks Dead",
    "Not Restarting",
    "Port Collision",
    "Restart Signaled",
    "Restarting",
    "Setup Failure",
    "Sibling Task Failed",
    "Started",
    "Terminated",
];

fn variable(name: &str) -> Option<u64> {
    Some(std::env::var(name).ok()?.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

fn simulate(seed: u64, verbose: bool) -> Sim {
    let run = || Sim::new(seed, verbose).run();
    std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("a panic; replay it with TASKWARD_SEED={seed}"))
}

#[test]
fn the_rules_hold_under_faults() {
    let replay = variable("TASKWARD_SEED");
    let seeds =
        replay.map_or(0..=variable("TASKWARD_SEEDS").unwrap_or(SEEDS).max(SEEDS) - 1, |seed| seed..=seed);
    let (mut broken, mut seen) = (BTreeMap::new(), BTreeSet::new());
    for seed in seeds.chain(RARE_SEEDS.into_iter().filter(|_| replay.is_none())) {
        let mut ledger = simulate(seed, replay.is_some()).ledger;
        seen.append(&mut ledger.seen);
        if let Some(Breach { rule, detail }) = ledger.breach {
            broken.entry(rule).or_insert((Vec::new(), detail)).0.push(seed);
        }
    }

    let report = broken.iter().map(|(rule, (seeds, detail))| {
        let others: Vec<_> = seeds.iter().skip(1).take(8).collect();
        format!(
            "\nbroken by {} seeds: {rule}\n  TASKWARD_SEED={}: {detail}\n  others: {others:?}",
            seeds.len(),
            seeds[0]
        )
    });
    assert!(broken.is_empty(), "{}", report.collect::<String>());
    let missing: Vec<_> = EXPECTED.iter().filter(|event| !seen.contains(*event)).collect();
    assert!(replay.is_some() || missing.is_empty(), "no seed led to {missing:?}");
}

#[test]
fn a_seed_replays_exactly() {
    let outcome = |seed| simulate(seed, false).disk.contents().clone();
    assert_eq!(outcome(1), outcome(1));
    assert_ne!(outcome(1), outcome(2));
}
