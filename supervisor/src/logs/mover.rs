//! The log thread. It takes one pipeful from each ready task in turn, so a flood delays the others by
//! one write.
//!
//! A write may never return. So the thread sets a timer while it works, and if that expires the control
//! thread starts a replacement. The old thread keeps only the task that it is stuck on, hands that back
//! if the write does return, and ends.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use taskward_sys::confined::Dir;
use taskward_sys::{On, Result};

use super::mailbox::Mailbox;
use super::output::Output;
use super::{News, Order};
use crate::protocol::TaskId;

/// An epoll token is a task's number, and those start at 1.
const ORDERS: u64 = 0;
/// A splice holds the pipe's lock, on which the writer spins. So after moving an amount in this range, we pause to let
/// a fast writer fill its pipe.
const PART_OF_A_FLOOD: Range<u64> = 32 << 10..512 << 10;
const GATHER: Duration = Duration::from_micros(100);
const STALL_TIMEOUT: Duration = Duration::from_millis(250);
/// The timeout while another thread is stuck, since its task's neighbours are likely to get stuck as well.
const NEXT_STALL_TIMEOUT: Duration = Duration::from_millis(20);
/// Beyond this the disk itself is stuck, and more threads would not help.
const MAX_THREADS: usize = 1024;

/// Readable when the log thread has stalled.
pub struct Mover {
    allocs: Dir,
    epoll: OwnedFd,
    stall_timer: OwnedFd,
    pub orders: Mailbox<HashMap<TaskId, Order>>,
    pub news: Mailbox<News>,
    /// Never locked during anything that can wait on a disk.
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    slots: HashMap<u64, Slot>,
    numbers: HashMap<TaskId, u64>,
    last_number: u64,
    /// The tasks that have an order or output waiting.
    due: BTreeSet<u64>,
    /// The number of the thread that takes new work.
    current_thread: u64,
    threads: usize,
}

struct Slot {
    /// `None` while a thread is working on this task's output.
    output: Option<Output>,
    order: Option<Order>,
    watched: Vec<Arc<OwnedFd>>,
}

impl Mover {
    pub fn start(allocs: &Path) -> Result<Arc<Self>> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let mover = Arc::new(Self {
            allocs: Dir::trusted(allocs)?,
            epoll: epoll::create(CreateFlags::CLOEXEC).on("create", "an epoll instance")?,
            stall_timer: rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)
                .on("create", "a timer")?,
            orders: Mailbox::new()?,
            news: Mailbox::new()?,
            table: Mutex::default(),
        });
        mover.watch(&mover.orders, ORDERS)?;
        mover.start_thread().map(|()| mover)
    }

    /// Starts another thread if the timer has expired.
    pub fn replace_stalled_thread(self: &Arc<Self>) -> Result<()> {
        let has_expired = rustix::io::read(&self.stall_timer, &mut [0; 8]).is_ok();
        if has_expired && self.table().threads < MAX_THREADS { self.start_thread() } else { Ok(()) }
    }

    fn start_thread(self: &Arc<Self>) -> Result<()> {
        let (mover, mut table) = (Arc::clone(self), self.table());
        let thread = table.current_thread + 1;
        let work = move || {
            if let Err(error) = mover.run(thread) {
                // Without a log thread tasks would block for ever on their pipes, so exit and let a successor take
                // over.
                eprintln!("{error}");
                std::process::exit(1)
            }
            mover.table().threads -= 1;
            // The current thread may be asleep, with work left that this one had found.
            mover.orders.post(|_| {});
        };
        std::thread::Builder::new().name("logs".into()).spawn(work).on("start", "the log thread")?;
        (table.current_thread, table.threads) = (thread, table.threads + 1);
        Ok(())
    }

    /// The log thread's loop. It returns once another thread has replaced this one.
    fn run(&self, thread: u64) -> Result<()> {
        let mut events = Vec::with_capacity(64);
        loop {
            let mut moved = 0;
            let is_alone = self.table().threads == 1;
            self.set_stall_timer(if is_alone { STALL_TIMEOUT } else { NEXT_STALL_TIMEOUT })?;
            while let Some((number, mut output)) = self.take_due(thread) {
                moved += output.pump(&self.allocs, &self.news);
                self.hand_back(number, output)?;
            }
            if self.table().current_thread != thread {
                return Ok(());
            }
            self.set_stall_timer(Duration::ZERO)?;
            if PART_OF_A_FLOOD.contains(&moved) {
                std::thread::sleep(GATHER);
            }

            match epoll::wait(&self.epoll, spare_capacity(&mut events), None) {
                Err(Errno::INTR) => continue,
                other => other.on("wait on", "the log pipes")?,
            };
            let mut table = self.table();
            for event in events.drain(..) {
                match event.data.u64() {
                    ORDERS => self
                        .orders
                        .take(std::mem::take)
                        .into_iter()
                        .for_each(|(task, order)| table.add(task, order)),
                    number => _ = table.due.insert(number),
                }
            }
        }
    }

    fn take_due(&self, thread: u64) -> Option<(u64, Output)> {
        let mut table = self.table();
        while table.current_thread == thread {
            let number = table.due.pop_first()?;
            let Some(slot) = table.slots.get_mut(&number) else { continue };
            if let Some(mut output) = slot.output.take() {
                slot.order.take().into_iter().for_each(|order| output.obey(order));
                return Some((number, output));
            }
            // A stalled thread has this task, so stop watching its pipes, which would keep waking us.
            slot.watched.drain(..).for_each(|descriptor| self.unwatch(descriptor));
        }
        None
    }

    fn hand_back(&self, number: u64, output: Output) -> Result<()> {
        let mut table = self.table();
        let Some(mut slot) = table.slots.remove(&number) else { return Ok(()) };
        let is_closed = output.is_closed() && slot.order.is_none();
        let wanted = if is_closed { Vec::new() } else { output.descriptors() };
        let lacks =
            |list: &[Arc<OwnedFd>], one: &Arc<OwnedFd>| !list.iter().any(|other| Arc::ptr_eq(one, other));
        slot.watched.iter().filter(|old| lacks(&wanted, old)).for_each(|old| self.unwatch(old));
        wanted.iter().filter(|new| lacks(&slot.watched, new)).try_for_each(|new| self.watch(new, number))?;
        slot.watched = wanted;
        if is_closed {
            table.numbers.remove(&output.task);
            self.news.post(|news| _ = news.closed.insert(output.task.clone()));
        } else {
            table.due.extend(slot.order.is_some().then_some(number));
            table.slots.insert(number, Slot { output: Some(output), ..slot });
        }
        Ok(())
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A time of zero turns the timer off.
    fn set_stall_timer(&self, time: Duration) -> Result<()> {
        let setting =
            Itimerspec { it_interval: Timespec::default(), it_value: time.try_into().unwrap_or_default() };
        rustix::time::timerfd_settime(&self.stall_timer, TimerfdTimerFlags::empty(), &setting)
            .map(drop)
            .on("set", "a timer")
    }

    fn watch(&self, descriptor: impl AsFd, token: u64) -> Result<()> {
        epoll::add(&self.epoll, descriptor, EventData::new_u64(token), EventFlags::IN)
            .on("watch", "a task's output")
    }

    /// Closing is not enough, since the holder has the descriptor too.
    fn unwatch(&self, descriptor: impl AsFd) {
        let _ = epoll::delete(&self.epoll, descriptor);
    }
}

impl Table {
    fn add(&mut self, task: TaskId, order: Order) {
        let number = *self.numbers.entry(task.clone()).or_insert_with(|| {
            self.last_number += 1;
            self.last_number
        });
        let new = || Slot { output: Some(Output::new(task, &order)), order: None, watched: Vec::new() };
        let slot = self.slots.entry(number).or_insert_with(new);
        slot.order = Some(order.after(slot.order.take()));
        self.due.insert(number);
    }
}

impl AsFd for Mover {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stall_timer.as_fd()
    }
}
