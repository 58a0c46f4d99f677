//! The versions of Consul and Vault, by which the servers place the jobs that need them.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::host::Host;
use crate::web::Api;

pub async fn watch(host: Arc<Host>) {
    let watch = async |api: Option<&Api>, path: &str, pointer: &str, fact: &str, instead: Option<&String>| {
        let Some(api) = api else { return };
        loop {
            let version = api
                .get(path)
                .await
                .ok()
                .and_then(|answer| Some(answer.pointer(pointer)?.as_str()?.to_owned()));
            // It is never withdrawn, or a restart of theirs would have the servers stop system jobs.
            if let Some(version) = version
                .as_ref()
                .map(|version| instead.unwrap_or(version))
                .filter(|version| host.node().fact(fact) != **version)
            {
                host.node
                    .send_modify(|node| _ = Arc::make_mut(node).facts.insert(fact.into(), version.clone()));
            }
            sleep(Duration::from_secs(if version.is_some() { 60 } else { 5 })).await;
        }
    };
    tokio::join!(
        watch(
            Some(&host.consul),
            "agent/self",
            "/Config/Version",
            "attr.consul.version",
            host.config.taskward.consul_version.as_ref()
        ),
        watch(host.vault.as_ref(), "sys/seal-status", "/version", "attr.vault.version", None),
    );
}
