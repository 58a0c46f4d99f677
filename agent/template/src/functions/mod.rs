//! The functions that a template can call.

mod builtin;
mod collections;
mod consul;
mod encodings;
mod lookups;
mod nomad;
mod numbers;
mod sockaddr;
mod sprig;
mod text;
mod vault;

use std::collections::BTreeMap;
use std::rc::Rc;

pub use self::lookups::Lookups;
pub use self::sockaddr::expand_sockaddr;
use crate::arguments::Rest;
use crate::fault::{Fault, Result};
use crate::table::Table;
use crate::value::{Value, map, structure};
use crate::{methods, time};

/// Every function that a job's template has.
pub fn all(lookups: &Rc<Lookups>, environment: BTreeMap<String, String>) -> Table {
    let mut table = Table::default();
    [builtin::add, collections::add, encodings::add, numbers::add, sockaddr::add, sprig::add, text::add]
        .iter()
        .for_each(|add| add(&mut table));
    [consul::add, lookups::add, nomad::add, vault::add].iter().for_each(|add| add(&mut table, lookups));
    add_surroundings(&mut table, Rc::new(environment));
    table
}

fn add_surroundings(table: &mut Table, environment: Rc<BTreeMap<String, String>>) {
    let [plain, with_default] = [(); 2].map(|()| Rc::clone(&environment));
    table.add("env", move |name: String| plain.get(&name).cloned().unwrap_or_default());
    table.add("envOrDefault", move |name: String, default: String| {
        with_default.get(&name).cloned().unwrap_or(default)
    });
    table.add("mustEnv", move |name: String| {
        environment
            .get(&name)
            .filter(|text| !text.is_empty())
            .cloned()
            .ok_or(Fault::from("names a variable that is not set"))
    });
    let scratch = structure(methods::SCRATCH, [("values", map([]))]);
    table.add("scratch", move || scratch.clone());
    table.add("timestamp", |Rest(layout): Rest<String>| {
        let now = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC);
        match &layout[..] {
            [] => Ok(time::format(&now, time::RFC_3339)),
            [layout] if layout == "unix" => Ok(now.timestamp().as_second().to_string()),
            [layout] => Ok(time::format(&now, layout)),
            _ => Err(Fault::from("takes at most one layout")),
        }
    });
    // Nomad knows these, so a template may name them where it does not call them.
    table.add("plugin writeToFile", |_: Rest<Value>| {
        Result::<Value>::Err("is not supported, and Nomad disables it by default".into())
    });
}
