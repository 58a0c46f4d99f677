//! Whether each task costs the same among many as among few.

use std::thread::sleep;

use taskward_tests::Driver;

use crate::Effort;
use crate::agents::{Agent, Kind};
use crate::contender::{self, Contender, Name, Work, settle};
use crate::processes::{kernel_kib, pss_kib};
use crate::report::{Table, timed};

pub fn run(effort: &Effort) {
    let [many, few] = [20, 2].map(|factor| factor * effort.tasks);
    let steps = ["start", "status", "scrape", "restore after both are killed", "stop"];
    let mut times = steps.map(|step| Table::new(format!("Time for each task to {step}, µs")));
    let mut memory = Table::new("PSS for each task, beyond that with none, KiB");
    let mut kernel = Table::new("The kernel's memory for each task, KiB");
    let mut with_many = 0.0;
    for tasks in (0..effort.rounds.min(3)).flat_map(|_| [many, few]) {
        let (name, work) = (format!("{tasks} tasks"), Work { tasks, flood_mib: 0 });
        let agent = Agent::new(Kind::Standalone(Driver::RawExec), work);
        // The kernel frees the last round's cgroups late.
        sleep(effort.idle / 5);
        settle();
        let (node, before) = (agent.node(), (pss_kib(&agent.supervising()), kernel_kib()));
        let start = agent.reports().time(tasks, || agent.submit());
        sleep(effort.idle / 5);
        let pss = pss_kib(&agent.supervising());
        memory.add(&name, [(pss - before.0) / tasks as f64]);
        match tasks == many {
            true => with_many = pss,
            false => memory.add("each further one", [(with_many - pss) / (many - few) as f64]),
        }
        kernel.add(&name, [(kernel_kib() - before.1) / tasks as f64]);

        let [status, scrape] =
            ["/v1/allocations", "/metrics"].map(|path| timed(|| _ = agent.api.call("GET", path, "")));
        node.kill_both();
        let restore = timed(|| {
            node.spawn_agent(&mut node.command(&["agent"]));
            agent.api.call("GET", "/v1/agent/health", "");
        });
        let count = |status: &str| agent.api.get("/v1/job/probe/summary")["Summary"]["group"][status].clone();
        assert_eq!(count("Running"), tasks);
        settle();
        let stop = timed(|| agent.stop("probe"));
        for (table, time) in times.iter_mut().zip([start, status, scrape, restore, stop]) {
            table.add(&name, [time * 1e3 / tasks as f64]);
        }
    }
    sleep(effort.idle / 3);
    let before = kernel_kib();
    let (_floor, _) = contender::start(Name::Floor, Work { tasks: many, flood_mib: 0 });
    kernel.add("a bare process", [(kernel_kib() - before) / many as f64]);
    times.iter().chain([&memory, &kernel]).for_each(Table::print);
}
