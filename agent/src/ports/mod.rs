//! The ports of the agent's network namespace: the kernel's guard, and scans of the open sockets.

mod diag;
mod guard;
mod holders;
mod scan;

pub use diag::{Listed, is_available as diagnostics_work, unconnected};
pub use guard::Guard;
pub use scan::{Scanner, Scope};
