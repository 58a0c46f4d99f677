//! The responses that go on for as long as their source does: logs, files, events and snapshots.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};
use taskward_nomad::Receiver;
use taskward_nomad::messages::calls::Piece;
use tokio::time::timeout;

use super::routes::Shape;
use super::{Call, Error, Result};
use crate::migration;

/// A refusal comes at once, and decides the status. A source that is silent for this long is taken to have accepted.
const TO_REFUSE: Duration = Duration::from_secs(2);

/// The next bytes of a streaming call, or `None` at its end. Cancel-safe.
pub async fn next(input: &mut Receiver) -> Result<Option<Vec<u8>>> {
    match input.receive().await {
        Ok(Piece { error: Some(error), .. }) => Err(Error(error.code, error.message)),
        Ok(Piece { payload, event, .. }) if event.data.0.is_empty() => Ok(Some(payload.0)),
        Ok(Piece { event, .. }) => Ok(Some([event.data.0, b"\n".into()].concat())),
        Err(taskward_nomad::Error::Closed) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

pub async fn relay(call: Call, mut arguments: Value) -> Result<Response> {
    if call.route.shape == Shape::Events {
        arguments["Topics"] = topics(&call);
        if arguments["Namespace"].is_null() {
            arguments["Namespace"] = "default".into();
        }
    }
    let (outgoing, method) = call.open().await?;
    let (mut input, output) = outgoing.stream(method, &arguments).await?;
    let is_workload = call.asked.token.contains('.');
    let first = match timeout(TO_REFUSE, next(&mut input)).await.unwrap_or(Ok(None)) {
        // Nomad answers 200 and ends the stream. Traefik then lists the services again, which its identity may do.
        Err(Error(403, _)) if call.route.shape == Shape::Events && is_workload => {
            tokio::time::sleep(TO_REFUSE).await;
            return Ok(().into_response());
        }
        first => first?,
    };
    // The call ends when its stream is dropped, and the connection's turn with it.
    let rest = stream::try_unfold((input, output, call), async |(mut input, output, call)| {
        let piece = next(&mut input).await.map_err(|Error(_, cause)| std::io::Error::other(cause))?;
        Ok::<_, std::io::Error>(piece.map(|bytes| (bytes, (input, output, call))))
    });
    // A task chooses what a file holds, so a browser must never take it for a page.
    let kind = if arguments["PlainText"] == true { "text/plain; charset=utf-8" } else { "application/json" };
    let headers = [(header::CONTENT_TYPE, kind), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(stream::iter(first.map(Ok)).chain(rest))).into_response())
}

/// Each is written `Topic` or `Topic:key`.
fn topics(call: &Call) -> Value {
    let mut topics = std::collections::BTreeMap::<&str, Vec<&str>>::new();
    for (_, written) in call.asked.query.iter().filter(|(name, _)| name == "topic") {
        let (topic, key) = written.split_once(':').unwrap_or((written, "*"));
        topics.entry(topic).or_default().push(key);
    }
    if topics.is_empty() { json!({"*": ["*"]}) } else { json!(topics) }
}

pub fn snapshot(call: &Call) -> Result<Response> {
    let mut pieces = migration::snapshot(&call.member, &call.subject, &call.asked.token)
        .map_err(|(status, cause)| Error(status, cause))?;
    let body = stream::poll_fn(move |context| pieces.poll_recv(context)).map(Ok::<_, Infallible>);
    Ok(([(header::CONTENT_TYPE, "application/x-tar")], Body::from_stream(body)).into_response())
}
