//! The versions of Consul and Vault, by which the servers place the jobs that need them.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use taskward_hooks::clients::Clients;
use taskward_runtime::host::Host;
use tokio::time::sleep;

#[derive(Deserialize)]
struct ConsulAgent {
    #[serde(rename = "Config")]
    config: Versioned,
}

#[derive(Deserialize)]
struct Versioned {
    #[serde(alias = "Version")]
    version: String,
}

pub async fn watch(host: &Host, clients: &Clients) {
    let consul = || async {
        let agent: ConsulAgent = clients.consul.get("agent/self").await.ok()??;
        Some(host.config.taskward.consul_version.clone().unwrap_or(agent.config.version))
    };
    let vault = || async {
        let status: Versioned = clients.vault.as_ref()?.get("sys/seal-status").await.ok()??;
        Some(status.version)
    };
    tokio::join!(publish(host, "attr.consul.version", consul), publish(host, "attr.vault.version", vault));
}

/// A version is never withdrawn, or a restart of Consul or Vault would make the servers stop system jobs.
async fn publish<F: Future<Output = Option<String>>>(host: &Host, fact: &str, ask: impl Fn() -> F) {
    loop {
        let version = ask().await;
        if let Some(version) = version.clone().filter(|version| host.node().fact(fact) != *version) {
            host.node.send_modify(|node| _ = Arc::make_mut(node).facts.insert(fact.into(), version));
        }
        sleep(Duration::from_secs(if version.is_some() { 60 } else { 5 })).await;
    }
}
