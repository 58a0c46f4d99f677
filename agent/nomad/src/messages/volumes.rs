//! The calls with which servers manage a node's dynamic host volumes.

use std::collections::BTreeMap;

incoming! {
    /// The arguments of each of them.
    #[derive(PartialEq, serde::Serialize)]
    pub struct HostVolume {
        #[serde(rename = "ID")]
        pub id: String,
        pub name: String,
        /// Empty for a volume that was only registered.
        #[serde(rename = "PluginID")]
        pub plugin: String,
        pub namespace: String,
        pub host_path: String,
        pub requested_capacity_min_bytes: i64,
        pub requested_capacity_max_bytes: i64,
        pub parameters: BTreeMap<String, String>,
    }

    /// How Nomad's client stores one.
    pub struct Stored {
        pub host_path: String,
        pub create_req: HostVolume,
    }
}

outgoing! {
    pub struct Changed {
        pub volume_name: String,
        #[serde(rename = "VolumeID")]
        pub volume_id: String,
        pub host_path: String,
        pub capacity_bytes: i64,
    }
}
