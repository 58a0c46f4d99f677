//! The end of a collected allocation's output, which stays for as long as the allocation is remembered.
//! All of it blocks on the disk.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use taskward_model::ids::{AllocId, TaskName};
use taskward_supervisor::layout::Layout;
use taskward_supervisor::logs::{Stream, file_name};
use taskward_supervisor::protocol::Name;
use taskward_sys::{On, Result};

use crate::allocdir;
use crate::log_reader::Reader;

/// The limit for each stream of each task.
pub const MAX_BYTES: usize = 64 * 1024;

/// Saves the output, and calls `remove` to remove the allocation's directory.
pub fn keep_across(
    layout: &Layout,
    alloc: AllocId,
    tasks: &[TaskName],
    remove: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut unsaved = Vec::new();
    for (task, stream) in tasks.iter().flat_map(|task| Stream::BOTH.map(|stream| (task, stream))) {
        let path = allocdir::kept_output(layout, alloc).join(file_name(&Name::escape(&task.0), stream, 0));
        // An earlier attempt has saved it, and may have removed some of the logs since.
        if path.exists() {
            continue;
        }
        let end = Reader::new(layout.clone(), alloc, task, stream).read_end(MAX_BYTES).unwrap_or_default();
        if !end.is_empty() && save(&path, from_line_start(&end)).is_err() {
            unsaved.push((path, end));
        }
    }
    let removed = remove();
    // On a full disk there is room to save the output only after the removal.
    for (path, end) in unsaved {
        save(&path, from_line_start(&end)).unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    removed
}

/// Drops a first line that the limit may have cut, unless it is the only one.
fn from_line_start(end: &[u8]) -> &[u8] {
    match memchr::memchr(b'\n', end) {
        Some(at) if end.len() == MAX_BYTES && at + 1 < end.len() => &end[at + 1..],
        _ => end,
    }
}

fn save(path: &Path, bytes: &[u8]) -> Result<()> {
    let partial = path.with_extension("new");
    let write = || {
        path.parent()
            .map_or(Ok(()), |parent| DirBuilder::new().recursive(true).mode(0o700).create(parent))?;
        fs::write(&partial, bytes)?;
        fs::rename(&partial, path)
    };
    write().on("write", path)
}

pub fn list(layout: &Layout) -> Vec<AllocId> {
    let entries = fs::read_dir(layout.kept_output()).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn remove(layout: &Layout, alloc: AllocId) -> Result<()> {
    match fs::remove_dir_all(allocdir::kept_output(layout, alloc)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.on("remove", allocdir::kept_output(layout, alloc)),
    }
}
