//! Makes a call that has one answer, and turns that into a response.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::{IntoResponse, Response};
use serde_json::Value;
use taskward_runtime::blocking::CONVERTING;
use tokio::time::timeout;

use super::routes::Shape;
use super::{Call, Error, Result, variables};

/// Servers hold a blocking query for up to ten minutes and a sixteenth.
const LONGEST_QUERY: Duration = Duration::from_mins(11);
const LONGEST_CALL: Duration = Duration::from_mins(2);

/// Returns the answer, and the headers that say how current it is. `method` replaces the route's own.
pub async fn call(call: &Call, method: Option<&str>, mut arguments: Value) -> Result<(Value, HeaderMap)> {
    if arguments["Namespace"].is_null() {
        arguments["Namespace"] = "default".into();
    }
    let time_limit = if arguments["MinQueryIndex"].is_null() { LONGEST_CALL } else { LONGEST_QUERY };
    let exchange = async {
        let (stream, own) = call.open().await?;
        Ok::<_, Error>(stream.forward(method.unwrap_or(own), &arguments).await?)
    };
    let raw =
        timeout(time_limit, exchange).await.map_err(|_| Error(504, "the server did not answer".into()))??;
    let answer =
        CONVERTING.run(move || taskward_nomad::json::from_wire(&raw)).await.map_err(Error::internal)??;
    let values = [
        ("x-nomad-index", answer["Index"].as_u64().map(|index| index.to_string())),
        ("x-nomad-knownleader", answer["KnownLeader"].as_bool().map(|is_known| is_known.to_string())),
        ("x-nomad-lastcontact", answer["LastContact"].as_u64().map(|nanos| (nanos / 1_000_000).to_string())),
        (
            "x-nomad-nexttoken",
            answer["NextToken"].as_str().filter(|token| !token.is_empty()).map(str::to_owned),
        ),
    ];
    let header = |(name, value): (&'static str, Option<String>)| {
        Some((header::HeaderName::from_static(name), HeaderValue::try_from(value?).ok()?))
    };
    Ok((answer, values.into_iter().filter_map(header).collect()))
}

pub async fn respond(request: &Call, arguments: Value) -> Result<Response> {
    let (mut answer, headers) = call(request, None, arguments).await?;
    let mut take = |name| answer.get_mut(name).map(Value::take).filter(|part| !part.is_null());
    let mut body = match request.route.shape {
        Shape::Nothing => return Ok(headers.into_response()),
        Shape::Part(name) => take(name).unwrap_or_default(),
        Shape::List(name) => take(name).unwrap_or(Value::Array(Vec::new())),
        Shape::Found(name, what) => match take(name) {
            Some(found) => found,
            // A blocking query for something that does not exist yet goes on from this index.
            None => return Ok((headers, Error(404, format!("{what} not found"))).into_response()),
        },
        _ => answer,
    };
    if request.route.method.starts_with("Variables.") {
        variables::show_locks(&mut body);
    }
    json(request, headers, body).await
}

pub async fn json(request: &Call, headers: HeaderMap, body: Value) -> Result<Response> {
    let is_pretty = request.asked.parameter("pretty").is_some_and(|value| value != "0");
    let text = CONVERTING
        .run(move || if is_pretty { format!("{body:#}\n") } else { body.to_string() })
        .await
        .map_err(Error::internal)?;
    Ok((headers, [(header::CONTENT_TYPE, "application/json")], text).into_response())
}
