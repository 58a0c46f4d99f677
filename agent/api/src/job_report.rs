//! The report on a job as a whole: its deployment, and what the planner is holding back.

use taskward_model::ids::{GroupName, JobKey};
use taskward_model::planner::{Deployment, Hold};
use taskward_model::time::{Moment, Span};
use taskward_operations::types::{DeploymentStatus, JobReport, Note, NoteKind};
use taskward_operations::{Operations, views};
use taskward_reconciler::CommandError;
use taskward_reconciler::store::Origin;
use taskward_runtime::clock;

pub fn report(api: &Operations, key: &JobKey) -> Result<JobReport, CommandError> {
    let reconciler = api.reconciler.read();
    let (state, now) = (&reconciler.job_state(key)?, clock::now());
    let allocations = reconciler
        .stored_allocs(Some(key))?
        .iter()
        .map(|stored| views::allocation(&api.host, stored))
        .collect();
    let (job, record) = (state.entry, &state.entry.record);
    let mut notes = Vec::new();
    let mut note = |kind, text: String, advice: &str| {
        notes.push(Note { kind, text, advice: Some(advice.to_owned()).filter(|advice| !advice.is_empty()) })
    };

    match &record.origin {
        Origin::Reverted(version) => note(
            NoteKind::Info,
            format!("it was reverted to version {version}, after a deployment failed"),
            "",
        ),
        Origin::StandIn => note(
            NoteKind::Info,
            "its record was lost, so its tasks cannot be restarted".into(),
            "Submit the job again.",
        ),
        Origin::Submitted | Origin::Child { .. } | Origin::Servers { .. } => {}
    }
    let deployment = record.deployment.as_ref().filter(|_| !record.stopped).map(|deployment| {
        let (status, text, advice) = match deployment {
            Deployment::Running { .. } => {
                (DeploymentStatus::Running, "is waiting for its allocations to be healthy".to_owned(), "")
            }
            Deployment::Successful => (DeploymentStatus::Successful, "was successful".to_owned(), ""),
            Deployment::Failed { reason, .. } => (
                DeploymentStatus::Failed,
                format!("failed: {reason}"),
                "Submit the job again, changed or not.",
            ),
        };
        note(NoteKind::Deployment, format!("the deployment of version {} {text}", record.version), advice);
        status
    });

    for ((group, hold), &count) in job.holds.iter().take(20) {
        let (kind, text, advice) = describe(group, hold, count, now);
        note(kind, text, advice);
    }
    let next_launch = job.next_launch();
    if let Some(time) = next_launch.and_then(|time| jiff::Timestamp::from_nanosecond(time.into()).ok()) {
        note(NoteKind::Info, format!("its next launch is at {time}"), "");
    } else if record.stopped {
        note(NoteKind::Info, "it is stopped".into(), "");
    } else if job.current.job.parameters.is_some() {
        note(
            NoteKind::Info,
            "it is parameterized, and runs only when it is dispatched".into(),
            "Use `taskward dispatch`.",
        );
    } else if let Some(periodic) = &job.current.job.periodic {
        let text =
            if periodic.enabled { "its schedule has no next launch" } else { "its schedule is not enabled" };
        note(NoteKind::Info, text.into(), "");
    }
    Ok(JobReport {
        version: record.shown_version(),
        stop: record.stopped,
        template: job.current.job.is_template(),
        submit_time: record.submitted,
        deployment,
        groups: super::rollouts::progress(state),
        notes,
        allocations,
        index: reconciler.index(),
    })
}

fn describe(group: &GroupName, hold: &Hold, count: u32, now: Moment) -> (NoteKind, String, &'static str) {
    let subject =
        format!("{count} {} of group {:?}", if count == 1 { "allocation" } else { "allocations" }, group.0);
    match hold {
        Hold::Constraint(constraint) => (
            NoteKind::Unplaced,
            format!("{subject} cannot be placed: the constraint is {constraint}"),
            "Change the constraint, or the node.",
        ),
        Hold::Capacity(shortage) => (
            NoteKind::Unplaced,
            format!("{subject} cannot be placed: {shortage}"),
            "It is placed as soon as there is room. Stop another job, or ask for less.",
        ),
        Hold::Reschedule(at) => {
            let left = std::time::Duration::from_secs(at.since(now.instant).as_secs() + 1);
            (NoteKind::Reschedule, format!("{subject} ended, and will be rescheduled in {}", Span(left)), "")
        }
        Hold::NotRescheduled(reason) => (
            NoteKind::Info,
            format!("{subject} ended, and will not be replaced: {reason}"),
            "To try again, submit a changed job, or stop the job and run it.",
        ),
        Hold::Rollout => {
            (NoteKind::Info, format!("{subject} will be updated when those before are healthy"), "")
        }
    }
}
