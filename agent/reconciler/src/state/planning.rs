//! Asks the planner what each job needs, and does it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use taskward_model::ids::{AllocId, JobKey};
use taskward_model::job::{Job, Share, child};
use taskward_model::lifecycle::{Alloc, Input, JobVersion};
use taskward_model::planner::{self, Action, Deployment, Hold, Preview, Situation};
use taskward_model::time::Instant;
use taskward_runtime::crashes::{Subject, attribute};
use tokio::sync::oneshot;

use super::Reconciler;
use super::jobs::JobEntry;
use crate::message::{Change, CommandError};
use crate::store::Origin;

/// A short delay, so that many allocations that end together cause only one plan.
const GATHER: Duration = Duration::from_millis(10);
/// How soon we check whether a change that we proposed has been stored.
const RECHECK: Duration = Duration::from_millis(250);
/// A schedule is in wall time, and that clock can jump while we sleep.
const SCHEDULE_POLL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Plans {
    /// When each job is to be planned again.
    due: BTreeMap<JobKey, Instant>,
    /// The same, in order of time.
    queue: BTreeSet<(Instant, JobKey)>,
    /// Jobs that are waiting for resources.
    crowded_out: BTreeSet<JobKey>,
    /// The sum of every allocation's `share`.
    pub used: Share,
    /// The periodic jobs whose next child is being read.
    launching: BTreeSet<JobKey>,
}

impl Plans {
    pub fn deadline(&self) -> Option<Instant> {
        self.queue.first().map(|(at, _)| *at)
    }

    pub fn is_pending(&self, key: &JobKey) -> bool {
        self.due.contains_key(key)
    }

    /// Returns when the job was due.
    fn cancel(&mut self, key: &JobKey) -> Option<Instant> {
        self.due.remove(key).inspect(|&at| _ = self.queue.remove(&(at, key.clone())))
    }
}

impl Reconciler {
    pub(super) fn plan_soon(&mut self, key: &JobKey) {
        self.plan_at(key, self.clock.now().instant + GATHER);
    }

    fn plan_at(&mut self, key: &JobKey, at: Instant) {
        let at = self.plans.cancel(key).map_or(at, |earlier| earlier.min(at));
        self.plans.due.insert(key.clone(), at);
        self.plans.queue.insert((at, key.clone()));
    }

    pub(super) fn plan_due(&mut self) {
        let now = self.clock.now().instant;
        let due: Vec<JobKey> =
            self.plans.queue.iter().take_while(|(at, _)| *at <= now).map(|(_, key)| key.clone()).collect();
        due.iter().for_each(|key| self.plan(key));
    }

    /// Plans the jobs that wait for resources, since some may have been freed.
    pub(super) fn plan_crowded_out(&mut self) {
        self.plans.crowded_out.clone().iter().for_each(|key| self.plan_soon(key));
    }

    /// Plans the jobs that a constraint holds back, after the node's attributes or metadata have changed.
    pub(super) fn plan_constrained(&mut self) {
        let is_held = |job: &JobEntry| job.holds.keys().any(|(_, hold)| matches!(hold, Hold::Constraint(_)));
        let held = self.jobs.iter().filter(|(_, job)| is_held(job)).map(|(key, _)| key.clone());
        held.collect::<Vec<_>>().iter().for_each(|key| self.plan_soon(key));
    }

    pub(super) fn plan(&mut self, key: &JobKey) {
        self.plans.cancel(key);
        if !self.jobs.get(key).is_some_and(JobEntry::is_planned_here) {
            return;
        }
        let free = self.settings.resources.capacity - self.plans.used;
        let Some(job) = self.jobs.get(key) else { return };
        let (current, _attribution) =
            (Arc::clone(&job.current), attribute(Subject::new(key, job.record.version)));
        let plan = planner::plan(&Situation {
            job: &current,
            stopped: job.record.stopped,
            deployment: job.record.deployment.as_ref(),
            promoted: &job.record.promoted,
            allocs: job.allocs.iter().filter_map(|&id| self.alloc(id)).collect(),
            facts: &self.node.facts,
            free,
            now: self.clock.now().instant,
            able_since: self.able_since(),
        });

        let frees_room =
            plan.actions.iter().any(|action| matches!(action, Action::Stop(..) | Action::Keep(_)));
        for action in plan.actions {
            match action {
                Action::Stop(id, reason) => self.step(id, Input::Stop(reason.to_owned())),
                Action::Keep(id) => {
                    self.allocs.entry(id).and_modify(|entry| {
                        entry.alloc.update_in_place(Arc::clone(&current), self.clock.now().instant)
                    });
                    self.touch(id);
                    self.step(id, Input::Tick);
                }
                Action::Promote(id, replaced) => {
                    self.allocs.entry(id).and_modify(|entry| {
                        let state = &mut entry.alloc.state;
                        (state.is_canary, state.previous) = (false, replaced.or(state.previous));
                    });
                    self.touch(id);
                    self.step(id, Input::Tick);
                }
                Action::Place(placement) => {
                    let (id, sequence) = (
                        AllocId(
                            uuid::Builder::from_random_bytes(self.random.u128(..).to_be_bytes()).into_uuid(),
                        ),
                        *self.index.borrow(),
                    );
                    let mut alloc = Alloc::place(id, placement, sequence, self.clock.now());
                    alloc.state.cores = self.choose_cores(&alloc);
                    self.insert(alloc);
                    self.touch(id);
                    self.step(id, Input::Tick);
                }
            }
        }
        if frees_room {
            self.plan_crowded_out();
        }
        match plan.holds.keys().any(|(_, hold)| matches!(hold, Hold::Capacity(_))) {
            true => self.plans.crowded_out.insert(key.clone()),
            false => self.plans.crowded_out.remove(key),
        };
        plan.wake.into_iter().for_each(|at| self.plan_at(key, at));

        let Some(job) = self.jobs.get_mut(key) else { return };
        if job.holds != plan.holds || plan.deployment.is_some() {
            job.holds = plan.holds;
            self.index.send_modify(|index| *index += 1);
        }
        if let Some(deployment) = plan.deployment {
            match &deployment {
                Deployment::Failed { reason, .. } => {
                    tracing::warn!(job = key.id.0, "deployment failed: {reason}")
                }
                _ => tracing::info!(job = key.id.0, version = current.version, "deployment successful"),
            }
            job.record.deployment = Some(deployment);
            self.store.dirty.insert(job.record.id());
        }
        if !plan.promote.is_empty() {
            tracing::info!(job = key.id.0, version = current.version, "canaries promoted");
            job.promote(&plan.promote, self.clock.now().instant);
            self.store.dirty.insert(job.record.id());
            return self.plan(key);
        }
        if job.revert_target().is_some() {
            self.propose_own(key, Change::Revert(key.clone(), current.version));
        }
        self.launch_if_due(key);
    }

    /// What submitting the job would do. This changes nothing.
    pub fn preview(&self, job: Job, source: &Value) -> Result<Preview, CommandError> {
        if self.settings.config.cluster().is_some() {
            return Err(CommandError::InCluster);
        }
        let existing = self.job_state(&job.key).ok();
        let entry = existing.as_ref().map(|state| state.entry);
        let allocs = existing.map(|state| state.allocs).unwrap_or_default();
        if entry.is_some_and(|entry| entry.is_unchanged_by(source)) {
            return Ok(Preview::of_same(&allocs));
        }
        entry.iter().try_for_each(|entry| entry.check_kind(&job))?;
        let version = entry.map_or(0, |entry| entry.record.version + 1);
        Ok(Preview::of(&Situation {
            job: &Arc::new(JobVersion { job, version, parent: None, payload: Vec::new(), set_aside: None }),
            stopped: false,
            deployment: None,
            promoted: &BTreeSet::new(),
            allocs,
            facts: &self.node.facts,
            free: self.settings.resources.capacity - self.plans.used,
            now: self.clock.now().instant,
            able_since: self.able_since(),
        }))
    }

    /// Submits a change on the planner's behalf. The reply is ignored: the next plan sees whether it took effect.
    fn propose_own(&mut self, planner: &JobKey, change: Change) {
        if !self.store.has_change_for(change.key()) {
            self.change(change, oneshot::channel().0);
        }
        self.plan_at(planner, self.clock.now().instant + RECHECK);
    }

    /// Launches a periodic job if it is due. All launches missed while the agent was down result in one.
    fn launch_if_due(&mut self, key: &JobKey) {
        let now = self.clock.now();
        // If the clock has gone back, we do not wait for it to catch up.
        if let Some(job) = self.jobs.get_mut(key).filter(|job| job.record.launched_until > now.wall) {
            job.record.launched_until = now.wall;
            self.store.dirty.insert(job.record.id());
        }
        let Some((job, launch)) = self.jobs.get(key).and_then(|job| Some((job, job.next_launch()?))) else {
            return;
        };
        if launch > now.wall {
            let wait = Duration::from_nanos((launch - now.wall).cast_unsigned());
            return self.plan_at(key, now.instant + wait.min(SCHEDULE_POLL));
        }

        let child = JobKey { namespace: key.namespace.clone(), id: child::periodic_id(&key.id, launch) };
        let overlaps = job.current.job.periodic.as_ref().is_some_and(|periodic| periodic.prohibit_overlap)
            && self.children(key).any(|child| self.is_alive(child));
        match self.jobs.contains_key(&child) {
            true => {}
            false if overlaps => {
                tracing::info!(job = key.id.0, "launch skipped, since an earlier one has not ended")
            }
            false => {
                if !self.store.has_change_for(&child) && self.plans.launching.insert(key.clone()) {
                    let source = Arc::clone(&job.record.source);
                    self.actions.push(crate::action::Action::ReadChild {
                        parent: key.clone(),
                        source,
                        launch,
                    });
                }
                return self.plan_at(key, now.instant + RECHECK);
            }
        }
        if let Some(job) = self.jobs.get_mut(key) {
            job.record.launched_until = now.wall;
            self.store.dirty.insert(job.record.id());
        }
        self.plan_soon(key);
    }

    /// The child is dropped if its launch is no longer the one that is due, as after a change to its parent.
    pub(super) fn on_child_read(&mut self, parent: &JobKey, child: Box<Job>, source: Value) {
        self.plans.launching.remove(parent);
        let Some(job) = self.jobs.get(parent) else { return };
        if job.next_launch().is_some_and(|launch| child::periodic_id(&parent.id, launch) == child.key.id) {
            let origin = Origin::Child { parent: parent.id.clone(), payload: job.current.payload.clone() };
            self.propose_own(parent, Change::Submit(child, Arc::new(source), origin));
        }
    }

    /// Whether any allocation of the job is live, or will start without a user's action.
    pub(super) fn is_alive(&self, job: &JobEntry) -> bool {
        let waits = job.holds.keys().any(|(_, hold)| !matches!(hold, Hold::NotRescheduled(_)));
        job.allocs.iter().any(|&id| !self.has_ended(id))
            || (!job.record.stopped
                && (job.current.job.is_template() || waits || self.plans.is_pending(&job.record.key)))
    }
}

impl JobEntry {
    /// Jobs from the servers, and jobs whose record was lost or set aside, are planned here only to stop them.
    fn is_planned_here(&self) -> bool {
        self.record.stopped
            || !(self.is_placeholder() || matches!(self.record.origin, Origin::Servers { .. }))
    }

    /// The next periodic launch. If the job is also parameterized, its dispatched children follow the schedule instead.
    pub fn next_launch(&self) -> Option<i64> {
        let job = &self.current.job;
        let periodic = job
            .periodic
            .as_ref()
            .filter(|periodic| periodic.enabled && !self.record.stopped && job.parameters.is_none())?;
        periodic.schedule.next_after(self.record.launched_until)
    }
}
