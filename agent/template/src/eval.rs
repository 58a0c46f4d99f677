//! Runs a parsed template.

use crate::fault::{Fault, Result};
use crate::go::fmt;
use crate::syntax::{Node, Operand, Parsed, Pipeline};
use crate::table::Table;
use crate::value::{Value, key, text};
use crate::{MAX_OUTPUT, methods};

/// These need the evaluator itself: the first two evaluate their arguments only as far as they must.
pub const SPECIAL_FUNCTIONS: [&str; 3] = ["and", "or", "executeTemplate"];
const MAX_CALL_DEPTH: usize = 200;

#[derive(Clone, Copy)]
pub struct Evaluator<'a> {
    pub parsed: &'a Parsed<'a>,
    pub functions: &'a Table,
    pub fails_on_missing_key: bool,
}

/// One call of one template.
struct Frame<'a> {
    evaluator: Evaluator<'a>,
    depth: usize,
    variables: Vec<(&'a str, Value)>,
    output: Vec<u8>,
}

#[derive(PartialEq)]
enum Flow {
    Onward,
    Break,
    Continue,
}

impl<'a> Evaluator<'a> {
    pub fn run(self) -> Result<Vec<u8>> {
        self.call(&self.parsed.main, Value::Nil, 0)
    }

    fn call(self, nodes: &'a [Node<'a>], dot: Value, depth: usize) -> Result<Vec<u8>> {
        let mut frame =
            Frame { evaluator: self, depth, variables: vec![("$", dot.clone())], output: Vec::new() };
        frame.nodes(nodes, &dot).map(|_| frame.output)
    }
}

impl<'a> Frame<'a> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if self.output.len() + bytes.len() > MAX_OUTPUT {
            return Err(format!("it renders more than {} MiB", MAX_OUTPUT >> 20).into());
        }
        self.output.extend(bytes);
        Ok(())
    }

    fn nodes(&mut self, nodes: &'a [Node<'a>], dot: &Value) -> Result<Flow> {
        for node in nodes {
            let scope = self.variables.len();
            let flow = self.node(node, dot)?;
            if matches!(node, Node::Choice { .. } | Node::Range { .. }) {
                self.variables.truncate(scope);
            }
            if flow != Flow::Onward {
                return Ok(flow);
            }
        }
        Ok(Flow::Onward)
    }

    fn node(&mut self, node: &'a Node<'a>, dot: &Value) -> Result<Flow> {
        match node {
            Node::Text(text) => self.write(text.as_bytes())?,
            Node::Print(pipeline) => {
                let value = self.declaring(pipeline, dot)?;
                if pipeline.variables.is_empty() {
                    self.write(&fmt::for_output(&value)).map_err(|fault| fault.at(pipeline.offset))?;
                }
            }
            Node::Choice { branches, otherwise, sets_dot } => {
                for (condition, body) in branches {
                    let value = self.declaring(condition, dot)?;
                    if value.is_true() {
                        return self.nodes(body, if *sets_dot { &value } else { dot });
                    }
                }
                return self.nodes(otherwise, dot);
            }
            Node::Range { over, body, otherwise } => {
                if !self.range(over, body, dot).map_err(|fault| fault.at(over.offset))? {
                    return self.nodes(otherwise, dot);
                }
            }
            Node::Template { name, data, offset } => {
                let data = data.as_ref().map(|data| self.declaring(data, dot)).transpose()?;
                let output = self.template(name, data.unwrap_or_default());
                output.and_then(|output| self.write(&output)).map_err(|fault| fault.at(*offset))?;
            }
            Node::Break => return Ok(Flow::Break),
            Node::Continue => return Ok(Flow::Continue),
        }
        Ok(Flow::Onward)
    }

    /// Returns whether there was anything to go through.
    fn range(&mut self, over: &'a Pipeline<'a>, body: &'a [Node<'a>], dot: &Value) -> Result<bool> {
        let whole = self.declaring(over, dot)?;
        let turns: Box<dyn Iterator<Item = (Value, Value)>> = match &whole {
            Value::Nil => return Ok(false),
            Value::List(list) => Box::new((0..).map(Value::Int).zip(list.items.iter().cloned())),
            Value::Map(map) => Box::new(map.pairs().into_iter().map(|(key, value)| (key.into(), value))),
            &Value::Int(count) if over.variables.len() < 2 => {
                Box::new((0..count).map(|it| (Value::Nil, Value::Int(it))))
            }
            other => return Err(format!("`range` cannot go through {}", other.type_name()).into()),
        };
        let (scope, mut has_turned) = (self.variables.len(), false);
        for (index, item) in turns {
            has_turned = true;
            for (name, value) in over.variables.iter().rev().zip([item.clone(), index]) {
                *self.variable(name)? = value;
            }
            let flow = self.nodes(body, &item)?;
            self.variables.truncate(scope);
            if flow == Flow::Break {
                break;
            }
        }
        Ok(has_turned)
    }

    fn template(&self, name: &[u8], data: Value) -> Result<Vec<u8>> {
        let nodes = self.evaluator.parsed.defined.get(name).ok_or("no template of that name is defined")?;
        if self.depth == MAX_CALL_DEPTH {
            return Err(
                format!("the recursion of templates is deeper than the limit of {MAX_CALL_DEPTH}").into()
            );
        }
        self.evaluator.call(nodes, data, self.depth + 1)
    }

    fn variable(&mut self, name: &str) -> Result<&mut Value> {
        let found = self.variables.iter_mut().rfind(|(known, _)| *known == name);
        Ok(&mut found.ok_or_else(|| format!("`{name}` is not declared"))?.1)
    }

    /// Evaluates the pipeline, and gives its value to its variables.
    fn declaring(&mut self, pipeline: &'a Pipeline<'a>, dot: &Value) -> Result {
        let mut piped = None;
        for (first, arguments) in &pipeline.commands {
            if let Operand::Literal(Value::Nil) = first {
                return Err(Fault::from("`nil` is not a command").at(pipeline.offset));
            }
            piped =
                Some(self.command(first, arguments, piped, dot).map_err(|fault| fault.at(pipeline.offset))?);
        }
        let value = piped.unwrap_or_default();
        for &name in &pipeline.variables {
            match pipeline.is_assignment {
                true => *self.variable(name).map_err(|fault| fault.at(pipeline.offset))? = value.clone(),
                false => self.variables.push((name, value.clone())),
            }
        }
        Ok(value)
    }

    fn operand(&mut self, operand: &'a Operand<'a>, dot: &Value) -> Result {
        self.command(operand, &[], None, dot)
    }

    fn arguments(
        &mut self,
        operands: &'a [Operand<'a>],
        piped: Option<Value>,
        dot: &Value,
    ) -> Result<Vec<Value>> {
        operands.iter().map(|operand| self.operand(operand, dot)).chain(piped.map(Ok)).collect()
    }

    fn command(
        &mut self,
        first: &'a Operand<'a>,
        operands: &'a [Operand<'a>],
        piped: Option<Value>,
        dot: &Value,
    ) -> Result {
        if let Operand::Function(name) = first {
            self.evaluator.functions.check_allowed(name)?;
        }
        match first {
            Operand::Function(name @ ("and" | "or")) => {
                let mut last = None;
                for operand in operands {
                    match self.operand(operand, dot)? {
                        value if value.is_true() == (*name == "or") => return Ok(value),
                        value => last = Some(value),
                    }
                }
                piped.or(last).ok_or_else(|| Fault::from("takes at least one argument").of(name))
            }
            Operand::Function(name @ "executeTemplate") => match &self.arguments(operands, piped, dot)?[..] {
                [Value::Text(name), data @ ..] if data.len() < 2 => {
                    self.template(name, data.first().cloned().unwrap_or_default()).map(text)
                }
                _ => Err(Fault::from("takes a name, and at most one value").of(name)),
            },
            Operand::Function(name) => {
                self.evaluator.functions.call(name, self.arguments(operands, piped, dot)?)
            }
            Operand::Fields(receiver, names) => {
                let (mut value, mut arguments) =
                    (self.operand(receiver, dot)?, self.arguments(operands, piped, dot)?);
                // Go lets a chain start from no value, but not pass through one.
                if matches!(value, Value::Nil) && !self.evaluator.fails_on_missing_key {
                    return Ok(Value::Nil);
                }
                for (index, name) in names.iter().enumerate() {
                    let own =
                        if index + 1 == names.len() { std::mem::take(&mut arguments) } else { Vec::new() };
                    value = self.member(&value, name, own)?;
                }
                Ok(value)
            }
            _ if !operands.is_empty() || piped.is_some() => {
                Err("what is not a function is given arguments".into())
            }
            Operand::Dot => Ok(dot.clone()),
            Operand::Literal(value) => Ok(value.clone()),
            Operand::Variable(name) => self.variable(name).cloned(),
            Operand::Pipeline(inner) => self.declaring(inner, dot),
        }
    }

    /// A method comes before a field or a key of the same name.
    fn member(&self, receiver: &Value, name: &str, arguments: Vec<Value>) -> Result {
        if let Some(result) = methods::call(receiver, name, &arguments) {
            return result.map_err(|fault| fault.of(name));
        }
        let found = match receiver {
            Value::Nil => return Err(format!("`.{name}` is asked of something that has no value").into()),
            Value::Map(map) => match map.get(&key(name)) {
                None if self.evaluator.fails_on_missing_key => {
                    return Err(format!("a map has no key `{name}`").into());
                }
                found => Some(found.unwrap_or_else(|| map.zero.clone())),
            },
            _ => receiver.field(name).filter(|_| name.starts_with(char::is_uppercase)).cloned(),
        };
        match found {
            None => Err(format!("{} has no field `{name}`", receiver.type_name()).into()),
            Some(_) if !arguments.is_empty() => {
                Err(format!("`.{name}` is not a method, and takes no arguments").into())
            }
            Some(value) => Ok(value),
        }
    }
}
