//! The supervisor: the small process that owns tasks.
//!
//! It spawns each run into a cgroup of its own, holds its pidfd, moves its logs, and keeps its exit
//! until the agent has stored it. All that it knows is also on the cgroups and in the pinned exit
//! slots, so it can be killed at any instant and its successor carries on.
//!
//! There are three long-lived threads. The control thread (`control`) never waits on a disk, and leaves that to the log
//! thread (`logs`) and the journal thread (`journal`). Children are made by a few more, in `spawn`.

mod adopt;
mod connection;
mod control;
pub mod exec;
mod exit;
pub mod holder;
mod journal;
pub mod layout;
pub mod logs;
pub mod program;
pub mod protocol;
mod record;
mod run;
mod spawn;

use taskward_sys::{On, limits, lock};

use crate::layout::Layout;
pub use crate::record::{main_cgroup, signal_main};

/// A static program that enters the network namespace at `/netns`, and waits there.
pub const ANCHOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/anchor"));

/// A static program that runs the command and adds the variables that are in a file. See `init/main.rs`.
pub const ENTRYPOINT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/entrypoint"));

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another {0} is running on this data directory")]
    AlreadyRunning(&'static str),
    #[error("no agent has prepared this data directory")]
    Unprepared,
    #[error(transparent)]
    System(#[from] taskward_sys::Error),
}

/// Adopts the data directory's runs and serves the agent, until SIGTERM.
pub fn serve(layout: Layout) -> Result<(), Error> {
    let _lock = lock::acquire(&layout.supervisor_lock())?.ok_or(Error::AlreadyRunning("supervisor"))?;
    let tree = layout.cgroup_tree()?.ok_or(Error::Unprepared)?;
    let pid_file = layout.supervisor_pid();
    std::fs::write(&pid_file, format!("{}\n", std::process::id()))
        .or_else(tolerate_full_disk)
        .on("write", pid_file)?;

    limits::raise_open_files();
    taskward_sys::memory::use_one_arena();
    // SAFETY: the default action installs no handler. Were the signal ignored, as it may be in
    // whatever started us, the kernel would reap our children and discard their statuses.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    Ok(control::Control::new(layout, tree)?.run()?)
}

/// The pid file is optional, and tasks need their supervisor most when the disk is full.
fn tolerate_full_disk(error: std::io::Error) -> std::io::Result<()> {
    if error.kind() == std::io::ErrorKind::StorageFull { Ok(()) } else { Err(error) }
}
