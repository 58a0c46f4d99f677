//! Where a group's network namespace is, and its address. The network hook makes both.

use std::fs::File;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::PathBuf;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::Deserialize;
use serde_json::Value;
use taskward_model::ids::AllocId;
use taskward_model::job::Dns;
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

/// What the last CNI plugin answered for the group, once it has a network.
fn result(layout: &Layout, alloc: AllocId) -> Value {
    read_record::<Value>(&directory(layout, alloc).join("record"))
        .unwrap_or_default()
        .get("result")
        .cloned()
        .unwrap_or_default()
}

/// The group's own address, once it has one.
pub fn address(layout: &Layout, alloc: AllocId) -> Option<IpAddr> {
    address_in(&result(layout, alloc))
}

pub fn ipv6_address(layout: &Layout, alloc: AllocId) -> Option<IpAddr> {
    addresses_in(&result(layout, alloc)).find(IpAddr::is_ipv6)
}

/// The resolvers that the group's network names, if it does.
pub fn dns(layout: &Layout, alloc: AllocId) -> Option<Dns> {
    let dns = &result(layout, alloc)["dns"];
    let [servers, searches, options] =
        ["nameservers", "search", "options"].map(|key| Vec::deserialize(&dns[key]).unwrap_or_default());
    Some(Dns { servers, searches, options }).filter(|dns| !dns.servers.is_empty())
}

/// The first IPv4 address in a CNI plugin's result, or else its first.
pub fn address_in(result: &Value) -> Option<IpAddr> {
    addresses_in(result).min_by_key(IpAddr::is_ipv6)
}

fn addresses_in(result: &Value) -> impl Iterator<Item = IpAddr> {
    // Before version 0.3 of the specification, a result had one address of each family.
    let listed = result["ips"].as_array().into_iter().flatten().map(|ip| &ip["address"]);
    let written = listed.chain([&result["ip4"]["ip"], &result["ip6"]["ip"]]);
    written.filter_map(|text| text.as_str()?.split_once('/')?.0.parse().ok())
}

/// Runs the work in a network namespace, on a thread of its own. Returns `None` if it cannot be entered.
pub fn enter<T: Send>(namespace: &File, work: impl FnOnce() -> T + Send) -> Option<T> {
    let inside = || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).ok().map(|()| work())
    };
    std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, inside).ok()?.join().ok()?)
}
