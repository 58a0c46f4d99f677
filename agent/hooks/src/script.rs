//! Runs one of a job's scripts in its task, and collects the result.

use taskward_runtime::context::TaskContext;
use taskward_runtime::driver::Drivers;
use taskward_runtime::exec::wire::{Frame, Request};
use taskward_runtime::exec::{Error, relay};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const MAX_OUTPUT: usize = 4096;

/// Returns the script's exit code and the start of its output. Dropping the future kills the script.
pub async fn run(
    drivers: &Drivers,
    context: TaskContext,
    command: Vec<String>,
) -> Result<(u8, String), Error> {
    let request = Request { task: context.name.0.clone(), command, terminal: None };
    let (command, ends) = drivers.exec(context, request).await?;
    let (mut near, far) = tokio::io::duplex(MAX_OUTPUT);
    let listen = async move {
        // An empty frame ends its input.
        near.write_all(&Frame::Stdin(Vec::new()).encode()).await?;
        let (mut buffer, mut output) = (Vec::new(), Vec::new());
        loop {
            match Frame::take(&mut buffer).map_err(std::io::Error::other)? {
                Some(Frame::Stdout(bytes) | Frame::Stderr(bytes)) => {
                    output.extend(bytes.iter().take(MAX_OUTPUT - output.len()))
                }
                Some(Frame::Exit(code)) => return Ok((code, String::from_utf8_lossy(&output).into_owned())),
                Some(Frame::Failed(cause)) => return Err(Error::NotStarted(cause)),
                None if near.read_buf(&mut buffer).await? == 0 => {
                    return Err(Error::NotStarted("its exit was not seen".into()));
                }
                _ => {}
            }
        }
    };
    tokio::join!(listen, relay::run(far, command, ends)).0
}
