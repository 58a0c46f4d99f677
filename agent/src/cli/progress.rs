//! `run` and `stop`: change a job, and follow what comes of it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_model::lifecycle::ClientStatus;

use super::client::Client;
use super::format::{clock_time, printable};
use super::job_file::JobFile;
use crate::api::types::{Allocation, DesiredStatus, Event, State};

/// A service that is still up after this long did not crash on starting.
const STEADY: Duration = Duration::from_secs(1);

/// Prints a job's events as they happen.
pub struct Watch<'a> {
    client: &'a Client,
    job: JobKey,
    index: u64,
    /// The last event printed for each task.
    seen: HashMap<(AllocId, TaskName), Event>,
}

impl<'a> Watch<'a> {
    /// Events from before now are not printed.
    pub async fn from_now(client: &'a Client, job: &JobKey) -> Self {
        let mut watch = Self { client, job: job.clone(), index: 0, seen: HashMap::new() };
        // A job that does not exist yet has no past. Any other failure will show again.
        if let Ok((allocs, _)) = client.allocations(job, 0).await {
            watch.take_news(&allocs);
        }
        watch
    }

    /// Waits briefly for a change, and returns the job's allocations.
    pub async fn next(&mut self) -> Result<Vec<Allocation>> {
        // Each answer has every allocation, so a large job is not asked for them flat out.
        tokio::time::sleep(Duration::from_micros(100) * self.seen.len() as u32).await;
        let allocs;
        (allocs, self.index) = self.client.allocations(&self.job, self.index).await?;
        self.take_news(&allocs).iter().for_each(|(_, line)| say!("{}", printable(line)));
        Ok(allocs)
    }

    fn take_news(&mut self, allocs: &[Allocation]) -> Vec<(i64, String)> {
        let mut news = Vec::new();
        for alloc in allocs {
            for (name, task) in &alloc.task_states {
                let last = task
                    .events
                    .last()
                    .and_then(|last| self.seen.insert((alloc.id, name.clone()), last.clone()));
                let first_new =
                    task.events.iter().rposition(|event| Some(event) == last.as_ref()).map_or(0, |at| at + 1);
                news.extend(task.events[first_new..].iter().map(
                    |Event { time, kind, display_message, .. }| {
                        (
                            *time,
                            format!(
                                "{}  {} {} {name}  {kind}: {display_message}",
                                clock_time(*time),
                                alloc.id.short(),
                                alloc.name
                            ),
                        )
                    },
                ));
            }
        }
        news.sort_by_key(|(time, _)| *time);
        news
    }
}

pub async fn run(client: &Client, file: &JobFile, detach: bool) -> Result<()> {
    file.check()?;
    let (key, id) = (&file.job.key, &file.job.key.id.0);
    let watch = if detach { None } else { Some(Watch::from_now(client, key).await) };
    let version = file.submit(client).await?;
    say!("Job {id:?} is at version {version}.");
    let Some(mut watch) = watch else { return Ok(()) };

    let mut steady: Option<(Instant, u32)> = None;
    loop {
        let mut allocs = watch.next().await?;
        if allocs.iter().any(|alloc| alloc.job_version > version) {
            bail!("a newer version of job {id:?} has replaced this one");
        }
        allocs.retain(|alloc| alloc.job_version == version);
        let tasks = || allocs.iter().flat_map(|alloc| alloc.task_states.values());
        if allocs.iter().all(Allocation::has_ended) {
            check_outcome(id, &allocs)?;
            say!("Job {id:?} is complete.");
            return Ok(());
        }
        if file.job.kind.runs_to_completion() {
            continue;
        }
        check_outcome(id, &allocs)?;

        let restarts = tasks().map(|task| task.restarts).sum();
        let all_running = tasks().all(|task| task.state == State::Running);
        steady = steady
            .filter(|&(_, before)| before == restarts)
            .or(Some((Instant::now(), restarts)))
            .filter(|_| all_running);
        if steady.is_some_and(|(since, _)| since.elapsed() >= STEADY) {
            say!("Job {id:?} is running.");
            return Ok(());
        }
    }
}

pub fn check_outcome(id: &str, allocs: &[Allocation]) -> Result<()> {
    let failed = allocs.iter().filter(|alloc| alloc.client_status == ClientStatus::Failed).count();
    if failed > 0 {
        bail!("job {id:?} failed in {failed} of its {} allocations", allocs.len());
    }
    if allocs.iter().any(|alloc| alloc.desired_status == DesiredStatus::Stop) {
        bail!("job {id:?} was stopped");
    }
    Ok(())
}

pub async fn stop(client: &Client, name: &str, detach: bool) -> Result<()> {
    let job = client.job(name).await?;
    if detach {
        client.stop(&job).await?;
        say!("Job {:?} is stopping.", job.id.0);
        return Ok(());
    }
    let mut watch = Watch::from_now(client, &job).await;
    let version = client.stop(&job).await?.version;
    while !watch.next().await?.iter().all(|alloc| alloc.has_ended() || alloc.job_version > version) {}
    say!("Job {:?} is stopped.", job.id.0);
    Ok(())
}
