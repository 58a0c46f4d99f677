//! The JSON of Nomad's API: checked against the schema, and respelt as the schema spells it.

use std::collections::BTreeMap;

use base64::Engine;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::diagnostic::{ErrorKind, Fault, Result, Span, Warnings, shorten};
use crate::limits::{MAX_BYTES, MAX_JSON_DEPTH, MAX_VALUES, too_deep, too_large, too_many_values};
use crate::schema::{JOB, Kind, Shape};

pub(crate) fn parse(text: &str) -> Result<Value> {
    check_structure(text, |fault, start| fault.at(Span { start, end: start + 1 }))?;
    serde_json::from_str(text).map_err(|error| {
        let line: usize = text.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
        let start = line + error.column().saturating_sub(1);
        let message = error.to_string();
        let message = message.split(" at line ").next().unwrap_or_default();
        let help = match message {
            "trailing comma" => "remove the comma before this",
            "key must be a string" => "put keys in double quotes; JSON has no comments",
            "expected value" if text.get(start..).is_some_and(|rest| rest.starts_with(['#', '/'])) => {
                "JSON has no comments"
            }
            _ if error.is_eof() => "close every `{`, `[` and `\"`",
            _ => "look for a missing comma, colon or double quote at or just before this",
        };
        let fault = Fault::new(format!("invalid JSON: {message}")).kind(ErrorKind::Syntax);
        fault.at(Span { start, end: start + 1 }).help(help)
    })
}

/// Refuses a job that would be over a limit once it is in the `Job` wrapper.
pub(crate) fn check_limits(job: &str) -> Result<()> {
    let wrapped = format!("{{\"Job\":{job}}}");
    if wrapped.len() > MAX_BYTES {
        return Err(too_large("its JSON"));
    }
    check_structure(&wrapped, |fault, _| fault)
}

/// One pass over the text, before anything is built from it.
fn check_structure(text: &str, place: fn(Fault, usize) -> Fault) -> Result<()> {
    let (mut depth, mut values, mut quoted, mut escaped) = (0_usize, 0, false, false);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if quoted => escaped = true,
            b'"' => quoted = !quoted,
            _ if quoted => {}
            b'{' | b'[' => (depth, values) = (depth + 1, values + 1),
            b'}' | b']' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
        if depth > MAX_JSON_DEPTH {
            return Err(place(too_deep(MAX_JSON_DEPTH), at));
        }
        if values > MAX_VALUES {
            return Err(place(too_many_values(), at));
        }
    }
    Ok(())
}

/// The job in a document. Without `warnings`, what would be a warning is an error.
pub(crate) fn job(text: &str, mut document: Value, warnings: Option<&mut Warnings>) -> Result<Value> {
    let wrapped = document.as_object_mut().and_then(|fields| {
        let (_, job) =
            fields.iter_mut().find(|(key, job)| key.eq_ignore_ascii_case("Job") && !job.is_null())?;
        Some(job.take())
    });
    let mut checker = Checker { text, path: Vec::new(), warnings, unknown: 0, filled: 0 };
    checker.value(Kind::Block(&JOB), wrapped.unwrap_or(document))
}

struct Checker<'a> {
    text: &'a str,
    path: Vec<String>,
    warnings: Option<&'a mut Warnings>,
    unknown: usize,
    /// The unset fields that have been added, of which an empty object can gain two dozen.
    filled: usize,
}

impl Checker<'_> {
    fn value(&mut self, kind: Kind, value: Value) -> Result<Value> {
        let whole = value.as_number().and_then(serde_json::Number::as_i128);
        Ok(match (kind, value) {
            (Kind::Any, value)
            | (Kind::Str, value @ Value::String(_))
            | (Kind::Bool, value @ Value::Bool(_)) => value,
            (Kind::Int(min, max), value) if whole.is_some_and(|n| (min..=max).contains(&n)) => value,
            (Kind::Duration, value) if value.is_i64() => value,
            (Kind::Bytes, Value::String(text)) if base64::prelude::BASE64_STANDARD.decode(&text).is_ok() => {
                text.into()
            }
            // Go reads a null among strings or numbers as their zero.
            (Kind::Str, Value::Null) => "".into(),
            (Kind::Int(..), Value::Null) => 0.into(),
            (Kind::List(_), Value::Null) => Value::Array(Vec::new()),
            (Kind::List(item), Value::Array(items)) => self.items(*item, items)?,
            (Kind::Blocks(shape), Value::Array(items)) => self.items(Kind::Block(shape), items)?,
            (Kind::Map(item, _), Value::Object(entries)) => self.entries(*item, entries)?,
            (Kind::Keyed(shape), Value::Object(entries)) => self.entries(Kind::Block(shape), entries)?,
            (Kind::Block(shape), Value::Object(fields)) => self.fields(shape, fields)?,
            (kind, value) => return Err(self.mismatch(kind, &value)),
        })
    }

    fn child(&mut self, step: String, kind: Kind, value: Value) -> Result<Value> {
        self.path.push(step);
        let checked = self.value(kind, value);
        self.path.pop();
        checked
    }

    fn items(&mut self, kind: Kind, items: Vec<Value>) -> Result<Value> {
        items.into_iter().enumerate().map(|(index, item)| self.child(index.to_string(), kind, item)).collect()
    }

    fn entries(&mut self, kind: Kind, entries: Map<String, Value>) -> Result<Value> {
        entries.into_iter().map(|(key, value)| Ok((key.clone(), self.child(key, kind, value)?))).collect()
    }

    fn fields(&mut self, shape: &Shape, fields: Map<String, Value>) -> Result<Value> {
        let mut checked = Map::new();
        for (key, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
            match shape.json_fields().find(|field| field.json.eq_ignore_ascii_case(&key)) {
                Some(field) if checked.contains_key(field.json) => {
                    let fault = Fault::new(format!("`{}` is set twice, in different case", field.json));
                    return Err(fault.at(self.place_of(&key)).help("remove one of them"));
                }
                Some(field) => {
                    drop(checked.insert(field.json.to_owned(), self.child(key, field.kind, value)?))
                }
                None if is_empty(&value)
                    || shape.retired.iter().any(|old| old.eq_ignore_ascii_case(&key)) => {}
                None => self.unknown(shape, &key)?,
            }
        }
        for field in shape.json_fields() {
            if let Some(unset) = field.unset().filter(|_| !checked.contains_key(field.json)) {
                checked.insert(field.json.to_owned(), unset);
                self.filled += 1;
            }
        }
        if self.filled > MAX_VALUES {
            return Err(too_many_values());
        }
        Ok(checked.into())
    }

    fn unknown(&mut self, shape: &Shape, key: &str) -> Result<()> {
        self.unknown += 1;
        if self.unknown > Warnings::MAX + 1 {
            return Ok(());
        }
        let mut fault = Fault::new(format!("unknown field `{key}`"));
        // Locating the key takes a pass over the text for each level, so that is limited.
        if self.unknown * self.text.len() <= MAX_BYTES {
            fault = fault.at(self.place_of(key));
        }
        if let Some(field) = shape.hcl_field(key).filter(|field| !field.shorthand) {
            fault = fault.help(format!("in JSON this is `{}`", field.json));
        }
        let fault = fault.suggest(key, shape.json_fields().map(|field| field.json));
        match &mut self.warnings {
            Some(warnings) => warnings.push(fault.context("ignored")),
            None => return Err(fault),
        }
        Ok(())
    }

    fn place_of(&self, key: &str) -> Span {
        locate(self.text, &[self.path.as_slice(), &[key.to_owned()]].concat())
    }

    fn mismatch(&self, kind: Kind, value: &Value) -> Fault {
        let expected = match kind {
            Kind::Str => "a string".to_owned(),
            Kind::Bool => "true or false".to_owned(),
            Kind::Int(min, max) if max < i64::MAX.into() => format!("a whole number from {min} to {max}"),
            Kind::Int(0, _) => "a whole number that is not negative".to_owned(),
            Kind::Int(..) => "a whole number".to_owned(),
            Kind::Duration => "a whole number of nanoseconds".to_owned(),
            Kind::Bytes => "a base64 string".to_owned(),
            Kind::List(_) | Kind::Blocks(_) => "an array".to_owned(),
            Kind::Any | Kind::Map(..) | Kind::Block(_) | Kind::Keyed(_) => "an object".to_owned(),
        };
        let name =
            if self.path.is_empty() { "the job".to_owned() } else { format!("`{}`", self.path.join(".")) };
        let found = shorten(&value.to_string(), 40);
        let fault =
            Fault::new(format!("{name} must be {expected}, not {found}")).at(locate(self.text, &self.path));
        match (kind, value) {
            (Kind::Duration, Value::String(text)) => match crate::parse_duration(text) {
                Ok(nanoseconds) => fault.help(format!("write {nanoseconds}")),
                Err(_) => fault.help("one second is 1000000000"),
            },
            (Kind::Int(..) | Kind::Bool, Value::String(_)) => fault.help("remove the quotes"),
            (Kind::Str, Value::Number(_) | Value::Bool(_)) => fault.help(format!("write \"{found}\"")),
            (Kind::List(_) | Kind::Blocks(_), _) => fault.help("put it in `[` and `]`"),
            _ => fault,
        }
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(set) => !set,
        Value::Number(number) => number.as_i64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
    }
}

/// Where the value at a path from the job is written, or else its nearest ancestor.
pub(crate) fn locate(text: &str, path: &[String]) -> Span {
    let document = text.trim();
    let mut here = child(document, "Job").filter(|job| *job != "null").unwrap_or(document);
    for step in path {
        match child(here, step) {
            Some(next) => here = next,
            None => break,
        }
    }
    span_of(text, here)
}

/// The span of a slice of `text`.
pub(crate) fn span_of(text: &str, part: &str) -> Span {
    let start = part.as_ptr().addr().saturating_sub(text.as_ptr().addr());
    Span { start, end: start + part.len() }
}

fn child<'a>(parent: &'a str, step: &str) -> Option<&'a str> {
    if parent.starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(parent).ok()?;
        return items.get(step.parse::<usize>().ok()?).map(|item| item.get());
    }
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(parent).ok()?;
    let any_case = || fields.iter().find(|(key, _)| key.eq_ignore_ascii_case(step)).map(|(_, value)| value);
    fields.get(step).or_else(any_case).map(|value| value.get())
}
