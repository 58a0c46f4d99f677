//! Converts from the model to the API's JSON. Only here is an exit flattened to a number.

use std::collections::BTreeMap;

use taskward_causes::{OomKill, Origin};
use taskward_model::job::{Hook, Signal, Task};
use taskward_model::lifecycle::{self, Alloc, Cause, ClientStatus, EventKind, Exit, Finding};
use taskward_model::ports::{Collision, Party, Port};
use taskward_model::time::{Span, rfc3339};
use taskward_reconciler::{JobStatus, StoredAlloc};
use taskward_runtime::host::Host;

use crate::types::{
    AllocHealth, AllocatedPort, AllocatedResources, Allocation, DesiredStatus, Event, SharedResources, State,
    TaskState,
};

pub fn allocation(host: &Host, stored: &StoredAlloc<'_>) -> Allocation {
    let &StoredAlloc { alloc, job_version, modify_index, modified: modify_time } = stored;
    let (state, client_status) = (&alloc.state, alloc.client_status());
    let node = host.node();
    let port = |port: &Port| AllocatedPort {
        label: port.label.clone(),
        value: port.address.port(),
        to: alloc.ports().find(|(_, own)| *own == port).and_then(|(request, _)| request.to).unwrap_or(0),
        host_ip: port.address.ip(),
    };
    Allocation {
        id: state.id,
        name: alloc.name(),
        namespace: state.job.namespace.clone(),
        node_id: node.fact("node.unique.id"),
        node_name: node.fact("node.unique.name"),
        job_id: state.job.id.clone(),
        job_type: alloc.job.job.kind.as_str().into(),
        job_version,
        task_group: state.group.clone(),
        previous_allocation: state.previous.map(|id| id.to_string()).unwrap_or_default(),
        allocated_resources: AllocatedResources {
            shared: SharedResources { ports: state.ports.iter().map(port).collect() },
        },
        desired_status: if state.stop.is_some() { DesiredStatus::Stop } else { DesiredStatus::Run },
        desired_description: state.stop.clone().unwrap_or_default(),
        client_status,
        client_description: client_description(alloc),
        deployment_status: Some(AllocHealth {
            healthy: state.health.is_healthy(),
            canary: alloc.is_canary(),
        })
        .filter(|it| it.healthy.is_some() || it.canary),
        task_states: state
            .tasks
            .iter()
            .map(|(name, task)| (name.clone(), task_state(task, alloc.task(name))))
            .collect(),
        create_index: state.sequence,
        modify_index,
        create_time: state.created,
        modify_time,
    }
}

pub fn client_description(alloc: &Alloc) -> String {
    match (alloc.client_status(), &alloc.state.obstacle) {
        (ClientStatus::Pending, Some(obstacle)) => format!("Waiting, because {obstacle}"),
        (ClientStatus::Pending, None) => "No task is running yet".into(),
        (ClientStatus::Running, _) => "A task is running".into(),
        (ClientStatus::Complete, _) if alloc.state.is_timed_out => {
            "allocation exceeded max_run_duration".into()
        }
        (ClientStatus::Complete, _) => "Every task has ended".into(),
        (ClientStatus::Failed, _) => "A task has failed".into(),
    }
}

pub fn job_status(status: JobStatus) -> State {
    match status {
        JobStatus::Pending => State::Pending,
        JobStatus::Running => State::Running,
        JobStatus::Dead => State::Dead,
    }
}

pub fn state(task: &lifecycle::TaskState) -> State {
    match (task.is_dead(), task.is_running()) {
        (true, _) => State::Dead,
        (_, true) => State::Running,
        _ => State::Pending,
    }
}

fn task_state(task: &lifecycle::TaskState, spec: Option<&Task>) -> TaskState {
    TaskState {
        state: state(task),
        failed: task.has_failed(),
        restarts: task.restarts,
        last_restart: task.last_restart.and_then(rfc3339),
        started_at: task.process.and_then(|process| rfc3339(process.started)),
        finished_at: task.finished.and_then(rfc3339),
        events: task.events.iter().map(event).collect(),
        waits_for_the_end: !task.has_run() && spec.is_some_and(|spec| spec.hook == Hook::Poststop),
    }
}

pub fn event(event: &lifecycle::Event) -> Event {
    let mut details = BTreeMap::new();
    let mut add = |key: &str, value: &dyn ToString| _ = details.insert(key.to_owned(), value.to_string());
    let (mut exit_code, mut signal) = (0, 0);
    match &event.kind {
        EventKind::Received
        | EventKind::Killed
        | EventKind::LeaderDead
        | EventKind::MainTasksDead
        | EventKind::Unhealthy
        | EventKind::Rejoined
        | EventKind::Notice(_)
        | EventKind::RestartSignaled => {}
        EventKind::ShutdownDelay(delay) => add("shutdown_delay", &Span(*delay)),
        EventKind::Signaling(signal) => add("task_signal", &Signal(*signal)),
        EventKind::Collected(text) | EventKind::CollectionStuck(text) => add("message", text),
        EventKind::Setup(text)
        | EventKind::LogGap(text)
        | EventKind::CheckFailing(text)
        | EventKind::DiskExceeded(text) => add("message", text),
        EventKind::OutOfMemory(kill) => describe_oom_kill(kill, &mut add),
        EventKind::SetupFailure(text) => add("setup_error", text),
        EventKind::Driver(text) => add("driver_message", text),
        EventKind::DriverFailure(text) => add("driver_error", text),
        EventKind::Started { pid } => pid.iter().for_each(|pid| add("pid", pid)),
        EventKind::Terminated { exit, likely_cause, oom_killed, findings } => {
            (exit_code, signal) = match exit {
                Exit::Code(code, _) => (i32::from(*code), 0),
                Exit::Signal(signal, _) => (128 + i32::from(*signal), *signal),
                Exit::OutOfMemory(_) => (137, 9),
                Exit::Unknown(reason) => {
                    add("unknown_reason", reason);
                    (-1, 0)
                }
            };
            add("exit_code", &exit_code);
            add("signal", &signal);
            add("oom_killed", &(*oom_killed || matches!(exit, Exit::OutOfMemory(_))));
            likely_cause.iter().for_each(|collision| add("likely_cause", collision));
            add("cause", &Cause::of(exit, findings).as_str());
            findings.iter().for_each(|finding| describe_finding(finding, &mut add));
        }
        EventKind::Restarting { reason, delay } => {
            add("restart_reason", reason);
            add("start_delay", &delay.as_nanos());
        }
        EventKind::NotRestarting(reason) => add("restart_reason", reason),
        EventKind::Killing { reason, timeout } => {
            add("kill_reason", reason);
            timeout.iter().for_each(|timeout| add("kill_timeout", &Span(*timeout)));
        }
        EventKind::SiblingFailed(sibling) => add("failed_sibling", sibling),
        EventKind::PortCollision(collision) => describe_collision(collision, &mut add),
    }
    let fails_task = event.kind.fails_task();
    if fails_task {
        add("fails_task", &true);
    }
    let (kind, display_message) = (event.kind.name().into(), event.kind.to_string());
    Event { kind, time: event.time, display_message, details, exit_code, signal, fails_task }
}

fn describe_collision(collision: &Collision, add: &mut impl FnMut(&str, &dyn ToString)) {
    add("kind", &collision.kind.as_str());
    add("port", &collision.address.port());
    add("address", &collision.address.ip());
    add("protocol", &collision.protocol);
    for (role, party) in [("holder", Some(&collision.holder)), ("contender", collision.contender.as_ref())] {
        let Some(Party { pid, command, alloc, .. }) = party else { continue };
        add(&format!("{role}_pid"), &pid.map(|pid| pid.to_string()).unwrap_or_default());
        add(&format!("{role}_command"), &command.clone().unwrap_or_default());
        alloc.iter().for_each(|alloc| add(&format!("{role}_alloc"), alloc));
    }
}

fn describe_finding(finding: &Finding, add: &mut impl FnMut(&str, &dyn ToString)) {
    match finding {
        Finding::Signalled { sent, .. } => match &sent.origin {
            Origin::Process(sender) => {
                add("sender_signal", &sent.signal);
                sender.process.pid.iter().for_each(|pid| add("sender_pid", pid));
                add("sender_command", &sender.process.command);
                add("sender_uid", &sender.uid);
                add("sender_parent_command", &sender.parent_command);
                add("sender_cgroup", &sender.cgroup);
            }
            Origin::Fault { address: Some(address), .. } => add("fault_address", &format!("{address:#x}")),
            _ => {}
        },
        Finding::FailedBind(bind, _) => {
            add("likely_cause", finding);
            add("port", &bind.address.port());
        }
        Finding::Daemonised(_) | Finding::BadProgram(_) => add("likely_cause", finding),
        Finding::TimedOut(timeout) => add("kill_timeout", &Span(*timeout)),
        Finding::Stopped | Finding::OutOfMemory(_) | Finding::HandledFault(_) => {}
    }
}

fn describe_oom_kill(kill: &OomKill, add: &mut impl FnMut(&str, &dyn ToString)) {
    if let Some(victim) = &kill.victim {
        victim.pid.iter().for_each(|pid| add("victim_pid", pid));
        add("victim_command", &victim.command);
    }
    kill.is_at_limit.iter().for_each(|&is_own| add("oom_scope", &if is_own { "task" } else { "host" }));
    add("memory_limit_bytes", &kill.limit_bytes.unwrap_or(0));
    kill.peak_bytes.iter().for_each(|peak| add("memory_peak_bytes", peak));
}
