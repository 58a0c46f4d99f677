//! A task that writes much and restarts often.

use taskward_tests::{Job, Node, need, wait_until};

const RESTARTS: u32 = 100;
/// More than a pipe holds.
const LINES: u32 = 1000;

#[test]
fn a_noisy_task_restarted_a_hundred_times_loses_no_line_and_costs_no_descriptor() {
    let node = need!(Node::start(""));
    node.submit(Job::service("noisy", node.puppet_task("noisy")).restart(RESTARTS, "1ms", "10m", "fail"));
    let (noisy, ours) = (node.puppet("noisy"), [node.agent(), node.supervisor()]);
    let descriptors = || ours.iter().map(|process| process.descriptors()).sum::<usize>();
    let lines: String = (0..LINES).map(|number| format!("{number:099}\n")).collect();
    let (mut expected, mut early) = (String::new(), 0);

    for run in 0..RESTARTS {
        noisy.does(&format!("say run {run}")).does(&format!("lines {LINES}"));
        expected += &format!("run {run}\n{lines}");
        if run == 5 {
            early = descriptors();
        }
        noisy.ends("exit 1");
    }

    noisy.process();
    wait_until("every line", || node.cli(&["logs", "noisy"]).stdout.len() >= expected.len());
    assert!(node.cli(&["logs", "noisy"]).success() == expected, "lines were repeated or out of order");
    assert_eq!(node.await_status("noisy", "running").main().restarts, u64::from(RESTARTS));
    // A few are opened once and late, but a leak would cost one or more a run.
    wait_until(&format!("our descriptors to be about {early} again"), || descriptors() <= early + 4);
    assert!(ours.iter().all(|process| process.is_alive()));
}
