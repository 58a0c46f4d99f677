//! Parses a template, and mends two differences between the library and Go.
//!
//! Go refuses an unknown function even where it is never called. And Nomad's variables have methods,
//! which the library lacks, so a field with such a name becomes a call of [`MEMBER`].

use gotmpl::parse::{CommandNode, Expr, ListNode, Node, Parser, PipeNode};
use gotmpl::{FuncMap, Result};

use crate::Request;
use crate::functions::{MEMBER, fail};

/// No template can write this name.
pub const MAIN: &str = "\0main";

const METHODS: [&str; 4] = ["Keys", "Tuples", "Value", "Values"];
#[rustfmt::skip]
const BUILT_IN: [&str; 19] = [
    "and", "call", "eq", "ge", "gt", "html", "index", "js", "le", "len", "lt", "ne", "not", "or", "print", "printf",
    "println", "slice", "urlquery",
];

/// The template itself and those that it defines, each with its name.
pub fn read(request: &Request, functions: &FuncMap) -> Result<Vec<(String, ListNode)>> {
    let (left, right) = request.delimiters.as_ref().map_or(("{{", "}}"), |(left, right)| (left, right));
    let (main, defined) = Parser::new(&request.text, left, right)?.parse()?;
    let defined = defined.into_iter().map(|define| (define.name.to_string(), define.body));
    let mut trees: Vec<_> = defined.chain([(MAIN.to_owned(), main)]).collect();
    trees.iter_mut().try_for_each(|(_, tree)| list(tree, functions))?;
    Ok(trees)
}

fn list(nodes: &mut ListNode, functions: &FuncMap) -> Result<()> {
    nodes.nodes.iter_mut().try_for_each(|node| match node {
        Node::List(inner) => list(inner, functions),
        Node::Action(action) => pipe(&mut action.pipe, functions),
        Node::If(branch) | Node::Range(branch) | Node::With(branch) => {
            pipe(&mut branch.pipe, functions)?;
            [&mut branch.body]
                .into_iter()
                .chain(&mut branch.else_body)
                .try_for_each(|body| list(body, functions))
        }
        Node::Template(call) => call.pipe.iter_mut().try_for_each(|data| pipe(data, functions)),
        Node::Text(_) | Node::Define(_) | Node::Break(_) | Node::Continue(_) => Ok(()),
    })
}

fn pipe(pipeline: &mut PipeNode, functions: &FuncMap) -> Result<()> {
    pipeline
        .commands
        .iter_mut()
        .flat_map(|command| &mut command.args)
        .try_for_each(|arg| expression(arg, functions))
}

fn expression(expr: &mut Expr, functions: &FuncMap) -> Result<()> {
    let pos = expr.pos();
    let fields = match expr {
        Expr::Identifier(_, name)
            if !BUILT_IN.contains(&name.as_str()) && !functions.contains_key(name.as_str()) =>
        {
            return fail(format!("`{name}` on line {} is not a function that Taskward has", pos.line));
        }
        Expr::Pipe(_, inner) => return pipe(inner, functions),
        Expr::Chain(_, inner, fields) => expression(inner, functions).map(|()| fields)?,
        Expr::Field(_, fields) | Expr::Variable(_, _, fields) => fields,
        _ => return Ok(()),
    };
    let Some(method) = fields.pop_if(|last| METHODS.contains(&last.as_str())) else { return Ok(()) };
    let receiver = match &*expr {
        Expr::Field(_, fields) if fields.is_empty() => Expr::Dot(pos),
        other => other.clone(),
    };
    let args =
        vec![Expr::Identifier(pos, MEMBER.into()), Expr::String(pos, method.as_str().into()), receiver];
    let commands = vec![CommandNode { pos, args }];
    *expr = Expr::Pipe(pos, PipeNode { pos, decl: Vec::new(), commands, is_assign: false });
    Ok(())
}
