//! The report on ports, as the API's JSON.

use taskward_model::ids::TaskName;
use taskward_model::lifecycle::{self, Alloc, Bound};
use taskward_model::ports::judge::Observation;
use taskward_model::ports::{Party, Port, PortKind, Socket, SocketState};
use taskward_model::serving;
use taskward_operations::types::{Bind, Holder, Lease, LeaseState, Ports};
use taskward_runtime::host::Host;
use taskward_runtime::listeners::Listeners;

/// Joins what the live allocations lease, and have bound, with the sockets that are open now.
pub fn ports(host: &Host, allocs: &[Alloc], mut sockets: Vec<Socket>) -> Ports {
    for socket in &mut sockets {
        allocs
            .iter()
            .for_each(|alloc| alloc.claim_proxy(socket.endpoint.address, socket.state, &mut socket.holder));
    }
    let sockets = &sockets[..];
    let observation = Observation::new(sockets.to_vec(), Vec::new());
    let mut report = Ports { leases: Vec::new(), binds: Vec::new() };
    let mut finder = Listeners::new(host);
    for alloc in allocs {
        let leased = || alloc.state.ports.iter().filter(|port| port.is_leased());
        let listeners = leased().next().and_then(|_| finder.of(alloc.state.id)).unwrap_or_default();
        let is_unserved = |port| serving::unserved(alloc, &listeners).any(|unserved| unserved.port == port);
        report.leases.extend(leased().map(|port| lease(alloc, port, &observation, is_unserved(port))));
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

fn lease(alloc: &Alloc, port: &Port, observation: &Observation, is_unserved: bool) -> Lease {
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
            () if is_unserved => LeaseState::Unserved,
            () if !holders.is_empty() => LeaseState::Bound,
            () if alloc.group().is_some_and(|group| group.network.mode.forwards_ports()) => {
                LeaseState::Forwarded
            }
            () if binds.any(|bound| bound.endpoint.port() == port.address.port()) => LeaseState::Closed,
            () => LeaseState::NeverBound,
        },
        holders,
        conflicts,
    }
}

/// Accepted connections are omitted in favour of their listener. `sockets` must have listeners first.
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

/// The binds that BPF reported, plus open sockets that it could not see, each with whether it is open now.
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
