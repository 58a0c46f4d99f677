//! How soon a Nomad server learns of a death.

use std::time::{Duration, Instant};

use taskward_tests::{Signal, read};

use crate::Effort;
use crate::agents::{Agent, Kind};
use crate::contender::{Contender, Name, Work};
use crate::probes::MATURE;
use crate::report::{Table, millis};

pub fn run(effort: &Effort) {
    let mut table = Table::new("A task's death to a Nomad server showing it, ms");
    let work = Work { tasks: effort.tasks.min(30), flood_mib: 0 };
    for (name, kind) in [(Name::Taskward, Kind::TaskwardClient), (Name::Nomad, Kind::NomadClient)] {
        if !effort.contenders.contains(&name) {
            continue;
        }
        let agent = Agent::new(kind, work);
        agent.reports().time(work.tasks, || agent.submit());
        agent.await_all("running");
        std::thread::sleep(MATURE);
        for task in agent.tasks() {
            let variables = read(format!("/proc/{}/environ", task.pid));
            let id =
                variables.split('\0').find_map(|pair| pair.strip_prefix("NOMAD_ALLOC_ID=")).expect("an id");
            // At no fixed point in either side's batching.
            std::thread::sleep(Duration::from_millis(fastrand::u64(400..600)));
            let mut alloc = agent.api.get(&format!("/v1/allocation/{id}"));
            let killed = Instant::now();
            task.signal(Signal::SIGKILL);
            while !alloc["TaskStates"].to_string().contains("Terminated") {
                assert!(killed.elapsed() < Duration::from_secs(30), "the server has not learned of it");
                alloc = agent.api.get(&format!("/v1/allocation/{id}?wait=1s&index={}", alloc["ModifyIndex"]));
            }
            table.add(name, [millis(killed.elapsed())]);
        }
    }
    table.print();
}
