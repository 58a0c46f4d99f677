//! Sets aside a stored job that keeps crashing or hanging the agent, so that the rest of the node can carry on.
//!
//! Nothing is deleted. The job is replaced in memory by a placeholder, whose tasks can be watched and stopped but not
//! started. If the agent goes on crashing, the fault must be in an allocation's state, and those are left out too.

use std::collections::BTreeMap;
use std::sync::Arc;

use taskward_model::ids::{AllocId, JobKey};
use taskward_model::lifecycle::{AllocState, Input, JobVersion};
use taskward_runtime::crashes::{Crash, Subject, attribute};
use taskward_runtime::naming;

use super::Reconciler;
use crate::action::Action;
use crate::store::{JobRecord, RecordId};

const CRASHES_TO_SET_ASIDE: usize = 2;
const CRASHES_TO_LEAVE_OUT: usize = 4;

/// The stored allocations that have not been loaded, by job.
#[derive(Default)]
pub struct LeftOut(BTreeMap<JobKey, Vec<AllocId>>);

impl LeftOut {
    pub fn has(&self, job: &JobKey) -> bool {
        self.0.contains_key(job)
    }
}

impl Reconciler {
    /// Reads a stored job, or makes its placeholder. Takes out of `allocs` those that must not be loaded.
    pub(super) fn read_stored(
        &mut self,
        record: &JobRecord,
        allocs: &mut Vec<AllocState>,
    ) -> Arc<JobVersion> {
        let subject = Subject::new(&record.key, record.version);
        // A job that was forgotten and submitted again has its version numbers again.
        let is_own = |crash: &&Crash| crash.subject == subject && crash.time >= record.submitted;
        let crashes: Vec<_> = self.settings.crashes.iter().filter(is_own).collect();
        let Some(last) = crashes.last().filter(|_| crashes.len() >= CRASHES_TO_SET_ASIDE) else {
            let _attribution = attribute(subject);
            return record.read();
        };
        let mut reason = format!(
            "the agent ended {} times while it worked on the job; the last time, {}",
            crashes.len(),
            last.cause
        );
        if crashes.len() >= CRASHES_TO_LEAVE_OUT {
            let own =
                allocs.extract_if(.., |alloc| (&alloc.job, alloc.version) == (&record.key, record.version));
            self.left_out.0.entry(record.key.clone()).or_default().extend(own.map(|alloc| alloc.id));
            reason += ". Its tasks run unwatched, and are killed when the job is stopped or submitted again";
        }
        tracing::error!(
            job = record.key.id.0,
            version = record.version,
            "the job is set aside, because {reason}"
        );
        record.set_aside(allocs, reason)
    }

    pub(super) fn announce_set_aside(&mut self, id: AllocId) {
        if let Some(reason) = self.alloc(id).and_then(|alloc| alloc.job.set_aside.as_ref()) {
            self.step(
                id,
                Input::GroupNotice(format!(
                    "Its job is set aside and it cannot be restarted, because {reason}"
                )),
            );
        }
    }

    /// Kills and forgets the job's allocations that were left out, which would otherwise run beside their replacements.
    pub(super) fn drop_left_out(&mut self, job: &JobKey) {
        for id in self.left_out.0.remove(job).unwrap_or_default() {
            let runs = self.supervisor.runs.iter().filter(|run| run.task.group == naming::group(id));
            self.actions.extend(runs.cloned().map(Action::Kill));
            self.actions.extend([Action::Release(id), Action::Collect(id)]);
            self.store.dirty.insert(RecordId::Alloc(id));
        }
    }
}
