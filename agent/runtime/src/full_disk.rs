//! Finds what has filled the disk of the allocations. All of it blocks on that disk.

use std::path::Path;
use std::time::{Duration, Instant};

use taskward_model::ids::AllocId;
use taskward_model::lifecycle::wording::Size;
use taskward_sys::confined::Dir;

use crate::allocdir;

/// From this percentage of its space or its inodes, a disk counts as filling up.
const NEARLY_FULL: f64 = 90.0;
/// The allocations share this time, so that one with millions of files leaves some for the rest.
const TIME_LIMIT: Duration = Duration::from_secs(5);

pub const ADVICE: &str = "Delete some of its files, or free them all with `taskward gc` once it has ended.";

pub struct FullDisk {
    percent: f64,
    is_short_of_inodes: bool,
    /// The allocation that holds the most, with its bytes and its files.
    largest: Option<(AllocId, (u64, u64))>,
}

impl FullDisk {
    /// `None` if the disk has room.
    pub fn find(allocs: &Path) -> Option<Self> {
        let usage = allocdir::usage(allocs);
        let percent =
            Some(usage.disk_percent.max(usage.inode_percent)).filter(|&percent| percent >= NEARLY_FULL)?;
        let is_short_of_inodes = usage.inode_percent > usage.disk_percent;
        let (allocs, end) = (Dir::trusted(allocs).ok()?, Instant::now() + TIME_LIMIT);
        let ids: Vec<AllocId> = allocs.names().ok()?.filter_map(|name| name.parse().ok()).collect();
        let measure = |(index, id): (usize, &AllocId)| {
            let now = Instant::now();
            let share = end.saturating_duration_since(now) / (ids.len() - index).min(8) as u32;
            Some((*id, allocs.dir(id.to_string()).ok()?.size(now + share)))
        };
        let sizes = ids.iter().enumerate().filter_map(measure);
        let largest = sizes.max_by_key(|&(_, (bytes, files))| if is_short_of_inodes { files } else { bytes });
        Some(Self { percent, is_short_of_inodes, largest })
    }

    /// `name_of` gives the name of an allocation, if that is known.
    pub fn describe(&self, name_of: impl Fn(AllocId) -> Option<String>) -> String {
        let kind = if self.is_short_of_inodes { "inodes" } else { "space" };
        let largest = self.largest.map_or("No allocation has files there".into(), |(id, (bytes, files))| {
            let name = name_of(id).map(|name| format!(" ({name})")).unwrap_or_default();
            format!(
                "Of the allocations, {}{name} holds the most: {} in {files} files",
                id.short(),
                Size(bytes)
            )
        });
        format!("the data directory's disk has {:.0}% of its {kind} in use. {largest}", self.percent)
    }
}
