//! `why`: the diagnosis of a job, of an allocation, or of everything on the node.

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use taskward_model::ids::JobKey;
use taskward_operations::types::{Allocation, Attention, Problem, ProblemKind, Why, word};

use super::client::Client;
use super::format::{self, moment, printable, state};
use super::inspect::show_notes;
use super::target::{self, Target, current};

/// An explanation can take a second, so several are asked for together.
const AT_ONCE: usize = 8;
/// A failed `run` explains only so many tasks, since the rest have mostly failed alike.
const MAX_FAILURES: usize = 3;

pub async fn run(client: &Client, name: Option<&str>, json: bool) -> Result<()> {
    let mut node: Vec<Problem> = client.get("/v1/taskward/problems").await?;
    let Some(name) = name else { return everything(client, &node, json).await };
    // It concerns every job alike, and stops none.
    node.retain(|problem| problem.kind != ProblemKind::Bpf);
    let (job, allocs) = match target::find(client, name).await? {
        Target::Alloc(alloc) => (None, vec![*alloc]),
        Target::Job(job) => {
            let mut report = client.report(&job, 0).await?;
            let allocs = current(std::mem::take(&mut report.allocations));
            (Some((job, report)), allocs)
        }
    };
    let tasks = explain(client, &allocs).await?;
    if json {
        let notes = job.map(|(_, report)| report.notes).unwrap_or_default();
        return format::json(&json!({"Node": node, "Notes": notes, "Tasks": tasks}));
    }
    show_node(&node);
    if let Some((job, report)) = job {
        say!("Job {:?} is at version {}, submitted {}", job.id.0, report.version, moment(report.submit_time));
        show_notes(&report.notes);
        if allocs.is_empty() && report.notes.is_empty() {
            say!("  it has no allocations, because each group's count is 0");
        }
    }
    show_tasks(&tasks);
    Ok(())
}

/// Explains the tasks that have made a job fail.
pub async fn failures(client: &Client, job: &JobKey) -> Result<()> {
    let Attention { mut tasks, .. } = client.get("/v1/taskward/why").await?;
    tasks.retain(|why| (&why.namespace, &why.job_id) == (&job.namespace, &job.id));
    // A deployment that has been reverted leaves only allocations that are no longer wanted.
    let mut allocs = client.report(job, 0).await?.allocations;
    let has_failed = |alloc: &Allocation| alloc.task_states.values().any(|task| task.failed);
    allocs.retain(|alloc| {
        tasks.iter().any(|why| why.alloc_id == alloc.id) || (tasks.is_empty() && has_failed(alloc))
    });
    let mut tasks = explain(client, &allocs[allocs.len().saturating_sub(MAX_FAILURES)..]).await?;
    tasks.retain(|why| why.needs_attention);
    show_tasks(&tasks);
    Ok(())
}

async fn everything(client: &Client, node: &[Problem], json: bool) -> Result<()> {
    let Attention { jobs, tasks } = client.get("/v1/taskward/why?output=true").await?;
    if json {
        return format::json(&json!({"Node": node, "Jobs": jobs, "Tasks": tasks}));
    }
    if node.is_empty() && jobs.is_empty() && tasks.is_empty() {
        say!("Nothing needs attention.");
    }
    show_node(node);
    for job in jobs {
        say!("Job {:?}", job.job_id.0);
        show_notes(&job.notes);
    }
    show_tasks(&tasks);
    Ok(())
}

async fn explain(client: &Client, allocs: &[Allocation]) -> Result<Vec<Why>> {
    let paths: Vec<String> = allocs.iter().map(|alloc| format!("/v1/taskward/why/{}", alloc.id)).collect();
    stream::iter(&paths).map(|path| client.get::<Vec<Why>>(path)).buffered(AT_ONCE).try_concat().await
}

fn show_node(problems: &[Problem]) {
    if !problems.is_empty() {
        say!("This node");
    }
    problems.iter().for_each(|problem| show_problem(problem, "  "));
}

fn show_problem(problem: &Problem, indent: &str) {
    say!("{indent}{}", printable(&problem.text));
    problem.since.iter().for_each(|&since| say!("{indent}  since {}", moment(since)));
    problem.advice.iter().for_each(|advice| say!("{indent}  {}", printable(advice)));
}

fn show_tasks(tasks: &[Why]) {
    for alloc in tasks.chunk_by(|a, b| a.alloc_id == b.alloc_id) {
        let Why { alloc_id, alloc_name, client_status, .. } = &alloc[0];
        say!("{} {} is {}", alloc_id.short(), printable(alloc_name), state(&word(client_status)));
        for why in alloc {
            say!("  task {:?}: {}", why.task.0, printable(&why.text));
            say!("    since {}", moment(why.since));
            why.advice.iter().for_each(|advice| say!("    {}", printable(advice)));
            why.problems.iter().for_each(|problem| show_problem(problem, "    "));
            for (stream, lines) in why.last_output.iter().rev() {
                let flag = if stream == "stderr" { " --stderr" } else { "" };
                say!("    the end of `taskward logs {} {}{flag}`:", alloc_id.short(), printable(&why.task.0));
                lines.iter().for_each(|line| say!("      | {}", printable(&line.replace('\t', "    "))));
            }
        }
    }
}
