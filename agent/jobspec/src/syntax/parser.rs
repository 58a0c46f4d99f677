//! The cursor that all parsing shares, and bodies: attributes and blocks.

use std::collections::HashSet;

use super::{Attribute, Block, Body, Expr, ExprKind, Name};
use crate::diagnostic::{ErrorKind, Fault, Result, Span, shorten};
use crate::limits::{MAX_DEPTH, MAX_VALUES, too_deep, too_many_values};
use crate::value::Value;

pub(crate) fn parse_body(text: &str) -> Result<Body> {
    Parser::new(text, 0).body(None)
}

pub(crate) fn parse_expression(text: &str) -> Result<Expr> {
    let mut parser = Parser::new(text, 0);
    let expression = parser.nested(true, Parser::expression)?;
    parser.skip_lines()?;
    if parser.rest().is_empty() { Ok(expression) } else { Err(parser.expected("the end of the value")) }
}

pub(crate) fn is_identifier(text: &str) -> bool {
    !text.is_empty() && identifier_at(text) == text
}

/// The identifier that the text starts with, which may be empty.
pub(super) fn identifier_at(text: &str) -> &str {
    if !text.starts_with(|c: char| c.is_alphabetic() || c == '_') {
        return "";
    }
    let continues = |c: char| {
        c.is_alphanumeric() || c == '_' || c == '-' || unicode_normalization::char::is_combining_mark(c)
    };
    &text[..text.find(|c| !continues(c)).unwrap_or(text.len())]
}

pub(super) fn syntax_error(message: impl Into<String>, span: Span) -> Fault {
    Fault::new(message).kind(ErrorKind::Syntax).at(span)
}

pub(super) struct Parser<'a> {
    pub text: &'a str,
    pub at: usize,
    /// Where `text` starts in its file.
    offset: usize,
    pub depth: usize,
    values: usize,
    /// Inside brackets a line break is only space. Elsewhere it ends an expression.
    multiline: bool,
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str, offset: usize) -> Parser<'a> {
        Parser { text, at: 0, offset, depth: 0, values: 0, multiline: false }
    }

    pub fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    pub fn span_from(&self, start: usize) -> Span {
        Span { start: self.offset + start, end: self.offset + self.at }
    }

    pub fn span_at(&self, start: usize, length: usize) -> Span {
        Span { start: self.offset + start, end: self.offset + start + length }
    }

    /// Every recursion of the parser passes through here.
    pub fn nested<T>(&mut self, multiline: bool, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth >= MAX_DEPTH {
            return Err(too_deep(MAX_DEPTH).at(self.span_at(self.at, 1)));
        }
        let outer = std::mem::replace(&mut self.multiline, multiline);
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        self.multiline = outer;
        parsed
    }

    /// As `nested`, with line breaks treated as they are now.
    pub fn deeper<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.nested(self.multiline, parse)
    }

    pub fn count_values(&mut self, count: usize) -> Result<()> {
        self.values += count;
        if self.values > MAX_VALUES { Err(too_many_values().at(self.span_at(self.at, 1))) } else { Ok(()) }
    }

    /// Skips spaces and comments.
    pub fn skip(&mut self) -> Result<()> {
        loop {
            let rest = self.rest();
            self.at += match rest.as_bytes() {
                [b' ' | b'\t', ..] => 1,
                [b'\n', ..] if self.multiline => 1,
                [b'#', ..] | [b'/', b'/', ..] => rest.find('\n').unwrap_or(rest.len()),
                [b'/', b'*', ..] => match rest[2..].find("*/") {
                    Some(length) => length + 4,
                    None => return Err(self.unclosed("comment", self.at, "*/")),
                },
                _ => return Ok(()),
            };
        }
    }

    pub fn skip_lines(&mut self) -> Result<()> {
        while self.eat("\n")? {}
        self.skip()
    }

    /// Consumes the token if it is next. Otherwise stays put, so that spans end at their last token.
    pub fn eat(&mut self, token: &str) -> Result<bool> {
        let before = self.at;
        self.skip()?;
        let found = if is_identifier(token) {
            identifier_at(self.rest()) == token
        } else {
            self.rest().starts_with(token)
        };
        self.at = if found { self.at + token.len() } else { before };
        Ok(found)
    }

    pub fn sees(&mut self, token: &str) -> Result<bool> {
        let before = self.at;
        let found = self.eat(token)?;
        self.at = before;
        Ok(found)
    }

    pub fn require(&mut self, token: &str) -> Result<()> {
        if self.eat(token)? { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    pub fn name(&mut self, what: &str) -> Result<Name> {
        self.skip()?;
        let (start, text) = (self.at, identifier_at(self.rest()));
        if text.is_empty() {
            return Err(self.expected(what));
        }
        self.at += text.len();
        Ok(Name { text: text.to_owned(), span: self.span_from(start) })
    }

    pub fn expected(&mut self, what: &str) -> Fault {
        if let Err(fault) = self.skip() {
            return fault;
        }
        let (word, next) = (identifier_at(self.rest()), self.rest().chars().next());
        let found = match next {
            None => "the end of the file".to_owned(),
            Some('\n') => "the end of the line".to_owned(),
            _ if !word.is_empty() => format!("`{}`", shorten(word, 40)),
            Some(c) if c.is_ascii_graphic() => format!("`{c}`"),
            Some(c) => format!("the character U+{:04X}", u32::from(c)),
        };
        let span = self.span_at(self.at, word.len().max(next.map_or(0, char::len_utf8)));
        let fault = syntax_error(format!("expected {what}, found {found}"), span);
        match next {
            Some('\'' | '`' | '\u{2018}'..='\u{201f}') => {
                fault.help("strings take plain double quotes: \"...\"")
            }
            Some(';') => fault.help("put each attribute on a line of its own, with no `;`"),
            Some('$') => fault.help("`${...}` belongs inside a quoted string"),
            Some('\r') => fault.help("save the file with LF or CRLF line ends"),
            Some(c) if !c.is_ascii() && word.is_empty() => {
                fault.help("delete it, or retype it as plain ASCII")
            }
            _ => fault,
        }
    }

    pub fn unclosed(&self, what: &str, start: usize, closer: &str) -> Fault {
        syntax_error(format!("this {what} is never closed"), self.span_at(start, 1))
            .help(format!("add `{closer}`"))
    }

    /// `opened` is where the `{` is, unless this is the whole file.
    fn body(&mut self, opened: Option<usize>) -> Result<Body> {
        let (mut body, mut seen) = (Body::default(), HashSet::new());
        loop {
            self.skip_lines()?;
            match opened {
                None if self.rest().is_empty() => return Ok(body),
                None if self.sees("}")? => {
                    return Err(self
                        .expected("a block")
                        .help("remove this `}`, or add the `{` that it closes"));
                }
                Some(start) if self.rest().is_empty() => return Err(self.unclosed("block", start, "}")),
                Some(_) if self.eat("}")? => return Ok(body),
                _ => {}
            }
            let name = self.item_name()?;
            if self.eat("=")? {
                if !seen.insert(name.text.clone()) {
                    let fault = Fault::new(format!("`{}` is set twice", name.text));
                    return Err(fault.at(name.span).help("remove one of them"));
                }
                body.attributes.push(Attribute { name, value: self.expression()? });
            } else {
                body.blocks.push(self.block(name)?);
            }
            self.end_of_item()?;
        }
    }

    fn item_name(&mut self) -> Result<Name> {
        const AS_MAP: &str = "a name in a block cannot be quoted or hold a dot; for such keys write a map, \
                              as in `meta = { \"a.b\" = \"c\" }`";
        let quoted = self.sees("\"")?;
        let name = self
            .name("an attribute or a block")
            .map_err(|fault| if quoted { fault.help(AS_MAP) } else { fault })?;
        if self.sees(".")? { Err(self.expected("`=`").help(AS_MAP)) } else { Ok(name) }
    }

    fn end_of_item(&mut self) -> Result<()> {
        self.skip()?;
        if self.rest().is_empty() || self.eat("\n")? {
            return Ok(());
        }
        Err(self.expected("the end of the line").help(match self.rest().as_bytes() {
            [b',', ..] => "remove the comma: a line break separates attributes",
            [b'}', ..] => "put this `}` on a line of its own",
            _ => "put each attribute on a line of its own, and text in double quotes",
        }))
    }

    fn block(&mut self, name: Name) -> Result<Block> {
        self.count_values(1)?;
        let mut labels = Vec::new();
        while !self.eat("{")? {
            labels.push(if self.sees("\"")? {
                self.label()?
            } else {
                let help = format!(
                    "write `{0} = value` for an attribute, or `{0} {{` on one line for a block",
                    name.text
                );
                self.name("`=` or `{`").map_err(|fault| fault.help(help))?
            });
        }
        let opened = self.at - 1;
        // In a driver's `config`, each label becomes a level of its own.
        let extra = labels.len().saturating_sub(1);
        self.depth += extra;
        let body = self.nested(false, |parser| {
            if parser.sees("\n")? { parser.body(Some(opened)) } else { parser.one_line_body() }
        })?;
        self.depth -= extra;
        Ok(Block { name, labels, body })
    }

    /// A block that starts on the line of its `{` ends there too, and holds one attribute at most.
    fn one_line_body(&mut self) -> Result<Body> {
        let help = |fault: Fault| {
            fault.help("a block on one line holds one attribute; start a new line after its `{`")
        };
        let mut body = Body::default();
        if !self.sees("}")? {
            let name = self.item_name()?;
            self.require("=").map_err(help)?;
            body.attributes.push(Attribute { name, value: self.expression()? });
        }
        self.require("}").map_err(help)?;
        Ok(body)
    }

    fn label(&mut self) -> Result<Name> {
        self.skip()?;
        let start = self.at;
        match self.quoted()? {
            ExprKind::Literal(Value::String(text)) => {
                Ok(Name { text: text.to_string(), span: self.span_from(start) })
            }
            _ => Err(syntax_error("a block's label cannot hold `${...}`", self.span_from(start))
                .help("use a `dynamic` block with `labels`; for a job, set `id` and `name`")),
        }
    }
}
