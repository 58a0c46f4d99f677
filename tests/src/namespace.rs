//! A test's network namespace, and a pid namespace for those that want one.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

use crate::{Missing, write};

/// Moves this thread, and so all that it starts, to a new network namespace with only loopback.
pub(crate) fn isolate_network() -> Result<(), Missing> {
    unshare(CloneFlags::CLONE_NEWNET).map_err(|_| Missing("network namespaces"))?;
    configure("lo", libc::SIOCSIFFLAGS, |request| request.ifr_ifru.ifru_flags = libc::IFF_UP as i16);
    Ok(())
}

/// Assigns one more address to the loopback interface of the test's namespace.
pub fn add_address(address: Ipv4Addr) {
    let mut sa_data = [0; 14];
    // After the two bytes of a port.
    sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as libc::c_char));
    configure("lo:1", libc::SIOCSIFADDR, |request| {
        request.ifr_ifru.ifru_addr = libc::sockaddr { sa_family: libc::AF_INET as u16, sa_data };
    });
}

/// By ioctl, since a host need not have `ip`.
fn configure(interface: &str, operation: libc::c_ulong, fill: impl FnOnce(&mut libc::ifreq)) {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None).expect("a socket");
    // SAFETY: the struct is plain data, for which zeroes are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(interface.bytes()).for_each(|(to, from)| *to = from as libc::c_char);
    fill(&mut request);
    // SAFETY: both operations read one `ifreq`, which outlives the call.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), operation as _, &request) };
    assert_eq!(result, 0, "configure {interface}: {}", io::Error::last_os_error());
}

pub fn ipv6() -> Result<(), Missing> {
    UdpSocket::bind("[::1]:0").map(drop).map_err(|_| Missing("IPv6"))
}

/// Sets the ports that the kernel picks from. It takes the node as proof that this thread has left
/// the machine's own namespace.
pub fn set_ephemeral_ports(_: &crate::Node, low: u16, high: u16) {
    write("/proc/sys/net/ipv4/ip_local_port_range", &format!("{low} {high}"));
}

/// A pid namespace with its own `/proc`, as a container has.
pub(crate) struct PidNamespace {
    pub init: Child,
}

impl PidNamespace {
    pub fn new(mut init: Command) -> Result<Self, Missing> {
        let prepare = || {
            const NONE: Option<&std::ffi::CStr> = None;
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(NONE, c"/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
            mount(Some(c"proc"), c"/proc", Some(c"proc"), MsFlags::empty(), NONE)?;
            // SAFETY: ignoring a signal installs no handler. It makes the kernel reap init's orphans.
            unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
            Ok(())
        };
        // SAFETY: between fork and exec this only makes system calls, on constant strings.
        unsafe { init.pre_exec(prepare) };
        let init = on_spare_thread(|| {
            unshare(CloneFlags::CLONE_NEWPID)?;
            init.spawn()
        });
        Ok(Self { init: init.map_err(|_| Missing("pid namespaces"))? })
    }

    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        let open = |kind| File::open(format!("/proc/{}/ns/{kind}", self.init.id()));
        let (pids, mounts) = (open("pid")?, open("mnt")?);
        // SAFETY: between fork and exec this makes one system call.
        unsafe { command.pre_exec(move || Ok(setns(&mounts, CloneFlags::CLONE_NEWNS)?)) };
        on_spare_thread(|| {
            setns(&pids, CloneFlags::CLONE_NEWPID)?;
            command.spawn()
        })
    }
}

/// The choice of pid namespace for children sticks to the thread that made it.
fn on_spare_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().expect("the spawning thread ends well"))
}
