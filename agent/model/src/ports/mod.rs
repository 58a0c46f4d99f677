//! Ports: who may have one ([`Leases`]), who does ([`Socket`]), and where the two differ ([`judge`]).

pub mod judge;
mod leases;

use std::fmt;
use std::net::{IpAddr, SocketAddr};

pub use leases::{HostNetwork, LeaseError, Leases, Pool};
use serde::{Deserialize, Serialize};

use crate::ids::{AllocId, TaskName};

/// A port that an allocation has been given, for TCP and UDP.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub label: String,
    pub address: SocketAddr,
    pub kind: PortKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PortKind {
    Static,
    Dynamic,
    /// The job accepts collisions, so there is no lease.
    Shared,
}

impl Port {
    pub fn is_leased(&self) -> bool {
        self.kind != PortKind::Shared
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint { address: self.address, dual_stack: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        })
    }
}

/// What a socket is bound to. A mapped IPv4 address is written as IPv4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// An IPv6 wildcard that takes IPv4 too.
    pub dual_stack: bool,
}

impl Endpoint {
    pub fn port(&self) -> u16 {
        self.address.port()
    }

    /// Whether some traffic could go to either. The kernel's guard decides the same way.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.port() == other.port() && (self.covers(other.address.ip()) || other.covers(self.address.ip()))
    }

    fn covers(&self, other: IpAddr) -> bool {
        match self.address.ip() {
            own if !own.is_unspecified() => own == other,
            IpAddr::V4(_) => other.is_ipv4(),
            IpAddr::V6(_) => other.is_ipv6() || self.dual_stack,
        }
    }
}

/// A process, as far as it is known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Party {
    pub pid: Option<u32>,
    /// The process's name, never its arguments.
    pub command: Option<String>,
    /// Set if the process belongs to one of our allocations.
    pub alloc: Option<AllocId>,
    pub task: Option<TaskName>,
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let process = match (self.pid, &self.command) {
            (Some(pid), Some(command)) => Some(format!("{command:?} (pid {pid})")),
            (Some(pid), None) => Some(format!("pid {pid}")),
            (None, Some(command)) => Some(format!("{command:?}")),
            (None, None) => None,
        };
        match (process, self.alloc) {
            (Some(process), Some(alloc)) => write!(f, "{process} of allocation {}", alloc.short()),
            (Some(process), None) => write!(f, "host process {process}"),
            (None, Some(alloc)) => write!(f, "allocation {}", alloc.short()),
            (None, None) => f.write_str("a process that this pid namespace cannot see"),
        }
    }
}

/// A socket that is open now.
#[derive(Clone, Debug, PartialEq)]
pub struct Socket {
    pub protocol: Protocol,
    pub endpoint: Endpoint,
    pub state: SocketState,
    pub holder: Party,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SocketState {
    Listening,
    Bound,
    Connected,
}

/// A bind that the kernel reported. The socket may be closed by now.
#[derive(Clone, Debug, PartialEq)]
pub struct Bind {
    pub protocol: Protocol,
    pub endpoint: Endpoint,
    pub outcome: BindOutcome,
    pub by: Party,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindOutcome {
    Attempted,
    Succeeded,
    Refused,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collision {
    pub kind: CollisionKind,
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub holder: Party,
    /// The process whose bind failed, unless it was the allocation's own start that was held up.
    pub contender: Option<Party>,
}

/// The kind of collision, as seen by the allocation that it is reported to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CollisionKind {
    /// Someone else has, or had, our port.
    Held,
    /// We have our port, and so does someone else.
    Shared,
    /// The static port that we need is another allocation's.
    Leased,
    /// The guard refused us another allocation's port.
    Refused,
    /// Someone else tried our port, and did not get it.
    Attempted,
}

impl CollisionKind {
    pub const ALL: [Self; 5] = [Self::Held, Self::Shared, Self::Leased, Self::Refused, Self::Attempted];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Held => "held",
            Self::Shared => "shared",
            Self::Leased => "leased",
            Self::Refused => "refused",
            Self::Attempted => "attempted",
        }
    }
}

impl Collision {
    /// Whether the collision could make the allocation fail.
    pub fn is_harmful(&self) -> bool {
        self.kind != CollisionKind::Attempted
    }

    /// Whether this is the same collision as `other`. A contender's pid is ignored, since it changes at each retry.
    pub fn repeats(&self, other: &Self) -> bool {
        let culprit = |collision: &Self| match &collision.contender {
            Some(contender) => (None, contender.command.clone(), contender.alloc),
            None => (collision.holder.pid, None, collision.holder.alloc),
        };
        (self.kind, self.protocol, self.address.port(), culprit(self))
            == (other.kind, other.protocol, other.address.port(), culprit(other))
    }
}

impl fmt::Display for Collision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { protocol, holder, .. } = self;
        let port = format!("port {}/{protocol} on {}", self.address.port(), self.address.ip());
        let contender = self.contender.clone().unwrap_or_default();
        match self.kind {
            CollisionKind::Held => write!(f, "{port} is held by {holder}"),
            CollisionKind::Shared => write!(f, "{port} is shared with {holder}, which may take its traffic"),
            CollisionKind::Leased => write!(f, "{port} is leased to {holder}"),
            CollisionKind::Refused => {
                write!(f, "a bind of {port} was refused, because it is leased to {holder}")
            }
            CollisionKind::Attempted => {
                write!(f, "{contender} tried to bind {port}, which is this allocation's")
            }
        }
    }
}

#[cfg(test)]
mod tests;
