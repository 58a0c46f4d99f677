//! Parsing expressions.

use super::parser::{Parser, identifier_at, syntax_error};
use super::{Call, Expr, ExprKind, For, Loop, Name, Operator, Reference, Step};
use crate::diagnostic::{At, Result};
use crate::limits::STEP;
use crate::value::{Number, Value};

/// The operators, each with its precedence. A token is listed before any token that is a prefix of it.
const OPERATORS: &[(&str, Operator, u8)] = &[
    ("||", Operator::Or, 1),
    ("&&", Operator::And, 2),
    ("==", Operator::Equal, 3),
    ("!=", Operator::NotEqual, 3),
    ("<=", Operator::LessOrEqual, 4),
    (">=", Operator::GreaterOrEqual, 4),
    ("<", Operator::Less, 4),
    (">", Operator::Greater, 4),
    ("+", Operator::Add, 5),
    ("-", Operator::Subtract, 5),
    ("*", Operator::Multiply, 6),
    ("/", Operator::Divide, 6),
    ("%", Operator::Remainder, 6),
];

impl Parser<'_> {
    pub fn expression(&mut self) -> Result<Expr> {
        let condition = self.binary(0)?;
        if self.eat("?")? { self.deeper(|parser| parser.branches(condition)) } else { Ok(condition) }
    }

    fn branches(&mut self, condition: Expr) -> Result<Expr> {
        let yes = self.expression()?;
        self.require(":")?;
        let no = self.expression()?;
        Ok(Expr {
            span: condition.span.to(no.span),
            kind: ExprKind::Conditional(Box::new([condition, yes, no])),
        })
    }

    /// Takes the operators that bind tighter than `above`.
    fn binary(&mut self, above: u8) -> Result<Expr> {
        let first = self.unary()?;
        let mut rest = Vec::new();
        while let Some((operator, binding)) = self.operator(above)? {
            rest.push((operator, self.deeper(|parser| parser.binary(binding))?));
        }
        Ok(match rest.last() {
            Some((_, last)) => {
                Expr { span: first.span.to(last.span), kind: ExprKind::Binary(Box::new(first), rest) }
            }
            None => first,
        })
    }

    fn operator(&mut self, above: u8) -> Result<Option<(Operator, u8)>> {
        let before = self.at;
        self.skip()?;
        let rest = self.rest();
        let found =
            OPERATORS.iter().find(|(token, ..)| rest.starts_with(token)).filter(|found| found.2 > above);
        self.at = found.map_or(before, |(token, ..)| self.at + token.len());
        Ok(found.map(|(_, operator, binding)| (*operator, *binding)))
    }

    fn unary(&mut self) -> Result<Expr> {
        self.skip()?;
        let start = self.at;
        let wrap = match self.rest().as_bytes() {
            [b'-', ..] => ExprKind::Negate,
            [b'!', ..] => ExprKind::Not,
            _ => return self.postfix(),
        };
        self.at += 1;
        Ok(Expr { kind: wrap(Box::new(self.deeper(Parser::unary)?)), span: self.span_from(start) })
    }

    fn postfix(&mut self) -> Result<Expr> {
        let start = self.at;
        let base = Expr { kind: self.term()?, span: self.span_from(start) };
        let (mut steps, mut constant, mut constant_end) = (Vec::new(), 0, self.at);
        while let Some(step) = self.step()? {
            let fixed =
                matches!(step, Step::Attribute(_) | Step::Index(Expr { kind: ExprKind::Literal(_), .. }));
            if fixed && constant == steps.len() {
                (constant, constant_end) = (constant + 1, self.at);
            }
            steps.push(step);
        }
        let kind = match base.kind {
            ExprKind::Reference(bare) => {
                let (runtime, garbled) = runtime_text(self.text, start, constant_end);
                ExprKind::Reference(Box::new(Reference { steps, constant, runtime, garbled, ..*bare }))
            }
            kind if steps.is_empty() => kind,
            kind => ExprKind::Traverse(Box::new(Expr { kind, span: base.span }), steps),
        };
        Ok(Expr { kind, span: self.span_from(start) })
    }

    fn step(&mut self) -> Result<Option<Step>> {
        if self.eat_dot()? {
            if !self.eat("*")? {
                return self.after_dot().map(Some);
            }
            let mut steps = Vec::new();
            while self.eat_dot()? {
                steps.push(self.after_dot()?);
            }
            return Ok(Some(Step::Splat(steps)));
        }
        if !self.eat("[")? {
            return Ok(None);
        }
        let index = self.nested(true, |parser| {
            let index = if parser.eat("*")? { None } else { Some(parser.expression()?) };
            parser.require("]")?;
            Ok(index)
        })?;
        Ok(Some(match index {
            Some(index) => Step::Index(index),
            None => {
                Step::Splat(self.deeper(|parser| std::iter::from_fn(|| parser.step().transpose()).collect())?)
            }
        }))
    }

    fn eat_dot(&mut self) -> Result<bool> {
        Ok(self.sees(".")? && !self.sees("...")? && self.eat(".")?)
    }

    /// A name, or the old spelling of an index, as in `list.0`.
    fn after_dot(&mut self) -> Result<Step> {
        self.skip()?;
        let start = self.at;
        self.at += digits(self.rest());
        if self.at == start {
            return self.name("a name after `.`").map(Step::Attribute);
        }
        let span = self.span_from(start);
        let number = Number::parse(&self.text[start..self.at]).at(span)?;
        Ok(Step::Index(Expr { kind: ExprKind::Literal(number.into()), span }))
    }

    fn term(&mut self) -> Result<ExprKind> {
        self.count_values(1)?;
        let start = self.at;
        match self.rest().as_bytes() {
            [b'"', ..] => self.quoted(),
            [b'<', b'<', ..] => self.heredoc(),
            [b'0'..=b'9', ..] => self.number(),
            [b'(', ..] => self.nested(true, |parser| {
                parser.at += 1;
                let inner = parser.expression()?;
                parser.require(")")?;
                Ok(ExprKind::Wrapped(Box::new(inner)))
            }),
            [open @ (b'[' | b'{'), ..] => {
                self.at += 1;
                self.skip_lines()?;
                match (self.sees_for()?, open) {
                    (true, b'[') => self.nested(true, |parser| parser.comprehension("]")),
                    (true, _) => self.nested(true, |parser| parser.comprehension("}")),
                    (false, b'[') => self.nested(true, |parser| parser.tuple(start)),
                    (false, _) => self.nested(false, |parser| parser.object(start)),
                }
            }
            _ => self.word(),
        }
    }

    fn word(&mut self) -> Result<ExprKind> {
        let name = self.name("a value")?;
        if self.eat("(")? {
            return self.nested(true, |parser| parser.call(name));
        }
        Ok(match name.text.as_str() {
            "true" => ExprKind::Literal(true.into()),
            "false" => ExprKind::Literal(false.into()),
            "null" => ExprKind::Literal(Value::NULL),
            _ => ExprKind::Reference(Box::new(Reference {
                root: name.text,
                steps: Vec::new(),
                constant: 0,
                runtime: String::new(),
                garbled: false,
            })),
        })
    }

    fn number(&mut self) -> Result<ExprKind> {
        let start = self.at;
        self.at += digits(self.rest());
        for marks in [&["."][..], &["e", "E", "e+", "E+", "e-", "E-"]] {
            let rest = self.rest();
            if let Some(after) =
                marks.iter().filter_map(|mark| rest.strip_prefix(mark)).find(|after| digits(after) > 0)
            {
                self.at += rest.len() - after.len() + digits(after);
            }
        }
        let rest = self.rest();
        let is_unit = !matches!(identifier_at(rest), "" | "if");
        if is_unit || rest.strip_prefix('.').is_some_and(|after| digits(after) > 0) {
            self.at += rest.find(|c: char| !c.is_alphanumeric() && c != '.').unwrap_or(rest.len());
            let written = &self.text[start..self.at];
            let fault = syntax_error(format!("`{written}` is not a number"), self.span_from(start));
            return Err(fault.help(format!("put it in quotes: \"{written}\"")));
        }
        let number = Value::from(Number::parse(&self.text[start..self.at]).at(self.span_from(start))?);
        // Charge extra for a fraction, since reading one takes long division.
        self.count_values(number.weight() / STEP - 1)?;
        Ok(ExprKind::Literal(number))
    }

    fn call(&mut self, name: Name) -> Result<ExprKind> {
        let mut call = Call { name, arguments: Vec::new(), spread: false };
        while !self.eat(")")? {
            call.arguments.push(self.expression()?);
            call.spread = self.eat("...")?;
            if !self.sees(")")? && (call.spread || !self.eat(",")?) {
                return Err(self.expected(if call.spread { "`)`" } else { "`,` or `)`" }));
            }
        }
        Ok(ExprKind::Call(Box::new(call)))
    }

    fn tuple(&mut self, start: usize) -> Result<ExprKind> {
        let mut items = Vec::new();
        while !self.eat("]")? {
            items.push(self.expression()?);
            if !self.eat(",")? && !self.sees("]")? {
                self.skip()?;
                return Err(match self.rest().as_bytes() {
                    [] | [b'}', ..] => self.unclosed("list", start, "]"),
                    _ => self.expected("`,` or `]`").help("put a comma after the item before this"),
                });
            }
        }
        Ok(ExprKind::Tuple(items))
    }

    fn object(&mut self, start: usize) -> Result<ExprKind> {
        let mut items = Vec::new();
        loop {
            self.skip_lines()?;
            if self.eat("}")? {
                return Ok(ExprKind::Object(items));
            }
            if self.rest().is_empty() {
                return Err(self.unclosed("object", start, "}"));
            }
            let key = self.key()?;
            if !self.eat("=")? && !self.eat(":")? {
                return Err(self.expected("`=`").help("an object holds `key = value` pairs, and no blocks"));
            }
            items.push((key, self.expression()?));
            if !self.eat(",")? && !self.eat("\n")? && !self.sees("}")? {
                return Err(self.expected("`,`, `}` or the end of the line"));
            }
        }
    }

    /// A bare name as a key is that name, and not a reference.
    fn key(&mut self) -> Result<Expr> {
        let start = self.at;
        let key = self.expression()?;
        let written = &self.text[start..self.at];
        match &key.kind {
            _ if super::is_identifier(written) => {
                Ok(Expr { kind: ExprKind::Literal(written.into()), span: key.span })
            }
            ExprKind::Reference(reference) if reference.constant == reference.steps.len() => {
                Err(syntax_error("this key is ambiguous", key.span)
                    .help(format!("write \"{written}\" for the text, or ({written}) for the reference")))
            }
            _ => Ok(key),
        }
    }

    fn sees_for(&mut self) -> Result<bool> {
        let before = self.at;
        let found = self.eat("for")? && !self.sees("=")? && !self.sees(":")?;
        self.at = before;
        Ok(found)
    }

    /// What follows `for`, up to the end of the collection.
    pub fn loop_header(&mut self) -> Result<Loop> {
        let first = self.name("a name after `for`")?.text;
        let (key, value) =
            if self.eat(",")? { (Some(first), self.name("a name after `,`")?.text) } else { (None, first) };
        self.require("in")?;
        Ok(Loop { key, value, collection: self.expression()? })
    }

    fn comprehension(&mut self, closer: &str) -> Result<ExprKind> {
        self.require("for")?;
        let over = self.loop_header()?;
        self.require(":")?;
        let mut key = None;
        if closer == "}" {
            key = Some(self.expression()?);
            self.require("=>")?;
        }
        let value = self.expression()?;
        let grouped = key.is_some() && self.eat("...")?;
        let condition = if self.eat("if")? { Some(self.expression()?) } else { None };
        self.require(closer)?;
        Ok(ExprKind::For(Box::new(For { over, key, value, grouped, condition })))
    }
}

fn digits(text: &str) -> usize {
    text.bytes().take_while(u8::is_ascii_digit).count()
}

/// The text that Nomad leaves for an undefined name at `start..end`, and whether it is garbled.
///
/// Spaces inside `${ ... }` survive. So does a bug: each `}` in the run of spaces and braces that
/// follows the reference repeats that run, so `"${a}}"` becomes `${a}}}`. Jobs must mean the same to us.
fn runtime_text(text: &str, start: usize, end: usize) -> (String, bool) {
    const LONGEST_RUN: usize = 100;
    let Some(before) = text[..start].trim_end_matches(' ').strip_suffix("${") else {
        return (format!("${{{}}}", &text[start..end]), false);
    };
    let mut runtime = text[before.len()..end].to_owned();
    let run = text[end..].bytes().enumerate().skip(1).take(LONGEST_RUN);
    for (length, byte) in run.take_while(|(_, byte)| matches!(byte, b' ' | b'}')) {
        if byte == b'}' {
            runtime.push_str(text.get(end..end + length).unwrap_or_default());
        }
    }
    let garbled = runtime[end - before.len()..].contains('}');
    (runtime + "}", garbled)
}
