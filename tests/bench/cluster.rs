//! How soon a Nomad server learns of a death.

use crate::Effort;
use crate::agents::{Agent, Kind};
use crate::contender::{Contender, Work};
use crate::probes::MATURE;
use crate::report::Table;

pub fn run(effort: &Effort) {
    let mut table = Table::new("A task's death to a Nomad server showing it, ms");
    let work = Work { tasks: effort.tasks.min(30), flood_mib: 0 };
    for (name, kind) in Kind::clients(&effort.contenders) {
        let agent = Agent::new(kind, work);
        agent.reports().time(work.tasks, || agent.submit());
        agent.await_all("running");
        std::thread::sleep(MATURE);
        table.add(name, agent.time_deaths(&agent.tasks()));
    }
    table.print();
}
