//! Sprig's defaults, its questions about types, and its dates.

use std::rc::Rc;

use jiff::{SignedDuration, Timestamp};
use taskward_jobspec::parse_duration;

use super::Sprig;
use super::math::whole;
use crate::arguments::Rest;
use crate::fault::{Fault, Result};
use crate::time;
use crate::value::{Value, typed_list, typed_map};

pub(super) fn add(sprig: &mut Sprig<'_>) {
    sprig.add("default", |default: Value, Rest(given): Rest<Value>| {
        given.into_iter().next().filter(Value::is_true).unwrap_or(default)
    });
    sprig.add("empty", |value: Value| !value.is_true());
    sprig.add("coalesce", |Rest(values): Rest<Value>| {
        values.into_iter().find(Value::is_true).unwrap_or_default()
    });
    sprig.add("all", |Rest(values): Rest<Value>| values.iter().all(Value::is_true));
    sprig.add("any", |Rest(values): Rest<Value>| values.iter().any(Value::is_true));
    sprig.add("ternary", |yes: Value, no: Value, condition: bool| if condition { yes } else { no });
    // The message is left out, since a template may build it from a secret and it would become an event.
    sprig.add("fail", |_: String| Result::<Value>::Err("was called".into()));

    sprig.add("typeOf", |value: Value| value.type_name());
    sprig.add("typeIs", |name: String, value: Value| name == value.type_name());
    sprig.add("typeIsLike", |name: String, value: Value| {
        name == value.type_name() || format!("*{name}") == value.type_name()
    });
    sprig.add("kindOf", |value: Value| kind(&value));
    sprig.add("kindIs", |name: String, value: Value| name == kind(&value));
    sprig.add("deepEqual", |a: Value, b: Value| a == b);
    sprig.add("deepCopy mustDeepCopy", |value: Value| copy(&value));

    sprig.add("toDate mustToDate", |layout: String, text: String| {
        time::parse(&layout, &text)
            .map(|time| Value::Time(Rc::new(time)))
            .ok_or(Fault::from("was given what does not fit the layout"))
    });
    sprig.add("unixEpoch", |value: Value| match value {
        Value::Time(time) => Ok(time.timestamp().as_second().to_string()),
        other => Err(Fault::wrong_type("a time", &other)),
    });
    sprig.add("duration", |value: Value| duration(whole(&value)));
    sprig.add("ago", |value: Value| {
        duration(
            seconds_since(&value)
                .unwrap_or_else(|| Timestamp::now().as_second().saturating_sub(whole(&value))),
        )
    });
    sprig.add("durationRound", |value: Value| {
        let nanoseconds = if let Value::Text(text) = &value {
            parse_duration(&text.to_string()).unwrap_or(0)
        } else {
            whole(&value)
        };
        let seconds = seconds_since(&value).unwrap_or(nanoseconds / 1_000_000_000).abs();
        let units =
            [(365 * 86_400, "y"), (30 * 86_400, "mo"), (86_400, "d"), (3600, "h"), (60, "m"), (1, "s")];
        units
            .iter()
            .find(|(size, _)| seconds > *size)
            .map_or("0s".into(), |(size, unit)| format!("{}{unit}", seconds / size))
    });
    sprig.add("mustDateModify must_date_modify", |change: String, value: Value| {
        let Value::Time(time) = value else { return Err(Fault::wrong_type("a time", &value)) };
        let change = SignedDuration::from_nanos(parse_duration(&change).or(Err("takes a duration"))?);
        Ok(Value::Time(Rc::new(time.saturating_add(change))))
    });
}

fn seconds_since(value: &Value) -> Option<i64> {
    if let Value::Time(time) = value {
        Some(Timestamp::now().duration_since(time.timestamp()).as_secs())
    } else {
        None
    }
}

fn duration(seconds: i64) -> String {
    let (sign, seconds) = (if seconds < 0 { "-" } else { "" }, seconds.unsigned_abs());
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (0, 0, seconds) => format!("{sign}{seconds}s"),
        (0, minutes, seconds) => format!("{sign}{minutes}m{seconds}s"),
        (hours, minutes, seconds) => format!("{sign}{hours}h{minutes}m{seconds}s"),
    }
}

fn kind(value: &Value) -> &'static str {
    match value {
        Value::Nil => "invalid",
        Value::Digits(_) => "string",
        Value::List(_) => "slice",
        Value::Map(_) => "map",
        Value::Struct(_) if value.type_name().starts_with('*') => "ptr",
        Value::Struct(_) | Value::Time(_) => "struct",
        _ => value.type_name(),
    }
}

fn copy(value: &Value) -> Value {
    match value {
        Value::List(list) => typed_list(list.type_name, list.items.iter().map(copy)),
        Value::Map(map) => typed_map(
            map.type_name,
            map.zero.clone(),
            map.pairs().into_iter().map(|(key, value)| (key, copy(&value))),
        ),
        other => other.clone(),
    }
}
