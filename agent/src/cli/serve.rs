//! The two commands that become long-lived processes.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::process::{Resource, Rlimit};
use taskward_config::Loaded;
use taskward_supervisor::layout::Layout;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::MakeWriter;

use super::{DEFAULT_DATA_DIR, require_root};
use crate::log_queue::LogQueue;

pub fn agent(data_dir: Option<PathBuf>, paths: &[PathBuf], throwaway: bool) -> Result<()> {
    let Loaded { mut config, warnings } = taskward_config::load(paths)?;
    require_root("the agent makes cgroups and loads BPF programs")?;
    if throwaway && !config.http_configured {
        config.http = None;
    }
    if throwaway {
        // Output must stay until it has been shown, and all goes at the end.
        config.client.gc_max_allocs = u32::MAX;
        (config.client.gc_disk_usage_threshold, config.client.gc_inode_usage_threshold) = (100.0, 100.0);
    }
    let level = config.log_level.as_deref().and_then(|level| level.parse().ok());
    let level = level.unwrap_or(if throwaway { LevelFilter::ERROR } else { LevelFilter::INFO });
    let queue = LogQueue::start()?;
    start_logging(level, queue.clone());
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

    let data_dir = data_dir.or(config.data_dir.clone()).unwrap_or_else(|| DEFAULT_DATA_DIR.into());
    let result = crate::daemon::run(config, paths, &data_dir);
    queue.finish();
    result
}

fn start_logging(level: LevelFilter, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    tracing_subscriber::fmt().with_max_level(level).with_target(false).with_writer(writer).init();
}

pub fn supervisor(data_dir: &Path, open_files: Option<u64>) -> Result<()> {
    require_root("the supervisor starts tasks")?;
    // It outlives the agent, so it keeps neither the agent's terminal nor anything left open in it.
    let _ = rustix::process::setsid();
    // SAFETY: nothing of ours has opened a descriptor yet, so no value owns one of these.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    // It would otherwise be `exe`, from the path by which the agent starts it.
    rustix::thread::set_name(c"taskward")?;
    if open_files.is_some() {
        let limit = Rlimit { current: open_files, ..rustix::process::getrlimit(Resource::Nofile) };
        rustix::process::setrlimit(Resource::Nofile, limit)?;
    }
    let Err(error) = taskward_supervisor::serve(Layout::open(data_dir)?);
    Err(error.into())
}
