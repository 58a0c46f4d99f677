//! A command in a task. The plugin starts it, and its streams pass through one call.

use std::io;

use taskward_grpc::Client;
use taskward_grpc::driver::{self as wire, Chunk, ExecInput, ExecSetup, TerminalSize};
use taskward_runtime::exec::wire::{MAX_PAYLOAD, Request, Size};
use taskward_runtime::exec::{Command, Remote, Slot};
use taskward_supervisor::exec::{Ends, open_pipes};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot, watch};

pub fn start(client: Client, id: String, request: Request, slot: Slot) -> io::Result<(Command, Ends)> {
    let ([stdin, stdout, stderr], [from_user, to_stdout, to_stderr]) = open_pipes(None)?;
    let mut from_user = pipe::Receiver::from_owned_fd(from_user)?;
    let mut outputs = [pipe::Sender::from_owned_fd(to_stdout)?, pipe::Sender::from_owned_fd(to_stderr)?];
    let tty = request.terminal.is_some();
    let (size, mut sizes) =
        watch::channel(request.terminal.map_or(Size { rows: 0, columns: 0 }, |terminal| terminal.size));
    let (mut exited, exit) = oneshot::channel();

    tokio::spawn(async move {
        let (input, mut queue) = mpsc::channel(1);
        let _ = input
            .send(ExecInput {
                setup: Some(ExecSetup { id, command: request.command, tty }),
                ..Default::default()
            })
            .await;
        let feed = async {
            loop {
                let mut data = Vec::with_capacity(MAX_PAYLOAD);
                let close = !matches!(from_user.read_buf(&mut data).await, Ok(1..));
                // A terminal cannot be half closed, so it gets its end-of-file key.
                let chunk =
                    if close && tty { Chunk { data: vec![4], close: false } } else { Chunk { data, close } };
                if input.send(ExecInput { stdin: Some(chunk), ..Default::default() }).await.is_err() || close
                {
                    return std::future::pending().await;
                }
            }
        };
        let resize = async {
            loop {
                let Size { rows, columns } = *sizes.borrow_and_update();
                let size = Some(TerminalSize { rows: rows.into(), columns: columns.into() });
                if input.send(ExecInput { size, ..Default::default() }).await.is_err()
                    || sizes.changed().await.is_err()
                {
                    return std::future::pending().await;
                }
            }
        };
        let finish = async {
            let inputs = futures_util::stream::poll_fn(move |context| queue.poll_recv(context));
            let mut responses = client.stream(wire::EXEC, inputs).await.map_err(io::Error::other)?;
            while let Some(response) = responses.next().await.map_err(io::Error::other)? {
                for (chunk, output) in [response.stdout, response.stderr].into_iter().zip(&mut outputs) {
                    output.write_all(&chunk.unwrap_or_default().data).await?;
                }
                if response.has_exited {
                    let wire::Exit { code, signal, .. } = response.exit.unwrap_or_default();
                    return Ok(u8::try_from(if code == 0 && signal > 0 {
                        signal.saturating_add(128)
                    } else {
                        code
                    })
                    .unwrap_or(u8::MAX));
                }
            }
            Err(io::Error::other("the plugin did not tell its exit"))
        };
        let code = tokio::select! {
            code = finish => code,
            never = feed => never,
            never = resize, if tty => never,
            () = exited.closed() => return,
        };
        let _ = exited.send(code);
        drop(slot);
    });
    Ok((Command::remote(Remote { exit, size }), Ends { stdin, stdout, stderr: Some(stderr), terminal: None }))
}
