//! Moves tasks' output into rotating files.
//!
//! ```text
//! a process ──────────────────────────► named pipes ─► sink ─► files
//! a container ─► the Engine ─► relay ───────┘
//! ```
//!
//! [`Logs`] is the control thread's handle, and `mover` the thread that does the work. They talk
//! through mailboxes keyed by task, so a stalled disk makes no queue grow.

mod files;
pub mod frames;
mod held;
mod mailbox;
mod mover;
mod output;
mod relay;
mod sink;

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{CWD, Mode, OFlags, Uid};
use rustix::io::Errno;
use taskward_sys::{On, Result, clock};

pub use self::files::{Stream, file_name, indexes};
pub use self::held::Label;
use self::held::{Entry, Held};
use self::mover::Mover;
pub use self::relay::Attachment;
pub(crate) use self::relay::Relay;
use crate::holder::Key;
use crate::layout::Layout;
use crate::protocol::{LogSpec, Name, RunId, TaskId};

/// How long a new supervisor waits for what the holder has, before it adopts the runs without that.
const HOLDER_TIMEOUT: Duration = Duration::from_secs(1);

type Pipes = [Arc<OwnedFd>; 2];

/// The named pipes for a task's standard output and error.
pub fn pipe_paths(pipes: &Path, task: &TaskId) -> [PathBuf; 2] {
    Stream::BOTH.map(|stream| pipes.join(task.group.as_str()).join(format!("{}.{stream}", task.name)))
}

fn pipes_key(task: &TaskId) -> Key {
    Key { name: format!("pipes/{}/{}", task.group, task.name), serial: 0 }
}

/// Opening waits while another thread is moving the pipe's contents to a disk.
fn open_pipe(path: &Path) -> Result<OwnedFd> {
    rustix::fs::open(path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).on("open", path)
}

/// Opens every task's pipes. Unread output lasts while anyone has them open.
pub fn open_all_pipes(layout: &Layout) -> Vec<OwnedFd> {
    let list = |directory: PathBuf| std::fs::read_dir(directory).into_iter().flatten().flatten();
    let pipes = list(layout.pipes()).flat_map(|group| list(group.path()));
    pipes.filter_map(|pipe| open_pipe(&pipe.path()).ok()).collect()
}

fn make_pipes(pipes: &Path, task: &TaskId) -> Result<Pipes> {
    let directory = pipes.join(task.group.as_str());
    std::fs::create_dir_all(&directory).on("create", &directory)?;
    let [stdout, stderr] = pipe_paths(pipes, task).map(|path| {
        match rustix::fs::mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR) {
            Err(Errno::EXIST) => {}
            other => other.on("create the pipe", &path)?,
        }
        open_pipe(&path).map(Arc::new)
    });
    Ok([stdout?, stderr?])
}

/// What the log thread has yet to do for one task.
pub(crate) struct Order {
    pipes: Pipes,
    spec: LogSpec,
    relays: Vec<Relay>,
    flush: Option<u32>,
    abandoned: Option<u32>,
    close: bool,
}

impl Order {
    /// Merges in an earlier order that has not been carried out.
    fn after(self, earlier: Option<Self>) -> Self {
        let Some(mut earlier) = earlier else { return self };
        earlier.relays.extend(self.relays);
        let (flush, abandoned) = (self.flush.max(earlier.flush), self.abandoned.max(earlier.abandoned));
        Self { relays: earlier.relays, flush, abandoned, ..self }
    }
}

#[derive(Default)]
pub(crate) struct Trouble {
    pub dropped_bytes: u64,
    pub cause: String,
}

#[derive(Default)]
pub(crate) struct News {
    ended_relays: Vec<Relay>,
    flushed: HashMap<TaskId, u32>,
    closed: HashSet<TaskId>,
    trouble: HashMap<TaskId, Trouble>,
}

impl News {
    fn add_trouble(&mut self, task: &TaskId, dropped_bytes: u64, cause: String) {
        let trouble = self.trouble.entry(task.clone()).or_default();
        trouble.dropped_bytes += dropped_bytes;
        trouble.cause = cause;
    }
}

/// A task whose output the log thread moves.
struct Open {
    pipes: Pipes,
    spec: LogSpec,
    /// The holder had its pipes before this supervisor did.
    was_held: bool,
    /// The run number of each relay that has not ended.
    relays: Vec<u32>,
    is_closing: bool,
}

/// The control thread's handle on the logs. It polls as readable when there is news to take.
pub(crate) struct Logs {
    directory: PathBuf,
    open: HashMap<Name, HashMap<Name, Open>>,
    pub mover: Arc<Mover>,
    pub held: Held,
}

impl Logs {
    /// Starts the log thread, and resumes every pipe and socket that the holder has.
    pub fn start(layout: &Layout) -> Result<Self> {
        let mover = Mover::start(&layout.allocs())?;
        let held = Held::new(layout.holder_socket())?;
        let mut logs = Self { directory: layout.pipes(), open: HashMap::new(), mover, held };
        let until = clock::monotonic() + HOLDER_TIMEOUT;
        loop {
            logs.hear_holder();
            let left = Timespec::try_from(until.saturating_sub(clock::monotonic())).unwrap_or_default();
            // `held` has a retry deadline only if there is no holder, and then there is nothing to wait for.
            if logs.held.is_synced()
                || logs.held.deadline().is_some()
                || poll(&mut [PollFd::new(&logs.held, PollFlags::IN)], Some(&left)) == Ok(0)
            {
                return Ok(logs);
            }
        }
    }

    /// Starts to move what the holder has been given, and returns the runs that have a new relay.
    pub fn hear_holder(&mut self) -> Vec<RunId> {
        let mut relayed = Vec::new();
        for Entry { key, label, descriptors } in self.held.exchange() {
            match label {
                Label::Pipes(task, spec) => {
                    let Ok(pipes) = descriptors.try_into() else { continue };
                    let open = Open { pipes, spec, was_held: true, relays: Vec::new(), is_closing: false };
                    // A relay that arrived first may have opened the pipes already.
                    let tasks = self.open.entry(task.group.clone()).or_default();
                    tasks.entry(task.name.clone()).or_insert(open).was_held = true;
                    self.order(&task, |_| {});
                }
                Label::Sockets(attachment) => {
                    let run = attachment.run.clone();
                    if let Err(error) = self.open(&run.task, &attachment.logs, None) {
                        // A socket that nobody reads would block the container.
                        self.held.forget(key);
                        self.report_trouble(&run.task, error.to_string());
                        continue;
                    }
                    self.get_mut(&run.task).into_iter().for_each(|open| open.relays.push(run.number));
                    self.order(&run.task, |order| {
                        order.relays.push(Relay::new(key, attachment, descriptors))
                    });
                    relayed.push(run);
                }
            }
        }
        relayed
    }

    /// Starts moving a task's output, and returns the paths of its pipes.
    pub fn open(&mut self, task: &TaskId, spec: &LogSpec, owner: Option<u32>) -> Result<[PathBuf; 2]> {
        if let Some(open) = self.get_mut(task) {
            if open.spec != *spec || open.is_closing {
                (open.spec, open.is_closing) = (spec.clone(), false);
                self.order(task, |_| {});
            }
        } else {
            // The log thread does not have these pipes, so it cannot be busy with them.
            let pipes = make_pipes(&self.directory, task)?;
            let label = Label::Pipes(task.clone(), spec.clone());
            self.held.keep(Entry { key: pipes_key(task), label, descriptors: pipes.to_vec() });
            let open =
                Open { pipes, spec: spec.clone(), was_held: false, relays: Vec::new(), is_closing: false };
            self.open.entry(task.group.clone()).or_default().insert(task.name.clone(), open);
            self.order(task, |_| {});
        }

        let paths = pipe_paths(&self.directory, task);
        if let Some(owner) = owner {
            // Writing to `/dev/stdout` opens the pipe anew, as the task's user.
            for path in &paths {
                rustix::fs::chown(path, Some(Uid::from_raw(owner)), None).on("set the owner of", path)?;
            }
        }
        Ok(paths)
    }

    /// Whether the task's pipes stayed open while there was no supervisor.
    pub fn was_held(&self, task: &TaskId) -> bool {
        self.get(task).is_some_and(|open| open.was_held)
    }

    pub fn has_relay(&self, run: &RunId) -> bool {
        self.get(&run.task).is_some_and(|open| open.relays.contains(&run.number))
    }

    /// The run has no container, so nothing will come through its relay.
    pub fn abandon_relay(&self, run: &RunId) {
        if self.has_relay(run) {
            self.order(&run.task, |order| order.abandoned = order.abandoned.max(Some(run.number)));
        }
    }

    /// Asks for what the run wrote to be moved. `false` if it has no logs, so no answer will come.
    pub fn flush(&self, run: &RunId) -> bool {
        self.order(&run.task, |order| order.flush = order.flush.max(Some(run.number)));
        self.get(&run.task).is_some()
    }

    /// Closes a group's logs. The pipes are removed once the log thread has moved the remaining output.
    pub fn close(&mut self, group: &Name) {
        let Some(tasks) = self.open.get_mut(group) else { return self.remove_pipes(group) };
        tasks.values_mut().for_each(|open| open.is_closing = true);
        for name in tasks.keys().cloned().collect::<Vec<_>>() {
            self.order(&TaskId { group: group.clone(), name }, |_| {});
        }
    }

    /// The groups that have pipes, whether open or not.
    pub fn groups(&self) -> impl Iterator<Item = String> {
        let entries = std::fs::read_dir(&self.directory).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .chain(self.open.keys().map(Name::to_string))
    }

    /// Returns the relays that have ended, and the runs whose output has been moved.
    pub fn take_news(&mut self) -> (Vec<Relay>, Vec<RunId>) {
        use std::mem::take;
        let (ended, flushed, closed) = self
            .mover
            .news
            .take(|news| (take(&mut news.ended_relays), take(&mut news.flushed), take(&mut news.closed)));
        for Relay { key, attachment: Attachment { run, .. }, .. } in &ended {
            self.held.forget(key.clone());
            if let Some(open) = self.get_mut(&run.task)
                && let Some(place) = open.relays.iter().position(|&number| number == run.number)
            {
                open.relays.remove(place);
            }
        }
        closed.iter().for_each(|task| self.forget_closed(task));
        (ended, flushed.into_iter().map(|(task, number)| RunId { task, number }).collect())
    }

    /// Reports a loss of output whose size is unknown.
    pub fn report_trouble(&self, task: &TaskId, cause: String) {
        self.mover.news.post(|news| news.add_trouble(task, 0, cause));
    }

    pub fn take_trouble(&self) -> HashMap<TaskId, Trouble> {
        self.mover.news.peek(|news| std::mem::take(&mut news.trouble))
    }

    fn forget_closed(&mut self, task: &TaskId) {
        let Some(tasks) = self.open.get_mut(&task.group) else { return };
        // The task's logs may have been opened again since.
        if tasks.get(&task.name).is_some_and(|open| open.is_closing && open.relays.is_empty()) {
            tasks.remove(&task.name);
            self.held.forget(pipes_key(task));
        }
        if tasks.is_empty() {
            self.open.remove(&task.group);
            self.remove_pipes(&task.group);
        }
    }

    fn remove_pipes(&self, group: &Name) {
        // A group whose tasks discard their output has no such directory.
        let _ = std::fs::remove_dir_all(self.directory.join(group.as_str()));
    }

    fn get(&self, task: &TaskId) -> Option<&Open> {
        self.open.get(&task.group)?.get(&task.name)
    }

    fn get_mut(&mut self, task: &TaskId) -> Option<&mut Open> {
        self.open.get_mut(&task.group)?.get_mut(&task.name)
    }

    /// Every order carries the task's whole state, so the log thread needs no earlier one.
    fn order(&self, task: &TaskId, change: impl FnOnce(&mut Order)) {
        let Some(Open { pipes, spec, is_closing, .. }) = self.get(task) else { return };
        let (relays, flush, abandoned) = Default::default();
        let mut order =
            Order { pipes: pipes.clone(), spec: spec.clone(), relays, flush, abandoned, close: *is_closing };
        change(&mut order);
        self.mover.orders.post(|orders| {
            let order = order.after(orders.remove(task));
            orders.insert(task.clone(), order);
        });
    }
}

impl AsFd for Logs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mover.news.as_fd()
    }
}
