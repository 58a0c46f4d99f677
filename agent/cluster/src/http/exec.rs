//! `nomad alloc exec` and `nomad job action`, whose streams are JSON messages on a WebSocket.

use axum::extract::FromRequestParts;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{SinkExt, Stream, StreamExt};
use serde_json::Value;
use taskward_nomad::Bytes;
use taskward_nomad::messages::calls::{ExecInput, Stdin, TerminalSize};
use tokio::time::timeout;

use super::{Call, Error, Result, streams};
use crate::session::TIMEOUT;

const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// The most that a frame which closes a WebSocket can hold.
const MAX_REASON_BYTES: usize = 123;

pub async fn upgrade(mut call: Call, arguments: Value) -> Result<Response> {
    let upgrade =
        WebSocketUpgrade::from_request_parts(&mut call.asked.head, &()).await.map_err(Error::invalid)?;
    Ok(upgrade.max_message_size(MAX_MESSAGE_BYTES).read_buffer_size(4096).on_upgrade(
        async move |mut socket| {
            let (code, reason) = match relay(&call, arguments, &mut socket).await {
                Ok(()) => (close_code::NORMAL, String::new()),
                Err(Error(status, cause)) => {
                    (if status < 500 && status > 0 { close_code::POLICY } else { close_code::ERROR }, cause)
                }
            };
            let reason = reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].into();
            let close = async {
                let _ = socket.send(Message::Close(Some(CloseFrame { code, reason }))).await;
                // Closing with input unread would reset the connection, and lose the exit.
                while receive(&mut socket).await.is_some() {}
            };
            let _ = timeout(TIMEOUT, close).await;
        },
    ))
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
            let _ = output.send(&read_input(&message)?).await;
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

/// Returns `None` when the user has left.
async fn receive(
    socket: &mut (impl Stream<Item = std::result::Result<Message, axum::Error>> + Unpin),
) -> Option<Value> {
    loop {
        match socket.next().await?.ok()? {
            Message::Ping(_) | Message::Pong(_) => {}
            Message::Close(_) => return None,
            message => return serde_json::from_slice(&message.into_data()).ok(),
        }
    }
}

fn read_input(message: &Value) -> Result<ExecInput> {
    let (stdin, size) = (&message["stdin"], &message["tty_size"]);
    let data = BASE64_STANDARD
        .decode(stdin["data"].as_str().unwrap_or_default())
        .map_err(|_| Error::invalid("the input is not base64"))?;
    let [height, width] =
        ["height", "width"].map(|name| size[name].as_i64().and_then(|it| it.try_into().ok()).unwrap_or(0));
    Ok(ExecInput {
        stdin: stdin.is_object().then(|| Stdin { data: Bytes(data), close: stdin["close"] == true }),
        tty_size: size.is_object().then_some(TerminalSize { height, width }),
    })
}
