//! Keeps the servers' services of this node equal to the catalog.
//!
//! The servers do not list a node's services, so each id is noted on the disk before it is sent.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use taskward_model::job::service::Provider;
use taskward_nomad::messages::workloads::{Deregister, Instance, Register};
use taskward_runtime::blocking::aside;
use taskward_runtime::records::{read_record, write_record};

use super::{Registration, Services};
use crate::web::{Backoff, TIMEOUT};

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
            sent.clear();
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

async fn reconcile(registry: &Services, noted: &mut Ids, sent: &mut Vec<Instance>) -> Result<()> {
    let (session, wanted) = (registry.clients.server().await, instances(registry, |_| true));
    let ids: Ids = wanted.iter().map(|instance| (instance.namespace.clone(), instance.id.clone())).collect();
    for (namespace, id) in noted.difference(&ids) {
        match session.call(&Deregister { id, namespace }, TIMEOUT).await {
            Err(error) if error.downcast_ref().is_some_and(taskward_nomad::Error::is_unknown_service) => {}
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
    if !services.is_empty() {
        session.call(&Register { services: &services }, TIMEOUT).await?;
    }
    *sent = wanted;
    Ok(())
}
