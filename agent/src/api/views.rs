//! From the model to the API's JSON. Only here is an exit flattened to a number.

use std::collections::BTreeMap;

use taskward_model::ids::TaskName;
use taskward_model::job::{Hook, NetworkMode, Signal, Task};
use taskward_model::lifecycle::{self, Alloc, Bound, ClientStatus, EventKind, Exit};
use taskward_model::ports::judge::Observation;
use taskward_model::ports::{Collision, Party, Port, PortKind, Socket, SocketState};
use taskward_model::time::{Span, Wall};

use super::types::{
    AllocHealth, AllocatedPort, AllocatedResources, Allocation, Bind, DesiredStatus, Event, Holder, Lease,
    LeaseState, Ports, SharedResources, State, TaskState,
};
use crate::daemon::Host;

pub fn allocation(
    host: &Host,
    alloc: &Alloc,
    job_version: u64,
    modify_index: u64,
    modify_time: Wall,
) -> Allocation {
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
        deployment_status: state.health.is_healthy().map(|healthy| AllocHealth { healthy }),
        task_states: state
            .tasks
            .iter()
            .map(|(name, task)| {
                (name.clone(), task_state(task, alloc.group().and_then(|group| group.tasks.get(name))))
            })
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
        (ClientStatus::Complete, _) => "Every task has ended".into(),
        (ClientStatus::Failed, _) => "A task has failed".into(),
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
    let rfc3339 = |time: Wall| Some(jiff::Timestamp::from_nanosecond(time.into()).ok()?.to_string());
    TaskState {
        state: state(task),
        failed: task.has_failed(),
        restarts: task.restarts,
        last_restart: task.last_restart.and_then(rfc3339),
        started_at: task.process.and_then(|process| rfc3339(process.started)),
        finished_at: task.finished.and_then(rfc3339),
        events: task.events.iter().map(event).collect(),
        waits_for_the_end: task.run == 0 && spec.is_some_and(|spec| spec.hook == Hook::Poststop),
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
        EventKind::Setup(text) | EventKind::LogGap(text) => add("message", text),
        EventKind::SetupFailure(text) => add("setup_error", text),
        EventKind::Driver(text) => add("driver_message", text),
        EventKind::DriverFailure(text) => add("driver_error", text),
        EventKind::Started { pid } => add("pid", pid),
        EventKind::Terminated { exit, likely_cause, oom_killed } => {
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

/// Joins what the live allocations lease, and have bound, with the sockets that are open now.
pub fn ports(allocs: &[Alloc], mut sockets: Vec<Socket>) -> Ports {
    for socket in &mut sockets {
        allocs
            .iter()
            .for_each(|alloc| alloc.claim_proxy(socket.endpoint.address, socket.state, &mut socket.holder));
    }
    let sockets = &sockets[..];
    let observation = Observation::new(sockets.to_vec(), Vec::new());
    let mut report = Ports { leases: Vec::new(), binds: Vec::new() };
    for alloc in allocs {
        let leased = || alloc.state.ports.iter().filter(|port| port.is_leased());
        report.leases.extend(leased().map(|port| lease(alloc, port, &observation)));
        for (name, task) in &alloc.state.tasks {
            report.binds.extend(binds(alloc, name, task, sockets).into_iter().map(|(bound, open)| Bind {
                protocol: bound.protocol,
                address: bound.endpoint.address.ip(),
                port: bound.endpoint.port(),
                alloc_id: alloc.state.id,
                alloc_name: alloc.name(),
                task: name.clone(),
                pid: bound.pid,
                leased: leased().any(|port| port.address.port() == bound.endpoint.port()),
                open,
            }));
        }
    }
    report.leases.sort_by_key(|lease| (lease.port, lease.address));
    report.binds.sort_by_key(|bind| (bind.port, bind.protocol, bind.address));
    report
}

fn lease(alloc: &Alloc, port: &Port, observation: &Observation) -> Lease {
    let id = alloc.state.id;
    let (holders, conflicts) = (holders(observation.own(id, port)), holders(observation.strangers(id, port)));
    let mut binds = alloc.state.tasks.values().flat_map(|task| &task.binds);
    Lease {
        address: port.address.ip(),
        port: port.address.port(),
        label: port.label.clone(),
        dynamic: port.kind == PortKind::Dynamic,
        alloc_id: id,
        alloc_name: alloc.name(),
        job_id: alloc.state.job.id.clone(),
        state: match () {
            () if !conflicts.is_empty() => LeaseState::Conflict,
            () if !holders.is_empty() => LeaseState::Bound,
            () if alloc.group().is_some_and(|group| group.network.mode == NetworkMode::Bridge) => {
                LeaseState::Forwarded
            }
            () if binds.any(|bound| bound.endpoint.port() == port.address.port()) => LeaseState::Closed,
            () => LeaseState::NeverBound,
        },
        holders,
        conflicts,
    }
}

/// A listener stands for the connections that it accepted. `sockets` has listeners first.
fn holders<'a>(sockets: impl Iterator<Item = &'a Socket>) -> Vec<Holder> {
    let mut holders: Vec<Holder> = Vec::new();
    for Socket { protocol, endpoint, state, holder } in sockets {
        if *state != SocketState::Connected || !holders.iter().any(|known| known.protocol == *protocol) {
            let Party { pid, command, alloc: alloc_id, task } = holder.clone();
            let (address, port) = (endpoint.address.ip(), endpoint.port());
            holders.push(Holder {
                protocol: *protocol,
                address,
                port,
                state: *state,
                pid,
                command,
                alloc_id,
                task,
            });
        }
    }
    holders
}

/// What the hooks reported, and open sockets that they could not see, each with whether it is open.
fn binds(
    alloc: &Alloc,
    name: &TaskName,
    task: &lifecycle::TaskState,
    sockets: &[Socket],
) -> Vec<(Bound, bool)> {
    let mut binds: Vec<(Bound, bool)> = task.binds.iter().map(|bound| (bound.clone(), false)).collect();
    let own = |socket: &&Socket| {
        socket.holder.alloc == Some(alloc.state.id) && socket.holder.task.as_ref() == Some(name)
    };
    for socket in sockets.iter().filter(own) {
        let same = |bound: &Bound| {
            (bound.protocol, bound.endpoint.address) == (socket.protocol, socket.endpoint.address)
        };
        match binds.iter_mut().find(|(bound, _)| same(bound)) {
            Some((_, open)) => *open = true,
            None if socket.state == SocketState::Connected => {}
            None => binds.push((
                Bound { protocol: socket.protocol, endpoint: socket.endpoint, pid: socket.holder.pid },
                true,
            )),
        }
    }
    binds
}
