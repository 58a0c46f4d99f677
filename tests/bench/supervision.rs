//! Starting, holding and restarting idle tasks.

use std::thread::sleep;
use std::time::Duration;

use crate::Effort;
use crate::contender::{self, Name, Work};
use crate::probes::MATURE;
use crate::processes::{activity, pss_kib};
use crate::report::{Table, millis};

pub fn run(effort: &Effort) {
    let (tasks, work) = (effort.tasks, Work { tasks: effort.tasks, flood_mib: 0 });
    let mut start = Table::new(format!("Submit to {tasks} running, ms"));
    let mut memory = Table::new(format!("PSS of the supervising processes, {tasks} tasks, MiB"));
    let mut idle = Table::new(format!("CPU in {:?} of idling, ms", effort.idle));
    let mut restart = Table::new("SIGKILL to replacement running, ms");
    let mut recovery = Table::new(format!("Agent restart to {tasks} tasks controllable, ms"));
    let mut wakes = None;
    // Round by round, so that a change in the machine's mood falls on all.
    for round in 0..effort.rounds {
        // Nomad takes long, and differs little from one round to the next.
        for &name in effort.contenders.iter().filter(|&&name| name != Name::Nomad || round < 2) {
            let (contender, time) = contender::start(name, work);
            start.add(name, [time]);
            if name == Name::Floor {
                continue;
            }
            sleep(MATURE);
            let supervising = contender.supervising();
            memory.add(name, [pss_kib(&supervising) / 1024.0]);
            if round == 0 && name != Name::TaskwardExec {
                // Threads that the start needed end meanwhile, and their time would go with them.
                sleep(effort.idle.min(Duration::from_secs(3)));
                let supervisor = (name == Name::Taskward).then(|| contender.node().supervisor().pid);
                let before = (activity(&supervising).0, activity(supervisor.as_slice()).1);
                sleep(effort.idle);
                idle.add(name, [millis(activity(&supervising).0.saturating_sub(before.0))]);
                wakes = wakes.or(supervisor.map(|pid| activity(&[pid]).1 - before.1));
            }
            // supervisord takes a second for each.
            let kills = if name == Name::Supervisord { 2 } else { tasks.div_ceil(2) };
            restart.add(name, contender.reports().time_restarts(&contender.tasks()[..kills]));
            if let Some(agent) = contender.agent().filter(|_| name != Name::TaskwardExec) {
                recovery.add(name, [agent.time_restart()]);
            }
        }
    }
    [start, restart, recovery, memory, idle].iter().for_each(Table::print);
    wakes.iter().for_each(|wakes| println!("  Taskward's supervisor woke {wakes} times"));
}
