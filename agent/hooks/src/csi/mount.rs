//! Claims a volume from the servers, and has its plugin stage and publish it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use taskward_grpc::csi::{self as wire, Publish, Stage};
use taskward_model::job::CsiUsage;
use taskward_nomad::messages::csi::{self as nomad, Claimed};
use taskward_runtime::backoff::Backoff;
use taskward_runtime::blocking::aside;
use taskward_runtime::context::csi;
use taskward_runtime::error::{Result, StartError};
use taskward_sys::confined::Dir;
use taskward_sys::mount;

use super::claim::{Claim, Source, Step};
use super::plugins::Plugin;
use super::{Csi, SERVER_TIMEOUT};

enum Failure {
    /// The same attempt may work later.
    Transient(String),
    Lasting(String),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Transient(format!("{error:#}"))
    }
}

/// Reads only the mount table, since the filesystem itself may hang.
pub(super) async fn is_mounted(path: &Path) -> anyhow::Result<bool> {
    Ok(aside(mount::table).await??.iter().any(|mount| mount.point == path))
}

impl Csi {
    /// Returns the host's path for the volume.
    pub(super) async fn mount(self: &Arc<Self>, claim: &Arc<Claim>, usage: &CsiUsage) -> Result<PathBuf> {
        let (mut backoff, mut claimed) = (Backoff::default(), None);
        loop {
            let result = match self.try_mount(claim, usage, &mut claimed).await {
                Err(Failure::Transient(cause)) => {
                    claim.note(cause);
                    backoff.pause().await;
                    continue;
                }
                Err(Failure::Lasting(cause)) => {
                    Err(StartError::Hook(format!("mount the volume {:?}: {cause}", claim.key.volume)))
                }
                Ok(path) => Ok(path),
            };
            claim.settle();
            return result;
        }
    }

    async fn try_mount(
        self: &Arc<Self>,
        claim: &Arc<Claim>,
        usage: &CsiUsage,
        claimed: &mut Option<Claimed>,
    ) -> Result<PathBuf, Failure> {
        // A task can restart on a volume that is still mounted without the servers or the plugin.
        if let Some(path) = self.published(claim).await? {
            return Ok(path);
        }
        let mut granted = match claimed {
            Some(claimed) => claimed.clone(),
            None => claimed.insert(self.claim(claim).await?).clone(),
        };
        let options = &mut granted.volume.mount_options;
        options.fs_type = usage.fs_type.clone().unwrap_or(std::mem::take(&mut options.fs_type));
        if !usage.mount_flags.is_empty() {
            options.mount_flags.clone_from(&usage.mount_flags);
        }

        let id = &granted.volume.plugin;
        let plugin = claim
            .during(
                format!("the plugin {id:?} is not running and healthy on this node"),
                self.plugins.healthy_node(id),
            )
            .await;
        let (this, claim, turn) = (Arc::clone(self), Arc::clone(claim), self.claims.turn(claim).await);
        // The calls go on if the start is cancelled, so that no unmount overtakes them.
        let publish = tokio::spawn(async move { (this.publish(&claim, &plugin, granted).await, turn).0 });
        publish.await.map_err(anyhow::Error::from)?
    }

    async fn published(&self, claim: &Claim) -> anyhow::Result<Option<PathBuf>> {
        let Some(Step::Mounted(source)) = claim.step() else { return Ok(None) };
        let path = csi::volumes(&self.host.layout, &source.plugin).join(claim.key.target());
        Ok(is_mounted(&path).await?.then_some(path))
    }

    async fn claim(self: &Arc<Self>, claim: &Arc<Claim>) -> Result<Claimed, Failure> {
        let servers = claim.during("the servers are out of reach".into(), self.clients.server()).await;
        let (node, claim, turn) =
            (self.host.node().fact("node.unique.id"), Arc::clone(claim), self.claims.turn(claim).await);
        // This too goes on, or the release could overtake the claim.
        let ask = tokio::spawn(async move {
            let (_turn, key, alloc) = (turn, &claim.key, claim.key.alloc.to_string());
            claim.record(claim.step().unwrap_or(Step::Claimed)).await?;
            let request = nomad::Claim {
                namespace: &key.namespace,
                volume: &key.volume,
                alloc: &alloc,
                node: &node,
                mode: key.mode(),
                access_mode: &key.access_mode,
                attachment_mode: &key.attachment_mode,
            };
            let text = "the servers have not answered CSIVolume.Claim, for which they may ask the plugin's controller";
            claim.during(text.into(), servers.call(&request, SERVER_TIMEOUT)).await
        });
        ask.await.map_err(anyhow::Error::from)?.map_err(|error| {
            match error.downcast_ref().is_some_and(taskward_nomad::Error::is_final_for_claim) {
                true => Failure::Lasting(format!("{error:#}")),
                false => error.into(),
            }
        })
    }

    /// The caller has the volume's turn.
    async fn publish(&self, claim: &Claim, plugin: &Plugin, granted: Claimed) -> Result<PathBuf, Failure> {
        if let Some(path) = self.published(claim).await? {
            return Ok(path);
        }
        let (Claimed { publish_context, volume }, key) = (granted, &claim.key);
        let id = if volume.external_id.is_empty() { key.volume.clone() } else { volume.external_id };
        let source = Source { plugin: volume.plugin, external_id: id.clone() };
        // The servers may have been told that it is not mounted.
        if claim.is_released() {
            return Err(Failure::Lasting("its allocation has ended".into()));
        }
        claim.record(Step::Mounting(source.clone())).await?;

        let base = csi::volumes(&self.host.layout, &source.plugin);
        let usage = Some(super::usage(&key.attachment_mode, &key.access_mode, &volume.mount_options));
        let (secrets, context) = (volume.secrets, volume.context);
        let staging_path = if plugin.stages() { plugin.inner_path(&key.staging()) } else { String::new() };
        let failure = |error: taskward_grpc::Error| if error.is_transient() { Failure::Transient } else { Failure::Lasting }(plugin.blame(&error));
        if plugin.stages() && !self.is_staged_for_another(claim).await? {
            if !is_mounted(&base.join(key.staging())).await? {
                make_directory(&base, key.staging()).await?;
            }
            let request = Stage {
                id: id.clone(),
                publish_context: publish_context.clone(),
                staging_path: staging_path.clone(),
                usage: usage.clone(),
                secrets: secrets.clone(),
                context: context.clone(),
            };
            plugin.call_for(claim, wire::STAGE, request).await.map_err(failure)?;
        }

        // The plugin makes the target itself, since that may be a file.
        make_directory(&base, key.target().with_file_name("")).await?;
        let target_path = plugin.inner_path(&key.target());
        let request = Publish {
            id,
            publish_context,
            staging_path,
            target_path,
            usage,
            read_only: key.read_only,
            secrets,
            context,
        };
        plugin.call_for(claim, wire::PUBLISH, request).await.map_err(failure)?;
        let path = base.join(key.target());
        // The task would write to the node's own disk, and its data would be lost.
        if !is_mounted(&path).await? {
            let (id, path) = (&source.plugin, path.display());
            return Err(Failure::Lasting(format!(
                "the plugin {id:?} has published it, and the host has no mount at {path}"
            )));
        }
        claim.record_if_possible(Step::Mounted(source)).await;
        Ok(path)
    }

    async fn is_staged_for_another(&self, claim: &Claim) -> anyhow::Result<bool> {
        for other in self.claims.sharing_stage(claim) {
            if self.published(&other).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The plugin can write there, so no link is followed.
async fn make_directory(base: &Path, relative: PathBuf) -> anyhow::Result<()> {
    let base = base.to_owned();
    aside(move || Dir::trusted(&base)?.descend(&relative, Some((0, 0))).map(drop))
        .await?
        .context("make its mount point")
}
