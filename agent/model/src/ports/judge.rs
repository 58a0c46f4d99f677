//! Compares the leases with what the kernel shows, and names each collision.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Bind, BindOutcome, Collision, CollisionKind, Endpoint, Leases, Party, Port, Protocol, Socket, SocketState,
};
use crate::ids::{AllocId, TaskName};

/// Sockets that are open, and binds reported just before they were listed, by port number.
#[derive(Default)]
pub struct Observation {
    sockets: BTreeMap<u16, Vec<Socket>>,
    binds: BTreeMap<u16, Vec<Bind>>,
}

/// A collision, and the allocation and task to report it to.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub alloc: AllocId,
    /// `None` if the collision concerns the whole allocation.
    pub task: Option<TaskName>,
    pub collision: Collision,
}

impl Observation {
    pub fn new(mut sockets: Vec<Socket>, binds: Vec<Bind>) -> Self {
        let mut observation = Self::default();
        // A listener explains more than the connections that it accepted.
        sockets.sort_by_key(|socket| socket.state);
        for socket in sockets {
            observation.sockets.entry(socket.endpoint.port()).or_default().push(socket);
        }
        for bind in binds {
            observation.binds.entry(bind.endpoint.port()).or_default().push(bind);
        }
        observation
    }

    pub fn sockets(&self, number: u16) -> &[Socket] {
        self.sockets.get(&number).map_or(&[], Vec::as_slice)
    }

    fn binds(&self, number: u16) -> &[Bind] {
        self.binds.get(&number).map_or(&[], Vec::as_slice)
    }

    /// The port numbers that anyone but the allocation has open, on any address.
    pub fn busy(&self, alloc: AllocId) -> BTreeSet<u16> {
        let busy = self
            .sockets
            .iter()
            .filter(|(_, sockets)| sockets.iter().any(|socket| socket.holder.alloc != Some(alloc)));
        busy.map(|(&number, _)| number).collect()
    }

    /// The allocation's own sockets on the port's number.
    pub fn own(&self, alloc: AllocId, port: &Port) -> impl Iterator<Item = &Socket> {
        self.sockets(port.address.port()).iter().filter(move |socket| socket.holder.alloc == Some(alloc))
    }

    /// Others' sockets on the leased address, or in the way of what the allocation binds.
    pub fn strangers(&self, alloc: AllocId, port: &Port) -> impl Iterator<Item = &Socket> {
        self.sockets(port.address.port()).iter().filter(move |socket| {
            socket.holder.alloc != Some(alloc)
                && self.intrudes(alloc, port, socket.protocol, &socket.endpoint)
        })
    }

    /// Finds a collision that keeps a task from starting. Ports that a sibling task is using are skipped. `causes` are
    /// the collisions that ended earlier runs, which show what the task binds beyond its leased address.
    pub fn obstacle(&self, alloc: AllocId, ports: &[Port], causes: &[&Collision]) -> Option<Collision> {
        let is_cause = |socket: &&Socket| {
            causes.iter().any(|cause| {
                (cause.kind, cause.protocol, cause.address)
                    == (CollisionKind::Held, socket.protocol, socket.endpoint.address)
            })
        };
        let mut unused =
            ports.iter().filter(|port| port.is_leased() && self.own(alloc, port).next().is_none());
        let socket = unused.find_map(|port| {
            self.strangers(alloc, port)
                .next()
                .or_else(|| self.sockets(port.address.port()).iter().find(is_cause))
        });
        socket.map(|socket| held(CollisionKind::Held, socket))
    }

    /// Whether an endpoint conflicts with the lease. A task that leases one address often binds the wildcard, which
    /// counts too.
    fn intrudes(&self, alloc: AllocId, port: &Port, protocol: Protocol, endpoint: &Endpoint) -> bool {
        endpoint.overlaps(&port.endpoint()) || self.user(alloc, protocol, endpoint).is_some()
    }

    /// The allocation's process that has, or has just asked for, something that overlaps.
    fn user(&self, alloc: AllocId, protocol: Protocol, endpoint: &Endpoint) -> Option<&Party> {
        let binds = self.binds(endpoint.port()).iter().filter(|bind| bind.outcome != BindOutcome::Refused);
        let mut binds = binds.filter(|bind| {
            bind.by.alloc == Some(alloc) && bind.protocol == protocol && bind.endpoint.overlaps(endpoint)
        });
        self.holder(alloc, protocol, endpoint).or_else(|| binds.next().map(|bind| &bind.by))
    }

    fn holder(&self, alloc: AllocId, protocol: Protocol, endpoint: &Endpoint) -> Option<&Party> {
        let mut own =
            self.sockets(endpoint.port()).iter().filter(|socket| socket.holder.alloc == Some(alloc));
        own.find(|socket| socket.protocol == protocol && socket.endpoint.overlaps(endpoint))
            .map(|socket| &socket.holder)
    }

    /// Every collision on a leased port.
    pub fn verdicts(&self, leases: &Leases) -> Vec<Verdict> {
        let mut verdicts = Vec::new();
        let numbers: BTreeSet<u16> = self.sockets.keys().chain(self.binds.keys()).copied().collect();
        for number in numbers {
            for &(_, alloc) in leases.on(number) {
                for port in leases.of(alloc).iter().filter(|port| port.address.port() == number) {
                    self.judge_sockets(alloc, port, &mut verdicts);
                    self.judge_binds(alloc, port, &mut verdicts);
                }
            }
        }
        verdicts
    }

    fn judge_sockets(&self, alloc: AllocId, port: &Port, verdicts: &mut Vec<Verdict>) {
        let first = verdicts.len();
        for socket in self.strangers(alloc, port) {
            let both = self.holder(alloc, socket.protocol, &socket.endpoint).is_some();
            let collision = held(if both { CollisionKind::Shared } else { CollisionKind::Held }, socket);
            // A server's workers each hold connections, so report them only once.
            let told = socket.state == SocketState::Connected && verdicts.len() > first;
            if !told {
                let task =
                    self.user(alloc, socket.protocol, &socket.endpoint).and_then(|user| user.task.clone());
                verdicts.push(Verdict { alloc, task, collision });
            }
        }
    }

    fn judge_binds(&self, alloc: AllocId, port: &Port, verdicts: &mut Vec<Verdict>) {
        let (number, binds) = (port.address.port(), self.binds(port.address.port()));
        for bind in binds.iter().filter(|bind| bind.by.alloc != Some(alloc)) {
            let Bind { protocol, endpoint, by, .. } = bind;
            let holder = self.holder(alloc, *protocol, endpoint);
            let owner = holder.cloned().unwrap_or(Party { alloc: Some(alloc), ..Party::default() });
            let mut tell =
                |alloc, task: &Option<TaskName>, kind, holder: &Party, contender: Option<&Party>| {
                    let (holder, contender) = (holder.clone(), contender.cloned());
                    let collision =
                        Collision { kind, protocol: *protocol, address: endpoint.address, holder, contender };
                    verdicts.push(Verdict { alloc, task: task.clone(), collision });
                };
            let still_open = || {
                self.sockets(number)
                    .iter()
                    .any(|socket| socket.protocol == *protocol && socket.holder.pid == by.pid)
            };
            let succeeded = || {
                binds.iter().any(|other| {
                    other.outcome == BindOutcome::Succeeded && other.by == *by && other.protocol == *protocol
                })
            };

            match bind.outcome {
                BindOutcome::Refused if endpoint.overlaps(&port.endpoint()) => {
                    if let Some(contender) = by.alloc {
                        tell(contender, &by.task, CollisionKind::Refused, &owner, Some(by));
                    }
                    tell(alloc, &owner.task, CollisionKind::Attempted, &owner, Some(by));
                }
                BindOutcome::Attempted if holder.is_some() && !succeeded() && !still_open() => {
                    tell(alloc, &owner.task, CollisionKind::Attempted, &owner, Some(by));
                }
                // A bind whose socket is still open has already been handled as a socket.
                BindOutcome::Succeeded
                    if self.intrudes(alloc, port, *protocol, endpoint) && !still_open() =>
                {
                    tell(alloc, &None, CollisionKind::Held, by, None);
                }
                BindOutcome::Refused | BindOutcome::Attempted | BindOutcome::Succeeded => {}
            }
        }
    }
}

pub fn held(kind: CollisionKind, socket: &Socket) -> Collision {
    let Socket { protocol, endpoint, holder, .. } = socket;
    Collision {
        kind,
        protocol: *protocol,
        address: endpoint.address,
        holder: holder.clone(),
        contender: None,
    }
}
