//! The plugins that make host volumes: the built-in `mkdir`, and the operator's programs. All of it blocks.

use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use taskward_nomad::messages::volumes::HostVolume;
use taskward_runtime::blocking;
use taskward_runtime::host::Host;
use taskward_sys::On;
use taskward_sys::confined::Dir;

pub const BUILT_IN: &str = "mkdir";
const FINGERPRINT_TIMEOUT: Duration = Duration::from_secs(5);
/// The time that Nomad's specification gives a plugin.
const TIMEOUT: Duration = Duration::from_mins(1);

pub struct Plugins {
    pub directory: PathBuf,
    pub volumes_dir: PathBuf,
}

/// What a plugin prints. Each operation has only some of it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Output {
    version: String,
    path: String,
    bytes: i64,
    error: String,
}

impl Plugins {
    pub fn versions(&self) -> Vec<(String, String)> {
        let files = std::fs::read_dir(&self.directory).into_iter().flatten().flatten();
        let is_program = |file: &std::fs::DirEntry| {
            file.path().metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
        };
        let version = |name: String| match self.run(&name, "fingerprint", Vec::new(), FINGERPRINT_TIMEOUT) {
            Ok(output) if !output.version.is_empty() => Some((name, output.version)),
            other => {
                let cause = other.map_or_else(|error| format!("{error:#}"), |_| "it names no version".into());
                tracing::warn!("the host volume plugin {name:?} is left out: {cause}");
                None
            }
        };
        files.filter(is_program).filter_map(|file| version(file.file_name().into_string().ok()?)).collect()
    }

    /// Returns the volume's path and size. Creating a volume that exists changes nothing.
    pub fn create(&self, host: &Host, volume: &HostVolume) -> Result<(String, i64)> {
        if volume.plugin == BUILT_IN {
            return Ok((self.make_directory(volume)?.to_string_lossy().into(), 0));
        }
        let sizes = [
            ("DHV_CAPACITY_MIN_BYTES", volume.requested_capacity_min_bytes),
            ("DHV_CAPACITY_MAX_BYTES", volume.requested_capacity_max_bytes),
        ];
        let variables =
            [self.variables(host, volume)?, sizes.map(|(name, bytes)| (name, bytes.to_string())).into()]
                .concat();
        self.run(&volume.plugin, "create", variables, TIMEOUT).map(|output| (output.path, output.bytes))
    }

    /// The files of a volume that was only registered stay.
    pub fn delete(&self, host: &Host, volume: &HostVolume) -> Result<()> {
        match &*volume.plugin {
            "" => Ok(()),
            BUILT_IN if !self.volumes_dir.exists() => Ok(()),
            BUILT_IN => Ok(Dir::trusted(&self.volumes_dir)?.remove_tree(volume.id.as_ref())?),
            plugin => {
                let variables =
                    [self.variables(host, volume)?, vec![("DHV_CREATED_PATH", volume.host_path.clone())]]
                        .concat();
                self.run(plugin, "delete", variables, TIMEOUT).map(drop)
            }
        }
    }

    fn make_directory(&self, volume: &HostVolume) -> Result<PathBuf> {
        // A change of `host_volumes_dir` must not put an empty directory in place of the data.
        let places = [PathBuf::from(&volume.host_path), self.volumes_dir.join(&volume.id)];
        if let Some(existing) = places.iter().find(|path| path.is_dir()) {
            return Ok(existing.clone());
        }
        let (mut mode, mut uid, mut gid) = (0o700, 0, 0);
        for (key, value) in &volume.parameters {
            let (target, radix) = match &**key {
                "mode" => (&mut mode, 8),
                "uid" => (&mut uid, 10),
                "gid" => (&mut gid, 10),
                _ => bail!("the plugin {BUILT_IN} has the parameters mode, uid and gid, and no {key:?}"),
            };
            *target = u32::from_str_radix(value, radix)
                .ok()
                .with_context(|| format!("{value:?} is not a {key}"))?;
        }
        let directory = &self.volumes_dir;
        std::fs::DirBuilder::new().recursive(true).mode(0o711).create(directory).on("create", directory)?;
        Dir::trusted(directory)?.ensure_dir(&volume.id, mode & 0o7777, (uid, gid))?;
        Ok(directory.join(&volume.id))
    }

    fn variables(&self, host: &Host, volume: &HostVolume) -> Result<Vec<(&'static str, String)>> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        Ok(vec![
            ("DHV_VOLUMES_DIR", text(&self.volumes_dir)),
            ("DHV_PLUGIN_DIR", text(&self.directory)),
            ("DHV_NODE_ID", host.node().fact("node.unique.id")),
            ("DHV_NODE_POOL", host.config.client.node_pool.clone()),
            ("DHV_NAMESPACE", volume.namespace.clone()),
            ("DHV_VOLUME_NAME", volume.name.clone()),
            ("DHV_VOLUME_ID", volume.id.clone()),
            (
                "DHV_PARAMETERS",
                serde_json::to_string(&Some(&volume.parameters).filter(|all| !all.is_empty()))?,
            ),
        ])
    }

    fn run(
        &self,
        plugin: &str,
        operation: &str,
        variables: Vec<(&str, String)>,
        time_limit: Duration,
    ) -> Result<Output> {
        let program = self.directory.join(plugin);
        ensure!(
            !plugin.contains('/') && program.is_file(),
            "there is no plugin {plugin:?} in {}",
            self.directory.display()
        );
        let mut command = Command::new(program);
        command
            .arg(operation)
            .env_clear()
            .envs(variables)
            .env("DHV_OPERATION", operation)
            .stderr(Stdio::null());
        let (status, text) = blocking::run(&mut command, b"", time_limit)?;
        let output = serde_json::from_slice::<Output>(&text);
        ensure!(
            status.success(),
            "the plugin {plugin:?} ended with {status}: {:.300}",
            output.map_or("it gave no reason".into(), |output| output.error)
        );
        if operation == "delete" {
            Ok(Output::default())
        } else {
            output.with_context(|| format!("read what the plugin {plugin:?} printed"))
        }
    }
}
