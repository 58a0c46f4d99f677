//! The one owner of every job and allocation.
//!
//! It feeds what happens to the model, and carries out the effects that come back. It never waits:
//! work that can block goes to another thread and returns as a [`Done`].
//!
//! | Module | Concern |
//! |---|---|
//! | `jobs` | submissions, stops and dispatches |
//! | `planning` | the planner, deployments and periodic launches |
//! | `assigned` | in a cluster, what the servers want and what they have been told |
//! | `commands` | restarts and signals |
//! | `release` | what is held until an allocation ends |
//! | `collect` | ended allocations' directories |
//! | `sticky` | the data that outlives them |
//! | `history` | forgetting them |
//! | `effects` | what the lifecycle asks for |
//! | `starts` | getting a run from its driver |
//! | `containers` | what a container needs beyond other runs |
//! | `cores` | processors that tasks have to themselves |
//! | `fd_budget` | how many tasks there are descriptors for |
//! | `side` | supplies, services, checks and scripts |
//! | `runs` | what the supervisor reports |
//! | `reboot`, `shutdown` | the start and the end of a boot |
//! | `ports` | leases, binds and scans |
//! | `persist` | the store, and what must wait for it |
//! | `queries` | what the API asks |
//! | `gauges` | what a scrape asks |

mod assigned;
mod collect;
mod commands;
mod containers;
mod cores;
mod effects;
mod fd_budget;
mod gauges;
mod history;
mod jobs;
mod persist;
mod planning;
mod ports;
mod queries;
mod reboot;
mod release;
mod runs;
mod shutdown;
mod side;
mod starts;
mod sticky;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
pub use assigned::{Assigned, ServerStatus};
pub use jobs::{Change, CommandError, JobEntry};
pub use queries::JobState;
use taskward_model::collection::Usage;
use taskward_model::environment::Node;
use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_model::job::Share;
use taskward_model::lifecycle::{Alloc, Effect, Finish, Input, Stage, World};
use taskward_model::planner::Deployment;
use taskward_model::time::{Instant, Wall};
use taskward_supervisor::protocol::{Request, RunId};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;

use self::assigned::ServerSync;
use self::collect::Collector;
use self::containers::Containers;
use self::cores::CpusetManager;
use self::fd_budget::FdBudget;
use self::persist::Persistence;
use self::ports::{PortManager, Scanned};
use crate::host::Host;
use crate::link::{LinkEvent, Requests};
use crate::store::{Contents, RecordId, Store, unstored};
use crate::{clock, drivers};

/// The last agent may have shown indexes that it had not stored, and no client may see one twice.
const UNSTORED_INDEXES: u64 = 100_000;
const CONCLUSION_TIMEOUT: Duration = Duration::from_millis(500);

type Call = Box<dyn FnOnce(&mut Reconciler) + Send>;

/// How the API reaches the reconciler.
#[derive(Clone)]
pub struct Handle {
    calls: mpsc::Sender<Call>,
    /// Rises with every change to a job or an allocation.
    pub index: watch::Receiver<u64>,
}

impl Handle {
    /// `None` if the agent is ending.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Reconciler) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.calls.send(Box::new(move |reconciler| _ = reply.send(call(reconciler)))).await.ok()?;
        answer.await.ok()
    }
}

struct Entry {
    alloc: Alloc,
    modified: Wall,
    modify_index: u64,
    deadline: Option<Instant>,
    /// No task starts before this batch is stored, because it has the ports that the task will use.
    ports_batch: u64,
    /// Its directory is being made.
    preparing: bool,
    /// The run that each task's driver is preparing. Dropping the sender calls it off.
    starts: HashMap<TaskName, (u32, oneshot::Sender<()>)>,
    /// When each task's latest run was decided on, until its start has been timed.
    untimed: HashMap<TaskName, (u32, Wall)>,
    side: side::SideWork,
}

/// The result of work that blocks.
enum Done {
    Prepared(AllocId, Result<(), String>),
    Resolved {
        alloc: AllocId,
        task: TaskName,
        run: u32,
        request: drivers::Result<Request>,
    },
    CalledOff,
    /// With what to tell the supervisor of the container.
    Booted(RunId, Request),
    Concluded(RunId, Finish),
    /// Its drivers have nothing left, so its ports are free.
    Released(AllocId),
    CpusetsUpdated,
    Scanned(Box<Scanned>),
    Measured(Usage),
    Collected(AllocId, Result<(), String>),
    Cleaned(Result<()>),
}

pub struct Reconciler {
    host: Arc<Host>,
    jobs: BTreeMap<JobKey, JobEntry>,
    allocs: HashMap<AllocId, Entry>,
    deadlines: BTreeSet<(Instant, AllocId)>,
    /// When each job is to be planned again.
    plans: BTreeMap<JobKey, Instant>,
    /// Jobs that wait for room.
    crowded_out: BTreeSet<JobKey>,
    /// Changes when a constraint might be met.
    node: watch::Receiver<Arc<Node>>,
    /// What live allocations have of the machine, if none has changed since it was counted.
    used: Cell<Option<Share>>,
    /// Who to wake when an allocation ends. Each also looks for itself, so this only saves time.
    successors: HashMap<AllocId, BTreeSet<AllocId>>,
    /// Effects not yet carried out. Empty between turns of the loop.
    agenda: VecDeque<(AllocId, Effect)>,
    index: watch::Sender<u64>,

    handle: Handle,
    calls: mpsc::Receiver<Call>,
    link: mpsc::Receiver<LinkEvent>,
    supervisor: Option<Requests>,
    /// The runs that this supervisor has, or has been asked to start.
    launched: BTreeSet<RunId>,
    work: JoinSet<Done>,
    store: Persistence,
    ports: PortManager,
    containers: Containers,
    cpusets: CpusetManager,
    fd_budget: FdBudget,
    collector: Collector,
    server_sync: ServerSync,
    rebooted: bool,
    /// When the supervisor or the store last came back.
    recovered: Instant,
}

impl Reconciler {
    pub fn restore(
        host: Arc<Host>,
        store: Store,
        mut contents: Contents,
        link: mpsc::Receiver<LinkEvent>,
    ) -> Result<(Self, Handle)> {
        let unstored = unstored::merge(&host.layout, &mut contents);
        let (sender, calls) = mpsc::channel(64);
        let index =
            watch::Sender::new(if contents.index == 0 { 1 } else { contents.index + UNSTORED_INDEXES });
        let handle = Handle { calls: sender, index: index.subscribe() };
        let mut this = Self {
            jobs: BTreeMap::new(),
            allocs: HashMap::new(),
            deadlines: BTreeSet::new(),
            plans: BTreeMap::new(),
            crowded_out: BTreeSet::new(),
            node: host.node.subscribe(),
            used: Cell::default(),
            collector: Collector::default(),
            server_sync: ServerSync::default(),
            successors: HashMap::new(),
            agenda: VecDeque::new(),
            index,
            handle: handle.clone(),
            containers: Containers::default(),
            cpusets: CpusetManager::default(),
            fd_budget: FdBudget::default(),
            calls,
            link,
            supervisor: None,
            launched: BTreeSet::new(),
            work: JoinSet::new(),
            store: Persistence::start(store)?,
            ports: PortManager::new(&host)?,
            rebooted: contents.boot_id != host.boot_id,
            recovered: clock::now().instant,
            host,
        };

        this.store.dirty.extend(unstored);
        let mut versions = HashMap::new();
        for mut record in contents.jobs {
            let version = record.read();
            versions.insert((record.key.clone(), record.version), Arc::clone(&version));
            if let (true, Some(Deployment::Running { since })) = (this.rebooted, &mut record.deployment) {
                *since = clock::now().instant;
                this.store.dirty.insert(record.id());
            }
            this.insert_job(record, version);
        }
        let mut states = contents.allocs;
        states.sort_by_key(|state| state.sequence);
        for state in states {
            let version = versions.get(&(state.job.clone(), state.version));
            let version =
                version.with_context(|| format!("the store lacks the job of allocation {}", state.id))?;
            if state.assignment.is_some()
                && state.stage != Stage::Ended
                && !this.host.config.taskward.offline_start
            {
                this.server_sync.unconfirmed.insert(state.id);
            }
            // Or a job would never grow old on a node whose agent is often restarted.
            if let Some(job) = this.jobs.get_mut(&state.job) {
                job.changed = job.changed.min(state.since.instant);
            }
            this.insert(Alloc::restore(Arc::clone(version), state));
        }
        this.restore_leases();
        Ok((this, handle))
    }

    fn insert(&mut self, alloc: Alloc) {
        let id = alloc.state.id;
        self.cpusets.note(&alloc);
        if !alloc.has_ended() && alloc.has_run() {
            self.fd_budget.take(&alloc);
        }
        if let Some(job) = self.jobs.get_mut(&alloc.state.job) {
            job.allocs.push(id);
        }
        let events = alloc.state.tasks.values().filter_map(|task| task.events.back());
        let modified = events.map(|event| event.time).max().unwrap_or(alloc.state.created);
        let modify_index = *self.index.borrow();
        self.allocs.insert(
            id,
            Entry {
                alloc,
                modified,
                modify_index,
                deadline: None,
                ports_batch: 0,
                preparing: false,
                starts: HashMap::new(),
                untimed: HashMap::new(),
                side: Default::default(),
            },
        );
    }

    /// Brings the restored state up to date with the kernel, before anything acts on it.
    pub async fn catch_up(&mut self) -> Result<()> {
        let first = self.link.recv().await.context("the link to the supervisor has ended")?;
        let ids: Vec<AllocId> = self.jobs.values().flat_map(|job| job.allocs.iter().copied()).collect();
        if let (true, LinkEvent::Connected(_, runs, _)) = (self.rebooted, &first) {
            self.take_in_reboot(&ids, runs);
        }
        self.on_link(first);
        ids.iter().for_each(|&id| self.step(id, Input::Tick));
        self.drop_leftover_secrets();
        self.release_leftovers();
        self.remove_leftover_output();
        self.collector.look_soon();

        // Exits that were found wait for one look at the ports. It is short, and has a deadline.
        self.settle();
        while self.has_uninspected_exits() {
            self.turn().await?;
        }
        // So do containers that ended meanwhile, for the Engine's word. A frozen one must not keep us.
        let until = tokio::time::Instant::now() + CONCLUSION_TIMEOUT;
        while self.has_unconcluded_containers() || self.has_uninspected_exits() {
            let Ok(turned) = tokio::time::timeout_at(until, self.turn()).await else { break };
            turned?;
        }
        self.jobs.keys().cloned().collect::<Vec<_>>().iter().for_each(|key| self.plan(key));
        self.settle();
        Ok(())
    }

    pub async fn run(mut self) -> Result<()> {
        loop {
            self.turn().await?;
        }
    }

    async fn turn(&mut self) -> Result<()> {
        let deadlines = [
            self.deadlines.first().map(|(at, _)| *at),
            self.store.deadline(),
            self.ports.deadline(),
            self.plans.values().copied().min(),
            self.collector.deadline(),
        ];
        // Every arm is cancel-safe: each takes a message only as it completes.
        tokio::select! {
            event = self.link.recv() => self.on_link(event.context("the link to the supervisor has ended")?),
            Some(call) = self.calls.recv() => call(self),
            Some(done) = self.work.join_next() => self.on_done(done?),
            written = self.store.written() => self.on_written(written?),
            Ok(()) = self.node.changed() => self.plan_constrained(),
            () = self.ports.binds_ready() => self.ports.look_soon(),
            () = clock::sleep_until(deadlines.into_iter().flatten().min()) => {}
        }
        let due = self.deadlines.iter().take_while(|(at, _)| *at <= clock::now().instant);
        for id in due.map(|&(_, id)| id).collect::<Vec<_>>() {
            self.step(id, Input::Tick);
        }
        self.plan_due();
        self.tend_collector();
        self.settle();
        Ok(())
    }

    fn settle(&mut self) {
        loop {
            while let Some((id, effect)) = self.agenda.pop_front() {
                self.carry_out(id, effect);
            }
            let stops = self.store.take_overdue_stops();
            if !stops.is_empty() {
                self.note_unstored();
            }
            stops.into_iter().for_each(|(id, stop)| self.carry_out_stored(id, stop));
            self.tend_ports();
            self.update_cpusets();
            self.flush();
            if self.agenda.is_empty() {
                return;
            }
        }
    }

    /// The only way in which an allocation's lifecycle moves.
    pub fn step(&mut self, id: AllocId, input: Input) {
        let Some(world) = self.allocs.get(&id).map(|entry| self.world(&entry.alloc)) else { return };
        let Some(entry) = self.allocs.get_mut(&id) else { return };
        let health = entry.alloc.state.health;
        let mut effects = entry.alloc.step(input, &world);
        let changed = effects.extract_if(.., |effect| *effect == Effect::Save).count() > 0;
        self.agenda.extend(effects.into_iter().map(|effect| (id, effect)));
        let judged = (entry.alloc.state.health != health).then(|| entry.alloc.state.job.clone());

        let deadline = entry.alloc.deadline(&world);
        if let Some(earlier) = std::mem::replace(&mut entry.deadline, deadline) {
            self.deadlines.remove(&(earlier, id));
        }
        self.deadlines.extend(deadline.map(|at| (at, id)));
        if let Some(predecessor) =
            world.predecessor.filter(|predecessor| self.allocs.contains_key(&predecessor.id))
        {
            self.successors.entry(predecessor.id).or_default().insert(id);
        }
        if changed {
            self.hurry_containers(id);
            self.touch(id);
        }
        judged.iter().for_each(|job| self.plan_soon(job));
        self.tend_side_work(id);
    }

    /// Wakes blocking queries.
    pub fn raise_index(&self) {
        self.index.send_modify(|index| *index += 1);
    }

    /// Notes that an allocation has changed.
    fn touch(&mut self, id: AllocId) {
        self.raise_index();
        self.used.set(None);
        if let Some(entry) = self.allocs.get_mut(&id) {
            self.index.send_modify(|index| entry.alloc.number_events(index));
            (entry.modified, entry.modify_index) = (clock::now().wall, *self.index.borrow());
        }
        self.store.dirty.insert(RecordId::Alloc(id));
        if self.host.config.cluster().is_some() {
            self.server_sync.note_change(id);
        }
    }

    fn world(&self, alloc: &Alloc) -> World {
        let max_kill_timeout = self.host.config.client.max_kill_timeout;
        // One that was stopped before it ran may have ended while the one before it has not.
        let waiting = alloc.state.stage == Stage::AwaitingPredecessor;
        let predecessor = || {
            let earlier = self.lineage(alloc).find(|earlier| !earlier.has_ended());
            earlier
                .map(|earlier| earlier.as_predecessor(max_kill_timeout))
                .or_else(|| self.assigned_predecessor(alloc))
        };
        World {
            now: clock::now(),
            predecessor: waiting.then(predecessor).flatten(),
            unconfirmed: self.server_sync.unconfirmed.contains(&alloc.state.id)
                || self.containers.has_unread(alloc.state.id),
            shutting_down: self.host.is_shutting_down,
            hindered: self.problem().is_some(),
            able_since: self.able_since(),
            port_wait: self.host.config.taskward.port_wait,
            max_kill_timeout,
        }
    }

    fn able_since(&self) -> Instant {
        self.problem().map_or(self.recovered, |_| clock::now().instant)
    }

    /// The allocations that came before it in its place, latest first, back to the last that ran.
    fn lineage<'a>(&'a self, alloc: &'a Alloc) -> impl Iterator<Item = &'a Alloc> {
        let before = |alloc: &Alloc| self.alloc(alloc.state.previous?);
        std::iter::successors(before(alloc), move |alloc| before(alloc).filter(|_| !alloc.has_run()))
    }

    fn task_names(&self, id: AllocId) -> Vec<TaskName> {
        self.alloc(id).into_iter().flat_map(|alloc| alloc.state.tasks.keys().cloned()).collect()
    }

    pub fn alloc(&self, id: AllocId) -> Option<&Alloc> {
        self.allocs.get(&id).map(|entry| &entry.alloc)
    }

    /// With no supervisor the request is dropped: the next connection shows what is still needed.
    fn send(&mut self, request: Request) {
        if self.supervisor.as_ref().is_some_and(|supervisor| supervisor.try_send(request).is_err()) {
            self.supervisor = None;
        }
    }
}
