//! Arithmetic on IP networks.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::{Arguments, Function, MANY, function};
use crate::diagnostic::{Fault, Result, fail};
use crate::value::Value;

pub(super) const FUNCTIONS: &[Function] = &[
    function("cidrhost", 2..=2, cidrhost),
    function("cidrnetmask", 1..=1, |a| {
        a.get(0, Network::parse).map(|net| net.address(!net.last_offset()).into())
    }),
    function("cidrsubnet", 3..=3, cidrsubnet),
    function("cidrsubnets", 1..=MANY, cidrsubnets),
];

#[derive(Clone, Copy)]
struct Network {
    first: u128,
    prefix: u32,
    /// 32 or 128.
    width: u32,
}

impl Network {
    fn parse(value: &Value) -> Result<Network> {
        let text = value.to_text()?;
        let parts = text
            .split_once('/')
            .and_then(|(address, prefix)| Some((address.parse().ok()?, prefix.parse().ok()?)));
        let network = match parts {
            Some((IpAddr::V4(address), prefix @ ..=32)) => {
                Network { first: address.to_bits().into(), prefix, width: 32 }
            }
            Some((IpAddr::V6(address), prefix @ ..=128)) => {
                Network { first: address.to_bits(), prefix, width: 128 }
            }
            _ => return Err(value.expected("a network such as \"10.0.0.0/16\"")),
        };
        Ok(Network { first: network.first & !network.last_offset(), ..network })
    }

    /// One less than the number of addresses, which itself may not fit.
    fn last_offset(self) -> u128 {
        u128::MAX.checked_shr(128 - (self.width - self.prefix)).unwrap_or(0)
    }

    fn address(self, bits: u128) -> String {
        if self.width == 32 {
            Ipv4Addr::from_bits(bits as u32).to_string()
        } else {
            Ipv6Addr::from_bits(bits).to_string()
        }
    }

    fn narrowed(self, extra: usize) -> Result<Network> {
        if extra > (self.width - self.prefix) as usize {
            fail!("a /{} has no room for {extra} more bits", self.prefix);
        }
        Ok(Network { prefix: self.prefix + extra as u32, ..self })
    }

    /// The text of a subnet that starts this far into the network.
    fn subnet_at(self, subnet: Network, offset: Option<u128>) -> Result<String> {
        match offset.filter(|offset| *offset <= self.last_offset()) {
            Some(offset) => Ok(format!("{}/{}", self.address(self.first + offset), subnet.prefix)),
            None => fail!("the /{} has no room for that /{}", self.prefix, subnet.prefix),
        }
    }
}

/// A negative number counts back from the end.
fn cidrhost(arguments: &Arguments) -> Result<Value> {
    let (network, host) = (arguments.get(0, Network::parse)?, arguments.int(1)?);
    let (last, distance) = (network.last_offset(), u128::from(host.unsigned_abs()));
    let offset = if host < 0 {
        last.checked_sub(distance - 1)
    } else {
        Some(distance).filter(|offset| *offset <= last)
    };
    let offset =
        offset.ok_or_else(|| Fault::new(format!("a /{} has no host number {host}", network.prefix)))?;
    Ok(network.address(network.first + offset).into())
}

fn cidrsubnet(arguments: &Arguments) -> Result<Value> {
    let network = arguments.get(0, Network::parse)?;
    let subnet = network.narrowed(arguments.count(1)?)?;
    let offset = (arguments.count(2)? as u128).checked_mul(subnet.last_offset().saturating_add(1));
    network.subnet_at(subnet, offset).map(Value::from)
}

fn cidrsubnets(arguments: &Arguments) -> Result<Value> {
    let network = arguments.get(0, Network::parse)?;
    let (mut free, mut subnets) = (Some(0_u128), Vec::new());
    for index in 1..arguments.values.len() {
        let subnet = network.narrowed(arguments.count(index)?)?;
        let size = subnet.last_offset().saturating_add(1);
        let offset = free.and_then(|free| free.checked_next_multiple_of(size));
        subnets.push(network.subnet_at(subnet, offset)?);
        free = offset.and_then(|offset| offset.checked_add(size));
    }
    Ok(Value::strings(subnets))
}
