//! Registers a cluster's node in Consul, as the service `nomad-client`. Prometheus finds its targets by that.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use taskward_runtime::blocking::aside;
use taskward_runtime::host::Host;
use taskward_runtime::records::write_record;
use taskward_supervisor::layout::Layout;

use super::consul::{marked, reconcile};
use crate::web::Api;

const POLL: Duration = Duration::from_secs(30);

/// The mark differs from that of jobs' services, so that neither sync removes the other's.
pub(super) fn owner(layout: &Layout) -> String {
    format!("node-{}", layout.instance())
}

pub async fn run(host: &Host, consul: &Api) {
    let _ = host.node.subscribe().wait_for(|node| node.facts.contains_key("attr.consul.version")).await;
    let wanted: BTreeMap<String, Value> = definition(host).into_iter().collect();
    if !wanted.is_empty() {
        let (path, url) = (host.layout.consul_record(), consul.endpoint.url.clone());
        let _ = aside(move || write_record(&path, &url)).await;
    }
    let mut last_cause = None;
    loop {
        let cause = sync(host, consul, &wanted).await.err().map(|error| format!("{error:#}"));
        match &cause {
            None if wanted.is_empty() => return,
            Some(text) if cause != last_cause => tracing::warn!("register this node in Consul: {text}"),
            _ => {}
        }
        last_cause = cause;
        tokio::time::sleep(POLL).await;
    }
}

async fn sync(host: &Host, consul: &Api, wanted: &BTreeMap<String, Value>) -> Result<()> {
    reconcile(consul, &owner(&host.layout), wanted).await?.1.map_or(Ok(()), |(_, refusal)| Err(refusal))
}

fn definition(host: &Host) -> Option<(String, Value)> {
    let (config, service) = (&host.config, host.config.consul.advertisement.as_ref()?);
    let bound = *config.http.addresses.first()?;
    let local = if bound.ip().is_unspecified() {
        SocketAddr::new(Ipv4Addr::LOCALHOST.into(), bound.port())
    } else {
        bound
    };
    let advertised = host.http_address().unwrap_or_else(|| local.to_string());
    let (address, port) = advertised.rsplit_once(':')?;

    let id = format!("_nomad-client-{}", host.layout.instance());
    let scheme = if config.https().is_some() { "https" } else { "http" };
    let checked = if service.checks_advertised { advertised.clone() } else { local.to_string() };
    let check = json!({
        "CheckID": format!("{id}-http"), "Name": service.check_name, "HTTP": format!("{scheme}://{checked}/v1/agent/health?type=client"),
        "Interval": "10s", "Timeout": "5s", "TLSSkipVerify": true,
    });
    let thresholds = [
        ("FailuresBeforeWarning", service.failures_before_warning),
        ("FailuresBeforeCritical", service.failures_before_critical),
    ];
    let check = thresholds.into_iter().filter_map(|(key, count)| Some((key, count?))).fold(
        check,
        |mut check, (key, count)| {
            check[key] = count.into();
            check
        },
    );
    // Consul has no certificate to show us.
    let checks =
        Vec::from_iter(Some(check).filter(|_| !config.https().is_some_and(|tls| tls.verify_https_client)));
    let tags: Vec<&str> = ["http"].into_iter().chain(service.tags.iter().map(String::as_str)).collect();
    let definition = json!({
        "ID": id, "Name": service.name, "Tags": tags, "Address": address.trim_matches(['[', ']']),
        "Port": port.parse::<u16>().ok()?, "Checks": checks,
    });
    Some((id, marked(definition, &owner(&host.layout))))
}
