//! The parser. It also refuses unknown functions and variables, as Go does even where they are never reached.

use super::{Node, Operand, Parsed, Pipeline, literal};
use crate::fault::{Fault, Result};
use crate::value::Value;

const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];
const MAX_DEPTH: usize = 100;
const MAX_VARIABLES: usize = 2000;

/// What has ended a list of nodes. The parser is just after that word.
#[derive(PartialEq)]
enum End {
    Text,
    Word,
    Else,
}

struct Parser<'a, 'b> {
    text: &'a str,
    at: usize,
    delimiters: (&'b str, &'b str),
    is_function: &'b dyn Fn(&str) -> bool,
    /// The last action ended in ` -}}`.
    trims_next: bool,
    variables: Vec<&'a str>,
    depth: usize,
    is_in_range: bool,
    parsed: Parsed<'a>,
}

pub fn parse<'a>(
    text: &'a str,
    (left, right): (&str, &str),
    is_function: &dyn Fn(&str) -> bool,
) -> Result<Parsed<'a>> {
    let delimiters = (if left.is_empty() { "{{" } else { left }, if right.is_empty() { "}}" } else { right });
    let (variables, parsed) = (vec!["$"], Parsed::default());
    let mut parser = Parser {
        text,
        at: 0,
        delimiters,
        is_function,
        trims_next: false,
        variables,
        depth: 0,
        is_in_range: false,
        parsed,
    };
    match parser.nodes().map_err(|fault| fault.at(parser.at))? {
        (main, End::Text) => Ok(Parsed { main, ..parser.parsed }),
        (_, End::Word) => Err(Fault::from("there is nothing for this `end` to close").at(parser.at)),
        (_, End::Else) => Err(Fault::from("this `else` is in no `if`, `with` or `range`").at(parser.at)),
    }
}

fn is_name(letter: char) -> bool {
    letter == '_' || letter.is_alphanumeric()
}

impl<'a> Parser<'a, '_> {
    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    fn take(&mut self, prefix: &str) -> bool {
        let is_there = self.rest().starts_with(prefix);
        self.at += if is_there { prefix.len() } else { 0 };
        is_there
    }

    fn skip_space(&mut self) {
        self.at = self.text.len() - self.rest().trim_start_matches(SPACE).len();
    }

    fn name(&mut self) -> &'a str {
        let rest = self.rest();
        let name = &rest[..rest.find(|letter| !is_name(letter)).unwrap_or(rest.len())];
        self.at += name.len();
        name
    }

    fn is_at_close(&self) -> bool {
        let trims = self.text[..self.at].ends_with(SPACE);
        self.rest().strip_prefix('-').filter(|_| trims).unwrap_or(self.rest()).starts_with(self.delimiters.1)
    }

    fn close(&mut self) -> Result<()> {
        self.skip_space();
        if !self.is_at_close() {
            return Err(format!("expected `{}`", self.delimiters.1).into());
        }
        self.trims_next = !self.take(self.delimiters.1);
        if self.trims_next {
            self.at += 1 + self.delimiters.1.len();
        }
        Ok(())
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("it is nested deeper than the limit of {MAX_DEPTH} levels").into());
        }
        parse(self).inspect(|_| self.depth -= 1)
    }

    fn nodes(&mut self) -> Result<(Vec<Node<'a>>, End)> {
        let mut nodes = Vec::new();
        loop {
            let rest = self.rest();
            let mut text = &rest[..rest.find(self.delimiters.0).unwrap_or(rest.len())];
            self.at += text.len();
            let (start, has_action) = (self.at, self.take(self.delimiters.0));
            if std::mem::take(&mut self.trims_next) {
                text = text.trim_start_matches(SPACE);
            }
            if self.rest().strip_prefix('-').is_some_and(|rest| rest.starts_with(SPACE)) {
                (self.at, text) = (self.at + 2, text.trim_end_matches(SPACE));
            }
            nodes.extend((!text.is_empty()).then_some(Node::Text(text)));
            if !has_action {
                return Ok((nodes, End::Text));
            } else if self.take("/*") {
                self.at += self.rest().find("*/").ok_or("a comment is not closed")? + 2;
                if self.rest().starts_with(SPACE) && !self.rest()[1..].starts_with('-') {
                    return Err("a comment must end just before the closing delimiter".into());
                }
                self.close()?;
                continue;
            }
            self.skip_space();
            let before = self.at;
            match self.name() {
                "end" => return self.close().map(|()| (nodes, End::Word)),
                "else" => return Ok((nodes, End::Else)),
                word @ ("if" | "with" | "range" | "define" | "block") => {
                    let scope = self.variables.len();
                    nodes.extend(self.nested(|parser| parser.block(word, start))?);
                    self.variables.truncate(scope);
                }
                "template" => nodes.push(self.template(start)?),
                word @ ("break" | "continue") if !self.is_in_range => {
                    return Err(format!("`{word}` is outside a `range`").into());
                }
                "break" => nodes.push(self.close().map(|()| Node::Break)?),
                "continue" => nodes.push(self.close().map(|()| Node::Continue)?),
                _ => {
                    self.at = before;
                    nodes.push(Node::Print(self.action(1)?));
                }
            }
        }
    }

    /// Parses a block that `end` closes. A `define` gives no node.
    fn block(&mut self, word: &str, start: usize) -> Result<Option<Node<'a>>> {
        let unclosed = || Fault::from(format!("this `{word}` has no `end`")).at(start);
        let last_part = |parser: &mut Self| match parser.nodes()? {
            (nodes, End::Word) => Ok(nodes),
            (_, End::Text) => Err(unclosed()),
            (_, End::Else) => Err(format!("this `else` has no place in the `{word}`").into()),
        };
        if let "define" | "block" = word {
            let call = self.template(start)?;
            let Node::Template { name, data, .. } = &call else { return Ok(None) };
            if data.is_some() != (word == "block") {
                return Err("`define` takes only a name, and `block` a name and a value".into());
            } else if word == "define" && self.depth > 1 {
                return Err("`define` cannot be inside another block".into());
            }
            let outer =
                (std::mem::replace(&mut self.variables, vec!["$"]), std::mem::take(&mut self.is_in_range));
            let body = last_part(self)?;
            (self.variables, self.is_in_range) = outer;
            return self.define(name.clone(), body).map(|()| (word == "block").then_some(call));
        }
        let (mut branches, was_in_range) = (Vec::new(), self.is_in_range);
        let otherwise = loop {
            let pipeline = self.action(if word == "range" { 2 } else { 1 })?;
            self.is_in_range |= word == "range";
            let (body, end) = self.nodes()?;
            self.is_in_range = was_in_range;
            branches.push((pipeline, body));
            match end {
                End::Text => return Err(unclosed()),
                End::Word => break Vec::new(),
                End::Else => self.skip_space(),
            }
            match self.name() {
                "" => break self.close().and_then(|()| last_part(self))?,
                next if next == word && word != "range" => {}
                _ => return Err(format!("this cannot follow the `else` of `{word}`").into()),
            }
        };
        Ok(match word {
            "range" => branches.pop().map(|(over, body)| Node::Range { over, body, otherwise }),
            _ => Some(Node::Choice { branches, otherwise, sets_dot: word == "with" }),
        })
    }

    /// A definition that holds only white space gives way to another.
    fn define(&mut self, name: Vec<u8>, body: Vec<Node<'a>>) -> Result<()> {
        let is_blank = |nodes: &[Node<'_>]| {
            nodes.iter().all(|node| matches!(node, Node::Text(text) if text.trim().is_empty()))
        };
        match self.parsed.defined.get(&name) {
            Some(earlier) if !is_blank(earlier) && !is_blank(&body) => {
                return Err("a template is defined twice".into());
            }
            Some(earlier) if !is_blank(earlier) => {}
            _ => _ = self.parsed.defined.insert(name, body),
        }
        Ok(())
    }

    fn template(&mut self, offset: usize) -> Result<Node<'a>> {
        self.skip_space();
        let Some((Value::Text(name), length)) = literal::read(self.rest()).transpose()? else {
            return Err("expected a template's name in quotes".into());
        };
        self.at += length;
        self.skip_space();
        let data = if self.is_at_close() { self.close().map(|()| None)? } else { Some(self.action(1)?) };
        Ok(Node::Template { name: name.to_vec(), data, offset })
    }

    fn action(&mut self, most_variables: usize) -> Result<Pipeline<'a>> {
        let pipeline = self.pipeline(most_variables)?;
        self.close().map(|()| pipeline)
    }

    fn variable(&mut self) -> Option<&'a str> {
        let start = self.at;
        self.take("$").then(|| (self.name(), &self.text[start..self.at]).1)
    }

    /// Reads `$a, $b :=` or `$a =` if that comes next. Returns the variables, and whether they are assigned to.
    fn declaration(&mut self) -> Option<(Vec<&'a str>, bool)> {
        let mut variables = Vec::new();
        loop {
            self.skip_space();
            variables.push(self.variable()?);
            self.skip_space();
            if !self.take(",") {
                let is_assignment = self.take("=");
                return (is_assignment || self.take(":=")).then_some((variables, is_assignment));
            }
        }
    }

    fn pipeline(&mut self, most_variables: usize) -> Result<Pipeline<'a>> {
        let offset = self.at;
        let (variables, is_assignment) = self.declaration().unwrap_or_else(|| {
            self.at = offset;
            Default::default()
        });
        if variables.len() > most_variables {
            return Err("too many variables are declared".into());
        }
        self.variables.extend(&variables);
        if self.variables.len() > MAX_VARIABLES {
            return Err(format!("it has more than the limit of {MAX_VARIABLES} variables at a time").into());
        }
        let mut commands = Vec::new();
        while let Some(first) = self.operand()? {
            if !commands.is_empty() && matches!(first, Operand::Dot | Operand::Literal(_)) {
                return Err("a value cannot follow `|`".into());
            }
            commands.push((first, std::iter::from_fn(|| self.operand().transpose()).collect::<Result<_>>()?));
            if !self.take("|") {
                break;
            }
        }
        match commands.is_empty() {
            true => Err("a value is missing".into()),
            false => Ok(Pipeline { offset, variables, is_assignment, commands }),
        }
    }

    fn is_at_end_of_command(&self) -> bool {
        self.is_at_close() || self.rest().is_empty() || self.rest().starts_with([')', '|'])
    }

    fn operand(&mut self) -> Result<Option<Operand<'a>>> {
        self.skip_space();
        if self.is_at_end_of_command() {
            return Ok(None);
        }
        let (term, mut fields) = (self.term()?, Vec::new());
        while self.is_at_field() && !matches!(term, Operand::Literal(_)) {
            self.at += 1;
            fields.push(self.name());
        }
        if !self.is_at_end_of_command() && !self.rest().starts_with(SPACE) {
            return Err(self.unexpected());
        }
        Ok(Some(if fields.is_empty() { term } else { Operand::Fields(Box::new(term), fields) }))
    }

    fn is_at_field(&self) -> bool {
        self.rest()
            .strip_prefix('.')
            .is_some_and(|rest| rest.starts_with(|it: char| is_name(it) && !it.is_ascii_digit()))
    }

    fn unexpected(&self) -> Fault {
        format!("unexpected {:?}", self.rest().chars().next().unwrap_or_default()).into()
    }

    fn term(&mut self) -> Result<Operand<'a>> {
        if let Some((value, length)) = literal::read(self.rest()).transpose()? {
            self.at += length;
            return Ok(Operand::Literal(value));
        } else if self.is_at_field() || self.take(".") {
            return Ok(Operand::Dot);
        } else if self.take("(") {
            let inner = self.nested(|parser| parser.pipeline(1))?;
            return if self.take(")") {
                Ok(Operand::Pipeline(Box::new(inner)))
            } else {
                Err("a `(` is not closed".into())
            };
        } else if let Some(name) = self.variable() {
            let is_declared = self.variables.iter().rev().any(|known| *known == name);
            return if is_declared {
                Ok(Operand::Variable(name))
            } else {
                Err(format!("`{name}` is not declared").into())
            };
        }
        match self.name() {
            "" => Err(self.unexpected()),
            "nil" => Ok(Operand::Literal(Value::Nil)),
            word @ ("true" | "false") => Ok(Operand::Literal(Value::Bool(word == "true"))),
            name if (self.is_function)(name) => Ok(Operand::Function(name)),
            name => Err(format!("`{name}` is not a function that Taskward has").into()),
        }
    }
}
