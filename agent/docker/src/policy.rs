//! What the operator allows a container.

use std::path::{Path, PathBuf};

use taskward_config::Config;
use taskward_model::job::docker::{MountKind, Settings};
use taskward_model::job::{Capabilities, DriverName, matches_pattern};
use taskward_runtime::account;
use taskward_runtime::context::TaskContext;
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::paths::clean;
use taskward_runtime::resources::check_pids;

/// The values of `security_opt` that cannot weaken confinement. A profile or label of the job's choice can.
const CONFINING: [&str; 5] = [
    "no-new-privileges",
    "no-new-privileges=true",
    "no-new-privileges:true",
    "apparmor=docker-default",
    "apparmor:docker-default",
];

/// Without a task context the settings are not interpolated, so values that hold `${` are checked at the start instead.
pub fn admit(node: &Config, settings: &Settings, context: Option<&TaskContext>) -> Result<()> {
    let config = &node.docker;
    let is_judged = |text: &str| context.is_some() || !text.contains("${");
    let deny = |what: String| Err(StartError::Denied(DriverName::Docker.to_string(), what));

    if settings.privileged && !config.allow_privileged {
        return deny("be privileged; see the plugin's `allow_privileged`".into());
    }
    capabilities(node, settings)?;
    check_pids(node, DriverName::Docker.as_str(), settings.pids_limit)?;
    if let Some(runtime) = settings
        .runtime
        .as_ref()
        .filter(|runtime| is_judged(runtime) && !config.allow_runtimes.contains(runtime))
    {
        return deny(format!("use the runtime {runtime:?}; see the plugin's `allow_runtimes`"));
    }
    for (kind, mode) in
        settings.namespaces.iter().filter(|(_, mode)| is_judged(mode) && !config.allow_privileged)
    {
        let mut patterns = config.allowed_modes.get(kind).into_iter().flatten();
        if !matches!(&**mode, "private" | "shareable" | "none")
            && !patterns.any(|pattern| matches_pattern(pattern, mode))
        {
            return deny(format!("set `{kind}_mode = {mode:?}`; see the plugin's `allowed_modes`"));
        }
    }
    let is_allowed = |patterns: &[String], text: &str| {
        config.allow_privileged || !is_judged(text) || patterns.iter().any(|it| matches_pattern(it, text))
    };
    for device in &settings.devices {
        let path = clean(Path::new("/"), &device.host_path);
        if !is_allowed(&config.allow_devices, &path.to_string_lossy()) {
            return deny(format!("use the device {path:?}; see the plugin's `allow_devices`"));
        }
    }
    for option in settings.security_opt.iter().filter(|option| !CONFINING.contains(&option.as_str())) {
        if !is_allowed(&config.allow_security_opts, option) {
            return deny(format!(
                "set the `security_opt` {option:?}; see the plugin's `allow_security_opts`"
            ));
        }
    }
    if let Some(user) = context.and_then(|context| context.task.user.as_deref()) {
        account::check_name(node, DriverName::Docker.as_str(), user, |_| false)?;
    }
    if config.volumes_enabled {
        return Ok(());
    }

    const HINT: &str = "see the plugin's `volumes { enabled = true }`, or use a host volume";
    if settings.volume_driver.is_some()
        || settings.mounts.iter().any(|mount| matches!(mount.kind, MountKind::Volume { .. }))
    {
        return deny(format!("use Docker's volumes; {HINT}"));
    }
    let bound = settings.mounts.iter().filter_map(|mount| match &mount.kind {
        MountKind::Bind { source, .. } => Some(source),
        _ => None,
    });
    let task_dir = context.map_or_else(|| PathBuf::from("/allocations/own/task"), TaskContext::task_dir);
    let mut sources = settings.volumes.iter().map(|bind| &bind.source).chain(bound);
    match sources.find(|source| is_judged(source) && within_alloc(&task_dir, source).is_none()) {
        Some(source) => deny(format!("mount the host's path {source:?}; {HINT}")),
        None => Ok(()),
    }
}

/// The container's full set of capabilities, unless it is privileged.
pub fn capabilities(node: &Config, settings: &Settings) -> Result<Capabilities> {
    let allowed = node.docker.allow_caps;
    settings
        .capabilities
        .apply(Capabilities::DOCKER, allowed)
        .map_err(|denied| StartError::capabilities(DriverName::Docker, denied))
}

/// A mount source's path relative to the allocation's directory, if it is inside that.
pub fn within_alloc(task_dir: &Path, source: &str) -> Option<PathBuf> {
    Some(clean(task_dir, source).strip_prefix(task_dir.parent()?).ok()?.to_owned())
}
