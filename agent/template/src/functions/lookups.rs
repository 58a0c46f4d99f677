//! The functions that ask Consul, Nomad and Vault.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gotmpl::Value;
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

use super::{Answer, Table, as_text};
use crate::value::{from_json, list, text};
use crate::{Outcome, Query};

pub struct Lookups {
    answers: BTreeMap<Query, Json>,
    /// The queries that were made, and the first answer that was missing.
    trace: Mutex<(BTreeSet<Query>, Option<Outcome>)>,
}

impl Lookups {
    pub fn new(answers: Vec<(Query, Json)>) -> Self {
        Self { answers: answers.into_iter().collect(), trace: Mutex::default() }
    }

    pub fn finish(&self) -> (Vec<Query>, Option<Outcome>) {
        let (used, lacking) = std::mem::take(&mut *self.trace());
        (used.into_iter().collect(), lacking)
    }

    fn trace(&self) -> MutexGuard<'_, (BTreeSet<Query>, Option<Outcome>)> {
        self.trace.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn get(&self, query: Query) -> &Json {
        let (answer, (used, lacking)) = (self.answers.get(&query), &mut *self.trace());
        if answer.is_none() {
            lacking.get_or_insert_with(|| Outcome::Unanswered(query.clone()));
        }
        used.insert(query);
        answer.unwrap_or(&Json::Null)
    }

    /// Looks up a value that must exist. The template waits until it does.
    fn need(&self, query: Query) -> Value {
        let answer = self.get(query.clone());
        if answer.is_null() {
            self.trace().1.get_or_insert(Outcome::Absent(query));
        }
        from_json(answer)
    }

    fn items(&self, query: Query) -> impl Iterator<Item = &Json> {
        self.get(query).as_array().into_iter().flatten()
    }
}

pub(super) fn add(table: &mut Table, lookups: &Arc<Lookups>) {
    let mut add = |name, function: fn(&Lookups, &[&str]) -> Answer| {
        let lookups = Arc::clone(lookups);
        table.variadic(name, move |args| {
            // Only `nomadService` takes a number.
            let count =
                |arg: &Value| if let Value::Int(count) = arg { Some(count.to_string()) } else { None };
            let texts = args.iter().map(|arg| count(arg).map_or_else(|| as_text(arg).map(str::to_owned), Ok));
            let texts = texts.collect::<Result<Vec<_>, _>>()?;
            function(&lookups, &texts.iter().map(String::as_str).collect::<Vec<_>>())
        });
    };
    add("key", |lookups, args| Ok(if one(args)?.is_empty() { text("") } else { lookups.need(key(args[0])) }));
    add("keyExists", |lookups, args| Ok(Value::Bool(!lookups.get(key(one(args)?)).is_null())));
    add("keyOrDefault", |lookups, args| match args {
        ["", default] => Ok(text(default)),
        [path, default] => {
            Ok(text(lookups.get(key(path)).as_str().filter(|text| !text.is_empty()).unwrap_or(default)))
        }
        _ => Err("takes a path and a default"),
    });
    add("tree", |lookups, args| Ok(pairs(lookups, one(args)?, |key| !key.ends_with('/'))));
    add("ls", |lookups, args| Ok(pairs(lookups, one(args)?, |key| !key.contains('/'))));
    add("service", |lookups, args| service(lookups, &args.join("|")));
    add("services", |lookups, args| {
        let (_, datacenter) = qualified(args.first().unwrap_or(&""));
        Ok(list(lookups.items(Query::Services { datacenter }).map(from_json)))
    });
    add("nomadService", nomad_service);
    add("nomadServices", |lookups, _| Ok(list(lookups.items(Query::NomadServices).map(from_json))));
    add("nomadVar", |lookups, args| Ok(lookups.need(variable(one(args)?))));
    add("nomadVarExists", |lookups, args| Ok(Value::Bool(!lookups.get(variable(one(args)?)).is_null())));
    add("nomadVarList", |lookups, args| {
        let (prefix, namespace) = qualified(args.first().unwrap_or(&""));
        Ok(list(lookups.items(Query::Variables { prefix, namespace }).map(from_json)))
    });
    add("secret", |lookups, args| {
        let (path, rest) = args.split_first().ok_or("takes a path")?;
        let pair =
            |pair: &&str| pair.split_once('=').map(|(key, value)| (key.trim().into(), value.trim().into()));
        let input = rest
            .iter()
            .filter(|pair| !pair.is_empty())
            .map(pair)
            .collect::<Option<_>>()
            .ok_or("takes `key=value` after its path")?;
        Ok(lookups.need(Query::Secret { path: path.trim_matches('/').into(), input }))
    });
}

fn one<'a>(args: &[&'a str]) -> Result<&'a str, &'static str> {
    if let [only] = args { Ok(only) } else { Err("takes one argument") }
}

/// Splits `path@qualifier`, where the qualifier is a datacenter or a namespace.
fn qualified(text: &str) -> (String, Option<String>) {
    let (path, place) = text.split_once('@').map_or((text, None), |(path, place)| (path, Some(place.into())));
    (path.trim_start_matches('/').into(), place)
}

fn key(text: &str) -> Query {
    let (path, datacenter) = qualified(text);
    Query::Key { path, datacenter }
}

fn variable(text: &str) -> Query {
    let (path, namespace) = qualified(text);
    Query::Variable { path: path.trim_end_matches('/').into(), namespace }
}

fn pairs(lookups: &Lookups, text: &str, keeps: fn(&str) -> bool) -> Value {
    let (prefix, datacenter) = qualified(text);
    let found =
        lookups.get(Query::Tree { prefix: prefix.clone(), datacenter }).as_object().into_iter().flatten();
    list(found.filter_map(|(path, value)| {
        let key = path.strip_prefix(&prefix)?.trim_start_matches('/');
        (!key.is_empty() && keeps(key)).then(|| from_json(&json!({"Path": path, "Key": key, "Value": value})))
    }))
}

/// Splits `tag.name`, and gives the test for that tag.
fn tagged(text: &str) -> (String, impl Fn(&&Json) -> bool) {
    let (tag, name) = text.rsplit_once('.').map_or((None, text), |(tag, name)| (Some(Json::from(tag)), name));
    let has_tag = move |service: &&Json| {
        tag.as_ref().is_none_or(|tag| service["Tags"].as_array().is_some_and(|tags| tags.contains(tag)))
    };
    (name.into(), has_tag)
}

/// `tag.name@datacenter|status,status`
fn service(lookups: &Lookups, text: &str) -> Answer {
    let (text, statuses) = text.split_once('|').unwrap_or((text, "passing"));
    let statuses: Vec<&str> = statuses.split(',').map(str::trim).collect();
    if text.contains(['~', '?']) {
        return Err("does not support `~near` or `?` here");
    } else if statuses
        .iter()
        .any(|status| !["any", "passing", "warning", "critical", "maintenance"].contains(status))
    {
        return Err("was given an unknown status");
    } else if text.is_empty() {
        return Ok(list([]));
    }
    let (text, datacenter) = qualified(text);
    let (name, has_tag) = tagged(&text);
    let is_wanted =
        |service: &&Json| statuses.iter().any(|&status| status == "any" || service["Status"] == status);
    Ok(list(
        lookups.items(Query::Service { name, datacenter }).filter(has_tag).filter(is_wanted).map(from_json),
    ))
}

/// With a count and a key, it chooses so that each key keeps its instances as others come and go.
fn nomad_service(lookups: &Lookups, args: &[&str]) -> Answer {
    let (choice, text) = match args {
        [text] => (None, text),
        [count, key, text] => (Some((count.parse().or(Err("takes a count first"))?, key)), text),
        _ => return Err("takes a name, or a count, a key and a name"),
    };
    let (name, has_tag) = tagged(text);
    let mut found: Vec<_> = lookups.items(Query::NomadService { name }).filter(has_tag).collect();
    if let Some((count, key)) = choice {
        found.sort_by_cached_key(|service| Sha256::digest(format!("{key}{}", service["ID"])).to_vec());
        found.truncate(count);
    }
    Ok(list(found.into_iter().map(from_json)))
}
