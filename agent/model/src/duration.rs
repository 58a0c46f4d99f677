//! Durations as Go writes them: `30s`, `1h30m`, `1.5h`.

use std::time::Duration;

/// `None` for a malformed or negative duration, or one past Go's limit of about 292 years. That
/// also keeps `Instant + Duration` from overflowing.
pub fn parse(text: &str) -> Option<Duration> {
    taskward_jobspec::parse_duration(text).ok()?.try_into().ok().map(Duration::from_nanos)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_add_up() {
        for (text, millis) in [("0", 0), ("1h30m", 5_400_000), ("1.5s", 1500), (".5m", 30_000), ("2000µs", 2)]
        {
            assert_eq!(parse(text), Some(Duration::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn anything_else_is_rejected() {
        for text in ["", "30", "s", ".s", "-1s", "1d", "1s2", "1.2.3s", "1 s", "2562048h"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
