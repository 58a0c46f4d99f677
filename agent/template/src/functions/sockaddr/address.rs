//! One address of one of the machine's interfaces.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

use crate::arguments::Argument;
use crate::fault::{Fault, Result};
use crate::value::{Value, structure, text};

#[derive(Clone)]
pub struct Address {
    pub name: String,
    /// The address, with the length of its network's prefix.
    pub network: IpNet,
    /// The names of the interface's flags, with `|` between them.
    pub flags: String,
    /// The interface has the default route.
    pub is_default: bool,
}

pub const FLAGS: [(&str, InterfaceFlags); 6] = [
    ("up", InterfaceFlags::IFF_UP),
    ("broadcast", InterfaceFlags::IFF_BROADCAST),
    ("loopback", InterfaceFlags::IFF_LOOPBACK),
    ("point-to-point", InterfaceFlags::IFF_POINTOPOINT),
    ("multicast", InterfaceFlags::IFF_MULTICAST),
    ("running", InterfaceFlags::IFF_RUNNING),
];

/// The special-purpose blocks of RFC 6890 that routers may not forward, and those that they may.
const UNFORWARDED: &str = "0.0.0.0/8 127.0.0.0/8 169.254.0.0/16 192.0.0.0/24 192.0.2.0/24 198.51.100.0/24 \
    203.0.113.0/24 240.0.0.0/4 ::/127 ::ffff:0:0/96 2001:db8::/32 2001:10::/28 fe80::/10";
const FORWARDED: &str = "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 \
    64:ff9b::/96 100::/64 2001::/16 2002::/16 fc00::/7";

fn ip(address: SockaddrStorage) -> Option<IpAddr> {
    address.as_sockaddr_in().map(|it| it.ip().into()).or(address.as_sockaddr_in6().map(|it| it.ip().into()))
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

impl Address {
    /// They are in the order of their interfaces' indexes.
    pub fn all() -> Result<Vec<Self>> {
        let routes =
            procfs::net::route().unwrap_or_default().into_iter().filter(|route| route.mask.is_unspecified());
        let default = routes.min_by_key(|route| route.metrics).map(|route| route.iface);
        let read = |entry: nix::ifaddrs::InterfaceAddress| {
            // An alias is named like `eth0:1`.
            let name = entry.interface_name.split(':').next()?.to_owned();
            let flags: Vec<_> =
                FLAGS.iter().filter(|(_, flag)| entry.flags.contains(*flag)).map(|(name, _)| *name).collect();
            let network = IpNet::with_netmask(ip(entry.address?)?, ip(entry.netmask?)?).ok()?;
            Some(Self { is_default: Some(&name) == default.as_ref(), name, network, flags: flags.join("|") })
        };
        let entries =
            nix::ifaddrs::getifaddrs().map_err(|error| format!("cannot list the interfaces: {error}"))?;
        let mut all: Vec<_> = entries.filter_map(read).collect();
        all.sort_by_cached_key(|it| nix::net::if_::if_nametoindex(&*it.name).ok());
        Ok(all)
    }

    fn is_in(&self, blocks: &str) -> bool {
        blocks.split_whitespace().flat_map(str::parse::<IpNet>).any(|block| block.contains(&self.network))
    }

    pub fn is_forwardable(&self) -> bool {
        !self.is_in(UNFORWARDED)
    }

    pub fn is_private(&self) -> bool {
        self.is_in(UNFORWARDED) || self.is_in(FORWARDED)
    }

    pub fn has_flag(&self, name: &str) -> bool {
        self.flags.split('|').any(|flag| flag == name)
    }

    /// `None` for an RFC that we do not know.
    pub fn is_in_rfc(&self, number: &str) -> Option<bool> {
        Some(self.is_in(match number {
            "1122" => "0.0.0.0/8 127.0.0.0/8",
            "1918" => "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16",
            "2544" => "198.18.0.0/15",
            "3849" => "2001:db8::/32",
            "3927" => "169.254.0.0/16",
            "4193" => "fc00::/7",
            "4291" => "::/96 ::ffff:0:0/96 fe80::/10 fec0::/10 ff00::/8",
            "5737" => "192.0.2.0/24 198.51.100.0/24 203.0.113.0/24",
            "6598" => "100.64.0.0/10",
            "6890" => return Some(self.is_private()),
            _ => return None,
        }))
    }

    /// `None` for what is no class of addresses.
    pub fn is_of_class(&self, class: &str) -> Option<bool> {
        let address = self.network.addr();
        let is_link_local = match address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        Some(match class {
            "forwardable" => self.is_forwardable(),
            "global unicast" => {
                !(is_link_local
                    || address.is_loopback()
                    || address.is_multicast()
                    || address.is_unspecified())
            }
            "link-local unicast" => is_link_local,
            "loopback" => address.is_loopback(),
            "multicast" => address.is_multicast(),
            "unspecified" => address.is_unspecified(),
            _ => return None,
        })
    }

    fn of_family(&self, number: u128) -> IpAddr {
        if self.network.addr().is_ipv4() {
            Ipv4Addr::from_bits(number as u32).into()
        } else {
            Ipv6Addr::from_bits(number).into()
        }
    }

    pub fn attribute(&self, name: &str) -> Result<String> {
        let (network, address) = (self.network, self.network.addr());
        let width = usize::from(network.max_prefix_len());
        let octets = number(address).to_be_bytes()[16 - width / 8..].to_vec();
        Ok(match &*name.to_lowercase() {
            "name" => self.name.clone(),
            "flags" => self.flags.replace('-', ""),
            "address" | "host" => address.to_string(),
            "string" if network.prefix_len() == network.max_prefix_len() => address.to_string(),
            "string" => network.to_string(),
            "type" => if address.is_ipv4() { "IPv4" } else { "IPv6" }.into(),
            "netmask" => network.netmask().to_string(),
            "network" => network.network().to_string(),
            "broadcast" => network.broadcast().to_string(),
            "mask_bits" => network.prefix_len().to_string(),
            "size" => number(network.hostmask()).saturating_add(1).to_string(),
            "first_usable" => network.hosts().next().unwrap_or(address).to_string(),
            "last_usable" => network.hosts().next_back().unwrap_or(address).to_string(),
            "port" => "0".into(),
            "hex" => hex::encode(octets),
            "binary" => format!("{:0width$b}", number(address)),
            "octets" => octets.iter().map(u8::to_string).collect::<Vec<_>>().join(" "),
            _ => return Err(format!("does not know the attribute {name:?}").into()),
        })
    }

    /// Counts from the address or from either end of its network, or applies a mask. All of them wrap around.
    pub fn moved(self, part: &str, amount: &str) -> Result<Self> {
        let (network, step) = (self.network, amount.parse::<i128>().or(Err("takes a number"))?);
        let (address, bits) = match part {
            "address" => {
                (self.of_family(number(network.addr()).wrapping_add_signed(step)), network.prefix_len())
            }
            "network" => {
                let host = step.cast_unsigned() & number(network.hostmask());
                (self.of_family(number(network.network()) | host), network.prefix_len())
            }
            "mask" => {
                let masked = IpNet::new(network.addr(), step.try_into().unwrap_or(u8::MAX))
                    .or(Err("takes a prefix's length"))?;
                (masked.network(), masked.prefix_len().min(network.prefix_len()))
            }
            _ => return Err("works on \"address\", \"network\" or \"mask\"".into()),
        };
        Ok(Self { network: IpNet::new(address, bits).unwrap_or(network), ..self })
    }
}

impl From<Address> for Value {
    fn from(Address { name, network, flags, is_default }: Address) -> Self {
        let fields = [
            ("SockAddr", text(network.to_string())),
            ("Name", text(name)),
            ("Flags", text(flags)),
            ("default", Self::Bool(is_default)),
        ];
        structure("sockaddr.IfAddr", fields)
    }
}

impl Argument for Address {
    fn read(value: Value) -> Result<Self> {
        let field = |name| String::read(value.field(name)?.clone()).ok();
        let read = || {
            let (name, network, flags) = (field("Name")?, field("SockAddr")?.parse().ok()?, field("Flags")?);
            Some(Self { name, network, flags, is_default: value.field("default")?.is_true() })
        };
        read().ok_or_else(|| Fault::wrong_type("addresses", &value))
    }
}
