//! `dev`: one job on a throwaway agent, with everything on screen.

use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use taskward_operations::types::{AgentInfo, Allocation, JobReport};
use taskward_runtime::blocking::aside;
use taskward_supervisor::layout::Layout;
use taskward_supervisor::logs::Stream;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;

use super::client::Client;
use super::job_file::{self, JobFile};
use super::logs::{Form, Source};
use super::progress::{Watch, check_outcome};
use super::{block_on, require_root};

pub fn run(args: &job_file::Args, config: &[PathBuf], data_dir: Option<PathBuf>) -> Result<()> {
    let file = JobFile::read(args)?;
    file.check()?;
    require_root("running a job makes cgroups and loads BPF programs")?;

    block_on(async {
        // Catch signals from before there is anything to clean up until the cleanup is done.
        let mut interrupts = Interrupts::catch()?;
        let scratch = Scratch::new(data_dir)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("taskward").args(["agent", "--throwaway", "--data-dir"]).arg(&scratch.path);
        command.args(config.iter().flat_map(|path| ["--config".as_ref(), path.as_os_str()]));
        // The agent gets its own process group, so that Ctrl-C reaches only us.
        let spawned = command.stdin(Stdio::null()).stdout(Stdio::null()).process_group(0).spawn();

        let result = match spawned.context("start the agent") {
            Ok(mut agent) => {
                let result = show(&Client::new(&scratch.path), &file, &mut agent, &mut interrupts).await;
                let _ = agent.kill().and_then(|()| agent.wait());
                result
            }
            Err(error) => Err(error),
        };
        aside(move || scratch.remove()).await.flatten().and(result)
    })
}

/// A data directory that is ours alone to destroy.
struct Scratch {
    path: PathBuf,
    /// The directory already existed and was empty, so it is not removed.
    existed: bool,
}

impl Scratch {
    /// A directory that is in use, perhaps by the real agent, gets a new one inside it.
    fn new(given: Option<PathBuf>) -> Result<Self> {
        let inside = |parent: &Path| -> Result<Self> {
            let mut builder = tempfile::Builder::new();
            let builder = builder.prefix("taskward-dev-").permissions(std::fs::Permissions::from_mode(0o711));
            let dir = builder
                .tempdir_in(parent)
                .with_context(|| format!("create a directory in {}", parent.display()))?;
            Ok(Self { path: dir.keep(), existed: false })
        };
        match given {
            None => inside(&std::env::temp_dir()),
            Some(path) if !path.exists() => Ok(Self { path, existed: false }),
            Some(path) if path.read_dir().is_ok_and(|mut entries| entries.next().is_none()) => {
                Ok(Self { path, existed: true })
            }
            Some(path) => inside(&path),
        }
    }

    fn remove(self) -> Result<()> {
        if !self.path.exists() {
            return Ok(());
        }
        crate::daemon::teardown::run(&Layout::open(&self.path)?)?;
        let remove = || {
            for entry in self.path.read_dir()? {
                let entry = entry?;
                if entry.file_type()?.is_dir() {
                    std::fs::remove_dir_all(entry.path())?
                } else {
                    std::fs::remove_file(entry.path())?
                }
            }
            if self.existed { Ok(()) } else { std::fs::remove_dir(&self.path) }
        };
        remove().with_context(|| format!("remove {}", self.path.display()))
    }
}

struct Interrupts([Signal; 3]);

impl Interrupts {
    fn catch() -> Result<Self> {
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ]))
    }

    async fn next(&mut self) {
        futures_util::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}

async fn show(client: &Client, file: &JobFile, agent: &mut Child, interrupts: &mut Interrupts) -> Result<()> {
    tokio::select! {
        ready = wait_until_ready(client, agent) => ready?,
        () = interrupts.next() => return Ok(()),
    }
    let watch = Watch::from_now(client, &file.job.key).await;
    file.submit(client).await?;

    let mut ended = std::pin::pin!(follow(client, watch, file.job.is_template()));
    tokio::select! {
        end = &mut ended => return end.and_then(|report| check_outcome(&file.job.key.id.0, &report.allocations, &report)),
        () = interrupts.next() => remark!("Stopping the job. Interrupt again to kill it."),
    }
    tokio::select! {
        stopped = async { client.stop(&file.job.key).await.and(ended.await) } => stopped.map(drop),
        () = interrupts.next() => Ok(()),
    }
}

async fn wait_until_ready(client: &Client, agent: &mut Child) -> Result<()> {
    loop {
        if let Ok(info) = client.get::<AgentInfo>("/v1/taskward/agent").await {
            info.bpf.shortfall().iter().for_each(|shortfall| remark!("warning: {shortfall}"));
            return Ok(());
        }
        if agent.try_wait()?.is_some() {
            bail!("the agent could not start");
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Shows events and output until every allocation has ended.
async fn follow(client: &Client, mut watch: Watch<'_>, is_template: bool) -> Result<JobReport> {
    let (mut followed, mut printers) = (HashSet::new(), JoinSet::new());
    loop {
        let report = watch.next().await?;
        let allocs = &report.allocations;
        for alloc in allocs.iter().filter(|alloc| followed.insert(alloc.id)) {
            for (task, stream) in
                alloc.task_states.keys().flat_map(|task| Stream::BOTH.map(|stream| (task.clone(), stream)))
            {
                let label =
                    if allocs.len() > 1 { format!("{} {task}", alloc.id.short()) } else { task.to_string() };
                let source = Source {
                    alloc: alloc.id,
                    task,
                    stream,
                    tail: None,
                    follow: true,
                    form: Form::Labelled(label),
                };
                printers.spawn(source.print(client.clone()));
            }
        }
        // A throwaway agent does not wait to reschedule: the failure is what its user wants to see.
        let is_over = allocs.iter().all(Allocation::has_ended) && (report.stop || !is_template);
        if is_over {
            return printers.join_all().await.into_iter().collect::<Result<()>>().map(|()| report);
        }
    }
}
