//! The HTTP port, and the node's certificates.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Http {
    /// The list is empty if no port is served.
    pub addresses: Vec<SocketAddr>,
    /// The operator named the port or an address, so a failure to bind it is fatal.
    pub is_configured: bool,
    /// `advertise.http`, with its port.
    pub advertised: Option<String>,
    /// They are added to each answer.
    pub headers: BTreeMap<String, String>,
    /// In a cluster with neither ACLs nor client certificates, anyone may use the whole API.
    pub is_open: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tls {
    pub http: bool,
    pub rpc: bool,
    pub ca_file: PathBuf,
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    pub verify_server_hostname: bool,
    pub verify_https_client: bool,
    pub only_tls13: bool,
}

impl Http {
    pub const DEFAULT_PORT: u16 = 4646;

    /// Where other machines reach the port, if they can. `own` is the node's address, which a wildcard stands for.
    pub fn reachable_at(&self, own: Option<std::net::IpAddr>) -> Option<String> {
        let reachable = |address: &SocketAddr| {
            let ip = if address.ip().is_unspecified() {
                own?
            } else {
                Some(address.ip()).filter(|ip| !ip.is_loopback())?
            };
            Some(SocketAddr::new(ip, address.port()).to_string())
        };
        self.advertised.clone().or_else(|| self.addresses.iter().find_map(reachable))
    }
}

impl Default for Http {
    fn default() -> Self {
        Self {
            addresses: vec![(Ipv4Addr::LOCALHOST, Self::DEFAULT_PORT).into()],
            is_configured: false,
            advertised: None,
            headers: BTreeMap::new(),
            is_open: false,
        }
    }
}
