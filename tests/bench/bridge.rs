//! Groups that join the bridge, each with a mapped port, and leave it.

use taskward_tests::{Driver, read};

use crate::Effort;
use crate::agents::{Agent, Kind, World, service};
use crate::contender::{Contender, await_long, settle};
use crate::report::{Table, timed};

pub fn run(effort: &Effort) {
    let count = effort.tasks;
    let mut join = Table::new(format!("Submit to {count} bridge groups running, ms"));
    let mut leave = Table::new(format!("Stop to {count} bridge groups gone from the bridge, ms"));
    for (name, kind) in (0..effort.rounds.min(2)).flat_map(|_| Kind::clients(&effort.contenders)) {
        let agent = Agent::start(&World::new(kind), kind, 0);
        let job = service("probe", agent.task(Driver::RawExec), count).bridged().port_with("web", "to = 80");
        let agent = agent.with_job(job);
        settle();
        join.add(name, [agent.reports().time(count, || agent.submit())]);
        agent.await_all("running");
        assert_eq!(interfaces(), count);
        settle();
        let time = timed(|| {
            agent.stop("probe");
            await_long("the groups to leave", || interfaces() == 0);
        });
        leave.add(name, [time]);
    }
    [join, leave].iter().for_each(Table::print);
}

/// The host's ends of the groups' interfaces.
fn interfaces() -> usize {
    read("/proc/thread-self/net/dev").lines().filter(|line| line.trim_start().starts_with("veth")).count()
}
