//! Sprig's arithmetic, which takes whatever looks like a number, and 0 for anything else.

use super::Sprig;
use crate::arguments::Rest;
use crate::fault::{Fault, Result};
use crate::functions::numbers::sequence;
use crate::go::fmt;
use crate::syntax::integer;
use crate::value::Value;

type Join<T> = fn(T, T) -> T;

pub(super) fn whole(value: &Value) -> i64 {
    match value {
        Value::Int(number) => *number,
        Value::Uint(number) => number.cast_signed(),
        Value::Float(number) => *number as i64,
        Value::Bool(flag) => (*flag).into(),
        Value::Text(digits) | Value::Digits(digits) => {
            let digits = digits.to_string();
            integer(
                digits
                    .split_once('.')
                    .filter(|(_, zeroes)| zeroes.trim_matches('0').is_empty())
                    .map_or(&digits, |it| it.0),
            )
            .unwrap_or(0)
        }
        _ => 0,
    }
}

fn real(value: &Value) -> f64 {
    match value {
        Value::Float(number) => *number,
        Value::Text(digits) | Value::Digits(digits) => digits.to_string().parse().unwrap_or(0.0),
        _ => whole(value) as f64,
    }
}

/// Sprig computes in decimal, where 0.1 + 0.2 is 0.3. Rounding to 15 digits gives the same for numbers as people write.
fn in_decimal(number: f64) -> f64 {
    format!("{number:.14e}").parse().unwrap_or(number)
}

pub(super) fn add(sprig: &mut Sprig<'_>) {
    sprig.add("int int64", |value: Value| whole(&value));
    sprig.add("float64", |value: Value| real(&value));
    sprig.add("atoi", |digits: String| digits.parse::<i64>().unwrap_or(0));
    sprig.add("toDecimal", |value: Value| {
        i64::from_str_radix(&String::from_utf8_lossy(&fmt::plain(&value)), 8).unwrap_or(0)
    });

    sprig.add("add1", |value: Value| whole(&value).wrapping_add(1));
    sprig.add("add", |Rest(values): Rest<Value>| values.iter().map(whole).fold(0, i64::wrapping_add));
    sprig.add("sub", |a: Value, b: Value| whole(&a).wrapping_sub(whole(&b)));
    sprig.add("div", |a: Value, b: Value| {
        whole(&a).checked_div(whole(&b)).ok_or(Fault::from("divides by zero"))
    });
    sprig.add("mod", |a: Value, b: Value| {
        whole(&a).checked_rem(whole(&b)).ok_or(Fault::from("divides by zero"))
    });
    let on_whole: [(_, Join<i64>); 3] =
        [("mul", i64::wrapping_mul), ("max biggest", i64::max), ("min", i64::min)];
    for (names, join) in on_whole {
        sprig.add(names, move |first: Value, Rest(more): Rest<Value>| {
            more.iter().map(whole).fold(whole(&first), join)
        });
    }

    sprig.add("randInt", |from: i64, to: i64| {
        (from < to).then(|| fastrand::i64(from..to)).ok_or(Fault::from("is given an empty range"))
    });
    sprig.add("add1f", |value: Value| in_decimal(real(&value) + 1.0));
    let on_real: [(_, Join<f64>); 6] = [
        ("addf", |a, b| in_decimal(a + b)),
        ("subf", |a, b| in_decimal(a - b)),
        ("mulf", |a, b| in_decimal(a * b)),
        ("divf", |a, b| format!("{:.16}", a / b).parse().unwrap_or(f64::NAN)),
        ("maxf", f64::max),
        ("minf", f64::min),
    ];
    for (name, join) in on_real {
        sprig.add(name, move |first: Value, Rest(more): Rest<Value>| {
            Some(more.iter().map(real).fold(real(&first), join))
                .filter(|it| it.is_finite())
                .ok_or(Fault::from("gives no finite number"))
        });
    }
    sprig.add("ceil", |value: Value| real(&value).ceil());
    sprig.add("floor", |value: Value| real(&value).floor());
    sprig.add("round", |value: Value, places: i64, Rest(threshold): Rest<Value>| {
        let scale = 10_f64.powf(places as f64);
        let scaled = real(&value) * scale;
        (if scaled.fract() >= threshold.first().map_or(0.5, real) { scaled.ceil() } else { scaled.floor() })
            / scale
    });

    sprig.add("until", |to: i64| sequence("[]int", 0, to.into(), to.signum().into()));
    sprig.add("untilStep", |from: i64, to: i64, step: i64| {
        sequence("[]int", from.into(), to.into(), step.into())
    });
    sprig.add("seq", |Rest(bounds): Rest<i64>| {
        let (from, step, last) = match bounds.iter().map(|&bound| i128::from(bound)).collect::<Vec<_>>()[..] {
            [last] => (1, None, last),
            [from, last] => (from, None, last),
            [from, step, last] => (from, Some(step), last),
            _ => return Ok(Vec::new()),
        };
        let direction = if last < from { -1 } else { 1 };
        let listed = fmt::plain(&sequence("[]int", from, last + direction, step.unwrap_or(direction))?);
        Result::Ok(listed[1..listed.len() - 1].to_vec())
    });
}
