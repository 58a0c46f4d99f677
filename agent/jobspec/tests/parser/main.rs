//! The parser through its public API. Expected values are Nomad 1.11.3's; none of this needs Nomad.
#![expect(clippy::unwrap_used, reason = "a test's helpers should panic")]

mod errors;
mod hcl;
mod json;
mod limits;
mod variables;

use serde_json::Value;
use taskward_jobspec::{Error, Options, Parsed, parse_bytes};

const SAMPLES: [&str; 5] = [
    include_str!("../jobs/rules.nomad.hcl"),
    include_str!("../jobs/language.nomad.hcl"),
    include_str!("../jobs/functions.nomad.hcl"),
    include_str!("../jobs/every-field.nomad.hcl"),
    include_str!("../jobs/hcl-syntax.json"),
];

fn parse(text: &str) -> Result<Parsed, Error> {
    parse_bytes("job.hcl", text.as_bytes(), &Options::default())
}

#[track_caller]
fn job(text: &str) -> Value {
    parse(text).unwrap_or_else(|error| panic!("{error}")).job
}

/// A job that holds the expression on line 4.
fn holding(expression: &str) -> String {
    format!("job \"j\" {{\ntask \"t\" {{\nconfig {{\nvalue = ({expression})\n}}\n}}\n}}\n")
}

fn config(job: &Value) -> &Value {
    &job["TaskGroups"][0]["Tasks"][0]["Config"]
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
