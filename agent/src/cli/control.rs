//! `signal`, `dispatch`, `launch` and `gc`.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use taskward_model::ids::{JobKey, TaskName};
use taskward_model::job::child::MAX_PAYLOAD;
use taskward_operations::types::{Allocation, Collected, Dispatched};

use super::client::{Client, job_path};
use super::format::printable;
use super::progress::{self, Goal, Watch};
use super::target;

/// Those that are live and have the task.
pub fn live_allocs(mut allocs: Vec<Allocation>, target: &str, task: Option<&str>) -> Result<Vec<Allocation>> {
    allocs.retain(|alloc| !alloc.has_ended());
    ensure!(!allocs.is_empty(), "nothing of {target} is running");
    allocs.retain(|alloc| task.is_none_or(|task| alloc.task_states.contains_key(&TaskName(task.to_owned()))));
    ensure!(!allocs.is_empty(), "{target} has no task {:?}", task.unwrap_or_default());
    Ok(allocs)
}

pub async fn send_to_each(
    client: &Client,
    allocs: &[Allocation],
    verb: &str,
    body: &serde_json::Value,
) -> Result<()> {
    let mut refused = 0;
    for alloc in allocs {
        let (path, name) = (format!("/v1/client/allocation/{}/{verb}", alloc.id), printable(&alloc.name));
        match client.post::<()>(&path, body).await {
            Ok(()) => say!("{} {name}: {verb} accepted", alloc.id.short()),
            Err(error) if allocs.len() == 1 => return Err(error),
            Err(error) => {
                remark!("{} {name}: {error:#}", alloc.id.short());
                refused += 1;
            }
        }
    }
    ensure!(refused == 0, "{refused} of {} allocations refused the {verb}", allocs.len());
    Ok(())
}

pub async fn signal(client: &Client, target: &str, task: Option<&str>, signal: &str) -> Result<()> {
    let signal = if signal.to_ascii_uppercase().starts_with("SIG") {
        signal.to_owned()
    } else {
        format!("SIG{signal}")
    };
    let allocs = live_allocs(target::resolve_to_change(client, target).await?, target, task)?;
    send_to_each(client, &allocs, "signal", &json!({"Task": task.unwrap_or_default(), "Signal": signal}))
        .await
}

pub async fn dispatch(
    client: &Client,
    job: &str,
    meta: Vec<(String, String)>,
    payload: Option<&Path>,
    detach: bool,
) -> Result<()> {
    let mut bytes = Vec::new();
    if let Some(path) = payload {
        let file = std::fs::File::open(if path == "-" { Path::new("/dev/stdin") } else { path });
        // Read one byte more than the limit, so that the agent can report that the payload is too large.
        let read = file.and_then(|file| file.take(MAX_PAYLOAD as u64 + 1).read_to_end(&mut bytes));
        read.with_context(|| format!("read {}", path.display()))?;
    }
    let parent = target::whole_job(client, job).await?;
    let meta: std::collections::BTreeMap<_, _> = meta.into_iter().collect();
    let body = json!({"Meta": meta, "Payload": BASE64_STANDARD.encode(bytes)});
    let child: Dispatched = client.post(&job_path(&parent, "/dispatch"), &body).await?;
    say!("Dispatched {:?}.", child.dispatched_job_id.0);
    follow_child(client, parent, child, detach).await
}

pub async fn launch(client: &Client, job: &str, detach: bool) -> Result<()> {
    let parent = target::whole_job(client, job).await?;
    let child: Dispatched = client.post(&job_path(&parent, "/periodic/force"), &json!({})).await?;
    say!("Launched {:?}.", child.dispatched_job_id.0);
    follow_child(client, parent, child, detach).await
}

async fn follow_child(client: &Client, parent: JobKey, child: Dispatched, detach: bool) -> Result<()> {
    if detach {
        return Ok(());
    }
    let child = JobKey { id: child.dispatched_job_id, ..parent };
    progress::follow(Watch::from_start(client, &child), 0, Goal::End).await
}

pub async fn collect(client: &Client) -> Result<()> {
    let report: Collected = client.post("/v1/system/gc", &json!({})).await?;
    let count = report.collected.len();
    say!("Collected {count} {}.", if count == 1 { "allocation" } else { "allocations" });
    report.stuck.iter().for_each(|(id, cause)| remark!("{id} is stuck: {}", printable(cause)));
    ensure!(
        report.stuck.is_empty(),
        "{} could not be collected, and will be tried again",
        report.stuck.len()
    );
    Ok(())
}
