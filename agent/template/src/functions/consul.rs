//! The functions that ask Consul.

use std::rc::Rc;

use serde_json::Value as Json;

use super::lookups::{
    bytes, int, items, sorted_tags, string, string_list, string_map, suffix, tag_and_name, uint,
};
use super::{Lookups, Table};
use crate::arguments::Rest;
use crate::fault::Result;
use crate::methods::{self, worst_status};
use crate::value::{Text, Value, key, nil_list, nil_map, structure, text, texts, typed_list, typed_map};
use crate::{Place, Query};

pub(super) fn add(table: &mut Table, lookups: &Rc<Lookups>) {
    let own = Rc::clone(lookups);
    table.add("key", move |path: String| {
        key_query(&path)?.map_or(Ok(Vec::new()), |query| bytes(&own.need(query)[0]["Value"]))
    });
    let own = Rc::clone(lookups);
    table.add("keyExists", move |path: String| {
        Result::Ok(key_query(&path)?.is_some_and(|query| !own.get(query).is_null()))
    });
    let own = Rc::clone(lookups);
    table.add("keyOrDefault", move |path: String, default: Text| {
        let found = key_query(&path)?.map(|query| bytes(&own.get(query)[0]["Value"])).transpose()?;
        Result::Ok(found.filter(|value| !value.is_empty()).map_or(Value::Text(default), text))
    });
    for name in ["ls", "safeLs", "tree", "safeTree"] {
        let (own, is_deep, waits) = (Rc::clone(lookups), name.ends_with("ree"), name.starts_with("safe"));
        table.add(name, move |prefix: String| pairs(&own, &prefix, is_deep, waits));
    }

    type Lookup = fn(&Lookups, Vec<String>) -> Result;
    let variadic: [(&str, Lookup); 5] = [
        ("service", |lookups, words| service(lookups, &words.join("|"), false)),
        ("connect", |lookups, words| service(lookups, &words.join("|"), true)),
        ("services", |lookups, words| services(lookups, &words.concat())),
        ("node", |lookups, words| catalog_node(lookups, &words.concat())),
        ("nodes", |lookups, words| nodes(lookups, &words.concat())),
    ];
    for (name, lookup) in variadic {
        let own = Rc::clone(lookups);
        table.add(name, move |Rest(words): Rest<String>| lookup(&own, words));
    }
    let own = Rc::clone(lookups);
    table.add("datacenters", move |Rest(only_working): Rest<bool>| {
        let query = Query::Datacenters { only_working: only_working.contains(&true) };
        let mut names: Vec<_> = items(own.get(query)).filter_map(Json::as_str).collect();
        names.sort_unstable();
        texts(names)
    });
    add_mesh(table, lookups);
}

/// Certificates of the service mesh, peerings and partitions. Their fields are all those that Consul gives.
fn add_mesh(table: &mut Table, lookups: &Rc<Lookups>) {
    let view = |json: &Json| Value::from_json(json, |number| Value::Int(number.as_i64().unwrap_or_default()));
    let own = Rc::clone(lookups);
    table.add("caLeaf", move |name: String| {
        Result::Ok(view(
            own.need(Query::Consul { path: format!("agent/connect/ca/leaf/{}", tag_and_name(&name)?.1) }),
        ))
    });
    let own = Rc::clone(lookups);
    table.add("caRoots", move || {
        let mut roots = own.get(Query::Consul { path: "agent/connect/ca/roots".into() })["Roots"].clone();
        for root in roots.as_array_mut().into_iter().flatten().filter(|root| root.is_object()) {
            root["RootCertPEM"] = root["RootCert"].clone();
        }
        view(&roots)
    });
    for name in ["peerings", "partitions"] {
        let own = Rc::clone(lookups);
        table.add(name, move |_: Rest<String>| view(own.get(Query::Consul { path: name.into() })));
    }
    table.add("exportedServices importedServices", |_: Rest<Value>| {
        Result::<Value>::Err("needs Consul's partitions, which Taskward does not support".into())
    });
}

/// Splits `name?parameters@datacenter`, and `~near` too if the query `can_sort`.
fn place(text: &str, can_sort: bool) -> Result<(&str, Place)> {
    let (rest, near) = if can_sort { suffix(text, '~') } else { (text, None) };
    let (rest, datacenter) = suffix(rest, '@');
    let (name, parameters) = suffix(rest, '?');
    let mut place = Place::new();
    for parameter in parameters.into_iter().flat_map(|all| all.split('&')) {
        match parameter.split_once('=') {
            Some((name @ ("ns" | "partition" | "peer" | "sameness-group"), value)) => {
                place.push((name.into(), value.into()))
            }
            _ => return Err("takes only `ns`, `partition`, `peer` and `sameness-group` after a `?`".into()),
        }
    }
    place.extend(
        [("dc", datacenter), ("near", near)]
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?.into()))),
    );
    Ok((name, place))
}

fn is_sorted_by_consul(place: &Place) -> bool {
    place.iter().any(|(name, _)| name == "near")
}

/// `None` if no key is named.
fn key_query(text: &str) -> Result<Option<Query>> {
    let (path, place) = place(text, false)?;
    Ok((!text.is_empty()).then(|| Query::Key { path: path.trim_start_matches('/').into(), place }))
}

/// With `waits`, an empty result makes the template wait, so that a file is never emptied.
fn pairs(lookups: &Lookups, written: &str, is_deep: bool, waits: bool) -> Result {
    let ((prefix, place), mut found) = (place(written, false)?, Vec::new());
    let prefix = prefix.trim_start_matches('/');
    let query = Query::Tree { prefix: prefix.into(), place };
    for pair in (!written.is_empty()).then(|| items(lookups.get(query.clone()))).into_iter().flatten() {
        let path = pair["Key"].as_str().unwrap_or_default();
        let name = path.strip_prefix(prefix).unwrap_or(path).trim_start_matches('/');
        if !name.is_empty() && !name.ends_with('/') && (is_deep || !name.contains('/')) {
            #[rustfmt::skip]
            found.push(structure("*dependency.KeyPair", [
                ("Path", text(path)), ("Key", text(name)), ("Value", text(bytes(&pair["Value"])?)),
                ("CreateIndex", uint(&pair["CreateIndex"])), ("ModifyIndex", uint(&pair["ModifyIndex"])),
                ("LockIndex", uint(&pair["LockIndex"])), ("Flags", uint(&pair["Flags"])),
                ("Session", string(&pair["Session"])),
            ]));
        }
    }
    if waits && found.is_empty() && !written.is_empty() {
        lookups.wait_for(query);
    }
    Ok(typed_list("[]*dependency.KeyPair", found))
}

/// `tag.name?parameters@datacenter~near|status,status`
fn service(lookups: &Lookups, written: &str, is_connect: bool) -> Result {
    const TYPE: &str = "[]*dependency.HealthService";
    let (rest, statuses) = suffix(written, '|');
    if rest.is_empty() {
        return Ok(typed_list(TYPE, []));
    }
    let statuses: Vec<_> = statuses.unwrap_or("passing").split(',').map(str::trim).collect();
    if statuses
        .iter()
        .any(|status| !["", "any", "passing", "warning", "critical", "maintenance"].contains(status))
    {
        return Err("was given an unknown status".into());
    }
    let (rest, place) = place(rest, true)?;
    let ((tag, name), is_sorted) = (tag_and_name(rest)?, is_sorted_by_consul(&place));
    let has_tag = |entry: &&Json| {
        let mut tags = items(&entry["Service"]["Tags"]).filter_map(Json::as_str);
        tag.is_none_or(|tag| tags.any(|own| own.to_lowercase() == tag.to_lowercase()))
    };
    let mut found: Vec<_> =
        items(lookups.get(Query::Service { name: name.into(), is_connect, place })).filter(has_tag).collect();
    if !is_sorted {
        found.sort_by_key(|entry| (entry["Node"]["Node"].as_str(), entry["Service"]["ID"].as_str()));
    }
    let is_wanted = |instance: &Value| {
        statuses.iter().any(|&it| it == "any" || instance.field("Status") == Some(&text(it)))
    };
    Ok(typed_list(TYPE, found.into_iter().map(instance).filter(is_wanted)))
}

#[rustfmt::skip]
fn instance(entry: &Json) -> Value {
    let (node, service, checks): (_, _, Vec<_>) = (&entry["Node"], &entry["Service"], items(&entry["Checks"]).map(check).collect());
    let address = Some(string(&service["Address"])).filter(Value::is_true).unwrap_or_else(|| string(&node["Address"]));
    let weights = ["Passing", "Warning"].map(|name| (name, int(&service["Weights"][name])));
    let status = text(worst_status(&checks));
    structure("*dependency.HealthService", [
        ("Node", string(&node["Node"])), ("NodeID", string(&node["ID"])), ("NodeAddress", string(&node["Address"])),
        ("NodeTaggedAddresses", string_map(&node["TaggedAddresses"])), ("NodeMeta", string_map(&node["Meta"])),
        ("ServiceMeta", string_map(&service["Meta"])), ("Address", address),
        ("ServiceTaggedAddresses", addresses(&service["TaggedAddresses"])), ("ID", string(&service["ID"])),
        ("Name", string(&service["Service"])), ("Tags", sorted_tags(&service["Tags"])),
        ("Checks", typed_list(methods::CHECKS, checks)), ("Status", status), ("Port", int(&service["Port"])),
        ("Weights", structure("api.AgentWeights", weights)),
    ])
}

fn addresses(json: &Json) -> Value {
    const TYPE: &str = "map[string]api.ServiceAddress";
    let one = |it: &Json| {
        structure("api.ServiceAddress", [("Address", string(&it["Address"])), ("Port", int(&it["Port"]))])
    };
    match json.as_object() {
        Some(all) => typed_map(TYPE, one(&Json::Null), all.iter().map(|(name, it)| (key(name), one(it)))),
        None => nil_map(TYPE, one(&Json::Null)),
    }
}

fn check(json: &Json) -> Value {
    let names = [
        "Node",
        "CheckID",
        "Name",
        "Status",
        "Notes",
        "Output",
        "ServiceID",
        "ServiceName",
        "ServiceTags",
        "Type",
        "ExposedPort",
        "Definition",
        "CreateIndex",
        "ModifyIndex",
    ];
    let field = |name| match name {
        "ServiceTags" => (name, string_list(&json[name])),
        "ExposedPort" => (name, int(&json[name])),
        "Definition" => (name, definition(&json[name])),
        "CreateIndex" | "ModifyIndex" => (name, uint(&json[name])),
        _ => (name, string(&json[name])),
    };
    structure("*api.HealthCheck", names.map(field))
}

fn definition(json: &Json) -> Value {
    #[rustfmt::skip]
    let names = [
        "Interval", "Timeout", "DeregisterCriticalServiceAfter", "HTTP", "Header", "Method", "Body", "TLSServerName",
        "TLSSkipVerify", "TCP", "TCPUseTLS", "UDP", "GRPC", "OSService", "GRPCUseTLS",
    ];
    let field = |name| match name {
        "Interval" | "Timeout" | "DeregisterCriticalServiceAfter" => {
            (name, text(json[name].as_str().unwrap_or("0s")))
        }
        "TLSSkipVerify" | "TCPUseTLS" | "GRPCUseTLS" => (name, Value::Bool(json[name] == true)),
        "Header" => (name, Value::from_json(&json[name], |_| Value::Nil)),
        _ => (name, string(&json[name])),
    };
    structure("api.HealthCheckDefinition", names.map(field))
}

fn services(lookups: &Lookups, written: &str) -> Result {
    let all = lookups.get(Query::Services { place: place(written, false)?.1 }).as_object();
    let mut all: Vec<_> = all.into_iter().flatten().collect();
    all.sort_by_key(|(name, _)| *name);
    let view = |(name, tags): (&String, &Json)| {
        structure("*dependency.CatalogSnippet", [("Name", text(name)), ("Tags", sorted_tags(tags))])
    };
    Ok(typed_list("[]*dependency.CatalogSnippet", all.into_iter().map(view)))
}

fn node(json: &Json) -> Value {
    let field = |name| {
        (
            name,
            if let "TaggedAddresses" | "Meta" = name { string_map(&json[name]) } else { string(&json[name]) },
        )
    };
    structure(
        "*dependency.Node",
        ["ID", "Node", "Address", "Datacenter", "TaggedAddresses", "Meta"].map(field),
    )
}

fn nodes(lookups: &Lookups, written: &str) -> Result {
    let (_, place) = place(written, true)?;
    let is_sorted = is_sorted_by_consul(&place);
    let mut all: Vec<_> = items(lookups.get(Query::Nodes { place })).collect();
    if !is_sorted {
        all.sort_by_key(|it| (it["Node"].as_str(), it["Address"].as_str()));
    }
    Ok(typed_list("[]*dependency.Node", all.into_iter().map(node)))
}

fn catalog_node(lookups: &Lookups, written: &str) -> Result {
    const SERVICES: &str = "[]*dependency.CatalogNodeService";
    let (name, place) = place(written, false)?;
    let found = lookups.get(Query::Node { name: name.into(), place });
    let mut services: Vec<_> =
        found["Services"].as_object().into_iter().flat_map(|all| all.values()).collect();
    services.sort_by_key(|it| (it["Service"].as_str(), it["ID"].as_str()));
    #[rustfmt::skip]
    let view = |it: &Json| structure("*dependency.CatalogNodeService", [
        ("ID", string(&it["ID"])), ("Service", string(&it["Service"])), ("Tags", sorted_tags(&it["Tags"])),
        ("Meta", string_map(&it["Meta"])), ("Port", int(&it["Port"])), ("Address", string(&it["Address"])),
        ("EnableTagOverride", Value::Bool(it["EnableTagOverride"] == true)),
    ]);
    let (node, services) = match found.is_null() {
        true => (Value::Nil, nil_list(SERVICES)),
        false => (node(&found["Node"]), typed_list(SERVICES, services.into_iter().map(view))),
    };
    Ok(structure("*dependency.CatalogNode", [("Node", node), ("Services", services)]))
}
