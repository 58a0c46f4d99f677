//! A node's registration, heartbeats and drain.

use std::collections::BTreeMap;

use super::Empty;
use crate::Time;

requests! {
    Register<'_> = "Node.Register" -> Pulse;
    Heartbeat<'_> = "Node.UpdateStatus" -> Pulse;
    Drain<'_> = "Node.UpdateDrain" -> Empty;
    Read<'_> = "Node.GetNode" -> Found;
}

outgoing! {
    /// Registers a node. Registering again is also how a node's details are changed.
    pub struct Register<'a> {
        pub node: &'a Node,
    }

    pub struct Heartbeat<'a> {
        #[serde(rename = "NodeID")]
        pub node_id: &'a str,
        pub status: &'a str,
    }

    pub struct Read<'a> {
        #[serde(rename = "NodeID")]
        pub node_id: &'a str,
    }

    pub struct Drain<'a> {
        #[serde(rename = "NodeID")]
        pub node_id: &'a str,
        pub drain_strategy: DrainStrategy,
        pub meta: BTreeMap<&'a str, &'a str>,
    }

    pub struct DrainStrategy {
        /// Negative to stop everything at once, and zero for none.
        pub deadline: i64,
        pub ignore_system_jobs: bool,
    }

    pub struct Node {
        #[serde(rename = "ID")]
        pub id: String,
        #[serde(rename = "SecretID")]
        pub secret_id: String,
        pub name: String,
        pub datacenter: String,
        pub node_class: String,
        pub node_pool: String,
        #[serde(rename = "HTTPAddr")]
        pub http_address: String,
        #[serde(rename = "TLSEnabled")]
        pub tls_enabled: bool,
        /// Zero for no limit.
        pub node_max_allocs: u32,
        #[serde(rename = "GCVolumesOnNodeGC")]
        pub forgets_volumes: bool,
        /// Servers take this only from a node that is new to them.
        pub scheduling_eligibility: String,
        pub attributes: BTreeMap<String, String>,
        pub meta: BTreeMap<String, String>,
        pub drivers: BTreeMap<String, Driver>,
        pub host_volumes: BTreeMap<String, HostVolume>,
        pub host_networks: BTreeMap<String, HostNetwork>,
        /// The node's names in other systems, such as Consul.
        pub links: BTreeMap<&'static str, String>,
        #[serde(rename = "CSIControllerPlugins")]
        pub csi_controllers: BTreeMap<String, super::csi::Plugin>,
        #[serde(rename = "CSINodePlugins")]
        pub csi_nodes: BTreeMap<String, super::csi::Plugin>,
        pub node_resources: Resources,
        pub reserved_resources: Reserved,
    }

    pub struct HostNetwork {
        pub name: String,
        #[serde(rename = "CIDR")]
        pub cidr: String,
        pub interface: String,
        pub reserved_ports: String,
    }

    pub struct HostVolume {
        pub name: String,
        pub path: String,
        pub read_only: bool,
        /// Empty for a volume of the configuration.
        #[serde(rename = "ID")]
        pub id: String,
    }

    pub struct Driver {
        pub detected: bool,
        pub healthy: bool,
        pub health_description: String,
        pub update_time: Time,
    }

    pub struct Resources {
        /// The old form of the CPU resources, which every release understands. Schedulers panic without it.
        pub cpu: Cpu,
        pub memory: Memory,
        pub disk: Disk,
        pub min_dynamic_port: u16,
        pub max_dynamic_port: u16,
        pub networks: Vec<Network>,
        pub node_networks: Vec<NodeNetwork>,
    }

    #[derive(Default)]
    pub struct Cpu {
        pub cpu_shares: u64,
        pub total_cpu_cores: u64,
        pub reservable_cpu_cores: Vec<u64>,
    }

    pub struct Memory {
        #[serde(rename = "MemoryMB")]
        pub megabytes: u64,
    }

    pub struct Disk {
        #[serde(rename = "DiskMB")]
        pub megabytes: u64,
    }

    pub struct Network {
        pub mode: String,
        pub device: String,
        #[serde(rename = "CIDR")]
        pub cidr: String,
        #[serde(rename = "IP")]
        pub ip: String,
        #[serde(rename = "MBits")]
        pub megabits: u32,
    }

    pub struct NodeNetwork {
        pub mode: String,
        pub device: String,
        pub addresses: Vec<Address>,
    }

    pub struct Address {
        pub family: &'static str,
        /// The host network's name.
        pub alias: String,
        pub address: String,
        pub reserved_ports: String,
    }

    pub struct Reserved {
        pub cpu: Cpu,
        pub memory: Memory,
        pub disk: Disk,
    }
}

incoming! {
    pub struct Pulse {
        #[serde(rename = "HeartbeatTTL")]
        pub heartbeat_ttl: u64,
        pub servers: Vec<Server>,
        pub scheduling_eligibility: String,
        /// A new token for the node, from Nomad 1.11.
        pub signed_identity: Option<String>,
    }

    pub struct Server {
        #[serde(rename = "RPCAdvertiseAddr")]
        pub address: String,
    }

    pub struct Found {
        pub node: Standing,
    }

    pub struct Standing {
        pub drain_strategy: Option<Empty>,
        pub name: String,
        pub status: String,
        #[serde(rename = "HTTPAddr")]
        pub http_address: String,
        #[serde(rename = "TLSEnabled")]
        pub tls_enabled: bool,
    }
}
