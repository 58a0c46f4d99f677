//! Turns the merged blocks into a [`Config`].

mod client;
mod cluster;
mod docker;
mod http;
mod lacking;
mod plugins;
mod security;
mod services;
mod taskward;

use std::path::PathBuf;

use crate::block::{Block, Setting};
use crate::error::Warnings;
use crate::{Config, Error};

pub fn read(mut root: Block, warnings: &mut Warnings) -> Result<Config, Error> {
    let defaults = Config::default();

    let mut ours = root.block("taskward")?;
    let mut serve_http = ours.boolean("http")?.unwrap_or(true);
    let taskward = taskward::read(ours, warnings)?;

    let mut client = root.block("client")?;
    let (consul, vault) = (services::consul(&mut root, warnings)?, services::vault(&mut root, warnings)?);
    let artifacts = services::artifacts(&mut client, warnings)?;
    let templates = services::templates(&mut client, warnings)?;
    let mut mode = cluster::read(&mut root, &mut client, consul.auto_join, warnings)?;
    security::read(&mut root, &mut serve_http, &mut mode, warnings)?;
    let (http, http_configured) = http::read(&mut root, serve_http, warnings)?;

    let mut options = client.block("options")?;
    let (raw_exec, exec, docker) = plugins::read(&mut root, &mut options, &mode, warnings)?;
    let mut client = client::read(client, options, warnings)?;
    client.env_denylist.extend_from_slice(&raw_exec.denied_envvars);

    let config = Config {
        data_dir: root.text("data_dir")?.map(absolute).transpose()?,
        name: root.string("name")?,
        region: root.string("region")?.unwrap_or(defaults.region),
        datacenter: root.text("datacenter")?.map(datacenter).transpose()?.unwrap_or(defaults.datacenter),
        log_level: root.text("log_level")?.map(log_level).transpose()?,
        log_json: root.boolean("log_json")?.unwrap_or(defaults.log_json),
        http,
        http_configured,
        mode,
        client,
        raw_exec,
        exec,
        docker,
        consul,
        vault,
        artifacts,
        templates,
        taskward,
    };
    root.finish(lacking::TOP_LEVEL, warnings);
    Ok(config)
}

fn absolute(setting: Setting<String>) -> Result<PathBuf, Error> {
    if !setting.value.starts_with('/') {
        return Err(setting.invalid("must be an absolute path"));
    }
    Ok(setting.value.into())
}

fn datacenter(setting: Setting<String>) -> Result<String, Error> {
    if setting.value.contains(['*', '\0']) {
        return Err(setting.invalid("must not contain `*`, which is a wildcard in jobs, or a null character"));
    }
    Ok(setting.value)
}

fn log_level(setting: Setting<String>) -> Result<String, Error> {
    let level = setting.value.to_ascii_lowercase();
    match level.as_str() {
        "trace" | "debug" | "info" | "warn" | "error" | "off" => Ok(level),
        _ => Err(setting.invalid("must be trace, debug, info, warn, error or off")),
    }
}

/// Passes a value through unless it is a template, which Nomad would expand.
fn literal(setting: Setting<String>) -> Result<Setting<String>, Error> {
    if setting.value.contains("{{") {
        return Err(setting.refused("go-sockaddr templates are not supported; write the value itself"));
    }
    Ok(setting)
}

/// A client option that holds a comma-separated list, under the first of its names that is set.
/// An empty value counts: it replaces the default with nothing.
fn option_list(options: &mut Block, names: &[&'static str]) -> Result<Option<Vec<String>>, Error> {
    let mut found = None;
    for name in names {
        found = found.or(options.texts(name)?.pop());
    }
    Ok(found.map(|list| {
        list.value.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect()
    }))
}
