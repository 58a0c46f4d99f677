//! Finds where each msgpack value ends, within limits, and decodes it.
//!
//! Nothing on the wire gives a message's length. And servers write bytes as strings that are not
//! UTF-8, and `nil` for any empty value, which no typed decoder takes as it comes.

use rmp::Marker;
use rmpv::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

const MAX_BYTES: usize = 32 << 20;
/// A value takes some 40 bytes in memory, and as little as one on the wire.
const MAX_VALUES: usize = 2 << 20;
const MAX_DEPTH: usize = 64;

/// One whole message that is within the limits, and has not been decoded yet.
pub struct Raw(Vec<u8>);

impl Raw {
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Error> {
        rmpv::ext::from_value(without_nils(self.value()?)).map_err(Error::malformed)
    }

    pub(crate) fn value(&self) -> Result<Value, Error> {
        rmpv::decode::read_value(&mut &*self.0).map_err(Error::malformed)
    }
}

/// The decoder keeps its position between calls, so a message is scanned once however it arrives.
#[derive(Default)]
pub struct Decoder {
    pub buffer: Vec<u8>,
    scanned: usize,
    values: usize,
    /// How many values each open array or map still lacks.
    open: Vec<usize>,
}

impl Decoder {
    /// Removes the first message from the buffer, if all of it is there.
    pub fn take<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        self.take_raw()?.map(|raw| raw.decode()).transpose()
    }

    pub(crate) fn take_raw(&mut self) -> Result<Option<Raw>, Error> {
        if !self.scan()? {
            return Ok(None);
        }
        let rest = self.buffer.split_off(self.scanned);
        (self.scanned, self.values) = (0, 0);
        Ok(Some(Raw(std::mem::replace(&mut self.buffer, rest))))
    }

    fn scan(&mut self) -> Result<bool, Error> {
        loop {
            let Some((bytes, members)) = self.buffer.get(self.scanned..).and_then(measure) else {
                return Ok(false);
            };
            if self.scanned.saturating_add(bytes) > MAX_BYTES {
                return Err(Error::TooLarge(MAX_BYTES, "bytes"));
            } else if self.values.saturating_add(members) > MAX_VALUES {
                return Err(Error::TooLarge(MAX_VALUES, "values"));
            } else if self.open.len() > MAX_DEPTH {
                return Err(Error::TooLarge(MAX_DEPTH, "levels"));
            } else if self.scanned + bytes > self.buffer.len() {
                return Ok(false);
            }
            self.scanned += bytes;
            self.values += members;
            if let Some(left) = self.open.last_mut() {
                *left -= 1;
            }
            self.open.push(members);
            while self.open.pop_if(|left| *left == 0).is_some() {}
            if self.open.is_empty() {
                return Ok(true);
            }
        }
    }
}

/// The bytes that a value takes apart from its members, and how many members follow.
fn measure(bytes: &[u8]) -> Option<(usize, usize)> {
    let (&marker, rest) = bytes.split_first()?;
    let number =
        |width: usize| Some(rest.get(..width)?.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte)));
    let blob = |width: usize, tag: usize| Some((number(width)?.saturating_add(1 + width + tag), 0));
    let list = |width: usize, each: usize| Some((1 + width, number(width)?.saturating_mul(each)));
    match Marker::from_u8(marker) {
        Marker::FixPos(_)
        | Marker::FixNeg(_)
        | Marker::Null
        | Marker::True
        | Marker::False
        | Marker::Reserved => Some((1, 0)),
        Marker::U8 | Marker::I8 => Some((2, 0)),
        Marker::U16 | Marker::I16 | Marker::FixExt1 => Some((3, 0)),
        Marker::FixExt2 => Some((4, 0)),
        Marker::U32 | Marker::I32 | Marker::F32 => Some((5, 0)),
        Marker::FixExt4 => Some((6, 0)),
        Marker::U64 | Marker::I64 | Marker::F64 => Some((9, 0)),
        Marker::FixExt8 => Some((10, 0)),
        Marker::FixExt16 => Some((18, 0)),
        Marker::FixStr(length) => Some((1 + usize::from(length), 0)),
        Marker::Str8 | Marker::Bin8 => blob(1, 0),
        Marker::Str16 | Marker::Bin16 => blob(2, 0),
        Marker::Str32 | Marker::Bin32 => blob(4, 0),
        Marker::Ext8 => blob(1, 1),
        Marker::Ext16 => blob(2, 1),
        Marker::Ext32 => blob(4, 1),
        Marker::FixArray(length) => Some((1, length.into())),
        Marker::Array16 => list(2, 1),
        Marker::Array32 => list(4, 1),
        Marker::FixMap(length) => Some((1, 2 * usize::from(length))),
        Marker::Map16 => list(2, 2),
        Marker::Map32 => list(4, 2),
    }
}

/// Makes `nil` the same as absent, except within `Meta`, where it asks for a key's removal.
fn without_nils(value: Value) -> Value {
    match value {
        Value::Array(items) => Value::Array(items.into_iter().map(without_nils).collect()),
        Value::Map(entries) => {
            let entries = entries.into_iter().filter(|(_, value)| !value.is_nil());
            let clean = |(key, value): (Value, Value)| match key.as_str() {
                Some("Meta") => (key, value),
                _ => (key, without_nils(value)),
            };
            Value::Map(entries.map(clean).collect())
        }
        other => other,
    }
}

pub fn encode(value: &impl Serialize, output: &mut Vec<u8>) -> Result<(), Error> {
    rmp_serde::encode::write_named(output, value).map_err(Error::malformed)
}

#[cfg(test)]
mod tests;
