//! Replacing the pinned programs.

use taskward_tests::{Job, Node, Task, names, need, wait_until};

fn generations(node: &Node) -> Vec<String> {
    let mut names = names(node.data_dir().join("bpf"));
    names.retain(|name| name.starts_with("links-"));
    names
}

#[test]
fn the_programs_are_swapped_with_no_moment_unwatched() {
    const QUITTERS: u32 = 8;
    let node = need!(Node::start_with_bpf(""));
    node.service("owner", &[8001]);
    let thief = node.service("thief", &[]);
    let task = Task::workload(&[&node.puppet("quitter-${NOMAD_ALLOC_INDEX}").obey()]);
    node.submit(Job::batch("quitters", task).with(format!("count = {QUITTERS}")));
    node.await_count("quitters", QUITTERS as usize, "running");
    let quit = |index| node.puppet(&format!("quitter-{index}")).ends(&format!("exit {}", 10 + index));
    let old = generations(&node);
    assert_eq!(old.len(), 1, "{old:?}");

    // No supervisor is these tasks' parent any more, so only the programs can know their exits.
    node.kill_both();
    thief.does("hammer tcp 127.0.0.1:8001");
    node.configure("taskward { enforce_host_ports = true }");
    node.spawn_agent(&mut node.command(&["agent"]));
    quit(0);
    wait_until("the swap to begin", || generations(&node) != old);
    (1..QUITTERS - 1).for_each(quit);
    node.await_agent();
    wait_until("the old programs to go", || matches!(&generations(&node)[..], [new] if *new != old[0]));
    quit(QUITTERS - 1);

    assert_eq!(thief.ask("finish"), "0", "binds got through");
    node.collision("thief", "refused", 8001);
    for alloc in node.await_count("quitters", QUITTERS as usize, "failed") {
        assert_eq!(alloc.main().exit(), (10 + alloc.index() as i32, 0));
    }
    // Only the new programs refuse this.
    node.stranger().cannot("bind tcp 127.0.0.1:8001");
}
