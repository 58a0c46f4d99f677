//! Findings about a source, and how they are printed.

use annotate_snippets::{AnnotationKind, Group, Renderer, Snippet};

/// A text that a finding can point into.
pub(crate) trait Excerpts {
    fn name(&self) -> &str;
    /// The number and text of the line where a span starts, and the span's part of that line.
    fn line_at(&self, span: Span) -> (usize, &str, std::ops::Range<usize>);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Error,
    Warning,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A job file or variable file could not be read.
    Io,
    /// The input is over one of the stated limits.
    Limit,
    /// The text is not HCL or JSON.
    Syntax,
    /// The text is well formed, but is not a job.
    Invalid,
}

/// Why a job was refused. Displays as a whole diagnostic, with file, line and source.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{rendered}")]
pub struct Error {
    kind: ErrorKind,
    rendered: String,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// A range of bytes in a source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn to(self, other: Span) -> Span {
        Span { start: self.start, end: other.end }
    }
}

/// A finding that is not yet tied to its source text. Boxed to keep the stack frames of recursive code small.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Fault(Box<Finding>);

#[derive(Clone, Debug, PartialEq)]
struct Finding {
    kind: ErrorKind,
    message: String,
    span: Option<Span>,
    help: Option<String>,
}

pub(crate) type Result<T, E = Fault> = std::result::Result<T, E>;

/// Returns a `Fault` with a formatted message.
macro_rules! fail {
    ($($format:tt)*) => {
        return Err($crate::diagnostic::Fault::new(format!($($format)*)))
    };
}
pub(crate) use fail;

impl Fault {
    pub fn new(message: impl Into<String>) -> Fault {
        Fault(Box::new(Finding { kind: ErrorKind::Invalid, message: message.into(), span: None, help: None }))
    }

    pub fn kind(mut self, kind: ErrorKind) -> Fault {
        self.0.kind = kind;
        self
    }

    /// Sets the fault's location, unless a more precise one is already set.
    pub fn at(mut self, span: Span) -> Fault {
        self.0.span.get_or_insert(span);
        self
    }

    /// Suggests a fix, unless something more precise already has.
    pub fn help(mut self, help: impl Into<String>) -> Fault {
        self.0.help.get_or_insert_with(|| help.into());
        self
    }

    /// Suggests the known name that is nearest to a misspelt one, or else lists them.
    pub fn suggest<'a>(self, name: &str, known: impl IntoIterator<Item = &'a str>) -> Fault {
        let mut known: Vec<&str> = known.into_iter().collect();
        known.sort_unstable();
        known.dedup();
        match nearest(name, &known) {
            Some(best) => self.help(format!("did you mean `{best}`?")),
            None if (1..=40).contains(&known.len()) => {
                self.help(format!("expected one of: {}", known.join(", ")))
            }
            None => self,
        }
    }

    /// Says what was being done, ahead of the message.
    pub fn context(mut self, context: impl std::fmt::Display) -> Fault {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    pub fn is_limit(&self) -> bool {
        self.0.kind == ErrorKind::Limit
    }

    pub fn into_message(self) -> String {
        self.0.message
    }

    pub fn into_error(self, source: Option<&dyn Excerpts>) -> Error {
        Error { kind: self.0.kind, rendered: self.render(Level::Error, source) }
    }

    pub fn render(&self, level: Level, source: Option<&dyn Excerpts>) -> String {
        let level = match level {
            Level::Error => annotate_snippets::Level::ERROR,
            Level::Warning => annotate_snippets::Level::WARNING,
        };
        let mut group = Group::with_title(level.primary_title(shorten(&self.0.message, 1000)));
        if let (Some(source), Some(span)) = (source, self.0.span) {
            let (number, line, marked) = source.line_at(span);
            let snippet = Snippet::source(line).line_start(number).path(source.name());
            group = group.element(snippet.annotation(AnnotationKind::Primary.span(marked)));
        } else if let Some(source) = source {
            group = group.element(annotate_snippets::Origin::path(source.name()));
        }
        if let Some(help) = &self.0.help {
            group = group.element(annotate_snippets::Level::HELP.message(shorten(help, 1000)));
        }
        Renderer::plain().render(&[group])
    }
}

pub(crate) trait At {
    fn at(self, span: Span) -> Self;
}

impl<T> At for Result<T> {
    fn at(self, span: Span) -> Self {
        self.map_err(|fault| fault.at(span))
    }
}

/// A list of warnings, without duplicates and limited in length.
#[derive(Default)]
pub(crate) struct Warnings(Vec<Fault>);

impl Warnings {
    pub const MAX: usize = 50;

    pub fn push(&mut self, warning: Fault) {
        if self.0.len() < Self::MAX && !self.0.contains(&warning) {
            self.0.push(warning);
        } else if self.0.len() == Self::MAX {
            self.0.push(Fault::new(format!("only the first {} warnings are shown", Self::MAX)));
        }
    }

    pub fn render(&self, source: &dyn Excerpts) -> Vec<String> {
        self.0.iter().map(|warning| warning.render(Level::Warning, Some(source))).collect()
    }
}

fn nearest<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    // Edit distance is quadratic, and `try` can ask for it in a loop.
    if name.len() > 64 || known.len() > 500 {
        return None;
    }
    let name = name.to_lowercase();
    let close = known.iter().filter(|candidate| candidate.len().abs_diff(name.len()) <= 4);
    let scored = close.map(|candidate| (strsim::osa_distance(&name, &candidate.to_lowercase()), *candidate));
    scored.min().filter(|(distance, _)| *distance <= (name.len() / 3).max(1)).map(|(_, best)| best)
}

/// The start of a text from a job, safe to print on a terminal.
pub(crate) fn shorten(text: &str, limit: usize) -> String {
    let printable = |c: char| if c.is_control() && c != '\n' { '\u{fffd}' } else { c };
    let mut chars = text.chars();
    let mut short: String = chars.by_ref().take(limit).map(printable).collect();
    if chars.next().is_some() {
        short.push_str("...");
    }
    short
}
