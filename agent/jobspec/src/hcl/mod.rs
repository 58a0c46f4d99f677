//! Turns a parsed HCL file into a job: first the variables, then the locals, then the `job` block.

mod at_start;
mod decode;
mod dynamic;
mod eval;
mod node;
mod rules;
mod type_expr;
mod typed;
mod variables;

pub use at_start::evaluate_at_start;
use eval::Evaluator;
pub(crate) use node::Node;
pub use typed::{convert, evaluate_literal};

use crate::Options;
use crate::diagnostic::{Error, Fault, Result, Span};
use crate::schema::JOB;
use crate::source::Source;
use crate::syntax::{Block, Body, Name};

/// The job, its rendered warnings, and the names of the shared values that it does not declare.
pub(crate) fn job(
    source: &Source,
    file: &Body,
    options: &Options,
) -> Result<(Node, Vec<String>, std::collections::BTreeSet<String>), Error> {
    let located = |fault: Fault| fault.into_error(Some(source));
    let block = job_block(file).map_err(located)?;
    let home = options.env.iter().find(|(name, _)| name == "HOME").map(|(_, home)| home.clone());
    let mut evaluator = Evaluator::new(home);
    let undeclared = variables::define_inputs(&mut evaluator, source, file, options)?;
    variables::define_locals(&mut evaluator, file).map_err(located)?;
    let job = decode::block(&evaluator, &JOB, &dynamic::Instance::of(block, None)).map_err(located)?;
    Ok((job, evaluator.warnings.borrow().render(source), undeclared))
}

fn job_block(file: &Body) -> Result<&Block> {
    let at_top = ["job", "locals", "variable", "variables"];
    if let Some(attribute) = file.attributes.first() {
        let fault =
            Fault::new(format!("`{}` is outside any block", attribute.name.text)).at(attribute.name.span);
        return Err(fault.help("move it into `job` or `locals`; pass a file of variables with --var-file"));
    }
    only(file, &[], &at_top, "a job file")?;
    for block in &file.blocks {
        let labelled = matches!(block.name.text.as_str(), "job" | "variable");
        check_labels(&block.name, block.labels.len(), labelled, block.header())?;
    }
    let mut jobs = file.blocks.iter().filter(|block| block.name.text == "job");
    match (jobs.next(), jobs.next()) {
        (Some(job), None) => Ok(job),
        (None, _) => {
            Err(Fault::new("there is no `job` block").help("a job file holds `job \"name\" { ... }`"))
        }
        (_, Some(second)) => Err(Fault::new("a second `job` block")
            .at(second.header())
            .help("give each job a file of its own")),
    }
}

/// Refuses attributes and blocks other than these.
fn only(body: &Body, attributes: &[&str], blocks: &[&str], place: &str) -> Result<()> {
    let attribute_names = body.attributes.iter().map(|attribute| (&attribute.name, "attribute", attributes));
    let block_names = body.blocks.iter().map(|block| (&block.name, "block", blocks));
    match attribute_names.chain(block_names).find(|(name, _, known)| !known.contains(&name.text.as_str())) {
        Some((name, what, _)) => Err(Fault::new(format!("unknown {what} `{}` in {place}", name.text))
            .at(name.span)
            .suggest(&name.text, attributes.iter().chain(blocks).copied())),
        None => Ok(()),
    }
}

fn no_blocks(body: &Body, place: &str) -> Result<()> {
    match body.blocks.first() {
        Some(Block { name, .. }) => Err(Fault::new(format!("{place} cannot hold a block"))
            .at(name.span)
            .help(format!("write `{} = ...`", name.text))),
        None => Ok(()),
    }
}

fn check_labels(name: &Name, count: usize, labelled: bool, header: Span) -> Result<()> {
    let name = &name.text;
    let (problem, help) = match (labelled, count) {
        (true, 1) | (false, 0) => return Ok(()),
        (true, _) => ("takes one label", format!("write `{name} \"name\" {{`")),
        (false, _) => ("takes no label", format!("write `{name} {{`")),
    };
    Err(Fault::new(format!("a `{name}` block {problem}")).at(header).help(help))
}
