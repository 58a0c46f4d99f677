//! go-sockaddr's templates, which pick addresses of the machine.

mod address;

use std::cmp::Ordering;
use std::net::IpAddr;

use ipnet::IpNet;

use self::address::Address;
use super::text::regex;
use super::{Table, builtin};
use crate::eval::Evaluator;
use crate::fault::{Fault, Result};
use crate::value::{Value, typed_list};

pub(super) fn add(table: &mut Table) {
    table.add("sockaddr", |pipeline: String| {
        evaluate(&format!("{{{{ {pipeline} }}}}"), Address::all()?)
            .map_err(|fault| Fault::from(format!("was given a pipeline in which {}", fault.message)))
    });
}

/// Expands a go-sockaddr template, such as `{{ GetPrivateIP }}`, with this machine's addresses.
pub fn expand_sockaddr(template: &str) -> std::result::Result<String, String> {
    let text = Address::all().and_then(|all| evaluate(template, all)).map_err(|fault| fault.message)?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

fn evaluate(template: &str, all: Vec<Address>) -> Result<Vec<u8>> {
    let mut functions = Table::default();
    builtin::add(&mut functions);
    add_sources(&mut functions, &all);
    add_filters(&mut functions);
    let run = |parsed| Evaluator { parsed: &parsed, functions: &functions, fails_on_missing_key: true }.run();
    crate::syntax::parse(template, ("", ""), &|name| functions.names().any(|known| known == name))
        .and_then(run)
}

fn list(addresses: impl IntoIterator<Item = Address>) -> Value {
    typed_list("sockaddr.IfAddrs", addresses.into_iter().map(Value::from))
}

fn join<'a>(
    attribute: &str,
    separator: &str,
    addresses: impl IntoIterator<Item = &'a Address>,
) -> Result<String> {
    Ok(addresses.into_iter().map(|it| it.attribute(attribute)).collect::<Result<Vec<_>>>()?.join(separator))
}

fn add_sources(table: &mut Table, all: &[Address]) {
    let pick = |order, is_wanted: &dyn Fn(&Address) -> bool| {
        sort(order, all.iter().filter(|it| is_wanted(it)).cloned().collect()).unwrap_or_default()
    };
    let mut constant = |name: &str, value: Value| table.add(name, move || value.clone());
    constant("GetAllInterfaces", list(all.to_vec()));
    constant("GetDefaultInterfaces", list(all.iter().filter(|it| it.is_default).cloned()));
    for (kind, is_private) in [("Private", true), ("Public", false)] {
        let is_of_kind = |it: &Address| it.is_forwardable() && it.is_private() == is_private;
        let usable = pick("default,type,size", &|it| is_of_kind(it) && it.has_flag("up"));
        let [first, every] =
            [join("address", "", usable.first()), join("address", " ", &pick("type,size", &is_of_kind))];
        constant(&format!("Get{kind}IP"), crate::value::text(first.unwrap_or_default()));
        constant(&format!("Get{kind}IPs"), crate::value::text(every.unwrap_or_default()));
        constant(&format!("Get{kind}Interfaces"), list(usable));
    }
    let [first, every] = [(); 2].map(|()| pick("type,size", &|_| true));
    table.add("GetInterfaceIP", move |name: String| {
        let name = regex(&name)?;
        join("address", "", first.iter().find(|it| name.is_match(&it.name) && it.is_forwardable()))
    });
    table.add("GetInterfaceIPs", move |name: String| {
        let name = regex(&name)?;
        join("address", " ", every.iter().filter(|it| name.is_match(&it.name)))
    });
}

fn add_filters(table: &mut Table) {
    type Addresses = Vec<Address>;
    for (name, keeps) in [("include", true), ("exclude", false)] {
        table.add(name, move |selector: String, wanted: String, all: Addresses| {
            let keep = |it: Address| {
                is_selected(&it, &selector, &wanted).map(|found| (found == keeps).then_some(it)).transpose()
            };
            all.into_iter().filter_map(keep).collect::<Result<Addresses>>().map(list)
        });
    }
    table.add("sort", |order: String, all: Addresses| sort(&order, all).map(list));
    table
        .add("limit", |count: i64, all: Addresses| list(all.into_iter().take(count.try_into().unwrap_or(0))));
    table.add("offset", |count: i64, all: Addresses| {
        let rest =
            all.len().checked_sub(count.unsigned_abs() as usize).ok_or("goes past the last address")?;
        Result::Ok(list(all.into_iter().skip(if count < 0 { rest } else { count as usize })))
    });
    table.add("unique", |selector: String, mut all: Addresses| {
        let attribute = if selector == "address" { "string" } else { &selector };
        join(attribute, "", &all)?;
        all.dedup_by_key(|it| it.attribute(attribute));
        Result::Ok(list(all))
    });
    table.add("join", |attribute: String, separator: String, all: Addresses| {
        join(&attribute, &separator, &all)
    });
    table.add("attr", |attribute: String, given: Value| {
        let first = if let Value::List(all) = given { all.items.first().cloned() } else { Some(given) };
        join(&attribute, "", &first.map(crate::arguments::Argument::read).transpose()?)
    });
    table.add("math", |part: String, amount: String, all: Addresses| {
        all.into_iter()
            .map(|it| it.moved(&part.to_lowercase(), &amount))
            .collect::<Result<Addresses>>()
            .map(list)
    });
}

fn is_selected(address: &Address, selector: &str, wanted: &str) -> Result<bool> {
    let lower = wanted.to_lowercase();
    let any = |test: &dyn Fn(&str) -> Option<bool>| {
        let results: Option<Vec<bool>> = lower.split('|').map(test).collect();
        results
            .map(|all| all.contains(&true))
            .ok_or_else(|| Fault::from(format!("does not know the {selector} {wanted:?}")))
    };
    match &*selector.to_lowercase() {
        "address" => Ok(regex(wanted)?.is_match(&address.attribute("string")?)),
        "name" => Ok(regex(wanted)?.is_match(&address.name)),
        "network" => any(&|network| {
            let network = network.parse::<IpNet>().or(network.parse::<IpAddr>().map(IpNet::from)).ok()?;
            Some(network.contains(&address.network))
        }),
        "rfc" | "rfcs" => any(&|number| address.is_in_rfc(number)),
        "size" => any(&|bits| Some(bits.parse::<u8>().ok()? == address.network.prefix_len())),
        "type" => any(&|kind| match kind {
            "ipv4" | "ipv6" => Some(address.network.addr().is_ipv4() == (kind == "ipv4")),
            "ip" | "unix" => Some(kind == "ip"),
            _ => None,
        }),
        // An interface must have all of its flags that are named, but an address only one of its own.
        "flag" | "flags" => {
            let of_interface: Vec<_> =
                lower.split('|').filter(|flag| address::FLAGS.iter().any(|(name, _)| name == flag)).collect();
            let of_address =
                any(&|flag| address.is_of_class(flag).or(of_interface.contains(&flag).then_some(false)))?;
            Ok(of_address
                || (!of_interface.is_empty() && of_interface.iter().all(|flag| address.has_flag(flag))))
        }
        _ => Err(format!("has no selector {selector:?}").into()),
    }
}

fn sort(order: &str, mut all: Vec<Address>) -> Result<Vec<Address>> {
    // The sort is stable, so the first key, which is applied last, decides.
    for key in order.to_lowercase().split(',').map(str::trim).rev() {
        let compare: fn(&Address, &Address) -> Ordering = match key.trim_start_matches(['+', '-']) {
            "address" => |a, b| a.network.addr().cmp(&b.network.addr()),
            "default" => |a, b| b.is_default.cmp(&a.is_default),
            "name" => |a, b| a.name.cmp(&b.name),
            "port" => |_, _| Ordering::Equal,
            "private" => |a, b| b.is_private().cmp(&a.is_private()),
            "size" => |a, b| a.network.netmask().cmp(&b.network.netmask()),
            "type" => |a, b| a.network.addr().is_ipv6().cmp(&b.network.addr().is_ipv6()),
            _ => return Err(format!("cannot sort by {key:?}").into()),
        };
        all.sort_by(|a, b| if key.starts_with('-') { compare(b, a) } else { compare(a, b) });
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_routes_interface_comes_first_and_a_public_address_is_not_private() {
        let all = [
            ("lo", "127.0.0.1/8"),
            ("big", "10.1.0.5/8"),
            ("eth0", "fe80::1/64"),
            ("eth0", "192.168.1.9/24"),
            ("wan", "93.184.216.34/24"),
        ]
        .map(|(name, network)| Address {
            name: name.into(),
            network: network.parse().unwrap(),
            flags: "up".into(),
            is_default: name == "eth0",
        });
        let template = r#"{{ GetPrivateIP }} {{ GetPrivateIPs }} {{ GetPublicIP }} {{ GetInterfaceIP "eth0" }} {{ GetDefaultInterfaces | include "type" "IPv6" | attr "address" }}"#;
        assert_eq!(
            evaluate(template, all.into()),
            Ok("192.168.1.9 10.1.0.5 192.168.1.9 93.184.216.34 192.168.1.9 fe80::1".into())
        );
    }
}
