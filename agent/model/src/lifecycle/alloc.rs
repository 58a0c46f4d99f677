//! An allocation: what its tasks share.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::order::time_to_stop;
use super::{Assignment, Health, Obstacle, Predecessor, TaskState};
use crate::cores::{self, Cores};
use crate::ids::{AllocId, GroupName, JobId, JobKey, TaskName};
use crate::job::{Group, Job, PortRequest, Task};
use crate::ports::{Party, Port, SocketState};
use crate::time::{Instant, Moment, Wall};

/// How long a predecessor is waited for, past the time in which it should have stopped.
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq)]
pub struct JobVersion {
    pub job: Job,
    pub version: u64,
    /// The periodic or parameterized job that it came from.
    pub parent: Option<JobId>,
    pub payload: Vec<u8>,
    /// The reason that `job` is only a placeholder, if the real one has been set aside.
    pub set_aside: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    AwaitingPredecessor,
    Preparing,
    Active,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClientStatus {
    Pending,
    Running,
    Complete,
    Failed,
}

impl ClientStatus {
    pub const ALL: [Self; 4] = [Self::Pending, Self::Running, Self::Complete, Self::Failed];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Complete => "complete",
            Self::Failed => "failed",
        }
    }
}

/// What has become of an ended allocation's directory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Collection {
    /// Holds the reason for the collection.
    Done(String),
    Stuck(String),
}

/// Where a new allocation goes.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub job: Arc<JobVersion>,
    pub group: GroupName,
    pub index: u32,
    pub is_canary: bool,
    pub previous: Option<AllocId>,
    /// The times of the failures that led to this placement, oldest first.
    pub failures: Vec<Instant>,
}

/// The part of an allocation that is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AllocState {
    pub id: AllocId,
    pub job: JobKey,
    pub version: u64,
    pub group: GroupName,
    pub index: u32,
    /// The local planner placed it as a canary, and has not promoted it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_canary: bool,
    pub previous: Option<AllocId>,
    /// Orders allocations by age, whatever the wall clock does.
    pub sequence: u64,
    pub created: Wall,
    /// The reason to stop the allocation, if it is no longer wanted.
    pub stop: Option<String>,
    /// When its tasks were first told to end. The group's `shutdown_delay` runs from here.
    pub halted: Option<Instant>,
    /// It has outlasted its group's `max_run_duration`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_timed_out: bool,
    pub health: Health,
    /// Since when all of the checks have passed. A new agent determines this again.
    #[serde(skip)]
    pub passing: Option<Instant>,
    pub failures: Vec<Instant>,
    pub collection: Option<Collection>,
    pub stage: Stage,
    /// When the stage began.
    pub since: Moment,
    pub ports: Vec<Port>,
    pub obstacle: Option<Obstacle>,
    pub tasks: BTreeMap<TaskName, TaskState>,
    /// The processors that its tasks have to themselves.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub cores: Cores,
    /// What the servers decided. Set only in a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub assignment: Option<Box<Assignment>>,
}

#[derive(Clone, Debug)]
pub struct Alloc {
    pub job: Arc<JobVersion>,
    pub state: AllocState,
    /// Requests in flight are not stored, so after a restart they are simply made again.
    pub(super) asked_to_prepare: bool,
    pub(super) next_port_check: Option<Instant>,
}

impl Alloc {
    /// The reason to stop an allocation that a user wants replaced.
    pub const MOVED: &str = "a user asked for it to be replaced";

    /// Gives each new event the number after `last`, which it raises.
    pub fn number_events(&mut self, last: &mut u64) {
        let events = self.state.tasks.values_mut().flat_map(|task| &mut task.events);
        for event in events.filter(|event| event.index == 0) {
            *last += 1;
            event.index = *last;
        }
    }

    pub fn place(id: AllocId, placement: Placement, sequence: u64, now: Moment) -> Self {
        let Placement { job, group, index, is_canary, previous, failures } = placement;
        let names = job.job.group(&group).into_iter().flat_map(|group| group.tasks.keys());
        let state = AllocState {
            id,
            job: job.job.key.clone(),
            version: job.version,
            tasks: names.map(|name| (name.clone(), TaskState::new(now))).collect(),
            group,
            index,
            is_canary,
            previous,
            sequence,
            created: now.wall,
            stop: None,
            halted: None,
            is_timed_out: false,
            health: Health::Undecided(now.instant),
            passing: None,
            failures,
            collection: None,
            stage: Stage::AwaitingPredecessor,
            since: now,
            ports: Vec::new(),
            obstacle: None,
            cores: Cores::new(),
            assignment: None,
        };
        Self::restore(job, state)
    }

    pub fn restore(job: Arc<JobVersion>, state: AllocState) -> Self {
        Self { job, state, asked_to_prepare: false, next_port_check: None }
    }

    /// A copy of the allocation without its tasks' states, which is cheap however many tasks there are.
    pub fn without_tasks(&self) -> Self {
        let AllocState { job, group, stop, failures, collection, ports, obstacle, .. } = &self.state;
        let (job, group, stop, failures) = (job.clone(), group.clone(), stop.clone(), failures.clone());
        let (collection, ports, obstacle) = (collection.clone(), ports.clone(), obstacle.clone());
        let state = AllocState {
            job,
            group,
            stop,
            failures,
            collection,
            ports,
            obstacle,
            tasks: BTreeMap::new(),
            cores: self.state.cores.clone(),
            assignment: self.state.assignment.clone(),
            ..self.state
        };
        Self::restore(Arc::clone(&self.job), state)
    }

    pub fn name(&self) -> String {
        format!("{}.{}[{}]", self.state.job.id, self.state.group, self.state.index)
    }

    /// The job whose share of the node's budgets this uses. The children of a job share their parent's.
    pub fn family(&self) -> JobKey {
        let id = self.job.parent.as_ref().unwrap_or(&self.state.job.id);
        JobKey { namespace: self.state.job.namespace.clone(), id: id.clone() }
    }

    pub fn group(&self) -> Option<&Group> {
        self.job.job.group(&self.state.group)
    }

    pub fn task(&self, name: &TaskName) -> Option<&Task> {
        self.group()?.tasks.get(name).map(Arc::as_ref)
    }

    /// The allocation's ports, each with the request for it.
    pub fn ports(&self) -> impl Iterator<Item = (&PortRequest, &Port)> {
        self.group().into_iter().flat_map(|group| &group.ports).zip(&self.state.ports)
    }

    /// The task for which a driver listens on this port, if any.
    pub fn publisher(&self, address: SocketAddr) -> Option<&TaskName> {
        let (group, (request, _)) = (self.group()?, self.ports().find(|(_, port)| port.address == address)?);
        group.tasks.keys().find(|task| group.is_published(request, task))
    }

    /// Counts a driver's socket, on a port that it publishes for one of our tasks, as that task's own.
    pub fn claim_proxy(&self, address: SocketAddr, state: SocketState, holder: &mut Party) {
        let Some(name) = self.publisher(address).filter(|_| holder.alloc.is_none()) else { return };
        let is_proxy = |command: &str| self.task(name).is_some_and(|task| task.driver.is_port_proxy(command));
        // A connection that has yet to be accepted, or is closing, has no process.
        let is_drivers = state == SocketState::Connected && holder.pid.is_none()
            || holder.command.as_deref().is_some_and(is_proxy);
        if is_drivers && self.state.tasks.get(name).is_some_and(TaskState::has_run) {
            (holder.alloc, holder.task) = (Some(self.state.id), Some(name.clone()));
        }
    }

    /// The task's reserved cores as a cpuset list, or `None` if it has none.
    pub fn cpu_list(&self, task: &TaskName) -> Option<String> {
        self.state.cores.get(task).map(|cores| cores::list(cores))
    }

    pub fn is_canary(&self) -> bool {
        self.state.assignment.as_ref().map_or(self.state.is_canary, |assignment| assignment.is_canary)
    }

    /// Whether a user stopped it in order to have it replaced.
    pub fn is_moved(&self) -> bool {
        self.state.stop.as_deref() == Some(Self::MOVED)
    }

    pub fn has_ended(&self) -> bool {
        self.state.stage == Stage::Ended
    }

    /// Whether a replacement on another node may ask for its disk.
    pub fn may_migrate(&self) -> bool {
        self.state.assignment.is_some() && self.group().is_some_and(|group| group.migrates)
    }

    /// Whether its tasks are being ended, for whatever reason.
    pub fn is_stopping(&self) -> bool {
        self.state.halted.is_some()
    }

    /// What a successor needs to know about this allocation.
    pub fn as_predecessor(&self, max_kill_timeout: Duration) -> Predecessor {
        let own = self.group().map(|group| time_to_stop(group, max_kill_timeout)).unwrap_or_default();
        let time_limit = own.max(max_kill_timeout).saturating_add(PREDECESSOR_TIMEOUT);
        Predecessor { id: self.state.id, time_limit: Some(time_limit) }
    }

    /// Whether any of its tasks has ever been started.
    pub fn has_run(&self) -> bool {
        self.state.tasks.values().any(TaskState::has_run)
    }

    pub fn client_status(&self) -> ClientStatus {
        let any = |test: fn(&TaskState) -> bool| self.state.tasks.values().any(test);
        // The servers replace a failed allocation at once, so it has failed only when nothing of it is left.
        match (any(|task| !task.is_dead()), any(TaskState::has_failed)) {
            (false, true) => ClientStatus::Failed,
            (false, false) => ClientStatus::Complete,
            (true, has_failed) if has_failed || any(TaskState::is_running) => ClientStatus::Running,
            (true, _) => ClientStatus::Pending,
        }
    }

    pub fn runs_the_same_as(&self, job: &Job, group: &Group) -> bool {
        let same_job = (&self.job.job.name, self.job.job.kind) == (&job.name, job.kind);
        let same_tasks = |own: &Group| {
            own.tasks.keys().eq(group.tasks.keys())
                && own.tasks.values().zip(group.tasks.values()).all(|(a, b)| a.runs_the_same_as(b))
        };
        let same_place = |own: &Group| {
            (&own.network, &own.ports, &own.volumes) == (&group.network, &group.ports, &group.volumes)
        };
        same_job && self.group().is_some_and(|own| same_place(own) && same_tasks(own))
    }

    /// Moves to a version for which [`Alloc::runs_the_same_as`] holds. Its health is decided anew.
    pub fn update_in_place(&mut self, job: Arc<JobVersion>, now: Instant) {
        self.state.version = job.version;
        self.state.health = Health::Undecided(now);
        self.job = job;
    }

    /// Applies the servers' latest assignment. A `job` with different tasks does not fit the allocation, and is
    /// ignored.
    pub fn reassign(&mut self, job: Option<Arc<JobVersion>>, assignment: Assignment, now: Instant) {
        if self.state.assignment.as_ref().is_none_or(|before| before.deployment != assignment.deployment) {
            self.state.health = Health::Undecided(now);
        }
        self.state.assignment = Some(Box::new(assignment));
        let fits = |job: &Arc<JobVersion>| {
            job.job
                .group(&self.state.group)
                .is_some_and(|group| group.tasks.keys().eq(self.state.tasks.keys()))
        };
        if let Some(job) = job.filter(fits) {
            (self.state.version, self.job) = (job.version, job);
        }
    }
}
