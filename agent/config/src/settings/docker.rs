//! The `docker` plugin's `config`, and the client options that came before it.

use std::path::PathBuf;

use taskward_model::job::docker::Logging;

use super::plugins::capabilities;
use crate::block::{Block, LACKING, Setting};
use crate::error::Warnings;
use crate::{Docker, Error};

/// We need no pause container, and a start never collides with an earlier container.
const NEEDLESS: &[&str] = &[
    "infra_image",
    "infra_image_pull_timeout",
    "container_exists_attempts",
    "windows_allow_insecure_container_admin",
];

pub fn read(mut config: Block, warnings: &mut Warnings) -> Result<Docker, Error> {
    let defaults = Docker::default();
    let [mut auth, mut volumes, mut gc, mut modes, mut logging] = [
        config.block("auth")?,
        config.block("volumes")?,
        config.block("gc")?,
        config.block("allowed_modes")?,
        config.block("logging")?,
    ];
    let mut patterns = |kind| Ok((kind, modes.list(kind)?.map(|list| list.value).unwrap_or_default()));
    let removes_images = gc.boolean("image")?.unwrap_or(true);
    let docker = Docker {
        enabled: true,
        socket: config.text("endpoint")?.map(socket).transpose()?,
        allow_privileged: config.boolean("allow_privileged")?.unwrap_or(false),
        allow_caps: capabilities(config.list("allow_caps")?)?,
        allow_runtimes: config.list("allow_runtimes")?.map_or(defaults.allow_runtimes, |list| list.value),
        allow_devices: config.list("allow_devices")?.map(|list| list.value).unwrap_or_default(),
        allow_security_opts: config.list("allow_security_opts")?.map(|list| list.value).unwrap_or_default(),
        allowed_modes: ["pid", "ipc", "uts", "userns"]
            .into_iter()
            .map(&mut patterns)
            .collect::<Result<_, Error>>()?,
        volumes_enabled: volumes.boolean("enabled")?.unwrap_or(false),
        selinux_label: volumes.string("selinuxlabel")?,
        auth_config: auth.string("config")?.map(PathBuf::from),
        auth_helper: auth.string("helper")?,
        image_pull_timeout: config.period("image_pull_timeout")?.unwrap_or(defaults.image_pull_timeout),
        pull_activity_timeout: config
            .period("pull_activity_timeout")?
            .unwrap_or(defaults.pull_activity_timeout),
        image_delay: gc.duration("image_delay")?.or(defaults.image_delay).filter(|_| removes_images),
        pids_limit: config.count("pids_limit")?,
        oom_score_adj: config.count("oom_score_adj")?,
        extra_labels: config.list("extra_labels")?.map(|list| list.value).unwrap_or_default(),
        logging: Some(Logging { driver: logging.string("type")?, options: logging.pairs("config")? })
            .filter(|logging| *logging != Logging::default()),
        collects_logs: !config.boolean("disable_log_collection")?.unwrap_or(false),
    };
    if let Some(setting) = gc.last_boolean("container")?.filter(|setting| !setting.value) {
        setting.warn(warnings, &format!("{LACKING}; a container is removed once its output is copied"));
    }
    let mut dangling = gc.block("dangling_containers")?;
    for (key, usual) in [("enabled", true), ("dry_run", false)] {
        if let Some(setting) = dangling.last_boolean(key)?.filter(|setting| setting.value != usual) {
            setting.warn(
                warnings,
                &format!("{LACKING}; a container of ours that no task needs is always removed"),
            );
        }
    }
    dangling.pass_over(&["period", "creation_grace"]);
    config.pass_over(NEEDLESS);
    for block in [auth, volumes, gc, dangling, modes, logging] {
        block.finish_strictly(&[], warnings)?;
    }
    config.finish_strictly(&["tls", "nvidia_runtime"], warnings)?;
    Ok(docker)
}

pub fn from_options(options: &mut Block) -> Result<Docker, Error> {
    let defaults = Docker::default();
    let caps = [options.text("docker.caps.allowlist")?, options.text("docker.caps.whitelist")?]
        .into_iter()
        .flatten()
        .next();
    let split = |Setting { name, place, value }: Setting<String>| Setting {
        name,
        place,
        value: value.split(',').map(str::to_owned).collect(),
    };
    let removes_images = options.boolean("docker.cleanup.image")?.unwrap_or(true);
    Ok(Docker {
        socket: options.text("docker.endpoint")?.map(socket).transpose()?,
        allow_privileged: options.boolean("docker.privileged.enabled")?.unwrap_or(false),
        allow_caps: capabilities(caps.map(split))?,
        volumes_enabled: options.boolean("docker.volumes.enabled")?.unwrap_or(false),
        selinux_label: options.string("docker.volumes.selinuxlabel")?,
        auth_config: options.string("docker.auth.config")?.map(PathBuf::from),
        auth_helper: options.string("docker.auth.helper")?,
        image_delay: options
            .duration("docker.cleanup.image.delay")?
            .or(defaults.image_delay)
            .filter(|_| removes_images),
        ..defaults
    })
}

fn socket(endpoint: Setting<String>) -> Result<PathBuf, Error> {
    let path = endpoint.value.strip_prefix("unix://").map(PathBuf::from);
    path.ok_or_else(|| {
        endpoint.refused(
            "containers are watched through this machine's kernel, so the Engine must be at a unix:// socket",
        )
    })
}
