//! Ends everything of a data directory, with no help from an agent or a supervisor.

use std::time::Duration;

use anyhow::Result;
use taskward_config::Config;
use taskward_supervisor::layout::Layout;
use taskward_supervisor::main_cgroup;
use taskward_sys::cgroup::Cgroup;
use taskward_sys::controllers::Controllers;
use taskward_sys::{lock, mount};

use crate::daemon::{CREATED_MARK, Invocation};
use crate::drivers::docker;
use crate::store::{Store, unstored};
use crate::supplies::revocation::{self, Issuers};
use crate::web::Api;
use crate::{network, services};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Files stay: logs, allocation directories and the store. Returns `false` if no agent ever ran here.
pub fn run(layout: &Layout) -> Result<bool> {
    // The directory may be anyone's, Nomad's included, and then its mounts are not ours to touch.
    if !layout.agent_lock().exists() {
        return Ok(false);
    }
    if let Err(error) = crate::daemon::systemd::stop_units(layout) {
        eprintln!("warning: {error:#}");
    }
    // The agent first, since it replaces supervisors. Holding the locks keeps both from returning.
    let mut locks = Vec::new();
    for path in [layout.agent_lock(), layout.supervisor_lock()] {
        locks.push(loop {
            lock::kill_holder(&path, TIMEOUT)?;
            if let Some(lock) = lock::acquire(&path)? {
                break lock;
            }
        });
    }
    lock::kill_holder(&layout.holder_lock(), TIMEOUT)?;
    if let Err(error) = stop_jobs(layout) {
        eprintln!("warning: the jobs could not be marked as stopped, so a new agent may run them: {error:#}");
    }

    if let Some(tree) = layout.cgroup_tree()? {
        let guests = tree.descendants()?.into_iter().filter_map(|(run, _)| main_cgroup(&run));
        [tree.clone()].into_iter().chain(guests).try_for_each(|cgroup| cgroup.kill_and_wait(TIMEOUT))?;
        if let Err(error) = docker::remove_all(layout) {
            eprintln!(
                "warning: stopped containers remain until an agent or `teardown` runs here again: {error:#}"
            );
        }
        remove_tree(&tree)?;
    }
    let invocation = Invocation::read(layout).ok().flatten();
    let config = invocation.and_then(|last| taskward_config::load(&last.paths).ok());
    withdraw(layout, config.as_ref().map(|loaded| &loaded.config), |warning| eprintln!("warning: {warning}"));
    network::remove_all(layout)?;
    mount::detach_beneath(&layout.runtime())?;
    mount::detach_beneath(&layout.allocs())?;
    if mount::is_mount_point(&layout.pins()).unwrap_or(false) {
        // Unpinned first, because a copy of the mount in another namespace would keep them alive.
        taskward_ebpf::uninstall(&layout.pins())?;
    }
    for path in [layout.pins(), layout.runtime()] {
        while mount::is_mount_point(&path).unwrap_or(false) {
            mount::detach(&path)?;
        }
    }
    for path in [layout.api_socket(), layout.agent_pid(), layout.supervisor_pid()] {
        let _ = std::fs::remove_file(path);
    }
    Ok(true)
}

/// Removes what tasks that have all ended still have in Consul and Vault. It blocks.
pub fn withdraw(layout: &Layout, config: Option<&Config>, warn: impl Fn(String)) {
    let consul = config.map(|config| config.consul.endpoint.clone());
    if let Err(error) = services::consul::remove_all(layout, consul.clone().unwrap_or_default()) {
        warn(format!("services may remain in Consul until an agent runs here again: {error:#}"));
    }
    // Without the configuration we do not know where a token may be sent.
    let Some(consul) = consul.map(Api::consul) else { return };
    let vault =
        config.and_then(|config| config.vault.as_ref()).map(|vault| Api::vault(vault.endpoint.clone()));
    if let Err(error) = revocation::revoke_all(layout, Issuers { vault: vault.as_ref(), consul: &consul }) {
        warn(format!("some tokens stay valid until they expire: {error:#}"));
    }
}

/// So that an agent started here later brings nothing back.
fn stop_jobs(layout: &Layout) -> Result<()> {
    if layout.store().exists() {
        let (mut store, mut contents) = Store::open(layout)?;
        unstored::merge(layout, &mut contents);
        contents.jobs.iter_mut().for_each(|job| job.stopped = true);
        store.write(&contents, &[], true)?;
    }
    Ok(())
}

/// Removes an empty tree, and those of its ancestors that an agent made and no other uses.
pub fn remove_tree(tree: &Cgroup) -> taskward_sys::Result<()> {
    let controllers = Controllers::of(tree)?;
    controllers.remove(tree)?;
    for removed in controllers.twins(tree).map(|(_, twin)| twin).chain([tree.clone()]) {
        for ancestor in removed.path().ancestors().skip(1).map(Cgroup::at).filter(Cgroup::exists) {
            if !ancestor.note(CREATED_MARK).is_ok_and(|mark| mark.is_some()) || ancestor.remove().is_err() {
                break;
            }
        }
    }
    Ok(())
}
