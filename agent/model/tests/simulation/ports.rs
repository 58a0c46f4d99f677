//! The port desk: real leases, and one scan at a time of imagined sockets.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use taskward_model::ids::AllocId;
use taskward_model::lifecycle::{Input, Obstacle};
use taskward_model::ports::{
    Collision, CollisionKind, HostNetwork, LeaseError, Leases, Party, Pool, Port, PortKind, Protocol,
};

use crate::agent::Done;
use crate::jobs;
use crate::sim::{Event, Sim};

const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

#[derive(Debug, Default)]
pub struct Questions {
    /// With whether their dynamic ports may be chosen again.
    claims: BTreeMap<AllocId, bool>,
    pub inspections: BTreeSet<AllocId>,
}

#[derive(Default)]
pub struct PortDesk {
    pub leases: Leases,
    pub waiting: Questions,
    scanning: bool,
}

pub fn collision(kind: CollisionKind, port: u16) -> Collision {
    let address = SocketAddr::new(ADDRESS, port);
    Collision { kind, protocol: Protocol::Tcp, address, holder: Party::default(), contender: None }
}

/// So few ports that each is soon given out again.
fn pool() -> Pool {
    let network = HostNetwork { address: Some(ADDRESS), ..HostNetwork::default() };
    Pool { dynamic: 20_000..=20_004, networks: [("default".to_owned(), network)].into() }
}

impl Sim {
    pub fn choose_ports(&mut self, id: AllocId, movable: bool, busy: &BTreeSet<u16>) {
        let (alloc, leases) = (&self.agent.allocs[&id].alloc, &mut self.agent.ports.leases);
        if alloc.has_ended() {
            return;
        }
        let obstacle =
            match leases.choose(id, &jobs::group(&alloc.job.job).ports, &pool(), busy, &mut self.random) {
                Ok(ports) => {
                    if ports != leases.of(id) {
                        leases.set(id, ports.clone());
                        self.step(id, Input::Leased(ports));
                        self.entry(id).ports_batch = self.agent.store.last_sent + 1;
                    }
                    self.agent.ports.waiting.claims.insert(id, movable);
                    return;
                }
                Err(LeaseError::Leased { address, holder }) if self.alloc(holder).is_stopping() => {
                    Obstacle::Stopping { port: address.port(), holder }
                }
                Err(LeaseError::Leased { address, .. }) => {
                    Obstacle::Taken(collision(CollisionKind::Leased, address.port()))
                }
                Err(other) => Obstacle::Unavailable(other.to_string()),
            };
        self.step(id, Input::PortsChecked(Some(obstacle)));
    }

    pub fn tend_ports(&mut self) {
        let desk = &mut self.agent.ports;
        if desk.scanning || (desk.waiting.claims.is_empty() && desk.waiting.inspections.is_empty()) {
            return;
        }
        let questions = std::mem::take(&mut desk.waiting);
        if questions.claims.keys().chain(&questions.inspections).all(|id| desk.leases.of(*id).is_empty()) {
            return self.on_scanned(questions);
        }
        desk.scanning = true;
        // The lifecycle may not count on an answer.
        let questions = if self.unlucky() { Questions::default() } else { questions };
        let delay = self.latency(30);
        self.after(delay, Event::Done(Done::Scanned(questions)));
    }

    pub fn on_scanned(&mut self, questions: Questions) {
        self.agent.ports.scanning = false;
        for (id, movable) in questions.claims {
            let taken = self.agent.ports.leases.of(id).first().cloned().filter(|_| self.unlucky());
            match taken {
                Some(Port { kind: PortKind::Dynamic, address, .. })
                    if movable && self.alloc(id).ports_are_movable() =>
                {
                    self.choose_ports(id, movable, &[address.port()].into());
                }
                _ => {
                    let held = taken.map(|port| collision(CollisionKind::Held, port.address.port()));
                    self.step(id, Input::PortsChecked(held.map(Obstacle::Taken)));
                }
            }
        }
        questions.inspections.into_iter().for_each(|id| self.step(id, Input::Inspected));
    }
}
