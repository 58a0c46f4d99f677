//! A connection to one server, as the parts of the client share it.

use std::sync::Arc;
use std::time::Duration;

use taskward_hooks::clients::ServerRpc;

use crate::Member;

/// A server holds a call for 5 s while it has no leader.
pub const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Session {
    pub member: Arc<Member>,
    pub rpc: ServerRpc,
}
