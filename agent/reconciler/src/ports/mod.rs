//! The ports of the agent's network namespace: the kernel's guard, and scans of the open sockets.

mod failed_bind;
mod guard;
mod holders;
mod scan;

pub use failed_bind::explain as explain_bind;
pub use guard::Guard;
pub use scan::{Scanner, Scope};

/// The ports that the kernel gives to sockets that ask for none.
pub fn ephemeral_ports() -> Option<std::ops::RangeInclusive<u16>> {
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut bounds = range.split_whitespace().map(|bound| bound.parse::<u16>().ok());
    Some(bounds.next()??..=bounds.next()??)
}
