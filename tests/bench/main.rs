//! Measures Taskward beside its peers, on the same work. `docs/performance.md` has the methods.

mod agents;
mod bridge;
mod churn;
mod cluster;
mod containers;
mod contender;
mod growth;
mod logs;
mod overhead;
mod peers;
mod probes;
mod processes;
mod report;
mod scale;
mod supervision;
mod wire;

use std::time::Duration;

use clap::{Parser, ValueEnum};

use self::contender::Name;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Start, memory, idling, restarts of a task and of the agent
    Supervision,
    /// Throughput, and restarts beside a flood
    Logs,
    /// From a death to the server showing it
    Cluster,
    /// Start, memory, deaths and logs of containers
    Containers,
    /// Groups that join and leave the bridge
    Bridge,
    /// One more job among 5,000, against 500
    Jobs,
    /// A restart among 400 jobs that watch services, against 100
    Watchers,
    /// A new sandbox among 1,500, against 250
    Sandboxes,
    /// What the BPF programs cost other processes
    Overhead,
    /// 2,000 tasks against 200
    Scale,
    /// 100,000 short tasks
    Churn,
}

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Args {
    /// Only see that it runs
    #[arg(long)]
    quick: bool,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    contenders: Vec<Name>,
    /// Fewer rounds give a first impression sooner
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
}

/// How much is done.
pub struct Effort {
    pub contenders: Vec<Name>,
    pub tasks: usize,
    pub rounds: usize,
    pub idle: Duration,
    pub flood_mib: usize,
    pub short_tasks: usize,
}

fn main() {
    let Args { quick, only, contenders, rounds } = Args::parse();
    let contenders = if contenders.is_empty() { Name::value_variants().into() } else { contenders };
    let effort = match quick {
        true => Effort {
            contenders,
            tasks: 2,
            rounds: 1,
            idle: Duration::from_millis(100),
            flood_mib: 2,
            short_tasks: 100,
        },
        false => Effort {
            contenders,
            tasks: 100,
            rounds: rounds.into(),
            idle: Duration::from_secs(15),
            flood_mib: logs::KEPT_MIB,
            short_tasks: 100_000,
        },
    };
    report::machine();
    for part in Part::value_variants().iter().filter(|part| only.is_empty() || only.contains(part)) {
        match part {
            Part::Supervision => supervision::run(&effort),
            Part::Logs => logs::run(&effort),
            Part::Cluster => cluster::run(&effort),
            Part::Containers => containers::run(&effort),
            Part::Bridge => bridge::run(&effort),
            Part::Jobs => growth::jobs(&effort),
            Part::Watchers => growth::watchers(&effort),
            Part::Sandboxes => growth::sandboxes(&effort),
            Part::Overhead => overhead::run(&effort),
            Part::Scale => scale::run(&effort),
            Part::Churn => churn::run(&effort),
        }
    }
}
