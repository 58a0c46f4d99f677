//! The local planner: compares a job with its allocations, and says what would make them agree.
//!
//! It looks only at the current state, so it may be asked at any time and any number of times. Each index of each group
//! has at most one wanted allocation, and during a deployment perhaps a canary too.

mod canaries;
mod deployment;
mod preview;
mod reschedule;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use deployment::Deployment;
pub use preview::{Preview, Updates};

use self::canaries::Slots;
use self::reschedule::Verdict;
use crate::environment::Variables;
use crate::ids::{AllocId, GroupName};
use crate::job::{Constraint, Group, Share};
use crate::lifecycle::{Alloc, ClientStatus, Health, JobVersion, Placement};
use crate::time::Instant;

pub struct Situation<'a> {
    pub job: &'a Arc<JobVersion>,
    pub stopped: bool,
    pub deployment: Option<&'a Deployment>,
    /// The groups whose canaries have been promoted.
    pub promoted: &'a BTreeSet<GroupName>,
    /// All of the job's allocations, oldest first.
    pub allocs: Vec<&'a Alloc>,
    pub facts: &'a Variables,
    /// What the node's wanted allocations, this job's among them, leave free.
    pub free: Share,
    pub now: Instant,
    /// When we were last down or hindered. Time before that does not count against a deployment.
    pub able_since: Instant,
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub actions: Vec<Action>,
    /// How many wanted allocations are held back, by group and reason.
    pub holds: BTreeMap<(GroupName, Hold), u32>,
    /// The deployment's new state, if it has ended.
    pub deployment: Option<Deployment>,
    /// The groups whose canaries are to be promoted automatically.
    pub promote: BTreeSet<GroupName>,
    /// When time alone would change the plan.
    pub wake: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Place(Placement),
    /// Nothing that the allocation runs has changed, so it is updated in place.
    Keep(AllocId),
    /// The canary takes the place of the other allocation.
    Promote(AllocId, Option<AllocId>),
    Stop(AllocId, &'static str),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    Constraint(String),
    Capacity(String),
    /// The replacement is delayed until this instant.
    Reschedule(Instant),
    NotRescheduled(String),
    /// The allocation's turn in the deployment has not come.
    Rollout,
    /// The group's canaries are not all healthy yet.
    Canaries,
    /// They are, and have to be promoted.
    Promotion,
}

const REPLACED: &str = "a new version of the job replaces it";

pub fn plan(situation: &Situation<'_>) -> Plan {
    let (job, version) = (&situation.job.job, situation.job.version);
    let mut planner = Planner {
        situation,
        free: situation.free,
        plan: Plan::default(),
        barriers: BTreeMap::new(),
        compared: BTreeMap::new(),
        stopped: BTreeSet::new(),
    };
    let (places, canaries) = planner.sort_into_places();
    if situation.stopped || job.is_template() {
        return planner.plan;
    }

    let mut groups = Vec::new();
    for group @ Group { name, count, .. } in &job.groups {
        let occupants: Vec<_> = (0..*count).map(|index| places.get(&(name, index)).copied()).collect();
        let indexes = planner.canary_indexes(group, &occupants).into_iter();
        let canaries = indexes.map(|index| (index, canaries.get(&(name, index)).copied())).collect();
        groups.push(Slots { group, occupants, canaries });
    }
    if let Some(&Deployment::Running { since }) = situation.deployment {
        (planner.plan.deployment, planner.plan.wake) = deployment::review(since, situation, &groups);
    }
    if planner.plan.deployment.is_some() {
        groups.iter_mut().for_each(|slots| slots.canaries.clear());
    }

    let needed: BTreeSet<_> = groups
        .iter()
        .flat_map(|slots| slots.canaries.values().flatten())
        .filter(|alloc| alloc.state.version == version)
        .map(|alloc| alloc.state.id)
        .collect();
    for alloc in canaries.values().filter(|alloc| !needed.contains(&alloc.state.id)) {
        planner.stop(alloc, "it is a canary that was not promoted");
    }
    for slots in &groups {
        match slots.canaries.is_empty() {
            true => planner.plan_group(slots.group, &slots.occupants),
            false => planner.plan_canaries(slots),
        }
    }
    // As in Nomad, promotion is automatic only if it is so for every group that has canaries.
    let waiting = || groups.iter().filter(|slots| !slots.canaries.is_empty());
    if waiting().all(|slots| {
        slots.are_canaries_healthy(version) && slots.group.update.is_some_and(|it| it.auto_promote)
    }) {
        planner.plan.promote = waiting().map(|slots| slots.group.name.clone()).collect();
    }
    planner.plan
}

struct Planner<'a> {
    situation: &'a Situation<'a>,
    free: Share,
    plan: Plan,
    /// What the constraints allow, by job version and group, so that they are not checked again for each index.
    barriers: BTreeMap<(u64, GroupName), Option<Barrier>>,
    /// Whether a version of a group runs the same as the current one. Finding out takes as long as they are large.
    compared: BTreeMap<(u64, GroupName), bool>,
    stopped: BTreeSet<AllocId>,
}

/// An allocation for each group and index.
type Places<'a> = BTreeMap<(&'a GroupName, u32), &'a Alloc>;

/// The first index that the constraints do not allow, and the reason.
type Barrier = (u32, Hold);

fn is_wanted_and_live(alloc: &Alloc) -> bool {
    alloc.state.stop.is_none() && !alloc.has_ended()
}

/// The resources that an allocation takes. One that is told to stop releases them immediately.
pub fn share_of(alloc: &Alloc) -> Share {
    alloc.group().filter(|_| is_wanted_and_live(alloc)).map(Group::share).unwrap_or_default()
}

impl<'a> Planner<'a> {
    /// Returns the occupant of each index and its latest canary, and stops the allocations that are neither.
    fn sort_into_places(&mut self) -> (Places<'a>, Places<'a>) {
        let situation = self.situation;
        let (job, mut places, mut canaries) = (&situation.job.job, Places::new(), Places::new());
        for &alloc in &situation.allocs {
            let state = &alloc.state;
            if situation.stopped {
                self.stop(alloc, "the job was stopped");
            } else if job.is_template()
                || job.group(&state.group).is_none_or(|group| state.index >= group.count)
            {
                self.stop(alloc, "the job no longer needs it");
            }

            let place = (&state.group, state.index);
            let is_promoted = state.version == situation.job.version
                && situation.promoted.contains(&state.group)
                && is_wanted_and_live(alloc);
            let is_occupant = !state.is_canary || is_promoted;
            let rivals = if is_occupant { &mut places } else { &mut canaries };
            // An old version may have been rescheduled after the canary that replaces it was placed.
            let superseded = match rivals.get(&place) {
                Some(rival) if rival.state.version > state.version => Some(alloc),
                _ => rivals.insert(place, alloc),
            };
            superseded.into_iter().for_each(|alloc| self.stop(alloc, REPLACED));
            if let Some(canary) = rivals.get(&place).filter(|it| is_occupant && it.state.is_canary) {
                self.plan
                    .actions
                    .push(Action::Promote(canary.state.id, superseded.map(|alloc| alloc.state.id)));
            }
        }
        (places, canaries)
    }

    fn runs_the_same(&mut self, alloc: &Alloc, group: &Group) -> bool {
        let current = self.situation.job;
        alloc.state.version == current.version
            || *self
                .compared
                .entry((alloc.state.version, group.name.clone()))
                .or_insert_with(|| alloc.runs_the_same_as(&current.job, group))
    }

    fn stop(&mut self, alloc: &Alloc, reason: &'static str) {
        if is_wanted_and_live(alloc) && self.stopped.insert(alloc.state.id) {
            self.free = self.free + share_of(alloc);
            self.plan.actions.push(Action::Stop(alloc.state.id, reason));
        }
    }

    fn hold(&mut self, group: &Group, hold: Hold) {
        *self.plan.holds.entry((group.name.clone(), hold)).or_default() += 1;
    }

    fn plan_group(&mut self, group: &Group, occupants: &[Option<&Alloc>]) {
        let current = self.situation.job;
        let deployment = self.plan.deployment.as_ref().or(self.situation.deployment);
        let halted = matches!(deployment, Some(Deployment::Failed { .. }));
        let is_current = |alloc: &Alloc| alloc.state.version == current.version;

        // Allocations that are not healthy yet count against `max_parallel`, as do those about to be placed.
        let is_serving = |alloc: &Alloc| {
            is_wanted_and_live(alloc) && !alloc.is_stopping() && alloc.state.health != Health::Unhealthy
        };
        let unproven = occupants.iter().filter(|occupant| match occupant {
            Some(alloc) if is_current(alloc) => !matches!(alloc.state.health, Health::Healthy(_)),
            Some(alloc) => !is_serving(alloc),
            None => false,
        });
        let mut turns = group
            .update
            .map_or(usize::MAX, |update| (update.max_parallel as usize).saturating_sub(unproven.count()));

        for (index, &occupant) in (0..).zip(occupants) {
            let Some(alloc) =
                occupant.filter(|alloc| alloc.state.stop.is_none() || (halted && alloc.is_moved()))
            else {
                self.place(current, group, (index, false), occupant, Vec::new());
                continue;
            };
            if is_current(alloc) || halted {
                self.keep_version(alloc, group, halted && is_current(alloc));
            } else if !is_serving(alloc) {
                // Replacing it takes nothing out of service, so it need not wait its turn.
                self.place(current, group, (index, false), occupant, Vec::new());
            } else if self.runs_the_same(alloc, group) && self.unmet(current, group, index).is_none() {
                self.plan.actions.push(Action::Keep(alloc.state.id));
            } else if turns == 0 {
                self.hold(group, Hold::Rollout);
            } else if self.place(current, group, (index, false), occupant, Vec::new()) {
                turns -= 1;
            }
        }
    }

    /// Leaves the index on the version that it has.
    fn keep_version(&mut self, alloc: &Alloc, group: &Group, in_failed_deployment: bool) {
        match alloc.group().filter(|_| alloc.is_moved()) {
            Some(own_group) => {
                _ = self.place(&alloc.job, own_group, (alloc.state.index, false), Some(alloc), Vec::new())
            }
            None if alloc.state.stop.is_none() => self.reschedule(alloc, group, in_failed_deployment),
            None => {}
        }
    }

    /// Replaces an allocation with one of its own version, so that a failed deployment does not spread through crashes.
    fn reschedule(&mut self, alloc: &Alloc, group: &Group, in_failed_deployment: bool) {
        // A service can also end without a failure, as when its leader is a poststart task.
        let is_missed =
            alloc.client_status() == ClientStatus::Failed || !alloc.job.job.kind.runs_to_completion();
        let Some(own_group) = alloc.group().filter(|_| alloc.has_ended() && is_missed) else { return };
        match reschedule::decide(
            own_group.reschedule.as_ref(),
            &alloc.state.failures,
            alloc.state.since.instant,
        ) {
            _ if in_failed_deployment => {
                self.hold(group, Hold::NotRescheduled("its deployment has failed".into()))
            }
            Verdict::Never(reason) => self.hold(group, Hold::NotRescheduled(reason)),
            Verdict::At(due, _) if due > self.situation.now => {
                self.plan.wake = Some(self.plan.wake.map_or(due, |wake| wake.min(due)));
                self.hold(group, Hold::Reschedule(due));
            }
            Verdict::At(_, failures) => {
                _ = self.place(
                    &alloc.job,
                    own_group,
                    (alloc.state.index, alloc.state.is_canary),
                    Some(alloc),
                    failures,
                )
            }
        }
    }

    fn unmet(&mut self, job: &JobVersion, group: &Group, index: u32) -> Option<Hold> {
        let facts = self.situation.facts;
        let barrier = self.barriers.entry((job.version, group.name.clone())).or_insert_with(|| {
            // The groups that come first in the job use up a limit that is the whole job's.
            let earlier = job.job.groups.iter().take_while(|it| it.name != group.name);
            let taken = earlier.fold(0, |taken: u32, it| taken.saturating_add(it.count));
            let left =
                |it: &Constraint| Some(it.limit()?.saturating_sub(if it.is_of_job { taken } else { 0 }));
            let limits = group
                .constraints
                .iter()
                .filter_map(|it| Some((if it.is_met(facts) { left(it)? } else { 0 }, it)));
            let (limit, constraint) = limits.min_by_key(|&(limit, _)| limit)?;
            Some((limit, Hold::Constraint(constraint.explain(facts))))
        });
        barrier.as_ref().filter(|(limit, _)| index >= *limit).map(|(_, hold)| hold.clone())
    }

    /// Stops the previous allocation only if its replacement fits. Returns whether it does.
    fn place(
        &mut self,
        job: &Arc<JobVersion>,
        group: &Group,
        (index, is_canary): (u32, bool),
        previous: Option<&Alloc>,
        failures: Vec<Instant>,
    ) -> bool {
        let (wanted, free) = (
            group.share(),
            self.free
                + previous
                    .filter(|it| !self.stopped.contains(&it.state.id))
                    .map(share_of)
                    .unwrap_or_default(),
        );
        let amounts = [
            ("MiB of memory", wanted.memory_mb, free.memory_mb),
            ("MHz of cpu", wanted.cpu_mhz, free.cpu_mhz),
            ("cpu cores", wanted.cores, free.cores),
        ];
        let short = amounts.into_iter().find(|(_, wanted, free)| wanted > free);
        let short = short.map(|(unit, wanted, free)| {
            Hold::Capacity(format!("it needs {wanted} {unit}, and the node has {free} free"))
        });
        if let Some(hold) = self.unmet(job, group, index).or(short) {
            self.hold(group, hold);
            return false;
        }
        previous.into_iter().for_each(|previous| self.stop(previous, REPLACED));
        self.free = self.free - wanted;
        let previous = previous.map(|alloc| alloc.state.id);
        self.plan.actions.push(Action::Place(Placement {
            job: Arc::clone(job),
            group: group.name.clone(),
            index,
            is_canary,
            previous,
            failures,
        }));
        true
    }
}
