//! Whether the agent joins a cluster, and how.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::{absolute, literal};
use crate::block::{Block, Setting};
use crate::error::Warnings;
use crate::{Cluster, Drain, Error, Mode};

const RPC_PORT: u16 = 4647;

pub fn read(
    root: &mut Block,
    client: &mut Block,
    auto_join: bool,
    warnings: &mut Warnings,
) -> Result<Mode, Error> {
    let mut lists = client.lists("servers")?;
    let mut joins = client.blocks("server_join")?;
    for join in &mut joins {
        lists.extend(join.value.lists("retry_join")?);
    }
    let mut servers = Vec::new();
    for Setting { name, place, value } in lists {
        for value in value {
            servers.push(server(Setting { name: name.clone(), place: place.clone(), value })?);
        }
    }

    let enabled = client.switched_on("enabled")?;
    match joins.first() {
        Some(join) if servers.is_empty() => {
            return Err(join.invalid("names no server; list them in `retry_join`"));
        }
        None if servers.is_empty() && !(auto_join && enabled.is_some()) => return Ok(Mode::Standalone),
        _ => {}
    }
    joins
        .into_iter()
        .for_each(|join| join.value.finish(&["retry_interval", "retry_max", "start_join"], warnings));
    let alloc_dir = client.text("alloc_dir")?;
    alloc_dir
        .iter()
        .for_each(|setting| setting.warn(warnings, "has no effect; allocations are in `<data_dir>/alloc`"));
    Ok(Mode::Cluster(Cluster {
        servers,
        state_dir: client.text("state_dir")?.map(absolute).transpose()?,
        nomad_alloc_dir: alloc_dir.map(|setting| setting.value.into()),
        disable_remote_exec: client.switched_on("disable_remote_exec")?.is_some(),
        default_ineligible: client.switched_on("default_ineligible")?.is_some(),
        drain: drain(root, client, warnings)?,
        ..Cluster::default()
    }))
}

fn server(setting: Setting<String>) -> Result<String, Error> {
    let setting = literal(setting)?;
    let text = setting.value.trim();
    if text.contains("provider=") {
        return Err(setting.refused("cloud auto-join is not supported; list the servers' names or addresses"));
    } else if let Ok(ip) = text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
        return Ok(SocketAddr::new(ip, RPC_PORT).to_string());
    } else if text.parse::<SocketAddr>().is_ok() {
        return Ok(text.to_owned());
    }
    let (host, port) = text.split_once(':').map_or((text, Ok(RPC_PORT)), |(host, port)| (host, port.parse()));
    let is_name = !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    match port {
        Ok(port) if is_name => Ok(format!("{host}:{port}")),
        _ => Err(setting.invalid(format!("holds {text:?}, which is not a host with an optional port"))),
    }
}

fn drain(root: &mut Block, client: &mut Block, warnings: &mut Warnings) -> Result<Option<Drain>, Error> {
    let mut leaves = |key| root.switched_on(key).map(|setting| setting.is_some());
    let (on_interrupt, on_terminate) = (leaves("leave_on_interrupt")?, leaves("leave_on_terminate")?);
    let blocks = client.blocks("drain_on_shutdown")?;
    let Some(first) = blocks.first() else { return Ok(None) };
    if !on_interrupt && !on_terminate {
        first.warn(warnings, "has no effect without `leave_on_interrupt` or `leave_on_terminate`");
    }

    let (mut deadline, mut force, mut ignore_system_jobs) = (Duration::from_hours(1), false, false);
    for Setting { value: mut block, .. } in blocks {
        deadline = block.duration("deadline")?.unwrap_or(deadline);
        force = block.boolean("force")?.unwrap_or(force);
        ignore_system_jobs = block.boolean("ignore_system_jobs")?.unwrap_or(ignore_system_jobs);
        block.finish(&[], warnings);
    }

    Ok(Some(Drain { on_interrupt, on_terminate, deadline, force, ignore_system_jobs }))
}
