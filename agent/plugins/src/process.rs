//! Starts a plugin with the handshake of HashiCorp's go-plugin, or finds the one that an earlier agent started.
//!
//! A plugin outlives the agent, so that a start which it has begun goes on, and so do the tasks that it has forked.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{CWD, Mode};
use serde::{Deserialize, Serialize};
use taskward_runtime::blocking::{aside, register};
use taskward_runtime::digest::digest;
use taskward_runtime::records::{read_record, write_record};
use taskward_sys::cgroup::Cgroup;
use taskward_sys::process::{self, Pidfd};
use taskward_sys::{On, children, clock};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Interest};
use tokio::net::unix::pipe;

/// A plugin refuses to run without this, which only shows that it was not started by hand.
const COOKIE: (&str, &str) =
    ("NOMAD_PLUGIN_MAGIC_COOKIE", "e4327c2e01eabfd75a8a67adb114fb34a757d57eee7728d857a8cec6e91a7255");
const PROTOCOL_VERSION: &str = "2";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_LINE_BYTES: u64 = 4096;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    pub pid: u32,
    /// On `CLOCK_BOOTTIME`. A process that started later has reused the pid.
    started_by: Duration,
    pub socket: PathBuf,
    /// A digest of the program and its settings, which is set once the plugin has taken those.
    pub configured: Option<u64>,
}

pub struct Process {
    pub record: Record,
    pidfd: Pidfd,
    /// Its standard output and error.
    output: BufReader<pipe::Receiver>,
    last_line: String,
}

/// Plugins are beside the tree of runs, where the end of the agent's systemd unit does not reach them.
pub fn cgroup(tree: &Cgroup) -> Cgroup {
    Cgroup::at(tree.path().with_extension("plugins"))
}

/// Changes when the program or its settings do. This blocks.
pub fn stamp(program: &Path, settings: &taskward_config::Plugin) -> Result<u64> {
    let file = program
        .metadata()
        .map_err(|error| anyhow::anyhow!("its file {} cannot be read: {error}", program.display()))?;
    Ok(digest(&[
        &format!("{} {} {}", file.ino(), file.ctime(), file.ctime_nsec()),
        &settings.args.join("\0"),
        &settings.config.to_string(),
    ]))
}

impl Record {
    pub fn read(directory: &Path) -> Self {
        read_record(&directory.join("process")).unwrap_or_default()
    }

    pub fn write(&self, directory: &Path) -> Result<()> {
        Ok(write_record(&directory.join("process"), &serde_json::to_string(self)?)?)
    }

    fn open(&self) -> Option<Pidfd> {
        let pidfd = Pidfd::open(self.pid).ok()??;
        let is_same = process::start_time(self.pid).is_some_and(|started| started <= self.started_by);
        (is_same && !pidfd.wait_for_exit(Duration::ZERO)).then_some(pidfd)
    }

    /// Kills only the plugin itself. Returns once it is gone, so that there are never two. This blocks.
    pub fn kill(&self) -> Result<()> {
        if let Some(pidfd) = self.open() {
            pidfd.signal(rustix::process::Signal::KILL.as_raw())?;
            ensure!(pidfd.wait_for_exit(KILL_TIMEOUT), "its process {} outlives SIGKILL", self.pid);
        }
        let _ = fs::remove_file(&self.socket);
        Ok(())
    }
}

impl Process {
    /// The running plugin, if it has been set up with this stamp.
    pub fn find(directory: &Path, stamp: u64) -> Option<Self> {
        let record = Some(Record::read(directory)).filter(|record| record.configured == Some(stamp))?;
        Some(Self {
            pidfd: record.open()?,
            record,
            output: open_output(directory).ok()?,
            last_line: String::new(),
        })
    }

    /// Starts the plugin in the place of any earlier one, and waits for its handshake.
    pub async fn start(directory: &Path, cgroup: Cgroup, mut command: Command) -> Result<Self> {
        let own = directory.to_owned();
        let record = aside(move || {
            Record::read(&own).kill()?;
            let pipe = own.join("output");
            fs::create_dir_all(&own).on("create", &own)?;
            let _ = fs::remove_file(&pipe);
            rustix::fs::mkfifoat(CWD, &pipe, Mode::RUSR | Mode::WUSR).on("create", &pipe)?;
            // A plugin that can read its own pipe gets no SIGPIPE while there is no agent.
            let output = File::options().read(true).write(true).open(&pipe).on("open", &pipe)?;
            command
                .envs([COOKIE, ("PLUGIN_PROTOCOL_VERSIONS", PROTOCOL_VERSION)])
                .env_remove("NOTIFY_SOCKET");
            command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
            let pid = spawn_in(&cgroup, &mut command)?;
            let record = Record { pid, started_by: clock::since_boot(), ..Record::default() };
            record.write(&own).map(|()| (record, output))
        });
        // Our copy of the pipe keeps the last words of a plugin that has ended already.
        let (record, _pipe) = record.await??;
        let output = open_output(directory)?;
        let Some(pidfd) = record.open() else {
            let mut text = [0; MAX_LINE_BYTES as usize];
            let length = rustix::io::read(output.get_ref(), &mut text[..]).unwrap_or(0);
            bail!(
                "it ended at once: {}",
                String::from_utf8_lossy(&text[..length]).trim().lines().last().unwrap_or_default()
            );
        };
        let mut process = Self { record, pidfd, output, last_line: String::new() };
        let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, process.handshake()).await;
        process.record.socket = handshake
            .ok()
            .with_context(|| format!("it did not say where it listens within {HANDSHAKE_TIMEOUT:?}"))??;
        process.record.write(directory).map(|()| process)
    }

    async fn handshake(&mut self) -> Result<PathBuf> {
        loop {
            match self.next_line().await?.split('|').collect::<Vec<_>>()[..] {
                ["1", PROTOCOL_VERSION, "unix", socket, "grpc", ..] => return Ok(socket.into()),
                ["1", version, network, _, protocol, ..] => bail!(
                    "it speaks version {version} of {protocol} over {network}, which is not a driver's protocol"
                ),
                _ => {}
            }
        }
    }

    /// Fails once the process has ended.
    async fn next_line(&mut self) -> Result<&str> {
        let ended = register(self.pidfd.as_fd().try_clone_to_owned()?, Interest::READABLE)?;
        let (mut line, mut output) = (Vec::new(), (&mut self.output).take(MAX_LINE_BYTES));
        tokio::select! {
            biased;
            read = output.read_until(b'\n', &mut line) => drop(read?),
            _ = ended.readable() => match self.last_line.is_empty() {
                true => bail!("its process ended"),
                false => bail!("its process ended, after it had printed: {}", self.last_line),
            },
        }
        self.last_line = String::from_utf8_lossy(&line).trim().into();
        Ok(&self.last_line)
    }

    /// Passes the plugin's log on to ours, until its process ends.
    pub async fn relay_log(&mut self, plugin: &str) -> Result<std::convert::Infallible> {
        loop {
            let line = self.next_line().await?;
            let Ok(mut fields) = serde_json::from_str::<serde_json::Map<_, _>>(line) else {
                tracing::info!(plugin, "{line}");
                continue;
            };
            let [level, message] = ["@level", "@message"].map(|key| fields.remove(key).unwrap_or_default());
            let (message, error) =
                (message.as_str().unwrap_or_default(), fields.get("error").and_then(|it| it.as_str()));
            match level.as_str() {
                Some("error" | "warn") => tracing::warn!(plugin, error, "{message}"),
                Some("info") => tracing::info!(plugin, "{message}"),
                // A plugin always logs everything, and those lines may hold a task's configuration.
                _ => tracing::debug!(plugin, "{message}"),
            }
            // Such a line does not explain a crash.
            self.last_line.clear();
        }
    }
}

/// Starts a process that is to outlive the agent, and returns its pid. This blocks.
pub fn spawn_in(cgroup: &Cgroup, command: &mut Command) -> Result<u32> {
    cgroup.ensure()?;
    let program = command.get_program().to_owned();
    let (child, _claim) = children::spawn(command.process_group(0).current_dir("/"))
        .map_err(|error| anyhow::anyhow!("its file {} cannot be executed: {error}", program.display()))?;
    // This fails if the process has ended already, which the caller finds out.
    let _ = cgroup.add(child.id());
    Ok(child.id())
}

fn open_output(directory: &Path) -> Result<BufReader<pipe::Receiver>> {
    Ok(BufReader::new(pipe::OpenOptions::new().read_write(true).open_receiver(directory.join("output"))?))
}
