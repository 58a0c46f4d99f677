//! Sets of ports or ids, written `22,80,8000-8010`.

use std::fmt;
use std::str::FromStr;

/// Sorted, inclusive ranges that do not overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges<T>(Vec<(T, T)>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RangesError {
    #[error("{0:?} is not a number within bounds or a range such as 8000-8010")]
    Malformed(String),
    #[error("{0:?} runs backwards; put the lower number first")]
    Backwards(String),
}

impl<T: Copy + Ord> Ranges<T> {
    pub fn contains(&self, value: T) -> bool {
        let index = self.0.partition_point(|&(_, high)| high < value);
        self.0.get(index).is_some_and(|&(low, _)| low <= value)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T: Copy + Ord + FromStr> FromStr for Ranges<T> {
    type Err = RangesError;

    fn from_str(text: &str) -> Result<Self, RangesError> {
        if text.trim().is_empty() {
            return Ok(Self(Vec::new()));
        }
        let mut ranges =
            text.split(',').map(|part| range(part.trim())).collect::<Result<Vec<(T, T)>, _>>()?;
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let overlaps = next.0 <= kept.1;
            if overlaps {
                kept.1 = kept.1.max(next.1);
            }
            overlaps
        });
        Ok(Self(ranges))
    }
}

fn range<T: Ord + FromStr>(part: &str) -> Result<(T, T), RangesError> {
    let (low, high) = part.split_once('-').unwrap_or((part, part));
    match (low.trim().parse(), high.trim().parse()) {
        (Ok(low), Ok(high)) if low <= high => Ok((low, high)),
        (Ok(_), Ok(_)) => Err(RangesError::Backwards(part.into())),
        _ => Err(RangesError::Malformed(part.into())),
    }
}

impl<T: PartialEq + fmt::Display> fmt::Display for Ranges<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (low, high)) in self.0.iter().enumerate() {
            write!(f, "{}{low}", if index == 0 { "" } else { "," })?;
            if low != high {
                write!(f, "-{high}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_sorted_merged_and_inclusive() {
        let ranges: Ranges<u16> = "8005-8010, 22,8000-8006,8001,65535".parse().unwrap();
        assert_eq!(ranges.to_string(), "22,8000-8010,65535");
        let held = [21, 22, 23, 7999, 8000, 8010, 8011, 65535].map(|port| ranges.contains(port));
        assert_eq!(held, [false, true, false, false, true, true, false, true]);
        assert!("".parse::<Ranges<u32>>().unwrap().is_empty());
    }

    #[test]
    fn a_bad_part_is_named() {
        let error = |text: &str| text.parse::<Ranges<u16>>().unwrap_err();
        assert_eq!(error("1,9-2"), RangesError::Backwards("9-2".into()));
        assert_eq!(error("1,65536"), RangesError::Malformed("65536".into()));
        assert_eq!(error("1-2-3"), RangesError::Malformed("1-2-3".into()));
        assert_eq!(error("1,,2"), RangesError::Malformed("".into()));
    }
}
