//! The holder: a process that does nothing but keep descriptors open.
//!
//! Unread output lasts only while someone has its pipe or socket open. The holder has them all, so
//! the output survives when a task ends while the agent and the supervisor are both dead. If the
//! holder dies instead, the supervisor hands everything to its successor.
//!
//! A holder is not replaced at an upgrade, so this protocol never changes within the socket's
//! name. That is why the holder treats labels as plain text.

mod server;

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize};
use taskward_sys::Result;

pub use self::server::serve;
use crate::layout::with_socket_path;

const MAX_MESSAGE_BYTES: usize = 16 * 1024;
const MAX_DESCRIPTORS: usize = 4;

/// Identifies one set of descriptors.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    /// A second set of the same name is refused until the peer of the first one's last descriptor
    /// has hung up. So two connections never carry the same output.
    pub name: String,
    pub serial: u64,
}

/// One JSON value in each packet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// Comes with the descriptors. The holder passes it on to its subscriber.
    Keep {
        key: Key,
        label: String,
    },
    /// The answer to `Keep`, for anyone but the subscriber.
    Kept,
    Forget(Key),
    /// Asks for all that the holder has, oldest first, and for all that others give it later.
    Subscribe,
    /// The subscriber has been sent all that the holder had.
    Synced,
}

pub struct Connection(OwnedFd);

fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        flags | SocketFlags::CLOEXEC,
        None,
    )?)
}

impl Connection {
    /// Connects to the holder. No call on the connection blocks.
    pub fn open(path: &Path) -> Result<Self> {
        with_socket_path("connect to", path, |path| {
            let socket = socket(SocketFlags::NONBLOCK)?;
            rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
            Ok(Self(socket))
        })
    }

    /// Accepts a connection, on which a send waits for room up to the timeout.
    fn accept(listener: &OwnedFd, send_timeout: Duration) -> io::Result<Self> {
        let socket = rustix::net::accept_with(listener, SocketFlags::CLOEXEC)?;
        set_socket_timeout(&socket, Timeout::Send, Some(send_timeout))?;
        Ok(Self(socket))
    }

    pub fn send(&self, message: &Message, descriptors: &[impl AsFd]) -> io::Result<()> {
        let descriptors: Vec<BorrowedFd<'_>> = descriptors.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&descriptors)) {
            return Err(io::Error::other("too many descriptors for one message"));
        }
        let bytes = serde_json::to_vec(message)?;
        rustix::net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Sends a message that has no descriptors.
    pub fn say(&self, message: &Message) -> io::Result<()> {
        self.send(message, &[] as &[OwnedFd])
    }

    /// Fails with `WouldBlock` if no message is waiting.
    pub fn receive(&self) -> io::Result<(Message, Vec<OwnedFd>)> {
        let mut bytes = [0; MAX_MESSAGE_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received =
            rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?;
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        if received.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if received.flags.intersects(ReturnFlags::TRUNC | ReturnFlags::CTRUNC) {
            return Err(io::Error::other("a message is too long, or there is no room for its descriptors"));
        }
        Ok((serde_json::from_slice(&bytes[..received.bytes])?, descriptors))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_messages_of_version_1_are_unchanged() {
        let key = Key { name: "a".into(), serial: 1 };
        let keep = Message::Keep { key: key.clone(), label: "b".into() };
        let messages = [keep, Message::Kept, Message::Forget(key), Message::Subscribe, Message::Synced];
        let expected = concat!(
            r#"[{"Keep":{"key":{"name":"a","serial":1},"label":"b"}},"Kept","#,
            r#"{"Forget":{"name":"a","serial":1}},"Subscribe","Synced"]"#
        );
        assert_eq!(serde_json::to_string(&messages).unwrap(), expected);
    }
}
