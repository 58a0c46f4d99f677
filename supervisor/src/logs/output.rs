//! One task's part of the log thread's work. Any of it may wait on a disk.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use taskward_sys::confined::Dir;

use super::mailbox::Mailbox;
use super::relay::Relay;
use super::sink::Sink;
use super::{News, Order, Stream};
use crate::protocol::TaskId;

pub struct Output {
    pub task: TaskId,
    sinks: [Sink; 2],
    /// Only the first relay is read, which keeps the output of successive containers in order.
    relays: VecDeque<Relay>,
    /// The run that waits for its output to be moved.
    flush: Option<u32>,
    /// The latest run that is known to have had no container.
    abandoned: Option<u32>,
    is_closing: bool,
}

impl Output {
    pub fn new(task: TaskId, order: &Order) -> Self {
        let sinks = Stream::BOTH.map(|stream| {
            Sink::new(
                Arc::clone(&order.pipes[stream as usize]),
                order.spec.clone(),
                task.name.clone(),
                stream,
            )
        });
        Self { task, sinks, relays: VecDeque::new(), flush: None, abandoned: None, is_closing: false }
    }

    pub fn obey(&mut self, order: Order) {
        self.sinks.iter_mut().for_each(|sink| sink.spec = order.spec.clone());
        self.relays.extend(order.relays);
        self.flush = self.flush.max(order.flush);
        self.abandoned = self.abandoned.max(order.abandoned);
        self.is_closing = order.close;
    }

    /// The descriptors that mean more work when they are readable.
    pub fn descriptors(&self) -> Vec<Arc<OwnedFd>> {
        let socket = self.relays.front().and_then(Relay::socket);
        self.sinks.iter().map(|sink| &sink.pipe).chain(socket).cloned().collect()
    }

    pub fn is_closed(&self) -> bool {
        self.is_closing && self.relays.is_empty()
    }

    /// Moves what there is now, and returns how much. The first call makes the files, even with no output.
    pub fn pump(&mut self, allocs: &Dir, news: &Mailbox<News>) -> u64 {
        let mut moved = 0;
        loop {
            let ended = self.pump_relay();
            for sink in &mut self.sinks {
                match sink.pump(allocs) {
                    Ok(bytes) => moved += bytes,
                    Err(loss) => {
                        news.post(|news| news.add_trouble(&self.task, loss.bytes, loss.cause.to_string()))
                    }
                }
            }
            let Some(ended) = ended else { break };
            news.post(|news| news.ended_relays.push(ended));
        }
        let is_moved = |run: &mut u32| self.relays.iter().all(|relay| relay.attachment.run.number > *run);
        if let Some(run) = self.flush.take_if(is_moved) {
            news.post(|news| _ = news.flushed.insert(self.task.clone(), run));
        }
        moved
    }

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
