//! Whether the agent joins a cluster, and how.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{absolute, expanded};
use crate::block::{Block, Setting};
use crate::error::Warnings;
use crate::{Cloud, Cluster, Discovery, Drain, Error, Mode, server_address};

const AZURE_CREDENTIALS: &[&str] = &["subscription_id", "tenant_id", "client_id", "secret_access_key"];

pub fn read(
    root: &mut Block,
    client: &mut Block,
    auto_join: bool,
    warnings: &mut Warnings,
) -> Result<Mode, Error> {
    let mut lists = client.lists("servers")?;
    let mut joins = client.blocks("server_join")?;
    for join in &mut joins {
        lists.extend(join.value.lists("retry_join")?);
    }
    let (mut servers, mut discoveries) = (Vec::new(), Vec::new());
    for Setting { name, place, value } in lists {
        for value in value {
            let setting = Setting { name: name.clone(), place: place.clone(), value };
            match discovery(&setting)? {
                Some(discovery) => discoveries.push(discovery),
                None => servers.push(server(setting)?),
            }
        }
    }
    let (enabled, has_none) = (client.switched_on("enabled")?, servers.is_empty() && discoveries.is_empty());
    match joins.first() {
        Some(join) if has_none => return Err(join.invalid("names no server; list them in `retry_join`")),
        None if has_none && !(auto_join && enabled.is_some()) => return Ok(Mode::Standalone),
        _ => {}
    }
    for Setting { value: mut join, .. } in joins {
        // We try for ever, and more often.
        join.pass_over(&["retry_interval", "retry_max"]);
        join.finish(&["start_join"], warnings);
    }
    Ok(Mode::Cluster(Cluster {
        servers,
        discoveries,
        state_dir: client.text("state_dir")?.map(absolute).transpose()?,
        disable_remote_exec: client.switched_on("disable_remote_exec")?.is_some(),
        default_ineligible: client.switched_on("default_ineligible")?.is_some(),
        max_allocs: client.count("node_max_allocs")?,
        uses_host_uuid: client.boolean("no_host_uuid")? == Some(false),
        forgets_volumes: client.switched_on("gc_volumes_on_node_gc")?.is_some(),
        volumes_dir: client.text("host_volumes_dir")?.map(absolute).transpose()?,
        volume_plugin_dir: client.text("host_volume_plugin_dir")?.map(absolute).transpose()?,
        drain: drain(root, client, warnings)?,
        acl: false,
    }))
}

fn server(setting: Setting<String>) -> Result<String, Error> {
    let setting = expanded(setting)?;
    let text = setting.value.trim();
    server_address(text)
        .ok_or_else(|| setting.invalid(format!("holds {text:?}, which is not a host with an optional port")))
}

/// `None` for a plain address. No message quotes the text, which may hold credentials.
fn discovery(setting: &Setting<String>) -> Result<Option<Discovery>, Error> {
    let text = setting.value.trim();
    let split = |text| shlex::split(text).ok_or_else(|| setting.invalid("has a quote that is not closed"));
    if let Some(command) = text.strip_prefix("exec=") {
        let words = Some(split(command)?).filter(|words| !words.is_empty());
        return Ok(Some(Discovery::Exec(
            words.ok_or_else(|| setting.invalid("has no command after `exec=`"))?,
        )));
    } else if !text.contains("provider=") {
        return Ok(None);
    }
    let pair = |word: String| word.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned()));
    let pairs: Option<BTreeMap<_, _>> = split(text)?.into_iter().map(pair).collect();
    let mut pairs = pairs.ok_or_else(|| setting.invalid("must be words like `provider=aws tag_key=role`"))?;
    let provider = pairs.remove("provider").unwrap_or_default();
    let cloud = Cloud::ALL.into_iter().find(|cloud| cloud.name() == provider).ok_or_else(|| {
        setting.refused(format!(
            "auto-join is for aws, gce and azure, and not {provider:?}; use `exec=`, or list the servers"
        ))
    })?;
    let (needed, optional): (&[&str], &[&str]) = match cloud {
        Cloud::Aws => (
            &["tag_key", "tag_value"],
            &["region", "addr_type", "access_key_id", "secret_access_key", "session_token"],
        ),
        Cloud::Gce => (&["tag_value"], &["project_name", "zone_pattern", "credentials_file"]),
        Cloud::Azure if pairs.contains_key("vm_scale_set") => {
            (&["resource_group", "vm_scale_set"], AZURE_CREDENTIALS)
        }
        Cloud::Azure => (&["tag_name", "tag_value"], AZURE_CREDENTIALS),
    };
    let is_known = |key: &str| key == "endpoint" || needed.contains(&key) || optional.contains(&key);
    if let Some(key) = pairs.keys().find(|key| !is_known(key)) {
        return Err(setting.refused(format!("`{key}` is not supported with `provider={provider}`")));
    } else if let Some(key) = needed.iter().find(|&&key| !pairs.contains_key(key)) {
        return Err(setting.invalid(format!("needs `{key}` with `provider={provider}`")));
    }
    Ok(Some(Discovery::Cloud(cloud, pairs)))
}

fn drain(root: &mut Block, client: &mut Block, warnings: &mut Warnings) -> Result<Option<Drain>, Error> {
    let mut leaves = |key| root.switched_on(key).map(|setting| setting.is_some());
    let (on_interrupt, on_terminate) = (leaves("leave_on_interrupt")?, leaves("leave_on_terminate")?);
    let blocks = client.blocks("drain_on_shutdown")?;
    let Some(first) = blocks.first() else { return Ok(None) };
    if !on_interrupt && !on_terminate {
        first.warn(warnings, "has no effect without `leave_on_interrupt` or `leave_on_terminate`");
    }

    let (mut deadline, mut force, mut ignore_system_jobs) = (Duration::from_hours(1), false, false);
    for Setting { value: mut block, .. } in blocks {
        deadline = block.duration("deadline")?.unwrap_or(deadline);
        force = block.boolean("force")?.unwrap_or(force);
        ignore_system_jobs = block.boolean("ignore_system_jobs")?.unwrap_or(ignore_system_jobs);
        block.finish(&[], warnings);
    }

    Ok(Some(Drain { on_interrupt, on_terminate, deadline, force, ignore_system_jobs }))
}
