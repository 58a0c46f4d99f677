//! The log thread. It takes one pipeful from each ready stream in turn, so a flood delays the
//! others by one write.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use taskward_sys::confined::Dir;
use taskward_sys::{On, Result};

use super::mailbox::Mailbox;
use super::relay::Relay;
use super::sink::Sink;
use super::{News, Order, Stream};
use crate::protocol::TaskId;

/// An epoll token is an output's number times this, plus the index of a sink or `RELAY`.
const TOKENS_PER_OUTPUT: u64 = 3;
const RELAY: u64 = 2;
/// Outputs are numbered from 1, so this token is none of theirs.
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
    outputs: HashMap<u64, Output>,
    numbers: HashMap<TaskId, u64>,
    last_number: u64,
}

/// All that is moved for one task.
struct Output {
    task: TaskId,
    sinks: [Sink; 2],
    /// Only the first is read, which keeps the output of successive containers in order.
    relays: VecDeque<Relay>,
    watched_socket: Option<Arc<OwnedFd>>,
    /// The run that waits for its output to be moved.
    flush: Option<u32>,
    /// The latest run that is known to have had no container.
    abandoned: Option<u32>,
    is_closing: bool,
}

pub fn spawn(
    allocs: &Path,
    orders: Arc<Mailbox<HashMap<TaskId, Order>>>,
    news: Arc<Mailbox<News>>,
) -> Result<()> {
    let epoll = epoll::create(CreateFlags::CLOEXEC).on("create", "an epoll instance")?;
    epoll::add(&epoll, &*orders, EventData::new_u64(ORDERS), EventFlags::IN).on("watch", "the log orders")?;
    let (outputs, numbers) = Default::default();
    let mover =
        Mover { allocs: Dir::trusted(allocs)?, epoll, orders, news, outputs, numbers, last_number: 0 };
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
                    token if token % TOKENS_PER_OUTPUT == RELAY => self.relay(token / TOKENS_PER_OUTPUT)?,
                    token => {
                        moved += self.pump(token / TOKENS_PER_OUTPUT, (token % TOKENS_PER_OUTPUT) as usize)
                    }
                }
            }
            if PART_OF_A_FLOOD.contains(&moved) {
                std::thread::sleep(GATHER);
            }
        }
    }

    fn watch(&self, descriptor: impl AsFd, number: u64, offset: u64) -> Result<()> {
        let token = EventData::new_u64(number * TOKENS_PER_OUTPUT + offset);
        epoll::add(&self.epoll, descriptor, token, EventFlags::IN).on("watch", "a task's output")
    }

    /// Closing is not enough, since the holder has the descriptor too.
    fn unwatch(&self, descriptor: impl AsFd) {
        let _ = epoll::delete(&self.epoll, descriptor);
    }

    fn obey(&mut self, task: TaskId, order: Order) -> Result<()> {
        let number = match self.numbers.get(&task) {
            Some(&number) => number,
            None => self.open(task, &order)?,
        };
        if let Some(output) = self.outputs.get_mut(&number) {
            output.sinks.iter_mut().for_each(|sink| sink.spec = order.spec.clone());
            output.relays.extend(order.relays);
            output.flush = output.flush.max(order.flush);
            output.abandoned = output.abandoned.max(order.abandoned);
            output.is_closing = order.close;
        }
        // Every order moves what is there, which also makes the files of a task that never prints.
        self.pump_both(number);
        self.relay(number)
    }

    fn open(&mut self, task: TaskId, order: &Order) -> Result<u64> {
        self.last_number += 1;
        let sinks = Stream::BOTH.map(|stream| {
            Sink::new(
                Arc::clone(&order.pipes[stream as usize]),
                order.spec.clone(),
                task.name.clone(),
                stream,
            )
        });
        sinks.iter().try_for_each(|sink| self.watch(&sink.pipe, self.last_number, sink.stream as u64))?;
        self.numbers.insert(task.clone(), self.last_number);
        let (relays, watched_socket, flush, abandoned) = Default::default();
        let output = Output { task, sinks, relays, watched_socket, flush, abandoned, is_closing: false };
        self.outputs.insert(self.last_number, output);
        Ok(self.last_number)
    }

    /// Moves what the task's relays have, and then does what was waiting for their end.
    fn relay(&mut self, number: u64) -> Result<()> {
        while let Some(ended) = self.outputs.get_mut(&number).and_then(Output::pump_relay) {
            self.pump_both(number);
            self.news.post(|news| news.ended_relays.push(ended));
        }
        let Some(mut output) = self.outputs.remove(&number) else { return Ok(()) };
        let socket = output.relays.front().and_then(Relay::socket).cloned();
        if socket.as_ref().map(Arc::as_ptr) != output.watched_socket.as_ref().map(Arc::as_ptr) {
            output.watched_socket.inspect(|socket| self.unwatch(socket));
            socket.iter().try_for_each(|socket| self.watch(socket, number, RELAY))?;
            output.watched_socket = socket;
        }
        let is_moved = |run: &mut u32| output.relays.iter().all(|relay| relay.attachment.run.number > *run);
        if let Some(run) = output.flush.take_if(is_moved) {
            self.news.post(|news| _ = news.flushed.insert(output.task.clone(), run));
        }
        if output.is_closing && output.relays.is_empty() {
            output.sinks.iter().for_each(|sink| self.unwatch(&sink.pipe));
            self.numbers.remove(&output.task);
            self.news.post(|news| _ = news.closed.insert(output.task));
        } else {
            self.outputs.insert(number, output);
        }
        Ok(())
    }

    fn pump_both(&mut self, number: u64) {
        for stream in Stream::BOTH {
            self.pump(number, stream as usize);
        }
    }

    fn pump(&mut self, number: u64, sink: usize) -> u64 {
        let Some(output) = self.outputs.get_mut(&number) else { return 0 };
        output.sinks[sink].pump(&self.allocs).unwrap_or_else(|loss| {
            self.news.post(|news| news.add_trouble(&output.task, loss.bytes, loss.cause.to_string()));
            0
        })
    }
}

impl Output {
    /// Reads from the first relay, and returns it if it has ended or will never carry anything.
    fn pump_relay(&mut self) -> Option<Relay> {
        let latest = self.relays.back()?.attachment.run.number;
        self.relays.pop_front_if(|relay| {
            relay.pump(self.sinks.each_ref().map(|sink| sink.pipe.as_fd()));
            let run = relay.attachment.run.number;
            let is_over = run < latest || Some(run) <= self.abandoned;
            relay.socket().is_none() || (is_over && relay.has_carried_nothing())
        })
    }
}
