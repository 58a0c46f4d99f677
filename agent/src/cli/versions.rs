//! `history`, and the commands that make a new version from a stored one: `revert`, `start` and `scale`.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use taskward_model::ids::JobKey;
use taskward_model::job::diff::{Diff, Edit};
use taskward_operations::types::Accepted;

use super::client::{Client, job_path};
use super::format::{self, moment, table};
use super::plan;
use super::progress::{self, Goal, Watch};
use super::target::{self, Target};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct History {
    /// The latest comes first.
    versions: Vec<Version>,
    diffs: Vec<Diff>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Version {
    version: u64,
    stable: bool,
    stop: bool,
    submit_time: i64,
    status_description: String,
}

pub async fn history(client: &Client, name: &str, with_diffs: bool, json: bool) -> Result<()> {
    let Target::Job(job) = target::find(client, name).await? else {
        bail!("{name} is an allocation; name its job")
    };
    let answer: Value = client.get(&format!("{}&diffs={with_diffs}", job_path(&job, "/versions"))).await?;
    if json {
        return format::json(&answer);
    }
    let History { versions, diffs } = serde_json::from_value(answer)?;
    let row = |it: &Version| {
        let (stable, stopped) =
            (if it.stable { "yes" } else { "no" }, if it.stop { ", then stopped" } else { "" });
        vec![
            it.version.to_string(),
            stable.into(),
            moment(it.submit_time),
            format!("{}{stopped}", it.status_description),
        ]
    };
    table("VERSION|STABLE|SUBMITTED|ORIGIN", versions.iter().map(row));
    for (pair, diff) in versions.windows(2).zip(&diffs) {
        let summary = if diff.edit == Edit::None { "nothing changed" } else { "" };
        say!(
            "\n{}",
            format!("From version {} to {}: {summary}", pair[1].version, pair[0].version).trim_end()
        );
        plan::show_diff(diff);
    }
    Ok(())
}

/// With no version, it is the last stable one before the current.
pub async fn revert(client: &Client, name: &str, version: Option<u64>, detach: bool) -> Result<()> {
    let job = target::whole_job(client, name).await?;
    let History { versions, .. } = client.get(&job_path(&job, "/versions")).await?;
    let stable = || versions.iter().skip(1).find(|it| it.stable).map(|it| it.version);
    let version = version
        .or_else(stable)
        .context("no earlier version is stable; name one of those that `taskward history` lists")?;
    if versions.iter().skip(1).any(|it| it.version == version) {
        say!("Reverting job {:?} to version {version}.", job.id.0);
    }
    change(client, &job, "/revert", json!({"JobVersion": version}), detach).await
}

pub async fn start(client: &Client, name: &str, detach: bool) -> Result<()> {
    let job = target::whole_job(client, name).await?;
    let report = client.report(&job, 0).await?;
    ensure!(report.stop, "job {:?} is not stopped", job.id.0);
    change(
        client,
        &job,
        "/revert",
        json!({"JobVersion": report.version, "EnforcePriorVersion": report.version}),
        detach,
    )
    .await
}

/// `words` is a count, perhaps after a group.
pub async fn scale(client: &Client, name: &str, words: &[String], detach: bool) -> Result<()> {
    let (count, group) = words.split_last().context("give a count")?;
    let count: u32 = count.parse().with_context(|| format!("{count:?} is not a count"))?;
    let job = target::whole_job(client, name).await?;
    change(client, &job, "/scale", json!({"Count": count, "Target": {"Group": group.concat()}}), detach).await
}

async fn change(client: &Client, job: &JobKey, route: &str, body: Value, detach: bool) -> Result<()> {
    let watch = Watch::from_now(client, job).await;
    let Accepted { version, warnings, .. } = client.post(&job_path(job, route), &body).await?;
    warnings.lines().for_each(|warning| remark!("warning: {warning}"));
    say!("Job {:?} is at version {version}.", job.id.0);
    if detach {
        return Ok(());
    }
    progress::follow(watch, version, Goal::of(&client.get(&job_path(job, "")).await?)).await
}
