//! The `client` block.

use std::collections::BTreeMap;
use std::path::Path;

use super::{absolute, expanded, lacking, option_list};
use crate::block::{Block, Setting};
use crate::error::Warnings;
use crate::{Bridge, Client, Cloud, Error, HostNetwork, HostVolume, Ranges};

pub fn read(mut block: Block, mut options: Block, warnings: &mut Warnings) -> Result<Client, Error> {
    let mut client = Client::default();
    client.node_class = block.string("node_class")?.unwrap_or(client.node_class);
    client.node_pool = block.text("node_pool")?.map(node_pool).transpose()?.unwrap_or(client.node_pool);
    client.network_interface = interface(&mut block, "network_interface")?;
    client.prefers_ipv6 = match block.text("preferred_address_family")? {
        Some(family) if !["ipv4", "ipv6"].contains(&&*family.value) => {
            return Err(family.invalid("must be \"ipv4\" or \"ipv6\""));
        }
        family => family.is_some_and(|family| family.value == "ipv6"),
    };
    client.alloc_dir = block.text("alloc_dir")?.map(absolute).transpose()?;
    client.has_nomad_services = block.boolean("nomad_service_discovery")?.unwrap_or(true);
    client.disk_total_mb = block.count("disk_total_mb")?;
    client.reservable_cores = block.text("reservable_cores")?.map(cores).transpose()?;
    client.max_kill_timeout = block.duration("max_kill_timeout")?.unwrap_or(client.max_kill_timeout);
    client.meta = block.pairs("meta")?;

    client.cpu_total_compute = block.count("cpu_total_compute")?;
    client.memory_total_mb = block.count("memory_total_mb")?;
    collection(&mut block, &mut client)?;
    dynamic_ports(&mut block, &mut client)?;
    let mut reserved = block.block("reserved")?;
    client.reserved_ports = reserved_ports(&mut reserved)?;
    client.reserved_cpu = reserved.count("cpu")?.unwrap_or(client.reserved_cpu);
    client.reserved_memory_mb = reserved.count("memory")?.unwrap_or(client.reserved_memory_mb);
    client.reserved_disk_mb = reserved.count("disk")?.unwrap_or(client.reserved_disk_mb);
    client.reserved_cores = reserved.text("cores")?.map(cores).transpose()?.unwrap_or_default();
    reserved.finish(&[], warnings);
    for (name, network) in block.labelled("host_network")? {
        client.host_networks.insert(name, host_network(network.value, warnings)?);
    }

    for (name, volume) in block.labelled("host_volume")? {
        client.host_volumes.insert(name, host_volume(volume, warnings)?);
    }
    bridge(&mut block, &mut client.bridge)?;
    let chroot_env =
        block.block("chroot_env")?.into_pairs().map(|(source, target)| match source.starts_with('/') {
            true => Ok((source.into(), Path::new("/").join(target.text()?.value))),
            false => Err(target.invalid("must be an absolute path")),
        });
    client.chroot_env = Some(chroot_env.collect::<Result<BTreeMap<_, _>, _>>()?)
        .filter(|given| !given.is_empty())
        .unwrap_or(client.chroot_env);

    for (list, names) in [
        (&mut client.env_denylist, &["env.denylist", "env.blacklist"][..]),
        (&mut client.user_denylist, &["user.denylist", "user.blacklist"]),
        (&mut client.user_checked_drivers, &["user.checked_drivers"]),
    ] {
        if let Some(given) = option_list(&mut options, names)? {
            *list = given;
        }
    }
    client.clouds = clouds(&mut options)?;
    options.finish(lacking::OPTIONS, warnings);

    if let Some(parent) = block.text("cgroup_parent")? {
        parent.warn(warnings, "has no effect; set `taskward.cgroup_parent` instead");
    }
    lacking::finish_client(block, warnings);
    Ok(client)
}

fn cores(setting: Setting<String>) -> Result<Ranges<u16>, Error> {
    setting
        .value
        .parse()
        .map_err(|error| setting.invalid(format!("must list processors, like \"0-1,4\": {error}")))
}

/// The fingerprints that the lists can name are many, but only those of clouds call out of the machine.
fn clouds(options: &mut Block) -> Result<Vec<Cloud>, Error> {
    let allowed =
        option_list(options, &["fingerprint.allowlist", "fingerprint.whitelist"])?.unwrap_or_default();
    let denied =
        option_list(options, &["fingerprint.denylist", "fingerprint.blacklist"])?.unwrap_or_default();
    let is_on = |cloud: &Cloud| {
        let name = format!("env_{}", cloud.name());
        (allowed.is_empty() || allowed.contains(&name)) && !denied.contains(&name)
    };
    Ok(Cloud::ALL.into_iter().filter(is_on).collect())
}

fn node_pool(setting: Setting<String>) -> Result<String, Error> {
    let name = &setting.value;
    if name.len() > 128 || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_') {
        return Err(setting.invalid("must be at most 128 letters, digits, `-` and `_`"));
    }
    if name == "all" {
        return Err(
            setting.invalid("cannot be \"all\", which in a job means every pool; choose another name")
        );
    }
    Ok(setting.value)
}

fn collection(block: &mut Block, client: &mut Client) -> Result<(), Error> {
    client.gc_max_allocs = block.count("gc_max_allocs")?.unwrap_or(client.gc_max_allocs);
    client.gc_disk_usage_threshold =
        block.percentage("gc_disk_usage_threshold")?.unwrap_or(client.gc_disk_usage_threshold);
    client.gc_inode_usage_threshold =
        block.percentage("gc_inode_usage_threshold")?.unwrap_or(client.gc_inode_usage_threshold);
    client.gc_interval = block.period("gc_interval")?.unwrap_or(client.gc_interval);
    client.gc_parallel_destroys = block.count("gc_parallel_destroys")?.unwrap_or(client.gc_parallel_destroys);
    Ok(())
}

fn dynamic_ports(block: &mut Block, client: &mut Client) -> Result<(), Error> {
    let (min, max) = (block.port("min_dynamic_port")?, block.port("max_dynamic_port")?);
    let low = min.as_ref().map_or(client.min_dynamic_port, |port| port.value);
    let high = max.as_ref().map_or(client.max_dynamic_port, |port| port.value);
    if let Some(setting) = min.or(max).filter(|_| low > high) {
        return Err(setting.invalid(format!(
            "leaves no dynamic ports: min_dynamic_port ({low}) is above max_dynamic_port ({high})"
        )));
    }
    (client.min_dynamic_port, client.max_dynamic_port) = (low, high);
    Ok(())
}

fn reserved_ports(block: &mut Block) -> Result<Ranges<u16>, Error> {
    let Some(setting) = block.text("reserved_ports")? else { return Ok(Ranges::default()) };
    match setting.value.parse::<Ranges<u16>>() {
        Ok(ports) if ports.contains(0) => Err(setting.invalid("must list ports from 1 to 65535")),
        Ok(ports) => Ok(ports),
        Err(error) => Err(setting.invalid(format!("must list ports from 1 to 65535: {error}"))),
    }
}

fn interface(block: &mut Block, key: &'static str) -> Result<Option<String>, Error> {
    Ok(block.text(key)?.map(expanded).transpose()?.map(|setting| setting.value))
}

fn host_network(mut block: Block, warnings: &mut Warnings) -> Result<HostNetwork, Error> {
    let cidr = |setting| {
        let setting = expanded(setting)?;
        let network = setting.value.parse().map(|network: ipnet::IpNet| network.trunc());
        network.map_err(|_| setting.invalid("must be a network such as \"10.0.0.0/8\""))
    };
    let network = HostNetwork {
        cidr: block.text("cidr")?.map(cidr).transpose()?,
        interface: interface(&mut block, "interface")?,
        reserved_ports: reserved_ports(&mut block)?,
    };
    // With `cidr` misspelt, a private network would match public addresses too.
    block.finish_strictly(&[], warnings)?;
    Ok(network)
}

fn host_volume(mut volume: Setting<Block>, warnings: &mut Warnings) -> Result<HostVolume, Error> {
    let path = volume
        .value
        .text("path")?
        .map(absolute)
        .transpose()?
        .ok_or_else(|| volume.invalid("needs a `path`"))?;
    let read_only = volume.value.boolean("read_only")?.unwrap_or(false);
    volume.value.finish_strictly(&[], warnings)?;
    Ok(HostVolume { path, read_only })
}

fn bridge(block: &mut Block, bridge: &mut Bridge) -> Result<(), Error> {
    if let Some(path) = block.string("cni_path")? {
        bridge.cni_path = std::env::split_paths(&path).collect();
    }
    if let Some(name) = block.text("bridge_network_name")? {
        if name.value.len() > 15
            || name.value.contains(|c: char| !c.is_ascii_graphic() || matches!(c, '/' | ':'))
        {
            return Err(name.invalid("must be an interface's name, of at most 15 characters"));
        }
        bridge.name = name.value;
    }
    if let Some(subnet) = block.text("bridge_network_subnet")? {
        let parsed = subnet.value.parse::<ipnet::Ipv4Net>();
        bridge.subnet =
            parsed.map_err(|_| subnet.invalid("must be an IPv4 network such as \"172.26.64.0/20\""))?.trunc();
    }
    if let Some(subnet) = block.text("bridge_network_subnet_ipv6")? {
        let parsed = subnet.value.parse().map(|network: ipnet::Ipv6Net| network.trunc());
        bridge.subnet_ipv6 = Some(
            parsed.map_err(|_| subnet.invalid("must be an IPv6 network such as \"fd00:a110:c8::/64\""))?,
        );
    }
    if let Some(directory) = block.string("cni_config_dir")? {
        bridge.cni_config_dir = directory.into();
    }
    bridge.hairpin = block.switched_on("bridge_network_hairpin_mode")?.is_some();
    Ok(())
}
