//! What the BPF programs cost a process of the host's.

use taskward_tests::Node;

use crate::contender::{have, settle};
use crate::report::Table;
use crate::{Effort, probes};

pub fn run(effort: &Effort) {
    let calls = [
        "fork, exit and wait",
        "socket, bind and close",
        "bind of a leased number",
        "signal to another, until that has taken it",
        "kill alone, of a signal that is ignored",
        "getppid",
    ];
    let mut tables = calls.map(|call| Table::new(format!("Another process's {call}, ns")));
    let node = have(Node::new());
    let mut sample = |name| {
        settle();
        let text = node.spawn(node.watched(&probes::program()).arg("overhead")).finish().success();
        let times = text.split_whitespace().map(|time| time.parse().expect("a number"));
        tables.iter_mut().zip(times).for_each(|(table, time)| table.add(name, [time]));
    };
    for _ in 0..effort.rounds * 4 - 3 {
        node.start_agent();
        have(node.bpf());
        // With a lease, so that the hooks have something to look up.
        node.service("web", &[8001]);
        sample("with the programs");
        node.cli(&["teardown"]).success();
        let _ = node.await_agents_end();
        sample("without");
    }
    tables.iter().for_each(Table::print);
}
