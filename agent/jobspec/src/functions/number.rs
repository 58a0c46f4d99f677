//! Numeric functions.

use num_bigint::BigInt;

use super::{Arguments, Function, MANY, function};
use crate::diagnostic::{Result, fail, shorten};
use crate::limits::exceeded;
use crate::value::{Number, Type, Value};

pub(super) const FUNCTIONS: &[Function] = &[
    function("abs", 1..=1, |a| a.number(0).map(|n| if n.is_negative() { n.negate() } else { n }.into())),
    function("ceil", 1..=1, |a| Ok(a.number(0)?.negate().floor()?.negate().into())),
    function("floor", 1..=1, |a| Ok(a.number(0)?.floor()?.into())),
    function("log", 2..=2, |a| float(a.number(0)?.to_f64().ln() / a.number(1)?.to_f64().ln())),
    function("max", 1..=MANY, |a| {
        Ok(a.all(Value::to_number)?.into_iter().max_by(Number::compare).map_or(Value::NULL, Value::from))
    }),
    function("min", 1..=MANY, |a| {
        Ok(a.all(Value::to_number)?.into_iter().min_by(Number::compare).map_or(Value::NULL, Value::from))
    }),
    function("parseint", 2..=2, parseint),
    function("pow", 2..=2, |a| float(a.number(0)?.to_f64().powf(a.number(1)?.to_f64()))),
    function("range", 1..=3, range),
    function("signum", 1..=1, |a| Ok(a.int(0)?.signum().into())),
];

fn float(result: f64) -> Result<Value> {
    Number::from_f64(result).map(Value::from)
}

fn parseint(arguments: &Arguments) -> Result<Value> {
    let (text, base) = (arguments.text(0)?, arguments.int(1)?);
    if !(2..=62).contains(&base) {
        fail!("the base must be from 2 to 62");
    }
    let digit = |c: char| {
        // Case matters only when there are more digits than one alphabet has.
        let capital = if base > 36 && c.is_ascii_uppercase() { 26 } else { 0 };
        c.to_digit(36).map(|value| value + capital).filter(|value| i64::from(*value) < base)
    };
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(&text);
    let digits: Option<Vec<u32>> = unsigned.chars().map(digit).collect();
    let Some(digits) = digits.filter(|digits| (1..=4000).contains(&digits.len())) else {
        fail!("{:?} is not a whole number in base {base}", shorten(&text, 60));
    };
    let magnitude = digits.into_iter().fold(BigInt::ZERO, |sum, digit| sum * base + digit);
    Ok(Number::from_int(if text.starts_with('-') { -magnitude } else { magnitude })?.into())
}

fn range(arguments: &Arguments) -> Result<Value> {
    // Nomad's limit.
    const LONGEST: usize = 1024;
    let zero = Number::from(0);
    let (mut next, end) = match arguments.values {
        [_] => (zero.clone(), arguments.number(0)?),
        _ => (arguments.number(0)?, arguments.number(1)?),
    };
    let step = match arguments.values {
        [_, _, _] => arguments.number(2)?,
        _ => Number::from(if end.compare(&next).is_lt() { -1 } else { 1 }),
    };
    let direction = step.compare(&zero);
    if direction.is_eq() || end.compare(&next) == direction.reverse() {
        fail!("the step does not lead from the start to the end");
    }
    let mut items = Vec::new();
    while end.compare(&next) == direction {
        if items.len() == LONGEST {
            return Err(exceeded(format!("more values than the limit of {LONGEST}")));
        }
        let after = next.add(&step)?;
        items.push(std::mem::replace(&mut next, after).into());
    }
    Ok(Value::list(Type::Number, items))
}
