//! Typed access to a block, with Nomad's rules for merging.
//!
//! A block holds the entries of all its occurrences, in the order read. Reading a setting takes its
//! entries out, so whatever remains at the end was not honoured and must be reported.

use std::collections::BTreeMap;
use std::time::Duration;

use taskward_model::duration;

use crate::error::Warnings;
use crate::syntax::{Entry, Value};
use crate::{Error, Location};

/// A value with the full name and the location of the setting that gave it.
pub struct Setting<T> {
    pub name: String,
    pub place: Location,
    pub value: T,
}

pub struct Block {
    /// The block's full name and a dot; empty at the top level.
    prefix: String,
    entries: Vec<Entry>,
    /// Every key asked for, to suggest one for a misspelling.
    asked: Vec<&'static str>,
}

impl<T> Setting<T> {
    pub fn invalid(&self, problem: impl Into<String>) -> Error {
        Error::Invalid { place: self.place.clone(), setting: self.name.clone(), problem: problem.into() }
    }

    pub fn refused(&self, reason: impl Into<String>) -> Error {
        Error::Refused { place: self.place.clone(), setting: self.name.clone(), reason: reason.into() }
    }

    pub fn warn(&self, warnings: &mut Warnings, text: &str) {
        warnings.add(&self.place, &self.name, text);
    }

    fn convert<U>(self, problem: &str, convert: impl FnOnce(T) -> Option<U>) -> Result<Setting<U>, Error> {
        let Self { name, place, value } = self;
        match convert(value) {
            Some(value) => Ok(Setting { name, place, value }),
            None => Err(Error::Invalid { place, setting: name, problem: problem.into() }),
        }
    }
}

impl Setting<Value> {
    pub fn text(self) -> Result<Setting<String>, Error> {
        self.convert("must be a single value, not a list or a block", scalar)
    }

    fn list(self) -> Result<Setting<Vec<String>>, Error> {
        self.convert("must be a list of strings, such as [\"a\", \"b\"]", |value| match value {
            Value::List(items) => items.into_iter().map(scalar).collect(),
            _ => None,
        })
    }

    /// JSON may write a block as a list of objects.
    fn bodies(self) -> Result<Setting<Vec<Vec<Entry>>>, Error> {
        let body = |value| match value {
            Value::Object(entries) => Some(entries),
            _ => None,
        };
        self.convert("must be a block, in `{ }`", |value| match value {
            Value::List(items) => items.into_iter().map(body).collect(),
            other => Some(vec![body(other)?]),
        })
    }
}

fn json(value: Value) -> serde_json::Value {
    match value {
        Value::Scalar(text) => text.into(),
        Value::List(items) => items.into_iter().map(json).collect(),
        Value::Object(entries) => {
            let mut named = BTreeMap::<String, Vec<serde_json::Value>>::new();
            entries.into_iter().for_each(|entry| named.entry(entry.key).or_default().push(json(entry.value)));
            let member = |(key, mut all): (String, Vec<serde_json::Value>)| {
                let are_blocks = all.len() > 1 && all.iter().all(serde_json::Value::is_object);
                (key, if are_blocks { all.into() } else { all.pop().unwrap_or_default() })
            };
            named.into_iter().map(member).collect()
        }
    }
}

fn scalar(value: Value) -> Option<String> {
    match value {
        Value::Scalar(text) => Some(text),
        _ => None,
    }
}

fn boolean(text: String) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "1" => Some(true),
        "false" | "f" | "0" => Some(false),
        _ => None,
    }
}

/// HCL 1 reads `0x` as hexadecimal and a leading zero as octal.
fn integer<T: TryFrom<u64>>(text: String) -> Option<T> {
    let number = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => u64::from_str_radix(&text, if text.starts_with('0') { 8 } else { 10 }),
    };
    number.ok()?.try_into().ok()
}

fn percentage(text: String) -> Option<f64> {
    text.parse().ok().filter(|number| (0.0..=100.0).contains(number))
}

impl Block {
    pub fn root(entries: Vec<Entry>) -> Self {
        Self { prefix: String::new(), entries, asked: Vec::new() }
    }

    pub fn named(name: &str, entries: Vec<Entry>) -> Self {
        Self { prefix: format!("{name}."), entries, asked: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    fn setting(&self, entry: Entry) -> Setting<Value> {
        Setting { name: format!("{}{}", self.prefix, entry.key), place: entry.place, value: entry.value }
    }

    /// Every occurrence of a key. HCL 1 matches names in any case.
    fn take(&mut self, key: &'static str) -> Vec<Setting<Value>> {
        self.asked.push(key);
        let taken: Vec<Entry> =
            self.entries.extract_if(.., |entry| entry.key.eq_ignore_ascii_case(key)).collect();
        taken.into_iter().map(|entry| self.setting(entry)).collect()
    }

    /// Every occurrence, empty ones too.
    pub fn texts(&mut self, key: &'static str) -> Result<Vec<Setting<String>>, Error> {
        self.take(key).into_iter().map(Setting::text).collect()
    }

    /// The last occurrence that is not empty: Nomad cannot tell an empty value from an absent one.
    pub fn text(&mut self, key: &'static str) -> Result<Option<Setting<String>>, Error> {
        Ok(self.texts(key)?.into_iter().rfind(|setting| !setting.value.is_empty()))
    }

    pub fn string(&mut self, key: &'static str) -> Result<Option<String>, Error> {
        Ok(self.text(key)?.map(|setting| setting.value))
    }

    fn converted<T>(
        &mut self,
        key: &'static str,
        problem: &str,
        convert: fn(String) -> Option<T>,
    ) -> Result<Vec<Setting<T>>, Error> {
        self.texts(key)?.into_iter().map(|setting| setting.convert(problem, convert)).collect()
    }

    fn booleans(&mut self, key: &'static str) -> Result<Vec<Setting<bool>>, Error> {
        self.converted(key, "must be true or false", boolean)
    }

    pub fn last_boolean(&mut self, key: &'static str) -> Result<Option<Setting<bool>>, Error> {
        Ok(self.booleans(key)?.pop())
    }

    pub fn boolean(&mut self, key: &'static str) -> Result<Option<bool>, Error> {
        Ok(self.last_boolean(key)?.map(|setting| setting.value))
    }

    /// The first `true`. Nomad lets no later file turn such a switch off again.
    pub fn switched_on(&mut self, key: &'static str) -> Result<Option<Setting<bool>>, Error> {
        Ok(self.booleans(key)?.into_iter().find(|setting| setting.value))
    }

    /// The last occurrence that is not zero.
    pub fn port(&mut self, key: &'static str) -> Result<Option<Setting<u16>>, Error> {
        let ports =
            self.converted(key, "must be a port number, a whole one from 1 to 65535", integer::<u16>)?;
        Ok(ports.into_iter().rfind(|setting| setting.value != 0))
    }

    /// The last occurrence that is not zero.
    pub fn count(&mut self, key: &'static str) -> Result<Option<u32>, Error> {
        Ok(self.numbers(key)?.into_iter().rfind(|count| *count != 0))
    }

    /// The last occurrence, where zero has a meaning.
    pub fn number(&mut self, key: &'static str) -> Result<Option<u32>, Error> {
        Ok(self.numbers(key)?.pop())
    }

    fn numbers(&mut self, key: &'static str) -> Result<Vec<u32>, Error> {
        let numbers = self.converted(key, "must be a whole number, from 0 to 4294967295", integer)?;
        Ok(numbers.into_iter().map(|setting| setting.value).collect())
    }

    /// The last occurrence that is not zero.
    pub fn percentage(&mut self, key: &'static str) -> Result<Option<f64>, Error> {
        let numbers = self.converted(key, "must be a percentage, from 0 to 100", percentage)?;
        Ok(numbers.into_iter().map(|setting| setting.value).rfind(|number| *number != 0.0))
    }

    /// The last occurrence that is not zero.
    pub fn period(&mut self, key: &'static str) -> Result<Option<Duration>, Error> {
        let parse =
            |text: String| if text.is_empty() { Some(Duration::ZERO) } else { duration::parse(&text) };
        let periods = self.converted(key, NOT_A_DURATION, parse)?;
        Ok(periods.into_iter().map(|setting| setting.value).rfind(|period| !period.is_zero()))
    }

    pub fn duration(&mut self, key: &'static str) -> Result<Option<Duration>, Error> {
        let Some(setting) = self.text(key)? else { return Ok(None) };
        Ok(Some(setting.convert(NOT_A_DURATION, |text| duration::parse(&text))?.value))
    }

    pub fn lists(&mut self, key: &'static str) -> Result<Vec<Setting<Vec<String>>>, Error> {
        self.take(key).into_iter().map(Setting::list).collect()
    }

    /// The last occurrence.
    pub fn list(&mut self, key: &'static str) -> Result<Option<Setting<Vec<String>>>, Error> {
        Ok(self.lists(key)?.pop())
    }

    /// A block of names and values, in which a later value replaces an earlier.
    pub fn pairs(&mut self, key: &'static str) -> Result<BTreeMap<String, String>, Error> {
        self.block(key)?.into_pairs().map(|(key, setting)| Ok((key, setting.text()?.value))).collect()
    }

    /// Each occurrence of a block by itself.
    pub fn blocks(&mut self, key: &'static str) -> Result<Vec<Setting<Block>>, Error> {
        let mut blocks = Vec::new();
        for setting in self.take(key) {
            let Setting { name, place, value } = setting.bodies()?;
            for body in value {
                blocks.push(Setting {
                    name: name.clone(),
                    place: place.clone(),
                    value: Self::named(&name, body),
                });
            }
        }
        Ok(blocks)
    }

    /// All occurrences of a block as one, which is empty if there are none.
    pub fn block(&mut self, key: &'static str) -> Result<Block, Error> {
        let entries = self.blocks(key)?.into_iter().flat_map(|block| block.value.entries).collect();
        Ok(Self::named(&format!("{}{key}", self.prefix), entries))
    }

    /// Each `key "label" { }`, with its label.
    pub fn labelled(&mut self, key: &'static str) -> Result<Vec<(String, Setting<Block>)>, Error> {
        let mut blocks = Vec::new();
        for (label, setting) in self.block(key)?.into_pairs() {
            if matches!(setting.value, Value::Scalar(_)) {
                return Err(
                    setting.invalid(format!("is in a block with no name; write `{key} \"NAME\" {{ }}`"))
                );
            }
            let Setting { name, place, value } = setting.bodies()?;
            let value = Self::named(&name, value.into_iter().flatten().collect());
            blocks.push((label, Setting { name, place, value }));
        }
        Ok(blocks)
    }

    pub fn into_pairs(mut self) -> impl Iterator<Item = (String, Setting<Value>)> {
        let entries = std::mem::take(&mut self.entries);
        entries.into_iter().map(move |entry| (entry.key.clone(), self.setting(entry)))
    }

    /// The whole block, in the shape that HCL's JSON form has. A name that is repeated becomes a list.
    pub fn into_json(self) -> serde_json::Value {
        json(Value::Object(self.entries))
    }

    /// Drops settings that would change nothing here: those of servers, and those that ask for what we always do.
    pub fn pass_over(&mut self, keys: &[&'static str]) {
        keys.iter().for_each(|key| drop(self.take(key)));
    }

    /// Adds the entries of a later occurrence.
    pub fn merge(&mut self, later: Self) {
        self.entries.extend(later.entries);
    }

    /// Warns of everything left. `lacking` lists the keys that Nomad has here and we do not.
    pub fn finish(mut self, lacking: &[&'static str], warnings: &mut Warnings) {
        self.warn_lacking(lacking, warnings);
        let known = std::mem::take(&mut self.asked);
        for (key, setting) in self.into_pairs() {
            let hint =
                suggest(&key, &known).map(|key| format!("; did you mean `{key}`?")).unwrap_or_default();
            setting.warn(warnings, &format!("is not a known setting and has no effect{hint}"));
        }
    }

    /// As [`Block::finish`], for a block where a misspelling could leave a guard off.
    pub fn finish_strictly(mut self, lacking: &[&'static str], warnings: &mut Warnings) -> Result<(), Error> {
        self.warn_lacking(lacking, warnings);
        let known = std::mem::take(&mut self.asked);
        let Some((key, setting)) = self.into_pairs().next() else { return Ok(()) };
        Err(setting.invalid(match suggest(&key, &known) {
            Some(key) => format!("is not a known setting; did you mean `{key}`?"),
            None => format!("is not a known setting; this block takes {}", known.join(", ")),
        }))
    }

    /// Warns of everything left, in a block of which we honour too little to tell keys apart.
    pub fn finish_lacking(self, warnings: &mut Warnings) {
        self.into_pairs().for_each(|(_, setting)| setting.warn(warnings, LACKING));
    }

    fn warn_lacking(&mut self, lacking: &[&'static str], warnings: &mut Warnings) {
        for key in lacking {
            self.take(key).iter().for_each(|setting| setting.warn(warnings, LACKING));
        }
    }
}

const NOT_A_DURATION: &str = "must be a duration with a unit, such as \"30s\" or \"1h30m\"";

pub const LACKING: &str = "is not supported and has no effect";

fn suggest(key: &str, known: &[&'static str]) -> Option<&'static str> {
    let key = key.to_ascii_lowercase();
    // Allow one typo in every three characters, and three at most.
    let allowed = (key.len() / 3).clamp(1, 3);
    known
        .iter()
        .filter(|name| name.len().abs_diff(key.len()) <= allowed)
        .map(|name| (strsim::osa_distance(&key, name), *name))
        .min()
        .and_then(|(distance, name)| (distance <= allowed).then_some(name))
}
