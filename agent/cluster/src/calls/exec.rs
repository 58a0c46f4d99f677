//! `nomad alloc exec`: translates between Nomad's frames and those of our own `exec`.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use taskward_model::ids::{AllocId, TaskName};
use taskward_nomad::messages::calls::ExecInput;
use taskward_nomad::{Receiver, Sender};
use taskward_runtime::exec;
use taskward_runtime::exec::wire::{Frame, MAX_PAYLOAD, Request, Size, Terminal};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::{Call, Error, Result};

/// While a command ignores its input, a read cannot show that the user has left, so we write periodically instead.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

impl Call {
    pub(super) async fn exec(
        &self,
        id: AllocId,
        TaskName(task): TaskName,
        input: &mut Receiver,
        output: &mut Sender,
    ) -> Result<()> {
        let (member, tty) = (&self.member, self.arguments.tty);
        if member.host.config.cluster().is_some_and(|cluster| cluster.disable_remote_exec) {
            return Err(Error::Denied);
        }
        let action = Some(self.arguments.action.clone()).filter(|name| !name.is_empty());

        tracing::info!(
            alloc = id.short(),
            task,
            command = self.arguments.cmd.first(),
            action,
            "a user of the cluster runs a command"
        );
        // The real size comes as the first input.
        let terminal = tty.then_some(Terminal { name: None, size: Size { rows: 24, columns: 80 } });
        let request = Request { task, command: self.arguments.cmd.clone(), action, terminal };
        let (command, ends) = member.operations.exec(id, request).await?;

        let (ours, theirs) = tokio::io::duplex(MAX_PAYLOAD);
        let ((reader, writer), taken) = (tokio::io::split(ours), Notify::new());
        let relay = async {
            exec::relay::run(theirs, command, ends).await;
            Ok(())
        };
        let relayed = async { tokio::try_join!(relay, forward(reader, output, &taken)).map(drop) };
        // Dropping the relay kills the command.
        tokio::select! {
            result = relayed => result,
            () = feed(input, writer, tty, &taken) => Ok(()),
        }
    }
}

/// Forwards the user's input, and returns when the user disconnects.
async fn feed(input: &mut Receiver, mut writer: impl AsyncWrite + Unpin, tty: bool, taken: &Notify) {
    let (mut is_open, mut is_owed) = (true, false);
    while let Ok(ExecInput { stdin, tty_size }) = input.receive().await {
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

async fn forward(mut reader: impl AsyncRead + Unpin, output: &mut Sender, taken: &Notify) -> Result<()> {
    let mut buffer = Vec::with_capacity(MAX_PAYLOAD);
    let mut send = async |message: serde_json::Value| output.payload(format!("{message}\n").into()).await;
    loop {
        match Frame::take(&mut buffer).map_err(anyhow::Error::from)? {
            Some(Frame::Stdout(bytes)) => {
                send(json!({"stdout": {"data": BASE64_STANDARD.encode(bytes)}})).await?
            }
            Some(Frame::Stderr(bytes)) => {
                send(json!({"stderr": {"data": BASE64_STANDARD.encode(bytes)}})).await?
            }
            Some(Frame::Exit(code)) => {
                send(json!({"stdout": {"close": true}})).await?;
                send(json!({"stderr": {"close": true}})).await?;
                return Ok(send(json!({"exited": true, "result": {"exit_code": code}})).await?);
            }
            Some(Frame::Failed(cause)) => return Err(anyhow::anyhow!(cause).into()),
            Some(Frame::Taken) => taken.notify_one(),
            Some(Frame::Stdin(_) | Frame::Resize(_)) => {}
            None => match timeout(KEEP_ALIVE, reader.read_buf(&mut buffer)).await {
                Ok(Ok(1..)) => {}
                Ok(_) => return Ok(()),
                Err(_) => send(json!({})).await?,
            },
        }
    }
}
