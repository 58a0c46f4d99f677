//! Input variables and locals.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;

use super::eval::{Evaluator, Mode};
use super::{check_labels, no_blocks, only, type_expr};
use crate::Options;
use crate::diagnostic::{Error, Fault, Result};
use crate::source::Source;
use crate::syntax::{self, Attribute, Block, Body, Expr, Name};
use crate::value::{Entries, Type, Value};

struct Variable<'a> {
    name: &'a Name,
    /// The declared type, or else the type of the default.
    of: Option<Type>,
    value: Option<Value>,
    validations: &'a [Block],
}

type Variables<'a> = BTreeMap<&'a str, Variable<'a>>;

/// Returns the names of the shared values that the file does not declare.
pub(super) fn define_inputs(
    evaluator: &mut Evaluator,
    source: &Source,
    file: &Body,
    options: &Options,
) -> Result<BTreeSet<String>, Error> {
    let located = |fault: Fault| fault.into_error(Some(source));
    let mut variables = declare(evaluator, file).map_err(located)?;
    for (key, text) in &options.env {
        // The environment is shared by many jobs, so a name that this one lacks is no mistake.
        if let Some(variable) = key.strip_prefix("NOMAD_VAR_").and_then(|name| variables.get_mut(name)) {
            variable.set_from_text(evaluator, key, text)?;
        }
    }
    let mut undeclared = BTreeSet::new();
    let mut is_for_others = |variables: &Variables, name: &str| {
        let is_skipped = options.is_shared && !variables.contains_key(name);
        undeclared.extend(is_skipped.then(|| name.to_owned()));
        is_skipped
    };
    for path in &options.var_files {
        set_from_file(evaluator, &mut variables, path, &mut is_for_others)?;
    }
    for (name, text) in &options.vars {
        if is_for_others(&variables, name) {
            continue;
        }
        let origin = format!("--var {name}");
        let variable = declared(&mut variables, name).map_err(|fault| located(fault.context(&origin)))?;
        variable.set_from_text(evaluator, &origin, text)?;
    }

    evaluator.mode = Mode::Validation;
    let mut inputs = Entries::new();
    for variable in variables.into_values() {
        inputs.insert(variable.name.text.as_str().into(), variable.validated(evaluator).map_err(located)?);
    }
    evaluator.inputs = inputs;
    evaluator.mode = Mode::Job;
    Ok(undeclared)
}

fn declare<'a>(evaluator: &Evaluator, file: &'a Body) -> Result<Variables<'a>> {
    let mut variables = Variables::new();
    let mut add = |variable: Variable<'a>| {
        let name = variable.name;
        variables.insert(&name.text, variable).map_or(Ok(()), |_| Err(declared_twice("variable", name)))
    };
    for block in &file.blocks {
        match (block.name.text.as_str(), block.labels.as_slice()) {
            ("variable", [name]) => add(Variable::new(evaluator, name, &block.body)?)?,
            ("variables", _) => {
                no_blocks(&block.body, "`variables`")?;
                for Attribute { name, value } in &block.body.attributes {
                    let value = evaluator.eval(value, None)?;
                    add(Variable { name, of: Some(value.type_of()), value: Some(value), validations: &[] })?;
                }
            }
            _ => {}
        }
    }
    Ok(variables)
}

fn declared_twice(what: &str, name: &Name) -> Fault {
    Fault::new(format!("the {what} `{}` is declared twice", name.text))
        .at(name.span)
        .help("remove one of them")
}

fn declared<'v, 'a>(variables: &'v mut Variables<'a>, name: &str) -> Result<&'v mut Variable<'a>> {
    let known: Vec<&str> =
        if variables.contains_key(name) { Vec::new() } else { variables.keys().copied().collect() };
    variables.get_mut(name).ok_or_else(|| {
        let fault = Fault::new(format!("the job has no variable `{name}`")).suggest(name, known);
        fault.help(format!("declare it in the job file: `variable \"{name}\" {{}}`"))
    })
}

fn set_from_file(
    evaluator: &Evaluator,
    variables: &mut Variables,
    path: &Path,
    is_for_others: &mut impl FnMut(&Variables, &str) -> bool,
) -> Result<(), Error> {
    let source = Source::read(path)?;
    let mut set = || {
        let body = if source.is_json() {
            crate::json::parse(&source.text).and_then(|_| syntax::json::variable_file(&source.text))?
        } else {
            syntax::parse_body(&source.text)?
        };
        if let Some(block) = body.blocks.first() {
            let fault = Fault::new("a file of variables cannot hold a block").at(block.header());
            return Err(fault.help("declare variables in the job file, and write only `name = value` here"));
        }
        body.attributes.iter().try_for_each(|Attribute { name, value }| {
            if is_for_others(variables, &name.text) {
                return Ok(());
            }
            declared(variables, &name.text).map_err(|fault| fault.at(name.span))?.set(evaluator, value)
        })
    };
    set().map_err(|fault| fault.into_error(Some(&source)))
}

impl<'a> Variable<'a> {
    fn new(evaluator: &Evaluator, name: &'a Name, body: &'a Body) -> Result<Variable<'a>> {
        if !syntax::is_identifier(&name.text) {
            let help = "start it with a letter or `_`, and use only letters, digits, `_` and `-`";
            return Err(Fault::new("this is not a valid name for a variable").at(name.span).help(help));
        }
        only(body, &["default", "description", "type"], &["validation"], "`variable`")?;
        if let Some(description) = body.attribute("description") {
            evaluator.eval_as(&description.value, None, Value::to_text)?;
        }
        let of = body.attribute("type").map(|of| type_expr::exact(&of.value)).transpose()?;
        let mut variable = Variable { name, of, value: None, validations: &body.blocks };
        if let Some(default) = body.attribute("default") {
            variable.set(evaluator, &default.value)?;
            variable.of = variable.of.or(variable.value.as_ref().map(Value::type_of));
        }
        Ok(variable)
    }

    fn convert(&self, value: &Value) -> Result<Value> {
        let converted = value.convert(self.of.as_ref().unwrap_or(&Type::Any));
        converted.map_err(|fault| fault.context(format!("wrong type for the variable `{}`", self.name.text)))
    }

    fn set(&mut self, evaluator: &Evaluator, value: &Expr) -> Result<()> {
        self.value = Some(evaluator.eval_as(value, None, |value| self.convert(value))?);
        Ok(())
    }

    /// A string or a number is taken as typed. Any other type is written as in HCL.
    fn set_from_text(&mut self, evaluator: &Evaluator, origin: &str, text: &str) -> Result<(), Error> {
        let set = match self.of {
            None | Some(Type::String | Type::Number) => {
                self.convert(&text.into()).map(|value| self.value = Some(value))
            }
            _ => syntax::parse_expression(text).and_then(|value| self.set(evaluator, &value)),
        };
        set.map_err(|fault| {
            let source = Source { name: origin.to_owned(), text: text.to_owned() };
            fault.at(crate::json::span_of(text, text)).into_error(Some(&source))
        })
    }

    fn validated(self, evaluator: &mut Evaluator) -> Result<Value> {
        let name = &self.name.text;
        let Some(value) = self.value else {
            let help = format!("pass `--var {name}=...`, set NOMAD_VAR_{name}, or give it a `default`");
            return Err(Fault::new(format!("the variable `{name}` has no value"))
                .at(self.name.span)
                .help(help));
        };
        evaluator.inputs = Entries::from([(name.as_str().into(), value.clone())]);
        for validation in self.validations {
            let body = &validation.body;
            check_labels(&validation.name, validation.labels.len(), false, validation.header())?;
            only(body, &["condition", "error_message"], &[], "`validation`")?;
            let (Some(condition), Some(message)) =
                (body.attribute("condition"), body.attribute("error_message"))
            else {
                return Err(
                    Fault::new("`validation` needs `condition` and `error_message`").at(validation.header())
                );
            };
            let message = evaluator.eval_as(&message.value, None, Value::to_text)?;
            if !evaluator.eval_as(&condition.value, None, Value::to_bool)? {
                let fault = Fault::new(format!("invalid value for the variable `{name}`: {message}"));
                return Err(fault
                    .at(condition.value.span)
                    .help(format!("change it with `--var {name}=...`")));
            }
        }
        Ok(value)
    }
}

/// Locals may come in any order. One that meets an unevaluated local is put off until that is done.
pub(super) fn define_locals(evaluator: &mut Evaluator, file: &Body) -> Result<()> {
    let (mut order, mut locals) = (Vec::new(), BTreeMap::<Rc<str>, &Attribute>::new());
    for block in file.blocks.iter().filter(|block| block.name.text == "locals") {
        no_blocks(&block.body, "`locals`")?;
        for local in &block.body.attributes {
            order.push(Rc::from(local.name.text.as_str()));
            if locals.insert(local.name.text.as_str().into(), local).is_some() {
                evaluator.warn(declared_twice("local", &local.name).context("only the last counts"));
            }
        }
    }
    evaluator.pending = locals.keys().cloned().collect();

    for first in order {
        let mut waiting: Vec<Rc<str>> = vec![first];
        let mut positions = BTreeMap::new();
        while let Some(name) = waiting.last().filter(|name| evaluator.pending.contains(*name)).cloned() {
            let local = locals[&name];
            positions.insert(name.clone(), waiting.len() - 1);
            match (evaluator.eval(&local.value, None), evaluator.wanted.take()) {
                (_, Some(wanted)) => {
                    if let Some(start) = positions.get(&wanted) {
                        let cycle = format!("{} -> {wanted}", waiting[*start..].join(" -> "));
                        let fault = Fault::new(format!("locals refer to each other in a cycle: {cycle}"));
                        return Err(fault.at(local.name.span).help("give one of them a value of its own"));
                    }
                    waiting.push(wanted);
                }
                (value, None) => {
                    evaluator.pending.remove(&name);
                    evaluator.locals.insert(name, value?);
                    waiting.pop();
                }
            }
        }
    }
    Ok(())
}
