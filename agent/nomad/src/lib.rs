//! The protocol between a Nomad client node and its servers. It knows nothing of running tasks.
//!
//! One TCP connection, perhaps in TLS, carries yamux streams that either side may open. A stream
//! starts with a byte for its mode, and then carries msgpack values back to back.
//!
//! Nomad does not publish this protocol or negotiate a version of it, so only a test against a
//! release of the servers shows that it works with that release.

pub mod codec;
mod connection;
mod error;
pub mod json;
pub mod messages;
mod scalars;
mod stream;
mod tls;

pub use connection::{Caller, Connection, Driver};
pub use error::Error;
pub use scalars::{Bytes, Document, Time};
pub use stream::{Incoming, Opened, Outgoing, Receiver, Reply, Sender};
pub use tls::{Acceptor, Tls, TlsError, TlsFiles};
