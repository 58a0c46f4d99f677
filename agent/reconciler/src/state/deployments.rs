//! What an operator decides about a deployment: to promote its canaries, or to fail it.

use std::collections::BTreeSet;

use taskward_model::ids::GroupName;
use taskward_model::planner::{Deployment, Hold};
use taskward_model::time::Instant;

use super::JobEntry;
use crate::message::CommandError;
use crate::store::JobRecord;

impl JobEntry {
    /// The groups that wait for their canaries, each with whether those are all healthy.
    pub fn unpromoted(&self) -> impl Iterator<Item = (&GroupName, bool)> {
        let waiting = self.holds.keys().filter(|(_, hold)| matches!(hold, Hold::Canaries | Hold::Promotion));
        waiting.map(|(group, hold)| (group, *hold == Hold::Promotion))
    }

    fn require_deploying(&self, version: u64) -> Result<(), CommandError> {
        let is_running = matches!(self.record.deployment, Some(Deployment::Running { .. }));
        match is_running && self.record.version == version && !self.record.stopped {
            true => Ok(()),
            false => Err(CommandError::Deployment(format!("the deployment of version {version} is over"))),
        }
    }

    /// The record once the groups' canaries are promoted, or all canaries if no group is named.
    pub(super) fn promoted(
        &self,
        version: u64,
        mut groups: BTreeSet<GroupName>,
    ) -> Result<JobRecord, CommandError> {
        self.require_deploying(version)?;
        if groups.is_empty() {
            groups.extend(self.unpromoted().map(|(group, _)| group.clone()));
        }
        let problem = |name: &GroupName| match self.unpromoted().find(|(group, _)| *group == name) {
            Some((_, true)) => None,
            Some((_, false)) => Some(format!("the canaries of group {:?} are not all healthy yet", name.0)),
            None => Some(format!("the deployment has no canaries of a group {:?} to promote", name.0)),
        };
        let none = groups.is_empty().then(|| "the deployment has no canaries to promote".to_owned());
        match none.or_else(|| groups.iter().find_map(problem)) {
            Some(problem) => Err(CommandError::Deployment(problem)),
            None => Ok(JobRecord { promoted: &self.record.promoted | &groups, ..self.record.clone() }),
        }
    }

    /// The record once the deployment has been failed.
    pub(super) fn failed(&self, version: u64) -> Result<JobRecord, CommandError> {
        self.require_deploying(version)?;
        let revert =
            self.current.job.groups.iter().any(|group| group.update.is_some_and(|it| it.auto_revert));
        let deployment = Deployment::Failed { reason: "an operator marked it as failed".into(), revert };
        Ok(JobRecord { deployment: Some(deployment), ..self.record.clone() })
    }

    /// Takes over what a stored proposal for this version says of its deployment.
    pub(super) fn adopt_verdicts(&mut self, proposal: &JobRecord, now: Instant) {
        self.promote(&proposal.promoted, now);
        if let Some(Deployment::Failed { .. }) = proposal.deployment {
            self.record.deployment.clone_from(&proposal.deployment);
        }
    }

    /// The time spent waiting for a promotion does not count against the progress deadline.
    pub(super) fn promote(&mut self, groups: &BTreeSet<GroupName>, now: Instant) {
        if let Some(Deployment::Running { since }) = &mut self.record.deployment
            && !groups.is_subset(&self.record.promoted)
        {
            *since = now;
        }
        self.record.promoted.extend(groups.iter().cloned());
    }
}
