//! Upgrades a connection to carry the streams of a command that runs in a task.

use axum::body::Bytes;
use axum::extract::ws::{Message, WebSocketUpgrade};
use axum::extract::{Extension, Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{SinkExt, StreamExt, stream};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use taskward_model::ids::AllocId;
use taskward_operations::exec_frames::terminal;
use taskward_operations::{Operations, exec_socket};
use taskward_runtime::exec;
use taskward_runtime::exec::wire::{PROTOCOL, Request};

use crate::error::{Error, Result};
use crate::query::Query;

pub async fn start(
    State(api): State<Operations>,
    Path(id): Path<AllocId>,
    headers: HeaderMap,
    upgrade: Option<Extension<OnUpgrade>>,
    body: Bytes,
) -> Result<Response> {
    let ours = headers.get(header::UPGRADE).is_some_and(|protocol| protocol == PROTOCOL);
    let Some(Extension(upgrade)) = upgrade.filter(|_| ours) else {
        let message = format!("this route needs the header `Upgrade: {PROTOCOL}`");
        return Err(Error::new(StatusCode::UPGRADE_REQUIRED, message));
    };
    let request = serde_json::from_slice(&body)
        .map_err(|error| Error::new(StatusCode::BAD_REQUEST, format!("read the request: {error}")))?;
    let (command, ends) = api.exec(id, request).await?;

    tokio::spawn(async move {
        if let Ok(connection) = upgrade.await {
            exec::relay::run(TokioIo::new(connection), command, ends).await;
        }
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

#[derive(Deserialize)]
pub struct NomadExec {
    task: String,
    #[serde(default)]
    tty: bool,
    /// A list in JSON.
    command: String,
    action: Option<String>,
    /// For an action, whose path names the job instead.
    #[serde(rename = "allocID")]
    alloc_id: Option<AllocId>,
}

/// The same for `nomad alloc exec` and `nomad action`, on a WebSocket.
pub async fn for_nomad(
    State(api): State<Operations>,
    Path(id): Path<String>,
    Query(it): Query<NomadExec>,
    upgrade: WebSocketUpgrade,
) -> Result<Response> {
    let id =
        it.alloc_id.map_or_else(|| id.parse(), Ok).map_err(|_| Error::invalid("no allocation is named"))?;
    let command: Option<Vec<String>> = serde_json::from_str(&it.command).map_err(Error::invalid)?;
    let request = Request {
        task: it.task,
        command: command.unwrap_or_default(),
        action: it.action,
        terminal: terminal(it.tty),
    };
    Ok(exec_socket::accept(upgrade, async move |mut socket| {
        let (sink, source) = (&mut socket).split();
        let inputs = stream::unfold(source, |mut source| async move {
            Some((exec_socket::read_input(&exec_socket::receive(&mut source).await?).ok()?, source))
        });
        let output = sink.with(|frame: String| std::future::ready(anyhow::Ok(Message::text(frame))));
        let failure = api.exec_in_frames(id, request, inputs, output).await.err();
        exec_socket::close(socket, failure.map(|error| (error.http_status(), error.to_string()))).await;
    }))
}
