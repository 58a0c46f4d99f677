//! Finds the servers that the configuration does not name: with a program, in a cloud, or through Consul.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use serde::Deserialize;
use taskward_config::{Discovery, server_address};
use taskward_hooks::cloud;
use taskward_hooks::web::Api;
use taskward_runtime::blocking::{self, aside};

use crate::Member;

const PROGRAM_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CatalogEntry {
    /// The address of the server's Consul node, which is used if `service_address` is empty.
    address: String,
    service_address: String,
    service_port: u16,
    service_tags: Option<Vec<String>>,
}

impl CatalogEntry {
    fn host_and_port(&self) -> String {
        let host = if self.service_address.is_empty() { &self.address } else { &self.service_address };
        match host.contains(':') {
            true => format!("[{host}]:{}", self.service_port),
            false => format!("{host}:{}", self.service_port),
        }
    }
}

pub async fn find(member: &Member) -> Vec<String> {
    let config = &member.host.config;
    let Some(cluster) = config.cluster() else { return Vec::new() };
    let or_warn = |way: String, found: Result<Vec<String>>| {
        found
            .inspect_err(|error| tracing::warn!("find the servers through {way}: {error:#}"))
            .unwrap_or_default()
    };
    if cluster.servers.is_empty() && cluster.discoveries.is_empty() {
        return or_warn(
            "Consul".into(),
            in_consul(&member.operations.hooks.clients.consul, &config.consul.server_service).await,
        );
    }
    let found = join_all(cluster.discoveries.iter().map(look_up)).await;
    cluster
        .discoveries
        .iter()
        .zip(found)
        .flat_map(|(way, found)| or_warn(format!("`{way:?}`"), found))
        .collect()
}

async fn look_up(discovery: &Discovery) -> Result<Vec<String>> {
    let words = match discovery.clone() {
        Discovery::Cloud(cloud, settings) => Box::pin(cloud::discover(cloud, &settings)).await?,
        Discovery::Exec(words) => aside(move || run(&words)).await??,
    };
    let addresses: Vec<_> = words.iter().filter_map(|word| server_address(word)).collect();
    ensure!(!addresses.is_empty(), "it names no server");
    Ok(addresses)
}

fn run(words: &[String]) -> Result<Vec<String>> {
    let [program, arguments @ ..] = words else { return Ok(Vec::new()) };
    let (status, output) =
        blocking::run(Command::new(program).args(arguments).stderr(Stdio::null()), b"", PROGRAM_TIMEOUT)?;
    ensure!(status.success(), "it ended with {status}");
    Ok(String::from_utf8_lossy(&output).split_whitespace().map(str::to_owned).collect())
}

/// The servers that advertise themselves in Consul's own datacenter.
async fn in_consul(consul: &Api, name: &str) -> Result<Vec<String>> {
    let found: Vec<CatalogEntry> = consul.get(format!("catalog/service/{name}")).await?.unwrap_or_default();
    let is_rpc = |server: &&CatalogEntry| server.service_tags.iter().flatten().any(|tag| tag == "rpc");
    let addresses: Vec<_> = found.iter().filter(is_rpc).map(CatalogEntry::host_and_port).collect();
    ensure!(!addresses.is_empty(), "it has no service {name:?} with the tag \"rpc\"");
    Ok(addresses)
}
