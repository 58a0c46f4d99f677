//! The holder's loop.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SocketAddrUnix, SocketFlags};
use taskward_sys::notify::Notifier;
use taskward_sys::{On, limits, lock};

use super::{Connection, Key, Message, socket};
use crate::Error;
use crate::layout::{Layout, with_socket_path};

/// A peer that reads nothing for this long is dropped. It starts afresh when it reconnects.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);

struct Entry {
    key: Key,
    label: String,
    descriptors: Vec<OwnedFd>,
}

#[derive(Default)]
struct Holder {
    /// The entries, in the order in which they arrived.
    entries: BTreeMap<u64, Entry>,
    by_name: HashMap<String, Vec<u64>>,
    /// The peers, in the order in which they connected, so a dead agent's last request comes before a new agent's
    /// first.
    peers: BTreeMap<u64, Connection>,
    subscriber: Option<u64>,
    last_number: u64,
}

/// Keeps the descriptors that it is given open, until it is killed.
pub fn serve(layout: &Layout) -> Result<Infallible, Error> {
    let _lock = lock::acquire(&layout.holder_lock())?.ok_or(Error::AlreadyRunning("holder"))?;
    limits::raise_open_files();
    let path = layout.holder_socket();
    let _ = std::fs::remove_file(&path);
    let listener = with_socket_path("listen on", &path, |path| {
        let listener = socket(SocketFlags::NONBLOCK)?;
        rustix::net::bind(&listener, &SocketAddrUnix::new(path)?)?;
        rustix::net::listen(&listener, libc::SOMAXCONN)?;
        Ok(listener)
    })?;
    Notifier::from_environment().iter().for_each(Notifier::alive);

    let mut holder = Holder::default();
    loop {
        let peers = holder.peers.values().map(|peer| PollFd::new(peer, PollFlags::IN));
        let mut waits: Vec<_> = peers.chain([PollFd::new(&listener, PollFlags::IN)]).collect();
        match poll(&mut waits, None) {
            Err(Errno::INTR) => continue,
            other => other.on("wait on", &path)?,
        };
        match Connection::accept(&listener, SEND_TIMEOUT) {
            Ok(peer) => holder.admit(peer),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // We are out of descriptors. Exiting would close all that we hold.
            Err(_) => std::thread::sleep(Duration::from_millis(100)),
        }
        for peer in holder.peers.keys().copied().collect::<Vec<_>>() {
            let Err(error) = holder.serve(peer);
            if error.kind() != io::ErrorKind::WouldBlock {
                holder.peers.remove(&peer);
            }
        }
    }
}

impl Holder {
    fn admit(&mut self, peer: Connection) {
        self.last_number += 1;
        self.peers.insert(self.last_number, peer);
    }

    /// Handles a peer's messages until there are no more for now.
    fn serve(&mut self, peer: u64) -> io::Result<Infallible> {
        loop {
            match self.peers.get(&peer).ok_or(io::ErrorKind::NotConnected)?.receive()? {
                (Message::Keep { key, label }, descriptors) => {
                    self.keep(peer, Entry { key, label, descriptors })
                }
                (Message::Forget(key), _) => self.forget(&key),
                (Message::Subscribe, _) => {
                    self.subscriber = Some(peer);
                    let send_all = |to: &Connection| {
                        self.entries.values().try_for_each(|entry| entry.send(to))?;
                        to.say(&Message::Synced)
                    };
                    self.peers.retain(|&number, to| number != peer || send_all(to).is_ok());
                }
                (Message::Kept | Message::Synced, _) => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
    }

    fn keep(&mut self, sender: u64, entry: Entry) {
        let namesakes = self.by_name.entry(entry.key.name.clone()).or_default();
        let mut held = namesakes.iter().filter_map(|number| self.entries.get(number));
        let is_new = held.all(|held| held.key != entry.key && held.has_hung_up());
        if is_new {
            self.last_number += 1;
            namesakes.push(self.last_number);
        }
        if self.subscriber != Some(sender) {
            // Send to the subscriber first, so that it has the descriptors before the sender acts on the answer.
            if is_new {
                self.peers.retain(|&number, to| Some(number) != self.subscriber || entry.send(to).is_ok());
            }
            self.peers.retain(|&number, to| number != sender || to.say(&Message::Kept).is_ok());
        }
        if is_new {
            self.entries.insert(self.last_number, entry);
        }
    }

    fn forget(&mut self, key: &Key) {
        let Some(namesakes) = self.by_name.get_mut(&key.name) else { return };
        let has_key = |number: &u64| self.entries.get(number).is_some_and(|entry| entry.key == *key);
        if let Some(place) = namesakes.iter().position(has_key) {
            self.entries.remove(&namesakes.remove(place));
        }
        if namesakes.is_empty() {
            self.by_name.remove(&key.name);
        }
    }
}

impl Entry {
    fn send(&self, to: &Connection) -> io::Result<()> {
        to.send(&Message::Keep { key: self.key.clone(), label: self.label.clone() }, &self.descriptors)
    }

    fn has_hung_up(&self) -> bool {
        self.descriptors.last().is_none_or(|last| {
            poll(&mut [PollFd::new(last, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
        })
    }
}
