//! Ends everything of a data directory, with no help from an agent or a supervisor.

use std::time::Duration;

use anyhow::Result;
use taskward_config::Config;
use taskward_hooks::clients::Clients;
use taskward_hooks::{network, revocation, services};
use taskward_reconciler::store::{Store, unstored};
use taskward_supervisor::layout::Layout;
use taskward_supervisor::main_cgroup;
use taskward_sys::controllers::Controllers;
use taskward_sys::{lock, mount};

use super::kernel::remove_tree;
use super::shutdown::Invocation;
use super::systemd;

const TIMEOUT: Duration = Duration::from_secs(30);

/// Files stay: logs, allocation directories and the store. Returns `false` if no agent ever ran here.
pub fn run(layout: &Layout) -> Result<bool> {
    // The directory may be anyone's, Nomad's included, and then its mounts are not ours to touch.
    if !layout.agent_lock().exists() {
        return Ok(false);
    }
    if let Err(error) = systemd::stop_units(layout) {
        eprintln!("warning: {error:#}");
    }
    // Kill the agent first, since it replaces supervisors. Holding the locks keeps both from returning.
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

    taskward_plugins::remove_all(layout, |warning| eprintln!("warning: {warning}"))?;
    if let Some(tree) = layout.cgroup_tree()? {
        let external = tree.descendants()?.into_iter().filter_map(|(run, _)| main_cgroup(&run));
        let controllers = Controllers::of(&tree)?;
        for cgroup in [tree.clone()].into_iter().chain(external) {
            controllers.thaw(&cgroup).and_then(|()| cgroup.kill_and_wait(TIMEOUT))?;
        }
        if let Err(error) = taskward_docker::remove_all(layout) {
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
    mount::detach_beneath(&layout.csi())?;
    if mount::is_mount_point(&layout.pins()).unwrap_or(false) {
        // Unpin first, because a copy of the mount in another namespace would keep the BPF objects alive.
        taskward_ebpf::uninstall(&layout.pins())?;
    }
    for path in [layout.pins(), layout.runtime(), layout.sockets(), layout.csi()] {
        while mount::is_mount_point(&path).unwrap_or(false) {
            mount::detach(&path)?;
        }
    }
    for path in [layout.api_socket(), layout.agent_pid(), layout.supervisor_pid()] {
        let _ = std::fs::remove_file(path);
    }
    Ok(true)
}

/// Removes what is left in Consul and Vault once all tasks have ended. This blocks.
pub fn withdraw(layout: &Layout, config: Option<&Config>, warn: impl Fn(String)) {
    let consul = config.map(|config| config.consul.endpoint.clone());
    if let Err(error) = services::consul::remove_all(layout, consul.unwrap_or_default()) {
        warn(format!("services may remain in Consul until an agent runs here again: {error:#}"));
    }
    // Without the configuration we do not know where a token may be sent.
    let Some(config) = config else { return };
    if let Err(error) = revocation::revoke_all(layout, &Clients::new(config)) {
        warn(format!("some tokens stay valid until they expire: {error:#}"));
    }
}

/// Marks every job as stopped, so that an agent started here later does not run it again.
fn stop_jobs(layout: &Layout) -> Result<()> {
    if layout.store().exists() {
        let (mut store, mut contents) = Store::open(layout)?;
        unstored::merge(layout, &mut contents);
        contents.jobs.iter_mut().for_each(|job| job.stopped = true);
        store.write(&contents, &[], true)?;
    }
    Ok(())
}
