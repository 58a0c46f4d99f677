//! Has a volume unpublished and unstaged, and only then gives up its claim.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rustix::mount::UnmountFlags;
use taskward_grpc::csi::{self as wire, Unmount};
use taskward_grpc::{Code, Method};
use taskward_nomad::messages::csi::{Released, Unpublish};
use taskward_runtime::backoff::Backoff;
use taskward_runtime::blocking::aside;
use taskward_runtime::context::csi;
use tokio::time::timeout;

use super::claim::{Claim, Source, Step};
use super::mount::is_mounted;
use super::plugins::Plugin;
use super::{Csi, SERVER_TIMEOUT};

/// How long a volume that is not mounted, as after a reboot, waits for its plugin to come back and undo the rest.
const PLUGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a plugin may refuse to unmount what is not mounted. Some always do.
const ATTEMPTS: u32 = 3;

impl Csi {
    /// Keeps trying for as long as the agent runs.
    pub(super) async fn give_up(&self, claim: &Claim) {
        let (mut backoff, mut refusals) = (Backoff::default(), 0);
        claim.settle();
        while let Err(error) = self.try_give_up(claim, &mut refusals).await {
            claim.note(format!("{error:#}"));
            backoff.pause().await;
        }
        self.claims.remove(claim).await;
    }

    async fn try_give_up(&self, claim: &Claim, refusals: &mut u32) -> Result<()> {
        // A claim or a mount may still be under way.
        drop(self.claims.turn(claim).await);
        if let Some(source) = claim.source() {
            self.unmount(claim, &source, refusals).await?;
        }
        self.claims.await_detachable(claim).await;
        let key = &claim.key;
        if claim.step().is_none() {
            return Ok(());
        }

        let servers = claim.during("the servers are out of reach".into(), self.clients.server()).await;
        let (_turn, alloc, node) =
            (self.claims.turn(claim).await, key.alloc.to_string(), self.host.node().fact("node.unique.id"));
        let released =
            Released { alloc: &alloc, node: &node, mode: key.mode(), state: Released::UNPUBLISHING };
        let request = Unpublish { namespace: &key.namespace, volume: &key.volume, claim: released };
        let text = "the servers have not answered CSIVolume.Unpublish, for which they may ask the plugin's controller";
        match claim.during(text.into(), servers.call(&request, SERVER_TIMEOUT)).await {
            Err(error) if !error.downcast_ref().is_some_and(taskward_nomad::Error::is_unknown_volume) => {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    async fn unmount(&self, claim: &Claim, source: &Source, refusals: &mut u32) -> Result<()> {
        let (id, base) = (&source.plugin, csi::volumes(&self.host.layout, &source.plugin));
        let absent = format!("the plugin {id:?} is not running on this node");
        let plugin =
            timeout(PLUGIN_TIMEOUT, claim.during(absent.clone(), self.plugins.running_node(id))).await.ok();

        let _turn = self.claims.turn(claim).await;
        let mut steps = vec![(wire::UNPUBLISH, claim.key.target())];
        if self.claims.sharing_stage(claim).is_empty() && plugin.as_ref().is_none_or(Plugin::stages) {
            steps.push((wire::UNSTAGE, claim.key.staging()));
        }
        // From here on a later claim must not take the volume for staged.
        claim.record_if_possible(Step::Mounting(source.clone())).await;
        for (method, path) in steps {
            match &plugin {
                Some(plugin) => undo(claim, plugin, method, (&base, &path), source, refusals).await?,
                None => {
                    ensure!(!self.plugins.has_node(id) && !is_mounted(&base.join(&path)).await?, "{absent}")
                }
            }
            let base = base.clone();
            aside(move || remove_mount_point(&base, &path)).await?;
        }
        claim.record_if_possible(Step::Claimed).await;
        Ok(())
    }
}

/// Returns once the plugin has been told, and nothing is mounted at the path.
async fn undo(
    claim: &Claim,
    plugin: &Plugin,
    method: Method<Unmount, ()>,
    (base, path): (&Path, &Path),
    source: &Source,
    refusals: &mut u32,
) -> Result<()> {
    let (name, outer) = (method.name, base.join(path));
    let request = Unmount { id: source.external_id.clone(), path: plugin.inner_path(path) };
    if let Err(error) = plugin.call_for(claim, method, request).await
        && error.code != Code::NotFound
    {
        *refusals += u32::from(!error.is_transient());
        if error.is_transient() || *refusals <= ATTEMPTS || is_mounted(&outer).await? {
            bail!(plugin.blame(&error));
        }
        tracing::warn!(
            volume = claim.key.volume,
            "going on, since nothing is mounted, though {}",
            plugin.blame(&error)
        );
    }
    // A plugin that has been restarted may have forgotten its mount.
    if is_mounted(&outer).await? {
        let own = outer.clone();
        let unmount = aside(move || rustix::mount::unmount(own, UnmountFlags::NOFOLLOW));
        let _ = claim.during(format!("unmounting {} has not returned", outer.display()), unmount).await;
        ensure!(!is_mounted(&outer).await?, "{} is still mounted after {name}", outer.display());
    }
    Ok(())
}

/// Removes only what is empty, so no data is ever deleted. A block device's mount point is a file. This blocks.
fn remove_mount_point(base: &Path, relative: &Path) {
    let path = base.join(relative);
    if path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() == 0) {
        let _ = std::fs::remove_file(&path);
    }
    // The directories above these are shared with other volumes, whose mounts may be about to be made.
    let depth = if relative.starts_with("per-alloc") { 3 } else { 2 };
    path.ancestors().take(depth).for_each(|directory| _ = std::fs::remove_dir(directory));
}
