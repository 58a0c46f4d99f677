//! What the node's configuration gives a task: its log files, its limit on processes and its volumes.

use std::path::PathBuf;

use taskward_config::Config;
use taskward_model::ids::AllocId;
use taskward_model::job::{DriverName, Group, Task};
use taskward_supervisor::protocol::LogSpec;

use crate::allocdir;
use crate::error::{Result, StartError};
use crate::host::Host;

pub fn log_spec(alloc: AllocId, task: &Task) -> Option<LogSpec> {
    let logs = task.logs?;
    Some(LogSpec {
        directory: allocdir::logs(alloc),
        max_files: logs.max_files,
        max_file_bytes: u64::from(logs.max_file_mb) << 20,
    })
}

pub fn pids_limit(config: &Config, driver: &str) -> Option<u32> {
    let own = config.docker.pids_limit.filter(|_| driver == DriverName::Docker.as_str());
    own.into_iter().chain(config.taskward.pids_limit).min()
}

pub fn check_pids(config: &Config, driver: &str, asked: Option<u32>) -> Result<()> {
    match asked.zip(pids_limit(config, driver)) {
        Some((asked, most)) if asked > most => {
            Err(StartError::Denied(driver.into(), format!("have a `pids_limit` above {most}")))
        }
        _ => Ok(()),
    }
}

/// The path of one of a group's volumes, and whether it is read-only.
pub fn host_volume(host: &Host, group: Option<&Group>, index: u32, name: &str) -> Result<(PathBuf, bool)> {
    let wanted = group
        .and_then(|group| group.volumes.get(name))
        .ok_or_else(|| StartError::UnknownVolume(name.into()))?;
    let source = wanted.source(index);
    if let Some(volume) = host.volumes.borrow().get(&source) {
        return Ok((volume.path.clone(), wanted.read_only));
    }
    match host.reloadable.borrow().host_volumes.get(&source) {
        None => Err(StartError::UnknownVolume(source)),
        Some(volume) if volume.read_only && !wanted.read_only => Err(StartError::ReadOnlyVolume(source)),
        Some(volume) => Ok((volume.path.clone(), wanted.read_only)),
    }
}
