//! The WebSocket on which Nomad's HTTP API carries a command's frames.

use std::time::Duration;

use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{Stream, StreamExt};
use serde_json::Value;
use taskward_nomad::Bytes;
use taskward_nomad::messages::calls::{ExecInput, Stdin, TerminalSize};
use tokio::time::timeout;

use crate::{Error, Result};

const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// The most that a frame which closes a WebSocket can hold.
const MAX_REASON_BYTES: usize = 123;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

pub fn accept<F: Future<Output = ()> + Send + 'static>(
    upgrade: WebSocketUpgrade,
    serve: impl FnOnce(WebSocket) -> F + Send + 'static,
) -> Response {
    upgrade.max_message_size(MAX_MESSAGE_BYTES).read_buffer_size(4096).on_upgrade(serve)
}

/// `failure` is an HTTP status and its cause.
pub async fn close(mut socket: WebSocket, failure: Option<(u16, String)>) {
    let (code, reason) = match failure {
        None => (close_code::NORMAL, String::new()),
        Some((1..500, cause)) => (close_code::POLICY, cause),
        Some((_, cause)) => (close_code::ERROR, cause),
    };
    let reason = reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].into();
    let close = async {
        let _ = socket.send(Message::Close(Some(CloseFrame { code, reason }))).await;
        // Closing with input unread would reset the connection, and lose the exit.
        while receive(&mut socket).await.is_some() {}
    };
    let _ = timeout(CLOSE_TIMEOUT, close).await;
}

/// Returns `None` when the user has left.
pub async fn receive(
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

pub fn read_input(message: &Value) -> Result<ExecInput> {
    let (stdin, size) = (&message["stdin"], &message["tty_size"]);
    let data = BASE64_STANDARD
        .decode(stdin["data"].as_str().unwrap_or_default())
        .map_err(|_| Error::Invalid("the input is not base64".into()))?;
    let [height, width] =
        ["height", "width"].map(|name| size[name].as_i64().and_then(|it| it.try_into().ok()).unwrap_or(0));
    Ok(ExecInput {
        stdin: stdin.is_object().then(|| Stdin { data: Bytes(data), close: stdin["close"] == true }),
        tty_size: size.is_object().then_some(TerminalSize { height, width }),
    })
}
