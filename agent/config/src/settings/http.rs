//! The addresses of the HTTP port.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::expanded;
use crate::block::{Block, Setting};
use crate::error::Warnings;
use crate::join::with_port;
use crate::{Error, Http};

/// `ours` is the `taskward` block.
pub fn read(root: &mut Block, ours: &mut Block, warnings: &mut Warnings) -> Result<Http, Error> {
    let [mut ports, mut addresses, mut advertise] =
        [root.block("ports")?, root.block("addresses")?, root.block("advertise")?];
    let (own_port, bound) = (ports.port("http")?, addresses.text("http")?.or(root.text("bind_addr")?));
    let port = own_port.as_ref().map_or(Http::DEFAULT_PORT, |port| port.value);
    let advertised = advertise.text("http")?.map(|setting| host_and_port(setting, port)).transpose()?;
    for mut block in [ports, addresses, advertise] {
        block.pass_over(&["rpc", "serf"]);
        block.finish(&[], warnings);
    }
    let headers = headers(root.block("http_api_response_headers")?)?;
    let is_open = ours.boolean("open_api")?.unwrap_or(false);
    if ours.boolean("http")? == Some(false) {
        return Ok(Http { addresses: Vec::new(), ..Http::default() });
    }

    let is_configured = own_port.is_some() || bound.is_some() || advertised.is_some();
    let ips = match (bound, advertised.as_ref().map(|text| text.parse::<SocketAddr>())) {
        (Some(setting), _) => ips(setting)?,
        (None, None) => vec![Ipv4Addr::LOCALHOST.into()],
        (None, Some(Ok(address))) if address.ip().is_loopback() => vec![address.ip()],
        // Others are told to come to an address, which behind NAT is none of the machine's own.
        (None, Some(Ok(SocketAddr::V6(_)))) => vec![std::net::Ipv6Addr::UNSPECIFIED.into()],
        (None, Some(_)) => vec![Ipv4Addr::UNSPECIFIED.into()],
    };
    let addresses = ips.into_iter().map(|ip| SocketAddr::new(ip, port)).collect();
    Ok(Http { addresses, is_configured, advertised, headers, is_open })
}

fn host_and_port(setting: Setting<String>, port: u16) -> Result<String, Error> {
    let setting = expanded(setting)?;
    let problem = || {
        setting.invalid(format!("comes to {:?}, which is not a host with an optional port", setting.value))
    };
    with_port(&setting.value, port).ok_or_else(problem)
}

fn ips(setting: Setting<String>) -> Result<Vec<IpAddr>, Error> {
    let (setting, mut ips) = (expanded(setting)?, Vec::new());
    for word in setting.value.split_whitespace() {
        let ip = match word.trim_start_matches('[').trim_end_matches(']') {
            "localhost" => Ipv4Addr::LOCALHOST.into(),
            text => text
                .parse()
                .map_err(|_| setting.invalid("must be an IP address; the port goes in `ports.http`"))?,
        };
        ips.extend(Some(ip).filter(|ip| !ips.contains(ip)));
    }
    // A wildcard has the other addresses of its family, and could not be bound beside them.
    let wildcards: Vec<IpAddr> = ips.iter().copied().filter(IpAddr::is_unspecified).collect();
    ips.retain(|ip| wildcards.iter().all(|any| any == ip || any.is_ipv4() != ip.is_ipv4()));
    if ips.is_empty() { Err(setting.invalid("gives no address on this machine")) } else { Ok(ips) }
}

fn headers(block: Block) -> Result<std::collections::BTreeMap<String, String>, Error> {
    let header = |(name, setting): (String, Setting<_>)| {
        let setting = setting.text()?;
        let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        match is_name && !setting.value.contains(char::is_control) {
            true => Ok((name, setting.value)),
            false => Err(setting.invalid("is not an HTTP header")),
        }
    };
    block.into_pairs().map(header).collect()
}
