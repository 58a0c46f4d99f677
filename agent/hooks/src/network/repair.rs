//! Restores the groups' firewall rules after something else has removed them, as a reload of the firewall does.
//!
//! The plugins take a tenth of a second for each group, and cannot make a group's masquerading rule again. So the rules
//! that they made are saved, and all that are missing are put back in one call.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use taskward_model::ids::AllocId;
use taskward_model::lifecycle::Input;
use taskward_runtime::blocking::aside;
use taskward_runtime::netns::directory;
use taskward_runtime::report::{Report, Reporter};
use taskward_supervisor::layout::Layout;

use super::cni::{self, Attachment};
use super::rules::Rule;
use super::{JOINING, JOINING_AT_ONCE, Networks, flows, lock};

/// The legacy iptables sends no notice of changes, so the rules are polled.
const INTERVAL: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_mins(5);

/// Runs for as long as the agent does. It does not wake while no group has a network.
pub async fn run(networks: &Networks, layout: &Layout, reporter: &Reporter) {
    let (mut pause, mut repairs) = (INTERVAL, 0);
    loop {
        while attached(layout).is_empty() {
            networks.added.notified().await;
        }
        tokio::time::sleep(pause).await;
        let (own, all) = (layout.clone(), attached(layout));
        let damaged = match aside(move || find_damaged(&own, all)).await.flatten() {
            Ok(damaged) => damaged,
            Err(error) => {
                tracing::warn!("check the firewall's rules: {error:#}");
                pause = (pause * 2).min(LONGEST_PAUSE);
                continue;
            }
        };
        let (told, text) = match repair(networks, layout, &damaged).await {
            Ok(repaired) => {
                pause = INTERVAL;
                repairs += u64::from(!repaired.is_empty());
                // The count also keeps the event from being dropped as a repeat.
                let cause = "had been removed, as by a reload of the firewall";
                (
                    repaired,
                    format!("Its firewall rules {cause}, and are restored (repair {repairs} of this agent)"),
                )
            }
            Err(error) => {
                pause = (pause * 2).min(LONGEST_PAUSE);
                (
                    damaged,
                    format!("Its firewall rules have been removed, and restoring them has failed: {error:#}"),
                )
            }
        };
        for id in told {
            reporter.send(Report::Input(id, Input::GroupNotice(text.clone()))).await;
        }
    }
}

/// The directory is in memory, so this does not block.
fn attached(layout: &Layout) -> Vec<AllocId> {
    let entries = fs::read_dir(layout.networks()).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The group's directory and attachment, if it is on the bridge and is being neither made nor removed.
fn load(layout: &Layout, id: AllocId) -> Option<(PathBuf, Attachment)> {
    let directory = directory(layout, id);
    let attachment = Attachment::load(&directory).ok()?.filter(Attachment::is_on_bridge)?;
    Some((directory, attachment))
}

/// Also returns the groups whose rules have not been saved yet. This blocks.
fn find_damaged(layout: &Layout, all: Vec<AllocId>) -> Result<Vec<AllocId>> {
    let saved = all.into_iter().filter_map(|id| Some((id, cni::saved_rules(&load(layout, id)?.0))));
    let saved: Vec<_> = saved.collect();
    if saved.is_empty() {
        return Ok(Vec::new());
    }
    let firewall = cni::read_firewall()?;
    let damaged =
        saved.into_iter().filter(|(_, rules)| rules.as_ref().is_none_or(|rules| !firewall.has_all(rules)));
    Ok(damaged.map(|(id, _)| id).collect())
}

/// Returns the groups that had lost rules.
async fn repair(networks: &Networks, layout: &Layout, damaged: &[AllocId]) -> Result<Vec<AllocId>> {
    // A group whose lock is taken is being made or removed, and restoring its rules could leave them behind.
    let (ids, locks): (Vec<_>, Vec<_>) =
        damaged.iter().filter_map(|&id| Some((id, networks.locks.try_take(id)?))).unzip();
    if ids.is_empty() {
        return Ok(ids);
    }
    let (held, layout) = ((locks, JOINING.acquire_many(JOINING_AT_ONCE).await?), layout.clone());
    aside(move || (restore(&layout, ids), held).0).await?
}

fn restore(layout: &Layout, ids: Vec<AllocId>) -> Result<Vec<AllocId>> {
    let groups: Vec<_> = ids.into_iter().filter_map(|id| Some((id, load(layout, id)?))).collect();
    let (mut repaired, mut wanted, mut ports) = (Vec::new(), Vec::<Rule>::new(), Vec::new());
    let before = cni::read_firewall()?;
    for (id, (directory, attachment)) in groups {
        match cni::saved_rules(&directory) {
            Some(rules) if before.has_all(&rules) => continue,
            Some(rules) => wanted.extend(rules),
            None if attachment.save_rules_if_whole(&directory, &before)? => continue,
            None => attachment.make_rules_again(&directory, &lock(&directory)?)?,
        }
        ports.extend(attachment.host_ports());
        repaired.push(id);
    }
    if !wanted.is_empty() {
        cni::restore_rules(&cni::read_firewall()?.restoration(&wanted.iter().collect::<Vec<_>>()))?;
        ensure!(cni::read_firewall()?.has_all(&wanted), "they are gone again");
    }
    flows::forget_unforwarded(&ports)
        .unwrap_or_else(|error| tracing::warn!("forget the flows that missed a rule: {error}"));
    Ok(repaired)
}
