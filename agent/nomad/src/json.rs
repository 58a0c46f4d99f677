//! Converts between the protocol's values and the JSON that Nomad's HTTP API has for them.

use base64::prelude::{BASE64_STANDARD, Engine};
use rmpv::Value;
use serde_json::Value as Json;

use crate::codec::Raw;
use crate::scalars::{decompress, to_json};
use crate::{Error, Time};

/// Maps whose keys and values are the user's own, so that no name in them has a meaning.
const OPAQUE: [&str; 7] = ["Attributes", "Config", "Env", "Items", "Meta", "Parameters", "Policy"];
/// Servers send these to a node, and no user may see them.
const PRIVATE: [&str; 2] = ["SignedIdentities", "SecretID"];

/// A server's answer, as the API shows it.
pub fn from_wire(answer: &Raw) -> Result<Json, Error> {
    answer.value().map(shown)
}

fn shown(value: Value) -> Json {
    match value {
        Value::Array(items) => items.into_iter().map(shown).collect(),
        Value::Map(entries) => object(entries),
        Value::F64(number) => number.into(),
        other => match other.as_slice().and_then(Time::text_of) {
            Some(time) if time == "0001-01-01T00:00:00Z" => Json::Null,
            Some(time) => time.into(),
            None => to_json(other),
        },
    }
}

fn object(entries: Vec<(Value, Value)>) -> Json {
    let is_job = entries.iter().any(|(key, _)| key.as_str() == Some("TaskGroups"));
    let is_member = entries.iter().any(|(key, _)| key.as_str() == Some("DelegateCur"));
    let field = |(key, value): (Value, Value)| {
        let key = key.as_str().map_or_else(|| key.to_string(), str::to_owned);
        let value = match (&*key, value.as_slice()) {
            (key, _) if PRIVATE.contains(&key) => (key == "SecretID").then(|| "".into())?,
            (key, _) if OPAQUE.contains(&key) => to_json(value),
            ("Payload", Some(bytes)) if is_job => {
                BASE64_STANDARD.encode(decompress(bytes).unwrap_or_default()).into()
            }
            ("Addr", Some(bytes)) if is_member && let Some(address) = ip_address(bytes) => {
                address.to_string().into()
            }
            ("Nodes", Some(bytes)) => bytes.into(),
            ("Hash", Some(bytes)) => BASE64_STANDARD.encode(bytes).into(),
            _ => shown(value),
        };
        Some((key, value))
    };
    let mut fields: serde_json::Map<_, _> = entries.into_iter().filter_map(field).collect();
    if fields.contains_key("SchedulingEligibility") && !fields.contains_key("Drain") {
        fields.insert("Drain".into(), fields.get("DrainStrategy").is_some_and(|it| !it.is_null()).into());
    }
    fields.into()
}

fn ip_address(bytes: &[u8]) -> Option<std::net::IpAddr> {
    let long = <[u8; 16]>::try_from(bytes).map(|octets| std::net::IpAddr::from(octets).to_canonical());
    long.or(<[u8; 4]>::try_from(bytes).map(Into::into)).ok()
}

/// A request's arguments, as a server expects them.
pub(crate) fn to_wire(arguments: &Json) -> Value {
    wire(arguments, false)
}

/// Go reads every number of untyped JSON as a float, and a job with an integer in its place would count as changed.
fn wire(json: &Json, is_opaque: bool) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => {
            let whole = number.as_u64().map(Value::from).or(number.as_i64().map(Value::from));
            whole.filter(|_| !is_opaque).unwrap_or(number.as_f64().unwrap_or_default().into())
        }
        Json::String(text) => (&**text).into(),
        Json::Array(items) => items.iter().map(|item| wire(item, is_opaque)).collect(),
        Json::Object(fields) => {
            // The payload of a dispatch, or of a job, is bytes. Elsewhere that name holds a word.
            let has_bytes =
                !is_opaque && (fields.contains_key("AuthToken") || fields.contains_key("TaskGroups"));
            let field = |(key, value): (&String, &Json)| {
                let bytes = value
                    .as_str()
                    .filter(|_| has_bytes && key == "Payload")
                    .and_then(|text| BASE64_STANDARD.decode(text).ok());
                (
                    (&**key).into(),
                    bytes.map_or_else(|| wire(value, is_opaque || OPAQUE.contains(&&**key)), Value::Binary),
                )
            };
            Value::Map(fields.iter().map(field).collect())
        }
    }
}
