//! JSON, as Go's `encoding/json` reads and writes it.

use bstr::ByteSlice;

use super::fmt;
use crate::fault::Result;
use crate::value::Value;
use crate::{methods, time};

#[derive(Clone, Copy)]
pub struct Style {
    pub is_indented: bool,
    /// Go escapes `<`, `>` and `&` unless it is told not to.
    pub escapes_html: bool,
}

/// Every number becomes a float.
pub fn decode(bytes: &[u8]) -> Result {
    let json = serde_json::from_str(&bytes.to_str_lossy()).or(Err("was given what is not JSON"))?;
    Ok(Value::from_json(&json, |number| Value::Float(number.as_f64().unwrap_or_default())))
}

pub fn encode(value: &Value, style: Style) -> Result<String> {
    write(value, style, 0)
}

fn write(value: &Value, style: Style, depth: usize) -> Result<String> {
    let entry = |name: &[u8], value: &Value| {
        Ok(format!(
            "{}{}{}",
            string(name, style),
            if style.is_indented { ": " } else { ":" },
            write(value, style, depth + 1)?
        ))
    };
    let (brackets, members): (_, Result<Vec<String>>) = match value {
        Value::Nil => return Ok("null".into()),
        Value::List(list) if list.is_nil => return Ok("null".into()),
        Value::Map(map) if map.is_nil && !value.is_true() => return Ok("null".into()),
        Value::Bool(_) | Value::Int(_) | Value::Uint(_) | Value::Digits(_) => {
            return Ok(fmt::plain(value).to_str_lossy().into());
        }
        &Value::Float(number) => return float(number),
        Value::Text(bytes) => return Ok(string(bytes, style)),
        Value::Time(time) => {
            return Ok(format!("{:?}", time::format(time, "2006-01-02T15:04:05.999999999Z07:00")));
        }
        Value::Struct(structure) => match (structure.type_name, value.field("time")) {
            (methods::VARIABLE_ITEM, _) => return Ok(string(&fmt::plain(value), style)),
            (methods::NANOSECONDS, Some(Value::Time(time))) => {
                return Ok(time.timestamp().as_nanosecond().to_string());
            }
            _ => (
                ['{', '}'],
                structure.visible_fields().map(|(name, value)| entry(name.as_bytes(), value)).collect(),
            ),
        },
        Value::List(list) => {
            (['[', ']'], list.items.iter().map(|item| write(item, style, depth + 1)).collect())
        }
        Value::Map(map) => {
            let mut pairs: Vec<_> =
                map.pairs().into_iter().map(|(key, value)| (fmt::plain(&key.into()), value)).collect();
            pairs.sort_by(|a, b| a.0.cmp(&b.0));
            (['{', '}'], pairs.iter().map(|(name, value)| entry(name, value)).collect())
        }
    };
    let (members, [open, close]) = (members?, brackets);
    let line = |depth: usize| {
        if style.is_indented && !members.is_empty() {
            format!("\n{}", "  ".repeat(depth))
        } else {
            String::new()
        }
    };
    Ok(format!(
        "{open}{}{}{}{close}",
        line(depth + 1),
        members.join(&format!(",{}", line(depth + 1))),
        line(depth)
    ))
}

fn float(number: f64) -> Result<String> {
    match number.abs() {
        size if !size.is_finite() => Err("cannot write a number that is not finite".into()),
        size if size >= 1e21 => Ok(format!("{number:e}").replace('e', "e+")),
        size if size != 0.0 && size < 1e-6 => Ok(format!("{number:e}")),
        _ => Ok(number.to_string()),
    }
}

fn string(bytes: &[u8], style: Style) -> String {
    let mut json = String::from('"');
    for chunk in bytes.utf8_chunks() {
        let quoted = serde_json::Value::from(chunk.valid()).to_string();
        for letter in quoted[1..quoted.len() - 1].chars() {
            match matches!(letter, '\u{2028}' | '\u{2029}') || (style.escapes_html && "<>&".contains(letter))
            {
                true => json.push_str(&format!("\\u{:04x}", u32::from(letter))),
                false => json.push(letter),
            }
        }
        json.push_str(&"\\ufffd".repeat(chunk.invalid().len()));
    }
    json + "\""
}
