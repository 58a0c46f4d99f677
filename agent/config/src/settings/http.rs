//! The address that serves metrics and health.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::literal;
use crate::Error;
use crate::block::{Block, Setting};
use crate::config::DEFAULT_HTTP;
use crate::error::Warnings;

/// The address, and whether the operator chose any part of it.
pub fn read(
    root: &mut Block,
    serve: bool,
    warnings: &mut Warnings,
) -> Result<(Option<SocketAddr>, bool), Error> {
    let mut ports = root.block("ports")?;
    let port = ports.port("http")?;
    ports.finish(&["rpc", "serf"], warnings);

    let mut addresses = root.block("addresses")?;
    let address = addresses.text("http")?.or(root.text("bind_addr")?);
    addresses.finish(&["rpc", "serf"], warnings);

    if !serve {
        return Ok((None, false));
    }
    let configured = port.is_some() || address.is_some();
    let ip = address.map(|address| ip(address, warnings)).transpose()?.unwrap_or(DEFAULT_HTTP.ip());
    Ok((Some(SocketAddr::new(ip, port.map_or(DEFAULT_HTTP.port(), |port| port.value))), configured))
}

fn ip(setting: Setting<String>, warnings: &mut Warnings) -> Result<IpAddr, Error> {
    let setting = literal(setting)?;
    let mut addresses = setting.value.split_whitespace();
    let first = addresses.next().unwrap_or_default();
    let ip = match first.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(first) {
        "localhost" => Ipv4Addr::LOCALHOST.into(),
        text => text
            .parse()
            .map_err(|_| setting.invalid("must be an IP address; the port goes in `ports.http`"))?,
    };
    if addresses.next().is_some() {
        setting.warn(warnings, &format!("names several addresses, and only {ip} is served"));
    }
    Ok(ip)
}
