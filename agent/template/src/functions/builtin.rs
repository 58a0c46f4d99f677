//! The functions that Go's templates always have.

use std::cmp::Ordering;
use std::rc::Rc;

use bstr::ByteSlice;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};

use super::Table;
use crate::arguments::Rest;
use crate::fault::{Fault, Result};
use crate::go::fmt;
use crate::go::printf::printf;
use crate::value::{Text, Value, text, typed_list};

pub(super) fn add(table: &mut Table) {
    table.add("not", |value: Value| !value.is_true());
    table.add("len", |value: Value| length(&value).map(|length| length as i64));
    table.add("index", |whole: Value, Rest(keys): Rest<Value>| {
        keys.iter().try_fold(whole, |whole, key| index(&whole, key))
    });
    table.add("slice", |whole: Value, Rest(bounds): Rest<i64>| slice(&whole, &bounds));
    table.add("call", |value: Value, _: Rest<Value>| {
        Result::<Value>::Err(Fault::wrong_type("a function", &value))
    });

    table.add("eq", |first: Value, second: Value, Rest(more): Rest<Value>| {
        let mut results = [&second].into_iter().chain(&more).map(|other| are_equal(&first, other));
        results.find(|result| *result != Ok(false)).unwrap_or(Ok(false))
    });
    table.add("ne", |a: Value, b: Value| are_equal(&a, &b).map(|is_equal| !is_equal));
    type Holds = fn(Ordering) -> bool;
    let orders: [(_, Holds); 4] =
        [("lt", Ordering::is_lt), ("le", Ordering::is_le), ("gt", Ordering::is_gt), ("ge", Ordering::is_ge)];
    for (name, holds) in orders {
        table.add(name, move |a: Value, b: Value| order(&a, &b).map(|order| order.is_some_and(holds)));
    }

    table.add("print", |Rest(values): Rest<Value>| fmt::print(&values));
    table.add("printf spew_sprintf", |format: Text, Rest(values): Rest<Value>| printf(&format, &values));
    table.add("println", |Rest(values): Rest<Value>| {
        [values.iter().map(fmt::plain).collect::<Vec<_>>().join(&b' '), b"\n".into()].concat()
    });
    table.add("html", |Rest(values): Rest<Value>| {
        let escapes = [
            ("&", "&amp;"),
            ("\"", "&#34;"),
            ("'", "&#39;"),
            ("<", "&lt;"),
            (">", "&gt;"),
            ("\0", "\u{fffd}"),
        ];
        escapes.into_iter().fold(to_escape(values), |bytes, (from, to)| bytes.replace(from, to))
    });
    table.add("js", |Rest(values): Rest<Value>| {
        to_escape(values).chars().map(for_javascript).collect::<String>()
    });
    table.add("urlquery", |Rest(values): Rest<Value>| {
        const ESCAPED: &percent_encoding::AsciiSet =
            &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b' ');
        percent_encode(&to_escape(values), ESCAPED).to_string().replace(' ', "+")
    });
}

fn to_escape(values: Vec<Value>) -> Vec<u8> {
    let shown = |value: Value| if let Value::Nil = value { text(fmt::for_output(&value)) } else { value };
    fmt::print(&values.into_iter().map(shown).collect::<Vec<_>>())
}

fn for_javascript(letter: char) -> String {
    match letter {
        '\\' | '\'' | '"' => format!("\\{letter}"),
        _ if "<>&=".contains(letter) || !fmt::is_printable(letter) => format!("\\u{:04X}", u32::from(letter)),
        _ => letter.into(),
    }
}

fn length(value: &Value) -> Result<usize> {
    match value {
        Value::Text(bytes) | Value::Digits(bytes) => Ok(bytes.len()),
        Value::List(list) => Ok(list.items.len()),
        Value::Map(map) => Ok(map.entries.borrow().len()),
        other => Err(Fault::wrong_type("a string, a list or a map", other)),
    }
}

fn index(whole: &Value, key: &Value) -> Result {
    let position = || {
        let at = whole_number(key).ok_or_else(|| Fault::wrong_type("a whole number", key))?;
        usize::try_from(at)
            .ok()
            .filter(|&at| length(whole).is_ok_and(|length| at < length))
            .ok_or(Fault::from("is given an index out of range"))
    };
    match whole {
        Value::Text(bytes) | Value::Digits(bytes) => Ok(Value::Uint(bytes[position()?].into())),
        Value::List(list) => Ok(list.items[position()?].clone()),
        Value::Map(map) => {
            let found = key
                .as_key()
                .filter(|_| matches!(key, Value::Text(_)) || !map.type_name.starts_with("map[string]"));
            Ok(map
                .get(&found.ok_or_else(|| Fault::wrong_type("a key of the map's type", key))?)
                .unwrap_or_else(|| map.zero.clone()))
        }
        other => Err(Fault::wrong_type("a string, a list or a map", other)),
    }
}

pub(super) fn slice(whole: &Value, bounds: &[i64]) -> Result {
    let bound =
        |at: usize, default: usize| bounds.get(at).map_or(Some(default), |&bound| bound.try_into().ok());
    let range =
        bound(0, 0).zip(bound(1, length(whole)?)).filter(|_| bounds.len() <= 3).map(|(from, to)| from..to);
    let part = match whole {
        Value::Text(bytes) => range.and_then(|range| bytes.get(range)).map(text),
        Value::List(list) => range
            .and_then(|range| list.items.get(range))
            .map(|items| typed_list(list.type_name, items.to_vec())),
        other => return Err(Fault::wrong_type("a string or a list", other)),
    };
    part.ok_or("is given bounds out of range".into())
}

pub(super) fn whole_number(value: &Value) -> Option<i128> {
    match *value {
        Value::Int(number) => Some(number.into()),
        Value::Uint(number) => Some(number.into()),
        _ => None,
    }
}

fn are_equal(a: &Value, b: &Value) -> Result<bool> {
    match (a, b) {
        (Value::Nil, Value::List(list)) | (Value::List(list), Value::Nil) => Ok(list.is_nil),
        (Value::Nil, Value::Map(map)) | (Value::Map(map), Value::Nil) => Ok(map.is_nil),
        (Value::Nil, _)
        | (_, Value::Nil)
        | (Value::Bool(_), Value::Bool(_))
        | (Value::Time(_), Value::Time(_)) => Ok(a == b),
        (Value::Struct(a), Value::Struct(b)) => Ok(Rc::ptr_eq(a, b) || a == b),
        _ => order(a, b).map(|order| order == Some(Ordering::Equal)),
    }
}

/// Go compares only values of one kind, so a whole number is not compared with a float.
fn order(a: &Value, b: &Value) -> Result<Option<Ordering>> {
    match (a, b) {
        (Value::Text(a) | Value::Digits(a), Value::Text(b) | Value::Digits(b)) => Ok(Some(a.cmp(b))),
        (Value::Float(a), Value::Float(b)) => Ok(a.partial_cmp(b)),
        _ if let Some((a, b)) = whole_number(a).zip(whole_number(b)) => Ok(Some(a.cmp(&b))),
        _ => Err(format!("cannot compare {} with {}", a.type_name(), b.type_name()).into()),
    }
}
