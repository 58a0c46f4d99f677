//! `stats`: what running tasks use.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::client::Client;
use super::format::table;
use super::target;

/// Each reading takes a moment, so several are taken together.
const AT_ONCE: usize = 16;

pub async fn run(client: &Client, target: &str, json: bool) -> Result<()> {
    let mut allocs = target::resolve(client, target).await?;
    allocs.retain(|alloc| !alloc.has_ended());
    ensure!(!allocs.is_empty(), "nothing of {target} is running");
    let paths: Vec<String> =
        allocs.iter().map(|alloc| format!("/v1/client/allocation/{}/stats", alloc.id)).collect();
    let readings: Vec<Value> =
        stream::iter(&paths).map(|path| client.get(path)).buffered(AT_ONCE).try_collect().await?;
    if json {
        let by_id: BTreeMap<_, _> = allocs.iter().map(|alloc| alloc.id).zip(readings).collect();
        say!("{}", serde_json::to_string_pretty(&by_id)?);
        return Ok(());
    }
    let rows = allocs.iter().zip(&readings).flat_map(|(alloc, reading)| {
        reading["Tasks"].as_object().into_iter().flatten().map(|(task, usage)| {
            let number = |group, name| usage["ResourceUsage"][group][name].as_f64().unwrap_or(0.0);
            let mebibytes = |name| format!("{:.1} MiB", number("MemoryStats", name) / f64::from(1 << 20));
            let cpu = format!(
                "{:.0} MHz ({:.0}%)",
                number("CpuStats", "TotalTicks"),
                number("CpuStats", "Percent")
            );
            vec![
                alloc.id.short(),
                alloc.name.clone(),
                task.clone(),
                cpu,
                mebibytes("Usage"),
                mebibytes("RSS"),
            ]
        })
    });
    table("ALLOC|NAME|TASK|CPU|MEMORY|RSS", rows);
    Ok(())
}
