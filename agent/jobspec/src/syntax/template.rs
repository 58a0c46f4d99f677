//! Parsing quoted strings and heredocs, with their interpolations and directives.

use super::parser::{Parser, identifier_at, syntax_error};
use super::{Expr, ExprKind, Loop, Part};
use crate::diagnostic::{Result, Span};

/// A template before its directives are paired. No text goes past the end of a line, because `~`
/// and `<<-` both work a line at a time.
enum Piece {
    Text(String),
    Value(Expr),
    If(Expr),
    For(Loop),
    Keyword(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
enum Style<'a> {
    Quoted,
    Heredoc(&'a str),
    /// The whole text, as in a string of HCL's JSON syntax.
    Bare,
}

impl<'a> Parser<'a> {
    pub fn quoted(&mut self) -> Result<ExprKind> {
        let start = self.at;
        self.at += 1;
        assemble(self.pieces(Style::Quoted, start)?)
    }

    pub fn bare_template(&mut self) -> Result<ExprKind> {
        assemble(self.pieces(Style::Bare, 0)?)
    }

    pub fn heredoc(&mut self) -> Result<ExprKind> {
        let start = self.at;
        let indented = self.rest().starts_with("<<-");
        self.at += if indented { 3 } else { 2 };
        let marker = identifier_at(self.rest());
        self.at += marker.len();
        if marker.is_empty() || !self.rest().starts_with('\n') {
            return Err(syntax_error("malformed start of a heredoc", self.span_from(start))
                .help("write `<<EOT` or `<<-EOT`, with nothing after it on the line, not even a space"));
        }
        self.at += 1;
        let mut pieces = self.pieces(Style::Heredoc(marker), start)?;
        if indented {
            dedent(&mut pieces);
        }
        assemble(pieces)
    }

    fn pieces(&mut self, style: Style<'a>, start: usize) -> Result<Vec<(Piece, Span)>> {
        let (mut pieces, mut strip_next, mut line_start) = (Vec::new(), false, true);
        let outer_depth = self.depth;
        while !self.template_ends(style, start, line_start)? {
            let from = self.at;
            if !self.at_sequence() {
                let text = self.literal(style)?;
                line_start = text.ends_with('\n');
                let text = if std::mem::take(&mut strip_next) { text.trim_start().to_owned() } else { text };
                pieces.push((Piece::Text(text), self.span_from(from)));
                continue;
            }
            let directive = self.rest().starts_with('%');
            self.at += 2;
            if self.rest().starts_with('~') {
                self.at += 1;
                if let Some((Piece::Text(text), _)) = pieces.last_mut() {
                    text.truncate(text.trim_end().len());
                }
            }
            let (piece, strip) = self.nested(true, |parser| parser.sequence(directive))?;
            // A directive's body nests in the tree, though it is parsed in this loop.
            match piece {
                Piece::If(_) | Piece::For(_) => self.depth += 1,
                Piece::Keyword("endif" | "endfor") if self.depth > outer_depth => self.depth -= 1,
                _ => {}
            }
            pieces.push((piece, self.span_from(from)));
            (strip_next, line_start) = (strip, false);
        }
        self.depth = outer_depth;
        Ok(pieces)
    }

    fn at_sequence(&self) -> bool {
        matches!(self.rest().as_bytes(), [b'$' | b'%', b'{', ..])
    }

    /// Consumes the end of the template if it is here.
    fn template_ends(&mut self, style: Style, start: usize, line_start: bool) -> Result<bool> {
        let rest = self.rest();
        let length = match style {
            Style::Bare => rest.is_empty().then_some(0),
            Style::Quoted if rest.is_empty() || rest.starts_with('\n') => {
                let help = "add the closing `\"`; for several lines use a heredoc (`<<EOT`)";
                return Err(syntax_error("this string is never closed", self.span_from(start)).help(help));
            }
            Style::Quoted => rest.starts_with('"').then_some(1),
            Style::Heredoc(marker) if rest.is_empty() => {
                let fault = syntax_error("this heredoc is never closed", self.span_from(start));
                return Err(fault.help(format!("end it with `{marker}` on a line of its own")));
            }
            Style::Heredoc(marker) if line_start => {
                rest.split('\n').next().filter(|line| line.trim() == marker).map(str::len)
            }
            Style::Heredoc(_) => None,
        };
        self.at += length.unwrap_or(0);
        Ok(length.is_some())
    }

    /// Text up to the next sequence, the closing quote or the end of the line.
    fn literal(&mut self, style: Style) -> Result<String> {
        let mut text = String::new();
        while let Some(c) = self.rest().chars().next() {
            match (c, style) {
                ('$' | '%', _) if self.at_sequence() => break,
                ('$' | '%', _) if self.rest().starts_with("$${") || self.rest().starts_with("%%{") => {
                    text.extend([c, '{']);
                    self.at += 3;
                }
                ('"' | '\n', Style::Quoted) => break,
                ('\\', Style::Quoted) => text.push(self.escape()?),
                _ => {
                    text.push(c);
                    self.at += c.len_utf8();
                    if c == '\n' {
                        break;
                    }
                }
            }
        }
        Ok(text)
    }

    fn escape(&mut self) -> Result<char> {
        let rest = self.rest();
        let code_point = |length: usize| {
            let digits =
                rest.get(2..length).filter(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
            Some((char::from_u32(u32::from_str_radix(digits, 16).ok()?)?, length))
        };
        let escaped = match rest.as_bytes().get(1) {
            Some(b'n') => Some(('\n', 2)),
            Some(b'r') => Some(('\r', 2)),
            Some(b't') => Some(('\t', 2)),
            Some(b'"') => Some(('"', 2)),
            Some(b'\\') => Some(('\\', 2)),
            Some(b'u') => code_point(6),
            Some(b'U') => code_point(10),
            _ => None,
        };
        let (c, length) = escaped.ok_or_else(|| {
            syntax_error("unknown escape sequence", self.span_at(self.at, 2))
                .help(r#"write `\\` for a backslash and `$${` for `${`; the escapes are \n \r \t \" \uNNNN"#)
        })?;
        self.at += length;
        Ok(c)
    }

    /// The inside of `${...}` or `%{...}`, and whether it ends with `~`.
    fn sequence(&mut self, directive: bool) -> Result<(Piece, bool)> {
        let help = if directive {
            "if this `%{` is not meant for HCL, write `%%{`"
        } else {
            "if this `${` is for a shell or another program, write `$${`"
        };
        let piece = if directive { self.directive() } else { self.expression().map(Piece::Value) };
        let piece = piece.map_err(|fault| if fault.is_limit() { fault } else { fault.help(help) })?;
        let strip = self.eat("~}")?;
        if !strip {
            self.require("}").map_err(|fault| fault.help(help))?;
        }
        Ok((piece, strip))
    }

    fn directive(&mut self) -> Result<Piece> {
        if self.eat("if")? {
            return self.expression().map(Piece::If);
        }
        if self.eat("for")? {
            return self.loop_header().map(Piece::For);
        }
        for keyword in ["else", "endif", "endfor"] {
            if self.eat(keyword)? {
                return Ok(Piece::Keyword(keyword));
            }
        }
        Err(self.expected("`if`, `else`, `endif`, `for` or `endfor`"))
    }
}

/// Removes the indentation that all lines share. Blank lines neither count nor change.
fn dedent(pieces: &mut [(Piece, Span)]) {
    let (mut indented, mut shared, mut line_start) = (Vec::new(), usize::MAX, true);
    for (piece, _) in pieces {
        let ends_line = matches!(piece, Piece::Text(text) if text.ends_with('\n'));
        match piece {
            _ if !line_start => {}
            Piece::Text(text) if ends_line && text.trim().is_empty() => {}
            Piece::Text(text) => {
                shared = shared.min(text.chars().take_while(|c| c.is_whitespace()).count());
                indented.push(text);
            }
            _ => shared = 0,
        }
        line_start = ends_line;
    }
    for text in indented {
        text.drain(..text.chars().take(shared).map(char::len_utf8).sum::<usize>());
    }
}

fn assemble(pieces: Vec<(Piece, Span)>) -> Result<ExprKind> {
    let mut pieces = pieces.into_iter();
    let (mut parts, stray) = parts_until_keyword(&mut pieces)?;
    if let Some((keyword, span)) = stray {
        return Err(syntax_error(format!("this `{keyword}` has no `if` or `for` before it"), span));
    }
    Ok(match (parts.pop(), parts.is_empty()) {
        (None, _) => ExprKind::Literal("".into()),
        (Some(Part::Text(text)), true) => ExprKind::Literal(text.into()),
        (Some(Part::Value(value)), true) => ExprKind::Wrapped(Box::new(value)),
        (Some(last), _) => {
            parts.push(last);
            ExprKind::Template(parts)
        }
    })
}

type Pieces = std::vec::IntoIter<(Piece, Span)>;
type Keyword = Option<(&'static str, Span)>;

fn parts_until_keyword(pieces: &mut Pieces) -> Result<(Vec<Part>, Keyword)> {
    let mut parts = Vec::new();
    while let Some((piece, span)) = pieces.next() {
        let closed_by =
            |found: Keyword, wanted: &str| match found {
                Some((keyword, _)) if keyword == wanted => Ok(()),
                _ => Err(syntax_error("this directive is never closed", span)
                    .help(format!("add `%{{ {wanted} }}`"))),
            };
        match (piece, parts.last_mut()) {
            (Piece::Keyword(keyword), _) => return Ok((parts, Some((keyword, span)))),
            (Piece::Text(more), Some(Part::Text(text))) => text.push_str(&more),
            (Piece::Text(text), _) => parts.push(Part::Text(text)),
            (Piece::Value(value), _) => parts.push(Part::Value(value)),
            (Piece::If(condition), _) => {
                let (yes, end) = parts_until_keyword(pieces)?;
                let (no, end) = if let Some(("else", _)) = end {
                    parts_until_keyword(pieces)?
                } else {
                    (Vec::new(), end)
                };
                closed_by(end, "endif")?;
                parts.push(Part::If(condition, yes, no));
            }
            (Piece::For(over), _) => {
                let (body, end) = parts_until_keyword(pieces)?;
                closed_by(end, "endfor")?;
                parts.push(Part::For(over, body));
            }
        }
    }
    Ok((parts, None))
}
