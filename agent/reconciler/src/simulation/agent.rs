//! Takes the executor's place: it gives the reconciler its messages, and carries out its actions late or never.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use taskward_config::{Config, Mode};
use taskward_model::collection::Usage;
use taskward_model::ids::AllocId;
use taskward_model::job::Share;
use taskward_model::lifecycle::Finish;
use taskward_model::ports::{Endpoint, HostNetwork, Party, Pool, Protocol, Socket, SocketState};
use taskward_model::time::Instant;
use taskward_runtime::driver::{Boots, Prepared};
use taskward_runtime::error::StartError;
use taskward_runtime::host::NodeResources;
use taskward_supervisor::protocol::{Launch, Limits};
use tokio::sync::oneshot;

use super::machine::RunKey;
use super::sim::{Event, Sim, SimClock};
use crate::action::Action;
use crate::message::{Command, CommandError, Done, Message, SupervisorEvent};
use crate::ports::Scope;
use crate::settings::{Leftovers, Settings};
use crate::state::Reconciler;
use crate::store::{Batch, Contents, Written, unstored};

pub const MAX_KILL_TIMEOUT: Duration = Duration::from_secs(10);
pub const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

pub type Answer = oneshot::Receiver<Result<u64, CommandError>>;

/// Work on the agent's other tasks and threads. It ends in any order, and dies with the agent.
#[derive(Debug)]
pub enum Work {
    Done(Done),
    Kill(RunKey),
    Commit(Batch),
    Committed(Result<Written, String>),
    DriverStart { run: RunKey, ports: Vec<u16>, is_wanted: bool },
    DriverConclude(RunKey, Finish, Boots),
    DriverSweep,
}

pub struct Agent {
    pub reconciler: Reconciler,
    clock: Arc<SimClock>,
    /// The executor takes in nothing else before the supervisor has first answered.
    has_connected: bool,
    /// It dies after so many more actions.
    pub fuse: Option<u32>,
    /// Changes to jobs that have not been answered, each with the job's name and whether it is a stop.
    pub unanswered: Vec<(String, bool, Answer)>,
}

impl Sim {
    fn settings(&mut self) -> Settings {
        let mut config = Config::default();
        if self.servers.is_some() {
            config.mode = Mode::Cluster(Default::default());
        }
        config.client.max_kill_timeout = MAX_KILL_TIMEOUT;
        config.taskward.port_wait = Duration::from_secs(8);
        // So that allocations are collected and forgotten within a seed.
        (config.client.gc_max_allocs, config.taskward.history) = (2, Duration::from_mins(2));
        // So few ports that each is soon given out again.
        let network = HostNetwork { address: Some(ADDRESS), ..HostNetwork::default() };
        let pool = Pool { dynamic: 20_000..=20_004, networks: [("default".to_owned(), network)].into() };
        let total = Share { cpu_mhz: 1 << 20, memory_mb: 1 << 20, cores: 1 };
        Settings {
            config,
            resources: NodeResources { cpus: Vec::new(), pool, total, capacity: total, disk_mb: 0 },
            boot_id: self.machine.boot.to_string(),
            is_shutting_down: false,
            has_port_guard: self.machine.has_bpf,
            room_for_tasks: None,
            forked_drivers: taskward_model::job::DriverName::ALL.map(|name| name.to_string()).into(),
            process_name: |_| None,
            crashes: Vec::new(),
            seed: self.random.u64(..),
        }
    }

    pub fn start_agent(&mut self) {
        let text = serde_json::to_string(self.disk.contents()).unwrap();
        let mut contents: Contents = serde_json::from_str(&text).unwrap();
        let unstored = unstored::apply(self.disk.unstored.clone(), &mut contents);
        self.judge_restoration(&contents);
        let clock = Arc::new(SimClock(Mutex::new(self.now())));
        let (settings, stored) = (self.settings(), (contents, unstored));
        let reconciler =
            Reconciler::restore(settings, clock.clone(), Default::default(), stored, Leftovers::default());
        let reconciler = reconciler.unwrap();
        self.agent =
            Some(Agent { reconciler, clock, has_connected: false, fuse: None, unanswered: Vec::new() });
        self.in_order(Event::Connect);
        self.work(1, Work::DriverSweep);
    }

    pub fn crash_agent(&mut self) {
        self.trace(format_args!("the agent dies"));
        (self.agent, self.supervisor.is_connected) = (None, false);
        self.end_session();
        // What it had written to the socket is still served, before the next agent connects.
        let mut written = self.random.usize(..4);
        let queue = std::mem::take(&mut self.queue).into_iter();
        let mut requests = Vec::new();
        for (key, event) in queue {
            match event {
                Event::Request(request) => {
                    requests.extend(written.checked_sub(1).map(|left| (written = left, request).1))
                }
                Event::Supervisor(_) | Event::Work(_) | Event::StartAgent | Event::Connect => {}
                other => _ = self.queue.insert(key, other),
            }
        }
        requests.into_iter().for_each(|request| self.serve(request));
        let delay = if self.one_in(6) { self.up_to(150) } else { self.up_to(2) };
        self.after(delay, Event::StartAgent);
    }

    /// The reconciler, once it would answer a user.
    pub fn serving(&self) -> Option<&Reconciler> {
        self.agent.as_ref().map(|agent| &agent.reconciler).filter(|reconciler| reconciler.has_caught_up())
    }

    pub fn alarm(&self) -> Option<Instant> {
        self.agent.as_ref().filter(|agent| agent.has_connected)?.reconciler.deadline()
    }

    pub fn command(&mut self, command: Command) -> Answer {
        let (reply, answer) = oneshot::channel();
        self.deliver(Message::Command(command, reply));
        answer
    }

    pub fn deliver(&mut self, message: Message) {
        let now = self.now();
        let Some(agent) = &mut self.agent else { return };
        let present: Option<BTreeSet<RunKey>> = match &message {
            Message::Supervisor(SupervisorEvent::Connected(runs, _)) => {
                Some(runs.iter().map(|(run, _)| RunKey::of(run)).collect())
            }
            _ if !agent.has_connected => return,
            _ => None,
        };
        let is_new_agent = !std::mem::replace(&mut agent.has_connected, true);
        *agent.clock.0.lock().unwrap() = now;
        let index = agent.reconciler.index();
        let actions = agent.reconciler.handle(message);
        if agent.reconciler.index() != index {
            self.changed = self.clock;
        }
        let steps = std::mem::take(&mut agent.reconciler.steps);
        steps.iter().for_each(|step| self.judge_step(step));
        present.iter().for_each(|present| self.judge_resumption(present, &steps, is_new_agent));
        for action in actions {
            if self.survives() {
                self.perform(action);
            }
        }
        // A reply leaves the process after the actions of its message.
        self.judge_answers();
        self.wake_client();
    }

    fn survives(&mut self) -> bool {
        let has_faults = self.has_faults();
        match self.agent.as_mut().and_then(|agent| agent.fuse.as_mut()).filter(|_| has_faults) {
            Some(0) => self.crash_agent(),
            Some(left) => *left -= 1,
            None => {}
        }
        self.agent.is_some()
    }

    /// Until the agent has heard of a new connection, it writes to the one that has closed.
    fn knows_the_connection(&self) -> bool {
        let is_news = |event: &Event| matches!(event, Event::Supervisor(SupervisorEvent::Connected(..)));
        self.supervisor.is_connected && !self.queue.values().any(is_news)
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Supervisor(request) if self.knows_the_connection() => self.in_order(Event::Request(request)),
            Action::Store(batch) => {
                let worst = if self.one_in(4) { 150 } else { 1 };
                self.work(worst, Work::Commit(batch));
            }
            Action::NoteUnstored(changes) => self.disk.unstored = changes,
            Action::BuildDirectory(id, _) if !self.hangs(id) => {
                let result = self.disk_result();
                self.work(150, Work::Done(Done::DirectoryBuilt(id, result)));
            }
            Action::PrepareRun(run) => self.prepare(RunKey::of(&run)),
            Action::CancelPreparation(run) => self.queue.retain(|_, event| {
                !matches!(event, Event::Work(Work::Done(Done::RunPrepared(other, _))) if *other == run)
            }),
            Action::Kill(run) => self.work(2, Work::Kill(RunKey::of(&run))),
            Action::External(run, action) => self.ask_driver(RunKey::of(&run), action),
            Action::Release(id) => self.work(5, Work::Done(Done::Released(id))),
            Action::GuardPort(number, holders) => _ = self.machine.guarded.insert(number, holders),
            Action::GuardOnly(numbers) => self.machine.guarded.retain(|number, _| numbers.contains(number)),
            Action::ReadBinds => self.work(1, Work::Done(Done::BindsRead { binds: Vec::new(), has_overflowed: false })),
            Action::Scan(scope) => {
                let sockets = self.scan(&scope);
                self.work(30, Work::Done(Done::Scanned(sockets)));
            }
            Action::Investigate(run, _) => self.work(3, Work::Done(Done::Investigated(run, Default::default(), None))),
Action::ConfineCpus(..) => self.work(1, Work::Done(Done::CpusConfined)),
            Action::ReadChild { parent, source, launch } => self.work(1, Work::Done(Done::child_read(parent, &source, launch))),
Action::MeasureDisk => self.work(1, Work::Done(Done::DiskMeasured(Usage::default()))),
            Action::Collect(id) => {
                self.judge_collection(id);
                let result = self.disk_result();
                self.work(150, Work::Done(Done::Collected(id, result)));
            }
            // Dropped, hung, or with no result that the reconciler hears of.
            Action::Supervisor(_)
            | Action::BuildDirectory(..)
            | Action::Signal(..)
            | Action::UpdateHooks(_)
            | Action::RunScript(..)
            | Action::ForgetIdentities(_)
            | Action::DropSecrets(_) | Action::MeasureAfter(_)
            | Action::RemoveKeptOutput(_) => {}
        }
    }

    pub fn finish_work(&mut self, work: Work) {
        match work {
            Work::Done(done) => self.deliver(Message::Done(done)),
            Work::Kill(run) if self.supervisor.watches(&run) => self.kill(&run),
            Work::Kill(_) => {}
            // The agent hears of it a moment later, and may die in between.
            Work::Commit(batch) => {
                let result = self.disk.write(batch, self.clock);
                self.after(Duration::from_millis(1), Event::Work(Work::Committed(result)));
            }
            Work::Committed(result) => self.deliver(Message::Stored(result)),
            Work::DriverStart { run, ports, is_wanted } => self.start_or_find(run, ports, is_wanted),
            Work::DriverConclude(run, finish, boots) => self.conclude(run, finish, boots),
            Work::DriverSweep => {
                self.after(Duration::from_secs(20), Event::Work(Work::DriverSweep));
                self.sweep_records();
            }
        }
    }

    /// It takes up to `worst` seconds.
    pub fn work(&mut self, worst: u64, work: Work) {
        let delay = self.latency(worst);
        self.after(delay, Event::Work(work));
    }

    /// Decides whether a piece of work for the allocation never returns.
    pub fn hangs(&mut self, alloc: AllocId) -> bool {
        let hangs = self.unlucky() && self.one_in(4);
        self.ledger.hung.extend(hangs.then_some(alloc));
        hangs
    }

    fn disk_result(&mut self) -> Result<(), String> {
        if self.unlucky() && self.one_in(4) { Err("the disk failed".into()) } else { Ok(()) }
    }

    pub fn ports_of(&self, id: AllocId) -> Vec<u16> {
        let alloc = self.agent.as_ref().and_then(|agent| agent.reconciler.alloc(id));
        alloc.into_iter().flat_map(|alloc| &alloc.state.ports).map(|port| port.address.port()).collect()
    }

    /// A task is given its ports as its arguments.
    fn prepare(&mut self, run: RunKey) {
        // Preparing rebuilds the run's mounts, which would change them under a run that the supervisor has.
        let is_handed_over = self.knows_the_connection() && self.supervisor.runs.contains_key(&run);
        self.require(&run, [("a run that the supervisor has is not prepared again", !is_handed_over)]);
        let prepared = match self.ledger.is_external(&run) {
            true => Prepared::Reserve(Limits::default(), None),
            false => {
                let arguments = self.ports_of(run.alloc).iter().map(u16::to_string).collect();
                Prepared::Launch(Box::new(Launch { arguments, ..Launch::default() }))
            }
        };
        let result = self.disk_result().map(|()| prepared).map_err(StartError::Faulty);
        if !self.hangs(run.alloc) {
            self.work(90, Work::Done(Done::RunPrepared(run.id(), result)));
        }
    }

    /// With bad luck it fails, or finds a stranger.
    fn scan(&mut self, scope: &Scope) -> Result<Vec<Socket>, String> {
        self.disk_result()?;
        let stranger = |&port| Socket {
            protocol: Protocol::Tcp,
            endpoint: Endpoint { address: SocketAddr::new(ADDRESS, port), dual_stack: false },
            state: SocketState::Listening,
            holder: Party { pid: Some(1), ..Party::default() },
        };
        Ok(scope.ports.keys().filter(|_| self.unlucky()).map(stranger).collect())
    }
}
