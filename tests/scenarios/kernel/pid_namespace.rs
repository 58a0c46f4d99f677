//! Taskward in a container, where its pids are not the kernel's own.

use taskward_tests::{Node, Puppet, need};

fn inner_pid(puppet: &Puppet) -> u32 {
    puppet.process().inner_pid().expect("a process in the namespace")
}

#[test]
fn exits_adoption_and_ports_work_inside_a_pid_namespace() {
    let mut node = need!(Node::new());
    need!(node.enter_pid_namespace());
    node.start_agent();
    need!(node.bpf());
    let (owner, thief) = (node.service("owner", &[8001, 8002]), node.service("thief", &[]));
    let stranger = node.stranger();

    stranger.does("serve tcp 127.0.0.1:8002");
    node.collision("owner", "held", 8002).has("holder_pid", inner_pid(&stranger));
    thief.cannot("bind tcp 127.0.0.1:8001");
    node.collision("owner", "attempted", 8001).has("contender_pid", inner_pid(&thief));

    node.kill_both();
    assert_eq!(thief.ask("await-child exit 9"), "9");
    thief.ends("exit 42");
    node.start_agent();

    assert_eq!(node.await_status("thief", "failed").main().exit(), (42, 0));
    node.await_status("owner", "running").main().only("Started").has("pid", inner_pid(&owner));
    let process = owner.process();
    node.cli(&["stop", "owner"]).success();
    assert!(!process.is_alive());
}
