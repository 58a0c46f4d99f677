//! The model's time, read from the machine.

use taskward_model::time::{Instant, Moment};
use taskward_sys::clock;

pub fn now() -> Moment {
    Moment { instant: Instant::default() + clock::monotonic(), wall: clock::unix_nanos() }
}

/// Never returns for `None`.
pub async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep(deadline.since(now().instant)).await,
        None => std::future::pending().await,
    }
}
