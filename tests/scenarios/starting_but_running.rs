//! `starting-but-running`: after a Nomad client restart that also killed its helpers, a log hook failed, a
//! running task showed as pending, and the job's summary counted an allocation that did not exist.

use std::fs;

use taskward_tests::{Blocker, Job, Node, need, read, wait_until};

const COUNT: usize = 100;

fn sorted(mut pids: Vec<u32>) -> Vec<u32> {
    pids.sort_unstable();
    pids
}

#[test]
fn a_hundred_tasks_show_as_running_after_a_restart_that_breaks_or_hangs_their_logs() {
    let node = need!(Node::alone());
    node.start_agent();
    let task = node.puppet_task("member-${NOMAD_ALLOC_INDEX}");
    node.submit(
        Job::service("fleet", task).restart(3, "10ms", "10m", "fail").with(format!("count = {COUNT}")),
    );
    let mut allocs = node.await_count("fleet", COUNT, "running");
    allocs.sort_by_key(|alloc| alloc.index());
    let members: Vec<_> = (0..COUNT).map(|index| node.puppet(&format!("member-{index}"))).collect();
    let pids = sorted(members.iter().map(|member| member.does("say before").pid()).collect());
    let logs: Vec<_> = allocs.iter().map(|alloc| node.alloc_dir(alloc).join("alloc/logs")).collect();
    wait_until("every first line", || logs.iter().all(|it| read(it.join("main.stdout.0")) == "before\n"));

    node.kill_both();
    for directory in &logs[1..30] {
        fs::remove_dir_all(directory).unwrap();
        fs::write(directory, "not a directory").unwrap();
    }
    let blocker = need!(Blocker::on_open(&logs[0].join("main.stdout.0")));
    for member in &members {
        member.does("say after");
    }
    node.start_agent();

    let all_run_as_before = || {
        let allocs = node.allocs("fleet");
        assert_eq!(allocs.len(), COUNT);
        for alloc in allocs {
            let state = (alloc.client_status.as_str(), alloc.main().state.as_str(), alloc.main().restarts);
            assert_eq!(state, ("running", "running", 0), "{alloc:#?}");
        }
        assert_eq!(node.metric("taskward_allocations", &[("status", "running")]), COUNT as f64);
        assert_eq!(node.metric("taskward_allocations", &[]), COUNT as f64);
        assert_eq!(sorted(node.tasks_cgroup().pids()), pids);
    };
    // The very first answer must be right, and not only a later one.
    all_run_as_before();
    blocker.await_catch();
    all_run_as_before();

    drop(blocker);
    for directory in [&logs[0], &logs[COUNT - 1]] {
        wait_until("the second line", || read(directory.join("main.stdout.0")) == "before\nafter\n");
    }
    node.await_metric("taskward_log_dropped_bytes_total", &[], 1.0);
    all_run_as_before();
    node.cli(&["stop", "fleet"]).success();
    assert_eq!(node.tasks_cgroup().pids(), [0; 0]);
}
