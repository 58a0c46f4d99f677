//! Finds the processes behind sockets, through `/proc`. This is the slow part of a scan.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use taskward_ebpf::PROBE_MARK;
use taskward_model::ports::Endpoint;
use taskward_sys::process::Pidfd;
use taskward_sys::{On, Result};

/// A process's descriptor.
#[derive(Clone, Copy)]
pub struct SocketFd {
    pub pid: u32,
    fd: i32,
}

impl SocketFd {
    fn path(self) -> String {
        format!("/proc/{}/fd/{}", self.pid, self.fd)
    }

    /// Reads only the link: following it could wait on whatever file it names.
    pub fn socket_inode(self) -> Option<u32> {
        std::fs::read_link(self.path())
            .ok()?
            .to_str()?
            .strip_prefix("socket:[")?
            .strip_suffix(']')?
            .parse()
            .ok()
    }
}

fn numbered<T: std::str::FromStr>(directory: &str) -> impl Iterator<Item = T> + use<T> {
    std::fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Visits sockets in pid order, so a forking server's first process comes before its workers.
fn each_socket(mut visit: impl FnMut(SocketFd, u32) -> ControlFlow<()>) {
    let mut handles = numbered("/proc")
        .flat_map(|pid| numbered(&format!("/proc/{pid}/fd")).map(move |fd| SocketFd { pid, fd }));
    let _ = handles.try_for_each(|handle| {
        handle.socket_inode().map_or(ControlFlow::Continue(()), |inode| visit(handle, inode))
    });
}

pub fn find(mut inodes: HashSet<u32>) -> HashMap<u32, SocketFd> {
    let mut found = HashMap::new();
    if !inodes.is_empty() {
        each_socket(|handle, inode| {
            if inodes.remove(&inode) {
                found.insert(inode, handle);
            }
            if inodes.is_empty() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
    }
    found
}

/// Finds TCP sockets that are bound but neither listening nor connected. Before Linux 6.8 nothing lists them, so we
/// duplicate each TCP socket that is not in `listed` and query it.
pub fn unlisted(mut listed: HashSet<u32>) -> Result<Vec<(Endpoint, u32)>> {
    let netns = own_netns()?;
    let mut found = Vec::new();
    each_socket(|handle, inode| {
        if listed.insert(inode) {
            found.extend(bound_endpoint(handle, netns).map(|endpoint| (endpoint, handle.pid)));
        }
        ControlFlow::Continue(())
    });
    Ok(found)
}

fn bound_endpoint(handle: SocketFd, netns: u64) -> Option<Endpoint> {
    let mut name = [0; 32];
    rustix::fs::getxattr(handle.path(), "system.sockprotoname", &mut name[..]).ok()?;
    if !name.starts_with(b"TCP") && !name.starts_with(b"MPTCP") {
        return None;
    }
    let socket = pidfd_getfd(Pidfd::open(handle.pid).ok()??, handle.fd, PidfdGetfdFlags::empty()).ok()?;
    let address = SocketAddr::try_from(rustix::net::getsockname(&socket).ok()?).ok()?;
    let dual_stack = address.is_ipv6() && sockopt::ipv6_v6only(&socket) == Ok(false);
    let address = SocketAddr::new(address.ip().to_canonical(), address.port());
    (address.port() != 0 && netns_of(&socket).ok()? == netns).then_some(Endpoint { address, dual_stack })
}

/// Binds a TCP socket with a mark that makes our BPF programs ignore it.
pub fn trial_bind(address: SocketAddr) -> std::io::Result<OwnedFd> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::Mark, &PROBE_MARK)?;
    rustix::net::bind(&socket, &address)?;
    Ok(socket)
}

/// The cookie by which BPF programs know our network namespace.
pub fn own_netns() -> Result<u64> {
    let socket = std::os::unix::net::UnixDatagram::unbound();
    socket.and_then(netns_of).on("identify", "the network namespace")
}

fn netns_of(socket: impl AsFd) -> std::io::Result<u64> {
    const SO_NETNS_COOKIE: i32 = 71;
    let (mut cookie, mut length) = (0_u64, size_of::<u64>() as libc::socklen_t);
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `length` bytes to `cookie`. No crate wraps this option.
    let result = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, (&raw mut cookie).cast(), &raw mut length)
    };
    if result == 0 { Ok(cookie) } else { Err(std::io::Error::last_os_error()) }
}
