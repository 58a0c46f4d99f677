//! A program that the kernel refuses costs only its own feature.

use std::os::fd::AsRawFd;

use taskward_tests::{Cgroup, Missing, Node, assert_mentions, need};

/// Attaches a hook that allows every IPv4 bind, and that forbids any other such hook in the cgroup and beneath it.
fn monopolise_binds(cgroup: &Cgroup) -> Result<(), Missing> {
    const PROG_LOAD: i32 = 5;
    const PROG_ATTACH: i32 = 8;
    const CGROUP_SOCK_ADDR: u64 = 18;
    const INET4_BIND: u64 = 8;
    // `r0 = 1` and `exit`.
    let instructions: [u64; 2] = [0x1_0000_00b7, 0x95];
    let bpf = |command: i32, attributes: &[u64]| {
        // SAFETY: the attributes have this size, and point only to what outlives the call.
        let result =
            unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) };
        u64::try_from(result).map_err(|_| Missing("a kernel that accepts a bind hook"))
    };
    let (code, licence) = (instructions.as_ptr() as u64, c"MIT".as_ptr() as u64);
    let program =
        bpf(PROG_LOAD, &[CGROUP_SOCK_ADDR | 2 << 32, code, licence, 0, 0, 0, 0, 0, INET4_BIND << 32])?;
    let directory = std::fs::File::open(cgroup.path()).expect("open the cgroup");
    bpf(PROG_ATTACH, &[directory.as_raw_fd() as u64 | program << 32, INET4_BIND]).map(drop)
}

#[test]
fn a_refused_bind_hook_leaves_exits_and_senders_recorded() {
    let node = need!(Node::new());
    need!(monopolise_binds(&node.tasks_cgroup()));
    node.start_agent();
    let feature = |name| node.metric("taskward_bpf_feature_active", &[("feature", name)]);
    assert_eq!(
        [feature("ports"), feature("exits"), feature("signals"), node.metric("taskward_bpf_active", &[])],
        [0.0, 1.0, 1.0, 0.0]
    );
    for text in [node.agent_log(), node.cli(&["doctor"]).text(), node.cli(&["why"]).success()] {
        assert_mentions!(text, "BPF is partly off: ports are not guarded", "run_bind4");
    }

    let task = node.service("web", &[8001]).process();
    node.kill_both();
    task.kill();
    node.start_agent();
    node.await_end("web").has("signal", 9).has("sender_pid", std::process::id());

    let _ = node.end_agent(taskward_tests::Signal::SIGTERM);
    node.configure(r#"taskward { bpf = "required" }"#);
    assert_mentions!(node.cli(&["agent"]).failure(), "cannot load the BPF programs", "run_bind4");
}
