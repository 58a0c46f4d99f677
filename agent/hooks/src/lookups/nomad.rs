//! Nomad's variables and services, as templates see them: the servers', or a standalone node's own.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use taskward_model::ids::{JobKey, Namespace};
use taskward_nomad::messages::Blocking;
use taskward_nomad::messages::workloads::{FindService, Instance, ListServices, ListVariables, ReadVariable};
use taskward_template::Query;

use super::{Lookups, Seen};
use crate::services::{self, Registration};
use crate::web::TIMEOUT;

pub(super) async fn fetch(
    lookups: &Lookups,
    job: &JobKey,
    query: &Query,
    own: &Namespace,
    token: Option<&str>,
    seen: Seen,
) -> Result<(Value, Seen)> {
    let namespace = match query {
        Query::Variable { namespace: Some(other), .. } | Query::Variables { namespace: Some(other), .. } => {
            other
        }
        _ => &own.0,
    };
    let region = match query {
        Query::Variable { region, .. }
        | Query::Variables { region, .. }
        | Query::NomadService { region, .. }
        | Query::NomadServices { region } => region.as_ref(),
        _ => None,
    };
    let Some(token) = token else {
        let own = &lookups.host.config.region;
        ensure!(region.is_none_or(|region| region == own), "this node is alone in the region {own:?}");
        return Ok(locally(lookups, query, namespace, seen).await);
    };
    let _turn =
        if seen.index().is_none() { Some(lookups.clients.server_calls.take(job).await) } else { None };
    let mut session = lookups.clients.server().await;
    region.into_iter().for_each(|region| session.region.clone_from(region));
    let hold = lookups.host.config.templates.hold;
    let blocking = Blocking {
        min_query_index: seen.index().unwrap_or_default(),
        max_query_time: hold.as_nanos() as u64,
        allow_stale: false,
    };
    // Servers add jitter of up to a sixteenth of the wait.
    let time_limit = TIMEOUT + seen.index().map_or(Duration::ZERO, |_| hold + hold / 16);
    Ok(match query {
        Query::Variable { path, .. } => {
            let found =
                session.call_as(token, &ReadVariable { path, namespace, blocking }, time_limit).await?;
            (json!(found.data), seen.advance(found.index))
        }
        Query::Variables { prefix, .. } => {
            let found =
                session.call_as(token, &ListVariables { prefix, namespace, blocking }, time_limit).await?;
            (json!(found.data), seen.advance(found.index))
        }
        Query::NomadService { name, choice, .. } => {
            let choose = &choice.as_ref().map(|(count, key)| format!("{count}|{key}")).unwrap_or_default();
            let found = session
                .call_as(token, &FindService { service_name: name, namespace, choose, blocking }, time_limit)
                .await?;
            (json!(found.services), seen.advance(found.index))
        }
        Query::NomadServices { .. } => {
            let found = session.call_as(token, &ListServices { namespace, blocking }, time_limit).await?;
            let listed = found.services.into_iter().flat_map(|catalog| catalog.services);
            (names(listed.map(|service| (service.service_name, service.tags))), seen.advance(found.index))
        }
        _ => bail!("that is not Nomad's"),
    })
}

/// Waits for an answer that differs from the one that was seen.
async fn locally(lookups: &Lookups, query: &Query, namespace: &str, seen: Seen) -> (Value, Seen) {
    let (mut variables, mut catalog) =
        (lookups.variables.stored.subscribe(), lookups.services.catalog.subscribe());
    loop {
        let registered = |name: Option<&String>| {
            let is_wanted = |it: &Registration| {
                it.job.namespace.0 == namespace && name.is_none_or(|name| it.service.name == *name)
            };
            services::nomad::instances(&lookups.services, is_wanted)
        };
        let value = match query {
            Query::Variable { path, .. } => {
                json!(lookups.variables.get(namespace, path))
            }
            Query::Variables { prefix, .. } => json!(lookups.variables.list(namespace, prefix)),
            Query::NomadService { name, choice, .. } => {
                json!(choose(registered(Some(name)), choice.as_ref()))
            }
            _ => names(registered(None).into_iter().map(|instance| (instance.service_name, instance.tags))),
        };
        let digest = Seen::Digest(taskward_runtime::digest::digest(&[&value.to_string()]));
        if digest != seen {
            return (value, digest);
        }
        let _ = match query {
            Query::Variable { .. } | Query::Variables { .. } => variables.changed().await,
            Query::NomadService { name, .. } => lookups.services.watch(name).changed().await,
            _ => catalog.changed().await,
        };
    }
}

/// Chooses so that each key keeps its instances as others come and go.
fn choose(mut instances: Vec<Instance>, choice: Option<&(usize, String)>) -> Vec<Instance> {
    instances.sort_by(|a, b| a.id.cmp(&b.id));
    if let Some((count, key)) = choice {
        instances.sort_by_cached_key(|instance| Sha256::digest(format!("{key}{:?}", instance.id)).to_vec());
        instances.truncate(*count);
    }
    instances
}

fn names(services: impl Iterator<Item = (String, Vec<String>)>) -> Value {
    let mut tagged: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    services.for_each(|(name, tags)| tagged.entry(name).or_default().extend(tags));
    tagged.into_iter().map(|(name, tags)| json!({"Name": name, "Tags": tags})).collect()
}
