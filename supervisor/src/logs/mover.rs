//! The log thread. It takes one pipeful from each ready stream in turn, so a flood delays the
//! others by one write.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use taskward_sys::confined::Dir;
use taskward_sys::{On, Result};

use super::mailbox::Mailbox;
use super::sink::Sink;
use super::{News, Order, Stream};
use crate::protocol::TaskId;

const ORDERS: u64 = 0;
/// A splice holds the pipe's lock, on which the writer spins. So after a move of about one write, a
/// flood is given a moment to fill its pipe.
const PART_OF_A_FLOOD: Range<u64> = 32 << 10..512 << 10;
const GATHER: Duration = Duration::from_micros(100);

struct Mover {
    allocs: Dir,
    epoll: OwnedFd,
    orders: Arc<Mailbox<HashMap<TaskId, Order>>>,
    news: Arc<Mailbox<News>>,
    /// By epoll token.
    sinks: HashMap<u64, (TaskId, Sink)>,
    tokens: HashMap<TaskId, [u64; 2]>,
    last_token: u64,
}

pub fn spawn(
    allocs: &Path,
    orders: Arc<Mailbox<HashMap<TaskId, Order>>>,
    news: Arc<Mailbox<News>>,
) -> Result<()> {
    let epoll = epoll::create(CreateFlags::CLOEXEC).on("create", "an epoll instance")?;
    epoll::add(&epoll, &*orders, EventData::new_u64(ORDERS), EventFlags::IN).on("watch", "the log orders")?;
    let (sinks, tokens) = Default::default();
    let mover =
        Mover { allocs: Dir::trusted(allocs)?, epoll, orders, news, sinks, tokens, last_token: ORDERS };
    let work = move || {
        let Err(error) = mover.run();
        // Tasks would block for ever on their pipes. A successor starts afresh.
        eprintln!("{error}");
        std::process::exit(1)
    };
    std::thread::Builder::new().name("logs".into()).spawn(work).map(drop).on("start", "the log thread")
}

impl Mover {
    fn run(mut self) -> Result<Infallible> {
        let mut events = Vec::with_capacity(64);
        loop {
            match epoll::wait(&self.epoll, spare_capacity(&mut events), None) {
                Err(Errno::INTR) => continue,
                other => other.on("wait on", "the log pipes")?,
            };
            let mut moved = 0;
            for event in events.drain(..) {
                match event.data.u64() {
                    ORDERS => {
                        let orders = self.orders.take(std::mem::take);
                        orders.into_iter().try_for_each(|(task, order)| self.obey(task, order))?;
                    }
                    token => moved += self.pump(token),
                }
            }
            if PART_OF_A_FLOOD.contains(&moved) {
                std::thread::sleep(GATHER);
            }
        }
    }

    fn obey(&mut self, task: TaskId, order: Order) -> Result<()> {
        if let (Some(pipes), Some(spec)) = (order.pipes, &order.spec) {
            self.close(&task);
            let tokens = [self.last_token + 1, self.last_token + 2];
            self.last_token += 2;
            for ((pipe, stream), token) in pipes.into_iter().zip(Stream::BOTH).zip(tokens) {
                epoll::add(&self.epoll, &pipe, EventData::new_u64(token), EventFlags::IN)
                    .on("watch the pipe of", task.name.as_str())?;
                self.sinks
                    .insert(token, (task.clone(), Sink::new(pipe, spec.clone(), task.name.clone(), stream)));
            }
            self.tokens.insert(task.clone(), tokens);
        }

        // Every order moves what is there, which also makes the files of a task that never prints.
        for token in self.tokens.get(&task).copied().into_iter().flatten() {
            if let (Some((_, sink)), Some(spec)) = (self.sinks.get_mut(&token), &order.spec) {
                sink.spec = spec.clone();
            }
            self.pump(token);
        }
        if order.close {
            self.close(&task);
        }
        if let Some(run) = order.flush {
            self.news.post(|news| _ = news.flushed.insert(task, run));
        }
        Ok(())
    }

    fn close(&mut self, task: &TaskId) {
        for token in self.tokens.remove(task).into_iter().flatten() {
            if let Some((_, sink)) = self.sinks.remove(&token) {
                // Closing is not enough, since a child that has just forked has the pipe too.
                let _ = epoll::delete(&self.epoll, &sink.pipe);
            }
        }
    }

    fn pump(&mut self, token: u64) -> u64 {
        let Some((task, sink)) = self.sinks.get_mut(&token) else { return 0 };
        sink.pump(&self.allocs).unwrap_or_else(|loss| {
            self.news.post(|news| {
                let trouble = news.trouble.entry(task.clone()).or_default();
                trouble.dropped_bytes += loss.bytes;
                trouble.cause = loss.cause.to_string();
            });
            0
        })
    }
}
