//! Watches the disk of the allocations, on a thread of its own.
//!
//! Asking the filesystem how full it is costs microseconds, and walking the directories can take seconds. So they are
//! walked only when the disk has grown by enough for some group to have passed its size, or is about to be full.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use taskward_model::disk::{Held, Room, Shortage};
use taskward_model::ids::AllocId;
use taskward_runtime::full_disk;
use tokio::sync::mpsc;

/// The pause between looks is how long a writer of this many bytes a second would take to fill the disk.
const FASTEST_WRITER: f64 = 2e9;
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Growth can be hidden by what others delete, so a disk that changes is walked at least this often.
const WALK_INTERVAL: Duration = Duration::from_mins(10);
const WALK_TIMEOUT: Duration = Duration::from_secs(30);

pub type DiskUse = (BTreeMap<AllocId, Held>, Option<Shortage>);

pub struct DiskWatch {
    pub results: mpsc::Receiver<DiskUse>,
    /// The least growth, in bytes, that could take a group past its size.
    pub headroom: Arc<AtomicU64>,
}

impl DiskWatch {
    pub fn start(allocs: PathBuf) -> Result<Self> {
        let ((sender, results), headroom) = (mpsc::channel(1), Arc::new(AtomicU64::new(0)));
        let shared = Arc::clone(&headroom);
        let thread = std::thread::Builder::new().name("disk".into());
        thread.spawn(move || watch(&allocs, &shared, &sender)).context("start the disk's thread")?;
        Ok(Self { results, headroom })
    }
}

fn watch(allocs: &Path, headroom: &AtomicU64, results: &mpsc::Sender<DiskUse>) {
    let (mut last_used, mut growth) = (None, 0);
    let (mut walked, mut walk_time) = (Instant::now(), Duration::ZERO);
    while !results.is_closed() {
        let Ok(disk) = rustix::fs::statvfs(allocs) else {
            std::thread::sleep(LONGEST_PAUSE);
            continue;
        };
        let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
        let space = Room { total: bytes(disk.f_blocks), free: bytes(disk.f_bavail) };
        let shortage = Shortage::of(space, Room { total: disk.f_files, free: disk.f_ffree });
        let used = bytes(disk.f_blocks.saturating_sub(disk.f_bfree));
        growth += used.saturating_sub(last_used.replace(used).unwrap_or(used));

        // The pause after a walk bounds the share of a processor that walking takes.
        let is_due = match shortage {
            Some(_) => walked.elapsed() >= walk_time * 5,
            None => {
                let may_be_over = growth >= headroom.load(Ordering::Relaxed)
                    || (growth > 0 && walked.elapsed() >= WALK_INTERVAL);
                may_be_over && walked.elapsed() >= walk_time * 100
            }
        };
        if is_due {
            let began = Instant::now();
            let held = full_disk::measure(allocs, WALK_TIMEOUT);
            (growth, walked, walk_time) = (0, Instant::now(), began.elapsed());
            let _ = results.blocking_send((held, shortage));
        }
        let time_to_fill = Duration::from_secs_f64(space.free as f64 / FASTEST_WRITER);
        std::thread::sleep(time_to_fill.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}
