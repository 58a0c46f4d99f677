//! Runs one of a job's scripts in its task, and collects the result.

use std::sync::LazyLock;
use std::time::Duration;

use taskward_model::lifecycle::Input;
use taskward_runtime::backoff::Backoff;
use taskward_runtime::budget::Budget;
use taskward_runtime::context::TaskContext;
use taskward_runtime::driver::Drivers;
use taskward_runtime::exec::wire::{Frame, Request};
use taskward_runtime::exec::{Command, Error, Slot, relay};
use taskward_supervisor::exec::Ends;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

const MAX_OUTPUT: usize = 4096;

/// A script holds its pipes and a pidfd, and a few more descriptors while it starts.
static SCRIPTS: LazyLock<Budget> = LazyLock::new(|| Budget::of_descriptors(8, 128));

/// Returns the script's exit code and the start of its output, or `None` if it took longer than its time limit.
///
/// It waits while the node is too busy to start the script, which does not count against the limit. Dropping the future
/// kills the script.
pub async fn run(
    drivers: &Drivers,
    context: &TaskContext,
    command: &[String],
    time_limit: Duration,
) -> Result<Option<(u8, String)>, Error> {
    let notice = async |text| context.tell(Input::Notice(context.name.clone(), text)).await;
    let (job, mut backoff) = (context.alloc.family(), Backoff::default());
    loop {
        let busy = notice("A script of its waits for a turn, since many are running on this node".into());
        let slot = Slot::Script(SCRIPTS.take_or_report(&job, busy).await);
        let request =
            Request { task: context.name.0.clone(), command: command.to_vec(), action: None, terminal: None };
        match drivers.exec(context.clone(), request, slot).await {
            Err(error) if error.is_shortage() => {
                notice(format!("A script of its waits, since it cannot be started yet: {error}")).await
            }
            started => return timeout(time_limit, collect(started?)).await.ok().transpose(),
        }
        backoff.pause().await;
    }
}

async fn collect((command, ends): (Command, Ends)) -> Result<(u8, String), Error> {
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
