//! What moves an allocation from stage to stage, and lets its tasks start.

use std::time::Duration;

use super::order::Order;
use super::task::Stepper;
use super::{
    Alloc, Collection, Effect, EventKind, Health, Input, Obstacle, Phase, RunStatus, Stage, StopCause,
    TaskState, World,
};
use crate::ids::TaskName;
use crate::job::Hook;
use crate::time::{Instant, Span};

const PREPARE_TIMEOUT: Duration = Duration::from_secs(120);
/// How often to recheck a wait for something outside the allocation.
const POLL: Duration = Duration::from_millis(500);
/// How long to wait for the result of a port check before asking again.
const PORT_ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

impl Alloc {
    /// When [`Alloc::step`] must be called again, if nothing else happens first.
    pub fn deadline(&self, world: &World) -> Option<Instant> {
        let own = match self.state.stage {
            Stage::AwaitingPredecessor => Some(world.now.instant + POLL),
            Stage::Preparing => Some(self.state.since.instant + PREPARE_TIMEOUT),
            Stage::Active => self.next_port_check,
            Stage::Ended => None,
        };
        // The port deadline is handled by the port checks, since failing it needs an obstacle to report.
        let tasks = self.state.tasks.values().filter(|task| task.phase != Phase::AwaitingPorts);
        let health = self.group().and_then(|group| Health::review(&self.state, group, world).1);
        tasks
            .filter_map(|task| task.deadline(world))
            .chain(own)
            .chain(health)
            .chain(self.time_left(world).map(|left| world.now.instant + left))
            .min()
    }

    /// What is left of `max_run_duration`. As in Nomad it is counted on the wall clock, so a reboot does not extend it.
    fn time_left(&self, world: &World) -> Option<Duration> {
        let limit =
            self.group()?.max_run_duration.filter(|_| !self.has_ended() && !self.state.is_timed_out)?;
        let age = u64::try_from(world.now.wall.saturating_sub(self.state.created)).unwrap_or(0);
        Some(limit.saturating_sub(Duration::from_nanos(age)))
    }

    pub fn step(&mut self, input: Input, world: &World) -> Vec<Effect> {
        let mut effects = Vec::new();
        self.take_in(input, world, &mut effects);
        // One task's end can halt or start another. Each round moves some task forward, so the loop terminates.
        loop {
            let before = effects.len();
            self.advance(world, &mut effects);
            if effects.len() == before {
                return effects;
            }
        }
    }

    fn take_in(&mut self, input: Input, world: &World, effects: &mut Vec<Effect>) {
        match input {
            Input::Tick => {}
            Input::Stop(reason) if !self.has_ended() && self.state.stop.is_none() => {
                self.state.stop = Some(reason);
                effects.push(Effect::Save);
            }
            Input::Restart(task) if !self.is_stopping() => {
                self.each_task(task.as_ref(), world, effects, |task| task.request_restart())
            }
            Input::RestartAll if !self.is_stopping() => self.each_task(None, world, effects, |task| {
                task.request_restart();
                task.revive();
            }),
            Input::Signal(task, signal) => {
                self.each_task(task.as_ref(), world, effects, |task| task.signal(signal))
            }
            Input::Collected(collection)
                if self.has_ended() && self.state.collection.as_ref() != Some(&collection) =>
            {
                let event = match &collection {
                    Collection::Done(reason) => EventKind::Collected(reason.clone()),
                    Collection::Stuck(cause) => EventKind::CollectionStuck(cause.clone()),
                };
                self.each_task(None, world, effects, |task| task.record(event.clone()));
                self.state.collection = Some(collection);
            }
            Input::Rebooted(ends) => self.rebooted(&ends, world, effects),
            Input::Reconnected(runs) => self.each_task(None, world, effects, |task| task.reconnected(&runs)),
            Input::DiskLeftBehind(cause) => {
                let event = EventKind::Setup(format!("Its sticky disk starts empty, because {cause}"));
                self.each_task(None, world, effects, |task| task.record(event.clone()));
            }
            Input::DiskMigrated(earlier) => {
                let event = EventKind::Setup(format!(
                    "Its disk has been migrated from allocation {}",
                    earlier.short()
                ));
                self.each_task(None, world, effects, |task| task.record(event.clone()));
            }
            Input::Rejoined => self.each_task(None, world, effects, |task| task.record(EventKind::Rejoined)),
            Input::Prepared(result) if self.state.stage == Stage::Preparing => match result {
                Ok(()) => self.enter(Stage::Active, world, effects),
                Err(reason) => self.fail_setup(&reason, world, effects),
            },
            Input::Leased(ports) if !self.has_ended() => {
                self.state.ports = ports;
                effects.push(Effect::Save);
            }
            Input::PortsChecked(obstacle) => self.ports_checked(obstacle, world, effects),
            Input::Inspected => self.each_task(None, world, effects, |task| task.inspected()),
            Input::Investigated(task, run, answers) => {
                self.each_task(Some(&task), world, effects, |task| task.investigated(run, &answers))
            }
            Input::OomKills(task, run, kills) => self.each_task(Some(&task), world, effects, |task| {
                if task.state.run == run && task.state.has_open_run() {
                    task.oom_kills(&kills);
                }
            }),
            Input::CheckFailing(task, text) => self.each_task(Some(&task), world, effects, |task| {
                if task.state.phase == Phase::Running {
                    task.record_once(EventKind::CheckFailing(text.clone()));
                }
            }),
            Input::Collision(task, collision) => {
                self.each_task(task.as_ref(), world, effects, |task| task.collided(&collision))
            }
            Input::Bound(task, bound) => {
                let leased = self.state.ports.iter().any(|port| port.address.port() == bound.endpoint.port());
                self.each_task(Some(&task), world, effects, |task| {
                    if task.state.has_open_run() {
                        task.bound(bound.clone(), leased);
                    }
                });
            }
            Input::Waiting(task, run, wait) => {
                self.each_task(Some(&task), world, effects, |task| task.waiting(run, wait.as_ref()))
            }
            Input::Run(task, run, status) => {
                self.each_task(Some(&task), world, effects, |task| task.observe(run, status.clone()))
            }
            Input::LogTrouble(task, cause) => self.each_task(Some(&task), world, effects, |task| {
                task.record_once(EventKind::LogGap(format!("Output is incomplete: {cause}")))
            }),
            Input::LogGap(task, text) => self
                .each_task(Some(&task), world, effects, |task| task.record(EventKind::LogGap(text.clone()))),
            Input::Fetched(task) => self.each_task(Some(&task), world, effects, |task| {
                task.state.hook_outputs.has_artifacts = true;
                task.save();
            }),
            Input::HookOutput(task, hook_id, digest) => {
                self.each_task(Some(&task), world, effects, |task| task.on_hook_output(hook_id, digest))
            }
            Input::UpToDate(task, run) => {
                self.each_task(Some(&task), world, effects, |task| task.up_to_date(run))
            }
            Input::Checked(pass) => {
                self.state.passing = pass.then(|| self.state.passing.unwrap_or(world.now.instant))
            }
            Input::StopRun(task, run, stop_cause, reason) => {
                self.each_task(Some(&task), world, effects, |task| task.stop_run(run, stop_cause, &reason))
            }
            Input::Notice(task, text) => {
                self.each_task(Some(&task), world, effects, |task| task.notice(&text))
            }
            Input::DriverEvent(task, text) => self.each_task(Some(&task), world, effects, |task| {
                task.record_once(EventKind::Driver(text.clone()))
            }),
            Input::GroupNotice(text) => self.each_task(None, world, effects, |task| task.notice(&text)),
            Input::DiskExceeded(text) => self.each_task(None, world, effects, |task| {
                let is_known =
                    task.state.events.iter().any(|event| matches!(event.kind, EventKind::DiskExceeded(_)));
                if !is_known && !task.state.is_dead() {
                    task.record(EventKind::DiskExceeded(text.clone()));
                }
            }),
            Input::Stop(_)
            | Input::Restart(_)
            | Input::RestartAll
            | Input::Collected(_)
            | Input::Prepared(_)
            | Input::Leased(_) => {}
        }
    }

    fn rebooted(&mut self, ends: &[(TaskName, u32, RunStatus)], world: &World, effects: &mut Vec<Effect>) {
        let (now, state) = (world.now.instant, &mut self.state);
        state.since.instant = now;
        state.failures.fill(now);
        state.halted = state.halted.and(Some(now));
        if let Health::Undecided(at) | Health::Healthy(at) = &mut state.health {
            *at = now;
        }
        effects.push(Effect::Save);
        if self.has_ended() {
            return;
        }
        // Main tasks first, to learn whether any of them will run again.
        self.each_task(None, world, effects, |task| {
            if task.spec.hook == Hook::Main {
                task.rebooted(ends, false);
            }
        });
        let mains_return = self.order().is_some_and(|order| order.halt.is_none())
            && self
                .state
                .tasks
                .values()
                .zip(self.group().into_iter().flat_map(|group| group.tasks.values()))
                .any(|(task, spec)| spec.hook == Hook::Main && !task.is_dead());
        self.each_task(None, world, effects, |task| {
            if task.spec.hook != Hook::Main {
                task.rebooted(ends, mains_return);
            }
        });
        self.enter(Stage::AwaitingPredecessor, world, effects);
    }

    fn advance(&mut self, world: &World, effects: &mut Vec<Effect>) {
        if self.time_left(world) == Some(Duration::ZERO) && !self.state.tasks.values().all(TaskState::is_dead)
        {
            self.state.is_timed_out = true;
            effects.push(Effect::Save);
        }
        let Some(group) = self.job.job.group(&self.state.group) else { return };
        let (health, _) = Health::review(&self.state, group, world);
        let halted = self.state.halted.or(Order::of(&self.state, group).halt.map(|_| world.now.instant));
        let is_deployed =
            self.state.assignment.as_ref().is_some_and(|assignment| assignment.deployment.is_some());
        if is_deployed && health == Health::Unhealthy && health != self.state.health {
            self.each_task(None, world, effects, |task| task.record(EventKind::Unhealthy));
        }
        if (health, halted) != (self.state.health, self.state.halted) {
            (self.state.health, self.state.halted) = (health, halted);
            effects.push(Effect::Save);
        }
        self.each_task(None, world, effects, |task| task.advance());

        let waited = world.now.instant.since(self.state.since.instant);
        let refusal = self.state.assignment.as_ref().and_then(|assignment| assignment.refusal.clone());
        match (self.state.stage, world.predecessor) {
            (Stage::Ended, _) => {}
            _ if self.state.tasks.values().all(TaskState::is_dead) => {
                self.enter(Stage::Ended, world, effects);
                self.state.obstacle = None;
                effects.push(Effect::Release);
            }
            (Stage::AwaitingPredecessor, _) if let Some(refusal) = refusal.filter(|_| !self.has_run()) => {
                self.fail_setup(&refusal, world, effects)
            }
            (Stage::AwaitingPredecessor, None) => {
                self.prepare("Building the task's directory", world, effects)
            }
            (Stage::AwaitingPredecessor, Some(predecessor))
                if predecessor.time_limit.is_some_and(|limit| waited >= limit) =>
            {
                let text = format!(
                    "Building the task's directory, though allocation {} has not ended",
                    predecessor.id.short()
                );
                self.prepare(&text, world, effects);
            }
            (Stage::AwaitingPredecessor, Some(_)) => {}
            (Stage::Preparing, _) if !std::mem::replace(&mut self.asked_to_prepare, true) => {
                // The time for which the agent was down is not the disk's fault.
                self.enter(Stage::Preparing, world, effects);
                effects.push(Effect::Prepare);
            }
            // Only a standalone allocation keeps waiting. In a cluster it is better to fail and be placed elsewhere.
            (Stage::Preparing, _)
                if waited >= PREPARE_TIMEOUT && world.hindered && self.state.assignment.is_none() =>
            {
                self.enter(Stage::Preparing, world, effects)
            }
            (Stage::Preparing, _) if waited >= PREPARE_TIMEOUT => {
                let reason = format!(
                    "the allocation was not stored and its directory made within {}",
                    Span(PREPARE_TIMEOUT)
                );
                self.fail_setup(&reason, world, effects);
            }
            (Stage::Preparing, _) => {}
            (Stage::Active, _) => self.start_queued(world, effects),
        }
    }

    fn enter(&mut self, stage: Stage, world: &World, effects: &mut Vec<Effect>) {
        effects.push(Effect::Save);
        if stage != self.state.stage {
            // A queued task waits for the stage, so a new stage restarts its waiting time.
            self.each_in(Phase::Queued, world, effects, |task| task.state.since = world.now);
        }
        self.state.stage = stage;
        self.state.since = world.now;
    }

    fn prepare(&mut self, text: &str, world: &World, effects: &mut Vec<Effect>) {
        if let Some(names) =
            self.state.assignment.as_ref().map(|it| it.unknown_fields.join(", ")).filter(|it| !it.is_empty())
        {
            let text = format!(
                "This release of Taskward does not know these fields of the job, so they have no effect: {names}"
            );
            self.each_task(None, world, effects, |task| task.notice(&text));
        }
        self.each_in(Phase::Queued, world, effects, |task| task.record(EventKind::Setup(text.to_owned())));
        self.enter(Stage::Preparing, world, effects);
        // Time spent waiting for a predecessor does not count against the health deadline.
        if let Health::Undecided(since) = &mut self.state.health {
            *since = world.now.instant;
        }
        self.asked_to_prepare = true;
        effects.push(Effect::Prepare);
    }

    fn fail_setup(&mut self, reason: &str, world: &World, effects: &mut Vec<Effect>) {
        self.each_task(None, world, effects, |task| {
            if !task.state.is_dead() && !task.state.has_open_run() {
                task.fail_setup(reason.to_owned());
            }
        });
        self.enter(Stage::Active, world, effects);
    }

    fn start_queued(&mut self, world: &World, effects: &mut Vec<Effect>) {
        let Some(order) = self.order().filter(|_| !world.unconfirmed && !world.shutting_down) else { return };
        let has_ports = self.group().is_some_and(|group| !group.ports.is_empty());
        self.each_in(Phase::Queued, world, effects, |task| match order.may_start(task.spec) {
            true if has_ports => task.enter(Phase::AwaitingPorts),
            true => task.start(),
            false => {}
        });
        if !self.state.tasks.values().any(|task| task.phase == Phase::AwaitingPorts) {
            self.next_port_check = None;
            self.set_obstacle(None, effects);
        } else if self.next_port_check.is_none_or(|at| at <= world.now.instant) {
            self.next_port_check = Some(world.now.instant + PORT_ANSWER_TIMEOUT);
            effects.push(Effect::ClaimPorts { movable: self.ports_are_movable() });
        }
    }

    /// Whether dynamic ports may be chosen again. A running or finished task may have passed their numbers on.
    pub fn ports_are_movable(&self) -> bool {
        !self.state.tasks.values().any(|task| task.has_open_run() || task.is_dead())
    }

    fn ports_checked(&mut self, obstacle: Option<Obstacle>, world: &World, effects: &mut Vec<Effect>) {
        if self.next_port_check.is_none() {
            return;
        }
        self.next_port_check = obstacle.is_some().then_some(world.now.instant + POLL);
        // The servers chose the port, and only a new allocation gets another.
        let is_final =
            self.state.assignment.is_some() && !matches!(obstacle, Some(Obstacle::Stopping { .. }));
        self.each_in(Phase::AwaitingPorts, world, effects, |task| {
            let Some(obstacle) = &obstacle else {
                task.forget_collisions();
                return task.start();
            };
            if let Obstacle::Taken(collision) = obstacle {
                task.collided(collision);
            }
            if is_final {
                task.fail_setup(format!("It cannot have the ports that the servers chose: {obstacle}"));
            } else if task.state.deadline(world).is_some_and(|deadline| deadline <= world.now.instant) {
                task.fail_setup(format!("Gave up after {}: {obstacle}", Span(world.port_wait)));
            }
        });
        self.set_obstacle(obstacle, effects);
    }

    fn set_obstacle(&mut self, obstacle: Option<Obstacle>, effects: &mut Vec<Effect>) {
        if self.state.obstacle != obstacle {
            self.state.obstacle = obstacle;
            effects.push(Effect::Save);
        }
    }

    pub(super) fn order(&self) -> Option<Order> {
        self.group().map(|group| Order::of(&self.state, group))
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
        let Some(group) = self.job.job.group(&self.state.group) else { return };
        let (order, any_ran) = (Order::of(&self.state, group), self.has_run());
        let (kind, seed) = (self.job.job.kind, self.state.id.0.as_u64_pair().0);
        let halted_for = self.state.halted.map_or(Duration::ZERO, |halted| world.now.instant.since(halted));
        let is_first_rank =
            self.state.tasks.values().all(|task| task.stop_cause != Some(StopCause::Shutdown));
        // At a shutdown nothing is halted, and only the first tasks to stop wait for the group.
        let group_delay = match world.shutting_down && !is_first_rank {
            true => Duration::ZERO,
            false => group.shutdown_delay.saturating_sub(halted_for),
        };
        let is_hurried =
            self.state.assignment.as_ref().is_some_and(|assignment| assignment.no_shutdown_delay);
        // Both maps have the same keys.
        for ((name, state), spec) in self.state.tasks.iter_mut().zip(group.tasks.values()) {
            if only.is_none_or(|only| only == name) {
                let halt = order.halt_of(spec, state, any_ran);
                let shutdown_delay =
                    if is_hurried { Duration::ZERO } else { group_delay.saturating_add(spec.shutdown_delay) };
                let (is_next_to_stop, is_next_to_restart) =
                    (order.is_next_to_stop(spec), order.is_next_to_restart(spec));
                act(&mut Stepper {
                    name,
                    spec,
                    state,
                    kind,
                    shutdown_delay,
                    halt,
                    is_next_to_stop,
                    is_next_to_restart,
                    seed,
                    world,
                    effects,
                });
            }
        }
    }
}
