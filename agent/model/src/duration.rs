//! Durations as Go writes them: `30s`, `1h30m`, `1.5h`.

use std::time::Duration;

/// Go's limit, about 292 years. It also keeps `Instant + Duration` from overflowing.
const MAX_NANOS: u128 = i64::MAX as u128;

/// `None` for a malformed, negative or overlong duration.
pub fn parse(text: &str) -> Option<Duration> {
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Some(Duration::ZERO);
    }
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut nanos = 0_u128;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let unit: u128 = match unit {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return None,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        let scale = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
        nanos = nanos.checked_add(digits.checked_mul(unit)? / scale).filter(|&sum| sum <= MAX_NANOS)?;
        if tail.is_empty() {
            return Some(Duration::from_nanos(nanos.try_into().ok()?));
        }
        rest = tail;
    }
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
