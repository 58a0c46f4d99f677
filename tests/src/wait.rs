//! Waiting on conditions.

use std::time::{Duration, Instant, SystemTime};

/// Generous, since only a failing test waits this long.
pub(crate) const DEADLINE: Duration = Duration::from_secs(30);

/// Stretches a time limit for slow machines.
pub fn scaled_timeout(duration: Duration) -> Duration {
    let factor = std::env::var("TASKWARD_TEST_PATIENCE")
        .map_or(1.0, |text| text.parse().expect("TASKWARD_TEST_PATIENCE is a number"));
    duration.mul_f64(factor)
}

/// The time since the epoch, as events give it.
pub fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().expect("the clock is past the epoch")
}

pub(crate) fn poll<T>(limit: Duration, mut check: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + scaled_timeout(limit);
    let mut pause = Duration::from_millis(2);
    loop {
        let began = Instant::now();
        let found = check();
        if found.is_some() || began > deadline {
            return found;
        }
        // A costly check must leave time for what it waits for.
        std::thread::sleep(scaled_timeout(pause).max(began.elapsed().min(Duration::from_millis(300))));
        pause = (pause * 3 / 2).min(Duration::from_millis(100));
    }
}

#[track_caller]
pub fn wait_for_within<T>(limit: Duration, what: &str, check: impl FnMut() -> Option<T>) -> T {
    let Some(found) = poll(limit, check) else { panic!("waited {:?} for {what}", scaled_timeout(limit)) };
    found
}

#[track_caller]
pub fn wait_for<T>(what: &str, check: impl FnMut() -> Option<T>) -> T {
    wait_for_within(DEADLINE, what, check)
}

#[track_caller]
pub fn wait_until(what: &str, mut check: impl FnMut() -> bool) {
    wait_for(what, || check().then_some(()));
}
