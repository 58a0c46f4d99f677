//! `run` and `stop`: change a job, and follow what comes of it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_model::lifecycle::ClientStatus;
use taskward_operations::types::{
    Allocation, DeploymentStatus, DesiredStatus, Event, JobReport, NoteKind, State, TaskState,
};

use super::client::{Client, Refused, job_path};
use super::format::{event_line, printable};
use super::inspect::show_notes;
use super::job_file::JobFile;
use super::output::Ticker;
use super::{target, why};

/// A service that is still up after this long did not crash on starting.
pub const STEADY: Duration = Duration::from_secs(1);
/// We stop following a service that has not come up after this many restarts per task, or at a longer restart delay.
const MAX_RESTARTS: u32 = 10;
const MAX_DELAY: Duration = Duration::from_secs(60);

/// Prints a job's events as they happen.
pub struct Watch<'a> {
    client: &'a Client,
    job: JobKey,
    index: u64,
    /// The last event printed for each task.
    seen: HashMap<(AllocId, TaskName), Event>,
    ticker: Ticker,
}

impl<'a> Watch<'a> {
    pub fn from_start(client: &'a Client, job: &JobKey) -> Self {
        Self { client, job: job.clone(), index: 0, seen: HashMap::new(), ticker: Ticker::default() }
    }

    /// Events from before now are not printed.
    pub async fn from_now(client: &'a Client, job: &JobKey) -> Self {
        let mut watch = Self::from_start(client, job);
        // A job that does not exist yet has no events. Any other failure will recur on the next request.
        if let Ok(report) = client.report(job, 0).await {
            watch.take_news(&report.allocations);
        }
        watch
    }

    /// Waits briefly for a change, and returns the job's state.
    pub async fn next(&mut self) -> Result<JobReport> {
        // Each answer holds every allocation, so pause longer between requests for a large job.
        tokio::time::sleep(Duration::from_micros(100) * self.seen.len() as u32).await;
        let report = self.client.report(&self.job, self.index).await?;
        self.index = report.index;
        self.ticker.clear();
        self.take_news(&report.allocations).iter().for_each(|(_, line)| say!("{line}"));
        Ok(report)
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
                let new = task.events[first_new..].iter();
                news.extend(new.map(|event| (event.time, event_line(alloc.id, &alloc.name, name, event))));
            }
        }
        news.sort_by_key(|(time, _)| *time);
        news
    }
}

/// What `follow` waits for.
#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    End,
    Running,
    Deployed,
}

impl Goal {
    /// A deployment is followed only if the job's author wrote an `update` block, and did not just get the default.
    pub fn of(job: &Value) -> Self {
        let mut owners = job["TaskGroups"].as_array().into_iter().flatten().chain([job]);
        match job["Type"].as_str() {
            Some("batch" | "sysbatch") => Self::End,
            _ if owners.any(|owner| owner["Update"].is_object()) => Self::Deployed,
            _ => Self::Running,
        }
    }
}

/// Jobs may depend on each other, so all are submitted before any is followed, and none if one would be refused.
pub async fn run(client: &Client, files: &[JobFile], detach: bool) -> Result<()> {
    files.iter().try_for_each(JobFile::check)?;
    for file in files.iter().filter(|_| files.len() > 1) {
        file.plan(client)
            .await
            .with_context(|| format!("nothing was submitted, because of job {:?}", file.job.key.id.0))?;
    }

    let mut submitted = Vec::new();
    for file in files {
        let key = &file.job.key;
        let watch = if detach { None } else { Some(Watch::from_now(client, key).await) };
        let version = file.submit(client).await?;
        say!("Job {:?} is at version {version}.", key.id.0);
        submitted.extend(watch.map(|watch| (watch, version, Goal::of(file.source()))));
    }
    let mut failures = 0;
    for (watch, version, goal) in submitted {
        match follow(watch, version, goal).await {
            Ok(()) => {}
            Err(error) if files.len() == 1 => return Err(error),
            Err(error) => {
                remark!("error: {error:#}");
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "{failures} of the {} jobs did not come up", files.len());
    Ok(())
}

pub async fn follow(watch: Watch<'_>, version: u64, goal: Goal) -> Result<()> {
    let (client, job) = (watch.client, watch.job.clone());
    let outcome = await_goal(watch, version, goal).await;
    if outcome.is_err() {
        // If this fails too, the first error is the one to show.
        let _ = why::failures(client, &job).await;
    }
    outcome
}

async fn await_goal(mut watch: Watch<'_>, version: u64, goal: Goal) -> Result<()> {
    let id = watch.job.id.0.clone();
    let mut steady: Option<(Instant, u32)> = None;
    let (mut restarts_at_first, mut standing) = (None, None);
    loop {
        standing.take().into_iter().for_each(|text| watch.ticker.show(text));
        let report = watch.next().await?;
        if report.template {
            say!("Job {id:?} is accepted.");
            show_notes(&report.notes);
            return Ok(());
        }
        let mut allocs = report.allocations.clone();
        let rolling = allocs.iter().any(|alloc| alloc.job_version < version && !alloc.has_ended());
        allocs.retain(|alloc| alloc.job_version == version);
        if report.version > version {
            show_notes(&report.notes);
            bail!("version {version} of job {id:?} has been replaced");
        }
        if goal == Goal::End {
            if has_settled(&allocs, &report) {
                check_outcome(&id, &allocs, &report)?;
                say!("Job {id:?} is complete.");
                return Ok(());
            }
            continue;
        }
        check_outcome(&id, &allocs, &report)?;
        if report.notes.iter().any(|note| note.kind == NoteKind::Promotion) {
            say!("{}", describe_deployment(&report));
            show_notes(&report.notes);
            return Ok(());
        }

        let tasks = || current(&allocs).flat_map(|alloc| alloc.task_states.values());
        let restarts: u32 = tasks().map(|task| task.restarts).sum();
        // A deployment has a deadline of its own. Without one, a policy may restart a task for ever.
        let first = *restarts_at_first.get_or_insert(restarts);
        let is_looping = restarts >= first + MAX_RESTARTS * tasks().count().max(1) as u32;
        let deployment = report.deployment.filter(|_| goal == Goal::Deployed);
        if deployment.is_none() && (is_looping || tasks().any(is_long_delayed)) {
            bail!("job {id:?} keeps failing, and is left to its restart policy; see `taskward why`");
        }
        let is_up = |alloc: &Allocation| {
            alloc.client_status == ClientStatus::Running
                && alloc
                    .task_states
                    .values()
                    .all(|task| task.state != State::Pending || task.waits_for_the_end)
        };
        let all_up = !rolling && current(&allocs).all(is_up);
        steady = steady
            .filter(|&(_, before)| before == restarts)
            .or(Some((Instant::now(), restarts)))
            .filter(|_| all_up);
        let done = match deployment {
            Some(status) => status == DeploymentStatus::Successful && !rolling,
            None => steady.is_some_and(|(since, _)| since.elapsed() >= STEADY),
        };
        standing = deployment.map(|_| describe_deployment(&report));
        if done {
            standing.iter().for_each(|text| say!("{text}"));
            say!(
                "Job {id:?} is {}.",
                if allocs.is_empty() { "accepted, and has no allocations" } else { "running" }
            );
            return Ok(());
        }
    }
}

fn describe_deployment(report: &JobReport) -> String {
    let groups = report.groups.iter().map(|(name, group)| {
        let unhealthy = Some(group.unhealthy_allocs).filter(|&count| count > 0);
        let unhealthy = unhealthy.map(|count| format!(", {count} unhealthy")).unwrap_or_default();
        format!("{name} {}/{} healthy{unhealthy}", group.healthy_allocs, group.desired_total)
    });
    printable(&format!("Deployment of version {}: {}", report.version, groups.collect::<Vec<_>>().join("; ")))
}

fn is_long_delayed(task: &TaskState) -> bool {
    let delay = task.events.last().and_then(|event| event.details.get("start_delay")?.parse().ok());
    delay.is_some_and(|nanos| Duration::from_nanos(nanos) > MAX_DELAY)
}

/// The allocations that no other has replaced.
fn current(allocs: &[Allocation]) -> impl Iterator<Item = &Allocation> {
    let replaced: std::collections::HashSet<&str> =
        allocs.iter().map(|alloc| &*alloc.previous_allocation).collect();
    allocs.iter().filter(move |alloc| !replaced.contains(&*alloc.id.to_string()))
}

/// Whether nothing more will happen by itself: every allocation has ended, and none will be rescheduled.
fn has_settled(allocs: &[Allocation], report: &JobReport) -> bool {
    allocs.iter().all(Allocation::has_ended)
        && !report.notes.iter().any(|note| note.kind == NoteKind::Reschedule)
}

pub fn check_outcome(id: &str, allocs: &[Allocation], report: &JobReport) -> Result<()> {
    let is_unplaced = report.notes.iter().any(|note| note.kind == NoteKind::Unplaced);
    let has_failed = |alloc: &&Allocation| match alloc.client_status {
        ClientStatus::Complete => {
            alloc.desired_status == DesiredStatus::Run && matches!(&*alloc.job_type, "service" | "system")
        }
        status => status == ClientStatus::Failed,
    };
    let failed = current(allocs).filter(has_failed).count();
    let problem = match () {
        () if report.stop => "was stopped".to_owned(),
        () if report.deployment == Some(DeploymentStatus::Failed) => "failed to deploy".to_owned(),
        () if failed > 0 => format!("failed in {failed} of its {} allocations", current(allocs).count()),
        () if is_unplaced => "is accepted, but cannot all be placed".to_owned(),
        () => return Ok(()),
    };
    show_notes(&report.notes);
    bail!("job {id:?} {problem}")
}

pub async fn stop(client: &Client, name: &str, purge: bool, detach: bool) -> Result<()> {
    let job = target::whole_job(client, name).await?;
    if detach && !purge {
        client.stop(&job).await?;
        say!("Job {:?} is stopping.", job.id.0);
        return Ok(());
    }
    if !detach {
        let mut watch = Watch::from_now(client, &job).await;
        let version = client.stop(&job).await?.version;
        while !watch
            .next()
            .await?
            .allocations
            .iter()
            .all(|alloc| alloc.has_ended() || alloc.job_version > version || alloc.job_id != job.id)
        {}
        say!("Job {:?} is stopped.", job.id.0);
    }
    if purge {
        client.delete::<Value>(&format!("{}&purge=true", job_path(&job, ""))).await?;
        match client.report(&job, 0).await {
            Err(error) if error.is::<Refused>() => say!("Job {:?} is purged.", job.id.0),
            other => other
                .map(|_| say!("Job {:?} will be purged once all that it started has ended.", job.id.0))?,
        }
    }
    Ok(())
}
