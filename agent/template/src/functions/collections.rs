//! Lists and maps.

use std::collections::BTreeMap;

use gotmpl::Value;
use serde_json::Value as Json;

use super::{Answer, MEMBER, Table, as_list, as_text};
use crate::value::{from_json, list, map, text, to_json};

pub(super) fn add(table: &mut Table) {
    table.values("contains", |[item, within]| Ok(Value::Bool(contains(within, item))));
    table.values("in", |[within, item]| Ok(Value::Bool(contains(within, item))));
    type Holds = fn(usize, usize) -> bool;
    let quantifiers: [(&str, Holds); 4] = [
        ("containsAll", |found, all| found == all),
        ("containsAny", |found, _| found > 0),
        ("containsNone", |found, _| found == 0),
        ("containsNotAll", |found, all| found < all),
    ];
    for (name, holds) in quantifiers {
        table.values(name, move |[items, within]| {
            let items = as_list(items)?;
            Ok(Value::Bool(holds(items.iter().filter(|item| contains(within, item)).count(), items.len())))
        });
    }
    table.values("byTag", |[services]| {
        let mut tagged: BTreeMap<&str, Vec<Value>> = BTreeMap::new();
        for service in as_list(services)? {
            for tag in as_list(service.field("Tags").ok_or("takes services")?)? {
                tagged.entry(as_text(tag)?).or_default().push(service.clone());
            }
        }
        Ok(map(tagged.into_iter().map(|(tag, services)| (tag, list(services)))))
    });
    table.values("explode", |[pairs]| explode(as_list(pairs)?));
    table.values(MEMBER, |[name, receiver]| member(as_text(name)?, receiver));
}

fn contains(within: &Value, item: &Value) -> bool {
    match (within, item) {
        (Value::String(whole), Value::String(part)) => whole.contains(&**part),
        (Value::List(items), _) => items.iter().any(|other| to_json(other) == to_json(item)),
        _ => false,
    }
}

fn explode(pairs: &[Value]) -> Answer {
    let mut tree = serde_json::json!({});
    for pair in pairs {
        let (key, value) =
            pair.field("Key").zip(pair.field("Value")).ok_or("takes what `tree` or `ls` gives")?;
        let mut place = &mut tree;
        for step in as_text(key)?.split('/') {
            place = place
                .as_object_mut()
                .ok_or("met a key that is also a folder")?
                .entry(step)
                .or_insert(Json::Object(Default::default()));
        }
        *place = to_json(value);
    }
    Ok(from_json(&tree))
}

/// A field if there is one, and otherwise the method of a variable or of its item.
fn member(name: &str, receiver: &Value) -> Answer {
    match (name, receiver) {
        _ if let Some(field) = receiver.field(name) => Ok(field.clone()),
        ("Keys", Value::Map(items)) => Ok(list(items.keys().map(text))),
        ("Values", Value::Map(items)) => Ok(list(items.values().cloned())),
        ("Tuples", Value::Map(items)) => {
            Ok(list(items.iter().map(|(key, value)| map([("K", text(key)), ("V", value.clone())]))))
        }
        ("Value", Value::String(_)) => Ok(receiver.clone()),
        _ => Ok(Value::Nil),
    }
}
