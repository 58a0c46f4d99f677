//! Tells systemd that a process is ready, and then that it is alive. The usual crate's send can block.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

pub struct Notifier {
    socket: UnixDatagram,
    address: SocketAddr,
    watchdog: Option<Duration>,
}

impl Notifier {
    /// `None` unless a service manager is listening.
    pub fn from_environment() -> Option<Self> {
        let path = std::env::var_os("NOTIFY_SOCKET")?;
        let address = match path.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name),
            None => SocketAddr::from_pathname(&path),
        };
        let socket = UnixDatagram::unbound().ok()?;
        socket.set_nonblocking(true).ok()?;
        let number = |name| std::env::var(name).ok()?.parse::<u64>().ok();
        let is_ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
        let watchdog =
            number("WATCHDOG_USEC").filter(|&micros| micros > 0 && is_ours).map(Duration::from_micros);
        Some(Self { socket, address: address.ok()?, watchdog })
    }

    /// How often [`Self::alive`] is due. The interval is short enough that one lost message does no harm.
    pub fn interval(&self) -> Option<Duration> {
        self.watchdog.map(|watchdog| watchdog / 3)
    }

    /// Asks for this much more time for a start or a stop.
    pub fn extend_timeout(&self, time: Duration) {
        let message = format!("EXTEND_TIMEOUT_USEC={}", time.as_micros());
        let _ = self.socket.send_to_addr(message.as_bytes(), &self.address);
    }

    /// Feeds the watchdog. It also repeats that we are ready, in case that was lost, and extends the timeout for a
    /// drain.
    pub fn alive(&self) {
        let mut message = "READY=1".to_owned();
        if let Some(watchdog) = self.watchdog {
            message += &format!("\nWATCHDOG=1\nEXTEND_TIMEOUT_USEC={}", watchdog.as_micros());
        }
        let _ = self.socket.send_to_addr(message.as_bytes(), &self.address);
    }
}
