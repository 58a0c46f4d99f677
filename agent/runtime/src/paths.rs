//! Helpers for paths that come from a job.

use std::path::{Component, Path, PathBuf};

/// Where commands are looked for if a task has no `PATH`.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Resolves `.` and `..` as text, from a directory.
pub fn clean(base: &Path, path: &str) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for part in base.join(path).components() {
        match part {
            Component::ParentDir => _ = cleaned.pop(),
            part => cleaned.push(part),
        }
    }
    cleaned
}
