//! Converts between JSON and the values of a template.

use gotmpl::Value;
use serde_json::Value as Json;

pub fn text(text: impl AsRef<str>) -> Value {
    Value::String(text.as_ref().into())
}

pub fn list(items: impl IntoIterator<Item = Value>) -> Value {
    Value::List(items.into_iter().collect())
}

pub fn map<K: AsRef<str>>(entries: impl IntoIterator<Item = (K, Value)>) -> Value {
    Value::Map(std::sync::Arc::new(
        entries.into_iter().map(|(key, value)| (key.as_ref().into(), value)).collect(),
    ))
}

pub fn from_json(json: &Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(flag) => Value::Bool(*flag),
        Json::Number(number) => {
            number.as_i64().map_or_else(|| Value::Float(number.as_f64().unwrap_or_default()), Value::Int)
        }
        Json::String(string) => text(string),
        Json::Array(items) => list(items.iter().map(from_json)),
        Json::Object(entries) => map(entries.iter().map(|(key, value)| (key, from_json(value)))),
    }
}

pub fn to_json(value: &Value) -> Json {
    match value {
        Value::Bool(flag) => (*flag).into(),
        Value::Int(number) => (*number).into(),
        Value::Uint(number) => (*number).into(),
        // Go writes a whole number without a point.
        Value::Float(number) if number.fract() == 0.0 && number.abs() < 1e15 => (*number as i64).into(),
        Value::Float(number) => (*number).into(),
        Value::String(string) => (**string).into(),
        Value::List(items) => items.iter().map(to_json).collect(),
        Value::Map(entries) => entries.iter().map(|(key, value)| (key.to_string(), to_json(value))).collect(),
        Value::Nil | Value::Function(_) => Json::Null,
    }
}
