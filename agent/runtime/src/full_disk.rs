//! Finds what has filled the disk of the allocations. All of it blocks on that disk.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use taskward_model::disk::Held;
use taskward_model::ids::AllocId;
use taskward_model::lifecycle::wording::Size;
use taskward_sys::confined::Dir;

use crate::allocdir;

/// From this percentage of its space or its inodes, a disk counts as filling up.
const NEARLY_FULL: f64 = 90.0;

const TIME_LIMIT: Duration = Duration::from_secs(5);

pub struct FullDisk {
    percent: f64,
    is_short_of_inodes: bool,
    /// The allocation that holds the most.
    largest: Option<(AllocId, Held)>,
}

impl FullDisk {
    /// `None` if the disk has room.
    pub fn find(allocs: &Path) -> Option<Self> {
        let usage = allocdir::usage(allocs);
        let percent =
            Some(usage.disk_percent.max(usage.inode_percent)).filter(|&percent| percent >= NEARLY_FULL)?;
        let is_short_of_inodes = usage.inode_percent > usage.disk_percent;
        let weight = |held: Held| if is_short_of_inodes { held.files } else { held.bytes };
        let largest = measure(allocs, TIME_LIMIT).into_iter().max_by_key(|&(_, held)| weight(held));
        // One that holds less than a hundredth of what is used has not filled the disk.
        let disk = rustix::fs::statvfs(allocs).ok()?;
        let used = match is_short_of_inodes {
            true => disk.f_files.saturating_sub(disk.f_ffree),
            false => disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
        };
        let largest = largest.filter(|&(_, held)| weight(held) >= used / 100);
        Some(Self { percent, is_short_of_inodes, largest })
    }

    pub fn advice(&self) -> &'static str {
        match self.largest {
            Some(_) => "Delete some of its files, or free them all with `taskward gc` once it has ended.",
            None => {
                "Look for large files outside the allocations, or free those that have ended with `taskward gc`."
            }
        }
    }

    /// `name_of` gives the name of an allocation, if that is known.
    pub fn describe(&self, name_of: impl Fn(AllocId) -> Option<String>) -> String {
        let kind = if self.is_short_of_inodes { "inodes" } else { "space" };
        let largest =
            self.largest.map_or("No allocation holds much of it".into(), |(id, Held { bytes, files })| {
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

/// What each allocation holds, at least. They share the time, so that one with millions of files leaves some for the
/// rest.
pub fn measure(allocs: &Path, time_limit: Duration) -> BTreeMap<AllocId, Held> {
    let (Ok(allocs), end) = (Dir::trusted(allocs), Instant::now() + time_limit) else {
        return BTreeMap::new();
    };
    let ids: Vec<AllocId> =
        allocs.names().into_iter().flatten().filter_map(|name| name.parse().ok()).collect();
    let measure = |(index, id): (usize, &AllocId)| {
        let now = Instant::now();
        let share = end.saturating_duration_since(now) / (ids.len() - index).min(8) as u32;
        let (bytes, files) = allocs.dir(id.to_string()).ok()?.size(now + share);
        Some((*id, Held { bytes, files }))
    };
    ids.iter().enumerate().filter_map(measure).collect()
}
