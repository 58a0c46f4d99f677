//! Types as they are written: `list(string)`, `object({ port = number })`.

use std::rc::Rc;

use crate::diagnostic::{Fault, Result};
use crate::syntax::{Expr, ExprKind};
use crate::value::{Type, Value};

/// A variable's type, in which Nomad allows neither `any` nor `optional`.
pub(super) fn exact(expr: &Expr) -> Result<Type> {
    read(expr, false)
}

/// The second argument of `convert`. Nomad accepts `optional` here, and still requires the attribute.
pub(super) fn constraint(expr: &Expr) -> Result<Type> {
    read(expr, true)
}

fn read(expr: &Expr, loose: bool) -> Result<Type> {
    let invalid = |help: &str| Err(Fault::new("this is not a valid type").at(expr.span).help(help));
    match expr.keyword() {
        Some("string") => return Ok(Type::String),
        Some("number") => return Ok(Type::Number),
        Some("bool") => return Ok(Type::Bool),
        Some("any") if loose => return Ok(Type::Any),
        Some("any") => {
            return invalid("a variable needs an exact type; leave `type` out to take the default's");
        }
        Some(name @ ("list" | "set" | "map")) => {
            return invalid(&format!("say what it holds: `{name}(string)`"));
        }
        _ => {}
    }
    match constructor(expr).map(|(name, argument)| (name, argument, &argument.kind)) {
        Some(("list", element, _)) => Ok(Type::List(Rc::new(read(element, loose)?))),
        Some(("set", element, _)) => Ok(Type::Set(Rc::new(read(element, loose)?))),
        Some(("map", element, _)) => Ok(Type::Map(Rc::new(read(element, loose)?))),
        Some(("tuple", _, ExprKind::Tuple(items))) => {
            items.iter().map(|item| read(item, loose)).collect::<Result<_>>().map(Type::Tuple)
        }
        Some(("object", _, ExprKind::Object(fields))) => {
            let field = |(key, value): &(Expr, Expr)| match (&key.kind, constructor(value)) {
                (ExprKind::Literal(Value::String(name)), Some(("optional", inner))) if loose => {
                    Ok((name.clone(), read(inner, loose)?))
                }
                (ExprKind::Literal(Value::String(name)), _) => Ok((name.clone(), read(value, loose)?)),
                _ => Err(Fault::new("expected the name of an attribute").at(key.span)),
            };
            Ok(Type::Object(Rc::new(fields.iter().map(field).collect::<Result<_>>()?)))
        }
        _ => invalid(
            "write, with no quotes: string, number, bool, list(T), set(T), map(T), tuple([T]) or object({ a = T })",
        ),
    }
}

fn constructor(expr: &Expr) -> Option<(&str, &Expr)> {
    match &expr.kind {
        ExprKind::Call(call) if call.arguments.len() == 1 => Some((&call.name.text, call.arguments.first()?)),
        _ => None,
    }
}
