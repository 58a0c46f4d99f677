//! Watches over the Engine as a whole: its health, and the containers and images that we have left in it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use taskward_runtime::metrics::METRICS;
use taskward_runtime::records::write_record;
use taskward_runtime::report::RunUse;
use taskward_supervisor::layout::Layout;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until, timeout};

use crate::engine::{Engine, Health};
use crate::{Docker, monitor};

const INTERVAL: Duration = Duration::from_mins(1);
/// The Engine can fail a removal by writing to the container's directory meanwhile, and may still be
/// carrying out a dead agent's requests. After either, the pause between sweeps doubles from this.
const SOON: Duration = Duration::from_secs(2);
const DETAILS_TIMEOUT: Duration = Duration::from_secs(3);
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(20);

/// Monitors and sweeps the Engine for as long as the agent runs.
pub async fn run(docker: &Arc<Docker>) {
    if docker.host.config.docker.enabled {
        // The servers place work by the driver's health, so in a cluster it is always kept current.
        let _interest = docker.host.config.cluster().map(|_| docker.engine.interest());
        tokio::join!(docker.engine.monitor(), publish(docker), sweep(docker));
    }
}

async fn publish(docker: &Docker) {
    let (mut changes, config) = (docker.engine.changes(), &docker.host.config.docker);
    let mut was_up = false;
    while changes.changed().await.is_ok() {
        let health = changes.borrow_and_update().clone();
        METRICS.docker_healthy.set(matches!(health, Health::Up(_)).into());
        match health {
            Health::Up(version) => {
                tracing::info!(version, "the Docker Engine answers");
                was_up = true;
                let facts = [
                    ("", Some("1".to_owned())),
                    (".version", Some(version)),
                    (".os_type", Some("linux".into())),
                    (".privileged.enabled", config.allow_privileged.then(|| "true".into())),
                    (".volumes.enabled", config.volumes_enabled.then(|| "true".into())),
                    (".pids.limit", config.pids_limit.map(|limit| limit.to_string())),
                ];
                let facts = facts
                    .into_iter()
                    .filter_map(|(name, value)| Some((format!("attr.driver.docker{name}"), value?)));
                let details = timeout(DETAILS_TIMEOUT, details(docker)).await.unwrap_or_default();
                docker.host.node.send_modify(|node| Arc::make_mut(node).facts.extend(facts.chain(details)));
            }
            Health::Down(cause) if was_up => {
                tracing::warn!("the docker driver is unhealthy, because {cause}; containers run on")
            }
            Health::Down(_) | Health::Unknown => {}
        }
    }
}

/// The attributes that take calls of their own. One that the Engine does not give is left out.
async fn details(docker: &Docker) -> Vec<(String, String)> {
    let Ok(client) = docker.engine.client() else { return Vec::new() };
    let runtimes = client.info().await.ok().and_then(|info| {
        let mut names: Vec<_> = info.runtimes?.into_keys().collect();
        names.sort();
        Some(names.join(","))
    });
    let bridge = client.inspect_network("bridge", None).await.ok();
    let gateway = bridge.and_then(|bridge| bridge.ipam?.config?.into_iter().next()?.gateway);
    let all = [("runtimes", runtimes), ("bridge_ip", gateway)];
    all.into_iter().filter_map(|(name, value)| Some((format!("attr.driver.docker.{name}"), value?))).collect()
}

/// Sweeps periodically, and whenever the Engine comes back.
async fn sweep(docker: &Arc<Docker>) {
    let mut changes = docker.engine.changes();
    let (mut sweep_at, mut pause) = (Instant::now(), SOON);
    while changes.wait_for(|health| matches!(health, Health::Up(_))).await.is_ok() {
        if sweep_at <= Instant::now() {
            (sweep_at, pause) = (Instant::now() + pause, INTERVAL.min(2 * pause));
            leftovers(docker).await.unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
        let due = match docker.host.config.docker.image_delay {
            Some(delay) => docker.images.collect(&docker.engine, delay).await,
            None => None,
        };
        tokio::select! {
            () = sleep_until(due.map_or(sweep_at, |due| due.min(sweep_at))) => {}
            () = docker.images.released.notified() => {}
            () = docker.sweep_soon.notified() => (sweep_at, pause) = (sweep_at.min(Instant::now() + SOON), SOON),
            _ = changes.changed() => (sweep_at, pause) = (Instant::now(), SOON),
        }
    }
}

async fn leftovers(docker: &Arc<Docker>) -> anyhow::Result<()> {
    for container in docker.engine.containers(None).await? {
        let run = &container.run;
        match docker.reporter.use_of(run.clone(), container.is_of_this_boot).await {
            RunUse::Needed => {}
            // Its monitor may still have output to recover from it.
            RunUse::Over if container.is_of_this_boot => {
                monitor::track(docker, run);
                monitor::release(docker, run);
            }
            _ if monitor::is_reattaching(docker, run) => {}
            RunUse::Over | RunUse::Unknown => _ = docker.engine.try_remove(&container).await,
        }
    }
    Ok(())
}

/// Records the Engine's socket, so that `teardown`, which has no configuration, can find it.
pub(super) async fn note_engine(docker: &Docker) -> taskward_runtime::error::Result<()> {
    let (path, socket) =
        (docker.host.layout.engine_record(), docker.engine.socket.to_string_lossy().into_owned());
    static ONE_AT_A_TIME: tokio::sync::Mutex<bool> = tokio::sync::Mutex::const_new(false);
    let mut is_noted = ONE_AT_A_TIME.lock().await;
    if !*is_noted {
        // Skip the write if the record is current, so that a full disk does not prevent a restart.
        let note = move || match std::fs::read_to_string(&path) {
            Ok(noted) if noted == socket => Ok(()),
            _ => write_record(&path, &socket),
        };
        spawn_blocking(note).await??;
        *is_noted = true;
    }
    Ok(())
}

/// Removes the containers of a data directory that has no running agent. This blocks.
pub fn remove_all(layout: &Layout) -> anyhow::Result<()> {
    let Ok(socket) = std::fs::read_to_string(layout.engine_record()) else { return Ok(()) };
    let engine = Engine::new(socket.into(), layout.instance(), String::new());
    taskward_runtime::blocking::block_on(async {
        if let Health::Down(cause) = engine.probe().await {
            anyhow::bail!(cause);
        }
        for container in timeout(TEARDOWN_TIMEOUT, engine.containers(None))
            .await
            .context("the Engine does not answer")??
        {
            match timeout(TEARDOWN_TIMEOUT, engine.remove(&container.id))
                .await
                .context("the Engine does not answer")?
            {
                Err(error) if error.is(409) => {}
                other => other?,
            }
        }
        Ok(())
    })
}
