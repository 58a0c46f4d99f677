//! Holds a start back until the dynamic host volumes that it mounts are ready.

use std::time::Duration;

use taskward_model::lifecycle::{Awaited, Wait};
use taskward_runtime::context::TaskContext;

const TIMEOUT: Duration = Duration::from_hours(1);
/// Each agent has the plugins check their volumes, which is usually over by then.
const BRIEF: Duration = Duration::from_secs(1);

/// Before its plugin has mounted it, a volume is an empty directory in which a task must not start afresh.
pub async fn ready(context: &TaskContext) {
    let requested = context
        .task
        .mounts
        .iter()
        .filter_map(|mount| context.alloc.group()?.volumes.get(&mount.volume))
        .filter(|volume| volume.csi.is_none());
    for name in requested.map(|volume| volume.source(context.alloc.state.index)).collect::<Vec<_>>() {
        let (mut volumes, mut is_reported) = (context.host.volumes.subscribe(), false);
        let delay = || context.host.volumes.borrow().get(&name)?.delay.clone();
        while let Some(cause) = delay() {
            if tokio::time::timeout(BRIEF, volumes.changed()).await.is_err() {
                let text = format!("Waiting for the host volume {name:?}, since {cause}");
                context.report_wait(Some(Wait { subject: Awaited::Hook, text, time_limit: TIMEOUT })).await;
                is_reported = true;
            }
        }
        if is_reported {
            context.report_wait(None).await;
        }
    }
}
