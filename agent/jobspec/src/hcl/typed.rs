//! HCL's literals and conversions, for the schemas of driver plugins, which are written in their terms.

use super::eval::{Evaluator, Mode};
use super::type_expr;
use crate::diagnostic::{Fault, Result};
use crate::syntax::parse_expression;
use crate::value::{Type, Value};

/// The value of an expression that refers to nothing.
pub fn evaluate_literal(text: &str) -> Result<serde_json::Value, String> {
    let mut evaluator = Evaluator::new(None);
    evaluator.mode = Mode::Validation;
    parse_expression(text)
        .and_then(|expression| evaluator.eval(&expression, None)?.to_json())
        .map_err(Fault::into_message)
}

/// Converts a value to a type such as `list(string)`.
pub fn convert(value: &serde_json::Value, written_type: &str) -> Result<serde_json::Value, String> {
    let converted = || {
        let (value, to) = (from_json(value)?, type_expr::constraint(&parse_expression(written_type)?)?);
        match (&value, &to) {
            // A block that is written once is a list of one, in JSON and in HCL 1.
            (Value::Dict(_), Type::List(_)) => Value::tuple(vec![value]).convert(&to),
            (Value::Seq(seq), Type::Map(_) | Type::Object(_)) if seq.items.len() == 1 => {
                seq.items[0].convert(&to)
            }
            _ => value.convert(&to),
        }
    };
    converted().and_then(|value| value.to_json()).map_err(Fault::into_message)
}

fn from_json(json: &serde_json::Value) -> Result<Value> {
    use serde_json::Value as Json;
    Ok(match json {
        Json::Null => Value::Null(Type::Any),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => Value::from(number.to_string()).to_number()?.into(),
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => Value::tuple(items.iter().map(from_json).collect::<Result<_>>()?),
        Json::Object(members) => Value::object(
            members
                .iter()
                .map(|(key, it)| Ok((key.as_str().into(), from_json(it)?)))
                .collect::<Result<_>>()?,
        ),
    })
}
