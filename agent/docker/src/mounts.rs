//! Builds a container's mounts. This blocks on the allocation's directory.

use std::path::{Path, PathBuf};

use rustix::mount::MountPropagationFlags;
use serde_json::{Value, json};
use taskward_model::job::Propagation;
use taskward_model::job::docker::{Mount, MountKind, Settings};
use taskward_runtime::context::TaskContext;
use taskward_runtime::error::Result;
use taskward_runtime::paths::clean;
use taskward_runtime::staging::{self, Names, Pins};
use taskward_sys::mount;

use crate::policy::within_alloc;

/// Mounts in the Engine's two formats. Only `binds` can relabel for SELinux.
pub struct Mounts {
    pub binds: Vec<String>,
    pub mounts: Vec<Value>,
}

pub fn make(context: &TaskContext, settings: &Settings, names: &Names) -> Result<Mounts> {
    let (mut pins, task_dir) = (Pins::new(context)?, context.task_dir());
    let mut source = |written: &str| -> Result<PathBuf> {
        Ok(match within_alloc(&task_dir, written) {
            Some(relative) => pins.pin(&relative)?,
            None => clean(&task_dir, written),
        })
    };
    let label = context.host.config.docker.selinux_label.as_deref();
    let bind = |source: &Path, target: &str, options: &[&str], label: Option<&str>| {
        let options = [options, label.as_slice()].concat().join(",");
        format!("{}:{target}{}{options}", source.display(), if options.is_empty() { "" } else { ":" })
    };

    let mut binds = Vec::new();
    for (from, target, options) in [
        ("../alloc", "/alloc", &[][..]),
        ("../alloc/logs", "/alloc/logs", &["ro"]),
        ("local", "/local", &[]),
        ("secrets", "/secrets", &[]),
    ] {
        binds.push(bind(&source(from)?, target, options, label));
    }
    for volume in &settings.volumes {
        // With a volume driver, a source that is not an absolute path is the name of a volume.
        let is_name = settings.volume_driver.is_some() && !volume.source.starts_with('/');
        let from = if is_name { volume.source.clone().into() } else { source(&volume.source)? };
        binds.push(bind(
            &from,
            &volume.target,
            &volume.options.iter().map(String::as_str).collect::<Vec<_>>(),
            label,
        ));
    }

    let mut mounts = Vec::new();
    for Mount { target, read_only, kind } in &settings.mounts {
        let mut mount = match kind {
            MountKind::Bind { source: from, propagation } => {
                json!({"Type": "bind", "Source": source(from)?, "BindOptions": {"Propagation": propagation}})
            }
            MountKind::Tmpfs { bytes, mode } => {
                json!({"Type": "tmpfs", "TmpfsOptions": {"SizeBytes": bytes, "Mode": mode}})
            }
            MountKind::Volume { name, no_copy, labels, driver, options } => {
                let options = json!({"NoCopy": no_copy, "Labels": labels, "DriverConfig": {"Name": driver, "Options": options}});
                json!({"Type": "volume", "Source": name, "VolumeOptions": options})
            }
        };
        (mount["Target"], mount["ReadOnly"]) = (target.clone().into(), (*read_only).into());
        mounts.push(mount);
    }

    let node = context.host.node();
    let environment = context.inner_environment(&node, Default::default(), None);
    for (volume, path, read_only) in context.volumes()? {
        let propagation = match volume.propagation {
            Propagation::Private => "rprivate",
            Propagation::HostToTask => "rslave",
            Propagation::Bidirectional => "rshared",
        };
        let has_mounts =
            || mount::table().map(|all| all.iter().any(|it| it.point != path && it.point.starts_with(&path)));
        let path = match volume.propagation {
            Propagation::Private if read_only && has_mounts()? => {
                pins.pin_read_only(&path, MountPropagationFlags::PRIVATE)?
            }
            Propagation::HostToTask if read_only && has_mounts()? => {
                pins.pin_read_only(&path, MountPropagationFlags::DOWNSTREAM)?
            }
            _ => path,
        };
        let target = clean(Path::new("/"), &environment.expand_config(&volume.destination)?);
        binds.push(bind(
            &path,
            &target.to_string_lossy(),
            &[if read_only { "ro" } else { "rw" }, propagation],
            volume.selinux_label.as_deref(),
        ));
    }

    // A job's own mount at the same path takes precedence.
    let targets = || {
        settings
            .volumes
            .iter()
            .map(|bind| &bind.target)
            .chain(settings.mounts.iter().map(|mount| &mount.target))
    };
    let files = staging::name_files(context, names)?
        .into_iter()
        .filter(|(_, target)| targets().all(|own| own != target));
    mounts.extend(files.map(
        |(source, target)| json!({"Type": "bind", "Source": source, "Target": target, "ReadOnly": true}),
    ));
    Ok(Mounts { binds, mounts })
}
