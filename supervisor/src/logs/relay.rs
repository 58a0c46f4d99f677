//! Moves a container's output from the Engine's socket into its task's pipes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use taskward_sys::clock;
use taskward_sys::process::Pidfd;

use super::frames;
use crate::holder::Key;
use crate::protocol::{LogSpec, RunId};

/// A busy container yields to the other tasks after this many steps.
const STEPS_AT_A_TIME: usize = 256;
/// The Engine stops reading a container's output when it has this much that we have not taken.
const ENGINE_BUFFER_BYTES: u64 = 1_000_000;
/// After a container's exit the Engine waits this long for room, and then drops what it has not read.
const ENGINE_EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Describes the sockets that carry one run's output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub run: RunId,
    pub logs: LogSpec,
    /// The output of a container with a terminal is one plain stream.
    pub is_framed: bool,
    /// The process that listens on the Engine's socket.
    pub engine_pid: Option<u32>,
}

pub struct Relay {
    pub key: Key,
    pub attachment: Attachment,
    /// The sockets to read in turn. The first is the current one.
    sockets: Vec<Arc<OwnedFd>>,
    last_served: Option<Duration>,
    /// When we last resumed after a pause. The next field counts the bytes moved since then.
    resumed_unix_nanos: i64,
    bytes_since_resumed: u64,
    /// The stream broke off, or ended because the Engine did.
    pub is_cut: bool,
}

impl Relay {
    pub fn new(key: Key, attachment: Attachment, sockets: Vec<Arc<OwnedFd>>) -> Self {
        Self {
            key,
            attachment,
            sockets,
            last_served: None,
            resumed_unix_nanos: 0,
            bytes_since_resumed: 0,
            is_cut: false,
        }
    }

    /// The socket being read, or `None` once all have ended.
    pub fn socket(&self) -> Option<&Arc<OwnedFd>> {
        self.sockets.first()
    }

    /// Whether no output was ever read. The container may never have started, and then the Engine never hangs up.
    pub fn has_carried_nothing(&self) -> bool {
        self.sockets.iter().all(|socket| !frames::has_been_read(socket.as_fd()))
    }

    pub fn pump(&mut self, pipes: [BorrowedFd<'_>; 2]) {
        let now = clock::monotonic();
        if self.last_served.replace(now).is_none_or(|last| now - last >= ENGINE_EXIT_TIMEOUT) {
            (self.resumed_unix_nanos, self.bytes_since_resumed) = (clock::unix_nanos(), 0);
        }
        for _ in 0..STEPS_AT_A_TIME {
            let Some(socket) = self.sockets.first() else { return };
            let stepped = match self.attachment.is_framed {
                true => frames::step(socket.as_fd(), pipes),
                false => frames::step_unframed(socket.as_fd(), pipes[0]),
            };
            match stepped {
                Ok(Some(moved)) => self.bytes_since_resumed += moved as u64,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                ended => {
                    self.is_cut |= ended.is_err() || self.has_engine_ended();
                    self.sockets.remove(0);
                }
            }
        }
    }

    /// Whether the Engine's buffer was full for longer than it waits after an exit at this time.
    pub fn may_have_overflowed(&self, exit_unix_nanos: i64) -> bool {
        let pause = self.resumed_unix_nanos.saturating_sub(exit_unix_nanos);
        i128::from(pause) >= ENGINE_EXIT_TIMEOUT.as_nanos().cast_signed()
            && self.bytes_since_resumed >= ENGINE_BUFFER_BYTES
    }

    fn has_engine_ended(&self) -> bool {
        let has_ended =
            |engine: Option<Pidfd>| engine.is_none_or(|engine| engine.wait_for_exit(Duration::ZERO));
        self.attachment.engine_pid.is_some_and(|pid| Pidfd::open(pid).is_ok_and(has_ended))
    }
}
