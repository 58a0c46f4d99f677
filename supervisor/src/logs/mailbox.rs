//! A value that one thread changes and another polls for.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use rustix::event::{EventfdFlags, eventfd};
use taskward_sys::{On, Result};

/// Readable from a `post` until the next `take`.
pub struct Mailbox<T> {
    contents: Mutex<T>,
    eventfd: OwnedFd,
}

impl<T: Default> Mailbox<T> {
    pub fn new() -> Result<Self> {
        let eventfd =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).on("create", "an eventfd")?;
        Ok(Self { contents: Mutex::default(), eventfd })
    }

    pub fn post(&self, change: impl FnOnce(&mut T)) {
        self.peek(change);
        // This fails only when the eventfd's counter is full, and it is then readable already.
        let _ = rustix::io::write(&self.eventfd, &1_u64.to_ne_bytes());
    }

    pub fn take<R>(&self, take: impl FnOnce(&mut T) -> R) -> R {
        // This fails only when the eventfd is already clear.
        let _ = rustix::io::read(&self.eventfd, &mut [0_u8; 8]);
        self.peek(take)
    }

    /// Gives access to the contents without changing whether the mailbox is readable.
    pub fn peek<R>(&self, look: impl FnOnce(&mut T) -> R) -> R {
        look(&mut self.contents.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl<T> AsFd for Mailbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}
