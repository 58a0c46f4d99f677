//! Values with their types, as go-spew dumps them.

use super::fmt;
use crate::value::Value;

pub fn dump(value: &Value, depth: usize) -> String {
    let block = |size: String, members: Vec<String>| {
        let lines: Vec<_> =
            members.iter().map(|member| format!("\n{}{member}", " ".repeat(depth + 1))).collect();
        format!("{size}{{{}\n{}}}", lines.join(","), " ".repeat(depth))
    };
    let size = |count: usize, words: String| if count == 0 { String::new() } else { format!("({words}) ") };
    let inner = |value: &Value| dump(value, depth + 1);
    let shown = match value {
        Value::Nil => return "(interface {}) <nil>".into(),
        Value::Text(bytes) => {
            size(bytes.len(), format!("len={}", bytes.len())) + &fmt::quote(bytes, '"', false)
        }
        Value::List(list) if list.is_nil => "<nil>".into(),
        Value::Map(map) if map.is_nil => "<nil>".into(),
        Value::List(list) => {
            let count = list.items.len();
            block(size(count, format!("len={count} cap={count}")), list.items.iter().map(inner).collect())
        }
        Value::Map(map) => {
            let pairs: Vec<_> = map
                .pairs()
                .into_iter()
                .map(|(key, value)| format!("{}: {}", inner(&key.into()), inner(&value)))
                .collect();
            block(size(pairs.len(), format!("len={}", pairs.len())), pairs)
        }
        Value::Struct(structure) => block(
            String::new(),
            structure.visible_fields().map(|(name, value)| format!("{name}: {}", inner(value))).collect(),
        ),
        _ => String::from_utf8_lossy(&fmt::plain(value)).into(),
    };
    format!("({}) {shown}", value.type_name())
}
