//! The answers that a rendering is given, and its record of what it has asked for.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use serde_json::Value as Json;

use super::Table;
use super::encodings::decode_standard;
use crate::fault::Result;
use crate::value::{TEXT_LIST, TEXT_MAP, Value, key, nil_list, nil_map, text, typed_list, typed_map};
use crate::{Outcome, Query};

#[derive(Default)]
pub struct Lookups {
    answers: BTreeMap<Query, Json>,
    used: RefCell<BTreeSet<Query>>,
    /// The first answer that was missing.
    lacking: RefCell<Option<Outcome>>,
}

impl Lookups {
    pub fn new(answers: Vec<(Query, Json)>) -> Self {
        Self { answers: answers.into_iter().collect(), ..Self::default() }
    }

    pub fn finish(&self) -> (Vec<Query>, Option<Outcome>) {
        (self.used.take().into_iter().collect(), self.lacking.take())
    }

    /// An answer that has not come yet is null, so that one pass finds as much as it can of what a template looks up.
    pub(super) fn get(&self, query: Query) -> &Json {
        let answer = self.answers.get(&query);
        if answer.is_none() {
            self.lacking.borrow_mut().get_or_insert_with(|| Outcome::Unanswered(query.clone()));
        }
        self.used.borrow_mut().insert(query);
        answer.unwrap_or(&Json::Null)
    }

    /// Looks up a value that must exist.
    pub(super) fn need(&self, query: Query) -> &Json {
        let answer = self.get(query.clone());
        if answer.is_null() {
            self.wait_for(query);
        }
        answer
    }

    /// Makes the template wait until the answer changes.
    pub(super) fn wait_for(&self, query: Query) {
        self.lacking.borrow_mut().get_or_insert(Outcome::Absent(query));
    }
}

pub(super) fn add(table: &mut Table, lookups: &Rc<Lookups>) {
    let lookups = Rc::clone(lookups);
    table.add("file", move |path: String| match path.trim() {
        "" => Ok(Vec::new()),
        path => bytes(lookups.need(Query::File { path: path.into() })),
    });
}

pub(super) fn items(list: &Json) -> impl Iterator<Item = &Json> {
    list.as_array().into_iter().flatten()
}

pub(super) fn string(json: &Json) -> Value {
    text(json.as_str().unwrap_or_default())
}

pub(super) fn bytes(base64: &Json) -> Result<Vec<u8>> {
    decode_standard(base64.as_str().unwrap_or_default().as_bytes())
}

pub(super) fn int(json: &Json) -> Value {
    Value::Int(json.as_i64().unwrap_or_default())
}

pub(super) fn uint(json: &Json) -> Value {
    Value::Uint(json.as_u64().unwrap_or_default())
}

pub(super) fn string_map(json: &Json) -> Value {
    match json.as_object() {
        Some(entries) => {
            typed_map(TEXT_MAP, text(""), entries.iter().map(|(name, value)| (key(name), string(value))))
        }
        None => nil_map(TEXT_MAP, text("")),
    }
}

pub(super) fn string_list(json: &Json) -> Value {
    if json.is_null() { nil_list(TEXT_LIST) } else { typed_list(TEXT_LIST, items(json).map(string)) }
}

pub(super) fn sorted_tags(json: &Json) -> Value {
    let mut tags: Vec<_> = items(json).filter_map(Json::as_str).collect();
    tags.sort_unstable();
    typed_list("dependency.ServiceTags", tags.into_iter().map(text))
}

/// Splits off the suffix that `mark` introduces.
pub(super) fn suffix(text: &str, mark: char) -> (&str, Option<&str>) {
    text.split_once(mark).map_or((text, None), |(before, after)| (before, Some(after)))
}

/// Splits `tag.name`.
pub(super) fn tag_and_name(text: &str) -> Result<(Option<&str>, &str)> {
    let (tag, name) = text.rsplit_once('.').map_or((None, text), |(tag, name)| (Some(tag), name));
    let is_name =
        !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '-' || it == '_');
    if is_name { Ok((tag, name)) } else { Err("was given what is not a service's name".into()) }
}
