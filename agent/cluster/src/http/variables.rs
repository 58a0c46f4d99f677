//! The writes to variables and their locks, which share one path and differ by their parameters.

use std::time::Duration;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::request::field;
use super::{Call, Error, Result, answer};

const LOCK_TIMES: [&str; 2] = ["TTL", "LockDelay"];

pub async fn apply(call: &Call, mut arguments: Value) -> Result<Response> {
    let (asked, is_deletion) = (&call.asked, call.asked.head.method == "DELETE");
    let index = asked.parameter("cas").filter(|text| !text.is_empty()).map(str::parse::<u64>).transpose();
    let index = index.map_err(|_| Error::invalid("the parameter `cas` must be an index"))?;
    let locking: Vec<_> = ["lock-acquire", "lock-release", "lock-renew"]
        .into_iter()
        .filter(|name| asked.parameter(name).is_some())
        .collect();
    let (items, lock) = (arguments["Items"].take(), read_lock(&arguments["Lock"].take())?);
    let operation = match (&locking[..], is_deletion, index) {
        ([], true, None) => "delete",
        ([], true, Some(_)) => "delete-cas",
        ([], false, _) if items.as_object().is_none_or(|items| items.is_empty()) => {
            return Err(Error::invalid("a variable needs at least one item"));
        }
        ([], false, None) => "set",
        ([], false, Some(_)) => "cas",
        ([one], false, None) => one,
        _ => return Err(Error::invalid("a request has one operation on a lock, and then no `cas`")),
    };
    let is_renewal = operation == "lock-renew";
    arguments["LockID"] = lock["ID"].clone();
    arguments["Op"] = operation.into();
    arguments["Var"] = json!({"Path": call.subject, "Namespace": arguments["Namespace"], "Items": items, "Lock": lock, "ModifyIndex": index});
    let (mut answer, headers) =
        answer::call(call, is_renewal.then_some("Variables.RenewLock"), arguments).await?;
    let (status, part) = match () {
        () if !answer["Conflict"].is_null() => (StatusCode::CONFLICT, "Conflict"),
        () if is_deletion => return Ok((StatusCode::NO_CONTENT, headers).into_response()),
        () => (StatusCode::OK, if is_renewal { "VarMeta" } else { "Output" }),
    };
    let mut variable = answer.get_mut(part).map(Value::take).unwrap_or_default();
    show_locks(&mut variable);
    Ok((status, answer::json(call, headers, variable).await?).into_response())
}

/// The API has a lock's times as text.
fn read_lock(written: &Value) -> Result<Value> {
    if written.is_null() {
        return Ok(Value::Null);
    }
    let mut lock = json!({"ID": field(written, "ID")});
    for name in LOCK_TIMES {
        lock[name] = match field(written, name).filter(|time| *time != "") {
            Some(Value::String(text)) => taskward_jobspec::parse_duration(text)
                .map_err(|error| Error::invalid(format!("{name}: {error}")))?
                .into(),
            other => json!(other),
        };
    }
    Ok(lock)
}

/// Takes a variable, or a list of them.
pub fn show_locks(variables: &mut Value) {
    match variables {
        Value::Array(all) => all.iter_mut().for_each(show_locks),
        Value::Object(variable) => match variable.get_mut("Lock") {
            Some(Value::Object(lock)) => {
                for time in lock
                    .iter_mut()
                    .filter(|(name, _)| LOCK_TIMES.contains(&name.as_str()))
                    .map(|(_, time)| time)
                {
                    *time =
                        format!("{}s", Duration::from_nanos(time.as_u64().unwrap_or(0)).as_secs_f64()).into();
                }
            }
            _ => _ = variable.remove("Lock"),
        },
        _ => {}
    }
}
