//! The node's attributes that describe Consul and Vault. Servers place the jobs that need them by these.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Url;
use serde_json::Value;
use taskward_config::Consul;
use taskward_runtime::host::Host;
use tokio::net::TcpStream;
use tokio::time::sleep;

use crate::clients::Clients;
use crate::web::Api;

const POLL: Duration = Duration::from_mins(1);
const RETRY: Duration = Duration::from_secs(5);

type Attributes = Vec<(&'static str, Option<String>)>;

pub async fn run(host: &Host, clients: &Clients) {
    // Nomad looks for Consul at its usual address, but most nodes that stand alone have none.
    let is_expected = host.config.cluster().is_some() || host.config.consul != Consul::default();
    let vault = async {
        if let Some(api) = &clients.vault {
            publish(host, "Vault", true, || vault(api)).await;
        }
    };
    tokio::join!(publish(host, "Consul", is_expected, || consul(host, &clients.consul, is_expected)), vault);
}

/// No attribute is withdrawn, or a restart of Consul or Vault would make the servers stop system jobs.
async fn publish<F: Future<Output = Result<Attributes>>>(
    host: &Host,
    name: &str,
    is_expected: bool,
    ask: impl Fn() -> F,
) {
    let mut last_cause = String::new();
    loop {
        match ask().await {
            Ok(attributes) => {
                let facts =
                    attributes.into_iter().filter_map(|(name, value)| Some((format!("attr.{name}"), value?)));
                let news: Vec<_> =
                    facts.filter(|(name, value)| host.node().facts.get(name) != Some(value)).collect();
                if !news.is_empty() {
                    host.node.send_modify(|node| Arc::make_mut(node).facts.extend(news));
                }
                last_cause.clear();
            }
            Err(error) => {
                let cause = format!("{error:#}");
                if std::mem::replace(&mut last_cause, cause.clone()) != cause && is_expected {
                    tracing::warn!(
                        "{name} could not be fingerprinted, so jobs that need it may not be placed here: {cause}"
                    );
                }
            }
        }
        sleep(if is_expected && !last_cause.is_empty() { RETRY } else { POLL }).await;
    }
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned).or_else(|| (!value.is_null()).then(|| value.to_string()))
}

async fn consul(host: &Host, api: &Api, is_expected: bool) -> Result<Attributes> {
    let url = Url::parse(&api.endpoint.url)?;
    if !is_expected {
        // A bare connection spares a node without Consul the memory of an HTTP client.
        TcpStream::connect((url.host_str().unwrap_or_default(), url.port().unwrap_or_default())).await?;
    }
    let agent: Value = api.get("agent/self").await?.unwrap_or_default();
    let (config, details) = (&agent["Config"], &agent["DebugConfig"]);
    let version = text(&config["Version"]).context("its answer names no version")?;
    let is_enterprise = version.contains("+ent") || version.contains("+pro");
    let grpc = Some(&details["GRPCTLSPort"]).filter(|port| url.scheme() == "https" && !port.is_null());
    Ok(vec![
        ("consul.version", host.config.taskward.consul_version.clone().or(Some(version))),
        ("consul.revision", text(&config["Revision"])),
        ("consul.datacenter", text(&config["Datacenter"])),
        ("consul.server", text(&config["Server"])),
        ("consul.sku", Some(if is_enterprise { "ent" } else { "oss" }.into())),
        ("consul.ft.namespaces", Some(is_enterprise.to_string())),
        ("consul.partition", text(&config["Partition"]).or(is_enterprise.then(|| "default".into()))),
        ("consul.segment", text(&agent["Member"]["Tags"]["segment"])),
        ("consul.connect", text(&details["ConnectEnabled"])),
        ("consul.grpc", text(grpc.unwrap_or(&details["GRPCPort"]))),
        ("consul.dns.port", text(&details["DNSPort"])),
        ("unique.consul.dns.addr", dns_address(host, details)),
        ("unique.consul.name", text(&config["NodeName"])),
    ]
    .into_iter()
    .map(|(name, value)| (name, value.filter(|value| !value.is_empty())))
    .collect())
}

/// Where a task with a network of its own can reach Consul's DNS.
fn dns_address(host: &Host, details: &Value) -> Option<String> {
    let listed = details["DNSAddrs"]
        .as_array()?
        .iter()
        .filter_map(|it| it.as_str()?.split_once("://")?.1.parse().ok());
    let address = listed.map(|it: std::net::SocketAddr| it.ip()).find(|ip| !ip.is_loopback())?;
    Some(if address.is_unspecified() {
        host.node().fact("attr.unique.network.ip-address")
    } else {
        address.to_string()
    })
}

async fn vault(api: &Api) -> Result<Attributes> {
    let status: Value = api.get("sys/seal-status").await?.unwrap_or_default();
    Ok(vec![
        ("vault.version", Some(text(&status["version"]).context("its answer names no version")?)),
        ("vault.accessible", Some("true".into())),
        ("vault.cluster_id", text(&status["cluster_id"])),
        ("vault.cluster_name", text(&status["cluster_name"])),
    ])
}
