//! Starting, holding and restarting idle tasks.

use std::thread::sleep;

use crate::Effort;
use crate::contender::{self, Name, Work};
use crate::probes::MATURE;
use crate::processes::{anonymous_kib, cpu_time, pss_kib, wakes};
use crate::report::{Table, millis};

pub fn run(effort: &Effort) {
    let (tasks, work) = (effort.tasks, Work { tasks: effort.tasks, flood_mib: 0 });
    let mut start = Table::new(format!("Submit to {tasks} running, ms"));
    let mut memory = Table::new(format!("PSS of the supervising processes, {tasks} tasks, MiB"));
    let mut anonymous = Table::new("Of which anonymous, MiB");
    let mut idle = Table::new(format!("CPU in {:?} of idling, ms", effort.idle));
    let mut restart = Table::new("SIGKILL to replacement running, ms");
    let mut recovery = Table::new(format!("Agent restart to {tasks} tasks controllable, ms"));
    let mut woken = None;
    // Round by round, so that a change in the machine's mood falls on all.
    for round in 0..effort.rounds {
        // Nomad takes long, and differs little from one round to the next.
        let is_done = |name: Name| round >= 2 && (name == Name::Nomad || name.is_variant());
        for &name in effort.contenders.iter().filter(|&&name| !is_done(name)) {
            let (contender, time) = contender::start(name, work);
            start.add(name, [time]);
            if name == Name::Floor {
                continue;
            }
            sleep(MATURE);
            let supervising = contender.supervising();
            if round == 0 && ![Name::TaskwardExec, Name::TaskwardClient].contains(&name) {
                sleep(effort.idle / 5);
                let supervisor = (name == Name::Taskward).then(|| contender.node().supervisor().pid);
                let before = (cpu_time(&supervising), supervisor.map_or(0, wakes));
                sleep(effort.idle);
                idle.add(name, [millis(cpu_time(&supervising).saturating_sub(before.0))]);
                woken = woken.or(supervisor.map(|pid| wakes(pid) - before.1));
            }
            // supervisord takes a second for each.
            let kills = if name == Name::Supervisord { 2 } else { tasks.div_ceil(2) };
            restart.add(name, contender.reports().time_restarts(&contender.tasks()[..kills]));
            // After that work, whose code and data count too.
            contender.agent().inspect(|agent| agent.await_all("running"));
            sleep(effort.idle / 15);
            let supervising = contender.supervising();
            memory.add(name, [pss_kib(&supervising) / 1024.0]);
            anonymous.add(name, [anonymous_kib(&supervising) / 1024.0]);
            if let Some(agent) = contender.agent() {
                recovery.add(name, [agent.time_restart()]);
            }
        }
    }
    [start, restart, recovery, memory, anonymous, idle].iter().for_each(Table::print);
    woken.iter().for_each(|times| println!("  Taskward's supervisor woke {times} times"));
}
