//! What is measured: anything that keeps copies of the probe running, and their output in files.

use std::path::PathBuf;

use taskward_tests::{Driver, Missing, Node, Process};

use crate::agents::{Agent, Kind};
use crate::peers::{Floor, Scanner, Supervisord};
use crate::probes::{self, Reports};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Name {
    Taskward,
    /// Its `exec` driver, in place of `raw_exec`
    TaskwardExec,
    /// With a dynamic port for each task
    TaskwardPorts,
    /// As a client of a Nomad server
    TaskwardClient,
    Nomad,
    Runit,
    S6,
    Supervisord,
    /// A bare loop that spawns, and a plain file
    Floor,
}

impl Name {
    pub fn is_variant(self) -> bool {
        matches!(self, Self::TaskwardExec | Self::TaskwardPorts | Self::TaskwardClient)
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Taskward => "Taskward",
            Self::TaskwardExec => "Taskward, exec driver",
            Self::TaskwardPorts => "Taskward, a port each",
            Self::TaskwardClient => "Taskward, as a client",
            Self::Nomad => "Nomad",
            Self::Runit => "runit",
            Self::S6 => "s6",
            Self::Supervisord => "supervisord",
            Self::Floor => "floor",
        })
    }
}

#[derive(Clone, Copy)]
pub struct Work {
    pub tasks: usize,
    pub flood_mib: usize,
}

/// It is made with all prepared, and no task started.
pub trait Contender {
    fn node(&self) -> &Node;
    fn reports(&self) -> &Reports;
    fn submit(&self);
    /// Those of the first task, oldest first.
    fn log_files(&self) -> Vec<PathBuf>;

    fn tasks(&self) -> Vec<Process> {
        self.node()
            .all_pids()
            .into_iter()
            .filter(|&pid| probes::is_probe(pid))
            .filter_map(Process::open)
            .collect()
    }

    fn supervising(&self) -> Vec<u32> {
        self.node().all_pids().into_iter().filter(|&pid| !probes::is_probe(pid)).collect()
    }

    /// If it has an agent that can be restarted beneath its tasks.
    fn agent(&self) -> Option<&Agent> {
        None
    }
}

fn prepare(name: Name, work: Work) -> Box<dyn Contender> {
    match name {
        Name::Taskward => Box::new(Agent::new(Kind::Standalone(Driver::RawExec), work)),
        Name::TaskwardExec => Box::new(Agent::new(Kind::Standalone(Driver::Exec), work)),
        Name::TaskwardPorts => Box::new(Agent::new(Kind::WithPorts, work)),
        Name::TaskwardClient => Box::new(Agent::new(Kind::TaskwardClient, work)),
        Name::Nomad => Box::new(Agent::new(Kind::NomadClient, work)),
        Name::Runit => Box::new(Scanner::runit(work)),
        Name::S6 => Box::new(Scanner::s6(work)),
        Name::Supervisord => Box::new(Supervisord::new(work)),
        Name::Floor => Box::new(Floor::new(work)),
    }
}

/// With its tasks running, and how long that took in milliseconds.
pub fn start(name: Name, work: Work) -> (Box<dyn Contender>, f64) {
    let contender = prepare(name, work);
    settle();
    let time = contender.reports().time(work.tasks, || contender.submit());
    (contender, time)
}

/// Lets the disk and the kernel finish what earlier work has left them.
pub fn settle() {
    rustix::fs::sync();
    std::thread::sleep(std::time::Duration::from_millis(300));
}

#[track_caller]
pub fn have<T>(result: Result<T, Missing>) -> T {
    result.unwrap_or_else(|Missing(what)| panic!("the benchmark needs {what}"))
}

/// Waits for work that may take minutes, and looks often enough to time it.
#[track_caller]
pub fn await_long(what: &str, mut holds: impl FnMut() -> bool) {
    let began = std::time::Instant::now();
    while !holds() {
        assert!(began.elapsed().as_secs() < 600, "gave up waiting for {what}");
        std::thread::sleep((began.elapsed() / 100).max(std::time::Duration::from_millis(2)));
    }
}
