//! The table of leases, and the choice of ports.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use super::{Port, PortKind};
use crate::ids::AllocId;
use crate::job::PortRequest;

/// The ports and networks that the node can give out.
#[derive(Clone, Debug)]
pub struct Pool {
    pub dynamic: RangeInclusive<u16>,
    /// The host networks by name, including `default`.
    pub networks: BTreeMap<String, HostNetwork>,
}

#[derive(Clone, Debug, Default)]
pub struct HostNetwork {
    pub interface: String,
    /// `None` while no interface has an address in it.
    pub address: Option<IpAddr>,
    pub reserved: BTreeSet<u16>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LeaseError {
    #[error("port {address} is leased to allocation {}", holder.short())]
    Leased { address: SocketAddr, holder: AllocId },
    #[error("this node has no host network named {0:?}")]
    UnknownNetwork(String),
    #[error("no interface had an address in the host network {0:?} when the agent started")]
    NoAddress(String),
    #[error("port {0} is among this node's reserved_ports")]
    Reserved(u16),
    #[error("every dynamic port from {} to {} is taken", .0.start(), .0.end())]
    Exhausted(RangeInclusive<u16>),
}

impl Pool {
    /// Returns the request's network, or fails if this node could never grant the request.
    pub fn admit(&self, request: &PortRequest) -> Result<&HostNetwork, LeaseError> {
        let name = &request.host_network;
        let network = self.networks.get(name).ok_or_else(|| LeaseError::UnknownNetwork(name.clone()))?;
        match request.number {
            Some(number) if network.reserved.contains(&number) => Err(LeaseError::Reserved(number)),
            _ => Ok(network),
        }
    }
}

/// Leases in one network namespace. An address and port has at most one.
#[derive(Default)]
pub struct Leases {
    by_number: BTreeMap<u16, Vec<(IpAddr, AllocId)>>,
    by_alloc: BTreeMap<AllocId, Vec<Port>>,
}

impl Leases {
    pub fn is_empty(&self) -> bool {
        self.by_number.is_empty()
    }

    pub fn on(&self, number: u16) -> &[(IpAddr, AllocId)] {
        self.by_number.get(&number).map_or(&[], Vec::as_slice)
    }

    pub fn of(&self, alloc: AllocId) -> &[Port] {
        self.by_alloc.get(&alloc).map_or(&[], Vec::as_slice)
    }

    pub fn numbers(&self) -> impl DoubleEndedIterator<Item = u16> {
        self.by_number.keys().copied()
    }

    pub fn allocs(&self) -> impl Iterator<Item = AllocId> {
        self.by_alloc.keys().copied()
    }

    /// Replaces an allocation's leases, and returns the port numbers whose holders may have changed.
    pub fn set(&mut self, alloc: AllocId, ports: Vec<Port>) -> BTreeSet<u16> {
        let mut touched = BTreeSet::new();
        for port in self.by_alloc.remove(&alloc).unwrap_or_default() {
            let number = port.address.port();
            let holders = self.by_number.entry(number).or_default();
            holders.retain(|(_, holder)| *holder != alloc);
            if holders.is_empty() {
                self.by_number.remove(&number);
            }
            touched.insert(number);
        }
        for port in ports.iter().filter(|port| port.is_leased()) {
            self.by_number.entry(port.address.port()).or_default().push((port.address.ip(), alloc));
            touched.insert(port.address.port());
        }
        if !ports.is_empty() {
            self.by_alloc.insert(alloc, ports);
        }
        touched
    }

    /// Chooses all of an allocation's ports or none, so two allocations cannot each hold half of what the other needs.
    /// The allocation keeps the ports that it has, except for dynamic ones that are `busy`.
    pub fn choose(
        &self,
        alloc: AllocId,
        requests: &[PortRequest],
        pool: &Pool,
        busy: &BTreeSet<u16>,
        random: &mut fastrand::Rng,
    ) -> Result<Vec<Port>, LeaseError> {
        let mut taken: BTreeSet<u16> = requests.iter().filter_map(|request| request.number).collect();
        let choose_one = |(index, request): (usize, &PortRequest)| {
            let held = self.of(alloc).get(index);
            if let Some(port) =
                held.filter(|port| port.kind != PortKind::Dynamic || !busy.contains(&port.address.port()))
            {
                return Ok(port.clone());
            }
            let network = pool.admit(request)?;
            let ip = network.address.ok_or_else(|| LeaseError::NoAddress(request.host_network.clone()))?;
            let (number, kind) = match request.number {
                Some(number) if request.shared => (number, PortKind::Shared),
                Some(number) => (number, PortKind::Static),
                // A dynamic port must be free on every address, since most programs bind the wildcard.
                None => {
                    let free = |number: &u16| {
                        self.on(*number).is_empty()
                            && ![&taken, busy, &network.reserved].iter().any(|set| set.contains(number))
                    };
                    let number = scan_from_random(&pool.dynamic, random).find(free);
                    (number.ok_or_else(|| LeaseError::Exhausted(pool.dynamic.clone()))?, PortKind::Dynamic)
                }
            };
            let address = SocketAddr::new(ip, number);
            self.check_free(alloc, address)?;
            taken.insert(number);
            Ok(Port { label: request.label.clone(), address, kind })
        };
        requests.iter().enumerate().map(choose_one).collect()
    }

    /// Like [`Leases::choose`], for ports that someone else has chosen.
    pub fn confirm(&self, alloc: AllocId, ports: &[Port]) -> Result<Vec<Port>, LeaseError> {
        ports
            .iter()
            .filter(|port| port.is_leased())
            .try_for_each(|port| self.check_free(alloc, port.address))?;
        Ok(ports.to_vec())
    }

    fn check_free(&self, alloc: AllocId, address: SocketAddr) -> Result<(), LeaseError> {
        let mut others =
            self.on(address.port()).iter().filter(|&&(ip, holder)| ip == address.ip() && holder != alloc);
        others.next().map_or(Ok(()), |&(_, holder)| Err(LeaseError::Leased { address, holder }))
    }
}

fn scan_from_random(
    range: &RangeInclusive<u16>,
    random: &mut fastrand::Rng,
) -> impl Iterator<Item = u16> + use<> {
    let first = if range.is_empty() { *range.start() } else { random.u16(range.clone()) };
    (first..=*range.end()).chain(*range.start()..first)
}
