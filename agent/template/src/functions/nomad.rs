//! The functions that ask for Nomad's services and variables.

use std::rc::Rc;

use serde_json::Value as Json;

use super::lookups::{int, items, sorted_tags, string, string_map, suffix, tag_and_name, uint};
use super::{Lookups, Table};
use crate::Query;
use crate::arguments::{Argument, Rest};
use crate::fault::{Fault, Result};
use crate::methods::{NANOSECONDS, VARIABLE_METADATA, variable_items};
use crate::value::{Value, structure, text, typed_list};

pub(super) fn add(table: &mut Table, lookups: &Rc<Lookups>) {
    let own = Rc::clone(lookups);
    table.add("nomadService", move |Rest(arguments): Rest<Value>| match &arguments[..] {
        [Value::Text(name)] => service(&own, &name.to_string(), None),
        [Value::Int(count @ 0..), Value::Text(key), Value::Text(name)] => {
            service(&own, &name.to_string(), Some((*count as usize, key.to_string())))
        }
        _ => Err("takes a name, or a count, a key and a name".into()),
    });
    let own = Rc::clone(lookups);
    table.add("nomadServices", move |Rest(words): Rest<String>| {
        let region = suffix(&words.concat(), '@').1.map(str::to_owned);
        let view = |it: &Json| {
            structure(
                "*dependency.NomadServicesSnippet",
                [("Name", string(&it["Name"])), ("Tags", sorted_tags(&it["Tags"]))],
            )
        };
        typed_list(
            "[]*dependency.NomadServicesSnippet",
            items(own.get(Query::NomadServices { region })).map(view),
        )
    });

    let own = Rc::clone(lookups);
    table.add("nomadVar", move |path: String| {
        let found = variable_query(&path).map_or(&Json::Null, |query| own.need(query));
        Result::Ok(variable_items(&Rc::read(string_map(&found["Items"]))?, &metadata(found)))
    });
    let own = Rc::clone(lookups);
    table.add("nomadVarExists", move |path: String| {
        variable_query(&path).is_some_and(|query| !own.get(query).is_null())
    });
    for name in ["nomadVarList", "nomadVarListSafe"] {
        let own = Rc::clone(lookups);
        table.add(name, move |Rest(words): Rest<String>| {
            if words.len() > 1 {
                return Err(Fault::from("takes at most one prefix"));
            }
            let (prefix, namespace, region) = qualified(&words.concat());
            let query = Query::Variables { prefix, namespace, region };
            let found = typed_list("[]*dependency.NomadVarMeta", items(own.get(query.clone())).map(metadata));
            if name.ends_with("Safe") && !found.is_true() {
                own.wait_for(query);
            }
            Ok(found)
        });
    }
}

/// `tag.name@region`. As in Nomad, the choice is made before the tag is looked at.
fn service(lookups: &Lookups, written: &str, choice: Option<(usize, String)>) -> Result {
    let (rest, region) = suffix(written, '@');
    let (tag, name) = tag_and_name(rest)?;
    let all = items(lookups.get(Query::NomadService {
        name: name.into(),
        region: region.map(str::to_owned),
        choice,
    }));
    #[rustfmt::skip]
    let view = |it: &Json| structure("*dependency.NomadService", [
        ("ID", string(&it["ID"])), ("Name", text(name)), ("Node", string(&it["NodeID"])),
        ("Address", string(&it["Address"])), ("Port", int(&it["Port"])), ("Datacenter", string(&it["Datacenter"])),
        ("Tags", sorted_tags(&it["Tags"])), ("JobID", string(&it["JobID"])), ("AllocID", string(&it["AllocID"])),
    ]);
    Ok(typed_list(
        "[]*dependency.NomadService",
        all.filter(|it| tag.is_none_or(|tag| items(&it["Tags"]).any(|own| own == tag))).map(view),
    ))
}

/// Splits `path@namespace.region`.
fn qualified(written: &str) -> (String, Option<String>, Option<String>) {
    let (path, place) = suffix(written, '@');
    let (namespace, region) = place.map(|place| suffix(place, '.')).unzip();
    (path.trim_start_matches('/').into(), namespace.map(str::to_owned), region.flatten().map(str::to_owned))
}

/// `None` if no variable is named.
fn variable_query(written: &str) -> Option<Query> {
    let (path, namespace, region) = qualified(written.trim().trim_matches('/'));
    (!written.is_empty()).then_some(Query::Variable { path, namespace, region })
}

fn metadata(variable: &Json) -> Value {
    let field = |name| match name {
        "Namespace" | "Path" => (name, string(&variable[name])),
        "CreateIndex" | "ModifyIndex" => (name, uint(&variable[name])),
        _ => {
            let time = jiff::Timestamp::from_nanosecond(variable[name].as_i64().unwrap_or_default().into())
                .unwrap_or_default();
            (
                name,
                structure(
                    NANOSECONDS,
                    [("time", Value::Time(Rc::new(time.to_zoned_datetime(jiff::tz::TimeZone::system()))))],
                ),
            )
        }
    };
    structure(
        VARIABLE_METADATA,
        ["Namespace", "Path", "CreateIndex", "ModifyIndex", "CreateTime", "ModifyTime"].map(field),
    )
}
