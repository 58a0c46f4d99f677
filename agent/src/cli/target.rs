//! Resolves what the user typed to allocations and tasks.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};
use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_operations::types::{Allocation, DesiredStatus, JobStub, State};

use super::client::{Client, encoded};
use super::format::printable;

/// The allocations that have not been replaced, and any others that are live. Only the latest few child jobs count.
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

pub enum Target {
    Job(JobKey),
    Alloc(Box<Allocation>),
}

pub fn key(job: &JobStub) -> JobKey {
    JobKey { namespace: job.namespace.clone(), id: job.id.clone() }
}

/// Takes `ID`, or `NAMESPACE/ID` where the ID alone is ambiguous.
fn named(jobs: &[JobStub], name: &str) -> Result<Option<JobKey>> {
    let mut matches: Vec<_> = jobs.iter().filter(|job| job.id.0 == name).collect();
    if matches.is_empty() {
        matches.extend(jobs.iter().filter(|job| format!("{}/{}", job.namespace, job.id) == name));
    }
    match matches[..] {
        [] => Ok(None),
        [job] => Ok(Some(key(job))),
        [job, ..] => bail!("several namespaces have a job {name:?}; name one as {}/{name}", job.namespace),
    }
}

/// The jobs whose id has this prefix. If a parent matches, its children are left out.
fn starting_with<'a>(jobs: &'a [JobStub], prefix: &str) -> Vec<&'a JobStub> {
    let starts = |id: &str| !prefix.is_empty() && id.starts_with(prefix);
    jobs.iter().filter(|job| starts(&job.id.0) && !starts(&job.parent_id)).collect()
}

/// Finds a job by its full name. Changes accept no prefix, since a wrong guess could do harm.
pub async fn whole_job(client: &Client, name: &str) -> Result<JobKey> {
    let jobs: Vec<JobStub> = client.get("/v1/jobs?namespace=*").await?;
    named(&jobs, name)?.with_context(|| no_job(&jobs, name, "job"))
}

fn no_job(jobs: &[JobStub], name: &str, what: &str) -> String {
    match starting_with(jobs, name)[..] {
        [only] => format!("there is no {what} {name:?}; did you mean {:?}?", only.id.0),
        _ => format!("there is no {what} {name:?}; `taskward status` lists the jobs"),
    }
}

/// The job of this name, or else the one job or allocation whose id starts with it.
pub async fn find(client: &Client, name: &str) -> Result<Target> {
    find_among(client, name, true).await
}

/// Like `find`, but a job must be named in full.
pub async fn find_to_change(client: &Client, name: &str) -> Result<Target> {
    find_among(client, name, false).await
}

async fn find_among(client: &Client, name: &str, job_prefixes: bool) -> Result<Target> {
    let jobs: Vec<JobStub> = client.get("/v1/jobs?namespace=*").await?;
    if let Some(job) = named(&jobs, name)? {
        return Ok(Target::Job(job));
    }
    let mut allocs: Vec<Allocation> =
        client.get(&format!("/v1/allocations?namespace=*&prefix={}", encoded(name))).await?;
    allocs.retain(|alloc| !name.is_empty() && alloc.id.to_string().starts_with(name));
    let alike = starting_with(&jobs, name).into_iter().filter(|_| job_prefixes);
    let mut found: Vec<_> = alike.map(|job| (format!("job {:?}", job.id.0), Target::Job(key(job)))).collect();
    found.extend(
        allocs.into_iter().map(|it| (format!("allocation {}", it.id.short()), Target::Alloc(it.into()))),
    );
    if found.len() > 1 {
        let some: Vec<_> = found.iter().take(5).map(|(name, _)| &**name).collect();
        bail!("{} ids start with {name:?}, such as {}; give more of it", found.len(), some.join(", "));
    }
    found.pop().map(|(_, target)| target).with_context(|| no_job(&jobs, name, "job or allocation"))
}

impl Target {
    /// A job's current allocations, or just the one.
    pub async fn allocs(self, client: &Client) -> Result<Vec<Allocation>> {
        Ok(match self {
            Self::Job(job) => current(client.report(&job, 0).await?.allocations),
            Self::Alloc(alloc) => vec![*alloc],
        })
    }
}

pub async fn resolve(client: &Client, name: &str) -> Result<Vec<Allocation>> {
    find(client, name).await?.allocs(client).await
}

/// Like `resolve`, but a job must be named in full.
pub async fn resolve_to_change(client: &Client, name: &str) -> Result<Vec<Allocation>> {
    find_to_change(client, name).await?.allocs(client).await
}

/// Picks one task: the one that is named, or else the only one that runs.
///
/// Among a job's allocations it takes the first that is wanted and live, and tells the user which.
pub fn task(allocs: &[Allocation], target: &str, task: Option<String>) -> Result<(AllocId, TaskName)> {
    let task = task.map(TaskName);
    let names = || allocs.iter().flat_map(|alloc| alloc.task_states.keys()).map(|name| printable(&name.0));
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
                alloc.deployment_status.as_ref().is_some_and(|it| it.canary),
                std::cmp::Reverse((&alloc.job_id, alloc.job_version)),
            )
        })
        .with_context(|| match &task {
            Some(task) => format!("{target} has no task {:?}; it has: {}", task.0, names()),
            None => format!("{target} has no allocations"),
        })?;
    let running = alloc
        .task_states
        .iter()
        .filter(|(_, task)| alloc.task_states.len() == 1 || task.state == State::Running);
    let task = match (task, running.map(|(name, _)| name).collect::<Vec<_>>().as_slice()) {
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
