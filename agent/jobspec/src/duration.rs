//! Durations as Go writes them.

use crate::diagnostic::shorten;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DurationError {
    #[error("{0:?} is not a duration")]
    Malformed(String),
    #[error("the duration {0:?} lacks a unit (ns, us, ms, s, m or h)")]
    MissingUnit(String),
    #[error("the duration {0:?} has an unknown unit (use ns, us, ms, s, m or h)")]
    UnknownUnit(String),
    #[error("the duration {0:?} is longer than 292 years")]
    Overflow(String),
}

/// Parses a duration such as `1h30m`, `-1.5s` or `0` into nanoseconds.
pub fn parse_duration(text: &str) -> Result<i64, DurationError> {
    let error = |kind: fn(String) -> DurationError| kind(shorten(text, 60));
    let mut rest = text.strip_prefix(['-', '+']).unwrap_or(text);
    if rest == "0" {
        return Ok(0);
    }
    let mut total: i128 = 0;
    loop {
        let (whole, after) = split_while(rest, |c| c.is_ascii_digit());
        let (fraction, after) = match after.strip_prefix('.') {
            Some(after) => split_while(after, |c| c.is_ascii_digit()),
            None => ("", after),
        };
        if whole.is_empty() && fraction.is_empty() {
            return Err(error(DurationError::Malformed));
        }
        let (unit, after) = split_while(after, |c| !c.is_ascii_digit() && c != '.');
        let unit: i128 = match unit {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            "" => return Err(error(DurationError::MissingUnit)),
            _ => return Err(error(DurationError::UnknownUnit)),
        };
        let fraction = &fraction[..fraction.len().min(20)];
        let part = digits(fraction) * unit / 10_i128.pow(fraction.len() as u32);
        total = total.saturating_add(digits(whole).saturating_mul(unit)).saturating_add(part);
        rest = after;
        if rest.is_empty() {
            let signed = if text.starts_with('-') { -total } else { total };
            return i64::try_from(signed).map_err(|_| error(DurationError::Overflow));
        }
    }
}

fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()))
}

fn digits(text: &str) -> i128 {
    text.bytes().fold(0, |sum: i128, digit| sum.saturating_mul(10).saturating_add(i128::from(digit - b'0')))
}
