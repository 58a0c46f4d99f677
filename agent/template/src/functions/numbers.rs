//! Arithmetic. The last argument is the left operand, as suits a pipeline.

use gotmpl::Value;

use super::{Answer, Table};
use crate::value::list;

const MAX_LOOP: i64 = 1_000_000;

type Whole = fn(i64, i64) -> Option<i64>;
type Real = fn(f64, f64) -> f64;

pub(super) fn add(table: &mut Table) {
    let operations: [(&str, Whole, Real); 6] = [
        ("add", |a, b| Some(a.wrapping_add(b)), |a, b| a + b),
        ("subtract", |a, b| Some(a.wrapping_sub(b)), |a, b| a - b),
        ("multiply", |a, b| Some(a.wrapping_mul(b)), |a, b| a * b),
        ("divide", i64::checked_div, |a, b| a / b),
        ("minimum", |a, b| Some(a.min(b)), f64::min),
        ("maximum", |a, b| Some(a.max(b)), f64::max),
    ];
    for (name, on_whole, on_real) in operations {
        table.values(name, move |[right, left]| match (whole(left), whole(right)) {
            (Ok(left), Ok(right)) => on_whole(left, right).map(Value::Int).ok_or("divides by zero"),
            _ => Ok(Value::Float(on_real(real(left)?, real(right)?))),
        });
    }
    table.values("modulo", |[right, left]| {
        whole(left)?.checked_rem(whole(right)?).map(Value::Int).ok_or("divides by zero")
    });
    table.variadic("loop", |args| {
        let bound = |arg: &Value| {
            arg.as_str().map_or_else(|| whole(arg), |text| text.parse().or(Err("takes whole numbers")))
        };
        let (from, to) = match args {
            [to] => (0, bound(to)?),
            [from, to] => (bound(from)?, bound(to)?),
            _ => return Err("takes one number or two"),
        };
        if to.saturating_sub(from) > MAX_LOOP {
            Err("goes no further than 1,000,000")
        } else {
            Ok(list((from..to).map(Value::Int)))
        }
    });

    table.texts("parseInt", |[text]| parse(text, Value::Int));
    table.texts("parseUint", |[text]| parse(text, Value::Uint));
    table.texts("parseFloat", |[text]| parse(text, Value::Float));
    table.texts("parseBool", |[text]| match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(Value::Bool(true)),
        "" | "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(Value::Bool(false)),
        _ => Err("was given what is neither true nor false"),
    });
}

fn parse<T: std::str::FromStr + Default>(text: &str, wrap: fn(T) -> Value) -> Answer {
    if text.is_empty() {
        Ok(wrap(T::default()))
    } else {
        text.parse().map(wrap).or(Err("was given what is not such a number"))
    }
}

fn whole(value: &Value) -> Result<i64, &'static str> {
    match value {
        Value::Int(number) => Ok(*number),
        Value::Uint(number) => Ok(number.cast_signed()),
        _ => Err("takes whole numbers; `parseInt` makes one of text"),
    }
}

fn real(value: &Value) -> Result<f64, &'static str> {
    if let Value::Float(number) = value { Ok(*number) } else { whole(value).map(|number| number as f64) }
}
