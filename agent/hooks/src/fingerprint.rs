//! The node's attributes that describe Consul, Vault and the cloud. Servers place the jobs that need them by these.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::OptionFuture;
use reqwest::Url;
use serde_json::Value;
use taskward_config::Consul;
use taskward_runtime::host::Host;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use crate::clients::Clients;
use crate::cloud;
use crate::web::Api;

const POLL: Duration = Duration::from_mins(1);
const RETRY: Duration = Duration::from_secs(5);

type Attributes = Vec<(&'static str, Option<String>)>;

pub async fn run(host: &Host, clients: &Clients, is_fingerprinted: &watch::Sender<bool>) {
    // Nomad looks for Consul at its usual address, but most nodes that stand alone have none.
    let is_expected = host.config.cluster().is_some() || host.config.consul != Consul::default();
    // Each drops its sender once it has asked for the first time.
    let (asking, mut all_asked) = mpsc::channel(1);
    let [for_consul, for_vault, for_cloud] = [asking.clone(), asking.clone(), asking];
    let consul = publish(host, "Consul", is_expected, Some(POLL), for_consul, || {
        consul(host, &clients.consul, is_expected)
    });
    let vault =
        clients.vault.as_ref().map(|api| publish(host, "Vault", true, Some(POLL), for_vault, || vault(api)));
    let cloud = cloud::of_firmware().filter(|cloud| host.config.client.clouds.contains(cloud));
    let cloud = cloud.map(move |cloud| {
        Box::pin(publish(host, "The cloud", true, None, for_cloud, move || cloud::attributes(cloud)))
    });
    let announce = async {
        all_asked.recv().await;
        is_fingerprinted.send_replace(true);
    };
    tokio::join!(consul, OptionFuture::from(vault), OptionFuture::from(cloud), announce);
}

/// No attribute is withdrawn, or a restart of Consul or Vault would make the servers stop system jobs. Without `poll`
/// it returns after the first answer.
async fn publish<F: Future<Output = Result<Vec<(impl Display, Option<String>)>>>>(
    host: &Host,
    name: &str,
    is_expected: bool,
    poll: Option<Duration>,
    asking: mpsc::Sender<()>,
    ask: impl Fn() -> F,
) {
    let (mut last_cause, mut asking) = (String::new(), Some(asking));
    loop {
        let pause = match ask().await {
            Ok(attributes) => {
                let facts =
                    attributes.into_iter().filter_map(|(name, value)| Some((format!("attr.{name}"), value?)));
                host.publish_facts(facts);
                last_cause.clear();
                poll
            }
            Err(error) => {
                let cause = format!("{error:#}");
                if std::mem::replace(&mut last_cause, cause.clone()) != cause && is_expected {
                    tracing::warn!(
                        "{name} could not be fingerprinted, so jobs that need it may not be placed here: {cause}"
                    );
                }
                Some(if is_expected { RETRY } else { POLL })
            }
        };
        asking.take();
        let Some(pause) = pause else { return };
        sleep(pause).await;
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
