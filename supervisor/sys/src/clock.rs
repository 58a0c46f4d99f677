//! The three clocks: one for deadlines, one for people, and the one that BPF programs stamp with.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

fn read(clock: ClockId) -> Duration {
    let time = clock_gettime(clock);
    Duration::new(time.tv_sec.max(0).cast_unsigned(), time.tv_nsec as u32)
}

/// Reads the monotonic clock, which never jumps, and means the same to every process until the next boot.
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
    convert(
        time,
        [(); 3].map(|()| Comparison { before: since_boot(), wall: unix_nanos(), after: since_boot() }),
    )
}

/// A reading of the wall clock between two of [`since_boot`].
#[derive(Clone, Copy)]
struct Comparison {
    before: Duration,
    wall: i64,
    after: Duration,
}

/// Being preempted during a comparison makes it inaccurate, so the quickest one is used.
fn convert(time: Duration, mut tries: [Comparison; 3]) -> i64 {
    tries.sort_unstable_by_key(|one| one.after.saturating_sub(one.before));
    let [Comparison { before, wall, .. }, ..] = tries;
    wall.saturating_sub(i64::try_from(before.saturating_sub(time).as_nanos()).unwrap_or(i64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn preemption_between_two_readings_does_not_move_a_time() {
        const BOOT: i64 = 7_000;
        let at = Duration::from_nanos;
        let quick = Comparison { before: at(200), wall: BOOT + 200, after: at(200) };
        let early = Comparison { before: at(150), wall: BOOT + 190, after: at(190) };
        let late = Comparison { before: at(210), wall: BOOT + 250, after: at(290) };
        for tries in [[quick, early, late], [early, quick, late], [early, late, quick]] {
            assert_eq!(convert(at(100), tries), BOOT + 100);
        }
    }
}
