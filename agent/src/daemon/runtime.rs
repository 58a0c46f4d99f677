//! The agent's threads. One decides everything; the others only wait on disks, and end when idle.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};

/// The limit is high because each thread may be stuck on some task's filesystem.
const MAX_THREADS: usize = 64;

pub fn build() -> std::io::Result<Runtime> {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(MAX_THREADS)
        .thread_keep_alive(Duration::from_millis(500))
        .on_thread_start(|| _ = THREADS.fetch_add(1, Ordering::Relaxed))
        // The last thread to stop marks the end of a burst of work, so memory is returned then, without a timer.
        .on_thread_stop(|| {
            if THREADS.fetch_sub(1, Ordering::Relaxed) == 1 {
                taskward_sys::memory::return_unused();
            }
        })
        .build()
}
