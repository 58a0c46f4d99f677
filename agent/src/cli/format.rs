//! Formats text for people to read.

use std::ffi::OsStr;
use std::time::Duration;

use clap::builder::styling::{AnsiColor, Style};
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::time::{Span, Wall};
use taskward_operations::types::Event;
use unicode_width::UnicodeWidthStr;

use super::output;

/// The columns whose words are coloured.
const STATES: [&str; 3] = ["STATUS", "STATE", "EVENT"];

/// Prints aligned columns under a heading whose names are separated by `|`.
pub fn table(heading: &str, rows: impl IntoIterator<Item = Vec<String>>) {
    let heading: Vec<String> = heading.split('|').map(str::to_owned).collect();
    let rows: Vec<Vec<String>> = [heading.clone()]
        .into_iter()
        .chain(rows)
        .map(|row| row.iter().map(|cell| printable(cell)).collect())
        .collect();
    let width = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.width()).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let mut text = String::new();
    for (number, row) in rows.iter().enumerate() {
        let mut line = String::new();
        for ((cell, width), name) in row.iter().zip(&widths).zip(&heading) {
            line += &match () {
                () if number == 0 => styled(cell, Style::new().bold()),
                () if STATES.contains(&&**name) => state(cell),
                () => cell.clone(),
            };
            line += &" ".repeat(width - cell.width() + 2);
        }
        text.extend([line.trim_end(), "\n"]);
    }
    output::write(text.as_bytes());
}

/// Colours a status or an event type.
pub fn state(word: &str) -> String {
    let colour = match word {
        "running" | "bound" | "forwarded" | "success" | "ok" | "Started" => AnsiColor::Green,
        "pending" | "never-bound" | "Check Failing" | "warn" | "Restarting" | "Log Gap"
        | "Events Dropped" => AnsiColor::Yellow,
        "failed" | "failure" | "conflict" | "unserved" | "Out of Memory" | "FAIL" | "Port Collision"
        | "Not Restarting" => AnsiColor::Red,
        _ if word.ends_with(" Failure") => AnsiColor::Red,
        _ => return word.to_owned(),
    };
    styled(word, colour.on_default())
}

pub fn styled(text: &str, style: Style) -> String {
    if output::has_colour() { format!("{style}{text}{style:#}") } else { text.to_owned() }
}

pub fn event_line(alloc: AllocId, name: &str, task: &TaskName, event: &Event) -> String {
    let Event { time, kind, display_message, .. } = event;
    let [name, task, kind, message] = [name, &task.0, kind, display_message].map(printable);
    format!("{}  {} {name} {task}  {}: {message}", clock_time(*time), alloc.short(), state(&kind))
}

pub fn json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    say!("{}", serde_json::to_string_pretty(value)?);
    Ok(())
}

/// Replaces control characters, since names come from jobs and host processes and must not control the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

pub fn clock_time(time: Wall) -> String {
    local(time, "%H:%M:%S%.3f")
}

pub fn date(time: Wall) -> String {
    local(time, "%Y-%m-%d %H:%M:%S")
}

/// Formats a time, such as `2026-01-02 15:04:05 (3m0s ago)`.
pub fn moment(time: Wall) -> String {
    let seconds = (taskward_sys::clock::unix_nanos() - time).max(0) / 1_000_000_000;
    format!("{} ({} ago)", date(time), Span(Duration::from_secs(seconds.cast_unsigned())))
}

fn local(time: Wall, format: &str) -> String {
    let time = jiff::Timestamp::from_nanosecond(time.into()).unwrap_or_default();
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime(format).to_string()
}

/// Quotes a word for a shell, if it needs that.
pub fn quoted(word: &OsStr) -> String {
    let word = word.to_string_lossy();
    let is_plain =
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=:,+@".contains(c));
    if is_plain { word.into_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
