//! CSI: what a node tells the servers of its plugins, its claims of volumes, and the servers' calls to it.

use std::collections::BTreeMap;

use super::Empty;
use crate::Time;

type Pairs = BTreeMap<String, String>;

requests! {
    Claim<'_> = "CSIVolume.Claim" -> Claimed;
    Unpublish<'_> = "CSIVolume.Unpublish" -> Empty;
}

/// Servers try another node's controller if an error holds this.
pub const RETRYABLE: &str = "CSI client error (retryable)";

impl Released<'_> {
    /// The state of a claim whose volume the node has unmounted.
    pub const UNPUBLISHING: u8 = 4;
}

outgoing! {
    pub struct Claim<'a> {
        pub namespace: &'a str,
        #[serde(rename = "VolumeID")]
        pub volume: &'a str,
        #[serde(rename = "AllocationID")]
        pub alloc: &'a str,
        #[serde(rename = "NodeID")]
        pub node: &'a str,
        /// 0 to read, and 1 to write.
        #[serde(rename = "Claim")]
        pub mode: u8,
        pub access_mode: &'a str,
        pub attachment_mode: &'a str,
    }

    pub struct Unpublish<'a> {
        pub namespace: &'a str,
        #[serde(rename = "VolumeID")]
        pub volume: &'a str,
        pub claim: Released<'a>,
    }

    pub struct Released<'a> {
        #[serde(rename = "AllocationID")]
        pub alloc: &'a str,
        #[serde(rename = "NodeID")]
        pub node: &'a str,
        pub mode: u8,
        pub state: u8,
    }

    /// One role of a plugin. One of `controller_info` and `node_info` is set.
    #[derive(Default)]
    pub struct Plugin {
        #[serde(rename = "PluginID")]
        pub id: String,
        #[serde(rename = "AllocID")]
        pub alloc: String,
        pub healthy: bool,
        pub health_description: String,
        pub update_time: Time,
        pub provider: String,
        pub provider_version: String,
        pub requires_controller_plugin: bool,
        pub requires_topologies: bool,
        /// Flags with names such as `SupportsClone`.
        pub controller_info: Option<BTreeMap<&'static str, bool>>,
        pub node_info: Option<NodeInfo>,
    }

    pub struct NodeInfo {
        #[serde(rename = "ID")]
        pub id: String,
        pub max_volumes: i64,
        pub accessible_topology: Option<Topology>,
        pub requires_node_stage_volume: bool,
        pub supports_stats: bool,
        pub supports_expand: bool,
        pub supports_condition: bool,
    }
}

incoming! {
    #[derive(PartialEq, serde::Serialize)]
    pub struct Topology {
        pub segments: Pairs,
    }

    pub struct Claimed {
        pub publish_context: Pairs,
        pub volume: Volume,
    }

    pub struct Volume {
        #[serde(rename = "ExternalID")]
        pub external_id: String,
        #[serde(rename = "PluginID")]
        pub plugin: String,
        pub mount_options: MountOptions,
        pub secrets: Pairs,
        pub context: Pairs,
    }

    pub struct MountOptions {
        #[serde(rename = "FSType", alias = "Filesystem")]
        pub fs_type: String,
        pub mount_flags: Vec<String>,
    }

    /// The arguments of all the servers' calls. Each has only some of them.
    pub struct Arguments {
        #[serde(rename = "PluginID")]
        pub plugin: String,
        /// The plugin's id for the volume in a call to a controller, and Nomad's in one to a node.
        #[serde(rename = "VolumeID", alias = "ExternalVolumeID", alias = "ExternalSourceVolumeID")]
        pub volume: String,
        #[serde(rename = "AllocID")]
        pub alloc: String,
        #[serde(rename = "ClientCSINodeID")]
        pub node: String,
        #[serde(rename = "SnapshotID", alias = "ID")]
        pub snapshot: String,
        #[serde(rename = "CloneID")]
        pub original: String,
        pub name: String,
        pub access_mode: String,
        pub attachment_mode: String,
        pub read_only: bool,
        pub mount_options: MountOptions,
        pub volume_capabilities: Vec<Modes>,
        pub volume_capability: Option<NumberedModes>,
        pub secrets: Pairs,
        pub parameters: Pairs,
        #[serde(alias = "VolumeContext")]
        pub context: Pairs,
        pub capacity_min: i64,
        pub capacity_max: i64,
        #[serde(alias = "CapacityRange")]
        pub capacity: Capacity,
        pub requested_topologies: Topologies,
        pub max_entries: i32,
        pub starting_token: String,
        pub claim: Holder,
    }

    pub struct Modes {
        pub access_mode: String,
        pub attachment_mode: String,
    }

    pub struct NumberedModes {
        /// 1 for a block device, and 2 for a filesystem.
        pub access_type: i32,
        pub access_mode: i32,
        pub mount_volume: MountOptions,
    }

    pub struct Capacity {
        pub required_bytes: i64,
        pub limit_bytes: i64,
    }

    pub struct Topologies {
        pub required: Vec<Topology>,
        pub preferred: Vec<Topology>,
    }

    pub struct Holder {
        #[serde(rename = "AllocationID")]
        pub alloc: String,
    }
}
