//! A task gets what its `resources` say, whichever hierarchy has the controllers.

use taskward_tests::{
    Cgroup, Driver, Job, Missing, Node, Puppet, Signal, Task, assert_mentions, need, read, wait_until,
};

const MIB: u64 = 1 << 20;

fn start(node: &Node, driver: Driver, name: &str, resources: &str, config: &str) -> Puppet {
    let task = node
        .puppet_task(name)
        .on(driver, node)
        .with(&format!("resources {{\n{resources}\n}}"))
        .with_config(config);
    node.submit(Job::service(name, task));
    node.await_status(name, "running");
    node.puppet(name)
}

fn setting(cgroup: &Cgroup, [v1, v2]: [&str; 2]) -> u64 {
    let text = cgroup.setting(v1).or(cgroup.setting(v2)).unwrap_or_else(|| panic!("{cgroup:?} has no {v2}"));
    // v1 gives a huge number for no limit.
    text.parse().ok().filter(|&number| number < 1 << 60).unwrap_or(u64::MAX)
}

fn cpus(puppet: &Puppet) -> String {
    let status = read(format!("/proc/{}/status", puppet.pid()));
    status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:\t")).expect("a list").to_owned()
}

pub fn memory_is_limited(node: &Node, driver: Driver) {
    for (case, resources, limit) in [
        ("default", "", 300 * MIB),
        ("plain", "memory = 40", 40 * MIB),
        ("more", "memory = 20\nmemory_max = 100", 100 * MIB),
        ("boundless", "memory = 20\nmemory_max = -1", u64::MAX),
    ] {
        let name = format!("{driver}-{case}");
        let puppet = start(node, driver, &name, resources, "");
        assert_eq!(
            setting(&Cgroup::of(puppet.pid()), ["memory.limit_in_bytes", "memory.max"]),
            limit,
            "{name}"
        );
        if case == "plain" {
            puppet.ends("occupy 60");
            node.await_status(&name, "failed").main().only("Terminated").has("oom_killed", true);
        } else {
            puppet.does("occupy 60");
            let memory = &node.usage(&name)["MemoryStats"];
            assert!(
                (60 * MIB..80 * MIB).contains(&memory["RSS"].as_u64().expect("a number")),
                "{name}: {memory}"
            );
            node.cli(&["stop", &name]).success();
        }
    }
}

pub fn processes_are_limited(node: &Node, driver: Driver) {
    for (case, config, limit) in [("own", "pids_limit = 4", 4), ("nodes", "", 6)] {
        let puppet = start(node, driver, &format!("{driver}-{case}"), "", config);
        let children = (0..10).take_while(|_| puppet.ask("child hold") != "EAGAIN").count();
        assert_eq!(children, limit - if driver == Driver::Exec { 2 } else { 1 }, "{driver} {case}");
    }
    let greedy = Task::workload(&["hold"]).by(driver).with_config("pids_limit = 7");
    assert_mentions!(node.refusal(Job::service("greedy", greedy)), "`pids_limit` above 6");
}

pub fn cores_are_exclusive(node: &Node, driver: Driver) -> Result<(), Missing> {
    let [before, owner, after] = ["before", "owner", "after"].map(|name| format!("{driver}-{name}"));
    let before = start(node, driver, &before, "", "");
    let all = cpus(&before);
    if all.parse::<u16>().is_ok() {
        return Err(Missing("two processors"));
    }
    let pinned = start(node, driver, &owner, "cores = 1", "");
    let core = cpus(&pinned);
    assert_eq!(pinned.ask("env NOMAD_CPU_CORES"), core);

    let after = start(node, driver, &after, "", "");
    let is_off = |puppet: &Puppet| ![&all, &core].contains(&&cpus(puppet));
    wait_until("the others to leave its core", || is_off(&before) && is_off(&after));
    // The next agent must give the core back, though it never saw it taken.
    let _ = node.end_agent(Signal::SIGKILL);
    pinned.ends("exit 1");
    node.start_agent();
    wait_until("the others to have it back", || cpus(&before) == all && cpus(&after) == all);
    Ok(())
}

/// Each way to die: its name, what the task does, its exit code, and whether memory was the cause.
pub const DEATHS: [(&str, &str, i32, bool); 4] = [
    ("main", "devour", 137, true),
    ("child", "await-child devour;exit 3", 3, true),
    ("killed", "", 137, false),
    ("like-a-kill", "exit 137", 137, false),
];

pub fn out_of_memory_is_told_from_any_other_sigkill(node: &Node, driver: Driver, while_down: bool) {
    let name = |case| format!("{driver}-{case}-{while_down}");
    let puppets = DEATHS.map(|(case, ..)| start(node, driver, &name(case), "memory = 24", ""));
    if while_down {
        node.kill_both();
    }
    for (puppet, (_, steps, ..)) in puppets.iter().zip(DEATHS) {
        match steps.split_once(';') {
            _ if steps.is_empty() => puppet.process().kill(),
            Some((first, last)) => {
                assert_eq!(puppet.ask(first), "-1");
                puppet.ends(last);
            }
            None => puppet.ends(steps),
        }
    }
    if while_down {
        node.start_agent();
    }
    for (case, _, code, is_oom) in DEATHS {
        let alloc = node.await_status(&name(case), "failed");
        let event = alloc.main().only("Terminated").has("oom_killed", is_oom).has("exit_code", code);
        assert_eq!(event.display_message.contains("OOM Killed"), is_oom, "{event:?}");
    }
}

const DRIVERS: [Driver; 2] = [Driver::RawExec, Driver::Exec];

#[test]
fn memory_and_processes_are_limited() {
    let node = need!(Node::start("taskward { pids_limit = 6 }"));
    for driver in DRIVERS {
        memory_is_limited(&node, driver);
        processes_are_limited(&node, driver);
    }
}

#[test]
fn a_tasks_cores_are_its_own_until_it_ends() {
    let node = need!(Node::start(""));
    DRIVERS.into_iter().for_each(|driver| need!(cores_are_exclusive(&node, driver)));
}

#[test]
fn busy_processors_are_shared_by_cpu_within_a_group_and_between_groups() {
    let node = need!(Node::start("client { cpu_total_compute = 10000 }"));
    let task = |name, cpu| node.puppet_task(name).named(name).with(&format!("resources {{ cpu = {cpu} }}"));
    node.submit(Job::service("pair", task("small", 100)).with(task("large", 300).on(Driver::Exec, &node)));
    let other = start(&node, Driver::RawExec, "other", "cpu = 2000", "");
    let weight = |cgroup: Cgroup| setting(&cgroup, ["cpu.shares", "cpu.weight"]);
    let [small, large] = ["small", "large"].map(|name| Cgroup::of(node.puppet(name).pid()));
    assert_eq!(weight(large), 3 * weight(small.clone()));
    assert_eq!(weight(Cgroup::of(other.pid()).parent()), 5 * weight(small.parent()));

    other.does("spin");
    wait_until("its use to show", || node.usage("other")["CpuStats"]["Percent"].as_f64() > Some(5.0));
    assert_mentions!(node.cli(&["stats", "pair"]).success(), "MEMORY", "small", "large", "MiB");
}

#[test]
fn running_out_of_memory_is_told_from_any_other_sigkill_also_while_we_are_down() {
    let node = need!(Node::start_with_bpf(""));
    for (driver, while_down) in
        [(Driver::RawExec, false), (Driver::Exec, false), (Driver::RawExec, true), (Driver::Exec, true)]
    {
        out_of_memory_is_told_from_any_other_sigkill(&node, driver, while_down);
    }
}

#[test]
fn without_bpf_the_cgroups_count_tells_it() {
    let node = need!(Node::start("taskward { bpf = \"off\" }"));
    out_of_memory_is_told_from_any_other_sigkill(&node, Driver::RawExec, false);
    // The init keeps the exit, so it needs no supervisor either.
    out_of_memory_is_told_from_any_other_sigkill(&node, Driver::Exec, true);
}
