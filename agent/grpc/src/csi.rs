//! Version 1 of the Container Storage Interface.

use crate::{Pairs, Time};

methods! { "csi.v1.Identity":
    PLUGIN_INFO = "GetPluginInfo"(()) -> PluginInfo;
    PLUGIN_CAPABILITIES = "GetPluginCapabilities"(()) -> Capabilities;
    PROBE = "Probe"(()) -> Probed;
}

methods! { "csi.v1.Controller":
    CONTROLLER_CAPABILITIES = "ControllerGetCapabilities"(()) -> Capabilities;
    VALIDATE = "ValidateVolumeCapabilities"(Validate) -> Validated;
    CREATE = "CreateVolume"(Create) -> Created;
    DELETE = "DeleteVolume"(Delete) -> ();
    EXPAND = "ControllerExpandVolume"(Expand) -> Expanded;
    LIST = "ListVolumes"(List) -> Volumes;
    ATTACH = "ControllerPublishVolume"(Attach) -> Attached;
    DETACH = "ControllerUnpublishVolume"(Detach) -> ();
    CREATE_SNAPSHOT = "CreateSnapshot"(CreateSnapshot) -> SnapshotEntry;
    DELETE_SNAPSHOT = "DeleteSnapshot"(Delete) -> ();
    LIST_SNAPSHOTS = "ListSnapshots"(List) -> Snapshots;
}

methods! { "csi.v1.Node":
    NODE_INFO = "NodeGetInfo"(()) -> NodeInfo;
    NODE_CAPABILITIES = "NodeGetCapabilities"(()) -> Capabilities;
    STAGE = "NodeStageVolume"(Stage) -> ();
    UNSTAGE = "NodeUnstageVolume"(Unmount) -> ();
    PUBLISH = "NodePublishVolume"(Publish) -> ();
    UNPUBLISH = "NodeUnpublishVolume"(Unmount) -> ();
    NODE_EXPAND = "NodeExpandVolume"(NodeExpand) -> Expanded;
}

impl Capabilities {
    /// Each service numbers its own capabilities.
    pub fn has(&self, number: i32) -> bool {
        self.all.iter().any(|capability| capability.kind == Some(Number { number }))
    }
}

messages! {
    /// An enum's value, in a message of its own.
    pub struct Number {
        #[prost(int32)]
        pub number: i32,
    }

    pub struct Flag {
        #[prost(bool)]
        pub value: bool,
    }

    pub struct PluginInfo {
        #[prost(string)]
        pub name: String,
        #[prost(string)]
        pub version: String,
    }

    pub struct Capabilities {
        #[prost(message, repeated)]
        pub all: Vec<Capability>,
    }

    pub struct Capability {
        #[prost(message, optional)]
        pub kind: Option<Number>,
    }

    pub struct Probed {
        /// A plugin that leaves this out is ready.
        #[prost(message, optional)]
        pub is_ready: Option<Flag>,
    }

    pub struct NodeInfo {
        #[prost(string)]
        pub id: String,
        /// Zero for no limit.
        #[prost(int64)]
        pub max_volumes: i64,
        #[prost(message, optional)]
        pub topology: Option<Topology>,
    }

    pub struct Topology {
        #[prost(btree_map = "string, string")]
        pub segments: Pairs,
    }

    /// How a volume is used. One of `block` and `mount` is set.
    pub struct Usage {
        #[prost(message, optional)]
        pub block: Option<()>,
        #[prost(message, optional)]
        pub mount: Option<Filesystem>,
        #[prost(message, optional)]
        pub access_mode: Option<Number>,
    }

    pub struct Filesystem {
        #[prost(string)]
        pub kind: String,
        #[prost(string, repeated)]
        pub flags: Vec<String>,
    }

    pub struct Capacity {
        #[prost(int64)]
        pub required_bytes: i64,
        #[prost(int64)]
        pub limit_bytes: i64,
    }

    pub struct Id {
        #[prost(string)]
        pub id: String,
    }

    /// What a new volume is a copy of. One field is set.
    pub struct Source {
        #[prost(message, optional)]
        pub snapshot: Option<Id>,
        #[prost(message, optional)]
        pub volume: Option<Id>,
    }

    pub struct Placement {
        #[prost(message, repeated)]
        pub required: Vec<Topology>,
        #[prost(message, repeated)]
        pub preferred: Vec<Topology>,
    }

    pub struct Volume {
        #[prost(int64)]
        pub capacity_bytes: i64,
        #[prost(string)]
        pub id: String,
        #[prost(btree_map = "string, string")]
        pub context: Pairs,
        #[prost(message, optional)]
        pub source: Option<Source>,
        #[prost(message, repeated)]
        pub topologies: Vec<Topology>,
    }

    pub struct Validate {
        #[prost(string)]
        pub id: String,
        #[prost(btree_map = "string, string")]
        pub context: Pairs,
        #[prost(message, repeated)]
        pub usages: Vec<Usage>,
        #[prost(btree_map = "string, string")]
        pub parameters: Pairs,
        #[prost(btree_map = "string, string")]
        pub secrets: Pairs,
    }

    pub struct Validated {
        #[prost(message, optional)]
        pub confirmed: Option<Confirmed>,
        #[prost(string)]
        pub message: String,
    }

    pub struct Confirmed {
        #[prost(message, repeated, tag = "2")]
        pub usages: Vec<Usage>,
    }

    pub struct Create {
        #[prost(string)]
        pub name: String,
        #[prost(message, optional)]
        pub capacity: Option<Capacity>,
        #[prost(message, repeated)]
        pub usages: Vec<Usage>,
        #[prost(btree_map = "string, string")]
        pub parameters: Pairs,
        #[prost(btree_map = "string, string")]
        pub secrets: Pairs,
        #[prost(message, optional)]
        pub source: Option<Source>,
        #[prost(message, optional)]
        pub placement: Option<Placement>,
    }

    pub struct Created {
        #[prost(message, optional)]
        pub volume: Option<Volume>,
    }

    pub struct Delete {
        #[prost(string)]
        pub id: String,
        #[prost(btree_map = "string, string")]
        pub secrets: Pairs,
    }

    pub struct Expand {
        #[prost(string)]
        pub id: String,
        #[prost(message, optional)]
        pub capacity: Option<Capacity>,
        #[prost(btree_map = "string, string")]
        pub secrets: Pairs,
        #[prost(message, optional)]
        pub usage: Option<Usage>,
    }

    pub struct Expanded {
        #[prost(int64)]
        pub capacity_bytes: i64,
        /// The node's plugin has yet to expand the filesystem.
        #[prost(bool)]
        pub needs_node: bool,
    }

    pub struct List {
        #[prost(int32)]
        pub max_entries: i32,
        #[prost(string)]
        pub starting_token: String,
        /// Only for snapshots.
        #[prost(btree_map = "string, string", tag = "5")]
        pub secrets: Pairs,
    }

    pub struct Volumes {
        #[prost(message, repeated)]
        pub entries: Vec<VolumeEntry>,
        #[prost(string)]
        pub next_token: String,
    }

    pub struct VolumeEntry {
        #[prost(message, optional)]
        pub volume: Option<Volume>,
        #[prost(message, optional)]
        pub status: Option<VolumeStatus>,
    }

    pub struct VolumeStatus {
        #[prost(string, repeated)]
        pub nodes: Vec<String>,
        #[prost(message, optional)]
        pub condition: Option<Condition>,
    }

    pub struct Condition {
        #[prost(bool)]
        pub is_abnormal: bool,
        #[prost(string)]
        pub message: String,
    }

    pub struct Attach {
        #[prost(string)]
        pub id: String,
        #[prost(string)]
        pub node: String,
        #[prost(message, optional)]
        pub usage: Option<Usage>,
        #[prost(bool)]
        pub read_only: bool,
        #[prost(btree_map = "string, string")]
        pub secrets: Pairs,
        #[prost(btree_map = "string, string")]
        pub context: Pairs,
    }

    pub struct Attached {
        #[prost(btree_map = "string, string")]
        pub publish_context: Pairs,
    }

    pub struct Detach {
        #[prost(string)]
        pub id: String,
        #[prost(string)]
        pub node: String,
        #[prost(btree_map = "string, string")]
        pub secrets: Pairs,
    }

    pub struct CreateSnapshot {
        #[prost(string)]
        pub volume: String,
        #[prost(string)]
        pub name: String,
        #[prost(btree_map = "string, string")]
        pub secrets: Pairs,
        #[prost(btree_map = "string, string")]
        pub parameters: Pairs,
    }

    pub struct Snapshot {
        #[prost(int64)]
        pub size_bytes: i64,
        #[prost(string)]
        pub id: String,
        #[prost(string)]
        pub volume: String,
        #[prost(message, optional)]
        pub created: Option<Time>,
        #[prost(bool)]
        pub is_ready: bool,
    }

    pub struct SnapshotEntry {
        #[prost(message, optional)]
        pub snapshot: Option<Snapshot>,
    }

    pub struct Snapshots {
        #[prost(message, repeated)]
        pub entries: Vec<SnapshotEntry>,
        #[prost(string)]
        pub next_token: String,
    }

    pub struct Stage {
        #[prost(string)]
        pub id: String,
        #[prost(btree_map = "string, string")]
        pub publish_context: Pairs,
        #[prost(string)]
        pub staging_path: String,
        #[prost(message, optional)]
        pub usage: Option<Usage>,
        #[prost(btree_map = "string, string")]
        pub secrets: Pairs,
        #[prost(btree_map = "string, string")]
        pub context: Pairs,
    }

    pub struct Publish {
        #[prost(string)]
        pub id: String,
        #[prost(btree_map = "string, string")]
        pub publish_context: Pairs,
        #[prost(string)]
        pub staging_path: String,
        #[prost(string)]
        pub target_path: String,
        #[prost(message, optional)]
        pub usage: Option<Usage>,
        #[prost(bool)]
        pub read_only: bool,
        #[prost(btree_map = "string, string")]
        pub secrets: Pairs,
        #[prost(btree_map = "string, string")]
        pub context: Pairs,
    }

    pub struct Unmount {
        #[prost(string)]
        pub id: String,
        #[prost(string)]
        pub path: String,
    }

    pub struct NodeExpand {
        #[prost(string)]
        pub id: String,
        #[prost(string)]
        pub target_path: String,
        #[prost(message, optional)]
        pub capacity: Option<Capacity>,
        #[prost(string)]
        pub staging_path: String,
        #[prost(message, optional)]
        pub usage: Option<Usage>,
    }
}
