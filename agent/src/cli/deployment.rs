//! `deployment`: shows, promotes or fails a job's latest deployment.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use taskward_model::ids::JobKey;
use taskward_operations::types::Accepted;

use super::client::{Client, job_path};
use super::format::{self, table};
use super::inspect::show_notes;
use super::progress::{self, Goal, Watch};
use super::target;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show how far the job's latest deployment has come
    Status {
        job: String,
        /// Print it as Nomad's JSON
        #[arg(long)]
        json: bool,
    },
    /// Accept the canaries, and follow the rest of the deployment
    Promote {
        job: String,
        /// Only this group's canaries
        #[arg(long = "group", value_name = "NAME")]
        groups: Vec<String>,
        /// Return as soon as the promotion is accepted
        #[arg(long)]
        detach: bool,
    },
    /// Give the deployment up, and stop its canaries. With `auto_revert`, follow the revert
    Fail {
        job: String,
        /// Return as soon as the deployment has failed
        #[arg(long)]
        detach: bool,
    },
}

async fn latest(client: &Client, name: &str) -> Result<(JobKey, Value)> {
    let job = target::whole_job(client, name).await?;
    let deployment: Option<Value> = client.get(&job_path(&job, "/deployment")).await?;
    Ok((
        job,
        deployment.with_context(|| {
            format!("job {name:?} has no deployment; only a service with rolling updates has one")
        })?,
    ))
}

fn path(verb: &str, deployment: &Value) -> String {
    format!("/v1/deployment/{verb}/{}", deployment["ID"].as_str().unwrap_or_default())
}

pub async fn run(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Status { job, json } => status(client, &job, json).await,
        Command::Promote { job, groups, detach } => {
            let (job, deployment) = latest(client, &job).await?;
            let watch = Watch::from_now(client, &job).await;
            let Accepted { version, .. } =
                client.post(&path("promote", &deployment), &json!({"Groups": groups})).await?;
            say!(
                "The canaries of {} are promoted.",
                if groups.is_empty() { format!("version {version}") } else { groups.join(" and ") }
            );
            if detach { Ok(()) } else { progress::follow(watch, version, Goal::Deployed).await }
        }
        Command::Fail { job, detach } => {
            let (job, deployment) = latest(client, &job).await?;
            let watch = Watch::from_now(client, &job).await;
            let answer: Value = client.post(&path("fail", &deployment), &json!({})).await?;
            say!("The deployment of version {} has failed.", deployment["JobVersion"]);
            let Some(version) = answer["Version"].as_u64() else {
                say!("Allocations that it had replaced stay as they are. `taskward revert` goes back.");
                return Ok(());
            };
            say!("Version {version} reverts to version {}.", answer["RevertedJobVersion"]);
            if detach { Ok(()) } else { progress::follow(watch, version, Goal::Deployed).await }
        }
    }
}

async fn status(client: &Client, name: &str, json: bool) -> Result<()> {
    let (job, deployment) = latest(client, name).await?;
    if json {
        return format::json(&deployment);
    }
    let report = client.report(&job, 0).await?;
    say!("Job {:?} is at version {}", job.id.0, report.version);
    show_notes(&report.notes);
    say!();
    let rows = report.groups.iter().map(|(name, it)| {
        let canaries = match it.desired_canaries {
            0 => "-".to_owned(),
            count => format!("{count}, {}promoted", if it.promoted { "" } else { "not " }),
        };
        let counts = [it.desired_total as usize, it.placed_allocs, it.healthy_allocs, it.unhealthy_allocs];
        [name.0.clone()].into_iter().chain(counts.map(|count| count.to_string())).chain([canaries]).collect()
    });
    table("GROUP|DESIRED|PLACED|HEALTHY|UNHEALTHY|CANARIES", rows);
    Ok(())
}
