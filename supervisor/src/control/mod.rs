//! The control thread: one epoll loop over the agent's socket and every run.

mod output;
mod records;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use taskward_ebpf::{CauseRecords, OomWakeups, Slots};
use taskward_sys::cgroup::Cgroup;
use taskward_sys::controllers::Controllers;
use taskward_sys::notify::Notifier;
use taskward_sys::{On, Result, clock, process};

use crate::adopt;
use crate::connection::Connection;
use crate::journal::{Exit, Journal};
use crate::layout::{Layout, with_socket_path};
use crate::logs::Logs;
use crate::protocol::{Name, Notice, Request, RunId, RunState, VERSION};
use crate::run::{Context, Phase, Run};

/// Identifies an event source to epoll. Runs get the numbers after the constants below, and none is reused.
type Token = u64;
const LISTENER: Token = 0;
const AGENT: Token = 1;
const LOGS: Token = 2;
const HOLDER: Token = 3;
const LOG_STALL: Token = 4;
const OOM_KILLS: Token = 5;
const TERMINATION: Token = 6;

/// How long a connected agent has to store an exit before the journal takes it.
const JOURNAL_DELAY: Duration = Duration::from_millis(100);
/// How long SIGTERM waits for the last exits and output to be written, and how often it looks.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(2);
const TERMINATION_INTERVAL: Duration = Duration::from_millis(5);

pub struct Control {
    layout: Layout,
    context: Context,
    journal: Journal,
    termination: SignalFd,
    epoll: OwnedFd,
    listener: UnixListener,
    /// A spare descriptor, which is closed briefly so that the agent can connect even at the descriptor limit.
    spare: Option<OwnedFd>,
    agent: Option<Connection>,
    runs: HashMap<Token, Run>,
    tokens: BTreeMap<RunId, Token>,
    last_token: Token,
    deadlines: BTreeSet<(Duration, Token)>,
    oom_wakeups: Option<OomWakeups>,
    /// When to read the cgroups' counts of OOM kills, if BPF does not record those.
    oom_poll_at: Option<Duration>,
}

impl Control {
    pub fn new(layout: Layout, tree: Cgroup) -> Result<Self> {
        // Block the signal before any thread exists, so that all of them inherit the mask.
        let signals = SigSet::from(Signal::SIGTERM);
        let termination = signals
            .thread_block()
            .and_then(|()| SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC))
            .on("catch", "SIGTERM")?;

        // Bind early, so that the agent can connect and wait while we adopt runs.
        let socket = layout.supervisor_socket();
        let _ = std::fs::remove_file(&socket);
        let listener = with_socket_path("listen on", &socket, |path| UnixListener::bind(path))?;
        listener.set_nonblocking(true).on("listen on", &socket)?;

        let context = Context {
            controllers: Controllers::of(&tree)?,
            unreaped: Vec::new(),
            tree,
            pid_namespace: process::pid_namespace()?,
            slots: Slots::open(&layout.pins()).ok(),
            causes: CauseRecords::open(&layout.pins()).ok(),
            bpf_records_oom_kills: false,
            logs: Logs::start(&layout)?,
            warning: None,
        };
        let (journal, journaled) = Journal::open(layout.exit_journal())?;
        let mut control = Self {
            layout,
            journal,
            termination,
            context,
            epoll: epoll::create(CreateFlags::CLOEXEC).on("create", "an epoll instance")?,
            spare: listener.as_fd().try_clone_to_owned().ok(),
            listener,
            agent: None,
            runs: HashMap::new(),
            tokens: BTreeMap::new(),
            last_token: TERMINATION,
            deadlines: BTreeSet::new(),
            oom_wakeups: None,
            oom_poll_at: None,
        };
        control.watch(&control.listener, LISTENER, EventFlags::IN)?;
        control.watch(&control.context.logs, LOGS, EventFlags::IN)?;
        control.watch(&control.context.logs.held, HOLDER, EventFlags::IN)?;
        control.watch(&control.context.logs.mover, LOG_STALL, EventFlags::IN)?;
        control.watch(&control.termination, TERMINATION, EventFlags::IN)?;
        for run in adopt::all(journaled, &mut control.context)? {
            control.insert(run)?;
        }
        control.reopen_records()?;
        Ok(control)
    }

    /// Fails only if epoll itself does. Exiting is then the safe thing: a successor adopts.
    pub fn run(mut self) -> Result<()> {
        let mut exit_at = None;
        let mut events = Vec::with_capacity(128);
        let notifier = Notifier::from_environment();
        let mut notify_at = Some(Duration::ZERO);
        loop {
            let now = clock::monotonic();
            if let (Some(notifier), Some(_)) = (&notifier, notify_at.take_if(|at| *at <= now)) {
                notifier.alive();
                notify_at = notifier.interval().map(|interval| now + interval);
            }
            if exit_at.is_some_and(|at| at <= now || self.has_written_everything()) {
                return Ok(());
            }
            let deadlines = [
                self.deadlines.first().map(|&(at, _)| at),
                self.context.logs.held.deadline(),
                notify_at,
                self.oom_poll_at,
                exit_at.map(|_| now + TERMINATION_INTERVAL),
            ];
            let next = deadlines.into_iter().flatten().min();
            let wait = next.map(|at| at.saturating_sub(now));
            // Longer timeouts need `epoll_pwait2`. Waking early is harmless.
            let wait = wait.and_then(|wait| Timespec::try_from(wait.min(Duration::from_secs(86_400))).ok());
            match epoll::wait(&self.epoll, spare_capacity(&mut events), wait.as_ref()) {
                Err(Errno::INTR) => continue,
                other => other.on("wait on", "epoll")?,
            };
            for event in events.drain(..) {
                match event.data.u64() {
                    LISTENER => self.accept()?,
                    AGENT => self.serve()?,
                    LOGS => self.collect_log_news()?,
                    HOLDER => self.hear_holder()?,
                    OOM_KILLS => self.on_oom_wakeups(),
                    LOG_STALL => _ = self.context.tolerate(self.context.logs.mover.replace_stalled_thread()),
                    TERMINATION => {
                        let _ = self.termination.read_signal();
                        exit_at.get_or_insert(clock::monotonic() + TERMINATION_TIMEOUT);
                    }
                    run => self.update(run, |_, _| {})?,
                }
            }
            if self.context.logs.held.deadline().is_some_and(|at| at <= clock::monotonic()) {
                self.hear_holder()?;
            }
            self.poll_oom_kills();
            let due = self.deadlines.range(..(clock::monotonic(), Token::MAX));
            for run in due.map(|&(_, run)| run).collect::<Vec<_>>() {
                self.update(run, |_, _| {})?;
            }
            self.flush()?;
        }
    }

    fn has_written_everything(&self) -> bool {
        self.journal.is_written()
            && !self.runs.values().any(|run| matches!(run.state(), RunState::Emptying(..)))
    }

    fn watch(&self, fd: impl AsFd, token: Token, flags: EventFlags) -> Result<()> {
        epoll::add(&self.epoll, fd, EventData::new_u64(token), flags).on("add a descriptor to", "epoll")
    }

    /// Closing is not enough, since a child that has just forked has the descriptor too.
    fn unwatch(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    fn insert(&mut self, run: Run) -> Result<()> {
        self.last_token += 1;
        self.tokens.insert(run.id.clone(), self.last_token);
        self.runs.insert(self.last_token, run);
        self.update(self.last_token, |_, _| {})
    }

    /// Applies a change to a run, lets it advance, and tells the agent if its state is new.
    fn update(&mut self, token: Token, change: impl FnOnce(&mut Run, &mut Context)) -> Result<()> {
        let Some(mut run) = self.runs.remove(&token) else { return Ok(()) };
        let before = run.state();
        run.interest().inspect(|(fd, _)| self.unwatch(fd));
        run.deadline().inspect(|&at| _ = self.deadlines.remove(&(at, token)));

        change(&mut run, &mut self.context);
        run.advance(clock::monotonic(), &mut self.context);

        self.deadlines.extend(run.deadline().map(|at| (at, token)));
        if let Some((fd, flags)) = run.interest() {
            self.watch(fd, token, flags)?;
        }
        if let RunState::Emptying(started, end) | RunState::Ended(started, end) = run.state() {
            let delay = if self.agent.is_some() { JOURNAL_DELAY } else { Duration::ZERO };
            self.journal.note(Exit { run: run.id.clone(), started, end }, delay);
        }
        // The wait for the logs is short, and not worth a message of its own, unless they come through an Engine.
        let is_brief = matches!(run.phase, Phase::Flushing { .. }) && !run.record.reserved;
        if run.state() != before && !is_brief {
            self.send(&Notice::Run(run.id.clone(), run.state()));
        }
        self.runs.insert(token, run);
        Ok(())
    }

    /// The newest connection is the agent, since a lock admits only one.
    fn accept(&mut self) -> Result<()> {
        self.spare = None;
        let accepted = self.listener.accept().and_then(|(stream, _)| Connection::new(stream));
        if let Ok(agent) = accepted {
            self.disconnect();
            self.watch(&agent, AGENT, EventFlags::IN)?;
            self.agent = Some(agent);
            self.reopen_records()?;
            // A new agent may have enabled more controllers.
            self.context.controllers =
                Controllers::of(&self.context.tree).unwrap_or_else(|_| self.context.controllers.clone());
            self.greet()?;
        }
        self.spare = self.listener.as_fd().try_clone_to_owned().ok();
        Ok(())
    }

    fn greet(&mut self) -> Result<()> {
        let runs = self.tokens.values().filter_map(|token| self.runs.get(token));
        let mut notices = vec![Notice::Hello { version: VERSION }];
        notices.extend(runs.map(|run| Notice::Run(run.id.clone(), run.state())));
        let groups = self.context.tolerate(self.context.tree.children()).unwrap_or_default();
        // A crash during a start or a release may have left only a group's cgroup, or only its pipes.
        let groups: BTreeSet<_> =
            groups.into_iter().map(|(name, _)| name).chain(self.context.logs.groups()).collect();
        let groups = groups.into_iter().filter_map(|name| name.try_into().ok()).collect();
        notices.push(Notice::Synced { groups });
        notices.iter().for_each(|notice| self.send(notice));
        self.report_all_detached();
        self.report_oom_kills(|_| true);
        self.collect_log_news()
    }

    fn disconnect(&mut self) {
        if let Some(agent) = self.agent.take() {
            self.unwatch(&agent);
        }
    }

    fn serve(&mut self) -> Result<()> {
        match self.agent.as_mut().map(Connection::receive) {
            Some(Ok(requests)) => requests.into_iter().try_for_each(|request| self.handle(request))?,
            Some(Err(_)) => self.disconnect(),
            None => {}
        }
        Ok(())
    }

    fn handle(&mut self, request: Request) -> Result<()> {
        match request {
            Request::Start(id, launch) => self.begin(id, |id, context| Run::start(id, &launch, context))?,
            Request::Reserve(id, tag, limits, logs) => {
                self.begin(id, |id, context| Run::reserve(id, tag, &limits, logs, context))?
            }
            Request::Attach(id, process) => {
                // The holder sent us the container's socket before the agent started the container.
                self.hear_holder()?;
                self.with_run(id.clone(), |run, context| run.attach(&process, context))?;
                self.report_detached(&id);
            }
            Request::Abandon(id, outcome) => {
                self.with_run(id, |run, context| run.abandon(outcome, context))?
            }
            Request::Stop { run, signal, timeout } => {
                let kill_at = clock::monotonic().saturating_add(timeout);
                self.with_run(run, |run, context| run.stop(signal, kill_at, context))?;
            }
            Request::Acknowledge(id) => self.acknowledge(&id),
            Request::Release(group) => self.release(&group),
            Request::Ping => self.send(&Notice::Pong),
        }
        Ok(())
    }

    fn begin(&mut self, id: RunId, make: impl FnOnce(RunId, &mut Context) -> Run) -> Result<()> {
        if !self.tokens.contains_key(&id) {
            let run = make(id.clone(), &mut self.context);
            self.insert(run)?;
        }
        self.report(id);
        Ok(())
    }

    fn with_run(&mut self, id: RunId, change: impl FnOnce(&mut Run, &mut Context)) -> Result<()> {
        match self.tokens.get(&id) {
            Some(&token) => self.update(token, change)?,
            None => self.report(id),
        }
        Ok(())
    }

    fn report(&mut self, id: RunId) {
        let state = self.find(&id).map_or(RunState::Absent, Run::state);
        self.send(&Notice::Run(id, state));
    }

    fn find(&self, id: &RunId) -> Option<&Run> {
        self.runs.get(self.tokens.get(id)?)
    }

    fn acknowledge(&mut self, id: &RunId) {
        let Some(&token) = self.tokens.get(id) else { return };
        if self.runs.get(&token).is_some_and(|run| matches!(run.phase, Phase::Ended)) {
            self.tokens.remove(id);
            self.journal.forget(id);
            self.runs.remove(&token).into_iter().for_each(|run| run.remove(&mut self.context));
        }
    }

    fn release(&mut self, group: &Name) {
        let cgroup = self.context.tree.child(group.as_str());
        let is_run = |(leaf, _): &(String, u64)| {
            RunId::from_cgroup(group.as_str(), leaf).is_some_and(|run| self.tokens.contains_key(&run))
        };
        // Any other child cgroup was made for an external process that started after its run was removed.
        if cgroup.children().is_ok_and(|children| !children.iter().any(is_run)) {
            self.context.tolerate(self.context.controllers.remove(&cgroup));
            self.context.logs.close(group);
        }
    }

    fn send(&mut self, notice: &Notice) {
        if let Some(agent) = &mut self.agent {
            agent.send(notice);
        }
    }

    fn flush(&mut self) -> Result<()> {
        let Some(agent) = &mut self.agent else { return Ok(()) };
        if let Some(warning) = self.context.warning.take() {
            agent.send(&Notice::Warning(warning));
        }
        let Ok(more) = agent.flush() else {
            self.disconnect();
            return Ok(());
        };
        let flags = if more { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        epoll::modify(&self.epoll, &*agent, EventData::new_u64(AGENT), flags).on("update", "epoll")
    }
}
