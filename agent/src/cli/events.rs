//! `events`.

use std::time::Duration;

use anyhow::{Context, Result};
use taskward_operations::types::NodeEvent;

use super::client::{Client, Refused, encoded};
use super::format::event_line;
use super::output;
use super::target::{self, Target};

const RECONNECT: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "JOB|ALLOC")]
    target: Option<String>,
    /// Go on printing, also through a restart of the agent
    #[arg(short, long)]
    follow: bool,
    /// Only those after the event that has this index
    #[arg(long, value_name = "N", default_value_t = 0)]
    index: u64,
    /// Print a JSON object on each line
    #[arg(long)]
    json: bool,
}

pub async fn run(client: &Client, mut args: Args) -> Result<()> {
    let filter = match &args.target {
        None => String::new(),
        Some(name) => match target::find(client, name).await? {
            Target::Job(job) => {
                format!("&job={}&namespace={}", encoded(&job.id.0), encoded(&job.namespace.0))
            }
            Target::Alloc(alloc) => format!("&alloc={}", alloc.id),
        },
    };
    // Print the existing events. Only in this first request is an unreachable agent an error.
    print(client, &mut args, &filter, false).await?;
    if !args.follow {
        return Ok(());
    }
    let follow = async {
        while output::is_open() {
            match print(client, &mut args, &filter, true).await {
                Err(error) if error.is::<Refused>() => return Err(error),
                _ if !output::is_open() => break,
                _ => remark!("The agent has gone away. Waiting for it to return."),
            }
            while client.get::<serde_json::Value>("/v1/taskward/agent").await.is_err() {
                tokio::time::sleep(RECONNECT).await;
            }
        }
        Ok(())
    };
    tokio::select! {
        result = follow => result,
        () = output::closed() => Ok(()),
    }
}

/// Raises `args.index` with each event.
async fn print(client: &Client, args: &mut Args, filter: &str, follow: bool) -> Result<()> {
    let path = format!("/v1/taskward/events?index={}&follow={follow}{filter}", args.index);
    let (mut unread, mut failure) = (Vec::new(), None);
    let take = |bytes: &[u8]| {
        unread.extend(bytes);
        let whole = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        for line in unread[..whole].split_inclusive(|&byte| byte == b'\n') {
            match serde_json::from_slice::<NodeEvent>(line) {
                Ok(it) => {
                    args.index = it.index;
                    match args.json {
                        true => output::write(line),
                        false => say!("{}", event_line(it.alloc_id, &it.alloc_name, &it.task, &it.event)),
                    }
                }
                Err(error) => failure = Some(error),
            }
        }
        unread.drain(..whole);
        failure.is_none() && output::is_open()
    };
    client.stream(&path, take).await?;
    failure.map_or(Ok(()), Err).context("read the agent's answer")
}
