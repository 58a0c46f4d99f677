//! Moves tasks' output from named pipes into rotating files.
//!
//! [`Logs`] is the control thread's handle, and `mover` the thread that does the work. They talk
//! through mailboxes keyed by task, so a stalled disk makes no queue grow.

mod appender;
mod files;
mod mailbox;
mod mover;
mod sink;

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{CWD, Mode, OFlags, Uid};
use rustix::io::Errno;
use taskward_sys::{On, Result};

pub use self::appender::{Appender, Position};
pub use self::files::{Stream, file_name, indexes};
use self::mailbox::Mailbox;
pub use self::sink::Loss;
use crate::layout::Layout;
use crate::protocol::{LogSpec, Name, RunId, TaskId};

fn pipe_paths(pipes: &Path, task: &TaskId) -> [PathBuf; 2] {
    Stream::BOTH.map(|stream| pipes.join(task.group.as_str()).join(format!("{}.{stream}", task.name)))
}

/// Opens a task's two pipes, making them if need be. Unread output lasts while anyone holds them.
/// Opening waits while another thread is moving their contents to a disk.
pub fn hold_pipes(pipes: &Path, task: &TaskId) -> Result<[OwnedFd; 2]> {
    let directory = pipes.join(task.group.as_str());
    std::fs::create_dir_all(&directory).on("create", &directory)?;
    let [stdout, stderr] = pipe_paths(pipes, task).map(|path| {
        match rustix::fs::mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR) {
            Err(Errno::EXIST) => {}
            other => other.on("create the pipe", &path)?,
        }
        rustix::fs::open(&path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
            .on("open", &path)
    });
    Ok([stdout?, stderr?])
}

/// What the log thread has yet to do for one task, in this order.
#[derive(Default)]
struct Order {
    pipes: Option<[OwnedFd; 2]>,
    spec: Option<LogSpec>,
    flush: Option<u32>,
    close: bool,
}

#[derive(Default)]
pub(crate) struct Trouble {
    pub dropped_bytes: u64,
    pub cause: String,
}

#[derive(Default)]
struct News {
    flushed: HashMap<TaskId, u32>,
    trouble: HashMap<TaskId, Trouble>,
}

/// Readable when there is news to take.
pub(crate) struct Logs {
    pipes: PathBuf,
    /// The tasks of each group whose pipes the log thread has.
    open: HashMap<Name, HashSet<Name>>,
    orders: Arc<Mailbox<HashMap<TaskId, Order>>>,
    news: Arc<Mailbox<News>>,
}

impl Logs {
    pub fn start(layout: &Layout) -> Result<Self> {
        let (orders, news) = (Arc::new(Mailbox::new()?), Arc::new(Mailbox::new()?));
        mover::spawn(&layout.allocs(), Arc::clone(&orders), Arc::clone(&news))?;
        Ok(Self { pipes: layout.pipes(), open: HashMap::new(), orders, news })
    }

    /// Starts moving a task's output, and returns the paths of its pipes.
    pub fn open(&mut self, task: &TaskId, spec: &LogSpec, owner: Option<u32>) -> Result<[PathBuf; 2]> {
        // Only pipes that the log thread does not have yet, so it cannot be busy with them.
        let pipes = if self.is_open(task) { None } else { Some(hold_pipes(&self.pipes, task)?) };
        self.open.entry(task.group.clone()).or_default().insert(task.name.clone());
        self.order(task, |order| {
            order.pipes = pipes.or(order.pipes.take());
            order.spec = Some(spec.clone());
            order.close = false;
        });

        let paths = pipe_paths(&self.pipes, task);
        if let Some(owner) = owner {
            // Writing to `/dev/stdout` opens the pipe anew, as the task's user.
            for path in &paths {
                rustix::fs::chown(path, Some(Uid::from_raw(owner)), None).on("set the owner of", path)?;
            }
        }
        Ok(paths)
    }

    /// Asks for what the run wrote to be moved. `false` if it has no logs, so no answer will come.
    pub fn flush(&self, run: &RunId) -> bool {
        let open = self.is_open(&run.task);
        if open {
            self.order(&run.task, |order| order.flush = order.flush.max(Some(run.number)));
        }
        open
    }

    pub fn close(&mut self, group: &Name) {
        for name in self.open.remove(group).into_iter().flatten() {
            self.order(&TaskId { group: group.clone(), name }, |order| order.close = true);
        }
        // A group whose tasks discard their output has no such directory.
        let _ = std::fs::remove_dir_all(self.pipes.join(group.as_str()));
    }

    /// Those that have pipes, open or not.
    pub fn groups(&self) -> impl Iterator<Item = String> {
        let entries = std::fs::read_dir(&self.pipes).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    }

    pub fn take_flushed(&self) -> Vec<RunId> {
        self.news.take(|news| news.flushed.drain().map(|(task, number)| RunId { task, number }).collect())
    }

    pub fn take_trouble(&self) -> HashMap<TaskId, Trouble> {
        self.news.peek(|news| std::mem::take(&mut news.trouble))
    }

    fn is_open(&self, task: &TaskId) -> bool {
        self.open.get(&task.group).is_some_and(|names| names.contains(&task.name))
    }

    fn order(&self, task: &TaskId, change: impl FnOnce(&mut Order)) {
        self.orders.post(|orders| change(orders.entry(task.clone()).or_default()));
    }
}

impl AsFd for Logs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.news.as_fd()
    }
}
