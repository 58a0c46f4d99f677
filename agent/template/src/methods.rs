//! The methods that templates can call on values.

use std::rc::Rc;

use crate::arguments::Function;
use crate::fault::{Fault, Result};
use crate::value::{
    ANY_LIST, ANY_MAP, Key, Map, Struct, TEXT_LIST, Text, Value, list, map, nil_list, nil_map, structure,
    text, typed_list, typed_map,
};
use crate::{time, version};

pub const VARIABLE_ITEMS: &str = "dependency.NomadVarItems";
pub const VARIABLE_ITEM: &str = "dependency.NomadVarItem";
pub const VARIABLE_METADATA: &str = "*dependency.NomadVarMeta";
pub const VARIABLE: &str = "*dependency.NomadVariable";
pub const NANOSECONDS: &str = "dependency.nanoTime";
pub const CERTIFICATE: &str = "dependency.PemEncoded";
pub const SCRATCH: &str = "*template.Scratch";
pub const VERSION: &str = "*semver.Version";
pub const CHECKS: &str = "api.HealthChecks";

/// What the value's `String` method gives, if it has one. Printing uses it.
pub fn string(value: &Value) -> Option<Value> {
    match value {
        Value::Time(time) => Some(text(time::format(time, "2006-01-02 15:04:05.999999999 -0700 MST"))),
        Value::Digits(digits) => Some(Value::Text(Rc::clone(digits))),
        _ => match value.type_name() {
            VARIABLE_ITEM => value.field("Value").cloned(),
            VARIABLE_METADATA => value.field("Path").cloned(),
            VERSION => value.field("whole").cloned(),
            NANOSECONDS => string(value.field("time")?),
            _ => None,
        },
    }
}

/// `None` if the receiver has no such method.
pub fn call(receiver: &Value, name: &str, arguments: &[Value]) -> Option<Result> {
    let value = match (receiver, receiver.type_name(), name) {
        (.., "String") => string(receiver)?,
        (_, SCRATCH, _) if let Some(Value::Map(values)) = receiver.field("values") => {
            return scratch(values, name, arguments.into());
        }
        (Value::Time(time), ..) => return time::method(time, name, arguments.into()),
        (Value::Map(items), VARIABLE_ITEMS, _) => of_items(items, name)?,
        (_, VARIABLE_ITEM | VARIABLE, "Metadata") => receiver.field("metadata")?.clone(),
        (_, VARIABLE_ITEM, "Parent") => parent(receiver)?,
        (_, NANOSECONDS, "Time") => receiver.field("time")?.clone(),
        (_, VERSION, "Compare") => {
            return Some((|other: Value| version::compare(receiver, &other)).apply(arguments.into()));
        }
        (_, CERTIFICATE, "Data") => receiver.clone(),
        (Value::List(checks), CHECKS, "AggregatedStatus") => text(worst_status(&checks.items)),
        (Value::Digits(digits), _, "Int64" | "Float64") => {
            let digits = digits.to_string();
            let number = if name == "Int64" {
                digits.parse().ok().map(Value::Int)
            } else {
                digits.parse().ok().map(Value::Float)
            };
            return Some(number.ok_or("is asked of a number that it cannot hold".into()));
        }
        _ => return None,
    };
    Some(if arguments.is_empty() { Ok(value) } else { Err("takes no arguments".into()) })
}

pub fn worst_status(checks: &[Value]) -> &'static str {
    let has = |field, prefix: &str| {
        checks.iter().any(
            |it| matches!(it.field(field), Some(Value::Text(text)) if text.starts_with(prefix.as_bytes())),
        )
    };
    if has("CheckID", "_node_maintenance") || has("CheckID", "_service_maintenance:") {
        return "maintenance";
    }
    ["critical", "warning"].into_iter().find(|status| has("Status", status)).unwrap_or("passing")
}

fn of_items(items: &Map, name: &str) -> Option<Value> {
    let pairs = || items.pairs().into_iter().map(|(key, item)| (key, string(&item).unwrap_or_default()));
    let first = || items.entries.borrow().values().next().cloned();
    let tuple = |(key, value): (Key, Value)| {
        structure("struct { K string; V string }", [("K", key.into()), ("V", value)])
    };
    Some(match name {
        "Keys" => typed_list(TEXT_LIST, pairs().map(|(key, _)| key.into())),
        "Values" => typed_list(TEXT_LIST, pairs().map(|(_, value)| value)),
        "Tuples" => typed_list("[]struct { K string; V string }", pairs().map(tuple)),
        "ItemsMap" if first().is_none() => nil_map(ANY_MAP, Value::Nil),
        "ItemsMap" => map(pairs()),
        "Metadata" => first().and_then(|item| item.field("metadata").cloned()).unwrap_or_default(),
        "Parent" => first().and_then(|item| parent(&item)).unwrap_or_default(),
        _ => return None,
    })
}

/// A variable's items as templates see them, from a map of their texts.
pub fn variable_items(plain: &Rc<Map>, metadata: &Value) -> Value {
    let item = |key: Value, value| {
        structure(
            VARIABLE_ITEM,
            [
                ("Key", key),
                ("Value", value),
                ("metadata", metadata.clone()),
                ("siblings", Value::Map(Rc::clone(plain))),
            ],
        )
    };
    let items = plain.pairs().into_iter().map(|(key, value)| (key.clone(), item(key.into(), value)));
    typed_map(VARIABLE_ITEMS, item(text(""), text("")), items)
}

/// The whole variable. It is built on demand, since an item that held it would hold itself.
fn parent(item: &Value) -> Option<Value> {
    let (metadata, Value::Map(siblings)) = (item.field("metadata")?, item.field("siblings")?) else {
        return None;
    };
    let Value::Struct(known) = metadata else { return None };
    let rest = [("Items", variable_items(siblings, metadata)), ("metadata", metadata.clone())];
    let fields = known.fields.iter().cloned().chain(rest).collect();
    Some(Value::Struct(Rc::new(Struct { type_name: VARIABLE, fields })))
}

fn scratch(values: &Map, name: &str, arguments: Vec<Value>) -> Option<Result> {
    let set = |within: &Map, key: Text, value: Value| {
        // The forms that end in X keep a value that is there already.
        if !name.ends_with('X') || within.get(&Key::Text(Rc::clone(&key))).is_none() {
            within.set(Key::Text(key), value);
        }
        text("")
    };
    let set_inner = |outer: Text, inner: Text, value: Value| {
        let found = values.entries.borrow_mut().entry(Key::Text(outer)).or_insert_with(|| map([])).clone();
        if let Value::Map(within) = found {
            Ok(set(&within, inner, value))
        } else {
            Err(Fault::from("names what is not a map"))
        }
    };
    let inner_values = |key: Text| match values.get(&Key::Text(key)) {
        Some(Value::Map(within)) => list(within.pairs().into_iter().map(|(_, value)| value)),
        _ => nil_list(ANY_LIST),
    };
    Some(match name {
        "Key" => (|key: Text| values.get(&Key::Text(key)).is_some()).apply(arguments),
        "Get" => (|key: Text| values.get(&Key::Text(key)).unwrap_or_default()).apply(arguments),
        "Set" | "SetX" => (|key: Text, value: Value| set(values, key, value)).apply(arguments),
        "MapSet" | "MapSetX" => set_inner.apply(arguments),
        "MapValues" => inner_values.apply(arguments),
        _ => return None,
    })
}
