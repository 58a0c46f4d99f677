//! Go's template language, from text to a tree.

mod literal;
mod parser;

use std::collections::HashMap;

pub use self::literal::integer;
pub use self::parser::parse;
use crate::value::Value;

#[derive(Default)]
pub struct Parsed<'a> {
    pub main: Vec<Node<'a>>,
    pub defined: HashMap<Vec<u8>, Vec<Node<'a>>>,
}

pub enum Node<'a> {
    Text(&'a str),
    Print(Pipeline<'a>),
    /// An `if` or a `with`, and each `else if` or `else with` that follows it.
    Choice {
        branches: Vec<(Pipeline<'a>, Vec<Node<'a>>)>,
        otherwise: Vec<Node<'a>>,
        sets_dot: bool,
    },
    Range {
        over: Pipeline<'a>,
        body: Vec<Node<'a>>,
        otherwise: Vec<Node<'a>>,
    },
    Template {
        name: Vec<u8>,
        data: Option<Pipeline<'a>>,
        offset: usize,
    },
    Break,
    Continue,
}

pub struct Pipeline<'a> {
    pub offset: usize,
    pub variables: Vec<&'a str>,
    /// The variables exist already.
    pub is_assignment: bool,
    /// Each command is its first word and the arguments.
    pub commands: Vec<(Operand<'a>, Vec<Operand<'a>>)>,
}

pub enum Operand<'a> {
    Dot,
    Literal(Value),
    Variable(&'a str),
    Function(&'a str),
    Pipeline(Box<Pipeline<'a>>),
    Fields(Box<Self>, Vec<&'a str>),
}
