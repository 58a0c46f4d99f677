//! Refuses a data directory that Nomad's own client is still using.

use std::path::Path;

use anyhow::{Result, bail};
use procfs::process::Process;
use rustix::fs::FlockOperation;
use rustix::io::Errno;
use taskward_config::Config;
use taskward_reconciler::store;
use taskward_runtime::records::read_text;
use taskward_supervisor::layout::Layout;

use crate::identity::state_dir;

const HOW: &str = "To move over, drain the node with `nomad node drain -enable -self` while Nomad's client runs, \
                   then stop that client and start Taskward again";

/// The id that the node has under either agent, if it has joined a cluster.
pub fn node_id(config: &Config, data_dir: &Path) -> Result<Option<String>> {
    read_text(&state_dir(config, data_dir).join("client-id"))
}

/// Fails if Nomad's client or its tasks still use the data directory. The check changes nothing.
pub fn check(config: &Config, data_dir: &Path) -> Result<()> {
    let Ok(database) = std::fs::File::open(state_dir(config, data_dir).join("state.db")) else {
        return Ok(());
    };
    if rustix::fs::flock(&database, FlockOperation::NonBlockingLockShared) == Err(Errno::WOULDBLOCK) {
        bail!("Nomad's client is running on {}. {HOW}", data_dir.display());
    }
    let Ok(layout) = Layout::open(data_dir) else { return Ok(()) };
    let elsewhere = config.client.alloc_dir.clone();
    let names =
        elsewhere.into_iter().chain([layout.allocs()]).flat_map(std::fs::read_dir).flatten().flatten();
    let ids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let foreign: Vec<String> =
        ids.filter(|&id| !store::knows(&layout, id)).map(|id| id.to_string()).collect();
    if foreign.is_empty() {
        return Ok(());
    }
    for process in procfs::process::all_processes()?.flatten() {
        let traces = traces(&process);
        if let Some(id) = foreign.iter().find(|id| traces.contains(id.as_str())) {
            let (directory, pid) = (data_dir.display(), process.pid);
            bail!(
                "Nomad's client has left live tasks in {directory}, such as pid {pid} of allocation {id}. {HOW}"
            );
        }
    }
    Ok(())
}

/// The text in which a Nomad task's allocation id would appear. A program can overwrite its own environment, but not
/// its cgroup or the arguments of Nomad's executor.
fn traces(process: &Process) -> String {
    let variable = process.environ().unwrap_or_default().remove(std::ffi::OsStr::new("NOMAD_ALLOC_ID"));
    let cgroups = process.cgroups().into_iter().flatten().map(|cgroup| cgroup.pathname);
    let executor = process.cmdline().ok().filter(|words| words.get(1).is_some_and(|word| word == "executor"));
    let variable = variable.and_then(|id| id.into_string().ok());
    variable.into_iter().chain(cgroups).chain(executor.into_iter().flatten()).collect::<Vec<_>>().join(" ")
}
