//! The functions that ask Vault.

use std::rc::Rc;

use serde_json::Value as Json;

use super::lookups::{int, items, string, string_list, string_map};
use super::{Lookups, Table};
use crate::Query;
use crate::arguments::Rest;
use crate::fault::Result;
use crate::methods::CERTIFICATE;
use crate::value::{ANY_MAP, Value, nil_map, structure, text, texts};

pub(super) fn add(table: &mut Table, lookups: &Rc<Lookups>) {
    for (name, view) in [("secret", secret as fn(&Json) -> Value), ("pkiCert", certificate)] {
        let own = Rc::clone(lookups);
        table.add(name, move |Rest(words): Rest<String>| {
            let Some((path, pairs)) = words.split_first() else { return Ok(Value::Nil) };
            let found = own.need(query(path, pairs, name == "pkiCert")?);
            Result::Ok(if found.is_null() { Value::Nil } else { view(found) })
        });
    }
    let own = Rc::clone(lookups);
    table.add("secrets", move |path: String| match trimmed(&path) {
        "" => string_list(&Json::Null),
        path => string_list(own.get(Query::Secrets { path: path.into() })),
    });
}

fn trimmed(path: &str) -> &str {
    path.trim().trim_matches('/')
}

/// Any argument after the path makes it a write, even an empty one.
fn query(path: &str, pairs: &[String], always_writes: bool) -> Result<Query> {
    let pair =
        |pair: &String| pair.split_once('=').map(|(key, value)| (key.trim().into(), value.trim().into()));
    let input: Option<Vec<_>> = pairs.iter().filter(|pair| !pair.is_empty()).map(pair).collect();
    let input = input.ok_or("takes `key=value` after its path")?;
    match trimmed(path) {
        "" => Err("takes a path".into()),
        path => Ok(Query::Secret {
            path: path.into(),
            is_empty_write: input.is_empty() && (always_writes || !pairs.is_empty()),
            input,
        }),
    }
}

#[rustfmt::skip]
fn secret(json: &Json) -> Value {
    let data = Value::from_json(&json["Data"], |number| Value::Digits(Rc::new(number.to_string().into())));
    let auth = json["Auth"].as_object().map(|_| &json["Auth"]).map(|auth| structure("*dependency.SecretAuth", [
        ("ClientToken", string(&auth["ClientToken"])), ("Accessor", string(&auth["Accessor"])),
        ("Policies", string_list(&auth["Policies"])), ("Metadata", string_map(&auth["Metadata"])),
        ("LeaseDuration", int(&auth["LeaseDuration"])), ("Renewable", Value::Bool(auth["Renewable"] == true)),
    ]));
    structure("*dependency.Secret", [
        ("RequestID", string(&json["RequestID"])), ("LeaseID", string(&json["LeaseID"])),
        ("LeaseDuration", int(&json["LeaseDuration"])), ("Renewable", Value::Bool(json["Renewable"] == true)),
        ("Data", if data.is_true() { data } else { nil_map(ANY_MAP, Value::Nil) }),
        ("Warnings", string_list(&json["Warnings"])), ("Auth", auth.unwrap_or_default()), ("WrapInfo", Value::Nil),
    ])
}

fn certificate(json: &Json) -> Value {
    let pem = |json: &Json| json.as_str().map(|pem| format!("{}\n", pem.trim_end())).unwrap_or_default();
    let [certificate, key, authority] =
        ["certificate", "private_key", "issuing_ca"].map(|name| pem(&json["Data"][name]));
    let mut chain: Vec<_> = items(&json["Data"]["ca_chain"]).map(pem).collect();
    if !chain.contains(&authority) && !authority.is_empty() {
        chain.insert(0, authority.clone());
    }
    structure(
        CERTIFICATE,
        [("Cert", text(certificate)), ("Key", text(key)), ("CA", text(authority)), ("CAChain", texts(chain))],
    )
}
