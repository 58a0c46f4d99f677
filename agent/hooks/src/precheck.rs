//! Finds the faults in a job's templates and artifacts that would otherwise show only once a task was placed.
//!
//! A job that is stored, or that comes from servers, is not checked: its tasks may be running already.

use std::path::Path;

use serde_json::Value;
use taskward_model::job::{Finding, Job, Severity, Source, Task};
use taskward_runtime::paths::clean;

use crate::artifacts::source::{self, Unsupported};

/// `written` is the JSON that the job was read from.
pub fn check(job: &Job, written: &Value) -> Vec<Finding> {
    let mut findings = Vec::new();
    job.tasks_at(written).for_each(|(place, task)| check_task(task, &place, &mut findings));
    findings
}

fn check_task(task: &Task, place: &str, findings: &mut Vec<Finding>) {
    let mut report = |severity, field: String, message| {
        findings.push(Finding { severity, pointer: format!("{place}/{field}"), message, help: None })
    };
    for (at, template) in task.templates.iter().enumerate() {
        let (field, destination) = (format!("Templates/{at}/EmbeddedTmpl"), &template.destination);
        if let Source::Text(text) = &template.source {
            match taskward_template::check(text, &template.delimiters) {
                Ok(None) => {}
                Ok(Some(name)) => report(
                    Severity::Unsupported,
                    field,
                    format!("Taskward does not support the template function `{name}`"),
                ),
                Err(fault) => report(
                    Severity::Invalid,
                    field,
                    format!("the template {destination:?} has a fault on its {fault}"),
                ),
            }
        }
        if leads_outside(destination) {
            report(
                Severity::Invalid,
                format!("Templates/{at}/DestPath"),
                format!("{destination:?} is outside the allocation"),
            );
        }
    }
    for (at, artifact) in task.artifacts.iter().enumerate() {
        if leads_outside(&artifact.destination) {
            let message = format!("{:?} is outside the allocation", artifact.destination);
            report(Severity::Invalid, format!("Artifacts/{at}/RelativeDest"), message);
        }
        // What a reference stands for is not known yet, but the kind of source usually is.
        let is_deferred = artifact.options.values().chain([&artifact.source]).any(|text| text.contains("${"));
        let (severity, error) = match source::Source::read(artifact) {
            Err(error) if error.is::<Unsupported>() && !error.to_string().contains("${") => {
                (Severity::Unsupported, error)
            }
            Err(error) if !is_deferred && !artifact.source.is_empty() => (Severity::Invalid, error),
            _ => continue,
        };
        report(severity, format!("Artifacts/{at}/GetterSource"), format!("{error:#}"));
    }
}

/// A path with a reference is checked when the task starts.
fn leads_outside(destination: &str) -> bool {
    let path = clean(Path::new("/allocations/own/task"), destination.trim_start_matches('/'));
    !destination.contains("${") && !path.starts_with("/allocations/own")
}
