//! A group's own network namespace, and its attachment to the bridge.
//!
//! ```text
//! run/networks-v1/<alloc>/namespace   the mount that keeps it alive
//! run/networks-v1/<alloc>/record      what the plugins were asked, and how far they got
//! run/networks-v1/<alloc>/rules       the firewall rules that they made
//! run/networks-v1/<alloc>/lock        held by us, and by any plugin that outlives us
//! ```
//!
//! All of it lives exactly as long as the kernel's rules do: past our restarts, and not past a reboot.

mod cni;
pub mod custom;
mod flows;
pub(crate) mod repair;
mod rules;

use std::collections::HashMap;
use std::fs::{self, File};
use std::net::IpAddr;
use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::thread::UnshareFlags;
use serde_json::Value;
use taskward_config::Bridge;
use taskward_model::ids::AllocId;
use taskward_model::job::{DriverName, Network, NetworkMode};
use taskward_model::lifecycle::{Awaited, Wait};
use taskward_runtime::blocking::aside;
use taskward_runtime::context::TaskContext;
use taskward_runtime::host::Host;
use taskward_runtime::netns::{directory, namespace};
use taskward_supervisor::layout::Layout;
use taskward_sys::{On, mount};
use tokio::sync::{Notify, OwnedMutexGuard, Semaphore};

use self::cni::Attachment;
pub use self::cni::Plugins;

/// The plugins mostly wait for one lock in the kernel, so more at once would be no faster.
const AT_ONCE: usize = 4;
/// Setup and cleanup have separate permits, so that no start waits for a cleanup.
static BUILDING: Semaphore = Semaphore::const_new(AT_ONCE);
static DISMANTLING: Semaphore = Semaphore::const_new(AT_ONCE);
/// Only one group at a time makes rules. Meanwhile another makes its namespace, or saves its rules.
const JOINING_AT_ONCE: u32 = 2;
static JOINING: Semaphore = Semaphore::const_new(JOINING_AT_ONCE as usize);
/// Long enough for thousands of groups to join the bridge.
const TIMEOUT: Duration = Duration::from_mins(15);
/// Shorter waits are not reported as task events.
const BRIEF: Duration = Duration::from_secs(2);

pub struct Networks {
    /// The CNI plugins, or the reason that bridge networking is unavailable.
    pub plugins: Result<Plugins, String>,
    pub custom: custom::Chains,
    locks: NetworkLocks,
    added: Notify,
}

impl Networks {
    /// This blocks.
    pub fn new(plugins: Result<Plugins, String>, bridge: &Bridge) -> Self {
        let (custom, faults) = custom::load(&bridge.cni_config_dir);
        faults.iter().for_each(|fault| tracing::warn!("{fault}"));
        Self { plugins, custom, locks: NetworkLocks::default(), added: Notify::new() }
    }

    /// Fails with what the node lacks for such a network. Returns the plugins of one that is the operator's.
    pub fn admit(&self, network: &Network) -> Result<&[Value], String> {
        match network.mode {
            NetworkMode::Host => Ok(&[]),
            NetworkMode::Bridge | NetworkMode::None => {
                self.plugins.as_ref().map(|_| &[][..]).map_err(String::clone)
            }
            NetworkMode::Cni => self.custom.get(&network.cni_name).map(Vec::as_slice).ok_or_else(|| {
                format!("there is no CNI network {:?} in the node's `cni_config_dir`", network.cni_name)
            }),
        }
    }
}

/// Keeps the work on each allocation's network in order.
#[derive(Default)]
struct NetworkLocks(Mutex<HashMap<AllocId, Arc<tokio::sync::Mutex<()>>>>);

struct NetworkLock(OwnedMutexGuard<()>);

impl NetworkLocks {
    async fn take(&self, alloc: AllocId) -> NetworkLock {
        NetworkLock(self.of(alloc).lock_owned().await)
    }

    fn try_take(&self, alloc: AllocId) -> Option<NetworkLock> {
        self.of(alloc).try_lock_owned().ok().map(NetworkLock)
    }

    fn of(&self, alloc: AllocId) -> Arc<tokio::sync::Mutex<()>> {
        Arc::clone(self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(alloc).or_default())
    }
}

impl NetworkLock {
    /// Once begun, the work runs to its end and keeps the lock, even if nobody waits for it.
    async fn run<T: Send + 'static>(
        self,
        slots: &'static Semaphore,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let held = (self.0, slots.acquire().await?);
        aside(move || {
            let _held = held;
            work()
        })
        .await?
    }
}

/// Creates the network that the allocation's mode requires, unless it exists. Returns its address.
pub async fn ensure(networks: &Networks, context: &TaskContext) -> Result<Option<IpAddr>> {
    let TaskContext { host, alloc, .. } = context;
    let Some(network) = alloc.group().map(|group| &group.network).filter(|it| it.mode != NetworkMode::Host)
    else {
        return Ok(None);
    };
    let (id, custom) = (alloc.state.id, networks.admit(network).map_err(anyhow::Error::msg)?);
    let has_ipv6 = network.mode == NetworkMode::Cni || host.config.client.bridge.subnet_ipv6.is_some();
    if let Some((request, port)) = alloc.ports().find(|(_, port)| port.address.is_ipv6() && !has_ipv6) {
        bail!(
            "the port {:?} is on {}, and the node has no `bridge_network_subnet_ipv6`",
            request.label,
            port.address.ip()
        );
    }
    let wanted = Attachment::new(host, alloc, network, custom);
    let text = if wanted.joins_bridge() {
        "Waiting for its group to join the bridge, which groups do one at a time"
    } else {
        "Waiting for its group's network"
    };
    let has_container = alloc
        .group()
        .is_some_and(|group| group.tasks.values().any(|task| task.driver.is(DriverName::Docker)));
    let mut built = pin!(build(networks, host, id, wanted, has_container));
    if let Ok(result) = tokio::time::timeout(BRIEF, &mut built).await {
        return result;
    }
    let wait = Wait { subject: Awaited::Network, text: text.into(), time_limit: TIMEOUT };
    // Keep polling the build while reporting, or it could be given a permit and hold it unused.
    let ((), result) = tokio::join!(context.report_wait(Some(wait)), built);
    context.report_wait(None).await;
    result
}

/// An existing network needs no permit, so another group's hung plugin cannot delay a restart.
async fn build(
    networks: &Networks,
    host: &Host,
    alloc: AllocId,
    wanted: Attachment,
    has_container: bool,
) -> Result<Option<IpAddr>> {
    let lock_held = networks.locks.take(alloc).await;
    let (directory, namespace) = (directory(&host.layout, alloc), namespace(&host.layout, alloc));
    let own = directory.clone();
    let found = aside(move || Attachment::load(&own)).await??;
    if let Some(found) = found.as_ref().filter(|found| found.serves_as(&wanted)) {
        return Ok(found.address());
    }
    let slots = if wanted.may_make_rules() { &JOINING } else { &BUILDING };
    let make = move || {
        fs::create_dir_all(&directory).on("create", &directory)?;
        let lock = lock(&directory)?;
        // The setup was interrupted, or the dynamic ports were chosen again. Either way no task uses the namespace.
        found.map_or(Ok(()), |found| found.undo(&directory, &lock))?;
        create_namespace(&namespace, has_container)?;
        wanted.make(&directory, &lock)
    };
    lock_held.run(slots, make).await.inspect(|_| networks.added.notify_one())
}

/// Removes the network, retrying until that works, since the allocation's ports are not free before then.
pub async fn dismantle(networks: &Networks, host: &Host, alloc: AllocId) {
    let mut pause = Duration::from_secs(1);
    loop {
        let layout = host.layout.clone();
        let removed =
            networks.locks.take(alloc).await.run(&DISMANTLING, move || remove(&layout, alloc)).await;
        let Err(error) = removed else { break };
        tracing::error!(
            alloc = alloc.short(),
            "its ports stay leased until its network is removed: {error:#}"
        );
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_mins(1));
    }
    networks.locks.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&alloc);
}

/// Removes every network of a data directory that has no running agent. This blocks.
pub fn remove_all(layout: &Layout) -> Result<()> {
    let names = fs::read_dir(layout.networks()).into_iter().flatten().flatten();
    names
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .try_for_each(|alloc| remove(layout, alloc))
}

fn remove(layout: &Layout, alloc: AllocId) -> Result<()> {
    let (directory, namespace) = (directory(layout, alloc), namespace(layout, alloc));
    if !directory.exists() {
        return Ok(());
    }
    let lock = lock(&directory)?;
    Attachment::load(&directory)?.map_or(Ok(()), |found| found.undo(&directory, &lock))?;
    if mount::is_mount_point(&namespace).unwrap_or(false) {
        mount::detach(&namespace)?;
    }
    Ok(fs::remove_dir_all(&directory).on("remove", &directory)?)
}

/// Takes the lock, waiting for any plugin that a killed agent left running.
fn lock(directory: &Path) -> Result<File> {
    let path = directory.join("lock");
    let file = File::options().create(true).append(true).open(&path).on("open", &path)?;
    let began = Instant::now();
    while file.try_lock().is_err() {
        ensure!(began.elapsed() < cni::TIMEOUT, "a CNI plugin that an earlier agent started has not ended");
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(file)
}

fn create_namespace(path: &Path, has_container: bool) -> Result<()> {
    if mount::is_mount_point(path).unwrap_or(false) {
        return Ok(());
    }
    File::create(path).on("create", path)?;
    let create = || {
        // SAFETY: only this thread's network namespace changes, and it shares its descriptors as before.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        // Docker lets any user bind low ports and ping in the namespaces that it makes, and images rely on that.
        for (name, value) in [("ip_unprivileged_port_start", "0"), ("ping_group_range", "0 2147483647")]
            .into_iter()
            .filter(|_| has_container)
        {
            fs::write(Path::new("/proc/sys/net/ipv4").join(name), value)
                .unwrap_or_else(|error| tracing::warn!("set {name} for a group: {error}"));
        }
        rustix::mount::mount_bind("/proc/thread-self/ns/net", path)
    };
    let created = std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, create).map(|thread| thread.join())
    })?;
    Ok(created.ok().context("a thread has failed")?.on("create a network namespace at", path)?)
}
