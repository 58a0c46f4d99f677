//! Keeps the servers' services of this node equal to the catalog.
//!
//! The servers do not list a node's services, so each id is noted on the disk before it is sent.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use taskward_model::job::service::Provider;
use taskward_nomad::Error;
use taskward_nomad::messages::workloads::{Deregister, Instance, Register};
use taskward_runtime::backoff::Backoff;
use taskward_runtime::blocking::aside;
use taskward_runtime::records::{read_record, write_record};

use super::{Registration, Services};
use crate::web::TIMEOUT;

/// Service registrations, as (namespace, id) pairs.
type Ids = BTreeSet<(String, String)>;

pub fn instances(registry: &Services, is_wanted: impl Fn(&Registration) -> bool) -> Vec<Instance> {
    let (node, catalog) = (registry.host.node(), registry.catalog.borrow());
    let all = catalog.iter().flat_map(|(alloc, registrations)| {
        registrations.iter().map(move |registration| (alloc, registration))
    });
    all.filter(|(_, registration)| {
        registration.service.provider == Provider::Nomad && is_wanted(registration)
    })
    .map(|(alloc, registration)| Instance {
        id: registration.id.clone(),
        service_name: registration.service.name.clone(),
        namespace: registration.job.namespace.0.clone(),
        node_id: node.fact("node.unique.id"),
        datacenter: node.fact("node.datacenter"),
        job_id: registration.job.id.0.clone(),
        alloc_id: alloc.to_string(),
        tags: registration.service.tags.clone(),
        address: registration.address.clone(),
        port: registration.port,
    })
    .collect()
}

/// Syncs services with the servers for as long as the agent runs.
pub async fn run(registry: &Services) {
    let path = registry.host.layout.nomad_services();
    let mut noted: Ids = aside(move || read_record(&path)).await.flatten().unwrap_or_else(|error| {
        tracing::warn!("services of ended allocations may remain: {error:#}");
        Ids::new()
    });
    let (mut catalog, mut sessions) = (registry.catalog.subscribe(), registry.clients.servers.subscribe());
    let (mut sent, mut backoff) = (Vec::new(), Backoff::default());
    loop {
        catalog.mark_unchanged();
        if let Err(error) = reconcile(registry, &mut noted, &mut sent).await {
            tracing::warn!("services may be out of date on the servers: {error:#}");
            if !is_refusal(&error) {
                sent.clear();
            }
            backoff.pause().await;
            continue;
        }
        backoff = Backoff::default();
        tokio::select! {
            _ = catalog.changed() => {}
            // Send everything again, since the servers drop the services of a node that they considered down.
            _ = sessions.changed() => sent.clear(),
        }
    }
}

/// Whether a server has answered, and said no.
fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Refused(_)))
}

/// A change that the servers refuse does not hold up the others. The last refusal is returned, so that it is tried again.
async fn reconcile(registry: &Services, noted: &mut Ids, sent: &mut Vec<Instance>) -> Result<()> {
    let (session, mut wanted) = (registry.clients.server().await, instances(registry, |_| true));
    let mut ids: Ids =
        wanted.iter().map(|instance| (instance.namespace.clone(), instance.id.clone())).collect();
    let mut outcome = Ok(());
    // From Nomad 2.0.1 a node is denied a service that does not exist, since the servers cannot tell whose it was.
    let is_gone = |error: &Error| error.is_unknown_service() || error.is_denial();
    for (namespace, id) in noted.difference(&ids.clone()) {
        match session.call(&Deregister { id, namespace }, TIMEOUT).await {
            Err(error) if error.downcast_ref().is_some_and(is_gone) => {}
            Err(error) if is_refusal(&error) => {
                ids.insert((namespace.clone(), id.clone()));
                outcome = Err(error.context(format!("remove {id}")));
            }
            other => _ = other?,
        }
    }
    if *noted != ids {
        let (path, text) = (registry.host.layout.nomad_services(), serde_json::to_string(&ids)?);
        // Register the services even if the record cannot be written, as on a full disk.
        aside(move || write_record(&path, &text)).await?.unwrap_or_else(|error| tracing::warn!("{error}"));
        *noted = ids;
    }

    let known: BTreeMap<_, _> = sent.iter().map(|instance| (&instance.id, instance)).collect();
    let services: Vec<_> = wanted.iter().filter(|it| known.get(&it.id) != Some(it)).cloned().collect();
    // The servers take a batch whole or not at all, so one that they refuse is halved until the cause stands alone.
    let mut batches = vec![&services[..]];
    while let Some(services) = batches.pop().filter(|batch| !batch.is_empty()) {
        match (session.call(&Register { services }, TIMEOUT).await, services) {
            (Err(error), [refused]) if is_refusal(&error) => {
                wanted.retain(|it| it.id != refused.id);
                outcome = Err(error.context(format!("register {}", refused.id)));
            }
            (Err(error), _) if is_refusal(&error) => {
                batches.extend(services.chunks(services.len().div_ceil(2)))
            }
            (other, _) => _ = other?,
        }
    }
    *sent = wanted;
    outcome
}
