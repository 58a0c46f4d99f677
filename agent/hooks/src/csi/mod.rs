//! CSI volumes, in a cluster.
//!
//! | Module | Concern |
//! |---|---|
//! | `plugins`, `probe` | the tasks that are plugins, and their health |
//! | `claim` | what is recorded of one allocation's use of one volume |
//! | `mount`, `release` | the steps before its tasks start, and after they have ended |
//! | `calls` | what the servers ask of plugins |
//!
//! Each step is recorded before it is taken, and may be repeated. So any agent carries on where the last one ended.

mod calls;
mod claim;
mod mount;
mod plugins;
mod probe;
mod release;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use taskward_grpc::csi::{Filesystem, Number, Usage};
use taskward_model::ids::AllocId;
use taskward_model::job::CsiUsage;
use taskward_model::lifecycle::{Alloc, Awaited, Wait};
use taskward_model::time::Wall;
use taskward_nomad::messages::csi::MountOptions;
use taskward_runtime::context::{TaskContext, csi};
use taskward_runtime::driver::Drivers;
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::host::Host;
use tokio::time::{sleep, timeout};

use self::claim::{Claim, Claims, Key};
pub use self::plugins::Plugins;
use crate::clients::Clients;

/// The limit on each call to a plugin, as in Nomad.
const CALL_TIMEOUT: Duration = Duration::from_mins(2);
/// A call to the servers may include one to a controller.
const SERVER_TIMEOUT: Duration = Duration::from_secs(150);
/// How long a start waits for a volume.
const START_TIMEOUT: Duration = Duration::from_hours(1);
/// A step is reported once it has taken this long.
const SLOW: Duration = Duration::from_secs(1);

pub struct Csi {
    pub plugins: Arc<Plugins>,
    host: Arc<Host>,
    clients: Arc<Clients>,
    claims: Claims,
}

impl Csi {
    pub fn load(host: &Arc<Host>, clients: &Arc<Clients>) -> Arc<Self> {
        let (plugins, claims) = (Plugins::new(host), Claims::load(&host.layout));
        Arc::new(Self { plugins, host: Arc::clone(host), clients: Arc::clone(clients), claims })
    }

    /// Returns once all of the group's volumes are mounted, and the task has its directories if it is a plugin.
    pub async fn ready(self: &Arc<Self>, context: &TaskContext) -> Result<()> {
        plugins::make_directories(context).await?;
        let (state, mut paths) = (&context.alloc.state, BTreeMap::new());
        for (name, volume) in context.alloc.group().into_iter().flat_map(|group| &group.volumes) {
            let Some(usage) = &volume.csi else { continue };
            let claim = self.claims.get_or_add(Key {
                namespace: state.job.namespace.to_string(),
                volume: volume.source(state.index),
                alloc: state.id,
                read_only: volume.read_only,
                attachment_mode: usage.attachment_mode.clone(),
                access_mode: usage.access_mode.clone(),
            });
            let path = tokio::select! {
                mounted = self.mount(&claim, usage) => mounted?,
                never = report_waits(context, &claim) => never,
            };
            paths.insert(name, path);
        }
        if !paths.is_empty() {
            context
                .hook_state()
                .put(csi::PUBLISHED, &paths)
                .map_err(|error| StartError::Hook(format!("{error:#}")))?;
            context.report_wait(None).await;
        }
        Ok(())
    }

    /// Follows the allocation's state.
    pub fn update(&self, alloc: &Alloc, drivers: &Drivers) {
        self.plugins.update(alloc, drivers);
        if alloc.is_stopping() && alloc.group().is_some_and(|group| !group.volumes.is_empty()) {
            self.claims
                .matching(|claim| claim.key.alloc == alloc.state.id)
                .iter()
                .for_each(|claim| claim.is_leaving.store(true, Ordering::Relaxed));
        }
    }

    /// Begins to unmount and release the volumes of an allocation that has ended.
    pub fn release(self: &Arc<Self>, alloc: AllocId) {
        for claim in self
            .claims
            .matching(|claim| claim.key.alloc == alloc)
            .into_iter()
            .filter(|claim| claim.begin_release())
        {
            let this = Arc::clone(self);
            tokio::spawn(async move { this.give_up(&claim).await });
        }
    }

    /// Whether the servers may have all of the allocation's volumes detached.
    pub fn is_detachable(&self, alloc: AllocId) -> bool {
        self.claims
            .matching(|claim| claim.key.alloc == alloc)
            .iter()
            .all(|claim| self.claims.is_detachable(claim))
    }

    /// The allocations that have claims.
    pub fn holders(&self) -> impl Iterator<Item = AllocId> + use<> {
        self.claims.matching(|_| true).into_iter().map(|claim| claim.key.alloc)
    }

    /// Each ended allocation whose volume is slow to be released, since when, and what that waits for.
    pub fn slow_releases(&self) -> Vec<(AllocId, Wall, String)> {
        let describe = |claim: Arc<Claim>| {
            let (since, text) = claim.slow_step()?;
            Some((
                claim.key.alloc,
                since,
                format!("the volume {:?} is not released yet: {text}", claim.key.volume),
            ))
        };
        self.claims.matching(Claim::is_released).into_iter().filter_map(describe).collect()
    }

    /// What a plugin's stop has to wait for, if it is unmounting volumes. The servers stop the plugins of a drained node
    /// as soon as the last other allocation has ended.
    pub fn delay_stop(
        &self,
        context: &TaskContext,
        kill_timeout: Duration,
    ) -> Option<impl Future<Output = ()> + Send + use<>> {
        let plugin = context.task.csi_plugin.as_ref().filter(|plugin| plugin.serves_node)?;
        let unmounting = self
            .claims
            .matching(|claim| claim.is_released() && claim.source().is_some_and(|it| it.plugin == plugin.id));
        (!unmounting.is_empty()).then_some(async move {
            let all = futures_util::future::join_all(unmounting.iter().map(|claim| claim.unmounted()));
            let _ = timeout(kill_timeout * 3 / 4, all).await;
        })
    }
}

async fn report_waits<T>(context: &TaskContext, claim: &Claim) -> T {
    loop {
        sleep(SLOW / 2).await;
        if let Some((_, text)) = claim.slow_step() {
            let text = format!("Waiting for the volume {:?}: {text}", claim.key.volume);
            context
                .report_wait(Some(Wait { subject: Awaited::Volume, text, time_limit: START_TIMEOUT }))
                .await;
        }
    }
}

/// How a volume is used, in CSI's terms.
fn usage(attachment_mode: &str, access_mode: &str, options: &MountOptions) -> Usage {
    let number = CsiUsage::ACCESS_MODES
        .iter()
        .position(|mode| *mode == access_mode)
        .map_or(0, |index| index as i32 + 1);
    numbered_usage(attachment_mode == CsiUsage::BLOCK_DEVICE, number, options)
}

fn numbered_usage(is_block: bool, number: i32, options: &MountOptions) -> Usage {
    let filesystem = Filesystem { kind: options.fs_type.clone(), flags: options.mount_flags.clone() };
    Usage {
        block: is_block.then_some(()),
        mount: (!is_block).then_some(filesystem),
        access_mode: Some(Number { number }),
    }
}
