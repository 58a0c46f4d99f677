//! One node, first under Nomad's own client and then under Taskward, with the same file and jobs.

use std::collections::BTreeMap;
use std::path::Path;

use taskward_tests::{
    Alloc, Cluster, Event, Job, Release, Signal, Task, TaskState, assert_mentions, names, need, read,
    wait_until, workload,
};

use crate::QUICK_MIGRATION;

/// How each line starts that only Nomad's client gives. `docs/cluster.md` says why.
const ONLY_NOMAD: [&str; 7] = [
    "NOMAD_ADDR=",
    "NOMAD_CLI_SHOW_HINTS=",
    "NOMAD_CPU_CORES=",
    "NOMAD_PARENT_CGROUP=",
    "alloc/logs/.main.stderr.fifo",
    "alloc/logs/.main.stdout.fifo",
    "main/executor.out",
];

fn drain(cluster: &Cluster) {
    cluster.drain(cluster, &["-force"]);
    cluster.await_drained(cluster);
}

fn jobs(cluster: &Cluster) -> [(&'static str, Job, &'static str); 6] {
    // Each that ends waits for the one that stays, so that the order of events is not left to chance.
    let stays = || Task::shell("touch ../alloc/up; exec sleep 600");
    let ends = |code: u8| {
        Task::shell(&format!("until [ -e ../alloc/up ]; do sleep 0.1; done; sleep 1; exit {code}"))
    };
    let exits = |code: u8| Task::shell(&format!("sleep 0.3; exit {code}"));
    let describe = Task::shell("env > local/env")
        .with("meta { Task-Key = \"t\" }\nenv { DC = \"${node.datacenter}-${NOMAD_TASK_NAME}\" }");
    let hooks = Job::batch("hooks", ends(0)).with(exits(0).named("before").hook("prestart"));
    let hooks = hooks
        .with(stays().named("beside").sidecar("prestart"))
        .with(exits(0).named("after").hook("poststop"));
    [
        (
            "describe",
            Job::batch("describe", describe).ports(&[8001]).with_top("meta { job_key = \"j\" }"),
            "complete",
        ),
        ("retries", Job::batch("retries", exits(3)).restart(1, "100ms", "10m", "fail"), "failed"),
        ("sibling", Job::batch("sibling", stays()).with(ends(1).named("weak")), "failed"),
        (
            "leader",
            Job::batch("leader", stays()).with(ends(0).named("boss").with("leader = true")),
            "complete",
        ),
        ("hooks", hooks, "complete"),
        ("stopped", Job::new("system", "stopped", cluster.puppet_task("stopped")), "complete"),
    ]
}

fn tree(root: &Path, depth: usize) -> Vec<String> {
    let below = |name: String| {
        let inner = if depth > 0 { tree(&root.join(&name), depth - 1) } else { Vec::new() };
        let inner: Vec<_> = inner.into_iter().map(|path| format!("{name}/{path}")).collect();
        [name].into_iter().chain(inner)
    };
    names(root).into_iter().flat_map(below).collect()
}

/// Between `Killing` and the last event, what Nomad's client records differs from run to run.
fn history(task: &TaskState) -> String {
    let name = |event: &Event| match &*event.kind {
        "Terminated" => format!("Terminated {}", event.exit_code),
        kind => kind.to_owned(),
    };
    let mut names: Vec<String> = task.events.iter().map(name).collect();
    if let Some(killing) = names.iter().position(|name| name == "Killing").filter(|at| at + 1 < names.len()) {
        names.drain(killing + 1..names.len() - 1);
    }
    names.join(", ")
}

/// Runs the jobs, and returns all that is compared, as lines.
fn observe(cluster: &Cluster) -> Vec<String> {
    let jobs = jobs(cluster);
    jobs.iter().for_each(|(_, job, _)| cluster.register(job));
    cluster.await_one("stopped", "running");
    cluster.puppet("stopped").process();
    cluster.nomad(&["job", "stop", "-detach", "stopped"]).success();

    let mut lines = Vec::new();
    for (name, _, status) in &jobs {
        let is_over = |alloc: &Alloc| alloc.task_states.values().all(|task| task.state == "dead");
        wait_until("every task to end", || is_over(&cluster.await_one(name, status)));
        for (task, state) in cluster.await_one(name, status).task_states {
            let events = history(&state);
            lines.push(format!(
                "{name}.{task} failed={} restarts={}: {}",
                state.failed, state.restarts, events
            ));
        }
    }
    let alloc = cluster.await_one("describe", "complete");
    let directory = cluster.alloc_dir(&alloc);
    let environment =
        read(directory.join("main/local/env")).replace(&alloc.id, "ID").replace(&alloc.id[..8], "SHORT");
    let variables: BTreeMap<_, _> = environment.lines().filter_map(|line| line.split_once('=')).collect();
    let own = variables.iter().filter(|(name, _)| name.starts_with("NOMAD_") || ["DC", "PWD"].contains(name));
    lines.extend(own.map(|(name, value)| format!("{name}={value}")));
    lines.extend(tree(&directory, 2));
    for (name, ..) in jobs {
        cluster.nomad(&["job", "stop", "-detach", "-purge", name]).success();
    }
    lines
}

#[test]
fn a_node_moves_from_nomads_client_to_taskward_and_back_and_jobs_see_the_same() {
    let cluster = need!(Cluster::new(Release::Current));
    cluster.start_servers(1, "");
    cluster.configure_either("");
    let client = cluster.start_nomads_client();
    let (id, mut theirs) = (Cluster::node_id(&cluster), observe(&cluster));

    // With no environment to know it by, as a program that sets its own title has none.
    let task = Task::command(
        "/usr/bin/env",
        &["-i", &workload().to_string_lossy(), &cluster.puppet("resident").obey()],
    );
    cluster.register(Job::service("resident", task).with(QUICK_MIGRATION));
    cluster.puppet("resident").process();
    let resident = cluster.await_one("resident", "running");
    assert_mentions!(cluster.cli(&["agent"]).failure(), "Nomad's client is running", "nomad node drain");
    drop(client);
    assert_mentions!(cluster.cli(&["agent"]).failure(), "live tasks", resident.id, "nomad node drain");
    assert!(!cluster.data_dir().join("records").exists());
    let client = cluster.start_nomads_client();
    drain(&cluster);
    cluster.await_one("resident", "complete");
    drop(client);

    cluster.start_agent();
    cluster.nomad(&["node", "eligibility", "-enable", &id]).success();

    assert_eq!(cluster.await_one("resident", "running").node_id, id);
    let ours = observe(&cluster);
    theirs.retain(|line| !ONLY_NOMAD.iter().any(|start| line.starts_with(start)));
    assert_eq!(ours.join("\n"), theirs.join("\n"));

    drain(&cluster);
    cluster.await_placed("resident", 2, "complete");
    cluster.end_agent(Signal::SIGTERM).success();
    cluster.cli(&["teardown"]).success();
    let _client = cluster.start_nomads_client();
    cluster.nomad(&["node", "eligibility", "-enable", &id]).success();
    assert_eq!(cluster.await_one("resident", "running").node_id, id);
}
