//! Where a group's network namespace is, and its address. The network hook makes both.

use std::net::IpAddr;
use std::path::PathBuf;

use serde_json::Value;
use taskward_model::ids::AllocId;
use taskward_supervisor::layout::Layout;

use crate::records::read_record;

/// The name, in a task's hook state, of an address that its driver gave to that task alone.
pub const TASK_ADDRESS: &str = "address";

pub fn directory(layout: &Layout, alloc: AllocId) -> PathBuf {
    layout.networks().join(alloc.to_string())
}

pub fn namespace(layout: &Layout, alloc: AllocId) -> PathBuf {
    directory(layout, alloc).join("namespace")
}

/// The group's address on the bridge, once it has one.
pub fn address(layout: &Layout, alloc: AllocId) -> Option<IpAddr> {
    let record: Value = read_record(&directory(layout, alloc).join("record")).ok()?;
    address_in(&record["result"])
}

/// The first address in a CNI plugin's result.
pub fn address_in(result: &Value) -> Option<IpAddr> {
    let (address, _prefix) = result["ips"][0]["address"].as_str()?.split_once('/')?;
    address.parse().ok()
}
