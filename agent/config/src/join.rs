//! The ways to name a cluster's servers.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use crate::Cloud;

const RPC_PORT: u16 = 4647;

/// An entry of `retry_join` that has to be looked up.
#[derive(Clone, PartialEq, Eq)]
pub enum Discovery {
    /// A program that prints addresses, and its arguments.
    Exec(Vec<String>),
    /// The settings that follow `provider=`.
    Cloud(Cloud, BTreeMap<String, String>),
}

/// Omits the arguments, which may be credentials.
impl fmt::Debug for Discovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exec(words) => write!(f, "exec={}", words.first().map_or("", String::as_str)),
            Self::Cloud(cloud, _) => write!(f, "provider={}", cloud.name()),
        }
    }
}

/// A server's host with its port. `None` if the text is no host.
pub fn server_address(text: &str) -> Option<String> {
    with_port(text, RPC_PORT)
}

pub(crate) fn with_port(text: &str, default: u16) -> Option<String> {
    if let Ok(ip) = text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
        return Some(SocketAddr::new(ip, default).to_string());
    } else if text.parse::<SocketAddr>().is_ok() {
        return Some(text.to_owned());
    }
    let (host, port) = text.split_once(':').map_or((text, Ok(default)), |(host, port)| (host, port.parse()));
    let is_name = !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    port.ok().filter(|_| is_name).map(|port| format!("{host}:{port}"))
}
