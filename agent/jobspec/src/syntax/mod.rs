//! HCL's syntax: text to a tree with spans.
//!
//! The parser is our own because it counts depth as it descends, keeps a number's digits, and keeps
//! the exact text of a runtime reference. Chains of operators and of steps are flat in the tree, so
//! nothing that walks it recurses deeper than `MAX_DEPTH`.

mod expression;
pub(crate) mod json;
mod parser;
mod template;

pub(crate) use parser::{is_identifier, parse_body, parse_expression};

use crate::diagnostic::Span;
use crate::value::Value;

#[derive(Default)]
pub(crate) struct Body {
    pub attributes: Vec<Attribute>,
    pub blocks: Vec<Block>,
}

#[derive(Clone)]
pub(crate) struct Name {
    pub text: String,
    pub span: Span,
}

pub(crate) struct Attribute {
    pub name: Name,
    pub value: Expr,
}

pub(crate) struct Block {
    pub name: Name,
    pub labels: Vec<Name>,
    pub body: Body,
}

pub(crate) struct Expr {
    pub kind: ExprKind,
    pub span: Span,
}

pub(crate) enum ExprKind {
    Literal(Value),
    Template(Vec<Part>),
    /// In parentheses, or alone in `"${...}"`. The value is the inner one, whatever its type.
    Wrapped(Box<Expr>),
    Reference(Box<Reference>),
    Traverse(Box<Expr>, Vec<Step>),
    Call(Box<Call>),
    Tuple(Vec<Expr>),
    Object(Vec<(Expr, Expr)>),
    For(Box<For>),
    Not(Box<Expr>),
    Negate(Box<Expr>),
    /// Applied from left to right.
    Binary(Box<Expr>, Vec<(Operator, Expr)>),
    Conditional(Box<[Expr; 3]>),
}

/// A name and the steps after it, such as `var.ports[0]`.
pub(crate) struct Reference {
    pub root: String,
    pub steps: Vec<Step>,
    /// How many of the steps are constant.
    pub constant: usize,
    /// What the name and its constant steps become if nothing defines the name: text for the
    /// client to interpolate.
    pub runtime: String,
    /// Whether `runtime` has more in it than was written.
    pub garbled: bool,
}

pub(crate) enum Step {
    Attribute(Name),
    Index(Expr),
    /// Applies its steps to each item.
    Splat(Vec<Step>),
}

pub(crate) struct Call {
    pub name: Name,
    pub arguments: Vec<Expr>,
    /// The last argument is followed by `...`.
    pub spread: bool,
}

/// `for key, value in collection`
pub(crate) struct Loop {
    pub key: Option<String>,
    pub value: String,
    pub collection: Expr,
}

pub(crate) struct For {
    pub over: Loop,
    /// Present when the result is an object.
    pub key: Option<Expr>,
    pub value: Expr,
    /// The value is followed by `...`.
    pub grouped: bool,
    pub condition: Option<Expr>,
}

pub(crate) enum Part {
    Text(String),
    Value(Expr),
    If(Expr, Vec<Part>, Vec<Part>),
    For(Loop, Vec<Part>),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operator {
    Or,
    And,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Body {
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.name.text == name)
    }
}

impl Block {
    /// The name and the labels.
    pub fn header(&self) -> Span {
        self.labels.last().map_or(self.name.span, |label| self.name.span.to(label.span))
    }
}

impl Expr {
    /// The name, if the expression is only that.
    pub fn keyword(&self) -> Option<&str> {
        match &self.kind {
            ExprKind::Reference(reference) if reference.steps.is_empty() => Some(&reference.root),
            _ => None,
        }
    }
}
