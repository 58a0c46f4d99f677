//! Whether an allocation is healthy for its deployment. It is decided once for each version.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{AllocState, Phase, Stage, World};
use crate::job::{Group, Hook};
use crate::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Health {
    /// Holds the instant at which the wait for health began.
    Undecided(Instant),
    /// Holds the instant at which the allocation became healthy.
    Healthy(Instant),
    Unhealthy,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HealthRule {
    pub min_healthy_time: Duration,
    pub healthy_deadline: Duration,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ignores_checks: bool,
}

impl HealthRule {
    fn of(state: &AllocState, group: &Group) -> Option<Self> {
        let own = group.update.map(|update| Self {
            min_healthy_time: update.min_healthy_time,
            healthy_deadline: update.healthy_deadline,
            ignores_checks: update.ignores_checks,
        });
        state.assignment.as_ref().map_or(own, |assignment| assignment.health)
    }
}

impl Health {
    /// `None` until it is decided.
    pub fn is_healthy(self) -> Option<bool> {
        match self {
            Self::Undecided(_) => None,
            Self::Healthy(_) => Some(true),
            Self::Unhealthy => Some(false),
        }
    }

    /// The allocation's current health, and when to review it again.
    pub(super) fn review(state: &AllocState, group: &Group, world: &World) -> (Self, Option<Instant>) {
        let (Self::Undecided(since), Some(rule), None) =
            (state.health, HealthRule::of(state, group), &state.stop)
        else {
            return (state.health, None);
        };
        if state.stage == Stage::AwaitingPredecessor {
            return (state.health, None);
        }
        let now = world.now.instant;
        let able_since = if world.unconfirmed { now } else { world.able_since };
        let deadline = since.max(able_since) + rule.healthy_deadline;
        let has_checks =
            !rule.ignores_checks && group.lasting_services().any(|service| !service.checks.is_empty());
        let passing = if has_checks { state.passing } else { Some(since) };
        let healthy_at = (steady_since(state, group).zip(passing))
            .map(|(steady, passing)| steady.max(passing).max(since) + rule.min_healthy_time);
        if healthy_at.is_some_and(|at| at <= now) {
            (Self::Healthy(now), None)
        } else if deadline <= now || state.tasks.values().any(|task| task.has_failed()) {
            (Self::Unhealthy, None)
        } else {
            (state.health, Some(healthy_at.map_or(deadline, |at| at.min(deadline))))
        }
    }
}

/// Since when every task has been running, or done if it is meant to end.
fn steady_since(state: &AllocState, group: &Group) -> Option<Instant> {
    let mut tasks = state.tasks.values().zip(group.tasks.values());
    tasks.try_fold(Instant::default(), |latest, (task, spec)| match (&task.phase, spec.hook) {
        (Phase::Running, _) => Some(latest.max(task.since.instant)),
        (Phase::Dead { failed: false }, Hook::Prestart | Hook::Poststart) if !spec.sidecar => Some(latest),
        (_, Hook::Poststop) => Some(latest),
        _ => None,
    })
}
