//! Text for people.

use std::ffi::OsStr;
use std::time::Duration;

use taskward_model::time::{Span, Wall};

/// Prints aligned columns under a heading whose names are separated by `|`.
pub fn table(heading: &str, rows: impl IntoIterator<Item = Vec<String>>) {
    let heading = heading.split('|').map(str::to_owned).collect();
    let rows: Vec<Vec<String>> = [heading]
        .into_iter()
        .chain(rows)
        .map(|row| row.iter().map(|cell| printable(cell)).collect())
        .collect();
    let width =
        |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    for row in &rows {
        let cells: Vec<String> =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        say!("{}", cells.join("  ").trim_end());
    }
}

/// Names come from jobs and from any process on the host, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

pub fn clock_time(time: Wall) -> String {
    local(time, "%H:%M:%S%.3f")
}

/// Such as `2026-01-02 15:04:05 (3m0s ago)`.
pub fn moment(time: Wall) -> String {
    let seconds = (taskward_sys::clock::unix_nanos() - time).max(0) / 1_000_000_000;
    format!(
        "{} ({} ago)",
        local(time, "%Y-%m-%d %H:%M:%S"),
        Span(Duration::from_secs(seconds.cast_unsigned()))
    )
}

fn local(time: Wall, format: &str) -> String {
    let time = jiff::Timestamp::from_nanosecond(time.into()).unwrap_or_default();
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime(format).to_string()
}

/// As a shell would need it.
pub fn quoted(word: &OsStr) -> String {
    let word = word.to_string_lossy();
    let is_plain =
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=:,+@".contains(c));
    if is_plain { word.into_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
