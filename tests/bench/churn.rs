//! Whether anything grows with the number of tasks that there have been.

use std::time::Instant;

use taskward_tests::{Cgroup, Endpoint, Job, Node, Task, names, wait_until};

use crate::Effort;
use crate::contender::have;
use crate::processes::{descriptors, pss_kib};
use crate::report::figure;

/// The tasks of each job. The next job is submitted when they have all ended.
const AT_ONCE: usize = 20;
const READINGS: usize = 5;

pub fn run(effort: &Effort) {
    // The default, which the harness turns off.
    let node = have(Node::start_with_bpf("client { gc_max_allocs = 50 }"));
    let api = Endpoint::Socket(node.api_socket());
    let job = Job::batch("NAME", Task::workload(&["bind tcp 127.0.0.1:0"]))
        .dynamic_ports(1)
        .with(format!("count = {AT_ONCE}"));
    let job = crate::agents::json(&node, job);
    println!("\n{} short tasks, {AT_ONCE} at a time", effort.short_tasks);
    let heading = [
        "done",
        "a second",
        "PSS, MiB",
        "fds",
        "cgroups",
        "dying",
        "map entries",
        "store, KiB",
        "directories",
    ];
    println!("{}", heading.map(|name| format!("{name:>13}")).concat());

    let jobs = effort.short_tasks / AT_ONCE / READINGS;
    for reading in 0..READINGS {
        let began = Instant::now();
        for name in (0..jobs).map(|number| format!("short-{reading}-{number}")) {
            api.try_call("POST", "/v1/jobs", &job.replace("NAME", &name)).expect("submit a job");
            while api.get(&format!("/v1/job/{name}/summary"))["Summary"]["group"]["Complete"] != AT_ONCE {
                assert!(began.elapsed().as_secs() < 3600, "{name} does not end");
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
        }
        let rate = (jobs * AT_ONCE) as f64 / began.elapsed().as_secs_f64();
        let directories = || names(node.data_dir().join("alloc")).len();
        wait_until("collection to catch up", || directories() <= 50);
        std::thread::sleep(effort.idle / 5);
        let pids = [node.agent().pid, node.supervisor().pid];
        let cells = [
            ((reading + 1) * jobs * AT_ONCE).to_string(),
            figure(rate),
            figure(pss_kib(&pids) / 1024.0),
            descriptors(&pids).to_string(),
            cgroups(&node.tasks_cgroup()).to_string(),
            dying(&node.tasks_cgroup()),
            map_entries(&node).to_string(),
            (store_bytes(&node) / 1024).to_string(),
            directories().to_string(),
        ];
        println!("{}", cells.map(|cell| format!("{cell:>13}")).concat());
    }
}

/// Beneath this one, in every hierarchy.
fn cgroups(parent: &Cgroup) -> usize {
    fn beneath(parent: &Cgroup) -> usize {
        parent.children().iter().map(|child| 1 + beneath(child)).sum()
    }
    parent.twins().iter().chain([parent]).map(beneath).sum()
}

/// Those in v2 that are removed, and that the kernel has yet to free.
fn dying(parent: &Cgroup) -> String {
    let stat = parent.setting("cgroup.stat").expect("a cgroup's counts");
    stat.lines().find_map(|line| line.strip_prefix("nr_dying_descendants ")).expect("a count").into()
}

fn map_entries(node: &Node) -> usize {
    let pins = node.data_dir().join("bpf");
    let slots = taskward_ebpf::Slots::open(&pins).and_then(|slots| slots.cgroups()).expect("read the slots");
    let leases =
        taskward_ebpf::Leases::open(&pins).and_then(|leases| leases.ports()).expect("read the leases");
    slots.len() + leases.len()
}

fn store_bytes(node: &Node) -> usize {
    let data = node.data_dir();
    let copies = ["records/allocs", "records/jobs"].map(|name| data.join(name));
    let copies =
        copies.iter().flat_map(|directory| names(directory).into_iter().map(|name| directory.join(name)));
    let files = copies.chain(["state.db", "state.db-wal"].map(|name| data.join(name)));
    files.filter_map(|file| Some(file.metadata().ok()?.len() as usize)).sum()
}
