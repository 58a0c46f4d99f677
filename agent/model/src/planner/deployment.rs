//! Whether the rollout of a version has succeeded or failed.

use serde::{Deserialize, Serialize};

use super::Situation;
use super::canaries::Slots;
use crate::job::Job;
use crate::lifecycle::Health;
use crate::time::{Instant, Span};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Deployment {
    Running {
        since: Instant,
    },
    /// The version is stable: one that a later failure can go back to.
    Successful,
    Failed {
        reason: String,
        revert: bool,
    },
}

impl Deployment {
    /// A version has a deployment if it has allocations with rolling updates. One that runs nothing proves nothing, so
    /// it must not become stable.
    pub fn begin(job: &Job, now: Instant) -> Option<Self> {
        job.groups
            .iter()
            .any(|group| group.update.is_some() && group.count > 0)
            .then_some(Self::Running { since: now })
    }
}

/// Returns the deployment's outcome if it has ended, and otherwise its progress deadline.
pub(super) fn review(
    since: Instant,
    situation: &Situation<'_>,
    groups: &[Slots<'_>],
) -> (Option<Deployment>, Option<Instant>) {
    let (mut unfinished, mut wake) = (false, None::<Instant>);
    for slots @ Slots { group, occupants, canaries } in groups {
        let Some(update) = group.update else { continue };
        // An operator may take any time to promote canaries.
        if !canaries.is_empty() && slots.are_canaries_healthy(situation.job.version) {
            unfinished = true;
            continue;
        }
        let current = occupants
            .iter()
            .chain(canaries.values())
            .flatten()
            .filter(|alloc| alloc.state.version == situation.job.version);
        let (mut healthy, mut unhealthy, mut progress) = (0, 0, since.max(situation.able_since));
        for alloc in current {
            match alloc.state.health {
                Health::Healthy(at) => (healthy, progress) = (healthy + 1, progress.max(at)),
                Health::Unhealthy => unhealthy += 1,
                Health::Undecided(_) => {}
            }
        }
        if healthy == group.count && canaries.is_empty() {
            continue;
        }

        unfinished = true;
        let deadline = (!update.progress_deadline.is_zero()).then(|| progress + update.progress_deadline);
        let reason = match deadline {
            None if unhealthy > 0 => "an allocation is unhealthy".to_owned(),
            Some(deadline) if deadline <= situation.now => {
                format!(
                    "no allocation became healthy within its progress_deadline of {}",
                    Span(update.progress_deadline)
                )
            }
            _ => {
                wake = wake.into_iter().chain(deadline).min();
                continue;
            }
        };
        let reason = format!("in group {:?}, {reason}", group.name.0);
        return (Some(Deployment::Failed { reason, revert: update.auto_revert }), None);
    }
    ((!unfinished).then_some(Deployment::Successful), wake)
}
