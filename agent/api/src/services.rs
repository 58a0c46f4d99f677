//! Nomad's routes for reading services, on a standalone node.

use std::collections::{BTreeMap, BTreeSet};

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Extension, Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use taskward_model::ids::Namespace;
use taskward_nomad::messages::workloads::Instance;
use taskward_operations::Operations;

use crate::error::{Error, Result};
use crate::query::{Query, Scope};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Parameters {
    #[serde(default)]
    filter: String,
    #[serde(default)]
    prefix: String,
}

pub fn routes() -> Router<Operations> {
    Router::new().route("/v1/services", get(list)).route("/v1/service/{name}", get(read))
}

fn instances(
    api: &Operations,
    scope: &Scope,
    Parameters { filter, prefix }: &Parameters,
) -> Result<Vec<Instance>> {
    // This is the one filter that proxies use.
    let tag =
        filter.strip_prefix("Tags contains ").and_then(|quoted| serde_json::from_str::<String>(quoted).ok());
    if tag.is_none() && !filter.is_empty() {
        return Err(Error::invalid("Taskward supports only the filter `Tags contains \"TAG\"`"));
    }
    let mut all = api.hooks.nomad_services();
    all.retain(|it| {
        scope.covers(&Namespace(it.namespace.clone()))
            && it.service_name.starts_with(prefix)
            && tag.iter().all(|tag| it.tags.contains(tag))
    });
    Ok(all)
}

async fn list(
    State(api): State<Operations>,
    Extension(scope): Extension<Scope>,
    Query(parameters): Query<Parameters>,
) -> Result<Json<Value>> {
    let mut namespaces = BTreeMap::<String, BTreeMap<String, BTreeSet<String>>>::new();
    for it in instances(&api, &scope, &parameters)? {
        namespaces.entry(it.namespace).or_default().entry(it.service_name).or_default().extend(it.tags);
    }
    let namespace = |(name, services): (String, BTreeMap<_, _>)| {
        let services: Value =
            services.iter().map(|(name, tags)| json!({"ServiceName": name, "Tags": tags})).collect();
        json!({"Namespace": name, "Services": services})
    };
    Ok(Json(namespaces.into_iter().map(namespace).collect()))
}

async fn read(
    State(api): State<Operations>,
    Path(name): Path<String>,
    Extension(scope): Extension<Scope>,
    Query(parameters): Query<Parameters>,
) -> Result<Json<Vec<Instance>>> {
    Ok(Json(instances(&api, &scope, &parameters)?.into_iter().filter(|it| it.service_name == name).collect()))
}
