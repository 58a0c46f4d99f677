//! The reconciler. It feeds each message to the model, and turns the model's effects into actions.
//!
//! | Module | State | Concern |
//! |---|---|---|
//! | `jobs` | `JobEntry` | submissions, stops and dispatches |
//! | `planning` | `Plans` | the planner, deployments and periodic launches |
//! | `deployments` | | promoting canaries, and failing a deployment |
//! | `assigned` | `ServerSync` | in a cluster, what the servers want and what they have been told |
//! | `runs` | `SupervisorView` | what the supervisor reports |
//! | `external` | `ExternalRuns` | runs whose process a driver starts |
//! | `persist` | `StoreQueue` | the store, and what must wait for it |
//! | `ports` | `PortManager` | leases, binds and scans |
//! | `cpusets` | `CpusetManager` | processors that tasks have to themselves |
//! | `fd_budget` | `FdBudget` | how many tasks there are descriptors for |
//! | `collect`, `history`, `sticky` | `Collector` | ended allocations' directories and records |
//! | `disk` | | groups that exceed their `ephemeral_disk` |
//! | `set_aside` | `LeftOut` | stored jobs that have crashed the agent |
//! | `job_counters` | `JobCounters` | failures and restarts, for the metrics |
//! | `startup`, `reboot` | `Startup` | from the stored state to the kernel's |
//! | `effects`, `starts`, `release`, `timing` | | what the lifecycle asks for |
//! | `commands`, `queries` | | what front ends ask |

mod assigned;
mod collect;
mod commands;
mod cpusets;
mod deployments;
mod disk;
mod effects;
mod external;
mod fd_budget;
mod history;
mod job_counters;
mod jobs;
mod persist;
mod planning;
mod ports;
mod queries;
mod reboot;
mod release;
mod runs;
mod set_aside;
mod starts;
mod startup;
mod sticky;
mod timing;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use taskward_model::environment::Node;
use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_model::job::Share;
use taskward_model::lifecycle::{Alloc, Effect, Input, Stage, TaskState, World};
use taskward_model::planner;
use taskward_model::time::{Instant, Wall};
use taskward_runtime::crashes::{Subject, attribute};
use taskward_runtime::report::Report;
use taskward_supervisor::protocol::Request;
use tokio::sync::watch;

use self::assigned::ServerSync;
pub use self::collect::Collected;
use self::collect::Collector;
use self::cpusets::CpusetManager;
use self::external::ExternalRuns;
use self::fd_budget::FdBudget;
pub use self::job_counters::{JobCounters, Launches};
pub use self::jobs::JobEntry;
use self::persist::StoreQueue;
use self::planning::Plans;
use self::ports::PortManager;
pub use self::queries::{JobState, JobStatus, StoredAlloc};
use self::runs::SupervisorView;
use self::set_aside::LeftOut;
use self::startup::Startup;
use crate::action::Action;
use crate::message::Message;
use crate::settings::{Clock, Settings};
use crate::store::RecordId;

struct Entry {
    alloc: Alloc,
    /// The resources that it took when it last changed.
    share: Share,
    modified: Wall,
    modify_index: u64,
    deadline: Option<Instant>,
    /// No task starts before this batch is stored, because it has the ports that the task will use.
    ports_batch: u64,
    /// The allocation's directory is being built.
    preparing: bool,
    /// The run of each task that its hooks and its driver are preparing.
    starts: BTreeMap<TaskName, u32>,
    /// When each task's latest run was requested. The entry is removed once the start has been timed.
    untimed: BTreeMap<TaskName, (u32, Wall)>,
}

pub struct Reconciler {
    settings: Settings,
    clock: Arc<dyn Clock>,
    random: fastrand::Rng,
    node: Arc<Node>,
    startup: Startup,
    /// Rises with every change to a job or an allocation.
    index: watch::Sender<u64>,

    jobs: BTreeMap<JobKey, JobEntry>,
    /// Boxed, since a B-tree's nodes are often half empty.
    allocs: BTreeMap<AllocId, Box<Entry>>,
    deadlines: BTreeSet<(Instant, AllocId)>,
    /// The allocations to wake when an allocation ends. They also check by themselves, so this only saves time.
    successors: BTreeMap<AllocId, BTreeSet<AllocId>>,

    plans: Plans,
    supervisor: SupervisorView,
    store: StoreQueue,
    ports: PortManager,
    external: ExternalRuns,
    cpusets: CpusetManager,
    fd_budget: FdBudget,
    collector: Collector,
    job_counters: BTreeMap<JobKey, JobCounters>,
    server_sync: ServerSync,
    left_out: LeftOut,
    /// When the supervisor last reconnected or the store last recovered.
    recovered: Instant,

    /// Effects not yet carried out. This and the next two fields are empty between messages.
    effects: VecDeque<(AllocId, Effect)>,
    /// The allocations that have received an input during this message.
    stepped: BTreeSet<AllocId>,
    actions: Vec<Action>,
    #[cfg(test)]
    pub(crate) steps: Vec<Step>,
}

/// One call of the lifecycle, for the simulation to check.
#[cfg(test)]
pub(crate) struct Step {
    pub before: taskward_model::lifecycle::AllocState,
    pub input: Input,
    pub world: World,
    pub effects: Vec<Effect>,
    pub after: Alloc,
}

impl Reconciler {
    /// Handles one message and returns the actions to carry out. Nothing else changes the reconciler's state.
    pub(crate) fn handle(&mut self, message: Message) -> Vec<Action> {
        match message {
            Message::Command(command, reply) => self.on_command(command, reply),
            Message::Report(report) => self.on_report(report),
            Message::Supervisor(event) => self.on_supervisor(event),
            Message::Stored(result) => self.on_stored(result),
            Message::Done(done) => self.on_done(done),
            Message::NodeChanged(node) => {
                self.node = node;
                self.plan_constrained();
            }
            Message::DiskUse(held, shortage) => self.on_disk_use(&held, shortage),
            Message::BindsWaiting => self.ports.read_binds_soon(self.clock.now().instant),
            Message::Timer => {}
        }
        let now = self.clock.now().instant;
        let due = self.deadlines.iter().take_while(|(at, _)| *at <= now);
        for id in due.map(|&(_, id)| id).collect::<Vec<_>>() {
            self.step(id, Input::Tick);
        }
        self.plan_due();
        self.update_collector();
        self.settle();
        if self.finish_startup() {
            self.settle();
        }
        self.actions.extend(std::mem::take(&mut self.stepped).into_iter().map(Action::UpdateHooks));
        std::mem::take(&mut self.actions)
    }

    /// When [`Message::Timer`] is due, if nothing else comes first.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let deadlines = [
            self.deadlines.first().map(|(at, _)| *at),
            self.store.deadline(),
            self.ports.deadline(),
            self.plans.deadline(),
            self.collector.deadline(),
            self.startup.deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn on_report(&mut self, report: Report) {
        match report {
            Report::Input(id, input) => self.step(id, input),
            Report::Checked(id) => _ = self.stepped.insert(id),
            // A driver that starts a process late recreates the group's cgroups, so release them again.
            Report::Cleaned(id) if self.has_ended(id) => self.defer(id, Effect::Release, false),
            Report::Cleaned(_) => {}
            Report::Ended(run) => self.on_external_ended(run),
            Report::Found { run, is_of_this_boot, answer } => {
                _ = answer.send(self.use_of(&run, is_of_this_boot))
            }
        }
    }

    fn settle(&mut self) {
        loop {
            while let Some((id, effect)) = self.effects.pop_front() {
                self.carry_out(id, effect);
            }
            let stops = self.store.take_overdue_stops(self.clock.now().instant);
            if !stops.is_empty() {
                self.note_unstored();
            }
            stops.into_iter().for_each(|(id, stop)| self.carry_out_stored(id, stop));
            self.update_ports();
            self.update_cpusets();
            self.flush();
            if self.effects.is_empty() {
                return;
            }
        }
    }

    fn insert(&mut self, alloc: Alloc) {
        let id = alloc.state.id;
        self.cpusets.note(&alloc);
        let has_begun =
            |task: &TaskState| task.has_run() && (task.restarts > 0 || !task.waits_for_shortage());
        if !alloc.has_ended() && alloc.state.tasks.values().any(has_begun) {
            self.fd_budget.take(&alloc);
        }
        if let Some(job) = self.jobs.get_mut(&alloc.state.job) {
            job.allocs.push(id);
        }
        let events = alloc.state.tasks.values().filter_map(|task| task.events.back());
        let modified = events.map(|event| event.time).max().unwrap_or(alloc.state.created);
        let (modify_index, (starts, untimed)) = (self.index(), Default::default());
        let share = planner::share_of(&alloc);
        self.plans.used = self.plans.used + share;
        let entry = Entry {
            alloc,
            share,
            modified,
            modify_index,
            deadline: None,
            ports_batch: 0,
            preparing: false,
            starts,
            untimed,
        };
        self.allocs.insert(id, Box::new(entry));
    }

    /// Feeds one input to an allocation's lifecycle. Nothing else advances a lifecycle.
    fn step(&mut self, id: AllocId, input: Input) {
        let Some(alloc) = self.alloc(id) else { return };
        let (_attribution, world) = (attribute(Subject::of(alloc)), self.world(alloc));
        let Some(entry) = self.allocs.get_mut(&id) else { return };
        let health = entry.alloc.state.health;
        #[cfg(test)]
        let (before, given) = (entry.alloc.state.clone(), input.clone());
        let mut effects = entry.alloc.step(input, &world);
        #[cfg(test)]
        self.steps.push(Step {
            before,
            input: given,
            world,
            effects: effects.clone(),
            after: entry.alloc.clone(),
        });
        let changed = effects.extract_if(.., |effect| *effect == Effect::Save).count() > 0;
        self.effects.extend(effects.into_iter().map(|effect| (id, effect)));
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
            self.hurry_external(id);
            self.touch(id);
        }
        judged.iter().for_each(|job| self.plan_soon(job));
        self.stepped.insert(id);
    }

    /// Wakes blocking queries.
    fn raise_index(&self) {
        self.index.send_modify(|index| *index += 1);
    }

    /// Notes that an allocation has changed.
    fn touch(&mut self, id: AllocId) {
        self.raise_index();
        if let Some(entry) = self.allocs.get_mut(&id) {
            let before = std::mem::replace(&mut entry.share, planner::share_of(&entry.alloc));
            self.plans.used = self.plans.used - before + entry.share;
            self.index.send_modify(|index| entry.alloc.number_events(index));
            (entry.modified, entry.modify_index) = (self.clock.now().wall, *self.index.borrow());
        }
        self.store.dirty.insert(RecordId::Alloc(id));
        if self.settings.config.cluster().is_some() {
            self.server_sync.note_change(id);
        }
    }

    pub(crate) fn world(&self, alloc: &Alloc) -> World {
        let max_kill_timeout = self.settings.config.client.max_kill_timeout;
        // A predecessor that was stopped before it ran may have ended while its own predecessor has not.
        let waiting = alloc.state.stage == Stage::AwaitingPredecessor;
        let predecessor = || {
            let earlier = self.lineage(alloc).find(|earlier| !earlier.has_ended());
            earlier
                .map(|earlier| earlier.as_predecessor(max_kill_timeout))
                .or_else(|| self.assigned_predecessor(alloc))
        };
        World {
            now: self.clock.now(),
            predecessor: waiting.then(predecessor).flatten(),
            unconfirmed: self.server_sync.unconfirmed.contains(&alloc.state.id)
                || self.external.has_unread(alloc.state.id),
            shutting_down: self.settings.is_shutting_down,
            hindered: self.problem().is_some(),
            able_since: self.able_since(),
            port_wait: self.settings.config.taskward.port_wait,
            max_kill_timeout,
        }
    }

    fn able_since(&self) -> Instant {
        self.problem().map_or(self.recovered, |_| self.clock.now().instant)
    }

    /// The allocation's predecessors, latest first, back to the last one that ran.
    fn lineage<'a>(&'a self, alloc: &'a Alloc) -> impl Iterator<Item = &'a Alloc> {
        let before = |alloc: &Alloc| self.alloc(alloc.state.previous?);
        std::iter::successors(before(alloc), move |alloc| before(alloc).filter(|_| !alloc.has_run()))
    }

    pub fn alloc(&self, id: AllocId) -> Option<&Alloc> {
        self.allocs.get(&id).map(|entry| &entry.alloc)
    }

    /// With no supervisor the request is dropped: the next connection shows what is still needed.
    fn send(&mut self, request: Request) {
        if self.supervisor.is_connected {
            self.actions.push(Action::Supervisor(request));
        }
    }
}
