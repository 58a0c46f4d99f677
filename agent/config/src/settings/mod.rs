//! Turns the merged blocks into a [`Config`].

mod client;
mod cluster;
mod docker;
mod http;
mod lacking;
mod monitoring;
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
    let http = http::read(&mut root, &mut ours, warnings)?;
    let taskward = taskward::read(ours, warnings)?;

    let mut client = root.block("client")?;
    let (consul, vault) = (services::consul(&mut root, warnings)?, services::vault(&mut root, warnings)?);
    let artifacts = services::artifacts(&mut client, warnings)?;
    let templates = services::templates(&mut client, warnings)?;
    let mut mode = cluster::read(&mut root, &mut client, consul.auto_join, warnings)?;
    let tls = security::read(&mut root, &mut mode, warnings)?;
    let mut options = client.block("options")?;
    let plugins::Drivers { raw_exec, exec, docker, java, qemu, plugins } =
        plugins::read(&mut root, &mut options, &mode, warnings)?;
    let mut client = client::read(client, options, warnings)?;
    client.env_denylist.extend_from_slice(&raw_exec.denied_envvars);

    let config = Config {
        data_dir: root.text("data_dir")?.map(absolute).transpose()?,
        name: root.string("name")?,
        region: root.string("region")?.unwrap_or(defaults.region),
        datacenter: root.text("datacenter")?.map(datacenter).transpose()?.unwrap_or(defaults.datacenter),
        log_level: root.text("log_level")?.map(monitoring::log_level).transpose()?,
        log_json: root.boolean("log_json")?.unwrap_or(defaults.log_json),
        log_file: monitoring::log_file(&mut root)?,
        syslog_facility: monitoring::syslog_facility(&mut root)?,
        enable_debug: root.switched_on("enable_debug")?.is_some(),
        http,
        tls,
        telemetry: monitoring::telemetry(root.block("telemetry")?, warnings)?,
        mode,
        client,
        raw_exec,
        exec,
        docker,
        java,
        qemu,
        plugins,
        consul,
        vault,
        artifacts,
        templates,
        taskward,
    };
    lacking::finish_root(root, warnings)?;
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

/// Expands a go-sockaddr template. Other text stays as it is.
fn expanded(mut setting: Setting<String>) -> Result<Setting<String>, Error> {
    if setting.value.contains("{{") {
        let text = taskward_template::expand_sockaddr(&setting.value);
        setting.value =
            text.map_err(|fault| setting.invalid(format!("is a template in which {fault}")))?.trim().into();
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
