//! The port guard's leases, and the binds that it reports.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::time::Duration;

use aya::maps::{Array, HashMap, MapData, RingBuf};

use crate::abi::{self, BindEvent, Lease, PortKey, PortLeases};
use crate::error::During;
use crate::{Error, LEASES_PER_PORT, Tag, owner_words, pins};

pub struct Leases(HashMap<MapData, PortKey, PortLeases>);

impl Leases {
    pub fn open(bpffs: &Path) -> Result<Self, Error> {
        pins::open_map(bpffs, "leases").map(Self)
    }

    /// Replaces, in one step, the addresses and owners that hold a port number in a namespace.
    pub fn set(&mut self, netns: u64, port: u16, holders: &[(IpAddr, u128)]) -> Result<(), Error> {
        let key = PortKey { netns, port: port.into() };
        let operation = || format!("write the leases on port {port}");
        if holders.is_empty() {
            return pins::tolerate_absence(self.0.remove(&key)).during(operation);
        }
        if holders.len() > LEASES_PER_PORT {
            let cause = format!("one port can be leased on at most {LEASES_PER_PORT} addresses");
            return Err(Error::Failed { operation: operation(), cause });
        }
        let mut value = PortLeases { count: holders.len() as u64, ..PortLeases::default() };
        for (lease, &(address, owner)) in value.leases.iter_mut().zip(holders) {
            *lease = Lease { address: to_words(address), owner: owner_words(owner) };
        }
        self.0.insert(key, value, 0).during(operation)
    }

    /// Every namespace and port number that has a lease.
    pub fn ports(&self) -> Result<Vec<(u64, u16)>, Error> {
        let keys = self.0.keys().map(|key| key.map(|key| (key.netns, key.port as u16)));
        keys.collect::<Result<_, _>>().during(|| "list the leases".into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindOutcome {
    /// Reported for leased ports only. With no `Succeeded` after it, the bind failed.
    Attempted,
    /// Reported for any port of a run, and for the host's on leased ports.
    Succeeded,
    Refused,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bind {
    /// On `CLOCK_BOOTTIME`.
    pub time: Duration,
    pub netns: u64,
    pub protocol: Protocol,
    /// A mapped IPv4 address is given as IPv4.
    pub address: SocketAddr,
    pub dual_stack: bool,
    pub outcome: BindOutcome,
    /// `None` for a host process.
    pub run: Option<Tag>,
    /// `None` outside the loader's pid namespace.
    pub pid: Option<u32>,
    pub command: String,
}

/// Readable when there are binds to drain.
pub struct Binds {
    ring: RingBuf<MapData>,
    spent: HashMap<MapData, u64, u64>,
    dropped: Array<MapData, u64>,
}

impl Binds {
    pub fn open(bpffs: &Path) -> Result<Self, Error> {
        Ok(Self {
            ring: pins::open_map(bpffs, "binds")?,
            spent: pins::open_map(bpffs, "spent")?,
            dropped: pins::open_map(bpffs, "dropped")?,
        })
    }

    /// Takes what the ring holds, and renews every source's allowance.
    pub fn drain(&mut self) -> Vec<Bind> {
        let mut binds = Vec::new();
        for _ in 0..abi::RING_BYTES as usize / size_of::<BindEvent>() {
            let Some(item) = self.ring.next() else { break };
            binds.extend(decode(&item));
        }
        let sources: Vec<u64> = self.spent.keys().map_while(Result::ok).collect();
        for source in sources {
            // Nobody else deletes, and a failure only delays the renewal to the next drain.
            let _ = self.spent.remove(&source);
        }
        binds
    }

    /// How many events have been left out since the maps were made.
    pub fn dropped(&self) -> Result<u64, Error> {
        self.dropped.get(&0, 0).during(|| "read the count of dropped bind events".into())
    }
}

impl AsRawFd for Binds {
    fn as_raw_fd(&self) -> RawFd {
        self.ring.as_raw_fd()
    }
}

fn decode(bytes: &[u8]) -> Option<Bind> {
    let bytes: &[u8; size_of::<BindEvent>()] = bytes.first_chunk()?;
    // SAFETY: the array has the event's size, and any bytes are a valid event.
    let event = unsafe { bytes.as_ptr().cast::<BindEvent>().read_unaligned() };

    let owner = u128::from(event.owner[0]) << 64 | u128::from(event.owner[1]);
    Some(Bind {
        time: Duration::from_nanos(event.time),
        netns: event.netns,
        protocol: if event.protocol == abi::UDP { Protocol::Udp } else { Protocol::Tcp },
        address: SocketAddr::new(from_words(event.address), event.port),
        dual_stack: event.flags & abi::DUAL_STACK != 0,
        outcome: match event.outcome {
            abi::BIND_ATTEMPTED => BindOutcome::Attempted,
            abi::BIND_SUCCEEDED => BindOutcome::Succeeded,
            abi::BIND_REFUSED => BindOutcome::Refused,
            _ => return None,
        },
        run: (event.flags & abi::FROM_RUN != 0).then_some(Tag { owner, member: event.member }),
        pid: (event.pid != 0).then_some(event.pid),
        command: crate::name(&event.command),
    })
}

fn to_words(address: IpAddr) -> abi::Address {
    let bits = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    };
    [96, 64, 32, 0].map(|shift| ((bits >> shift) as u32).to_be())
}

pub(crate) fn from_words(words: abi::Address) -> IpAddr {
    let bits = words.iter().fold(0, |bits, &word| bits << 32 | u128::from(u32::from_be(word)));
    Ipv6Addr::from_bits(bits).to_canonical()
}
