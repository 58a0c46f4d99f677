//! Keeps the holder's descriptors the same as ours, without ever waiting for it.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use serde::{Deserialize, Serialize};
use taskward_sys::{On, Result, clock};

use super::Attachment;
use crate::holder::{Connection, Key, Message};
use crate::protocol::{LogSpec, TaskId};

/// How soon we try again when there is no holder, or it has no room.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// A holder that is this far behind is disconnected, and gets the whole state when it answers again.
const MAX_UNSENT: usize = 1 << 17;

/// What a set of descriptors is. A later release's supervisor must be able to read it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Label {
    /// A task's standard output and error.
    Pipes(TaskId, LogSpec),
    /// Sockets that carry a container's output, to be read one after the other.
    Sockets(Attachment),
}

#[derive(Clone)]
pub struct Entry {
    pub key: Key,
    pub label: Label,
    pub descriptors: Vec<Arc<OwnedFd>>,
}

/// Our copy of the holder's state. It polls as readable when the holder has sent something.
pub struct Held {
    socket: PathBuf,
    epoll: OwnedFd,
    connection: Option<Connection>,
    is_synced: bool,
    retry_at: Option<Duration>,
    /// The entries, each with its position in the order of arrival.
    entries: HashMap<Key, (u64, Entry)>,
    arrivals: u64,
    /// The keys that the holder has yet to be told to keep or to forget.
    unsent: VecDeque<Key>,
}

impl Held {
    pub fn new(socket: PathBuf) -> Result<Self> {
        Ok(Self {
            socket,
            epoll: epoll::create(CreateFlags::CLOEXEC).on("create", "an epoll instance")?,
            connection: None,
            is_synced: false,
            retry_at: Some(Duration::ZERO),
            entries: HashMap::new(),
            arrivals: 0,
            unsent: VecDeque::new(),
        })
    }

    /// Whether we have all that the holder has.
    pub fn is_synced(&self) -> bool {
        self.is_synced
    }

    /// When [`Held::exchange`] is due, even if the holder sends nothing.
    pub fn deadline(&self) -> Option<Duration> {
        self.retry_at
    }

    pub fn keep(&mut self, entry: Entry) {
        let key = entry.key.clone();
        self.insert(entry);
        self.send(key);
    }

    pub fn forget(&mut self, key: Key) {
        self.entries.remove(&key);
        self.send(key);
    }

    /// Sends what is due, and returns what the holder has that is new to us.
    pub fn exchange(&mut self) -> Vec<Entry> {
        if self.retry_at.take_if(|at| *at <= clock::monotonic()).is_some() {
            if self.connection.is_none() && self.connect().is_err() {
                self.disconnect();
            }
            self.flush();
        }
        let mut new = Vec::new();
        while let Some(connection) = &self.connection {
            match connection.receive() {
                Ok((Message::Keep { key, label }, descriptors)) if !self.entries.contains_key(&key) => {
                    // A label that we cannot read is from a later release, and stays with the holder.
                    let Ok(label) = serde_json::from_str(&label) else { continue };
                    let entry =
                        Entry { key, label, descriptors: descriptors.into_iter().map(Arc::new).collect() };
                    self.insert(entry.clone());
                    new.push(entry);
                }
                Ok((Message::Synced, _)) => self.is_synced = true,
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => self.disconnect(),
            }
        }
        new
    }

    fn insert(&mut self, entry: Entry) {
        self.arrivals += 1;
        self.entries.insert(entry.key.clone(), (self.arrivals, entry));
    }

    fn connect(&mut self) -> Result<()> {
        let connection = Connection::open(&self.socket)?;
        connection.say(&Message::Subscribe).on("write to", &self.socket)?;
        epoll::add(&self.epoll, &connection, EventData::new_u64(0), EventFlags::IN)
            .on("watch", &self.socket)?;
        let mut entries: Vec<_> = self.entries.values().collect();
        entries.sort_by_key(|(arrival, _)| *arrival);
        self.unsent = entries.into_iter().map(|(_, entry)| entry.key.clone()).collect();
        self.connection = Some(connection);
        Ok(())
    }

    fn disconnect(&mut self) {
        if let Some(connection) = self.connection.take() {
            // Closing is not enough, since a child that has just forked has the descriptor too.
            let _ = epoll::delete(&self.epoll, &connection);
        }
        self.is_synced = false;
        self.unsent.clear();
        self.retry_at = Some(clock::monotonic() + RETRY_INTERVAL);
    }

    fn send(&mut self, key: Key) {
        if self.connection.is_some() {
            self.unsent.push_back(key);
            self.flush();
        }
    }

    fn flush(&mut self) {
        while let (Some(connection), Some(key)) = (&self.connection, self.unsent.front()) {
            let sent = match self.entries.get(key) {
                Some((_, entry)) => {
                    serde_json::to_string(&entry.label).map_err(io::Error::from).and_then(|label| {
                        connection.send(&Message::Keep { key: key.clone(), label }, &entry.descriptors)
                    })
                }
                None => connection.say(&Message::Forget(key.clone())),
            };
            match sent {
                Ok(()) => _ = self.unsent.pop_front(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && self.unsent.len() < MAX_UNSENT => {
                    self.retry_at.get_or_insert(clock::monotonic() + RETRY_INTERVAL);
                    return;
                }
                Err(_) => self.disconnect(),
            }
        }
    }
}

impl AsFd for Held {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
