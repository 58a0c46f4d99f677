//! `nomad alloc exec`: translates between Nomad's frames and those of our own `exec`.

use std::pin::pin;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{Sink, SinkExt, Stream, StreamExt};
use serde_json::json;
use taskward_model::ids::AllocId;
use taskward_nomad::messages::calls::ExecInput;
use taskward_runtime::exec;
use taskward_runtime::exec::wire::{Frame, MAX_PAYLOAD, Request, Size, Terminal};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::{Operations, Result};

/// While a command ignores its input, a read cannot show that the user has left, so we write periodically instead.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// The terminal that a command starts with. Its real size comes as the first input.
pub fn terminal(is_wanted: bool) -> Option<Terminal> {
    is_wanted.then_some(Terminal { name: None, size: Size { rows: 24, columns: 80 } })
}

impl Operations {
    /// Runs a command until it ends or `inputs` does. Each item of `output` is a frame in JSON.
    pub async fn exec_in_frames(
        &self,
        id: AllocId,
        request: Request,
        inputs: impl Stream<Item = ExecInput>,
        output: impl Sink<String, Error = anyhow::Error>,
    ) -> Result<()> {
        let tty = request.terminal.is_some();
        let (command, ends) = self.exec(id, request).await?;
        let (ours, theirs) = tokio::io::duplex(MAX_PAYLOAD);
        let ((reader, writer), taken) = (tokio::io::split(ours), Notify::new());
        let relay = async {
            exec::relay::run(theirs, command, ends).await;
            Ok(())
        };
        let relayed = async { tokio::try_join!(relay, forward(reader, output, &taken)).map(drop) };
        // Dropping the relay kills the command.
        tokio::select! {
            result = relayed => Ok(result?),
            () = feed(inputs, writer, tty, &taken) => Ok(()),
        }
    }
}

/// Forwards the user's input, and returns when the user disconnects.
async fn feed(
    inputs: impl Stream<Item = ExecInput>,
    mut writer: impl AsyncWrite + Unpin,
    tty: bool,
    taken: &Notify,
) {
    let (mut inputs, mut is_open, mut is_owed) = (pin!(inputs), true, false);
    while let Some(ExecInput { stdin, tty_size }) = inputs.next().await {
        if let Some(size) = tty_size.filter(|_| tty) {
            let [rows, columns] = [size.height, size.width].map(|count| count.try_into().unwrap_or(0));
            let _ = writer.write_all(&Frame::Resize(Size { rows, columns }).encode()).await;
        }
        let Some(stdin) = stdin.filter(|_| is_open) else { continue };
        is_open = !stdin.close;
        for piece in stdin.data.0.chunks(MAX_PAYLOAD).chain(stdin.close.then_some(&[][..])) {
            if std::mem::replace(&mut is_owed, true) {
                taken.notified().await;
            }
            // If the command has ended, its exit is still on its way.
            let _ = writer.write_all(&Frame::Stdin(piece.into()).encode()).await;
        }
    }
}

async fn forward(
    mut reader: impl AsyncRead + Unpin,
    output: impl Sink<String, Error = anyhow::Error>,
    taken: &Notify,
) -> anyhow::Result<()> {
    let mut output = pin!(output);
    let mut buffer = Vec::with_capacity(MAX_PAYLOAD);

    loop {
        let messages = match Frame::take(&mut buffer)? {
            Some(Frame::Stdout(bytes)) => vec![json!({"stdout": {"data": BASE64_STANDARD.encode(bytes)}})],
            Some(Frame::Stderr(bytes)) => vec![json!({"stderr": {"data": BASE64_STANDARD.encode(bytes)}})],
            Some(Frame::Exit(code)) => vec![
                json!({"stdout": {"close": true}}),
                json!({"stderr": {"close": true}}),
                json!({"exited": true, "result": {"exit_code": code}}),
            ],
            Some(Frame::Failed(cause)) => anyhow::bail!(cause),
            Some(Frame::Taken) => {
                taken.notify_one();
                continue;
            }
            Some(Frame::Stdin(_) | Frame::Resize(_)) => continue,
            None => match timeout(KEEP_ALIVE, reader.read_buf(&mut buffer)).await {
                Ok(Ok(1..)) => continue,
                Ok(_) => return Ok(()),
                Err(_) => vec![json!({})],
            },
        };
        for message in messages {
            output.send(format!("{message}\n")).await?;
            if message["exited"] == true {
                return Ok(());
            }
        }
    }
}
