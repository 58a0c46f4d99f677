//! One task that writes as fast as it can.

use std::path::PathBuf;
use std::time::Instant;

use taskward_tests::{Signal, wait_until};

use crate::Effort;
use crate::contender::{self, Name, Work, settle};
use crate::processes::written_bytes;
use crate::report::Table;
use crate::wire::{BLOCK_BYTES, Block};

/// What 10 files of 10 MiB hold at the least. A flood is no longer, so that all of it can be verified.
pub const KEPT_MIB: usize = 80;

pub fn run(effort: &Effort) {
    let mib = effort.flood_mib;
    let mut throughput = Table::new(format!("One task's logs, {mib} MiB, contents verified, MiB/s"));
    let names = effort.contenders.iter().filter(|name| !name.is_variant());
    let contenders: Vec<_> =
        names.map(|&name| (name, contender::start(name, Work { tasks: 1, flood_mib: mib }).0)).collect();
    // In turns, since in a virtual machine the price of a fresh page varies by the minute.
    for round in 1..=effort.rounds * 3 - 2 {
        for (name, contender) in &contenders {
            settle();
            contender.tasks()[0].signal(Signal::SIGUSR2);
            let (began, ended) = (contender.reports().next(), contender.reports().next());
            throughput.add(name, [mib as f64 / (ended - began).as_secs_f64()]);
            wait_until(&format!("the files of {name} to be right"), || {
                ends_rightly(&contender.log_files(), (round * mib) << 20)
            });
        }
    }
    drop(contenders);
    throughput.print();

    let mut restart = Table::new("Taskward: SIGKILL to replacement running, ms");
    let (contender, _) = contender::start(Name::Taskward, Work { tasks: effort.tasks + 1, flood_mib: 0 });
    let mut tasks = contender.tasks();
    let flooder = tasks.pop().expect("a task");
    let (before, after) = tasks.split_at(tasks.len() / 2);
    settle();
    let quiet = contender.reports().time_restarts(before);
    flooder.signal(Signal::SIGHUP);
    let began = Instant::now();
    restart.add("beside a flood", contender.reports().time_restarts(after));
    let rate = written_bytes(flooder.pid) / began.elapsed().as_secs_f64() / f64::from(1 << 20);
    assert!(rate > 1.0, "there was no flood");
    restart.add("with no flood", quiet);
    restart.print();
    println!("  The flood ran at {rate:.0} MiB/s");
}

/// Whether the files hold just the last of the bytes that were written.
pub fn ends_rightly(files: &[PathBuf], written: usize) -> bool {
    let kept = files.iter().flat_map(std::fs::read).collect::<Vec<_>>().concat();
    let (mut block, numbers) = (Block::default(), (0..written / BLOCK_BYTES).rev());
    (written.min(KEPT_MIB << 20)..=written).contains(&kept.len())
        && kept
            .rchunks(BLOCK_BYTES)
            .zip(numbers)
            .all(|(found, number)| block.numbered(number).ends_with(found))
}
