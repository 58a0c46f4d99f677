//! What the servers are told of the node. What is left out keeps away the jobs that need it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use taskward_model::environment;
use taskward_model::ports::{Endpoint, HostNetwork, Protocol};
use taskward_nomad::Time;
use taskward_nomad::messages::node::{
    Address, Cpu, Disk, Driver, Memory, Network, Node, NodeNetwork, Reserved, Resources,
};
use tokio::sync::watch;
use tokio::time::timeout;

use super::{Member, aside};
use crate::daemon::{self, Host};
use crate::{clock, ports};

/// How often the host's sockets are listed.
const POLL: Duration = Duration::from_secs(2);
/// Jobs cannot ask for bandwidth any more, but a network must have some.
const MEGABITS: u32 = 1000;

pub struct Fingerprint<'a> {
    member: &'a Member,
    facts: watch::Receiver<Arc<environment::Node>>,
    /// Whether the driver is healthy, and since when.
    health: (bool, Time),
}

impl<'a> Fingerprint<'a> {
    pub fn new(member: &'a Member) -> Self {
        Self { member, facts: member.host.node.subscribe(), health: (true, Time(clock::now().wall)) }
    }

    /// Waits until it may have changed.
    pub async fn next(&mut self) -> Result<Node> {
        let _ = timeout(POLL, self.facts.changed()).await;
        self.take().await
    }

    pub async fn take(&mut self) -> Result<Node> {
        // Reserving a port that servers count as an allocation's closes the node to all placements.
        // One may end or arrive during the scan, so we ask on both sides of it.
        let mut assigned = self.assigned_ports().await;
        let (sockets, ephemeral) = aside(|| (ports::unconnected(), daemon::ephemeral_ports())).await?;
        assigned.append(&mut self.assigned_ports().await);

        let host = &self.member.host;
        // A resolver's sockets come and go, and each change would be a write to the whole cluster.
        let is_fleeting = |socket: &ports::Listed| {
            socket.protocol == Protocol::Udp
                && ephemeral.as_ref().is_some_and(|range| range.contains(&socket.endpoint.port()))
        };
        let lasting = sockets.unwrap_or_default().into_iter().filter(|socket| !is_fleeting(socket));
        let held: Vec<Endpoint> = lasting.map(|socket| socket.endpoint).collect();

        let is_healthy = !self.member.ask(|reconciler| reconciler.is_store_failing()).await;
        if is_healthy != self.health.0 {
            self.health = (is_healthy, Time(clock::now().wall));
        }
        let node = Arc::clone(&self.facts.borrow_and_update());
        let family = |prefix: &str| {
            node.facts
                .iter()
                .filter_map(|(name, value)| Some((name.strip_prefix(prefix)?.into(), value.clone())))
                .collect()
        };
        let client = &host.config.client;
        Ok(Node {
            id: self.member.identity.node_id.clone(),
            secret_id: self.member.identity.secret.clone(),
            name: node.fact("node.unique.name"),
            datacenter: node.fact("node.datacenter"),
            node_class: node.fact("node.class"),
            node_pool: node.fact("node.pool"),
            attributes: family("attr."),
            meta: family("meta."),
            drivers: [("raw_exec".into(), self.driver())].into(),
            node_resources: resources(host, &held, &assigned),
            reserved_resources: Reserved {
                cpu: Cpu { cpu_shares: client.reserved_cpu.into(), ..Cpu::default() },
                memory: Memory { megabytes: client.reserved_memory_mb.into() },
                disk: Disk { megabytes: client.reserved_disk_mb.into() },
            },
        })
    }

    async fn assigned_ports(&self) -> BTreeSet<u16> {
        let ports = self.member.ask(|reconciler| {
            let assignments = reconciler.unsettled().filter_map(|alloc| alloc.state.assignment.as_ref());
            assignments.flat_map(|assignment| &assignment.ports).map(|port| port.address.port()).collect()
        });
        ports.await
    }

    fn driver(&self) -> Driver {
        let (detected, (healthy, update_time)) = (self.member.host.config.raw_exec.enabled, self.health);
        let description = match (detected, healthy) {
            (false, _) => "disabled",
            (true, false) => "Taskward's store cannot be written",
            (true, true) => "Healthy",
        };
        Driver { detected, healthy: detected && healthy, health_description: description.into(), update_time }
    }
}

fn resources(host: &Host, held: &[Endpoint], assigned: &BTreeSet<u16>) -> Resources {
    let addressed =
        || host.pool.networks.iter().filter_map(|(name, network)| Some((name, network, network.address?)));
    let reserved = |network: &HostNetwork, ip| {
        // Most programs bind the wildcard, so a dynamic port must be free on every address.
        let is_in_the_way = |endpoint: &&Endpoint| {
            let own = Endpoint { address: SocketAddr::new(ip, endpoint.port()), dual_stack: false };
            host.pool.dynamic.contains(&endpoint.port()) || endpoint.overlaps(&own)
        };
        let held = held.iter().filter(is_in_the_way).map(Endpoint::port);
        ranges(held.chain(network.reserved.iter().copied()).filter(|port| !assigned.contains(port)).collect())
    };
    let node_network = |(name, network, ip): (&String, &HostNetwork, IpAddr)| NodeNetwork {
        mode: "host",
        device: network.interface.clone(),
        addresses: vec![Address {
            family: if ip.is_ipv4() { "ipv4" } else { "ipv6" },
            alias: name.clone(),
            address: ip.to_string(),
            reserved_ports: reserved(network, ip),
        }],
    };
    let network = |(_, network, ip): (_, &HostNetwork, IpAddr)| Network {
        mode: "host",
        device: network.interface.clone(),
        cidr: format!("{ip}/{}", if ip.is_ipv4() { 32 } else { 128 }),
        ip: ip.to_string(),
        megabits: MEGABITS,
    };
    Resources {
        cpu: Cpu {
            cpu_shares: host.total.cpu_mhz,
            total_cpu_cores: host.total.cores,
            reservable_cpu_cores: (0..host.total.cores).collect(),
        },
        memory: Memory { megabytes: host.total.memory_mb },
        disk: Disk { megabytes: host.disk_mb },
        min_dynamic_port: *host.pool.dynamic.start(),
        max_dynamic_port: *host.pool.dynamic.end(),
        networks: addressed().filter(|(name, ..)| *name == "default").map(network).collect(),
        node_networks: addressed().map(node_network).collect(),
    }
}

/// Such as `22,8000-8002`.
fn ranges(ports: BTreeSet<u16>) -> String {
    let ports: Vec<u16> = ports.into_iter().collect();
    let runs = ports.chunk_by(|low, high| high - low == 1).filter_map(|run| match run {
        [first, .., last] => Some(format!("{first}-{last}")),
        _ => run.first().map(u16::to_string),
    });
    runs.collect::<Vec<_>>().join(",")
}
