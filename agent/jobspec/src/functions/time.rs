//! Functions on RFC 3339 timestamps.

use jiff::SignedDuration;
use jiff::civil::DateTime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;

use super::{Arguments, Function, function};
use crate::diagnostic::{Fault, Result, fail};
use crate::value::Value;

pub(super) const FUNCTIONS: &[Function] =
    &[function("formatdate", 2..=2, formatdate), function("timeadd", 2..=2, timeadd)];

/// A time on the clock of the offset that it was written in.
pub(super) struct Stamp(pub DateTime, pub Offset);

impl Stamp {
    pub fn parse(text: &str) -> Option<Stamp> {
        let pieces = Pieces::parse(text).ok()?;
        Some(Stamp(pieces.date().to_datetime(pieces.time()?), pieces.to_numeric_offset()?))
    }

    fn from_value(value: &Value) -> Result<Stamp> {
        Stamp::parse(&value.to_text()?)
            .ok_or_else(|| value.expected("a time such as \"2030-01-02T03:04:05Z\""))
    }

    /// `utc` replaces an offset of zero.
    fn zone(&self, separator: &str, utc: Option<&str>) -> String {
        let (sign, minutes) = (if self.1.is_negative() { '-' } else { '+' }, self.1.seconds().abs() / 60);
        let numeric = || format!("{sign}{:02}{separator}{:02}", minutes / 60, minutes % 60);
        utc.filter(|_| minutes == 0).map_or_else(numeric, str::to_owned)
    }

    pub fn rfc3339(&self) -> String {
        format!("{}{}", self.0.strftime("%Y-%m-%dT%H:%M:%S"), self.zone(":", Some("Z")))
    }

    fn field(&self, verb: &str) -> Result<String> {
        let directive = match verb {
            "YYYY" => "%Y",
            "YY" => return Ok(format!("{:02}", self.0.year() % 100)),
            "MMMM" => "%B",
            "MMM" => "%b",
            "MM" => "%m",
            "M" => "%-m",
            "DD" => "%d",
            "D" => "%-d",
            "EEEE" => "%A",
            "EEE" => "%a",
            "hh" => "%H",
            "h" => "%-H",
            "HH" => "%I",
            "H" => "%-I",
            "AA" => "%p",
            "aa" => "%P",
            "mm" => "%M",
            "m" => "%-M",
            "ss" => "%S",
            "s" => "%-S",
            "ZZZZZ" => return Ok(self.zone(":", None)),
            "ZZZZ" => return Ok(self.zone("", None)),
            "ZZZ" => return Ok(self.zone("", Some("UTC"))),
            "Z" => return Ok(self.zone(":", Some("Z"))),
            _ => {
                return Err(
                    Fault::new(format!("`{verb}` is no part of a date")).help("put literal letters in '...'")
                );
            }
        };
        Ok(self.0.strftime(directive).to_string())
    }
}

fn timeadd(arguments: &Arguments) -> Result<Value> {
    let Stamp(time, offset) = arguments.get(0, Stamp::from_value)?;
    let nanoseconds =
        crate::parse_duration(&arguments.text(1)?).map_err(|error| Fault::new(error.to_string()))?;
    match time.checked_add(SignedDuration::from_nanos(nanoseconds)) {
        Ok(later) => Ok(Stamp(later, offset).rfc3339().into()),
        Err(_) => fail!("the result is beyond the year 9999"),
    }
}

fn formatdate(arguments: &Arguments) -> Result<Value> {
    let (pattern, stamp) = (arguments.text(0)?, arguments.get(1, Stamp::from_value)?);
    let (mut out, mut rest, mut quoted) = (String::new(), &*pattern, false);
    while let Some(c) = rest.chars().next() {
        let mut length = c.len_utf8();
        match c {
            '\'' if rest.starts_with("''") => {
                out.push(c);
                length = 2;
            }
            '\'' => quoted = !quoted,
            _ if quoted || !c.is_ascii_alphabetic() => out.push(c),
            _ => {
                length = rest.len() - rest.trim_start_matches(c).len();
                out.push_str(&stamp.field(&rest[..length])?);
            }
        }
        rest = &rest[length..];
    }
    if quoted {
        fail!("a `'` in the pattern is never closed");
    }
    Ok(out.into())
}
