//! Where a group's network namespace is, and its address. The network hook makes both.

use std::fs::File;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::PathBuf;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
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

/// Runs the work in a network namespace, on a thread of its own. Returns `None` if it cannot be entered.
pub fn enter<T: Send>(namespace: &File, work: impl FnOnce() -> T + Send) -> Option<T> {
    let inside = || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).ok().map(|()| work())
    };
    std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, inside).ok()?.join().ok()?)
}
