//! Moves a command's streams to and from its client. Every queue holds one frame, so a slow reader
//! on either side slows its writer.

use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;

use rustix::termios::{SpecialCodeIndex, tcgetattr};
use taskward_supervisor::exec::{self, Ends};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::sync::{mpsc, watch};

use super::Command;
use super::wire::{BadFrame, Frame, MAX_PAYLOAD, Size};
use crate::blocking::register;

/// The most that a pipe can hold under default limits. Any more output after the exit comes from a process that has
/// left the session, and might never stop.
const MAX_LEFT_OVER: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Frame(#[from] BadFrame),
    #[error("the client sent a frame out of turn")]
    OutOfTurn,
    #[error("the client closed its side of the connection")]
    Gone,
    #[error("the command was killed before it could start")]
    NoExit,
    #[error("relay the command's streams: {0}")]
    Io(#[from] io::Error),
}

pub async fn run(connection: impl AsyncRead + AsyncWrite, command: Command, ends: Ends) {
    let (reader, mut writer) = tokio::io::split(connection);
    let (frames, mut outbox) = mpsc::channel(1);
    let produce = async move {
        let last = match relay(reader, command, ends, &frames).await {
            Ok(code) => Frame::Exit(code),
            Err(error) => Frame::Failed(error.to_string()),
        };
        let _ = frames.send(last).await;
    };
    let deliver = async move {
        while let Some(frame) = outbox.recv().await {
            if writer.write_all(&frame.encode()).await.is_err() {
                return;
            }
        }
    };
    tokio::join!(produce, deliver);
}

/// Relays the streams until the command exits, and returns its exit code.
async fn relay(
    reader: impl AsyncRead + Unpin,
    mut command: Command,
    ends: Ends,
    frames: &mpsc::Sender<Frame>,
) -> Result<u8, Error> {
    let Ends { stdin, stdout, stderr, terminal } = ends;
    let (input, inbox) = mpsc::channel(1);
    let exited = watch::Sender::new(false);
    let remote_size = command.remote.as_ref().map(|remote| remote.size.clone());
    let resize = |size| {
        match (&terminal, &remote_size) {
            // Resizing fails only if the command has hung up its terminal.
            (Some(terminal), _) => _ = exec::resize(terminal, size),
            (None, Some(remote)) => _ = remote.send_replace(size),
            (None, None) => return Err(Error::OutOfTurn),
        }
        Ok(())
    };
    let exit = async {
        let code = command.exit_code().await?;
        drop(command);
        exited.send_replace(true);
        code.ok_or(Error::NoExit)
    };
    let finish = async {
        tokio::try_join!(
            exit,
            forward(Some(stdout), Frame::Stdout, frames, exited.subscribe()),
            forward(stderr, Frame::Stderr, frames, exited.subscribe()),
        )
    };
    // No arm is resumed, so none need be cancel-safe. The input may end long before the command.
    tokio::select! {
        finished = finish => Ok(finished?.0),
        Err(error) = listen(reader, input, resize) => Err(error),
        Err(error) = feed(stdin, inbox, terminal.as_ref(), frames) => Err(error),
    }
}

/// Reads the client's frames. It waits for nothing else, so that it always notices a disconnect.
async fn listen(
    mut reader: impl AsyncRead + Unpin,
    input: mpsc::Sender<Vec<u8>>,
    resize: impl Fn(Size) -> Result<(), Error>,
) -> Result<Infallible, Error> {
    let mut buffer = Vec::with_capacity(MAX_PAYLOAD);
    loop {
        match Frame::take(&mut buffer)? {
            None => {
                if reader.read_buf(&mut buffer).await? == 0 {
                    return Err(Error::Gone);
                }
            }
            Some(Frame::Stdin(bytes)) => input.try_send(bytes).map_err(|_| Error::OutOfTurn)?,
            Some(Frame::Resize(size)) => resize(size)?,
            Some(_) => return Err(Error::OutOfTurn),
        }
    }
}

/// Feeds the command's stdin until the input ends or the command closes it. The client is then asked for no more.
async fn feed(
    stdin: OwnedFd,
    mut inbox: mpsc::Receiver<Vec<u8>>,
    terminal: Option<&OwnedFd>,
    frames: &mpsc::Sender<Frame>,
) -> Result<(), Error> {
    let stdin = register(stdin, Interest::WRITABLE)?;
    let mut within_line = false;
    while let Some(bytes) = inbox.recv().await.filter(|bytes| !bytes.is_empty()) {
        if write_all(&stdin, &bytes).await.is_err() {
            return Ok(());
        }
        within_line = !matches!(bytes.last(), Some(b'\n' | b'\r'));
        let _ = frames.send(Frame::Taken).await;
    }
    // A terminal cannot be half closed. Its end-of-file key first completes an unfinished line.
    if let Some(Ok(settings)) = terminal.map(tcgetattr) {
        let key = settings.special_codes[SpecialCodeIndex::VEOF];
        let _ = write_all(&stdin, &[key; 2][..1 + usize::from(within_line)]).await;
    }
    Ok(())
}

async fn write_all(end: &AsyncFd<OwnedFd>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[end.async_io(Interest::WRITABLE, |end| Ok(rustix::io::write(end, bytes)?)).await?..];
    }
    Ok(())
}

/// Sends an output until it ends, or until the command has exited and what it wrote has been sent.
async fn forward(
    output: Option<OwnedFd>,
    frame: fn(Vec<u8>) -> Frame,
    frames: &mpsc::Sender<Frame>,
    mut exited: watch::Receiver<bool>,
) -> Result<(), Error> {
    let Some(output) = output else { return Ok(()) };
    let output = register(output, Interest::READABLE)?;
    let (mut buffer, mut left_over) = (vec![0; MAX_PAYLOAD], 0);
    while left_over < MAX_LEFT_OVER {
        let mut read = |end: &OwnedFd| Ok(rustix::io::read(end, &mut buffer[..])?);
        // Both are cancel-safe: the read happens only in the poll that returns it.
        let count = tokio::select! {
            biased;
            _ = exited.wait_for(|&exited| exited) => None,
            count = output.async_io(Interest::READABLE, &mut read) => Some(count?),
        };
        let count = count.unwrap_or_else(|| {
            let count = read(output.get_ref()).unwrap_or(0);
            left_over += count;
            count
        });
        if count == 0 {
            break;
        }
        frames.send(frame(buffer[..count].to_vec())).await.map_err(|_| Error::Gone)?;
    }
    Ok(())
}
