//! YAML 1.1, as the library in Nomad reads and writes it.

use std::collections::HashMap;

use bstr::ByteSlice;
use saphyr_parser::{Event, Parser, ScalarStyle};

use super::fmt;
use crate::fault::Result;
use crate::syntax::integer;
use crate::value::{Key, Value, key, list, text, typed_map};

const NOT_YAML: &str = "was given what is not YAML";
/// A line is broken at the first space after this column.
const WIDTH: usize = 80;

/// Reads the first document.
pub fn decode(source: &str) -> Result {
    let mut events = Parser::new_from_str(source).map(|event| Ok(event.or(Err(NOT_YAML))?.0));
    Ok(read(&mut events, &mut HashMap::new())?.unwrap_or_default())
}

/// Returns `None` at the end of a collection.
fn read<'a>(
    events: &mut dyn Iterator<Item = Result<Event<'a>>>,
    anchors: &mut HashMap<usize, Value>,
) -> Result<Option<Value>> {
    let event = events.next().transpose()?;
    let mut members = || std::iter::from_fn(|| read(events, anchors).transpose()).collect::<Result<Vec<_>>>();
    let (value, anchor) = match event {
        Some(Event::StreamStart | Event::DocumentStart(..)) => return read(events, anchors),
        Some(Event::Alias(anchor)) => return Ok(Some(anchors.get(&anchor).ok_or(NOT_YAML)?.clone())),
        Some(Event::Scalar(scalar, style, anchor, tag)) => {
            let is_text = tag.map_or(style != ScalarStyle::Plain, |tag| tag.suffix == "str");
            (resolve(&scalar).filter(|_| !is_text).unwrap_or_else(|| text(&*scalar)), anchor)
        }
        Some(Event::SequenceStart(anchor, ..)) => (list(members()?), anchor),
        Some(Event::MappingStart(anchor, ..)) => {
            let mut entries = Vec::new();
            for [name, value] in members()?.as_chunks().0 {
                match (name.as_key().unwrap_or_else(|| key(fmt::plain(name))), value) {
                    (name, Value::Map(merged)) if name == key("<<") => entries.extend(merged.pairs()),
                    (name, _) => entries.push((name, value.clone())),
                }
            }
            (typed_map("map[interface {}]interface {}", Value::Nil, entries), anchor)
        }
        _ => return Ok(None),
    };
    anchors.insert(anchor, value.clone());
    Ok(Some(value))
}

/// What a scalar without quotes stands for, if not for itself.
fn resolve(scalar: &str) -> Option<Value> {
    Some(match scalar {
        "" | "~" | "null" | "Null" | "NULL" => Value::Nil,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            Value::Bool(true)
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            Value::Bool(false)
        }
        ".inf" | ".Inf" | ".INF" | "+.inf" => Value::Float(f64::INFINITY),
        "-.inf" | "-.Inf" | "-.INF" => Value::Float(f64::NEG_INFINITY),
        ".nan" | ".NaN" | ".NAN" => Value::Float(f64::NAN),
        _ if !scalar.starts_with(|it: char| it.is_ascii_digit() || "+-.".contains(it)) => return None,
        _ => integer(scalar).map(Value::Int).or(scalar
            .replace('_', "")
            .parse()
            .ok()
            .filter(|it: &f64| it.is_finite())
            .map(Value::Float))?,
    })
}

pub fn encode(value: &Value) -> String {
    let mut output = String::new();
    write(&mut output, value, 0);
    output.trim().into()
}

/// Numbers within keys are ordered by their value.
fn order(key: &Key) -> (bool, Vec<(bool, usize, Vec<u8>)>) {
    let name = fmt::plain(&key.clone().into());
    let parts = name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
    let parts = parts.map(|part| {
        (part[0].is_ascii_alphabetic(), if part[0].is_ascii_digit() { part.len() } else { 0 }, part.into())
    });
    (matches!(key, Key::Text(_)), parts.collect())
}

fn entries(value: &Value) -> Vec<(Value, Value)> {
    match value {
        Value::Map(map) => {
            let mut pairs = map.pairs();
            pairs.sort_by_cached_key(|(key, _)| order(key));
            pairs.into_iter().map(|(key, value)| (key.into(), value)).collect()
        }
        Value::Struct(structure) => structure
            .visible_fields()
            .map(|(name, value)| (text(name.to_lowercase()), value.clone()))
            .collect(),
        _ => Vec::new(),
    }
}

/// Writes the value from where the output has got to. Its further lines have this indent.
fn write(output: &mut String, value: &Value, indent: usize) {
    let new_line = format!("\n{}", " ".repeat(indent));
    let entries = entries(value);
    match value {
        Value::List(list) if !list.items.is_empty() => {
            for (at, item) in list.items.iter().enumerate() {
                output.extend([if at > 0 { &new_line } else { "" }, "- "]);
                write(output, item, indent + 2);
            }
        }
        _ if !entries.is_empty() => {
            for (at, (name, item)) in entries.iter().enumerate() {
                output.push_str(if at > 0 { &new_line } else { "" });
                write(output, name, indent);
                let (after, inner) = match item {
                    Value::List(_) if item.is_true() => (format!(":{new_line}"), indent),
                    _ if !self::entries(item).is_empty() => (format!(":{new_line}  "), indent + 2),
                    _ => (": ".into(), indent + 2),
                };
                output.push_str(&after);
                write(output, item, inner);
            }
        }
        Value::Text(bytes) => write_text(output, &bytes.to_str_lossy(), indent.max(2)),
        Value::Nil => output.push_str("null"),
        Value::List(_) => output.push_str("[]"),
        Value::Map(_) | Value::Struct(_) => output.push_str("{}"),
        _ => output.push_str(&fmt::plain(value).to_str_lossy()),
    }
}

fn write_text(output: &mut String, text: &str, indent: usize) {
    let margin = " ".repeat(indent);
    let is_special = |it: char| it != '\n' && (!fmt::is_printable(it) || u32::from(it) > 0xffff);
    let is_sexagesimal = text.contains(':')
        && text
            .split(':')
            .all(|part| (1..).contains(&part.len()) && part.bytes().all(|it| it.is_ascii_digit()))
        && text.split(':').skip(1).all(|part| part.len() <= 2 && part.parse::<u8>().is_ok_and(|it| it < 60));
    let is_date = text.len() >= 10
        && text.is_ascii()
        && text[..10].parse::<jiff::civil::Date>().is_ok()
        && text.parse::<jiff::civil::DateTime>().is_ok()
        || text.parse::<jiff::Timestamp>().is_ok();
    let has_lines = text.contains('\n');
    if text.contains(is_special)
        || resolve(text).is_some()
        || is_sexagesimal
        || is_date
        || (has_lines && (text.contains(" \n") || text.ends_with(' ')))
    {
        return output.push_str(&fmt::quote(
            text.as_bytes(),
            '"',
            text.chars().any(|it| u32::from(it) > 0xffff),
        ));
    } else if has_lines {
        let ending = if text.ends_with("\n\n") || text == "\n" {
            "+"
        } else if text.ends_with('\n') {
            ""
        } else {
            "-"
        };
        output.extend(["|", if text.starts_with([' ', '\n']) { "2" } else { "" }, ending]);
        for line in text.strip_suffix('\n').unwrap_or(text).split('\n') {
            output.extend(["\n", if line.is_empty() { "" } else { &margin }, line]);
        }
        return;
    }
    let needs_quotes = text
        .starts_with([' ', '#', ',', '[', ']', '{', '}', '&', '*', '!', '|', '>', '\'', '"', '%', '@', '`'])
        || ["- ", "? ", "---", "..."].iter().any(|start| format!("{text} ").starts_with(start))
        || text.ends_with([' ', ':'])
        || text.contains(": ")
        || text.contains(" #");
    let letters: Vec<char> =
        if needs_quotes { format!("'{}'", text.replace('\'', "''")) } else { text.into() }.chars().collect();
    let mut column = output.rsplit('\n').next().unwrap_or_default().chars().count();
    for (at, &letter) in letters.iter().enumerate() {
        let is_lone_space = letter == ' '
            && at > 1
            && at + 2 < letters.len()
            && letters[at - 1] != ' '
            && letters[at + 1] != ' ';
        if is_lone_space && column > WIDTH {
            output.extend(["\n", &margin]);
            column = indent;
        } else {
            output.push(letter);
            column += 1;
        }
    }
}
