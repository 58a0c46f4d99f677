//! `stats` and `checks`: what is read of running allocations.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use taskward_operations::types::Allocation;

use super::client::Client;
use super::format::{self, table};
use super::target;

/// Each reading takes a moment, so several are taken together.
const AT_ONCE: usize = 16;

/// Returns each live allocation with its reading. If `json` is set, it prints them and returns `None` instead.
async fn read(
    client: &Client,
    target: &str,
    route: &str,
    json: bool,
) -> Result<Option<Vec<(Allocation, Value)>>> {
    let mut allocs = target::resolve(client, target).await?;
    allocs.retain(|alloc| !alloc.has_ended());
    ensure!(!allocs.is_empty(), "nothing of {target} is running");
    let paths: Vec<String> =
        allocs.iter().map(|alloc| format!("/v1/client/allocation/{}/{route}", alloc.id)).collect();
    let readings: Vec<Value> =
        stream::iter(&paths).map(|path| client.get(path)).buffered(AT_ONCE).try_collect().await?;
    if json {
        let by_id: BTreeMap<_, _> = allocs.iter().map(|alloc| alloc.id).zip(readings).collect();
        return format::json(&by_id).map(|()| None);
    }
    Ok(Some(allocs.into_iter().zip(readings).collect()))
}

pub async fn checks(client: &Client, target: &str, json: bool) -> Result<()> {
    let Some(readings) = read(client, target, "checks", json).await? else { return Ok(()) };
    let rows = readings.iter().flat_map(|(alloc, checks)| {
        checks.as_object().into_iter().flatten().map(|(_, check)| {
            let cells = ["Service", "Check", "Status", "Output"]
                .map(|key| check[key].as_str().unwrap_or_default().trim().into());
            [alloc.id.short()].into_iter().chain(cells).collect()
        })
    });
    table("ALLOC|SERVICE|CHECK|STATUS|OUTPUT", rows);
    Ok(())
}

pub async fn run(client: &Client, target: &str, json: bool) -> Result<()> {
    let Some(readings) = read(client, target, "stats", json).await? else { return Ok(()) };
    let rows = readings.iter().flat_map(|(alloc, reading)| {
        reading["Tasks"].as_object().into_iter().flatten().map(|(task, usage)| {
            let number = |group, name| usage["ResourceUsage"][group][name].as_f64().unwrap_or(0.0);
            let mebibytes = |name| format!("{:.1} MiB", number("MemoryStats", name) / f64::from(1 << 20));
            let pressure =
                |resource| usage["Pressure"][resource].as_f64().map_or("-".into(), |it| format!("{it:.1}%"));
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
                format!("{:.1}s", number("CpuStats", "ThrottledTime") / 1e9),
                pressure("cpu"),
                pressure("memory"),
                pressure("io"),
            ]
        })
    });
    table("ALLOC|NAME|TASK|CPU|MEMORY|RSS|THROTTLED|CPU PRESSURE|MEMORY PRESSURE|IO PRESSURE", rows);
    Ok(())
}
