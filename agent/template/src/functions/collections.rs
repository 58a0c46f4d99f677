//! consul-template's functions on lists and maps.

use std::collections::BTreeMap;
use std::rc::Rc;

use bstr::ByteSlice;

use super::Table;
use crate::arguments::Argument;
use crate::fault::{Fault, Result};
use crate::go::fmt;
use crate::value::{
    ANY_LIST, Key, Map, Struct, Text, Value, key, map, nil_list, nil_map, text, typed_list, typed_map,
};

pub(super) fn add(table: &mut Table) {
    table.add("contains", |item: Value, within: Value| contains(&within, &item));
    table.add("in", |within: Value, item: Value| contains(&within, &item));
    type Holds = fn(usize, usize) -> bool;
    let quantifiers: [(&str, Holds); 4] = [
        ("containsAll", |found, all| found == all),
        ("containsAny", |found, _| found > 0),
        ("containsNone", |found, _| found == 0),
        ("containsNotAll", |found, all| found < all),
    ];
    for (name, holds) in quantifiers {
        table.add(name, move |items: Vec<Value>, within: Value| {
            holds(items.iter().filter(|item| contains(&within, item)).count(), items.len())
        });
    }

    table.add("byTag", |services: Vec<Value>| {
        group("map[string][]interface {}", ANY_LIST, services, |it| {
            Ok(field::<Vec<Text>>(it, "Tags")?.into_iter().map(Key::Text).collect())
        })
    });
    table.add("byPort", |services: Vec<Value>| {
        group("map[int][]interface {}", ANY_LIST, services, |it| Ok(vec![Key::Int(field(it, "Port")?)]))
    });
    table.add("byMeta", |names: String, services: Vec<Value>| {
        let name_of = |service: &Value| {
            names.split(',').map(|name| meta_part(service, name)).collect::<Result<Vec<_>>>()
        };
        group("map[string][]*dependency.HealthService", "[]*dependency.HealthService", services, |it| {
            Ok(vec![key(name_of(it)?.join("_"))])
        })
    });
    table.add("byKey", |pairs: Vec<Value>| by_key(&pairs));

    table.add("explode", |pairs: Vec<Value>| {
        explode(pairs.iter().map(|pair| Ok((field(pair, "Key")?, field(pair, "Value")?))))
    });
    table.add("explodeMap", |flat: Rc<Map>| {
        explode(flat.pairs().into_iter().map(|(name, value)| Ok((Text::read(name.into())?, value))))
    });
    table.add("mergeMap", |to: Rc<Map>, from: Rc<Map>| merge(to, &from, false));
    table.add("mergeMapWithOverride", |to: Rc<Map>, from: Rc<Map>| merge(to, &from, true));
}

fn field<T: Argument>(item: &Value, name: &str) -> Result<T> {
    T::read(
        item.field(name)
            .ok_or_else(|| format!("takes what has a `{name}`, and was given {}", item.type_name()))?
            .clone(),
    )
}

/// Only strings and numbers are found, and only by values of their own kind.
fn contains(within: &Value, item: &Value) -> bool {
    match (within, item) {
        (Value::Text(whole), Value::Text(part)) => whole.contains_str(&**part),
        (Value::List(list), Value::Text(_) | Value::Digits(_) | Value::Int(_) | Value::Float(_)) => {
            list.items.contains(item)
        }
        _ => false,
    }
}

fn group(
    map_type: &'static str,
    list_type: &'static str,
    items: Vec<Value>,
    keys: impl Fn(&Value) -> Result<Vec<Key>>,
) -> Result {
    let mut groups: BTreeMap<Key, Vec<Value>> = BTreeMap::new();
    for item in items {
        keys(&item)?.into_iter().for_each(|key| groups.entry(key).or_default().push(item.clone()));
    }
    Ok(typed_map(
        map_type,
        nil_list(list_type),
        groups.into_iter().map(|(key, items)| (key, typed_list(list_type, items))),
    ))
}

/// A name that ends in `|int` is of a number, which is padded so that it sorts.
fn meta_part(service: &Value, name: &str) -> Result<String> {
    let (meta, number) = (field::<Rc<Map>>(service, "ServiceMeta")?, name.strip_suffix("|int"));
    let value = meta
        .get(&key(number.unwrap_or(name)))
        .filter(Value::is_true)
        .map(|it| fmt::plain(&it).to_str_lossy().into_owned());
    let part = match number {
        Some(_) => format!(
            "{:05}",
            value
                .map_or(Ok(0), |digits| digits.parse::<i64>())
                .or(Err("met a value that is not a number"))?
        ),
        None => value.unwrap_or_else(|| format!("_no_{name}_")),
    };
    Ok(part.replace(|it: char| !it.is_ascii_alphanumeric() && it != '-', "_"))
}

fn by_key(pairs: &[Value]) -> Result {
    const FOLDER: &str = "map[string]*dependency.KeyPair";
    let mut folders: BTreeMap<Key, Vec<(Key, Value)>> = BTreeMap::new();
    for pair in pairs {
        let path: Text = field(pair, "Key")?;
        if let (Some((top, rest)), Value::Struct(pair)) =
            (path.split_once_str("/").filter(|(_, rest)| !rest.is_empty()), pair)
        {
            let fields = pair
                .fields
                .iter()
                .map(|(name, value)| (*name, if *name == "Key" { text(rest) } else { value.clone() }));
            let within = Struct { type_name: pair.type_name, fields: fields.collect() };
            folders.entry(key(top)).or_default().push((key(rest), Value::Struct(Rc::new(within))));
        }
    }
    let folders = folders.into_iter().map(|(top, pairs)| (top, typed_map(FOLDER, Value::Nil, pairs)));
    Ok(typed_map("map[string]map[string]*dependency.KeyPair", nil_map(FOLDER, Value::Nil), folders))
}

/// Makes nested maps of paths with slashes.
fn explode(pairs: impl Iterator<Item = Result<(Text, Value)>>) -> Result<Rc<Map>> {
    let root = Rc::<Map>::read(map([]))?;
    for pair in pairs {
        let ((path, value), mut folder) = (pair?, Rc::clone(&root));
        let mut steps: Vec<_> = path.split_str("/").collect();
        let name = steps.pop().unwrap_or_default();
        for step in steps {
            let inner = folder.entries.borrow_mut().entry(key(step)).or_insert_with(|| map([])).clone();
            folder = Rc::read(inner).map_err(|_| Fault::from("met a key that is also a folder"))?;
        }
        if !name.is_empty() {
            folder.set(key(name), value);
        }
    }
    Ok(root)
}

/// Merges in place, and inner maps too. Without `overrides`, only what is missing or empty is set.
pub(super) fn merge(to: Rc<Map>, from: &Map, overrides: bool) -> Rc<Map> {
    for (name, value) in from.pairs() {
        match (to.get(&name), value) {
            (Some(Value::Map(inner)), Value::Map(other)) => _ = merge(inner, &other, overrides),
            (Some(known), _) if known.is_true() && !overrides => {}
            (_, value) => to.set(name, value),
        }
    }
    to
}
