//! Dynamic host volumes: those that the servers have this node create, and those that an operator registers.

mod plugin;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::StreamExt;
use taskward_config::Cluster;
use taskward_nomad::messages::volumes::{Changed, HostVolume};
use taskward_runtime::blocking::aside;
use taskward_runtime::host::{DynamicVolume, Host};
use taskward_runtime::records::{read_record, write_record};
use taskward_supervisor::layout::Layout;
use taskward_sys::On;
use tokio::sync::watch;

use self::plugin::Plugins;

const RETRY: Duration = Duration::from_secs(15);
const RESTORED_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Volumes(Arc<Shared>);

struct Shared {
    record: PathBuf,
    plugins: Plugins,
    /// The volumes as they are on disk, by name. The lock is held while the record is written.
    stored: Mutex<BTreeMap<String, HostVolume>>,
    /// The names that a plugin is working on.
    busy: watch::Sender<Vec<String>>,
}

/// The right to change one volume.
struct Turn(Volumes, String);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.0.busy.send_modify(|busy| busy.retain(|name| *name != self.1));
    }
}

impl Volumes {
    pub fn load(cluster: &Cluster, layout: &Layout) -> Result<Self> {
        let record = layout.dynamic_volumes();
        let stored = read_record(&record).with_context(|| format!("read {}", record.display()))?;
        let plugins = Plugins {
            directory: cluster
                .volume_plugin_dir
                .clone()
                .unwrap_or_else(|| layout.root().join("host_volume_plugins")),
            volumes_dir: cluster.volumes_dir.clone().unwrap_or_else(|| layout.root().join("host_volumes")),
        };
        Ok(Self(Arc::new(Shared {
            record,
            plugins,
            stored: Mutex::new(stored),
            busy: watch::Sender::default(),
        })))
    }

    /// Adds the volumes of Nomad's client, which has run here since we did. It may have deleted some of ours.
    pub fn take_over(&self, theirs: Vec<HostVolume>) -> Result<()> {
        self.change(|stored| {
            stored.retain(|_, volume| Path::new(&volume.host_path).exists());
            stored.extend(theirs.into_iter().map(|volume| (volume.name.clone(), volume)));
        })
    }

    /// Makes the volumes known. Tasks wait for each until [`Self::restore`] has seen to it.
    pub fn announce(&self, host: &Host) {
        self.stored()
            .values()
            .for_each(|volume| publish(host, volume, Some("its plugin has not checked it yet".into())));
        set_plugin_versions(host, vec![(plugin::BUILT_IN.into(), "0.0.1".into())]);
    }

    /// Has each volume created again, as Nomad's client does at its start, since a plugin may have to mount it.
    pub async fn restore(&self, host: &Arc<Host>) {
        let versions = async {
            let this = self.clone();
            set_plugin_versions(host, aside(move || this.0.plugins.versions()).await.unwrap_or_default());
        };
        let mut names: Vec<String> = host.volumes.borrow().keys().cloned().collect();
        let volumes = async {
            while !names.is_empty() {
                let failed = futures_util::stream::iter(std::mem::take(&mut names))
                    .map(|name| async { self.restore_one(host, &name).await.is_err().then_some(name) });
                names =
                    failed.buffer_unordered(RESTORED_AT_ONCE).filter_map(std::future::ready).collect().await;
                if !names.is_empty() {
                    tokio::time::sleep(RETRY).await;
                }
            }
        };
        tokio::join!(versions, volumes);
    }

    async fn restore_one(&self, host: &Arc<Host>, name: &str) -> Result<()> {
        self.in_turn(host, name, |this, host, name| {
            let Some(volume) = this.stored().get(name).cloned() else { return Ok(()) };
            this.create(host, volume.clone()).map(drop).inspect_err(|error| {
                tracing::warn!("restore the host volume {name:?}: {error:#}");
                publish(host, &volume, Some(format!("it cannot be restored: {error:#}")));
            })
        })
        .await
    }

    pub async fn serve(&self, host: &Arc<Host>, verb: &str, volume: HostVolume) -> Result<Changed> {
        let (name, id, verb) = (volume.name.clone(), volume.id.clone(), verb.to_owned());
        ensure!(id.parse::<uuid::Uuid>().is_ok(), "{id:?} is not the id of a volume");
        let (host_path, capacity_bytes) = self
            .in_turn(host, &name, move |this, host, name| {
                let is_another = this.stored().get(name).is_some_and(|other| other.id != volume.id);
                match &*verb {
                    "Create" | "Register"
                        if is_another || host.reloadable.borrow().host_volumes.contains_key(name) =>
                    {
                        bail!("this node already has a volume named {name:?}")
                    }
                    "Create" | "Register" => this.create(host, volume),
                    "Delete" => {
                        this.0.plugins.delete(host, &volume)?;
                        if !is_another {
                            this.change(|stored| _ = stored.remove(name))?;
                            host.volumes.send_modify(|volumes| _ = volumes.remove(name));
                            host.node.send_modify(|_| ());
                        }
                        Ok(Default::default())
                    }
                    other => bail!("Taskward does not support the call HostVolume.{other}"),
                }
            })
            .await?;
        Ok(Changed { volume_name: name, volume_id: id, host_path, capacity_bytes })
    }

    /// The work blocks, and runs to its end even if the caller has gone, so that no volume is made and not recorded.
    async fn in_turn<T: Send + 'static>(
        &self,
        host: &Arc<Host>,
        name: &str,
        work: impl FnOnce(&Self, &Host, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let is_free = |busy: &Vec<String>| !busy.iter().any(|other| other == name);
        while !self.0.busy.send_if_modified(|busy| {
            is_free(busy) && {
                busy.push(name.into());
                true
            }
        }) {
            let _ = self.0.busy.subscribe().wait_for(is_free).await;
        }
        let (turn, host) = (Turn(self.clone(), name.into()), Arc::clone(host));
        aside(move || {
            let turn = turn;
            work(&turn.0, &host, &turn.1)
        })
        .await?
    }

    /// Returns the volume's path and size.
    fn create(&self, host: &Host, mut volume: HostVolume) -> Result<(String, i64)> {
        let mut bytes = 0;
        if !volume.plugin.is_empty() {
            (volume.host_path, bytes) = self.0.plugins.create(host, &volume)?;
        }
        ensure!(
            volume.host_path.starts_with('/'),
            "the volume's path {:?} is not absolute",
            volume.host_path
        );
        std::fs::metadata(&volume.host_path).on("find the volume at", &volume.host_path)?;
        self.change(|stored| _ = stored.insert(volume.name.clone(), volume.clone()))?;
        publish(host, &volume, None);
        Ok((volume.host_path, bytes))
    }

    fn change(&self, edit: impl FnOnce(&mut BTreeMap<String, HostVolume>)) -> Result<()> {
        let mut stored = self.stored();
        let mut next = stored.clone();
        edit(&mut next);
        if next != *stored {
            write_record(&self.0.record, &serde_json::to_string(&next)?)?;
        }
        *stored = next;
        Ok(())
    }

    fn stored(&self) -> MutexGuard<'_, BTreeMap<String, HostVolume>> {
        self.0.stored.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn publish(host: &Host, volume: &HostVolume, delay: Option<String>) {
    let known = DynamicVolume { id: volume.id.clone(), path: volume.host_path.clone().into(), delay };
    host.volumes.send_modify(|volumes| _ = volumes.insert(volume.name.clone(), known));
    // The servers mark a volume as ready once the node's fingerprint has it.
    host.node.send_modify(|_| ());
}

fn set_plugin_versions(host: &Host, versions: Vec<(String, String)>) {
    let facts = versions
        .into_iter()
        .map(|(name, version)| (format!("attr.plugins.host_volume.{name}.version"), version));
    host.node.send_modify(|node| Arc::make_mut(node).facts.extend(facts));
}
