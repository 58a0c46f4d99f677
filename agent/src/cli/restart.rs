//! `restart`. A service's allocations are restarted one at a time, so that it keeps serving.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use taskward_model::ids::JobKey;
use taskward_model::job::{Group, Job};
use taskward_model::time::Span;
use taskward_nomad::messages::calls::CheckResult;
use taskward_operations::types::{Allocation, DesiredStatus, State};

use super::client::{Client, job_path};
use super::control::{live_allocs, send_to_each};
use super::format::printable;
use super::progress::{Goal, STEADY, Watch};
use super::target::{self, Target};

/// Nomad's default `healthy_deadline`, for a group that has no rolling updates.
const DEADLINE: Duration = Duration::from_mins(5);

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "JOB|ALLOC")]
    target: String,
    task: Option<String>,
    /// Also run the tasks that have finished again, such as prestart ones
    #[arg(long, conflicts_with = "task")]
    all_tasks: bool,
    /// Restart all of the job's allocations now, and do not wait for them to be healthy
    #[arg(long)]
    all_at_once: bool,
}

pub async fn run(client: &Client, args: Args) -> Result<()> {
    let target = target::find_to_change(client, &args.target).await?;
    let key = match &target {
        Target::Job(key) if !args.all_at_once => Some(key.clone()),
        _ => None,
    };
    let mut allocs = live_allocs(target.allocs(client).await?, &args.target, args.task.as_deref())?;
    let body = json!({"TaskName": args.task.as_deref().unwrap_or_default(), "AllTasks": args.all_tasks});
    // A batch job has no health to wait for.
    let Some(key) =
        key.filter(|_| allocs.iter().all(|alloc| matches!(&*alloc.job_type, "service" | "system")))
    else {
        return send_to_each(client, &allocs, "restart", &body).await;
    };

    allocs.retain(|alloc| alloc.desired_status == DesiredStatus::Run);
    ensure!(!allocs.is_empty(), "{} is being stopped", args.target);
    allocs.sort_by(|a, b| a.name.cmp(&b.name));
    let source: Value = client.get(&job_path(&key, "")).await?;
    let (job, has_update_block) = (Job::read_stored(&source), Goal::of(&source) == Goal::Deployed);
    for (done, alloc) in allocs.iter().enumerate() {
        let rule = Rule::of(job.group(&alloc.task_group), has_update_block);
        let restarted = restart_one(client, &key, alloc, (&body, args.task.as_deref()), rule).await;
        match allocs.len() - done - 1 {
            0 => restarted?,
            left => restarted
                .with_context(|| format!("{left} of the {} allocations were left alone", allocs.len()))?,
        }
    }
    Ok(())
}

/// When a restarted allocation is healthy.
struct Rule {
    steady: Duration,
    deadline: Duration,
    has_checks: bool,
}

impl Rule {
    fn of(group: Option<&Group>, has_update_block: bool) -> Self {
        let update = group.and_then(|group| group.update).filter(|_| has_update_block);
        let has_checks =
            group.into_iter().flat_map(Group::lasting_services).any(|service| !service.checks.is_empty());
        Self {
            steady: update.map_or(STEADY, |update| update.min_healthy_time),
            deadline: update.map_or(DEADLINE, |update| update.healthy_deadline),
            has_checks: has_checks && update.is_none_or(|update| !update.ignores_checks),
        }
    }
}

async fn restart_one(
    client: &Client,
    job: &JobKey,
    alloc: &Allocation,
    (body, only): (&Value, Option<&str>),
    rule: Rule,
) -> Result<()> {
    let name = format!("{} {}", alloc.id.short(), printable(&alloc.name));
    let find = |all: Vec<Allocation>| {
        all.into_iter().find(|it| it.id == alloc.id).with_context(|| format!("{name} is gone"))
    };
    let (mut watch, before) =
        (Watch::from_now(client, job).await, find(client.report(job, 0).await?.allocations)?);
    send_to_each(client, std::slice::from_ref(alloc), "restart", body).await?;

    let (mut began, mut passing_since) = (Instant::now(), None);
    while began.elapsed() < rule.deadline {
        let now = find(watch.next().await?.allocations)?;
        ensure!(now.desired_status == DesiredStatus::Run, "{name} is being stopped");
        let mut is_up = true;
        for ((task, state), earlier) in now.task_states.iter().zip(before.task_states.values()) {
            let is_restarted = only.is_none_or(|only| only == task.0) && earlier.state != State::Dead;
            let expected = earlier.restarts + u32::from(is_restarted && earlier.state == State::Running);
            let has_failed = state.failed
                || now.has_ended()
                || (earlier.state != State::Dead && state.restarts > expected);
            ensure!(
                !has_failed,
                "task {:?} of {name} has failed after its restart; see `taskward why`",
                task.0
            );
            // The time that it takes to stop does not count.
            if state.restarts < expected {
                began = Instant::now();
            }
            is_up &= state.restarts >= expected && (state.state != State::Pending || state.waits_for_the_end);
        }
        let is_passing = is_up && (!rule.has_checks || checks_pass(client, &now).await?);
        passing_since = passing_since.or(Some(Instant::now())).filter(|_| is_passing);
        if passing_since.is_some_and(|since| since.elapsed() >= rule.steady) {
            say!("{name} is healthy.");
            return Ok(());
        }
    }
    bail!("{name} is not healthy {} after its restart; see `taskward why`", Span(rule.deadline))
}

/// A group's check keeps its last result through a restart, so only a later one counts.
async fn checks_pass(client: &Client, alloc: &Allocation) -> Result<bool> {
    let results: BTreeMap<String, CheckResult> =
        client.get(&format!("/v1/client/allocation/{}/checks", alloc.id)).await?;
    let events = alloc.task_states.values().flat_map(|task| &task.events);
    let started =
        events.filter(|event| event.kind == "Started").map(|event| event.time / 1_000_000_000).max();
    let passes = |check: &CheckResult| {
        check.mode == "readiness" || (check.status == "success" && Some(check.timestamp) > started)
    };
    Ok(!results.is_empty() && results.values().all(passes))
}
