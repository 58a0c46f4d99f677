//! Times, with Go's layouts and methods.

use std::rc::Rc;

use jiff::ZonedDateTime;
use jiff::fmt::strtime;
use jiff::tz::TimeZone;

use crate::arguments::Function;
use crate::fault::Result;
use crate::value::Value;

pub const RFC_3339: &str = "2006-01-02T15:04:05Z07:00";

/// Each part of Go's reference time, with the directive for it. Longer parts come before their prefixes.
#[rustfmt::skip]
const PARTS: [(&str, &str); 28] = [
    ("January", "%B"), ("Jan", "%b"), ("Monday", "%A"), ("Mon", "%a"), ("MST", "%Z"), ("PM", "%p"), ("pm", "%P"),
    ("_2006", "_%Y"), ("2006", "%Y"), ("002", "%j"), ("__2", "%_j"), ("_2", "%e"), ("01", "%m"), ("02", "%d"), ("03", "%I"),
    ("04", "%M"), ("05", "%S"), ("06", "%y"), ("15", "%H"), ("1", "%-m"), ("2", "%-d"), ("3", "%-I"), ("4", "%-M"),
    ("5", "%-S"), ("-07:00:00", "%::z"), ("-07:00", "%:z"), ("-0700", "%z"), ("-07", "%:::z"),
];

/// Translates a layout to one for `strftime`. A part such as `Z07:00` stands for just `Z` in UTC.
fn translate(mut layout: &str, is_utc: bool) -> String {
    let mut format = String::new();
    while let Some(first) = layout.chars().next() {
        let offset = PARTS
            .iter()
            .filter(|_| first == 'Z')
            .find(|(part, _)| part.strip_prefix('-').is_some_and(|it| layout[1..].starts_with(it)));
        let fraction =
            layout.strip_prefix('.').map(|rest| &rest[..rest.bytes().take_while(u8::is_ascii_digit).count()]);
        let (length, directive) = match (offset, fraction.filter(|digits| (1..=9).contains(&digits.len()))) {
            (Some((part, directive)), _) => (part.len(), if is_utc { "Z" } else { directive }.to_owned()),
            (_, Some(digits)) if digits.trim_matches('0').is_empty() => {
                (digits.len() + 1, format!("%.{}f", digits.len()))
            }
            (_, Some(digits)) if digits.trim_matches('9').is_empty() => (digits.len() + 1, "%.f".into()),
            _ => match PARTS.iter().find(|(part, _)| layout.starts_with(part)) {
                Some((part, directive)) => (part.len(), (*directive).into()),
                None => (first.len_utf8(), first.to_string().replace('%', "%%")),
            },
        };
        format.push_str(&directive);
        layout = &layout[length..];
    }
    format
}

pub fn format(time: &ZonedDateTime, layout: &str) -> String {
    strtime::format(translate(layout, time.offset().is_zero()), time).unwrap_or_default()
}

/// A text without an offset is in the machine's time zone.
pub fn parse(layout: &str, text: &str) -> Option<ZonedDateTime> {
    let is_utc = text.ends_with('Z');
    let parts = strtime::parse(translate(layout, is_utc), text).ok()?;
    let zone = parts
        .offset()
        .map_or_else(|| if is_utc { TimeZone::UTC } else { TimeZone::system() }, TimeZone::fixed);
    parts.to_datetime().ok()?.to_zoned_datetime(zone).ok()
}

/// `None` if a time has no such method.
pub fn method(time: &ZonedDateTime, name: &str, arguments: Vec<Value>) -> Option<Result> {
    let value = match name {
        "Format" => return Some((|layout: String| format(time, &layout)).apply(arguments)),
        "UTC" => Value::Time(Rc::new(time.with_time_zone(TimeZone::UTC))),
        "Local" => Value::Time(Rc::new(time.with_time_zone(TimeZone::system()))),
        "Unix" => Value::Int(time.timestamp().as_second()),
        "UnixMilli" => Value::Int(time.timestamp().as_millisecond()),
        "UnixNano" => Value::Int(time.timestamp().as_nanosecond() as i64),
        "Year" => Value::Int(time.year().into()),
        "YearDay" => Value::Int(time.day_of_year().into()),
        "Day" => Value::Int(time.day().into()),
        "Hour" => Value::Int(time.hour().into()),
        "Minute" => Value::Int(time.minute().into()),
        "Second" => Value::Int(time.second().into()),
        _ => return None,
    };
    Some((|| value.clone()).apply(arguments))
}
