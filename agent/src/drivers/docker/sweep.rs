//! Watches over the Engine as a whole: its health, and the containers and images that we have left in it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use taskward_supervisor::layout::Layout;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until, timeout};

use super::engine::{Container, Engine, Health};
use crate::host::Host;
use crate::metrics::METRICS;
use crate::reconciler::Handle;
use crate::records::write_record;

const INTERVAL: Duration = Duration::from_mins(1);
/// The Engine can fail a removal by writing to the container's directory meanwhile, and may still be
/// carrying out a dead agent's requests. After either, the pause between sweeps doubles from this.
const SOON: Duration = Duration::from_secs(2);
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(20);

/// For as long as the agent runs.
pub async fn tend(host: Arc<Host>, reconciler: Handle) {
    if host.config.docker.enabled {
        // The servers place work by the driver's health, so there it is always wanted.
        let _interest = host.config.cluster().map(|_| host.docker.engine.interest());
        tokio::join!(host.docker.engine.monitor(), publish(&host), sweep(&host, &reconciler));
    }
}

async fn publish(host: &Host) {
    let (mut changes, config) = (host.docker.engine.changes(), &host.config.docker);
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
                host.node.send_modify(|node| Arc::make_mut(node).facts.extend(facts));
            }
            Health::Down(cause) if was_up => {
                tracing::warn!("the docker driver is unhealthy, because {cause}; containers run on")
            }
            Health::Down(_) | Health::Unknown => {}
        }
    }
}

/// Whenever the Engine comes back, and now and then.
async fn sweep(host: &Arc<Host>, reconciler: &Handle) {
    let (docker, mut changes) = (&host.docker, host.docker.engine.changes());
    let (mut sweep_at, mut pause) = (Instant::now(), SOON);
    while changes.wait_for(|health| matches!(health, Health::Up(_))).await.is_ok() {
        if sweep_at <= Instant::now() {
            (sweep_at, pause) = (Instant::now() + pause, INTERVAL.min(2 * pause));
            leftovers(host, reconciler).await.unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
        let due = match host.config.docker.image_delay {
            Some(delay) => docker.images.collect(&docker.engine, delay).await,
            None => None,
        };
        tokio::select! {
            () = sleep_until(due.map_or(sweep_at, |due| due.min(sweep_at))) => {}
            () = docker.images.released.notified() => {}
            () = docker.untidy.notified() => (sweep_at, pause) = (sweep_at.min(Instant::now() + SOON), SOON),
            _ = changes.changed() => (sweep_at, pause) = (Instant::now(), SOON),
        }
    }
}

async fn leftovers(host: &Arc<Host>, reconciler: &Handle) -> anyhow::Result<()> {
    for container in host.docker.engine.containers(None).await? {
        let Container { run, is_of_this_boot, .. } = container.clone();
        let is_stray = reconciler.call(move |reconciler| match is_of_this_boot {
            true => reconciler.is_stray(&run),
            false => !reconciler.is_unread(&run),
        });
        let is_stray = is_stray.await.unwrap_or(false);
        if is_stray {
            remove(host, &container).await;
        }
    }
    Ok(())
}

/// Returns whether it is gone.
pub(super) async fn remove(host: &Host, container: &Container) -> bool {
    match host.docker.engine.remove(&container.id).await {
        Ok(()) => {}
        // Another removal is under way, which may yet fail.
        Err(error) if error.is(409) => return false,
        Err(error) => {
            tracing::warn!(run = container.run.cgroup(), "{error}; it will be tried again");
            return false;
        }
    }
    true
}

/// So that `teardown`, which has no configuration, finds the Engine that we are about to use.
pub(super) async fn note_engine(host: &Host) -> crate::drivers::Result<()> {
    let (path, socket) =
        (host.layout.engine_record(), host.docker.engine.socket.to_string_lossy().into_owned());
    static ONE_AT_A_TIME: tokio::sync::Mutex<bool> = tokio::sync::Mutex::const_new(false);
    let mut is_noted = ONE_AT_A_TIME.lock().await;
    if !*is_noted {
        // A full disk must not stop a restart for the sake of what is there already.
        let note = move || match std::fs::read_to_string(&path) {
            Ok(noted) if noted == socket => Ok(()),
            _ => write_record(&path, &socket),
        };
        spawn_blocking(note).await??;
        *is_noted = true;
    }
    Ok(())
}

/// For a data directory that has no agent. It blocks.
pub fn remove_all(layout: &Layout) -> anyhow::Result<()> {
    let Ok(socket) = std::fs::read_to_string(layout.engine_record()) else { return Ok(()) };
    let engine = Engine::new(socket.into(), layout.instance(), String::new());
    crate::blocking::block_on(async {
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
