//! What this machine has to give to jobs.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use taskward_config::{Client, Ranges};
use taskward_model::job::Share;
use taskward_model::ports::{HostNetwork, Pool};
use taskward_reconciler::ports::ephemeral_ports;
use taskward_runtime::records::write_record;
use taskward_supervisor::layout::Layout;
use taskward_sys::On;

pub fn total(client: &Client, cpus: &[u16]) -> Share {
    let cores = match cpus.len() {
        0 => std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64),
        count => count as u64,
    };
    let memory = rustix::system::sysinfo();
    let memory_mb = ((u128::from(memory.totalram) * u128::from(memory.mem_unit)) >> 20) as u64;
    Share {
        cpu_mhz: client.cpu_total_compute.map_or(cores * mhz_a_core(), u64::from),
        memory_mb: client.memory_total_mb.map_or(memory_mb, u64::from),
        cores,
    }
}

pub fn mhz_a_core() -> u64 {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let top_khz = read("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq").trim().parse::<u64>().ok();
    let current_mhz = || {
        let value = read("/proc/cpuinfo")
            .lines()
            .find_map(|line| line.strip_prefix("cpu MHz")?.split(':').nth(1)?.trim().parse::<f64>().ok());
        value.map(|mhz| mhz as u64)
    };
    // Many Arm machines do not report a frequency. Operators can set `cpu_total_compute` for them.
    top_khz.map(|khz| khz / 1000).or_else(current_mhz).unwrap_or(1000)
}

/// The processors that tasks may use. `all` is empty where the host has no cpuset controller.
pub fn usable(client: &Client, all: Vec<u16>, total: Share) -> Result<Vec<u16>> {
    let known = if all.is_empty() { (0..total.cores as u16).collect() } else { all.clone() };
    let is_usable = |&cpu: &u16| {
        client.reservable_cores.as_ref().is_none_or(|cores| cores.contains(cpu))
            && !client.reserved_cores.contains(cpu)
    };
    let usable: Vec<u16> = known.iter().copied().filter(is_usable).collect();
    ensure!(
        !usable.is_empty(),
        "`reserved.cores` and `reservable_cores` leave none of the {} processors to tasks",
        known.len()
    );
    Ok(if usable == known { all } else { usable })
}

pub fn reserved(client: &Client, usable: &[u16], total: Share) -> Share {
    let cores = if usable.is_empty() { 0 } else { total.cores.saturating_sub(usable.len() as u64) };
    Share {
        cpu_mhz: u64::from(client.reserved_cpu) + cores * total.cpu_mhz / total.cores.max(1),
        memory_mb: client.reserved_memory_mb.into(),
        cores,
    }
}

/// A standalone node's id.
pub fn identity(layout: &Layout) -> Result<String> {
    let path = layout.records().join("node_id");
    if !path.exists() {
        write_record(&path, &format!("{}\n", uuid::Uuid::new_v4()))?;
    }
    Ok(std::fs::read_to_string(&path).on("read", &path)?.trim().to_owned())
}

pub fn pool(client: &Client) -> Result<Pool> {
    let addresses = addresses(client.prefers_ipv6)?;
    let interface =
        client.network_interface.clone().or_else(default_route).unwrap_or_else(|| "lo".to_owned());
    let default = addresses.iter().find(|(name, _)| *name == interface).map(|(_, address)| *address);
    ensure!(
        default.is_some() || client.network_interface.is_none(),
        "client.network_interface names {interface:?}, which does not exist or has no address"
    );
    let reserved = |own: &Ranges<u16>| {
        (1..=u16::MAX).filter(|&port| client.reserved_ports.contains(port) || own.contains(port)).collect()
    };

    let mut networks = BTreeMap::new();
    networks.insert(
        "default".to_owned(),
        HostNetwork { interface, address: default, reserved: reserved(&Ranges::default()) },
    );
    for (name, network) in &client.host_networks {
        let matches = |(interface, address): &&(String, IpAddr)| {
            network.interface.as_ref().is_none_or(|wanted| wanted == interface)
                && network.cidr.is_none_or(|cidr| cidr.contains(address))
        };
        let (interface, address) = addresses.iter().find(matches).cloned().unzip();
        if address.is_none() {
            tracing::warn!("no interface has an address in the host network {name:?}");
        }
        networks.insert(
            name.clone(),
            HostNetwork {
                interface: interface.unwrap_or_default(),
                address,
                reserved: reserved(&network.reserved_ports),
            },
        );
    }
    if let Some(overlap) = ephemeral_overlap(client) {
        tracing::warn!("{overlap}");
    }
    Ok(Pool { dynamic: client.min_dynamic_port..=client.max_dynamic_port, networks })
}

/// Each interface's addresses, the preferred family first. Link-local ones cannot be bound without their scope.
fn addresses(prefers_ipv6: bool) -> Result<Vec<(String, IpAddr)>> {
    let interfaces = nix::ifaddrs::getifaddrs().context("list the network interfaces")?;
    let mut addresses: Vec<(String, IpAddr)> = interfaces
        .filter_map(|entry| {
            let v4 = entry.address?.as_sockaddr_in().map(|address| address.ip().into());
            let v6 = entry
                .address?
                .as_sockaddr_in6()
                .map(|address| address.ip())
                .filter(|ip| !ip.is_unicast_link_local());
            // An alias is named like `eth0:1`.
            Some((entry.interface_name.split(':').next()?.to_owned(), v4.or(v6.map(IpAddr::from))?))
        })
        .collect();
    addresses.sort_by_key(|(_, address)| address.is_ipv6() != prefers_ipv6);
    Ok(addresses)
}

fn default_route() -> Option<String> {
    let routes = procfs::net::route().ok()?.into_iter().filter(|route| route.mask.is_unspecified());
    routes.min_by_key(|route| route.metrics).map(|route| route.iface)
}

/// A warning, if outgoing connections can be given ports from the dynamic range.
pub fn ephemeral_overlap(client: &Client) -> Option<String> {
    let (first, last) = ephemeral_ports()?.into_inner();
    let (min, max) = (client.min_dynamic_port, client.max_dynamic_port);
    (first <= max && min <= last).then(|| {
        format!(
            "the dynamic ports {min}-{max} overlap the kernel's ephemeral range {first}-{last}, so an outgoing connection \
             can take a leased port; change min_dynamic_port and max_dynamic_port, or net.ipv4.ip_local_port_range"
        )
    })
}
