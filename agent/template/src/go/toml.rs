//! TOML, laid out as the library in Nomad lays it out.

use bstr::ByteSlice;

use super::{fmt, json};
use crate::fault::{Fault, Result};
use crate::methods;
use crate::value::Value;

pub fn encode(value: &Value) -> Result<String> {
    let mut text = String::new();
    match entries(value) {
        Some(entries) => table(&mut text, &[], entries)?,
        None => text = inline(value)?,
    }
    Ok(text.trim().into())
}

/// `None` if the value is no table. TOML has no null, so those entries are left out.
fn entries(value: &Value) -> Option<Vec<(String, Value)>> {
    let all: Vec<_> = match value {
        Value::Map(map) => map
            .pairs()
            .into_iter()
            .map(|(key, value)| (fmt::plain(&key.into()).to_str_lossy().into(), value))
            .collect(),
        Value::Struct(structure) if structure.type_name != methods::NANOSECONDS => {
            structure.visible_fields().map(|(name, value)| ((*name).to_owned(), value.clone())).collect()
        }
        _ => return None,
    };
    let is_nil = |value: &Value| {
        matches!(value, Value::Nil)
            || matches!(value, Value::List(list) if list.is_nil)
            || matches!(value, Value::Map(map) if map.is_nil)
    };
    Some(all.into_iter().filter(|(_, value)| !is_nil(value)).collect())
}

type Entries = Vec<(String, Value)>;

/// The tables that a value stands for, and the brackets of their headers.
fn tables(value: &Value) -> Option<(Vec<Entries>, usize)> {
    match value {
        Value::List(list) if !list.items.is_empty() => {
            Some((list.items.iter().map(entries).collect::<Option<_>>()?, 2))
        }
        _ => Some((vec![entries(value)?], 1)),
    }
}

fn table(text: &mut String, path: &[String], entries: Vec<(String, Value)>) -> Result<()> {
    let indent = "  ".repeat(path.len());
    for (name, value) in entries.iter().filter(|(_, value)| tables(value).is_none()) {
        text.push_str(&format!("{indent}{} = {}\n", key(name)?, inline(value)?));
    }
    for (name, (tables, brackets)) in entries.iter().filter_map(|(name, value)| Some((name, tables(value)?)))
    {
        let path = [path, &[key(name)?]].concat();
        for inner in tables {
            let gap = if path.len() == 1 || brackets == 2 { "\n" } else { "" };
            text.push_str(&format!(
                "{gap}{indent}{}{}{}\n",
                "[".repeat(brackets),
                path.join("."),
                "]".repeat(brackets)
            ));
            table(text, &path, inner)?;
        }
    }
    Ok(())
}

fn key(name: &str) -> Result<String> {
    let is_bare =
        !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_' || it == '-');
    if is_bare { Ok(name.into()) } else { inline(&crate::value::text(name)) }
}

fn inline(value: &Value) -> Result<String> {
    Ok(match value {
        Value::Nil => return Err(Fault::from("cannot write a null")),
        &Value::Float(number) => {
            let digits = fmt::general(number, None);
            if digits.contains(['.', 'e']) { digits } else { digits + ".0" }
        }
        Value::List(list) => {
            format!("[{}]", list.items.iter().map(inline).collect::<Result<Vec<_>>>()?.join(", "))
        }
        _ if let Some(entries) = entries(value) => {
            let pairs =
                entries.iter().map(|(name, value)| Ok(format!("{} = {}", key(name)?, inline(value)?)));
            format!("{{{}}}", pairs.collect::<Result<Vec<_>>>()?.join(", "))
        }
        _ => json::encode(value, json::Style { is_indented: false, escapes_html: false })?,
    })
}
