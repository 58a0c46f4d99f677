//! Consul's keys and services, as templates see them.

use anyhow::{Context, Result, bail};
use base64::Engine;
use reqwest::Method;
use serde_json::{Value, json};
use taskward_template::Query;

use super::HOLD;
use crate::host::Host;
use crate::web::TIMEOUT;

pub async fn fetch(host: &Host, query: &Query, token: Option<String>, index: u64) -> Result<(Value, u64)> {
    let (path, datacenter) = match query {
        Query::Key { path, datacenter } | Query::Tree { prefix: path, datacenter } => {
            (format!("kv/{path}"), datacenter)
        }
        Query::Service { name, datacenter } => (format!("health/service/{name}"), datacenter),
        Query::Services { datacenter } => ("catalog/services".into(), datacenter),
        _ => bail!("that is not Consul's"),
    };
    let mut call = host.consul.call(Method::GET, path);
    call.token = token;
    call.query = vec![("index".into(), index.to_string()), ("wait".into(), format!("{}s", HOLD.as_secs()))];
    call.query.extend(datacenter.clone().map(|name| ("dc".into(), name)));
    call.query.extend(matches!(query, Query::Tree { .. }).then(|| ("recurse".into(), String::new())));
    call.time_limit = if index == 0 { TIMEOUT } else { HOLD + TIMEOUT };
    let reply = call.send().await?;
    let items = reply.json.as_array().into_iter().flatten();
    let value = match query {
        Query::Key { .. } => items.map(text).next().transpose()?.into(),
        Query::Tree { .. } => {
            let pairs = items.map(|pair| Ok((pair["Key"].as_str().unwrap_or_default(), text(pair)?)));
            pairs.collect::<Result<_>>()?
        }
        Query::Service { .. } => {
            let mut instances: Vec<Value> = items.map(instance).collect();
            instances.sort_by_cached_key(|instance| {
                ["Node", "ID"].map(|key| instance[key].as_str().map(str::to_owned))
            });
            instances.into()
        }
        _ => (reply.json.as_object().into_iter().flatten())
            .map(|(name, tags)| json!({"Name": name, "Tags": sorted(tags)}))
            .collect(),
    };
    Ok((value, reply.index))
}

fn text(pair: &Value) -> Result<String> {
    let bytes =
        base64::engine::general_purpose::STANDARD.decode(pair["Value"].as_str().unwrap_or_default())?;
    String::from_utf8(bytes).ok().with_context(|| format!("the key {} holds what is not UTF-8", pair["Key"]))
}

fn sorted(tags: &Value) -> Vec<&str> {
    let mut tags: Vec<_> = tags.as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    tags.sort_unstable();
    tags
}

fn instance(entry: &Value) -> Value {
    let (node, service) = (&entry["Node"], &entry["Service"]);
    let checks = || entry["Checks"].as_array().into_iter().flatten();
    let is_maintained = checks().any(|check| {
        check["CheckID"]
            .as_str()
            .is_some_and(|id| id.starts_with("_node_maintenance") || id.starts_with("_service_maintenance:"))
    });
    let worst =
        ["critical", "warning"].into_iter().find(|&status| checks().any(|check| check["Status"] == status));
    json!({
        "Node": node["Node"], "NodeID": node["ID"], "NodeAddress": node["Address"], "NodeMeta": node["Meta"],
        "NodeTaggedAddresses": node["TaggedAddresses"], "ID": service["ID"], "Name": service["Service"],
        "Address": if service["Address"].as_str().is_none_or(str::is_empty) { &node["Address"] } else { &service["Address"] },
        "Port": service["Port"], "Tags": sorted(&service["Tags"]), "ServiceMeta": service["Meta"],
        "ServiceTaggedAddresses": service["TaggedAddresses"], "Weights": service["Weights"],
        "Status": if is_maintained { "maintenance" } else { worst.unwrap_or("passing") },
    })
}
