//! Socket diagnostics over netlink, as in `sock_diag(7)` and `linux/inet_diag.h`.
//!
//! Written out here because the crates for it can neither filter in the kernel nor give a socket's
//! cgroup, and a busy host has far too many sockets to fetch them all.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use taskward_model::ports::{Endpoint, Protocol, SocketState};
use taskward_sys::{On, Result};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const HEADER_BYTES: usize = 16;
const MESSAGE_BYTES: usize = 72;

const REQUEST_BYTECODE: u16 = 1;
const ATTRIBUTE_V6ONLY: u16 = 11;
const ATTRIBUTE_CGROUP_ID: u16 = 21;
const SOURCE_PORT_AT_LEAST: u8 = 2;
const SOURCE_PORT_AT_MOST: u8 = 3;

/// Every TCP state except `SYN_RECV`, `TIME_WAIT` and `NEW_SYN_RECV`, which no process holds. Bit 13 asks for TCP
/// sockets that are only bound, and kernels before 6.8 ignore it.
const STATES: u32 = 0x3ffe & !(1 << 3 | 1 << 6 | 1 << 12);
const STATE_ESTABLISHED: u8 = 1;
const STATE_CLOSE: u8 = 7;
const STATE_LISTEN: u8 = 10;
const UNCONNECTED: u32 = 1 << STATE_CLOSE | 1 << STATE_LISTEN | 1 << 13;

#[derive(Clone, Debug)]
pub struct Listed {
    pub protocol: Protocol,
    pub endpoint: Endpoint,
    pub state: SocketState,
    pub inode: u32,
    /// The other end, for a socket that is connected.
    pub peer: SocketAddr,
    /// The user who created it.
    pub uid: u32,
    /// The id of the cgroup in which the socket was created.
    pub cgroup: Option<u64>,
}

pub fn is_available() -> Result<()> {
    list(&(1..=1)).map(drop)
}

/// The open TCP and UDP sockets whose local port is in the range.
pub fn list(ports: &RangeInclusive<u16>) -> Result<Vec<Listed>> {
    list_in(STATES, ports)
}

/// The socket on this machine from which a TCP connection comes, if a process holds one.
pub fn connecting(from: SocketAddr, to: SocketAddr) -> Result<Option<Listed>> {
    let [from, to] = [from, to].map(|address| SocketAddr::new(address.ip().to_canonical(), address.port()));
    let is_it = |it: &Listed| (it.protocol, it.endpoint.address, it.peer) == (Protocol::Tcp, from, to);
    Ok(list_in(1 << STATE_ESTABLISHED, &(from.port()..=from.port()))?.into_iter().find(is_it))
}

/// The listening and unconnected sockets on any port.
pub fn unconnected() -> Result<Vec<Listed>> {
    list_in(UNCONNECTED, &(1..=u16::MAX))
}

/// Those of [`unconnected`] that can receive: a TCP socket that is only bound cannot.
pub fn listeners() -> Result<Vec<Listed>> {
    let mut sockets = unconnected()?;
    sockets.retain(|socket| socket.protocol == Protocol::Udp || socket.state == SocketState::Listening);
    Ok(sockets)
}

fn list_in(states: u32, ports: &RangeInclusive<u16>) -> Result<Vec<Listed>> {
    let mut found = Vec::new();
    for protocol in [Protocol::Tcp, Protocol::Udp] {
        for family in [AddressFamily::INET, AddressFamily::INET6] {
            dump(protocol, &request(protocol, family, states, ports), &mut found)
                .on("list the sockets of", protocol.to_string())?;
        }
    }
    Ok(found)
}

fn dump(protocol: Protocol, request: &[u8], found: &mut Vec<Listed>) -> rustix::io::Result<()> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    rustix::net::send(&socket, request, SendFlags::empty())?;
    let mut buffer = vec![0; 32 * 1024];
    loop {
        let (length, _) =
            rustix::io::retry_on_intr(|| rustix::net::recv(&socket, &mut buffer[..], RecvFlags::empty()))?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let length = field(rest, 0).map(u32::from_ne_bytes).ok_or(Errno::BADMSG)? as usize;
            let body = rest.get(HEADER_BYTES..length).ok_or(Errno::BADMSG)?;
            if field(rest, 4).map(u16::from_ne_bytes) != Some(SOCK_DIAG_BY_FAMILY) {
                // The last message, or an error: either way it holds a negated errno.
                return match field(body, 0).map_or(0, i32::from_ne_bytes) {
                    errno @ -4095..0 => Err(Errno::from_raw_os_error(-errno)),
                    _ => Ok(()),
                };
            }
            found.extend(parse(protocol, body));
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn request(protocol: Protocol, family: AddressFamily, states: u32, ports: &RangeInclusive<u16>) -> Vec<u8> {
    let number = if protocol == Protocol::Tcp { libc::IPPROTO_TCP } else { libc::IPPROTO_UDP };
    let mut body = vec![family.as_raw() as u8, number as u8, 0, 0];
    body.extend(states.to_ne_bytes());
    body.extend([0; 48]);

    // Each test gives how far to jump when true and when false. Landing on the end accepts the
    // socket, and landing past it rejects it.
    body.extend([20, REQUEST_BYTECODE].map(u16::to_ne_bytes).concat());
    for (test, past_the_end, port) in
        [(SOURCE_PORT_AT_LEAST, 20_u16, ports.start()), (SOURCE_PORT_AT_MOST, 12, ports.end())]
    {
        body.extend([[test, 8], past_the_end.to_ne_bytes(), [0, 0], port.to_ne_bytes()].concat());
    }

    let mut message = ((HEADER_BYTES + body.len()) as u32).to_ne_bytes().to_vec();
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    message.extend([SOCK_DIAG_BY_FAMILY, flags, 0, 0, 0, 0].map(u16::to_ne_bytes).concat());
    message.extend(body);
    message
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn parse(protocol: Protocol, body: &[u8]) -> Option<Listed> {
    let [family, state] = field(body, 0)?;
    let is_v6 = i32::from(family) == libc::AF_INET6;
    let address_at = |ip, port| {
        let ip =
            if is_v6 { IpAddr::from(field::<16>(body, ip)?) } else { IpAddr::from(field::<4>(body, ip)?) };
        Some(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(field(body, port)?)))
    };
    // A socket with no inode has been closed, or has yet to be accepted from a listener that we do see.
    let inode = field(body, 68).map(u32::from_ne_bytes).filter(|&inode| inode != 0)?;

    let (mut dual_stack, mut cgroup) = (is_v6, None);
    let mut attributes = body.get(MESSAGE_BYTES..)?;
    while let Some(length @ 4..) = field(attributes, 0).map(u16::from_ne_bytes) {
        match u16::from_ne_bytes(field(attributes, 2)?) {
            ATTRIBUTE_V6ONLY => dual_stack = field(attributes, 4) == Some([0]),
            ATTRIBUTE_CGROUP_ID => cgroup = field(attributes, 4).map(u64::from_ne_bytes),
            _ => {}
        }
        attributes = attributes.get(usize::from(length).next_multiple_of(4)..).unwrap_or_default();
    }

    let (address, peer, uid) = (address_at(8, 4)?, address_at(24, 6)?, u32::from_ne_bytes(field(body, 64)?));
    let state = match state {
        STATE_LISTEN => SocketState::Listening,
        STATE_CLOSE => SocketState::Bound,
        _ => SocketState::Connected,
    };
    Some(Listed { protocol, endpoint: Endpoint { address, dual_stack }, state, inode, peer, uid, cgroup })
}
