//! Reads Nomad job files, HCL2 or JSON, into the JSON of Nomad's API.
//!
//! HCL goes through `syntax` (text to a tree) and `hcl` (variables, evaluation, decoding). JSON goes
//! through `json`. Both follow the one table of blocks and fields in `schema`. Whether a job makes
//! sense, and whether Taskward can run it, is for the caller to say.

mod diagnostic;
mod duration;
mod functions;
mod hcl;
mod json;
mod limits;
mod pattern;
mod schema;
mod source;
mod syntax;
mod value;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub use diagnostic::{Error, ErrorKind, Level};
use diagnostic::{Fault, Warnings};
pub use duration::{DurationError, parse_duration};
pub use hcl::{convert, evaluate_at_start, evaluate_literal};
pub use limits::{MAX_BYTES, MAX_DEPTH, MAX_JSON_DEPTH};
pub use pattern::go_regex;
pub use schema::take_unknown_fields;
use source::Source;

/// Values for a job's input variables. `vars` beat `var_files`, which beat `env`.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub vars: Vec<(String, String)>,
    pub var_files: Vec<PathBuf>,
    /// The process environment. Only `NOMAD_VAR_*` and `HOME` are read.
    pub env: Vec<(String, String)>,
    /// The values are for several jobs, so one that this job does not declare is passed over.
    pub is_shared: bool,
}

/// A job, and where each part of it was written.
#[derive(Debug)]
pub struct Parsed {
    /// Nomad's `api.Job` before defaults, with durations in nanoseconds. What Nomad prints as `null`
    /// is left out. What it prints as `""`, `0` or `false` is there, whether or not the file set it.
    pub job: serde_json::Value,
    /// The names of the shared values that were passed over. `None` if the job's form has no variables at all.
    pub undeclared: Option<BTreeSet<String>>,
    source: Source,
    /// `None` for the JSON of Nomad's API, where locations are found in the text itself.
    places: Option<hcl::Node>,
    warnings: Vec<String>,
}

impl Parsed {
    /// The parser's own warnings, rendered.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Renders a finding about the part of the job at a JSON pointer, such as `/TaskGroups/0/Count`,
    /// with its file, line and source. A part that was not written is shown as its nearest ancestor.
    pub fn render(&self, level: Level, pointer: &str, message: &str, help: Option<&str>) -> String {
        let path: Vec<String> =
            pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~")).collect();
        let span = match &self.places {
            Some(tree) => tree.locate(&path),
            None => json::locate(&self.source.text, &path),
        };
        let fault = Fault::new(message).at(span);
        help.into_iter().fold(fault, Fault::help).render(level, Some(&self.source))
    }
}

/// Reads a job file, HCL2 or JSON by its content. The path `-` is standard input.
pub fn parse_file(path: &Path, options: &Options) -> Result<Parsed, Error> {
    parse_source(Source::read(path)?, options)
}

/// As [`parse_file`], for text that is already in memory. The job can still read files.
pub fn parse_bytes(name: &str, bytes: &[u8], options: &Options) -> Result<Parsed, Error> {
    parse_source(Source::new(name, bytes)?, options)
}

/// Reads the JSON of Nomad's API, with or without the `Job` wrapper. Evaluates nothing and reads no file.
///
/// There is nobody to warn here, so an unknown field that holds a value is an error.
pub fn parse_json(bytes: &[u8]) -> Result<serde_json::Value, Error> {
    let source = Source::new("<job>", bytes)?;
    json::parse(&source.text)
        .and_then(|document| json::job(&source.text, document, None))
        .map_err(|fault| fault.into_error(Some(&source)))
}

fn parse_source(source: Source, options: &Options) -> Result<Parsed, Error> {
    let located = |fault: Fault| fault.into_error(Some(&source));
    let body = if source.is_json() {
        let document = json::parse(&source.text).map_err(located)?;
        if !syntax::json::is_job_file(&document) {
            let mut warnings = Warnings::default();
            let job = json::job(&source.text, document, Some(&mut warnings)).map_err(located)?;
            if !options.is_shared && (!options.vars.is_empty() || !options.var_files.is_empty()) {
                let fault = Fault::new("a JSON job has no variables to set");
                return Err(located(fault.help("leave out --var and --var-file")));
            }
            return Ok(Parsed {
                job,
                undeclared: None,
                warnings: warnings.render(&source),
                places: None,
                source,
            });
        }
        syntax::json::job_file(&source.text)
    } else {
        syntax::parse_body(&source.text)
    };
    let (tree, warnings, undeclared) = hcl::job(&source, &body.map_err(located)?, options)?;
    let job = tree.to_json();
    // What is accepted here must be accepted by `parse_json` when it reaches the agent.
    json::check_limits(&job.to_string()).map_err(|fault| located(fault.context("the evaluated job")))?;
    Ok(Parsed { job, undeclared: Some(undeclared), warnings, places: Some(tree), source })
}
