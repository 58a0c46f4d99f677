//! `plan`, and the diffs that `history` shows too.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::builder::styling::AnsiColor;
use serde::Deserialize;
use serde_json::Value;
use similar::{ChangeTag, TextDiff};
use taskward_model::job::diff::{Diff, Edit, Field};
use taskward_model::planner::Updates;

use super::client::Client;
use super::format::{self, printable, styled};
use super::job_file::JobFile;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Plan {
    job_modify_index: u64,
    diff: Diff,
    annotations: Annotations,
    #[serde(rename = "FailedTGAllocs")]
    failures: BTreeMap<String, Value>,
    next_periodic_launch: Option<String>,
    warnings: String,
}

#[derive(Deserialize)]
struct Annotations {
    #[serde(rename = "DesiredTGUpdates")]
    updates: BTreeMap<String, Updates>,
}

pub async fn run(client: &Client, files: &[JobFile], json: bool) -> Result<()> {
    for (number, file) in files.iter().enumerate() {
        file.check()?;
        let answer = file.plan(client).await?;
        if json {
            format::json(&answer)?;
            continue;
        }
        if number > 0 {
            say!();
        }
        let plan: Plan = serde_json::from_value(answer)?;
        file.show_warnings(&plan.warnings);
        show(&plan, file.job.is_template());
    }
    Ok(())
}

fn show(plan: &Plan, is_template: bool) {
    match (plan.diff.edit, plan.job_modify_index) {
        (Edit::None, _) => say!("Job {:?} is unchanged.", plan.diff.id),
        (_, 0) => say!("Job {:?} is new.", plan.diff.id),
        _ if plan.diff.fields.is_empty()
            && plan.diff.objects.is_empty()
            && plan.diff.task_groups.iter().all(|it| it.edit == Edit::None) =>
        {
            say!("Job {:?} is unchanged, and would be run again.", plan.diff.id)
        }
        _ => {
            say!("Job {:?} would change:", plan.diff.id);
            show_diff(&plan.diff);
        }
    }
    for (group, it) in plan.annotations.updates.iter().filter(|_| !is_template) {
        let counts = [
            (it.place, "started"),
            (it.destructive_update, "replaced"),
            (it.in_place_update, "updated in place"),
            (it.stop, "stopped"),
            (it.ignore, "left running"),
        ];
        let parts: Vec<_> = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{count} {what}"))
            .collect();
        let canaries =
            if it.canary > 0 { format!(" Canaries come first: {}.", it.canary) } else { String::new() };
        if !parts.is_empty() {
            say!("Allocations of group {group:?}: {}.{canaries}", parts.join(", "));
        }
    }
    for (group, metrics) in &plan.failures {
        let kinds = ["ConstraintFiltered", "DimensionExhausted"]
            .into_iter()
            .filter_map(|kind| metrics[kind].as_object());
        kinds
            .flatten()
            .for_each(|(reason, _)| say!("Group {group:?} could not all be placed: {}.", printable(reason)));
    }
    plan.next_periodic_launch.iter().for_each(|time| say!("Its next launch would be at {time}."));
}

/// Prints what is inside the job.
pub fn show_diff(job: &Diff) {
    show_contents(job, 1);
}

fn show_contents(diff: &Diff, depth: usize) {
    diff.fields.iter().for_each(|field| show_field(field, depth));
    let parts = [("", &diff.objects), ("group ", &diff.task_groups), ("task ", &diff.tasks)];
    for (kind, part) in parts.into_iter().flat_map(|(kind, all)| all.iter().map(move |part| (kind, part))) {
        let name = if kind.is_empty() { part.name.clone() } else { format!("{kind}{:?}", part.name) };
        let effect = match part.annotations.first().map(String::as_str) {
            Some("forces create/destroy update") => " (needs new allocations)",
            Some("forces in-place update") => " (keeps running)",
            _ => "",
        };
        if part.edit != Edit::None {
            line(part.edit, depth, &format!("{name}{effect}"));
        }
        if part.edit == Edit::Edited || (kind.is_empty() && part.edit != Edit::None) {
            show_contents(part, depth + 1);
        }
    }
}

fn show_field(Field { edit, name, old, new }: &Field, depth: usize) {
    if !old.contains('\n') && !new.contains('\n') {
        let values = match edit {
            Edit::Added => format!("{new:?}"),
            Edit::Deleted => format!("{old:?}"),
            Edit::Edited | Edit::None => format!("{old:?} => {new:?}"),
        };
        return line(*edit, depth, &format!("{name}: {values}"));
    }
    // A template or a script is easier to read by its lines.
    line(*edit, depth, &format!("{name}:"));
    let lines = TextDiff::from_lines(old, new);
    for change in lines.grouped_ops(1).iter().flatten().flat_map(|step| lines.iter_changes(step)) {
        let edit = match change.tag() {
            ChangeTag::Equal => Edit::None,
            ChangeTag::Delete => Edit::Deleted,
            ChangeTag::Insert => Edit::Added,
        };
        line(edit, depth + 1, &change.value().trim_end_matches('\n').replace('\t', "    "));
    }
}

fn line(edit: Edit, depth: usize, text: &str) {
    let (mark, colour) = match edit {
        Edit::None => (" ", AnsiColor::White),
        Edit::Added => ("+", AnsiColor::Green),
        Edit::Deleted => ("-", AnsiColor::Red),
        Edit::Edited => ("~", AnsiColor::Yellow),
    };
    say!("{}{} {}", "  ".repeat(depth), styled(mark, colour.on_default()), printable(text));
}
