//! The commands that only Taskward itself, its units and its packaging run.
//!
//! They have a parser of their own, so that no help, completion or suggestion can name them.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{manual, serve};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Writes the manual pages into a directory
    Man { directory: PathBuf },
    /// Renders one template
    Render,
    /// Has a driver plugin start one task
    AskPlugin { socket: PathBuf },
    /// Gets one artifact
    Fetch,
    /// Unpacks a disk from another node
    Receive,
    /// The process that owns tasks
    Supervisor {
        /// The soft limit on open files that tasks get
        #[arg(long)]
        open_files: Option<u64>,
        /// Wait for the agent's unit to name and prepare the data directory
        #[arg(long)]
        systemd: bool,
    },
    /// The process that keeps the pipes of tasks open
    Holder {
        /// Wait for the agent's unit to name and prepare the data directory
        #[arg(long)]
        systemd: bool,
    },
}

pub fn run(command: Command, data_dir: &Path) -> Result<()> {
    match command {
        Command::Man { directory } => manual::pages(&directory),
        Command::Render => taskward_hooks::serve_rendering(),
        Command::AskPlugin { socket } => taskward_plugins::ask_to_start(socket),
        Command::Fetch => taskward_hooks::artifacts::child::serve(),
        Command::Receive => taskward_cluster::migration::serve(),
        Command::Supervisor { open_files, systemd } => serve::supervisor(data_dir, open_files, systemd),
        Command::Holder { systemd } => serve::holder(data_dir, systemd),
    }
}
