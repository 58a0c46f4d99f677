//! An allocation: what its tasks share, and the order in which they may start.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::task::{Halt, Stepper};
use super::{Effect, EventKind, Input, Obstacle, Phase, TaskState, World};
use crate::ids::{AllocId, GroupName, JobKey, TaskName};
use crate::job::{Group, Job};
use crate::ports::Port;
use crate::time::{Instant, Moment, Span, Wall};

/// How long past the longest `kill_timeout` a predecessor is waited for.
const PREDECESSOR_PATIENCE: Duration = Duration::from_secs(30);
const PREPARE_PATIENCE: Duration = Duration::from_secs(120);
/// How often a wait on something outside the allocation looks again.
const POLL: Duration = Duration::from_millis(500);
/// When a question about ports is asked again for want of an answer.
const PORT_ANSWER_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub struct JobVersion {
    pub job: Job,
    pub version: u64,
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

/// All of an allocation that is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AllocState {
    pub id: AllocId,
    pub job: JobKey,
    pub version: u64,
    pub group: GroupName,
    pub index: u32,
    pub previous: Option<AllocId>,
    /// Orders allocations by age, whatever the wall clock does.
    pub sequence: u64,
    pub created: Wall,
    /// Why it is no longer wanted.
    pub stop: Option<String>,
    pub stage: Stage,
    /// When the stage began.
    pub since: Moment,
    pub ports: Vec<Port>,
    pub obstacle: Option<Obstacle>,
    pub tasks: BTreeMap<TaskName, TaskState>,
}

#[derive(Clone, Debug)]
pub struct Alloc {
    pub job: Arc<JobVersion>,
    pub state: AllocState,
    /// Questions in flight are not stored, so after a restart they are simply asked again.
    asked_to_prepare: bool,
    next_port_check: Option<Instant>,
}

impl Alloc {
    pub fn place(
        id: AllocId,
        job: Arc<JobVersion>,
        group: GroupName,
        index: u32,
        previous: Option<AllocId>,
        sequence: u64,
        now: Moment,
    ) -> Self {
        let names = job.job.group(&group).into_iter().flat_map(|group| group.tasks.keys());
        let state = AllocState {
            id,
            job: job.job.key.clone(),
            version: job.version,
            tasks: names.map(|name| (name.clone(), TaskState::new(now))).collect(),
            group,
            index,
            previous,
            sequence,
            created: now.wall,
            stop: None,
            stage: Stage::AwaitingPredecessor,
            since: now,
            ports: Vec::new(),
            obstacle: None,
        };
        Self::restore(job, state)
    }

    pub fn restore(job: Arc<JobVersion>, state: AllocState) -> Self {
        Self { job, state, asked_to_prepare: false, next_port_check: None }
    }

    pub fn name(&self) -> String {
        format!("{}.{}[{}]", self.state.job.id, self.state.group, self.state.index)
    }

    pub fn group(&self) -> Option<&Group> {
        self.job.job.group(&self.state.group)
    }

    pub fn has_ended(&self) -> bool {
        self.state.stage == Stage::Ended
    }

    /// Whether it has been told to stop, or a task has failed, which stops the others.
    pub fn is_stopping(&self) -> bool {
        self.halt().is_some()
    }

    pub fn client_status(&self) -> ClientStatus {
        let any = |test: fn(&TaskState) -> bool| self.state.tasks.values().any(test);
        if any(TaskState::has_failed) {
            ClientStatus::Failed
        } else if any(TaskState::is_running) {
            ClientStatus::Running
        } else if any(|task| !task.is_dead()) {
            ClientStatus::Pending
        } else {
            ClientStatus::Complete
        }
    }

    pub fn runs_the_same_as(&self, job: &Job, group: &Group) -> bool {
        let same_job = (&self.job.job.name, self.job.job.kind) == (&job.name, job.kind);
        same_job && self.group().is_some_and(|own| own.tasks == group.tasks && own.ports == group.ports)
    }

    /// Moves to a version for which [`Alloc::runs_the_same_as`] holds.
    pub fn update_in_place(&mut self, job: Arc<JobVersion>) {
        self.state.version = job.version;
        self.job = job;
    }

    /// When [`Alloc::step`] must be called again, if nothing else happens first.
    pub fn deadline(&self, world: &World) -> Option<Instant> {
        let own = match self.state.stage {
            Stage::AwaitingPredecessor => Some(world.now.instant + POLL),
            Stage::Preparing => Some(self.state.since.instant + PREPARE_PATIENCE),
            Stage::Active => self.next_port_check,
            Stage::Ended => None,
        };
        // The deadline for ports is met only with an obstacle to name, which each check looks for.
        let tasks = self.state.tasks.values().filter(|task| task.phase != Phase::AwaitingPorts);
        tasks.filter_map(|task| task.deadline(world)).chain(own).min()
    }

    pub fn step(&mut self, input: Input, world: &World) -> Vec<Effect> {
        let mut effects = Vec::new();
        self.take_in(input, world, &mut effects);
        // Twice, since a task that fails in the first round halts those before it.
        for _ in 0..2 {
            self.each_task(None, world, &mut effects, |task| task.advance());
            self.advance(world, &mut effects);
        }
        effects
    }

    fn take_in(&mut self, input: Input, world: &World, effects: &mut Vec<Effect>) {
        match input {
            Input::Tick => {}
            Input::Stop(reason) if !self.has_ended() => _ = self.state.stop.get_or_insert(reason),
            Input::Rebooted if !self.has_ended() => {
                self.each_task(None, world, effects, |task| task.rebooted());
                self.enter(Stage::AwaitingPredecessor, world);
            }
            Input::Reconnected => self.each_task(None, world, effects, |task| match &task.state.phase {
                Phase::Stopping { failure, .. } => task.ask_to_stop(failure.clone()),
                // It may well have started while nobody could tell us.
                Phase::Starting => task.enter(Phase::Starting),
                _ => {}
            }),
            Input::Prepared(result) if self.state.stage == Stage::Preparing => match result {
                Ok(()) => self.enter(Stage::Active, world),
                Err(reason) => self.fail_setup(&reason, world, effects),
            },
            Input::Leased(ports) if !self.has_ended() => self.state.ports = ports,
            Input::PortsChecked(obstacle) => self.ports_checked(obstacle, world, effects),
            Input::Inspected => self.each_task(None, world, effects, |task| task.inspected()),
            Input::Collision(task, collision) => {
                self.each_task(task.as_ref(), world, effects, |task| task.collided(&collision))
            }
            Input::Bound(task, bound) => {
                let leased = self.state.ports.iter().any(|port| port.address.port() == bound.endpoint.port());
                self.each_task(Some(&task), world, effects, |task| {
                    if task.state.has_run() {
                        task.bound(bound.clone(), leased);
                    }
                });
            }
            Input::Run(task, run, status) => {
                self.each_task(Some(&task), world, effects, |task| task.observe(run, status.clone()))
            }
            Input::LogTrouble(task, cause) => {
                self.each_task(Some(&task), world, effects, |task| task.lost_output(&cause))
            }
            Input::Stop(_) | Input::Rebooted | Input::Prepared(_) | Input::Leased(_) => {}
        }
    }

    fn advance(&mut self, world: &World, effects: &mut Vec<Effect>) {
        let waited = world.now.instant.since(self.state.since.instant);
        match (self.state.stage, world.predecessor) {
            (Stage::Ended, _) => {}
            _ if self.state.tasks.values().all(TaskState::is_dead) => {
                self.enter(Stage::Ended, world);
                self.state.obstacle = None;
                effects.push(Effect::Release);
            }
            (Stage::AwaitingPredecessor, None) => {
                self.prepare("Building the task's directory", world, effects)
            }
            (Stage::AwaitingPredecessor, Some(predecessor))
                if waited >= world.max_kill_timeout + PREDECESSOR_PATIENCE =>
            {
                let text = format!(
                    "Building the task's directory, though allocation {} has not ended",
                    predecessor.short()
                );
                self.prepare(&text, world, effects);
            }
            (Stage::AwaitingPredecessor, Some(_)) => {}
            (Stage::Preparing, _) if !std::mem::replace(&mut self.asked_to_prepare, true) => {
                // The time for which the agent was down is not the disk's fault.
                self.state.since = world.now;
                effects.push(Effect::Prepare);
            }
            (Stage::Preparing, _) if waited >= PREPARE_PATIENCE => {
                let reason = format!(
                    "the allocation was not stored and its directory made within {}",
                    Span(PREPARE_PATIENCE)
                );
                self.fail_setup(&reason, world, effects);
            }
            (Stage::Preparing, _) => {}
            (Stage::Active, _) => self.start_queued(world, effects),
        }
    }

    fn enter(&mut self, stage: Stage, world: &World) {
        self.state.stage = stage;
        self.state.since = world.now;
    }

    fn prepare(&mut self, text: &str, world: &World, effects: &mut Vec<Effect>) {
        self.each_in(Phase::Queued, world, effects, |task| task.record(EventKind::Setup(text.to_owned())));
        self.enter(Stage::Preparing, world);
        self.asked_to_prepare = true;
        effects.push(Effect::Prepare);
    }

    fn fail_setup(&mut self, reason: &str, world: &World, effects: &mut Vec<Effect>) {
        self.each_task(None, world, effects, |task| {
            if !task.state.is_dead() && !task.state.has_run() {
                task.fail_setup(reason.to_owned());
            }
        });
        self.enter(Stage::Active, world);
    }

    fn start_queued(&mut self, world: &World, effects: &mut Vec<Effect>) {
        if self.group().is_none_or(|group| group.ports.is_empty()) {
            return self.each_in(Phase::Queued, world, effects, |task| task.start());
        }
        self.each_in(Phase::Queued, world, effects, |task| task.enter(Phase::AwaitingPorts));
        if !self.state.tasks.values().any(|task| task.phase == Phase::AwaitingPorts) {
            self.next_port_check = None;
            self.state.obstacle = None;
        } else if self.next_port_check.is_none_or(|at| at <= world.now.instant) {
            self.next_port_check = Some(world.now.instant + PORT_ANSWER_PATIENCE);
            effects.push(Effect::ClaimPorts { movable: self.ports_are_movable() });
        }
    }

    /// A task that is running, or has finished, may have passed the numbers on.
    pub fn ports_are_movable(&self) -> bool {
        !self.state.tasks.values().any(|task| task.has_run() || task.is_dead())
    }

    fn ports_checked(&mut self, obstacle: Option<Obstacle>, world: &World, effects: &mut Vec<Effect>) {
        if self.next_port_check.is_none() {
            return;
        }
        self.next_port_check = obstacle.is_some().then_some(world.now.instant + POLL);
        self.each_in(Phase::AwaitingPorts, world, effects, |task| {
            let Some(obstacle) = &obstacle else {
                task.forget_collisions();
                return task.start();
            };
            if let Obstacle::Taken(collision) = obstacle {
                task.collided(collision);
            }
            if task.state.deadline(world).is_some_and(|deadline| deadline <= world.now.instant) {
                task.fail_setup(format!("Gave up after {}: {obstacle}", Span(world.port_wait)));
            }
        });
        self.state.obstacle = obstacle;
    }

    fn halt(&self) -> Option<Halt> {
        let failed = || self.state.tasks.iter().find(|(_, task)| task.has_failed());
        self.state
            .stop
            .clone()
            .map(Halt::Stop)
            .or_else(|| failed().map(|(name, _)| Halt::SiblingFailed(name.clone())))
    }

    fn each_in(
        &mut self,
        phase: Phase,
        world: &World,
        effects: &mut Vec<Effect>,
        act: impl Fn(&mut Stepper<'_>),
    ) {
        self.each_task(None, world, effects, |task| {
            if task.state.phase == phase {
                act(task);
            }
        });
    }

    fn each_task(
        &mut self,
        only: Option<&TaskName>,
        world: &World,
        effects: &mut Vec<Effect>,
        act: impl Fn(&mut Stepper<'_>),
    ) {
        let halt = self.halt();
        let Some(group) = self.job.job.group(&self.state.group) else { return };
        let (to_completion, seed) = (self.job.job.kind.runs_to_completion(), self.state.id.0.as_u64_pair().0);
        for (name, state) in
            self.state.tasks.iter_mut().filter(|(name, _)| only.is_none_or(|only| only == *name))
        {
            if let Some(spec) = group.tasks.get(name) {
                act(&mut Stepper {
                    name,
                    spec,
                    state,
                    to_completion,
                    halt: halt.as_ref(),
                    seed,
                    world,
                    effects,
                });
            }
        }
    }
}
