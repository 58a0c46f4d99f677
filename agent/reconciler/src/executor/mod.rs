//! The reconciler's task: it waits for messages, and carries out the actions that come back.
//!
//! It never waits for an action. Work that can block goes to another task or thread, and returns as a message.

mod disk_watch;
mod perform;
mod signals;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::OptionFuture;
use taskward_ebpf::Feature;
use taskward_hooks::Hooks;
use taskward_model::environment::Node;
use taskward_model::time::Moment;
use taskward_runtime::crashes::Crash;
use taskward_runtime::driver::Drivers;
use taskward_runtime::host::Host;
use taskward_runtime::metrics::METRICS;
use taskward_runtime::report::Reports;
use taskward_runtime::{clock, kept_output};
use taskward_supervisor::protocol::RunId;
use taskward_sys::{limits, mount};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;

use self::disk_watch::DiskWatch;
use crate::handle::Handle;
use crate::link::{self, LinkEvent, Requests};
use crate::message::{Command, Done, Message, Reply, SupervisorEvent};
use crate::ports::{Guard, Scanner};
use crate::settings::{Clock, Leftovers, Settings};
use crate::state::Reconciler;
use crate::store::{Batch, Contents, Store, Written, unstored};

pub struct Executor {
    /// Only the executor changes the state. A [`Handle`] can read it between messages.
    state: watch::Sender<Reconciler>,
    host: Arc<Host>,
    drivers: Drivers,
    hooks: Arc<Hooks>,

    commands: mpsc::Receiver<(Command, Reply)>,
    reports: Reports,
    node: watch::Receiver<Arc<Node>>,
    link: mpsc::Receiver<LinkEvent>,
    /// No other message is handled until the supervisor has connected once.
    has_connected: bool,
    supervisor: Option<Requests>,
    batches: mpsc::Sender<Batch>,
    written: mpsc::Receiver<Result<Written, String>>,
    disk: DiskWatch,
    guard: Option<Guard>,
    /// `None` while a scan is using the scanner.
    scanner: Option<Scanner>,

    work: JoinSet<Finished>,
    /// Dropping a sender cancels the work.
    preparations: HashMap<RunId, oneshot::Sender<()>>,
    /// Work by external drivers: a sender that cancels it when dropped, and whether the run is still wanted.
    external: HashMap<RunId, (oneshot::Sender<()>, watch::Sender<bool>)>,
}

/// The result of a piece of background work.
enum Finished {
    Done(Done),
    Scan(Box<Scanner>, Done),
    /// The work was cancelled, or the reconciler does not wait for it.
    Nothing,
}

struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Moment {
        clock::now()
    }

    fn since_boot(&self) -> Duration {
        taskward_sys::clock::since_boot()
    }
}

impl Executor {
    /// If `is_shutting_down` is set, the executor stops every task and starts none.
    pub fn new(
        host: Arc<Host>,
        (drivers, hooks, reports): (Drivers, Arc<Hooks>, Reports),
        (store, mut contents, crashes): (Store, Contents, Vec<Crash>),
        is_shutting_down: bool,
    ) -> Result<(Self, Handle)> {
        let forked = drivers.all().iter().filter(|driver| !driver.capabilities().is_external);
        let settings = Settings {
            config: host.config.clone(),
            resources: host.resources.clone(),
            boot_id: host.boot_id.clone(),
            is_shutting_down,
            has_port_guard: host.bpf.has(Feature::Ports),
            room_for_tasks: limits::room_for_tasks(),
            forked_drivers: forked.map(|driver| driver.name().into()).collect(),
            process_name: taskward_sys::process::command,
            crashes,
            // Allocations' ids must differ between agents, which a seed from the clock would not ensure.
            seed: uuid::Uuid::new_v4().as_u64_pair().1,
        };
        let guard = settings.has_port_guard.then(|| Guard::open(&host.layout.pins())).transpose()?;
        let unstored = unstored::merge(&host.layout, &mut contents);
        let (node, leftovers) = (host.node.subscribe(), find_leftovers(&host, &hooks));
        let reconciler = Reconciler::restore(
            settings,
            Arc::new(SystemClock),
            host.node(),
            (contents, unstored),
            leftovers,
        )?;

        let (sender, commands) = mpsc::channel(64);
        let (index, state) = (reconciler.index_changes(), watch::Sender::new(reconciler));
        let handle = Handle { commands: sender, state: state.subscribe(), index };
        let (batches, written) = start_store_thread(store)?;
        let executor = Self {
            state,
            drivers,
            hooks,
            commands,
            reports,
            node,
            link: link::start(Arc::clone(&host), is_shutting_down),
            has_connected: false,
            supervisor: None,
            batches,
            written,
            disk: DiskWatch::start(host.layout.allocs())?,
            guard,
            scanner: Some(Scanner::new(host.tree.clone())),
            work: JoinSet::new(),
            preparations: HashMap::new(),
            external: HashMap::new(),
            host,
        };
        Ok((executor, handle))
    }

    /// Cancel-safe.
    pub async fn run_until(&mut self, is_done: impl Fn(&Reconciler) -> bool) -> Result<()> {
        while !is_done(&self.state.borrow()) {
            self.handle_next().await?;
        }
        Ok(())
    }

    /// Returns once every change has been synced to disk.
    pub async fn sync_store(&mut self) -> Result<()> {
        self.handle(Message::Command(Command::SyncStore, oneshot::channel().0));
        self.run_until(Reconciler::is_stored).await
    }

    async fn handle_next(&mut self) -> Result<()> {
        const LINK_ENDED: &str = "the link to the supervisor has ended";
        if !self.has_connected {
            let event = self.link.recv().await.context(LINK_ENDED)?;
            self.on_link(event);
            return Ok(());
        }
        let deadline = self.state.borrow().deadline();
        let guard = self.guard.as_ref().filter(|_| self.state.borrow().awaits_binds());
        // Every arm is cancel-safe: each takes a message only as it completes.
        tokio::select! {
            event = self.link.recv() => self.on_link(event.context(LINK_ENDED)?),
            Some((command, reply)) = self.commands.recv() => self.handle(Message::Command(command, reply)),
            Some((report, _done)) = self.reports.recv() => self.handle(Message::Report(report)),
            Some(finished) = self.work.join_next() => self.on_finished(finished?),
            written = self.written.recv() => self.handle(Message::Stored(written.context("the store's thread has ended")?)),
            Ok(()) = self.node.changed() => self.handle(Message::NodeChanged(self.host.node())),
            Some((held, shortage)) = self.disk.results.recv() => self.handle(Message::DiskUse(held, shortage)),
            Some(()) = OptionFuture::from(guard.map(Guard::ready)) => self.handle(Message::BindsWaiting),
            () = clock::sleep_until(deadline) => self.handle(Message::Timer),
        }
        Ok(())
    }

    fn on_link(&mut self, event: LinkEvent) {
        let event = match event {
            LinkEvent::Connected(requests, runs, groups) => {
                (self.supervisor, self.has_connected) = (Some(requests), true);
                SupervisorEvent::Connected(runs, groups)
            }
            LinkEvent::Notice(notice) => SupervisorEvent::Notice(notice),
            LinkEvent::Disconnected => {
                self.supervisor = None;
                SupervisorEvent::Disconnected
            }
        };
        self.handle(Message::Supervisor(event));
    }

    fn on_finished(&mut self, finished: Finished) {
        let done = match finished {
            Finished::Done(done) => done,
            Finished::Scan(scanner, done) => {
                self.scanner = Some(*scanner);
                done
            }
            Finished::Nothing => return,
        };
        // The run may have been cancelled and requested again since, so only a finished entry is removed.
        if let Done::RunPrepared(run, _) = &done
            && self.preparations.get(run).is_some_and(oneshot::Sender::is_closed)
        {
            self.preparations.remove(run);
        }
        self.handle(Message::Done(done));
    }

    /// Some actions are answered at once, and those answers are handled here too.
    fn handle(&mut self, message: Message) {
        let mut messages = VecDeque::from([message]);
        while let Some(message) = messages.pop_front() {
            let mut actions = Vec::new();
            self.state.send_modify(|reconciler| actions = reconciler.handle(message));
            actions.into_iter().for_each(|action| self.perform(action, &mut messages));
        }
    }
}

fn find_leftovers(host: &Host, hooks: &Hooks) -> Leftovers {
    let allocs = host.layout.allocs();
    let owner =
        |point: &std::path::Path| point.strip_prefix(&allocs).ok()?.iter().next()?.to_str()?.parse().ok();
    Leftovers {
        unreleased: hooks.unreleased(),
        secrets: mount::table().unwrap_or_default().iter().filter_map(|mount| owner(&mount.point)).collect(),
        kept_output: kept_output::list(&host.layout).into_iter().collect(),
    }
}

type Results = mpsc::Receiver<Result<Written, String>>;

fn start_store_thread(mut store: Store) -> Result<(mpsc::Sender<Batch>, Results)> {
    let ((batches, mut waiting), (sender, results)) = (mpsc::channel(1), mpsc::channel(1));
    let write = move || {
        while let Some(Batch { changes, removed, durable }) = waiting.blocking_recv() {
            let written =
                METRICS.store_write.observe_closure_duration(|| store.write(&changes, &removed, durable));
            let _ = sender.blocking_send(written.map_err(|error| error.to_string()));
        }
    };
    std::thread::Builder::new().name("store".into()).spawn(write).context("start the store's thread")?;
    Ok((batches, results))
}
