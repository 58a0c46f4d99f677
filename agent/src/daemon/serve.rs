//! The agent's life once the machine is prepared: it serves until a signal ends it.

use std::sync::Arc;

use anyhow::Result;
use taskward_api::Listeners;
use taskward_cluster::{Member, Membership};
use taskward_config::Config;
use taskward_operations::Operations;
use taskward_reconciler::{Executor, Reconciler};
use tokio::signal::unix::{SignalKind, signal};

use super::certificates::Certificates;
use super::systemd;

pub async fn run(
    mut executor: Executor,
    operations: Operations,
    membership: Option<Membership>,
    certificates: Certificates,
) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut restart = signal(SignalKind::user_defined2())?;
    // Nomad's signal to reload, which must not end us.
    let reload = signal(SignalKind::hangup())?;

    let host = &operations.host;
    let listeners = Listeners::bind(host).await?;
    let member = membership
        .map(|membership| Member::new(operations.clone(), membership, certificates.rpc.subscribe()));
    let https = certificates.http.subscribe();
    let apply = {
        let (host, member) = (Arc::clone(host), member.clone());
        move |config: &Config| super::reload::apply(config, &host, member.as_deref())
    };
    let work = async {
        for driver in operations.drivers.all().iter().map(Arc::clone) {
            tokio::spawn(async move { driver.monitor().await });
        }
        // Serve no request until we have caught up: the store may be stale, and only the kernel knows what is alive.
        executor.run_until(Reconciler::has_caught_up).await?;
        match &member {
            Some(member) => {
                listeners.serve(&operations, https, Some(&|own| taskward_cluster::http::extend(member, own)))
            }
            None => listeners.serve(&operations, https, None),
        }
        tokio::spawn(systemd::keep_watchdog(operations.reconciler.clone()));
        tracing::info!(data_dir = %host.layout.root().display(), "ready");
        // Only now do the hooks know every service, and so which ones to remove.
        let hooks = Arc::clone(&operations.hooks);
        tokio::spawn(async move { hooks.run().await });
        if let Some(member) = &member {
            tokio::spawn(Arc::clone(member).run());
        }
        executor.run_until(|_| false).await
    };
    let end = async {
        // Whether a signal asks for a drain first.
        let mut next = async || {
            let drain = host.config.cluster().and_then(|cluster| cluster.drain.as_ref());
            tokio::select! {
                _ = terminate.recv() => drain.filter(|drain| drain.on_terminate),
                _ = interrupt.recv() => drain.filter(|drain| drain.on_interrupt),
                _ = restart.recv() => None,
            }
        };
        if let (Some(drain), Some(member)) = (next().await, &member) {
            tokio::select! {
                drained = member.drain(drain) => return drained,
                _ = next() => {}
            }
        }
        tracing::info!("ending; tasks go on running");
        Ok(())
    };
    tokio::select! {
        result = work => result,
        result = end => result,
        () = certificates.keep_current(reload, apply) => Ok(()),
    }
}
