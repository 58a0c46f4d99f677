//! Compares where an allocation's tasks listen with where they are expected to.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use crate::ids::TaskName;
use crate::lifecycle::Alloc;
use crate::ports::{Endpoint, Port, Protocol};

/// A message lists at most this many addresses.
const MAX_LISTED: usize = 5;

/// A listening TCP socket, or a UDP one that is not connected.
#[derive(Clone, Debug, PartialEq)]
pub struct Listener {
    pub task: TaskName,
    pub protocol: Protocol,
    pub endpoint: Endpoint,
    /// It is in a network namespace of its group or container, to which the host's ports are forwarded.
    pub is_isolated: bool,
}

/// A lease whose port number a task listens on, but at an address that the lease's traffic does not reach.
pub struct Unserved<'a> {
    pub port: &'a Port,
    pub listeners: Vec<&'a Listener>,
}

impl Listener {
    /// The port number at which traffic for this address of the host's would arrive.
    fn arrival(&self, alloc: &Alloc, address: SocketAddr) -> u16 {
        let forwarded = alloc.ports().find(|(_, port)| self.is_isolated && port.address == address);
        let mapped = |label| alloc.task(&self.task)?.driver.mapped_port(label);
        forwarded.and_then(|(request, port)| mapped(&port.label).or(request.to)).unwrap_or(address.port())
    }

    fn serves(&self, alloc: &Alloc, address: SocketAddr) -> bool {
        match self.is_isolated {
            true => {
                self.endpoint.port() == self.arrival(alloc, address)
                    && !self.endpoint.address.ip().is_loopback()
            }
            false => self.endpoint.overlaps(&Endpoint { address, dual_stack: false }),
        }
    }
}

pub fn unserved<'a>(alloc: &'a Alloc, listeners: &'a [Listener]) -> impl Iterator<Item = Unserved<'a>> {
    alloc.state.ports.iter().filter_map(move |port| {
        let near: Vec<_> =
            listeners.iter().filter(|it| it.endpoint.port() == it.arrival(alloc, port.address)).collect();
        let is_unserved =
            !near.is_empty() && !near.iter().any(|listener| listener.serves(alloc, port.address));
        is_unserved.then_some(Unserved { port, listeners: near })
    })
}

impl std::fmt::Display for Unserved<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Port { label, address, .. }, listeners) = (self.port, list(&self.listeners));
        write!(
            f,
            "its port {label:?} is leased at {address}, which is not served: the task listens only on {listeners}"
        )
    }
}

/// Says why nothing answers a check at this address. Returns `None` if something does listen there.
pub fn missed_check(alloc: &Alloc, asked: SocketAddr, listeners: &[Listener]) -> Option<String> {
    let listeners: Vec<_> = listeners.iter().filter(|listener| listener.protocol == Protocol::Tcp).collect();
    if listeners.iter().any(|listener| listener.serves(alloc, asked)) {
        return None;
    }
    let arrival =
        listeners.iter().map(|listener| listener.arrival(alloc, asked)).find(|&port| port != asked.port());
    let route = arrival.map(|port| format!(", which is forwarded to its port {port}")).unwrap_or_default();
    let places = if listeners.is_empty() { "no TCP port".into() } else { list(&listeners) };
    Some(format!("the check asks {asked}{route}, but the task listens on {places}"))
}

fn list(listeners: &[&Listener]) -> String {
    let is_v6_only =
        |it: &Endpoint| it.address.is_ipv6() && it.address.ip().is_unspecified() && !it.dual_stack;
    let addresses: BTreeSet<_> =
        listeners.iter().map(|it| (it.endpoint.address, is_v6_only(&it.endpoint))).collect();
    let show = |(address, is_v6_only): &(SocketAddr, bool)| {
        format!("{address}{}", if *is_v6_only { " (IPv6 only)" } else { "" })
    };
    let shown: Vec<_> = addresses.iter().take(MAX_LISTED).map(show).collect();
    let more = addresses.len().checked_sub(MAX_LISTED + 1).map(|rest| format!(" and {} more", rest + 1));
    let inside =
        if listeners.iter().all(|listener| listener.is_isolated) { " in its own network" } else { "" };
    format!("{}{}{inside}", shown.join(", "), more.unwrap_or_default())
}
