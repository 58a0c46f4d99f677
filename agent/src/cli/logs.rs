//! `logs`.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use serde_json::json;
use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_operations::types::{Allocation, NoteKind};
use taskward_supervisor::logs::Stream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::client::{Client, Refused, encoded};
use super::format::printable;
use super::output;
use super::target::{self, Target};

/// Output with no line break is cut into lines of this size.
const MAX_LINE: usize = 64 * 1024;

/// Each stream keeps a connection, and the agent takes only so many. The rest wait their turn.
static STREAMS: Semaphore = Semaphore::const_new(150);

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    #[arg(value_name = "JOB|ALLOC")]
    target: String,
    task: Option<String>,
    /// Go on printing, also through restarts and deployments, until the job or the allocation has ended
    #[arg(short, long)]
    follow: bool,
    /// Begin with the last N lines of each stream
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<u64>,
    /// Its standard output, which is the default
    #[arg(long)]
    stdout: bool,
    /// Its standard error; with --stdout, both
    #[arg(long)]
    stderr: bool,
    /// Every allocation and task, and both streams unless one is named
    #[arg(short, long)]
    all: bool,
    /// Print a JSON object for each line
    #[arg(long)]
    json: bool,
}

/// One stream of one task, and how to print it.
pub struct Source {
    pub alloc: AllocId,
    pub task: TaskName,
    pub stream: Stream,
    pub tail: Option<u64>,
    pub follow: bool,
    pub form: Form,
}

pub enum Form {
    Raw,
    Json,
    /// Each line has this before it, and then `|`, or `!` for standard error.
    Labelled(String),
}

impl Source {
    pub async fn print(self, client: Client) -> Result<()> {
        let Self { alloc, task, stream, tail, follow, form } = self;
        let _turn = STREAMS.acquire().await?;
        let print = |line: &[u8]| {
            let line = String::from_utf8_lossy(line);
            match &form {
                Form::Labelled(label) => {
                    say!("{label} {} {line}", if stream == Stream::Stderr { '!' } else { '|' })
                }
                _ => say!(
                    "{}",
                    json!({"AllocID": alloc, "Task": task, "Stream": stream.to_string(), "Line": line})
                ),
            }
        };
        let tail = tail.map(|lines| format!("&lines={lines}")).unwrap_or_default();
        let path = format!(
            "/v1/client/fs/logs/{alloc}?task={}&type={stream}&follow={follow}&plain=true{tail}",
            encoded(&task.0)
        );
        let mut lines = Lines::default();
        let take = |bytes: &[u8]| {
            if let Form::Raw = form {
                output::write(bytes)
            } else {
                lines.feed(bytes, print)
            }
            output::is_open()
        };
        client.stream(&path, take).await?;
        lines.finish(print);
        Ok(())
    }
}

impl Args {
    fn sources(&self, alloc: &Allocation, tail: Option<u64>) -> Vec<Source> {
        let streams: &[Stream] = match (self.stdout, self.stderr, self.all) {
            (true, true, _) | (false, false, true) => &Stream::BOTH,
            (false, true, _) => &[Stream::Stderr],
            (_, false, _) => &[Stream::Stdout],
        };
        let mut sources = Vec::new();
        for (task, state) in
            alloc.task_states.iter().filter(|(name, _)| self.task.as_ref().is_none_or(|task| *task == name.0))
        {
            if let Some(event) = state.events.iter().find(|event| event.kind == "Collected") {
                let kept = taskward_runtime::kept_output::MAX_BYTES >> 10;
                remark!("{}. At most the last {kept} KiB of this output remain.", event.display_message);
            }
            let form = || match () {
                () if self.json => Form::Json,
                () if self.all => {
                    Form::Labelled(printable(&format!("{} {} {task}", alloc.id.short(), alloc.name)))
                }
                () if streams.len() > 1 => Form::Labelled(printable(&task.0)),
                () => Form::Raw,
            };
            let (alloc, follow) = (alloc.id, self.follow);
            sources.extend(streams.iter().map(|&stream| Source {
                alloc,
                task: task.clone(),
                stream,
                tail,
                follow,
                form: form(),
            }));
        }
        sources
    }
}

pub async fn run(client: &Client, mut args: Args) -> Result<()> {
    let target = target::find(client, &args.target).await?;
    let job = match &target {
        Target::Job(job) => Some(job.clone()),
        Target::Alloc(_) => None,
    };
    let mut allocs = target.allocs(client).await?;
    if !args.all {
        let (alloc, task) = target::task(&allocs, &args.target, args.task.take())?;
        allocs.retain(|it| it.id == alloc);
        args.task = Some(task.0);
    }
    let sources: Vec<_> = allocs.iter().flat_map(|alloc| args.sources(alloc, args.tail)).collect();
    ensure!(
        !sources.is_empty(),
        "{} has no {}",
        args.target,
        args.task.as_ref().map_or("allocations".into(), |task| format!("task {task:?}"))
    );

    let print = async {
        let mut printers = JoinSet::new();
        for source in sources {
            if args.follow {
                printers.spawn(source.print(client.clone()));
            } else {
                source.print(client.clone()).await?;
            }
        }
        if let Some(job) = job.filter(|_| args.follow) {
            follow_job(client, &args, &job, &allocs, &mut printers).await?;
        }
        printers.join_all().await.into_iter().collect()
    };
    tokio::select! {
        printed = print => printed,
        () = output::closed() => Ok(()),
    }
}

/// Adds the allocations that come after the first ones. Without `--all`, those are the successors of one, in turn.
async fn follow_job(
    client: &Client,
    args: &Args,
    job: &JobKey,
    first: &[Allocation],
    printers: &mut JoinSet<Result<()>>,
) -> Result<()> {
    let (mut seen, mut index): (HashSet<_>, _) = (first.iter().map(|alloc| alloc.id).collect(), 0);
    let newest = first.iter().map(|alloc| alloc.create_index).max();
    while output::is_open() {
        while let Some(printed) = if args.all { printers.try_join_next() } else { printers.join_next().await }
        {
            printed??;
        }
        let report = match client.report(job, index).await {
            // The job has been purged.
            Err(error) if error.is::<Refused>() => break,
            other => other?,
        };
        index = report.index;
        let is_next = |alloc: &&Allocation| {
            (!alloc.has_ended() || Some(alloc.create_index) > newest)
                && (args.all || first.iter().any(|it| it.name == alloc.name))
        };
        let next = report.allocations.iter().filter(is_next).filter(|alloc| seen.insert(alloc.id));
        for alloc in next.take(if args.all { usize::MAX } else { 1 }) {
            if !args.all {
                remark!("Going on with {} {}.", alloc.id.short(), printable(&alloc.name));
            }
            args.sources(alloc, None)
                .into_iter()
                .for_each(|source| _ = printers.spawn(source.print(client.clone())));
        }
        if printers.is_empty() && !report.notes.iter().any(|note| note.kind == NoteKind::Reschedule) {
            break;
        }
    }
    Ok(())
}

/// Cuts output into lines, without their breaks.
#[derive(Default)]
struct Lines(Vec<u8>);

impl Lines {
    fn feed(&mut self, bytes: &[u8], mut take: impl FnMut(&[u8])) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.0.extend(piece);
            if self.0.pop_if(|last| *last == b'\n').is_some() || self.0.len() >= MAX_LINE {
                take(&std::mem::take(&mut self.0));
            }
        }
    }

    fn finish(self, take: impl FnOnce(&[u8])) {
        if !self.0.is_empty() {
            take(&self.0);
        }
    }
}
