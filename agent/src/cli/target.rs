//! From what the user typed to allocations and tasks.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};
use taskward_model::ids::{AllocId, TaskName};

use super::client::Client;
use super::format::printable;
use crate::api::types::{Allocation, DesiredStatus};

/// The latest in each place, and any others that have not ended. Of children, the latest few.
pub fn current(mut allocs: Vec<Allocation>) -> Vec<Allocation> {
    const CHILDREN: usize = 5;
    let replaced: HashSet<String> = allocs.iter().map(|alloc| alloc.previous_allocation.clone()).collect();
    let mut jobs: Vec<_> = allocs.iter().map(|alloc| alloc.job_id.clone()).collect();
    jobs.dedup();
    let recent = &jobs[jobs.len().saturating_sub(CHILDREN)..];
    allocs.retain(|alloc| {
        !alloc.has_ended() || (!replaced.contains(&alloc.id.to_string()) && recent.contains(&alloc.job_id))
    });
    allocs
}

/// A job's current allocations, or the one whose id starts with `target`.
pub async fn resolve(client: &Client, target: &str) -> Result<Vec<Allocation>> {
    if let Some(job) = client.find_job(target).await? {
        return Ok(current(client.report(&job, 0).await?.allocations));
    }
    let mut allocs: Vec<Allocation> = client.get("/v1/allocations").await?;
    allocs.retain(|alloc| !target.is_empty() && alloc.id.to_string().starts_with(target));
    match allocs.len() {
        0 => bail!("there is no job or allocation {target:?}; `taskward status` lists the jobs"),
        1 => Ok(allocs),
        count => bail!("{count} allocations have an id that starts with {target:?}; give more of it"),
    }
}

/// One task. Of a job's allocations it takes the first that is wanted and has not ended, and says so.
pub async fn task(client: &Client, target: &str, task: Option<String>) -> Result<(AllocId, TaskName)> {
    let task = task.map(TaskName);
    let allocs = resolve(client, target).await?;
    let names = || allocs.iter().flat_map(|alloc| alloc.task_states.keys()).map(|name| &*name.0);
    let names =
        || names().collect::<std::collections::BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(", ");
    let candidates: Vec<_> = allocs
        .iter()
        .filter(|alloc| task.as_ref().is_none_or(|task| alloc.task_states.contains_key(task)))
        .collect();
    let alloc = candidates
        .iter()
        .min_by_key(|alloc| {
            (
                alloc.desired_status == DesiredStatus::Stop,
                alloc.has_ended(),
                std::cmp::Reverse((&alloc.job_id, alloc.job_version)),
            )
        })
        .with_context(|| match &task {
            Some(task) => format!("{target} has no task {:?}; it has: {}", task.0, names()),
            None => format!("{target} has no allocations"),
        })?;
    let task = match (task, alloc.task_states.keys().collect::<Vec<_>>().as_slice()) {
        (Some(task), _) => task,
        (None, [only]) => (*only).clone(),
        (None, _) => bail!("{target} has several tasks; name one of: {}", names()),
    };
    if candidates.len() > 1 {
        remark!(
            "Using {} {}, one of {} allocations. Name another by its id.",
            alloc.id.short(),
            printable(&alloc.name),
            candidates.len()
        );
    }
    Ok((alloc.id, task))
}
