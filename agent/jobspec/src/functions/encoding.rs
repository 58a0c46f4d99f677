//! Base64, CSV, JSON and URL encoding.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::engine::GeneralPurpose;
use base64::engine::general_purpose::PAD;
use serde_json::value::RawValue;

use super::{Arguments, Function, Host, function};
use crate::diagnostic::{Fault, Result, fail};
use crate::limits::STEP;
use crate::value::{Number, Type, Value};

pub(super) const FUNCTIONS: &[Function] = &[
    function("base64decode", 1..=1, |a| utf8(decode_base64(&a.text(0)?)?)),
    function("base64encode", 1..=1, |a| Ok(BASE64.encode(&*a.text(0)?).into())),
    function("csvdecode", 1..=1, csvdecode),
    function("jsondecode", 1..=1, |a| from_json(a.text(0)?.trim(), a.host, 0)),
    function("jsonencode", 1..=1, |a| Ok(to_json_text(a.get(0, Ok)?).into())),
    function("urlencode", 1..=1, urlencode),
];

pub(super) const BASE64: GeneralPurpose =
    GeneralPurpose::new(&base64::alphabet::STANDARD, PAD.with_decode_allow_trailing_bits(true));

pub(super) fn decode_base64(text: &str) -> Result<Vec<u8>> {
    BASE64
        .decode(text.replace(['\r', '\n'], ""))
        .map_err(|error| Fault::new(format!("invalid base64: {error}")))
}

pub(super) fn utf8(bytes: Vec<u8>) -> Result<Value> {
    String::from_utf8(bytes).map(Value::from).map_err(|_| Fault::new("the result is not UTF-8 text"))
}

fn urlencode(arguments: &Arguments) -> Result<Value> {
    let mut out = String::new();
    for byte in arguments.text(0)?.bytes() {
        match byte {
            b' ' => out.push('+'),
            _ if byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) => out.push(byte.into()),
            _ => out.push_str(&format!("%{byte:02X}")),
        }
    }
    Ok(out.into())
}

fn csvdecode(arguments: &Arguments) -> Result<Value> {
    let invalid = |error: csv::Error| Fault::new(error.to_string());
    let text = arguments.text(0)?;
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let columns: Vec<std::rc::Rc<str>> = reader.headers().map_err(invalid)?.iter().map(Into::into).collect();
    if columns.is_empty() || columns.iter().collect::<BTreeSet<_>>().len() < columns.len() {
        fail!("the first line must name each column once");
    }
    let mut rows = Vec::new();
    for record in reader.records() {
        let row = Value::object(
            columns.iter().cloned().zip(record.map_err(invalid)?.iter().map(Value::from)).collect(),
        );
        arguments.host.charge(row.weight())?;
        rows.push(row);
    }
    let of = Type::Object(
        columns.into_iter().map(|column| (column, Type::String)).collect::<BTreeMap<_, _>>().into(),
    );
    Ok(Value::list(of, rows))
}

/// Goes through raw values so that numbers keep their digits.
fn from_json(text: &str, host: &dyn Host, depth: usize) -> Result<Value> {
    fn read<'a, T: serde::Deserialize<'a>>(text: &'a str) -> Result<T> {
        serde_json::from_str(text).map_err(|error| Fault::new(format!("invalid JSON: {error}")))
    }
    host.charge(STEP + text.len())?;
    let inner = |raw: &RawValue| from_json(raw.get(), host, depth + 1);
    Ok(match text.as_bytes() {
        _ if depth > crate::MAX_DEPTH => return Err(crate::limits::too_deep(crate::MAX_DEPTH)),
        [b'[', ..] => {
            Value::tuple(read::<Vec<&RawValue>>(text)?.into_iter().map(inner).collect::<Result<_>>()?)
        }
        [b'{', ..] => {
            let members = read::<BTreeMap<String, &RawValue>>(text)?.into_iter();
            Value::object(members.map(|(key, raw)| Ok((key.into(), inner(raw)?))).collect::<Result<_>>()?)
        }
        [b'"', ..] => read::<String>(text)?.into(),
        b"null" => Value::NULL,
        b"true" | b"false" => (text == "true").into(),
        _ => Number::parse(read::<&RawValue>(text)?.get())?.into(),
    })
}

/// JSON as Go writes it: compact, with sorted keys, and safe to put in HTML.
pub(super) fn to_json_text(value: &Value) -> String {
    let quote = |text: &str| {
        let quoted = serde_json::Value::from(text).to_string();
        ['<', '>', '&', '\u{2028}', '\u{2029}']
            .into_iter()
            .fold(quoted, |quoted, c| quoted.replace(c, &format!("\\u{:04x}", u32::from(c))))
    };
    match value {
        Value::Null(_) => "null".to_owned(),
        Value::Bool(set) => set.to_string(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => quote(text),
        Value::Seq(seq) => format!("[{}]", seq.items.iter().map(to_json_text).collect::<Vec<_>>().join(",")),
        Value::Dict(dict) => {
            let members =
                dict.entries.iter().map(|(key, value)| format!("{}:{}", quote(key), to_json_text(value)));
            format!("{{{}}}", members.collect::<Vec<_>>().join(","))
        }
    }
}
