//! `logs`.

use anyhow::Result;
use serde_json::json;
use taskward_supervisor::logs::Stream;

use super::client::Client;
use super::{output, target};

/// Output with no line break is cut into lines of this size.
const MAX_LINE: usize = 64 * 1024;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "JOB|ALLOC")]
    target: String,
    task: Option<String>,
    /// Go on printing until the task has ended
    #[arg(short, long)]
    follow: bool,
    /// Its standard error, and not its standard output
    #[arg(long)]
    stderr: bool,
    /// Print a JSON object for each line
    #[arg(long)]
    json: bool,
}

pub async fn run(client: &Client, args: Args) -> Result<()> {
    let allocs = target::resolve(client, &args.target).await?;
    let (alloc, task) = target::task(&allocs, &args.target, args.task)?;
    let state = allocs.iter().find(|it| it.id == alloc).and_then(|it| it.task_states.get(&task));
    if let Some(event) =
        state.into_iter().flat_map(|state| &state.events).find(|event| event.kind == "Collected")
    {
        let kept = taskward_runtime::kept_output::MAX_BYTES >> 10;
        remark!("{}. At most the last {kept} KiB of this output remain.", event.display_message);
    }
    let stream = if args.stderr { Stream::Stderr } else { Stream::Stdout };
    let print = |line: &[u8]| {
        let line = String::from_utf8_lossy(line);
        say!("{}", json!({"AllocID": alloc, "Task": task, "Stream": stream.to_string(), "Line": line}));
    };
    let mut lines = Lines::default();
    let copy = client.logs(alloc, &task, stream, args.follow, |bytes| {
        if args.json {
            lines.feed(bytes, print)
        } else {
            output::write(bytes)
        }
        output::is_open()
    });
    tokio::select! {
        copied = copy => copied?,
        () = output::closed() => {}
    }
    lines.finish(print);
    Ok(())
}

/// Cuts output into lines, without their breaks.
#[derive(Default)]
pub struct Lines(Vec<u8>);

impl Lines {
    pub fn feed(&mut self, bytes: &[u8], mut take: impl FnMut(&[u8])) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.0.extend(piece);
            if self.0.pop_if(|last| *last == b'\n').is_some() || self.0.len() >= MAX_LINE {
                take(&std::mem::take(&mut self.0));
            }
        }
    }

    pub fn finish(self, take: impl FnOnce(&[u8])) {
        if !self.0.is_empty() {
            take(&self.0);
        }
    }
}
