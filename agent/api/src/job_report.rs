//! The report on a job as a whole: its deployment, and what the planner is holding back.

use taskward_model::ids::{GroupName, JobKey};
use taskward_model::job::service::Provider;
use taskward_model::lifecycle::Alloc;
use taskward_model::planner::{Deployment, Hold};
use taskward_model::time::{Moment, Span, rfc3339};
use taskward_operations::types::{DeploymentStatus, JobNotes, JobReport, Launch, Note, NoteKind};
use taskward_operations::{Operations, views};
use taskward_reconciler::store::Origin;
use taskward_reconciler::{CommandError, JobState};
use taskward_runtime::clock;

const RECENT_LAUNCHES: usize = 10;

pub fn report(api: &Operations, key: &JobKey) -> Result<JobReport, CommandError> {
    let reconciler = api.reconciler.read();
    let state = &reconciler.job_state(key)?;
    let allocations = reconciler
        .stored_allocs(Some(key))?
        .iter()
        .map(|stored| views::allocation(&api.host, stored))
        .collect();
    let (job, record, (deployment, notes)) = (state.entry, &state.entry.record, notes(api, state));
    let ended = reconciler.ended_launches(key);
    let launch = |&(key, ended, is_success): &(&JobKey, _, bool)| Launch {
        job_id: key.id.clone(),
        ended,
        failed: !is_success,
    };
    let launches = ended[ended.len().saturating_sub(RECENT_LAUNCHES)..].iter().map(launch).collect();
    Ok(JobReport {
        version: record.shown_version(),
        stop: record.stopped,
        template: job.current.job.is_template(),
        submit_time: record.submitted,
        deployment,
        groups: super::rollouts::progress(state),
        notes,
        next_launch: job.next_launch(),
        launches,
        allocations,
        index: reconciler.index(),
    })
}

/// The notes of the jobs that cannot be placed, or whose deployment has failed.
pub fn in_trouble(api: &Operations) -> Vec<JobNotes> {
    let in_trouble = |state: JobState<'_>| {
        let ((deployment, notes), JobKey { namespace, id }) =
            (notes(api, &state), state.entry.record.key.clone());
        let is_unplaced = notes.iter().any(|note| note.kind == NoteKind::Unplaced);
        (is_unplaced || deployment == Some(DeploymentStatus::Failed)).then_some(JobNotes {
            job_id: id,
            namespace,
            notes,
        })
    };
    api.reconciler.read().job_states().filter_map(in_trouble).collect()
}

fn notes(api: &Operations, state: &JobState<'_>) -> (Option<DeploymentStatus>, Vec<Note>) {
    let (job, record) = (state.entry, &state.entry.record);
    let mut notes = Vec::new();
    let mut note = |kind, text: String, advice: &str| {
        notes.push(Note { kind, text, advice: Some(advice.to_owned()).filter(|advice| !advice.is_empty()) })
    };

    if let Some(reason) = job.current.set_aside.as_ref().filter(|_| !record.stopped) {
        let advice =
            "Nothing of it is started. Submit the job again to have it tried anew, and report this as a bug.";
        note(NoteKind::Unplaced, format!("it is set aside, because {reason}"), advice);
    }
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
        Origin::Submitted
        | Origin::Restored(_)
        | Origin::Scaled
        | Origin::Child { .. }
        | Origin::Servers { .. } => {}
    }
    let awaits_promotion = job.unpromoted().map(|(_, are_healthy)| are_healthy).min() == Some(true);
    let deployment = record.deployment.as_ref().filter(|_| !record.stopped).map(|deployment| {
        let (status, text, advice) = match deployment {
            Deployment::Running { .. }
                if job.holds.keys().any(|(_, hold)| matches!(hold, Hold::NotRescheduled(_))) =>
            {
                (
                    DeploymentStatus::Running,
                    "cannot succeed, and fails at its progress_deadline".to_owned(),
                    "",
                )
            }
            Deployment::Running { .. } if awaits_promotion => {
                (DeploymentStatus::Running, "is waiting for its canaries to be promoted".to_owned(), "")
            }
            Deployment::Running { .. } => {
                let is_on_consul = |alloc: &&Alloc| {
                    let services = || alloc.group().into_iter().flat_map(|group| group.lasting_services());
                    services()
                        .any(|service| service.provider == Provider::Consul && !service.checks.is_empty())
                };
                let trouble = state
                    .allocs
                    .iter()
                    .copied()
                    .filter(is_on_consul)
                    .find_map(|it| api.hooks.consul_trouble(it.state.id));
                let text = trouble
                    .map(|trouble| format!("is waiting for Consul to run its checks. {}", trouble.text));
                (
                    DeploymentStatus::Running,
                    text.unwrap_or("is waiting for its allocations to be healthy".into()),
                    "",
                )
            }
            Deployment::Successful => (DeploymentStatus::Successful, "was successful".to_owned(), ""),
            Deployment::Failed { reason, .. } => (
                DeploymentStatus::Failed,
                format!("failed: {reason}"),
                "Once the cause is fixed, submit the job again.",
            ),
        };
        note(NoteKind::Deployment, format!("the deployment of version {} {text}", record.version), advice);
        status
    });

    // A rollout that has failed updates nothing more.
    let holds = job
        .holds
        .iter()
        .filter(|((_, hold), _)| *hold != Hold::Rollout || deployment != Some(DeploymentStatus::Failed));
    for ((group, hold), &count) in holds.take(20) {
        let (kind, text, advice) = describe(group, hold, count, clock::now());
        if *hold == Hold::Promotion && !awaits_promotion {
            note(NoteKind::Info, text, "");
            continue;
        }
        // After a failed deployment any submission tries again, as its own note says. A launch is not submitted.
        let is_overruled = (deployment == Some(DeploymentStatus::Failed) || job.current.parent.is_some())
            && matches!(hold, Hold::NotRescheduled(_));
        note(kind, text, if is_overruled { "" } else { advice });
    }
    if let Some((child, _, false)) = api.reconciler.read().ended_launches(&record.key).last() {
        note(NoteKind::Info, format!("its last launch, {:?}, has failed", child.id.0), "");
    }
    if let Some(time) = job.next_launch().and_then(rfc3339) {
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
    (deployment, notes)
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
        Hold::Canaries => (
            NoteKind::Info,
            format!("{subject} will be updated when the canaries are healthy and promoted"),
            "",
        ),
        Hold::Promotion => (
            NoteKind::Promotion,
            format!("the canaries of group {:?} are healthy", group.0),
            "Use `taskward deployment promote`, or `taskward deployment fail`.",
        ),
        Hold::Rollout => {
            (NoteKind::Info, format!("{subject} will be updated when those before are healthy"), "")
        }
    }
}
