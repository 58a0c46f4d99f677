//! What the servers are told about the node. They do not place jobs that need something that is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use taskward_model::environment;
use taskward_model::ports::{Endpoint, HostNetwork, Protocol};
use taskward_nomad::Time;
use taskward_nomad::messages::node;
use taskward_nomad::messages::node::{
    Address, Cpu, Disk, Driver, HostVolume, Memory, Network, Node, NodeNetwork, Reserved, Resources,
};
use taskward_reconciler::ports;
use taskward_runtime::blocking::aside;
use taskward_runtime::host::Host;
use taskward_runtime::{clock, driver, socket_diag};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::Member;

/// How often the host's sockets are listed.
const POLL: Duration = Duration::from_secs(2);
/// Jobs cannot ask for bandwidth any more, but a network must have some.
const MEGABITS: u32 = 1000;

/// Gives the drivers, Consul and the cloud a moment to answer. Servers stop a system job on a node that seems to have
/// lost what the job needs.
pub async fn settle(member: &Member) {
    const LONGEST: Duration = Duration::from_secs(3);
    let operations = &member.operations;
    let is_pending = || {
        !*operations.hooks.is_fingerprinted.borrow()
            || operations.hooks.csi.plugins.is_pending()
            || operations
                .drivers
                .all()
                .iter()
                .any(|driver| driver.fingerprint() == driver::Fingerprint::Pending)
    };
    let _ = timeout(LONGEST, async {
        while is_pending() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

pub struct Fingerprint<'a> {
    member: &'a Member,
    facts: watch::Receiver<Arc<environment::Node>>,
    /// Each driver's problem, if it has one, and the time of the last change.
    health: BTreeMap<String, (Option<String>, Time)>,
}

impl<'a> Fingerprint<'a> {
    pub fn new(member: &'a Member) -> Self {
        Self { member, facts: member.host.node.subscribe(), health: BTreeMap::new() }
    }

    /// Waits until the fingerprint may have changed, and returns it.
    pub async fn next(&mut self) -> Result<Node> {
        let _ = timeout(POLL, self.facts.changed()).await;
        self.take().await
    }

    pub async fn take(&mut self) -> Result<Node> {
        // Reserving a port that servers count as an allocation's closes the node to all placements. An allocation may
        // end or arrive during the scan, so we list their ports both before and after.
        let mut assigned = self.assigned_ports();
        let (sockets, ephemeral) = aside(|| (socket_diag::unconnected(), ports::ephemeral_ports())).await?;
        assigned.append(&mut self.assigned_ports());

        let member = self.member;
        let host = &member.host;
        // A resolver's sockets come and go, and each change would be a write to the whole cluster.
        let is_short_lived = |socket: &socket_diag::Listed| {
            socket.protocol == Protocol::Udp
                && ephemeral.as_ref().is_some_and(|range| range.contains(&socket.endpoint.port()))
        };
        let lasting = sockets.unwrap_or_default().into_iter().filter(|socket| !is_short_lived(socket));
        let held: Vec<Endpoint> = lasting.map(|socket| socket.endpoint).collect();

        let has_room = member.reconciler().has_room_to_store();
        let node = Arc::clone(&self.facts.borrow_and_update());
        let drivers =
            member.operations.drivers.all().iter().map(|driver| self.driver(&**driver, has_room)).collect();
        let volume = |name: &String, path: &Path, read_only, id: &str| {
            (
                name.clone(),
                HostVolume {
                    name: name.clone(),
                    path: path.to_string_lossy().into(),
                    read_only,
                    id: id.into(),
                },
            )
        };
        let configured = host.reloadable.borrow().host_volumes.clone();
        let configured = configured.iter().map(|(name, it)| volume(name, &it.path, it.read_only, ""));
        let host_volumes = configured
            .chain(host.volumes.borrow().iter().map(|(name, it)| volume(name, &it.path, false, &it.id)))
            .collect();
        let networks = &member.operations.hooks.networks;
        let modes = networks
            .plugins
            .iter()
            .map(|_| "bridge".to_owned())
            .chain(networks.custom.keys().map(|name| format!("cni/{name}")));
        let family = |prefix: &str| {
            node.facts
                .iter()
                .filter_map(|(name, value)| Some((name.strip_prefix(prefix)?.into(), value.clone())))
                .collect()
        };
        let (client, [csi_controllers, csi_nodes]) =
            (&host.config.client, member.operations.hooks.csi.plugins.reports());
        Ok(Node {
            id: self.member.identity.node_id.clone(),
            secret_id: self.member.identity.secret.clone(),
            name: node.fact("node.unique.name"),
            datacenter: node.fact("node.datacenter"),
            node_class: node.fact("node.class"),
            node_pool: node.fact("node.pool"),
            scheduling_eligibility: match host.config.cluster() {
                Some(cluster) if cluster.default_ineligible => "ineligible".into(),
                _ => "eligible".into(),
            },
            attributes: family("attr."),
            meta: family("meta."),
            drivers,
            host_volumes,
            host_networks: client.host_networks.iter().map(host_network).collect(),
            links: links(&node),
            csi_controllers,
            csi_nodes,
            http_address: host.http_address().unwrap_or_default(),
            tls_enabled: host.config.https().is_some(),
            node_max_allocs: host.config.cluster().and_then(|cluster| cluster.max_allocs).unwrap_or(0),
            forgets_volumes: host.config.cluster().is_some_and(|cluster| cluster.forgets_volumes),
            node_resources: resources(host, &modes.collect::<Vec<_>>(), &held, &assigned),
            reserved_resources: Reserved {
                cpu: Cpu {
                    cpu_shares: host.resources.total.cpu_mhz - host.resources.capacity.cpu_mhz,
                    ..Cpu::default()
                },
                memory: Memory { megabytes: client.reserved_memory_mb.into() },
                disk: Disk { megabytes: client.reserved_disk_mb.into() },
            },
        })
    }

    fn assigned_ports(&self) -> BTreeSet<u16> {
        let reconciler = self.member.reconciler();
        let assignments = reconciler.unsettled().filter_map(|alloc| alloc.state.assignment.as_ref());
        assignments.flat_map(|assignment| &assignment.ports).map(|port| port.address.port()).collect()
    }

    /// With no room in the store every driver is unhealthy, which keeps new work away from the node.
    fn driver(&mut self, driver: &dyn driver::Driver, has_room: bool) -> (String, Driver) {
        let name = driver.name();
        let (detected, problem) = match driver.fingerprint() {
            driver::Fingerprint::Undetected(cause) => (false, Some(cause)),
            driver::Fingerprint::Pending => (false, Some("it has not answered yet".into())),
            driver::Fingerprint::Unhealthy(cause) => (true, Some(cause)),
            driver::Fingerprint::Healthy => {
                (true, (!has_room).then(|| "Taskward's store cannot be written".into()))
            }
        };
        let since =
            self.health.entry(name.into()).or_insert_with(|| (problem.clone(), Time(clock::now().wall)));
        if since.0 != problem {
            *since = (problem.clone(), Time(clock::now().wall));
        }
        let (healthy, health_description) = (problem.is_none(), problem.unwrap_or_else(|| "Healthy".into()));
        (name.to_string(), Driver { detected, healthy, health_description, update_time: since.1 })
    }
}

fn host_network((name, network): (&String, &taskward_config::HostNetwork)) -> (String, node::HostNetwork) {
    let described = node::HostNetwork {
        name: name.clone(),
        cidr: network.cidr.map(|cidr| cidr.to_string()).unwrap_or_default(),
        interface: network.interface.clone().unwrap_or_default(),
        reserved_ports: ranges(
            (1..=u16::MAX).filter(|&port| network.reserved_ports.contains(port)).collect(),
        ),
    };
    (name.clone(), described)
}

fn links(node: &environment::Node) -> BTreeMap<&'static str, String> {
    let all: [(_, &[&str]); 4] = [
        ("consul", &["consul.datacenter", "unique.consul.name"]),
        ("aws.ec2", &["platform.aws.placement.availability-zone", "unique.platform.aws.instance-id"]),
        ("azure", &["unique.platform.azure.id"]),
        ("gce", &["unique.platform.gce.id"]),
    ];
    let parts = |names: &[&str]| {
        names.iter().map(|name| node.facts.get(&format!("attr.{name}")).cloned()).collect::<Option<Vec<_>>>()
    };
    all.into_iter().filter_map(|(system, names)| Some((system, parts(names)?.join(".")))).collect()
}

fn resources(host: &Host, modes: &[String], held: &[Endpoint], assigned: &BTreeSet<u16>) -> Resources {
    let addressed = || {
        host.resources
            .pool
            .networks
            .iter()
            .filter_map(|(name, network)| Some((name, network, network.address?)))
    };
    let reserved = |network: &HostNetwork, ip| {
        // Most programs bind the wildcard, so a dynamic port must be free on every address.
        let is_in_the_way = |endpoint: &&Endpoint| {
            let own = Endpoint { address: SocketAddr::new(ip, endpoint.port()), dual_stack: false };
            host.resources.pool.dynamic.contains(&endpoint.port()) || endpoint.overlaps(&own)
        };
        let held = held.iter().filter(is_in_the_way).map(Endpoint::port);
        ranges(held.chain(network.reserved.iter().copied()).filter(|port| !assigned.contains(port)).collect())
    };
    let node_network = |(name, network, ip): (&String, &HostNetwork, IpAddr)| NodeNetwork {
        mode: "host".into(),
        device: network.interface.clone(),
        addresses: vec![Address {
            family: if ip.is_ipv4() { "ipv4" } else { "ipv6" },
            alias: name.clone(),
            address: ip.to_string(),
            reserved_ports: reserved(network, ip),
        }],
    };
    let network = |(_, network, ip): (_, &HostNetwork, IpAddr)| Network {
        mode: "host".into(),
        device: network.interface.clone(),
        cidr: format!("{ip}/{}", if ip.is_ipv4() { 32 } else { 128 }),
        ip: ip.to_string(),
        megabits: MEGABITS,
    };

    Resources {
        cpu: Cpu {
            cpu_shares: host.resources.total.cpu_mhz,
            total_cpu_cores: host.resources.total.cores,
            reservable_cpu_cores: if host.resources.cpus.is_empty() {
                (0..host.resources.total.cores).collect()
            } else {
                host.resources.cpus.iter().map(|&core| core.into()).collect()
            },
        },
        memory: Memory { megabytes: host.resources.total.memory_mb },
        disk: Disk { megabytes: host.resources.disk_mb },
        min_dynamic_port: *host.resources.pool.dynamic.start(),
        max_dynamic_port: *host.resources.pool.dynamic.end(),
        networks: addressed()
            .filter(|(name, ..)| *name == "default")
            .map(network)
            .chain(modes.iter().cloned().map(|mode| Network {
                mode,
                device: String::new(),
                cidr: String::new(),
                ip: String::new(),
                megabits: 0,
            }))
            .collect(),
        node_networks: addressed()
            .map(node_network)
            .chain(modes.iter().cloned().map(|mode| NodeNetwork {
                device: if mode == "bridge" { host.config.client.bridge.name.clone() } else { String::new() },
                mode,
                addresses: Vec::new(),
            }))
            .collect(),
    }
}

/// Formats ports as ranges, such as `22,8000-8002`.
fn ranges(ports: BTreeSet<u16>) -> String {
    let ports: Vec<u16> = ports.into_iter().collect();
    let runs = ports.chunk_by(|low, high| high - low == 1).filter_map(|run| match run {
        [first, .., last] => Some(format!("{first}-{last}")),
        _ => run.first().map(u16::to_string),
    });
    runs.collect::<Vec<_>>().join(",")
}
