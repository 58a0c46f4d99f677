//! `nomad alloc exec` and `nomad job action`, whose streams are JSON messages on a WebSocket.

use axum::extract::FromRequestParts;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::response::Response;
use futures_util::{SinkExt, StreamExt};
use serde_json::Value;
use taskward_operations::exec_socket::{self, read_input, receive};
use tokio::time::timeout;

use super::{Call, Error, Result, streams};
use crate::session::TIMEOUT;

pub async fn upgrade(mut call: Call, arguments: Value) -> Result<Response> {
    let upgrade =
        WebSocketUpgrade::from_request_parts(&mut call.asked.head, &()).await.map_err(Error::invalid)?;
    Ok(exec_socket::accept(upgrade, async move |mut socket| {
        let failure = relay(&call, arguments, &mut socket).await.err();
        exec_socket::close(socket, failure.map(|Error(status, cause)| (status, cause))).await;
    }))
}

async fn relay(call: &Call, mut arguments: Value, socket: &mut WebSocket) -> Result<()> {
    // A browser cannot set a header on a WebSocket, so it sends its token first.
    if call.asked.parameter("ws_handshake").is_some_and(|value| value == "true") {
        let greeting = timeout(TIMEOUT, receive(socket))
            .await
            .ok()
            .flatten()
            .filter(|greeting| greeting["version"] == 1);
        arguments["AuthToken"] = greeting
            .ok_or_else(|| Error::invalid("the handshake is not of version 1"))?["auth_token"]
            .clone();
    }
    let (outgoing, method) = call.open().await?;
    let (mut input, mut output) = outgoing.stream(method, &arguments).await?;
    let (mut sink, mut source) = socket.split();
    let inward = async {
        while let Some(message) = receive(&mut source).await {
            // If the command has ended, its exit is still on its way.
            let _ = output.send(&read_input(&message).map_err(Error::invalid)?).await;
        }
        Ok(())
    };
    let outward = async {
        while let Some(bytes) = streams::next(&mut input).await? {
            sink.send(Message::text(&*String::from_utf8_lossy(&bytes))).await.map_err(Error::internal)?;
        }
        Ok(())
    };
    tokio::select! { ended = inward => ended, ended = outward => ended, }
}
