//! Compares what Taskward reports with the ledger, and looks for what it has left behind.

use std::time::{Duration, Instant};

use taskward_tests::{
    Alloc, Driver, Engine, Event, Node, Signal, mounts_under, names, scaled_timeout, wait_for_within,
};

use super::jobs::{Job, Jobs, State};
use super::ledger::{Exit, Ledger, Live, Run};
use super::output;

const KILLED: Exit = (137, 9);
const TERMINATED: Exit = (143, 15);

/// Less than the `kill_timeout` of a task that heeds its signal, so a lost stop signal shows.
const SETTLING: Duration = Duration::from_secs(25);

/// Waits until there is no complaint, and fails with those that last.
#[track_caller]
pub fn await_none(what: &str, mut complaints: impl FnMut() -> Vec<String>) {
    let since = Instant::now();
    wait_for_within(SETTLING * 2, what, || {
        let found = complaints();
        assert!(
            found.is_empty() || since.elapsed() < scaled_timeout(SETTLING),
            "{what}:\n{}",
            found.join("\n")
        );
        found.is_empty().then_some(())
    });
}

/// Everything that is not as it must be once faults have ceased.
pub fn complaints(node: &Node, jobs: &Jobs, ledger: &mut Ledger) -> Vec<String> {
    let allocs = node.all_allocs();
    ledger.catch_up();
    let live = Live::now(node);
    let mut found = ledger.problems.clone();
    for (id, runs) in &ledger.runs {
        if !allocs.iter().any(|alloc| alloc.id == *id) {
            found.push(format!("{id} ran, and is not reported: {runs:?}"));
        }
    }
    for job in &jobs.all {
        let runs = |alloc: &Alloc| ledger.runs.get(&alloc.id).map_or(&[][..], Vec::as_slice);
        let own: Vec<_> = allocs.iter().filter(|it| it.job_id == job.name).map(|it| (it, runs(it))).collect();
        for (alloc, runs) in &own {
            if let Err(complaint) =
                judge_alloc(job, alloc, runs, &live).and_then(|()| judge_output(node, alloc, runs))
            {
                found.push(format!("{complaint}: {}\n  {job:?}", describe(alloc, runs)));
            }
        }
        if own.len() > job.count * job.placements {
            found.push(format!("{} allocations are more than were asked for: {job:?}", own.len()));
        }
        if !job.possible.iter().any(|&state| is_in(state, job, &own)) {
            let own: Vec<_> = own.iter().map(|(alloc, runs)| describe(alloc, runs)).collect();
            found.push(format!("in no state that was asked for: {job:?}\n{}", own.join("\n")));
        }
    }
    found
}

fn is_in(state: State, job: &Job, allocs: &[(&Alloc, &[Run])]) -> bool {
    let mut current: Vec<_> = allocs.iter().filter(|(alloc, _)| job.batch || !alloc.has_ended()).collect();
    current.sort_by_key(|(alloc, _)| alloc.index());
    match state {
        State::Absent => allocs.is_empty(),
        State::Stopped => allocs.iter().all(|(alloc, _)| alloc.has_ended()),
        State::Version(version) => {
            current.iter().map(|(alloc, _)| alloc.index() as usize).eq(0..job.count)
                && current.iter().all(|(alloc, runs)| {
                    alloc.desired_status == "run" && runs.last().is_some_and(|run| run.version == version)
                })
        }
    }
}

fn judge_alloc(job: &Job, alloc: &Alloc, runs: &[Run], live: &Live) -> Result<(), &'static str> {
    let require = |holds: bool, complaint| if holds { Ok(()) } else { Err(complaint) };
    let stopped = alloc.desired_status != "run";
    require(!stopped || runs.iter().all(|run| run.version <= job.ended_up_to), "stopped unasked")?;
    require(runs.iter().all(|run| run.job == job.name), "reported under another job")?;

    let ended = if alloc.has_ended() {
        require(job.batch || stopped, "a service has ended by itself")?;
        runs
    } else {
        require(!job.batch && !stopped && alloc.client_status == "running", "stuck")?;
        let (last, earlier) = runs.split_last().ok_or("reported as running, and never ran")?;
        require(last.end.is_none() && live.pid_of(last).is_some(), "reported as running, and dead")?;
        earlier
    };

    let exits: Vec<Exit> = alloc.events("Terminated").iter().map(|it| (it.exit_code, it.signal)).collect();
    // A container's first process ignores a signal that comes before it has a handler. And of one that
    // ends before it is watched, the Engine knows only a code.
    let is_container = job.driver == Driver::Docker;
    let is_kill = |exit| exit == KILLED || (is_container && exit == (137, 0));
    let by_timeout = |exit| stopped && (job.stubborn || is_container) && is_kill(exit);
    let mut witnessed = &exits[..];
    // A stop can end a run before it has written its first line.
    if let [earlier @ .., last] = witnessed
        && earlier.len() == ended.len()
        && (by_timeout(*last) || (stopped && *last == TERMINATED))
    {
        witnessed = earlier;
    }
    require(witnessed.len() >= ended.len(), "an exit is lost")?;
    require(witnessed.len() <= ended.len(), "an exit is invented")?;
    for (run, event) in ended.iter().zip(alloc.events("Terminated")) {
        judge_sender(run, event, stopped)?;
    }
    for (index, (run, &exit)) in ended.iter().zip(witnessed).enumerate() {
        let last = index + 1 == exits.len();
        let killed = (run.sent == Some(Signal::SIGKILL) && is_kill(exit)) || (last && by_timeout(exit));
        require(run.end == Some(exit) || killed, "an exit is wrong")?;
        require(job.batch || run.sent.is_some() || (last && stopped), "a service was signalled unasked")?;
    }

    if job.batch {
        require(exits.len() <= job.attempts + 1, "it ran more often than its attempts allow")?;
        require(!exits.iter().rev().skip(1).any(|&exit| exit == (0, 0)), "it ran again after a success")?;
        if !stopped {
            let succeeded = exits.last() == Some(&(0, 0));
            require(succeeded || exits.len() == job.attempts + 1, "it ran too seldom")?;
            require(alloc.client_status == if succeeded { "complete" } else { "failed" }, "a wrong status")?;
        }
    }
    Ok(())
}

/// A stranger must be named if its signal has ended the run, and no other may be.
fn judge_sender(run: &Run, end: &Event, is_stopped: bool) -> Result<(), &'static str> {
    let is_killed = run.sent == Some(Signal::SIGKILL) && end.exit_code == 137;
    let is_right = end.detail("sender_pid").parse().ok() == run.sender
        && end.detail("sender_signal").parse().ok() == run.sent.map(|signal| signal as i32);
    match (end.detail("cause"), end.detail("sender_command")) {
        ("stopped", "") if is_stopped => Ok(()),
        ("stopped", _) => Err("a stop is invented"),
        (_, "stranger") if is_right => Ok(()),
        (_, "" | "witness") if !is_killed && !run.has_heard => Ok(()),
        (_, "") => Err("a sender is not named"),
        _ => Err("the wrong sender is named"),
    }
}

/// Each stream's files must hold just what the runs printed, in order.
fn judge_output(node: &Node, alloc: &Alloc, runs: &[Run]) -> Result<(), &'static str> {
    for (first, stream) in [(0, "stdout"), (1, "stderr")] {
        let saved = node.log_bytes(alloc, stream);
        let mut rest = &saved[..];
        for run in runs {
            let mut number = first;
            while let Some(after) = rest.strip_prefix(&*output::chunk(&run.who, number)) {
                (rest, number) = (after, number + 2);
            }
            if number < run.printed {
                return Err("output is lost or changed");
            }
        }
        if !rest.is_empty() {
            return Err("output is repeated or invented");
        }
    }
    if alloc.events("Log Gap").is_empty() { Ok(()) } else { Err("a gap is reported where there is none") }
}

fn describe(alloc: &Alloc, runs: &[Run]) -> String {
    let Alloc { id, name, desired_status, client_status, .. } = alloc;
    let events = alloc.task_states.values().flat_map(|task| &task.events);
    let events: String = events
        .map(|it| format!("\n    {:?} {}: {} {:?}", it.time(), it.kind, it.display_message, it.details))
        .collect();
    format!("{name} {id}, desired {desired_status}, {client_status}\n  ledger: {runs:?}{events}")
}

/// What the descriptors of the agent, the supervisor and the holder lead to.
pub fn descriptors(node: &Node) -> [Vec<String>; 3] {
    [node.agent(), node.supervisor(), node.holder()].map(|process| {
        let directory = format!("/proc/{}/fd", process.pid);
        let links =
            names(&directory).into_iter().flat_map(|fd| std::fs::read_link(format!("{directory}/{fd}")));
        let mut links: Vec<_> = links.map(|link| link.display().to_string()).collect();
        // The empty mount namespace is made for the first sandbox, and kept.
        links.iter().position(|link| link.starts_with("mnt:")).map(|at| links.remove(at));
        links
    })
}

/// What remains of allocations, when all have ended.
pub fn leaks(node: &Node, engine: Option<&Engine<'_>>, idle: &[Vec<String>; 3]) -> Vec<String> {
    fn listed(what: &str, items: &[impl std::fmt::Debug]) -> Option<String> {
        (!items.is_empty()).then(|| format!("{what}: {items:?}"))
    }
    let daemons = [node.agent().pid, node.supervisor().pid, node.holder().pid];
    let staged =
        ["staging", "networks-v1"].map(|name| names(node.data_dir().join("run").join(name))).concat();
    let processes: Vec<u32> = node.pids().into_iter().filter(|pid| !daemons.contains(pid)).collect();
    let pipes = node.data_dir().join("run/pipes");
    assert!(pipes.is_dir(), "the pipes are no longer in {}", pipes.display());
    let pipes: Vec<_> = names(&pipes).into_iter().map(|alloc| (names(pipes.join(&alloc)), alloc)).collect();
    let open = descriptors(node);
    let grown: Vec<_> = open.iter().zip(idle).filter(|(now, idle)| now.len() > idle.len()).collect();
    let found = [
        listed("processes", &processes),
        listed("cgroups", &node.tasks_cgroup().groups()),
        listed("files for sandboxes, networks and containers", &staged),
        listed("containers", &engine.map(Engine::containers).unwrap_or_default()),
        listed("pipes", &pipes),
        listed("mounts", &mounts_under(&node.data_dir().join("alloc"))),
        listed("descriptors, now and when idle", &grown),
        listed("leases", &node.ports().leases),
    ];
    found.into_iter().flatten().collect()
}
