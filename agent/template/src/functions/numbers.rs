//! consul-template's arithmetic. The last argument is the left operand, as suits a pipeline.

use super::Table;
use super::builtin::whole_number;
use crate::arguments::Rest;
use crate::fault::{Fault, Result};
use crate::value::{Value, typed_list};

const MAX_LOOP: i128 = 1_000_000;

type Whole = fn(i128, i128) -> Option<i128>;
type Real = fn(f64, f64) -> f64;

pub(super) fn add(table: &mut Table) {
    let operations: [(&str, Whole, Option<Real>); 5] = [
        ("add", i128::checked_add, Some(|a, b| a + b)),
        ("subtract", i128::checked_sub, Some(|a, b| a - b)),
        ("multiply", |a, b| Some(a.wrapping_mul(b)), Some(|a, b| a * b)),
        ("divide", i128::checked_div, Some(|a, b| a / b)),
        ("modulo", i128::checked_rem, None),
    ];
    for (name, on_whole, on_real) in operations {
        table.add(name, move |right: Value, left: Value| {
            match whole_number(&left).zip(whole_number(&right)) {
                Some((a, b)) => {
                    // The result wraps around, as it does in Go.
                    let result = on_whole(a, b).ok_or("divides by zero")?;
                    let is_unsigned = matches!((left, right), (Value::Uint(_), Value::Uint(_)));
                    Ok(if is_unsigned { Value::Uint(result as u64) } else { Value::Int(result as i64) })
                }
                None => Result::Ok(Value::Float(on_real.ok_or("takes whole numbers")?(
                    real(&left)?,
                    real(&right)?,
                ))),
            }
        });
    }
    table.add("minimum", |right: Value, left: Value| {
        Result::Ok(if real(&left)? < real(&right)? { left } else { right })
    });
    table.add("maximum", |right: Value, left: Value| {
        Result::Ok(if real(&left)? > real(&right)? { left } else { right })
    });
    table.add("loop", |Rest(bounds): Rest<Value>| {
        let bound = |value: &Value| match value {
            Value::Text(digits) => parse::<i64>(&digits.to_string()).map(i128::from),
            _ => whole_number(value).ok_or_else(|| Fault::wrong_type("whole numbers", value)),
        };
        match &bounds[..] {
            [to] => sequence("[]int64", 0, bound(to)?, 1),
            [from, to] => sequence("[]int64", bound(from)?, bound(to)?, 1),
            _ => Err("takes one number or two".into()),
        }
    });
    table.add("parseInt", |s: String| parse::<i64>(&s));
    table.add("parseUint", |s: String| parse::<u64>(&s));
    table.add("parseFloat", |s: String| parse::<f64>(&s));
    table.add("parseBool", |s: String| match &*s {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "" | "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err(Fault::from("was given what is neither true nor false")),
    });
}

/// The numbers from `from` up or down to just before `to`.
pub(super) fn sequence(type_name: &'static str, from: i128, to: i128, step: i128) -> Result {
    let count = (to - from + step - step.signum()).checked_div(step).unwrap_or(0);
    if count > MAX_LOOP {
        return Err("goes no further than 1,000,000".into());
    }
    Ok(typed_list(type_name, (0..count).map(|turn| Value::Int((from + turn * step) as i64))))
}

fn parse<T: std::str::FromStr + Default>(text: &str) -> Result<T> {
    if text.is_empty() {
        Ok(T::default())
    } else {
        text.parse().map_err(|_| "was given what is not such a number".into())
    }
}

fn real(value: &Value) -> Result<f64> {
    match value {
        Value::Float(number) => Ok(*number),
        _ => whole_number(value)
            .map(|number| number as f64)
            .ok_or_else(|| Fault::wrong_type("numbers, such as `parseInt` gives", value)),
    }
}
