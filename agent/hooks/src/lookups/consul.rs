//! Consul's keys and services, as templates see them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use taskward_model::ids::JobKey;
use taskward_template::Query;

use super::{HOLD, Lookups, Seen};
use crate::web::Call;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Pair {
    key: String,
    /// In base64.
    value: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Instance {
    node: Node,
    service: Service,
    checks: Option<Vec<Check>>,
}

/// Here and in a [`Service`], a `Value` is what we hand to a template without reading it.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Node {
    #[serde(rename = "ID")]
    id: String,
    node: String,
    address: String,
    meta: Value,
    tagged_addresses: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Service {
    #[serde(rename = "ID")]
    id: String,
    service: String,
    address: String,
    port: i64,
    tags: Option<Vec<String>>,
    meta: Value,
    tagged_addresses: Value,
    weights: Value,
}

#[derive(Deserialize)]
struct Check {
    #[serde(rename = "CheckID")]
    id: String,
    #[serde(rename = "Status")]
    status: String,
}

pub(super) async fn fetch(
    lookups: &Lookups,
    job: &JobKey,
    query: &Query,
    token: Option<String>,
    seen: Seen,
) -> Result<(Value, Seen)> {
    let get = |path: String, datacenter: &Option<String>| {
        let mut call = lookups.clients.consul.call(Method::GET, path).for_job(job);
        call.token = token;
        call.query.extend(datacenter.clone().map(|name| ("dc".into(), name)));
        if let Some(index) = seen.index() {
            call.query.extend([
                ("index".into(), index.to_string()),
                ("wait".into(), format!("{}s", HOLD.as_secs())),
            ]);
            call.hold = Some(HOLD);
        }
        call
    };
    match query {
        Query::Key { path, datacenter } => {
            let first = |pairs: Vec<Pair>| Ok(pairs.first().map(Pair::text).transpose()?.into());
            ask(get(format!("kv/{path}"), datacenter), seen, first).await
        }
        Query::Tree { prefix, datacenter } => {
            let mut call = get(format!("kv/{prefix}"), datacenter);
            call.query.push(("recurse".into(), String::new()));
            ask(call, seen, |pairs: Vec<Pair>| {
                pairs.iter().map(|pair| Ok((&pair.key, pair.text()?))).collect()
            })
            .await
        }
        Query::Service { name, datacenter } => {
            let view = |mut all: Vec<Instance>| {
                all.sort_by(|a, b| (&a.node.node, &a.service.id).cmp(&(&b.node.node, &b.service.id)));
                Ok(all.into_iter().map(Instance::view).collect())
            };
            ask(get(format!("health/service/{name}"), datacenter), seen, view).await
        }
        Query::Services { datacenter } => {
            let view = |all: BTreeMap<String, Option<Vec<String>>>| {
                Ok(all.into_iter().map(|(name, tags)| json!({"Name": name, "Tags": sorted(tags)})).collect())
            };
            ask(get("catalog/services".into(), datacenter), seen, view).await
        }
        _ => bail!("that is not Consul's"),
    }
}

async fn ask<T: DeserializeOwned + Default>(
    call: Call<'_>,
    seen: Seen,
    view: impl FnOnce(T) -> Result<Value>,
) -> Result<(Value, Seen)> {
    let reply = call.fetch().await?;
    Ok((view(reply.body.unwrap_or_default())?, seen.advance(reply.index)))
}

fn sorted(tags: Option<Vec<String>>) -> Vec<String> {
    let mut tags = tags.unwrap_or_default();
    tags.sort_unstable();
    tags
}

impl Pair {
    fn text(&self) -> Result<String> {
        let bytes = BASE64_STANDARD.decode(self.value.as_deref().unwrap_or_default())?;
        String::from_utf8(bytes)
            .ok()
            .with_context(|| format!("the key {:?} holds what is not UTF-8", self.key))
    }
}

impl Instance {
    fn view(self) -> Value {
        let (Self { node, service, .. }, checks) = (&self, self.checks.as_deref().unwrap_or_default());
        let is_maintenance = |check: &Check| {
            ["_node_maintenance", "_service_maintenance:"].iter().any(|id| check.id.starts_with(id))
        };
        let worst = ["critical", "warning"]
            .into_iter()
            .find(|&status| checks.iter().any(|check| check.status == status));
        json!({
            "Node": node.node, "NodeID": node.id, "NodeAddress": node.address, "NodeMeta": node.meta,
            "NodeTaggedAddresses": node.tagged_addresses, "ID": service.id, "Name": service.service,
            "Address": if service.address.is_empty() { &node.address } else { &service.address },
            "Port": service.port, "Tags": sorted(service.tags.clone()), "ServiceMeta": service.meta,
            "ServiceTaggedAddresses": service.tagged_addresses, "Weights": service.weights,
            "Status": if checks.iter().any(is_maintenance) { "maintenance" } else { worst.unwrap_or("passing") },
        })
    }
}
