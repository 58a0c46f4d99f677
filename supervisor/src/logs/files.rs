//! The names of log files, which are Nomad's: `<task>.stdout.<index>`.

use std::fmt;

use taskward_sys::Result;
use taskward_sys::confined::Dir;

use crate::protocol::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        })
    }
}

pub fn file_name(task: &Name, stream: Stream, index: u64) -> String {
    format!("{task}.{stream}.{index}")
}

/// The indexes in use, in order. A task may have put anything under those names.
pub fn indexes(directory: &Dir, task: &Name, stream: Stream) -> Result<Vec<u64>> {
    // Far more than rotation can reach, and far from where adding one would overflow.
    const MAX_INDEX: u64 = 1 << 48;
    let prefix = format!("{task}.{stream}.");
    let mut indexes: Vec<u64> = directory
        .names()?
        .filter_map(|name| name.strip_prefix(&prefix)?.parse().ok().filter(|&index| index < MAX_INDEX))
        .collect();
    indexes.sort_unstable();
    indexes.dedup();
    Ok(indexes)
}
