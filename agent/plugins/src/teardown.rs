//! Ends the plugins of a data directory that has no agent, and their tasks.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use taskward_grpc::{Client, driver as wire};
use taskward_runtime::blocking::block_on;
use taskward_supervisor::layout::Layout;

use crate::plugin::CALL_TIMEOUT;
use crate::{process, run};

/// This blocks.
pub fn remove_all(layout: &Layout, warn: impl Fn(String)) -> Result<()> {
    for directory in
        std::fs::read_dir(layout.plugins()).into_iter().flatten().flatten().map(|entry| entry.path())
    {
        let plugin = process::Record::read(&directory);
        let runs: Vec<_> = run::Record::all(&directory).collect();
        let removed = block_on(async {
            let client = Client::new(plugin.socket.clone());
            Ok(futures_util::future::join_all(runs.iter().map(|(path, run)| remove(&client, path, &run.id)))
                .await)
        })?;
        for ((_, run), error) in
            runs.iter().zip(removed).filter_map(|(run, result)| Some((run, result.err()?)))
        {
            warn(format!(
                "the plugin {:?} may still have the task {}: {error:#}",
                directory.file_name().unwrap_or_default(),
                run.id
            ));
            run.marks.kill_all();
        }
        plugin.kill()?;
    }
    if let Some(cgroup) = layout.cgroup_tree()?.as_ref().map(process::cgroup).filter(|cgroup| cgroup.exists())
    {
        cgroup.kill_and_wait(CALL_TIMEOUT)?;
        cgroup.remove_tree()?;
    }
    Ok(())
}

async fn remove(client: &Client, record: &Path, id: &str) -> Result<()> {
    let Some(recovery) = run::recovery(record, id) else { anyhow::bail!("it never confirmed the start") };
    client.call(wire::RECOVER, recovery, CALL_TIMEOUT).await?;
    // This fails for a task that has ended.
    let stop = wire::Stop { id: id.into(), timeout: Some(Duration::ZERO.into()), signal: "SIGKILL".into() };
    let _ = client.call(wire::STOP, stop, CALL_TIMEOUT).await;
    Ok(client.call(wire::DESTROY, wire::Destroy { id: id.into(), force: true }, CALL_TIMEOUT).await?)
}
