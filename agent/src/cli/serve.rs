//! The commands that become long-lived processes.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::process::{Resource, Rlimit};
use taskward_config::{Loaded, Taskward};
use taskward_runtime::host::Starter;
use taskward_supervisor::layout::Layout;
use tracing::level_filters::LevelFilter;

use super::{DEFAULT_DATA_DIR, require_root};
use crate::daemon::{self, Invocation, Purpose, systemd};
use crate::{MakeDrivers, logging};

const UNSHIELDED: &str = "an `exec` task could change this program's file";

#[derive(clap::Args)]
pub struct Role {
    /// For the packaged unit: leave starting the supervisor to systemd, and run tasks in taskward-tasks.service
    #[arg(long)]
    systemd: bool,
    /// For `dev`: serve no HTTP port unless one is configured
    #[arg(long, hide = true)]
    throwaway: bool,
}

pub fn agent(data_dir: Option<PathBuf>, paths: &[PathBuf], role: Role, drivers: MakeDrivers) -> Result<()> {
    start_agent(data_dir, paths, role, Purpose::Serve, drivers)
}

/// Becomes an agent with the configuration of the last one, only to stop the tasks.
pub fn shutdown(data_dir: &Path, drivers: MakeDrivers) -> Result<()> {
    require_root("shutdown stops tasks")?;
    let last = match data_dir.exists() {
        true => Invocation::read(&Layout::open(data_dir)?)?,
        false => None,
    };
    let Some(Invocation { paths, starter }) = last else {
        say!("No agent has run in {} since the boot, so there is nothing to stop.", data_dir.display());
        return Ok(());
    };
    let role = Role { systemd: starter == Starter::Systemd, throwaway: false };
    start_agent(Some(data_dir.into()), &paths, role, Purpose::ShutDown, drivers)
}

fn start_agent(
    data_dir: Option<PathBuf>,
    paths: &[PathBuf],
    role: Role,
    purpose: Purpose,
    drivers: MakeDrivers,
) -> Result<()> {
    let Role { systemd, throwaway } = role;
    // This comes first because it re-executes the program, so anything before it runs twice.
    let shielded = daemon::shield_program();
    taskward_sys::memory::use_one_arena();
    let Loaded { mut config, warnings } = taskward_config::load(paths)?;
    require_root("the agent makes cgroups and loads BPF programs")?;
    if throwaway && !config.http.is_configured {
        config.http.addresses.clear();
    }
    if throwaway {
        // Turn garbage collection off: output must stay until it has been shown, and everything is removed at the end.
        config.client.gc_max_allocs = u32::MAX;
        (config.client.gc_disk_usage_threshold, config.client.gc_inode_usage_threshold) = (100.0, 100.0);
    }
    if systemd && config.taskward.cgroup_parent == Taskward::default().cgroup_parent {
        config.taskward.cgroup_parent = systemd::TASKS_CGROUP.into();
    }
    let (level, is_json) = (if throwaway { LevelFilter::ERROR } else { LevelFilter::INFO }, config.log_json);
    let queue = logging::start(&config, level, systemd)?;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    shielded.unwrap_or_else(|error| tracing::warn!("{UNSHIELDED}: {error:#}"));

    let data_dir = data_dir.or(config.data_dir.clone()).unwrap_or_else(|| DEFAULT_DATA_DIR.into());
    let result = daemon::run(
        config,
        paths,
        &data_dir,
        if systemd { Starter::Systemd } else { Starter::Agent },
        purpose,
        drivers,
    );
    // With JSON logging the fatal error is logged as JSON too, so that whatever parses the log can read it.
    let result = result.map_err(|error| match is_json {
        true => {
            tracing::error!("{error:#}");
            super::Reported.into()
        }
        false => error,
    });
    queue.finish();
    result
}

pub fn supervisor(data_dir: &Path, open_files: Option<u64>, systemd: bool) -> Result<()> {
    require_root("the supervisor starts tasks")?;
    if systemd {
        daemon::shield_program().unwrap_or_else(|error| remark!("warning: {UNSHIELDED}: {error:#}"));
    }
    detach()?;
    if open_files.is_some() {
        let limit = Rlimit { current: open_files, ..rustix::process::getrlimit(Resource::Nofile) };
        rustix::process::setrlimit(Resource::Nofile, limit)?;
    }
    let layout = if systemd { systemd::await_prepared() } else { Layout::open(data_dir)? };
    Ok(taskward_supervisor::serve(layout)?)
}

pub fn holder(data_dir: &Path, systemd: bool) -> Result<()> {
    require_root("the holder keeps the output of tasks")?;
    detach()?;
    let layout = if systemd { systemd::await_prepared() } else { Layout::open(data_dir)? };
    let Err(error) = taskward_supervisor::holder::serve(&layout);
    Err(error.into())
}

/// A process that outlives the agent keeps neither the agent's terminal nor anything left open in it.
fn detach() -> Result<()> {
    let _ = rustix::process::setsid();
    // SAFETY: nothing of ours has a descriptor open, so no value owns one of these.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    // The process name would otherwise be `exe`, from the path by which the agent starts it.
    Ok(rustix::thread::set_name(c"taskward")?)
}
