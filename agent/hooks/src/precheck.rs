//! Finds the faults in a job's templates and artifacts that would otherwise show only once a task was placed.
//!
//! A job that is stored, or that comes from servers, is not checked: its tasks may be running already.

use serde_json::Value;
use taskward_model::job::{Finding, Job, Severity, Source, Task};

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
        if let Source::Text(text) = &template.source
            && let Err(fault) = taskward_template::check(text, &template.delimiters)
        {
            let message = format!("the template {:?} has a fault on its {fault}", template.destination);
            report(Severity::Invalid, format!("Templates/{at}/EmbeddedTmpl"), message);
        }
    }
    for (at, artifact) in task.artifacts.iter().enumerate() {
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
