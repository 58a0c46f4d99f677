//! Makes the kernel forget the flows that it forwards to an address.
//!
//! Removing a rule does not. A UDP client that keeps its port would go on being sent to the old
//! address for as long as it keeps talking.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddrV4};

use rustix::io::Result;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const HEADER: usize = 16;
/// Netlink message types: the conntrack subsystem in the high byte, and the operation in the low byte.
const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
/// The nested attributes that lead to a flow's reply source: the reply tuple, its addresses, the IPv4 source.
const REPLY_SOURCE: [u16; 3] = [2, 1, 1];
/// The same for its port: the reply tuple, its protocol, the source port.
const REPLY_PORT: [u16; 3] = [2, 2, 2];
/// The netfilter header: the address family, a version and an id.
const PREAMBLE: [u8; 4] = [libc::AF_INET as u8, 0, 0, 0];

/// Deletes the conntrack entries that forward to this address. This blocks.
pub fn forget(address: Ipv4Addr) -> Result<()> {
    delete_where(|flow| find(flow, REPLY_SOURCE) == Some(&address.octets()))
}

/// Deletes the entries for these ports of the host that were made while no rule forwarded them. This blocks.
pub fn forget_unforwarded(ports: &[SocketAddrV4]) -> Result<()> {
    let source = |flow: &[u8]| {
        let address: [u8; 4] = find(flow, REPLY_SOURCE)?.try_into().ok()?;
        Some(SocketAddrV4::new(address.into(), u16::from_be_bytes(find(flow, REPLY_PORT)?.try_into().ok()?)))
    };
    let ports: HashSet<_> = ports.iter().collect();
    delete_where(|flow| source(flow).is_some_and(|source| ports.contains(&source)))
}

fn find(flow: &[u8], path: [u16; 3]) -> Option<&[u8]> {
    path.into_iter().try_fold(flow.get(PREAMBLE.len()..)?, attribute)
}

fn delete_where(is_stale: impl Fn(&[u8]) -> bool) -> Result<()> {
    let open = || {
        rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            Some(netlink::NETFILTER),
        )
    };
    let (list, delete, mut buffer) = (open()?, open()?, vec![0; 1 << 16]);
    rustix::net::send(&list, &message(GET, libc::NLM_F_DUMP, &PREAMBLE), SendFlags::empty())?;
    loop {
        let (length, _) = rustix::net::recv(&list, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..length];
        while let Some((&[a, b, c, d, e, f, ..], _)) = rest.split_first_chunk::<HEADER>() {
            let (length, kind) = (u32::from_ne_bytes([a, b, c, d]) as usize, u16::from_ne_bytes([e, f]));
            // This is the end of the list, or an error from a kernel without connection tracking.
            let Some(flow) = rest.get(HEADER..length).filter(|_| i32::from(kind) >= libc::NLMSG_MIN_TYPE)
            else {
                return Ok(());
            };
            if is_stale(flow) {
                rustix::net::send(&delete, &message(DELETE, 0, flow), SendFlags::empty())?;
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn message(kind: u16, flags: i32, body: &[u8]) -> Vec<u8> {
    let (length, flags) = ((HEADER + body.len()) as u32, (libc::NLM_F_REQUEST | flags) as u16);
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat()
}

fn attribute(mut all: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let &[a, b, c, d] = all.first_chunk()?;
        let (length, kind) = (usize::from(u16::from_ne_bytes([a, b])), u16::from_ne_bytes([c, d]));
        let value = all.get(4..length)?;
        if kind & libc::NLA_TYPE_MASK as u16 == wanted {
            return Some(value);
        }
        all = all.get(length.next_multiple_of(4)..)?;
    }
}
