//! Values whose form on the wire is Go's, and not msgpack's own.

use rmpv::Value;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Error;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bytes(pub Vec<u8>);

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(Self(text.into_bytes())),
            Value::Binary(bytes) => Ok(Self(bytes)),
            _ => Err(D::Error::custom("expected bytes")),
        }
    }
}

/// Unix nanoseconds, written as Go's `time.Time`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Time(pub i64);

const NANOS: i64 = 1_000_000_000;
/// In seconds since the year 1.
const UNIX_EPOCH: i64 = 62_135_596_800;

impl Time {
    /// The RFC 3339 form of bytes that are a time. No text starts as they do.
    pub(crate) fn text_of(bytes: &[u8]) -> Option<String> {
        let [1, seconds @ .., a, b, c, d, _, _] = bytes else { return None };
        let seconds = i64::from_be_bytes(seconds.try_into().ok()?).checked_sub(UNIX_EPOCH)?;
        Some(jiff::Timestamp::new(seconds, i32::from_be_bytes([*a, *b, *c, *d])).ok()?.to_string())
    }

    /// A version, seconds since the year 1, nanoseconds, and the zone offset that means UTC.
    fn to_bytes(self) -> Vec<u8> {
        let (seconds, nanos) = (self.0.div_euclid(NANOS) + UNIX_EPOCH, self.0.rem_euclid(NANOS) as u32);
        [&[1][..], &seconds.to_be_bytes(), &nanos.to_be_bytes(), &[0xff, 0xff]].concat()
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.to_bytes())
    }
}

/// A job, as the JSON that it was submitted in, with the servers' defaults filled in.
#[derive(Clone, Debug, Default)]
pub struct Document {
    pub json: serde_json::Value,
    /// The dispatch payload, compressed with Snappy.
    payload: Vec<u8>,
}

impl Document {
    /// What a dispatched job was given.
    pub fn payload(&self) -> Result<Vec<u8>, Error> {
        decompress(&self.payload)
    }
}

pub(crate) fn decompress(payload: &[u8]) -> Result<Vec<u8>, Error> {
    // This is far more than the servers accept.
    const MAX_BYTES: usize = 1 << 20;
    match snap::raw::decompress_len(payload).map_err(Error::malformed)? {
        0 => Ok(Vec::new()),
        1..=MAX_BYTES => snap::raw::Decoder::new().decompress_vec(payload).map_err(Error::malformed),
        _ => Err(Error::TooLarge(MAX_BYTES, "bytes")),
    }
}

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        Ok(Self { payload: value["Payload"].as_slice().unwrap_or_default().into(), json: to_json(value) })
    }
}

pub(crate) fn to_json(value: Value) -> serde_json::Value {
    let text = |value: &Value| String::from_utf8_lossy(value.as_slice().unwrap_or_default()).into_owned();
    match value {
        Value::Nil | Value::Ext(..) => serde_json::Value::Null,
        Value::Boolean(flag) => flag.into(),
        Value::Integer(number) => number.as_i64().map_or_else(|| number.as_u64().into(), Into::into),
        // Numbers in a driver's config pass through JSON, where 1 and 1.0 are the same.
        Value::F32(_) | Value::F64(_) => match value.as_f64() {
            Some(number) if number as i64 as f64 == number => (number as i64).into(),
            other => other.into(),
        },
        Value::String(_) | Value::Binary(_) => text(&value).into(),
        Value::Array(items) => items.into_iter().map(to_json).collect(),
        Value::Map(entries) => entries.into_iter().map(|(key, value)| (text(&key), to_json(value))).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_counts_from_the_year_1() {
        assert_eq!(Time(1_000_000_002).to_bytes(), [1, 0, 0, 0, 14, 119, 145, 247, 1, 0, 0, 0, 2, 255, 255]);
        assert_eq!(Time::text_of(&Time(1_500_000_000).to_bytes()).unwrap(), "1970-01-01T00:00:01.5Z");
        assert_eq!(Time::text_of(b"\x01fourteen bytes"), None);
    }

    #[test]
    fn a_payload_that_claims_to_be_huge_is_refused() {
        let document = Document { payload: vec![0xff, 0xff, 0xff, 0x7f, 0], ..Document::default() };
        assert!(matches!(document.payload(), Err(Error::TooLarge(..))));
    }
}
