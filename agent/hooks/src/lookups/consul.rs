//! Asks Consul what templates look up.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::Method;
use serde_json::Value;
use taskward_config::Templates;
use taskward_model::ids::JobKey;
use taskward_template::Query;

use super::{Lookups, Seen};

/// Consul has no blocking query for its datacenters.
const DATACENTER_POLL: Duration = Duration::from_secs(15);

pub(super) async fn fetch(
    lookups: &Lookups,
    job: &JobKey,
    query: &Query,
    token: Option<String>,
    seen: Seen,
) -> Result<(Value, Seen)> {
    let get = |path: &str| {
        let mut call = lookups.clients.consul.call(Method::GET, path).for_job(job);
        call.token.clone_from(&token);
        call
    };
    let (path, place) = match query {
        Query::Key { path, place } | Query::Tree { prefix: path, place } => (format!("kv/{path}"), place),
        Query::Service { name, is_connect: false, place } => (format!("health/service/{name}"), place),
        Query::Service { name, is_connect: true, place } => (format!("health/connect/{name}"), place),
        Query::Services { place } => ("catalog/services".into(), place),
        Query::Nodes { place } => ("catalog/nodes".into(), place),
        Query::Node { name, place } if name.is_empty() => {
            let agent: Value = get("agent/self").fetch().await?.body.unwrap_or_default();
            (
                format!(
                    "catalog/node/{}",
                    agent["Config"]["NodeName"].as_str().context("Consul has no name")?
                ),
                place,
            )
        }
        Query::Node { name, place } => (format!("catalog/node/{name}"), place),
        Query::Consul { path } => (path.clone(), &Vec::new()),
        Query::Datacenters { only_working } => {
            if seen == Seen::Polled {
                tokio::time::sleep(DATACENTER_POLL).await;
            }
            let mut names = Vec::new();
            for name in get("catalog/datacenters").fetch::<Vec<String>>().await?.body.unwrap_or_default() {
                let mut probe = get("catalog/services");
                probe.query = vec![("dc".into(), name.clone()), ("consistent".into(), String::new())];
                if !only_working || probe.fetch::<Value>().await.is_ok() {
                    names.push(name);
                }
            }
            return Ok((names.into(), Seen::Polled));
        }
        _ => bail!("that is not Consul's"),
    };
    let Templates { hold, max_stale, .. } = lookups.host.config.templates;
    let ask = |index: Option<u64>, may_be_stale: bool| {
        let (mut call, flag) = (get(&path), |name: &str| (name.to_owned(), String::new()));
        call.query = place.iter().cloned().chain(may_be_stale.then(|| flag("stale"))).collect();
        call.query.extend(matches!(query, Query::Tree { .. }).then(|| flag("recurse")));
        if let Some(index) = index {
            call.query.extend([
                ("index".into(), index.to_string()),
                ("wait".into(), format!("{}ms", hold.as_millis())),
            ]);
            // Consul adds jitter of up to a sixteenth of the wait.
            call.hold = Some(hold + hold / 16);
        }
        call.fetch::<Value>()
    };
    // Any server may answer, as for Nomad's client, so that tasks start while Consul has no leader.
    let mut reply = ask(seen.index(), !max_stale.is_zero()).await?;
    if reply.lag > max_stale {
        reply = ask(None, false).await?;
    }
    Ok((reply.body.unwrap_or_default(), seen.advance(reply.index)))
}
