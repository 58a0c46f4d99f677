//! `taskward var`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::json;
use taskward_nomad::messages::workloads::Variable;

use super::client::{Client, encoded};
use super::{format, job_file};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, global = true, default_value = "default")]
    namespace: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Set a variable, in place of all the items that it had
    Put {
        path: String,
        /// A value of `@FILE` is that file's text, and `-` is standard input
        #[arg(required = true, value_name = "K=V", value_parser = job_file::assignment)]
        items: Vec<(String, String)>,
    },
    /// Print a variable's items
    Get {
        path: String,
        /// Print only this item's value
        #[arg(long, conflicts_with = "json")]
        item: Option<String>,
        #[arg(long)]
        json: bool,
    },
    /// Print the paths of variables
    List {
        prefix: Option<String>,
        #[arg(long)]
        json: bool,
    },
    /// Remove a variable
    Purge { path: String },
}

pub async fn run(client: &Client, Args { namespace, command }: Args) -> Result<()> {
    let scope = format!("?namespace={}", encoded(&namespace));
    let route = |path: &str| format!("/v1/var/{}{scope}", encoded(path));
    match command {
        Command::Put { path, items } => {
            let items: Result<BTreeMap<_, _>> =
                items.into_iter().map(|(key, text)| Ok((key, value(text)?))).collect();
            client.post::<Variable>(&route(&path), &json!({"Items": items?})).await?;
        }
        Command::Get { path, item, json } => {
            let variable: Variable = client.get(&route(&path)).await?;
            match item {
                Some(key) => say!(
                    "{}",
                    variable.items.get(&key).with_context(|| format!("{path:?} has no item {key:?}"))?
                ),
                None if json => say!("{:#}", json!(variable)),
                None => format::table(
                    "KEY|VALUE",
                    variable.items.into_iter().map(|(key, value)| vec![key, value]),
                ),
            }
        }
        Command::List { prefix, json } => {
            let found: Vec<Variable> = client
                .get(&format!("/v1/vars{scope}&prefix={}", encoded(&prefix.unwrap_or_default())))
                .await?;
            if json {
                say!("{:#}", json!(found))
            } else {
                found.iter().for_each(|variable| say!("{}", variable.path))
            }
        }
        Command::Purge { path } => _ = client.delete::<Variable>(&route(&path)).await?,
    }
    Ok(())
}

fn value(text: String) -> Result<String> {
    match text.strip_prefix('@') {
        Some(file) => std::fs::read_to_string(file).with_context(|| format!("read {file}")),
        None if text == "-" => std::io::read_to_string(std::io::stdin()).context("read standard input"),
        None => Ok(text),
    }
}
