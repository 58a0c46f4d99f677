//! Serves the servers' calls about CSI volumes. The servers have checked the user's rights.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use taskward_grpc::{Client, Code, csi as wire};
use taskward_nomad::messages::csi::{self as nomad, Arguments, RETRYABLE};
use tokio::time::timeout;

use super::claim::{Claim, Step};
use super::{CALL_TIMEOUT, Csi, numbered_usage, usage};

/// How long the servers are kept waiting for an unmount. We tell them ourselves when it is done.
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(10);

impl Csi {
    /// `verb` is the call's name without `CSI.`.
    pub async fn serve(&self, verb: &str, arguments: Arguments) -> Result<Value> {
        match verb {
            "NodeDetachVolume" => self.await_unmount(&arguments).await,
            "NodeExpandVolume" => self.expand(&arguments).await,
            _ => {
                let id = &arguments.plugin;
                let plugin = self.plugins.controller(id).with_context(|| {
                    format!("{RETRYABLE}: the controller {id:?} does not answer on this node")
                })?;
                let _permit = plugin
                    .calls
                    .try_acquire()
                    .ok()
                    .with_context(|| format!("{RETRYABLE}: the controller {id:?} has too many calls"))?;
                control(&plugin.client, verb, arguments).await
            }
        }
    }

    /// The servers release the claim once this succeeds. The allocation's own end is what unmounts the volume.
    async fn await_unmount(&self, arguments: &Arguments) -> Result<Value> {
        for claim in self.claims.matching(|claim| is_meant(claim, arguments, &arguments.alloc)) {
            let is_unmounted = timeout(UNMOUNT_TIMEOUT, self.claims.await_detachable(&claim)).await.is_ok();
            ensure!(claim.is_released(), "allocation {} still uses the volume", claim.key.alloc.short());
            let cause = claim.slow_step().map(|(_, text)| format!(": {text}")).unwrap_or_default();
            ensure!(is_unmounted, "the volume is still mounted{cause}");
        }
        Ok(json!({}))
    }

    async fn expand(&self, arguments: &Arguments) -> Result<Value> {
        let Some(claim) =
            self.claims.matching(|claim| is_meant(claim, arguments, &arguments.claim.alloc)).pop()
        else {
            return Ok(json!({}));
        };
        let _turn = timeout(CALL_TIMEOUT, self.claims.turn(&claim))
            .await
            .context("another call about the volume has not returned")?;
        let Some(Step::Mounted(source)) = claim.step() else { return Ok(json!({})) };
        let plugin = timeout(UNMOUNT_TIMEOUT, self.plugins.running_node(&source.plugin))
            .await
            .context("the volume's plugin is not running on its node")?;
        let request = wire::NodeExpand {
            id: source.external_id,
            target_path: plugin.inner_path(&claim.key.target()),
            capacity: Some(capacity(&arguments.capacity)),
            staging_path: if plugin.stages() {
                plugin.inner_path(&claim.key.staging())
            } else {
                String::new()
            },
            usage: Some(usage(&claim.key.attachment_mode, &claim.key.access_mode, &Default::default())),
        };
        Ok(
            json!({"CapacityBytes": plugin.client.call(wire::NODE_EXPAND, request, CALL_TIMEOUT).await?.capacity_bytes}),
        )
    }
}

/// An allocation uses only the volumes of its own namespace, so that need not be compared.
fn is_meant(claim: &Claim, arguments: &Arguments, alloc: &str) -> bool {
    claim.key.volume == arguments.volume && claim.key.alloc.to_string() == alloc
}

async fn control(client: &Client, verb: &str, it: Arguments) -> Result<Value> {
    let usages: Vec<_> = it
        .volume_capabilities
        .iter()
        .map(|modes| usage(&modes.attachment_mode, &modes.access_mode, &it.mount_options))
        .collect();
    let Arguments {
        volume: id, secrets, parameters, context, name, node, max_entries, starting_token, ..
    } = it;
    Ok(match verb {
        "ControllerValidateVolume" => {
            let request = wire::Validate { id, context, usages: usages.clone(), parameters, secrets };
            let wire::Validated { confirmed, message } =
                client.call(wire::VALIDATE, request, CALL_TIMEOUT).await?;
            // A plugin that confirms nothing has not checked.
            let confirmed = confirmed.unwrap_or_default().usages;
            let is_confirmed =
                |wanted| confirmed.is_empty() || confirmed.iter().any(|offered| covers(offered, wanted));
            ensure!(
                usages.iter().all(is_confirmed),
                "the plugin does not confirm the volume's capabilities. {message}"
            );
            json!({})
        }
        "ControllerCreateVolume" => {
            let [snapshot, volume] =
                [it.snapshot, it.original].map(|id| Some(wire::Id { id }).filter(|it| !it.id.is_empty()));
            ensure!(
                snapshot.is_none() || volume.is_none(),
                "a volume cannot have both a `snapshot_id` and a `clone_id`"
            );
            let topologies = |all: Vec<nomad::Topology>| {
                all.into_iter().map(|it| wire::Topology { segments: it.segments }).collect()
            };
            let nomad::Topologies { required, preferred } = it.requested_topologies;
            let range = wire::Capacity { required_bytes: it.capacity_min, limit_bytes: it.capacity_max };
            let request = wire::Create {
                name,
                capacity: Some(range).filter(|range| *range != Default::default()),
                usages,
                parameters,
                secrets,
                source: Some(wire::Source { snapshot, volume })
                    .filter(|source| *source != Default::default()),
                placement: Some(wire::Placement {
                    required: topologies(required),
                    preferred: topologies(preferred),
                }),
            };
            let volume = client
                .call(wire::CREATE, request, CALL_TIMEOUT)
                .await?
                .volume
                .context("the plugin's answer has no volume")?;
            let topologies: Vec<_> =
                volume.topologies.iter().map(|it| json!({"Segments": it.segments})).collect();
            json!({"ExternalVolumeID": volume.id, "CapacityBytes": volume.capacity_bytes, "VolumeContext": volume.context, "Topologies": topologies})
        }
        "ControllerExpandVolume" => {
            let usage = it
                .volume_capability
                .map(|it| numbered_usage(it.access_type == 1, it.access_mode, &it.mount_volume));
            let request = wire::Expand { id, capacity: Some(capacity(&it.capacity)), secrets, usage };
            let expanded = client.call(wire::EXPAND, request, CALL_TIMEOUT).await?;
            json!({"CapacityBytes": expanded.capacity_bytes, "NodeExpansionRequired": expanded.needs_node})
        }
        "ControllerDeleteVolume" => {
            removed(client.call(wire::DELETE, wire::Delete { id, secrets }, CALL_TIMEOUT).await)?
        }
        "ControllerListVolumes" => {
            let request = wire::List { max_entries, starting_token, ..Default::default() };
            let page = client.call(wire::LIST, request, CALL_TIMEOUT).await?;
            json!({"Entries": page.entries.into_iter().map(listed_volume).collect::<Value>(), "NextToken": page.next_token})
        }
        "ControllerAttachVolume" => {
            let usage = Some(usage(&it.attachment_mode, &it.access_mode, &it.mount_options));
            let request = wire::Attach { id, node, usage, read_only: it.read_only, secrets, context };
            json!({"PublishContext": client.call(wire::ATTACH, request, CALL_TIMEOUT).await?.publish_context})
        }
        "ControllerDetachVolume" => {
            removed(client.call(wire::DETACH, wire::Detach { id, node, secrets }, CALL_TIMEOUT).await)?
        }
        "ControllerCreateSnapshot" => {
            let request = wire::CreateSnapshot { volume: id, name, secrets, parameters };
            snapshot(client.call(wire::CREATE_SNAPSHOT, request, CALL_TIMEOUT).await?, &it.plugin)?
        }
        "ControllerDeleteSnapshot" => removed(
            client.call(wire::DELETE_SNAPSHOT, wire::Delete { id: it.snapshot, secrets }, CALL_TIMEOUT).await,
        )?,
        "ControllerListSnapshots" => {
            let page = client
                .call(wire::LIST_SNAPSHOTS, wire::List { max_entries, starting_token, secrets }, CALL_TIMEOUT)
                .await?;
            let entries: Result<Value> =
                page.entries.into_iter().map(|entry| snapshot(entry, &it.plugin)).collect();
            json!({"Entries": entries?, "NextToken": page.next_token})
        }
        other => bail!("Taskward does not support the call CSI.{other}"),
    })
}

/// What does not exist is as good as removed.
fn removed(result: Result<(), taskward_grpc::Error>) -> Result<Value> {
    match result {
        Err(error) if error.code != Code::NotFound => Err(error.into()),
        _ => Ok(json!({})),
    }
}

fn capacity(range: &nomad::Capacity) -> wire::Capacity {
    wire::Capacity { required_bytes: range.required_bytes, limit_bytes: range.limit_bytes }
}

/// A plugin may leave out the access mode, and list more mount flags than were asked for.
fn covers(offered: &wire::Usage, wanted: &wire::Usage) -> bool {
    let has_mode = offered.access_mode.as_ref().is_none_or(|mode| mode.number == 0)
        || offered.access_mode == wanted.access_mode;
    has_mode
        && match (&offered.mount, &wanted.mount) {
            (Some(offered), Some(wanted)) => {
                offered.kind == wanted.kind && wanted.flags.iter().all(|flag| offered.flags.contains(flag))
            }
            (offered, wanted) => offered.is_none() && wanted.is_none(),
        }
}

fn listed_volume(entry: wire::VolumeEntry) -> Value {
    let (volume, status) = (entry.volume.unwrap_or_default(), entry.status.unwrap_or_default());
    let (source, condition) = (volume.source.unwrap_or_default(), status.condition.unwrap_or_default());
    json!({
        "ExternalID": volume.id,
        "CapacityBytes": volume.capacity_bytes,
        "VolumeContext": volume.context,
        "CloneID": source.volume.unwrap_or_default().id,
        "SnapshotID": source.snapshot.unwrap_or_default().id,
        "PublishedExternalNodeIDs": status.nodes,
        "IsAbnormal": condition.is_abnormal,
        "Status": condition.message,
    })
}

fn snapshot(entry: wire::SnapshotEntry, plugin: &str) -> Result<Value> {
    let snapshot = entry.snapshot.context("the plugin's answer has no snapshot")?;
    Ok(json!({
        "ID": snapshot.id,
        "ExternalSourceVolumeID": snapshot.volume,
        "SizeBytes": snapshot.size_bytes,
        "CreateTime": snapshot.created.unwrap_or_default().seconds,
        "IsReady": snapshot.is_ready,
        "PluginID": plugin,
    }))
}
