//! Time as the decisions see it.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Unix nanoseconds. For people only: no decision depends on it.
pub type Wall = i64;

/// A reading of the monotonic clock, which means the same to every process until the next boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Instant(u64);

impl Instant {
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl std::ops::Add<Duration> for Instant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)))
    }
}

/// One moment on both clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    pub instant: Instant,
    pub wall: Wall,
}

/// Shows a duration as job files write it, such as `1m30s` or `250ms`.
pub struct Span(pub Duration);

/// `None` if the time is out of range.
pub fn rfc3339(time: Wall) -> Option<String> {
    Some(jiff::Timestamp::from_nanosecond(time.into()).ok()?.to_string())
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seconds, millis) = (self.0.as_secs(), self.0.subsec_millis());
        match seconds {
            0 if millis > 0 => write!(f, "{millis}ms"),
            0..60 => write!(f, "{}s", f64::from(seconds as u32 * 1000 + millis) / 1000.0),
            60..3600 => write!(f, "{}m{}s", seconds / 60, seconds % 60),
            _ => write!(f, "{}h{}m{}s", seconds / 3600, seconds / 60 % 60, seconds % 60),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_read_as_in_job_files() {
        let shown =
            [0, 250, 1500, 15_000, 90_000, 86_400_000].map(|ms| Span(Duration::from_millis(ms)).to_string());
        assert_eq!(shown, ["0s", "250ms", "1.5s", "15s", "1m30s", "24h0m0s"]);
    }
}
