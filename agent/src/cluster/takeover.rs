//! Refuses a data directory that Nomad's own client has not let go of.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail};
use rustix::fs::FlockOperation;
use rustix::io::Errno;
use taskward_config::Config;
use taskward_model::ids::AllocId;
use taskward_supervisor::layout::Layout;

use super::identity::state_dir;
use crate::store;

const HOW: &str = "To move over, drain the node with `nomad node drain -enable -self` while Nomad's client runs, \
                   then stop that client and start Taskward again";

/// It changes nothing.
pub fn check(config: &Config, data_dir: &Path) -> Result<()> {
    let Ok(database) = std::fs::File::open(state_dir(config, data_dir).join("state.db")) else {
        return Ok(());
    };
    if rustix::fs::flock(&database, FlockOperation::NonBlockingLockShared) == Err(Errno::WOULDBLOCK) {
        bail!("Nomad's client is running on {}. {HOW}", data_dir.display());
    }
    let Ok(layout) = Layout::open(data_dir) else { return Ok(()) };
    let names = std::fs::read_dir(layout.allocs()).into_iter().flatten().flatten();
    let ids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let foreign: BTreeSet<AllocId> = ids.filter(|&id| !store::knows(&layout, id)).collect();
    if foreign.is_empty() {
        return Ok(());
    }
    for process in procfs::process::all_processes()?.flatten() {
        let environment = process.environ().unwrap_or_default();
        let alloc =
            environment.get(std::ffi::OsStr::new("NOMAD_ALLOC_ID")).and_then(|id| id.to_str()?.parse().ok());
        if let Some(id) = alloc.filter(|id| foreign.contains(id)) {
            let (directory, pid) = (data_dir.display(), process.pid);
            bail!(
                "Nomad's client has left live tasks in {directory}, such as pid {pid} of allocation {id}. {HOW}"
            );
        }
    }
    Ok(())
}
