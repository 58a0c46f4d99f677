//! The three clocks: one for deadlines, one for people, and the one that BPF programs stamp with.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

fn read(clock: ClockId) -> Duration {
    let time = clock_gettime(clock);
    Duration::new(time.tv_sec.max(0).cast_unsigned(), time.tv_nsec as u32)
}

/// Never jumps, and means the same to every process until the next boot.
pub fn monotonic() -> Duration {
    read(ClockId::Monotonic)
}

/// Like [`monotonic`], but counts a suspend.
pub fn since_boot() -> Duration {
    read(ClockId::Boottime)
}

pub fn unix_nanos() -> i64 {
    i64::try_from(read(ClockId::Realtime).as_nanos()).unwrap_or(i64::MAX)
}

/// The wall time of an earlier reading of [`since_boot`].
pub fn boot_to_unix_nanos(time: Duration) -> i64 {
    let ago = since_boot().saturating_sub(time);
    unix_nanos().saturating_sub(i64::try_from(ago.as_nanos()).unwrap_or(i64::MAX))
}
