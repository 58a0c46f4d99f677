//! Each run of a plugin's tasks, from the request to start it until the plugin has removed it.
//!
//! A run's record is written before the plugin is asked, and the plugin is asked only once. A new agent carries on from
//! the record, and a new process of the plugin is given the run's handle. The files are in memory, since a handle holds
//! the task's environment.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use taskward_grpc::driver::{self as wire, Started, Status, TaskId, Waited};
use taskward_grpc::{Client, Code};
use taskward_model::lifecycle::{Exit, Input, Outcome, Witness};
use taskward_runtime::backoff::Backoff;
use taskward_runtime::blocking::aside;
use taskward_runtime::budget::Permit;
use taskward_runtime::capabilities::Isolation;
use taskward_runtime::context::TaskContext;
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::hook_state::NoRoom;
use taskward_runtime::naming;
use taskward_runtime::records::{read_record, write_record};
use taskward_runtime::report::{Report, Reporter, RunUse};
use taskward_supervisor::protocol::{self, ExternalProcess, RunId};
use taskward_sys::clock;
use tokio::sync::{Mutex, SetOnce, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::ask::{self, Answer};
use crate::find::Marks;
use crate::plugin::{CALL_TIMEOUT, Connection, Plugin};
use crate::{BRIEF, process, request};

/// How long a task may take to appear after its plugin has died in the middle of starting it.
const STRAGGLER_TIMEOUT: Duration = Duration::from_secs(3);
const DESTROY_TIMEOUT: Duration = Duration::from_mins(2);
/// How often a healthy plugin may fail a call about a run before we take it that the plugin has lost the run.
const ATTEMPTS: u32 = 4;
const REPEAT: Duration = Duration::from_millis(200);
const MAX_EVENT_BYTES: usize = 500;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    run: RunId,
    /// The id that the plugin knows it by.
    pub id: String,
    pub marks: Marks,
    /// The process of the plugin that was asked to start it.
    asked: u32,
    /// Set once we have looked for its process.
    process: Option<ExternalProcess>,
    address: Option<IpAddr>,
    /// How it ended, or why it did not start, by the plugin's account.
    outcome: Option<Outcome>,
}

pub struct Run {
    pub id: String,
    plugin: Arc<Plugin>,
    path: PathBuf,
    record: watch::Sender<Record>,
    /// The process of the plugin that knows the run.
    known_to: Mutex<u32>,
    is_released: SetOnce<()>,
}

pub struct Runs {
    plugin: Arc<Plugin>,
    reporter: Reporter,
    all: watch::Sender<BTreeMap<RunId, Arc<Run>>>,
    is_awake: Once,
}

impl Record {
    /// The records in a plugin's directory, each with its path.
    pub fn all(directory: &Path) -> impl Iterator<Item = (PathBuf, Self)> {
        let paths = std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
        paths
            .filter(|path| path.extension().is_some_and(|it| it == "run"))
            .filter_map(|path| read_record::<Option<Self>>(&path).ok()?.map(|record| (path, record)))
    }
}

/// The request that makes a new process of the plugin know a run. `None` if the plugin never gave a handle.
pub fn recovery(record: &Path, id: &str) -> Option<wire::Recover> {
    match ask::decode(&std::fs::read(record.with_extension("answer")).ok()?) {
        Answer::Given(Started { handle, .. }) if !handle.is_empty() => {
            Some(wire::Recover { id: id.into(), handle })
        }
        _ => None,
    }
}

impl Runs {
    pub fn load(plugin: &Arc<Plugin>, reporter: &Reporter) -> Arc<Self> {
        let runs = Record::all(&plugin.directory)
            .map(|(path, record)| (record.run.clone(), Run::new(plugin, path, record)));
        let all = watch::Sender::new(runs.collect());
        Arc::new(Self { plugin: Arc::clone(plugin), reporter: reporter.clone(), all, is_awake: Once::new() })
    }

    /// Starts the plugin, and carries on with an earlier agent's runs, unless that has been done.
    pub fn wake(self: &Arc<Self>) {
        self.is_awake.call_once(|| {
            let this = Arc::clone(self);
            tokio::spawn(async move { tokio::join!(this.plugin.keep_running(), this.relay_events()) });
            for run in self.all.borrow().values() {
                tokio::spawn(Arc::clone(self).follow(Arc::clone(run), None));
            }
        });
    }

    pub fn get(&self, id: &RunId) -> Option<Arc<Run>> {
        self.all.borrow().get(id).cloned()
    }

    /// Waits until the plugin has removed the task's earlier runs, so that there are never two.
    pub async fn await_earlier(&self, id: &RunId) {
        let earlier = RunId { number: 0, ..id.clone() }..id.clone();
        let _ = self.all.subscribe().wait_for(|all| all.range(earlier.clone()).next().is_none()).await;
    }

    /// Asks the plugin to start the run. If this is dropped, either nothing has happened or the run is followed.
    pub async fn begin(
        self: &Arc<Self>,
        context: &TaskContext,
        connection: &Connection,
        permit: Permit,
    ) -> Result<Arc<Run>> {
        let token = uuid::Uuid::new_v4().simple().to_string();
        let id = format!("{}/{}/{}", context.alloc.state.id, context.id().task.name, &token[..8]);
        let (plugin, own, names) = (Arc::clone(&self.plugin), context.clone(), (id.clone(), token.clone()));
        let make = move || {
            let secrets = own
                .task_dir()
                .join("secrets")
                .symlink_metadata()
                .ok()
                .filter(|_| own.driver.isolation == Isolation::Image);
            let device =
                secrets.map(|it| format!("{}:{}", rustix::fs::major(it.dev()), rustix::fs::minor(it.dev())));
            request::make(&plugin, &own, &names.0, &names.1)
                .map(|task| (wire::Start { task: Some(task) }, device))
        };
        let hindered =
            |error: anyhow::Error| StartError::Driver { message: format!("{error:#}"), is_retryable: true };
        let (request, secrets) = aside(make).await.map_err(hindered)??;

        let path = self.plugin.directory.join(&token).with_extension("run");
        let marks = Marks { since: clock::since_boot(), token, secrets };
        let record = Record {
            run: context.id(),
            id,
            marks,
            asked: connection.process.pid,
            process: None,
            address: None,
            outcome: None,
        };
        check_room(&self.plugin.directory)
            .and_then(|()| Ok(write_record(&path, &serde_json::to_string(&record)?)?))
            .map_err(hindered)?;
        let run = Run::new(&self.plugin, path, record);
        self.all.send_modify(|all| _ = all.insert(context.id(), Arc::clone(&run)));
        tokio::spawn(
            Arc::clone(self)
                .follow(Arc::clone(&run), Some((request, connection.process.socket.clone(), permit))),
        );
        Ok(run)
    }

    /// `request` is `None` for a run of an earlier agent.
    async fn follow(self: Arc<Self>, run: Arc<Run>, request: Option<(wire::Start, PathBuf, Permit)>) {
        let (id, is_inherited) = (run.record.borrow().run.clone(), request.is_none());
        let mut turn = None;
        if let Some((request, socket, permit)) = request {
            let (file, cgroup) = (run.path.with_extension("answer"), process::cgroup(&self.plugin.host.tree));
            if let Err(error) = aside(move || ask::begin(&file, &socket, &cgroup, &request)).await.flatten() {
                run.change(|record| record.outcome = Some(Outcome::Hindered(format!("{error:#}"))));
            }
            turn = Some(permit);
        }
        run.take_answer().await;
        drop(turn);

        let watch = async {
            run.await_exit().await;
            while run.record.borrow().process.as_ref().is_some_and(|process| process.proof.is_none()) {
                self.reporter.send(Report::Ended(id.clone())).await;
                sleep(REPEAT).await;
            }
            std::future::pending().await
        };
        let outdated = async {
            // The earlier agent may have stored the run's end, and died before it had removed the run.
            while is_inherited && self.reporter.use_of(id.clone(), true).await == RunUse::Needed {
                sleep(CALL_TIMEOUT).await;
            }
        };
        tokio::select! {
            _ = run.is_released.wait() => {}
            () = outdated, if is_inherited => {}
            () = watch => {}
        }

        run.remove().await;
        self.all.send_modify(|all| _ = all.remove(&id));
    }

    async fn relay_events(&self) {
        loop {
            // A plugin need not have events.
            if let Ok(mut events) = self.plugin.connection().await.client.watch(wire::EVENTS, ()).await {
                while let Ok(Some(wire::Event { id, mut message })) = events.next().await {
                    let run = self
                        .all
                        .borrow()
                        .iter()
                        .find(|(_, run)| run.id == id)
                        .map(|(run, _)| run.task.clone());
                    if let Some((alloc, task)) = run.as_ref().and_then(naming::parse_task) {
                        message.truncate(message.floor_char_boundary(MAX_EVENT_BYTES));
                        self.reporter.send(Report::Input(alloc, Input::DriverEvent(task, message))).await;
                    }
                }
            }
            sleep(5 * REPEAT).await;
        }
    }
}

/// The supervisor needs the same tmpfs.
fn check_room(directory: &Path) -> anyhow::Result<()> {
    let tmpfs = rustix::fs::statvfs(directory)?;
    anyhow::ensure!(tmpfs.f_bfree > tmpfs.f_blocks / 4, NoRoom);
    Ok(())
}

impl Run {
    fn new(plugin: &Arc<Plugin>, path: PathBuf, record: Record) -> Arc<Self> {
        let (id, known_to) = (record.id.clone(), record.asked.into());
        Arc::new(Self {
            id,
            plugin: Arc::clone(plugin),
            path,
            record: watch::Sender::new(record),
            known_to,
            is_released: SetOnce::new(),
        })
    }

    fn change(&self, edit: impl FnOnce(&mut Record)) {
        self.record.send_modify(|record| {
            edit(record);
            let text = serde_json::to_string(record).unwrap_or_default();
            write_record(&self.path, &text).unwrap_or_else(|error| tracing::warn!("{error}"));
        });
    }

    async fn once(&self, holds: impl Fn(&Record) -> bool) -> Record {
        // The wait cannot fail while we hold the sender.
        let _ = self.record.subscribe().wait_for(holds).await;
        self.record.borrow().clone()
    }

    /// The run's process and its own address. `None` if it never ran.
    pub async fn started(&self) -> Result<Option<(ExternalProcess, Option<IpAddr>)>> {
        match self.once(|record| record.process.is_some() || record.outcome.is_some()).await {
            Record { process: Some(process), address, .. } => Ok(Some((process, address))),
            Record { outcome: Some(Outcome::Failed(message)), .. } => {
                Err(StartError::Driver { message, is_retryable: false })
            }
            Record { outcome: Some(Outcome::Hindered(message)), .. } => {
                Err(StartError::Driver { message, is_retryable: true })
            }
            _ => Ok(None),
        }
    }

    pub async fn ended(&self) -> Outcome {
        self.once(|record| record.outcome.is_some()).await.outcome.unwrap_or(Outcome::NeverRan)
    }

    pub fn release(&self) {
        let _ = self.is_released.set(());
    }

    /// Waits for a process of the plugin, and gives it the run's handle unless it has that.
    pub async fn client(&self) -> Client {
        self.connection().await.client
    }

    async fn connection(&self) -> Connection {
        let mut known_to = self.known_to.lock().await;
        let connection = self.plugin.connection().await;
        if *known_to != connection.process.pid
            && let Some(request) = recovery(&self.path, &self.id)
        {
            match connection.client.call(wire::RECOVER, request, CALL_TIMEOUT).await {
                Ok(()) => *known_to = connection.process.pid,
                Err(error) => tracing::warn!(task = self.id, "{error}"),
            }
        }
        connection
    }

    /// Returns whether the plugin has taken the request. It answers only when the task has stopped.
    pub async fn stop(&self, signal: String, time_limit: Duration) -> bool {
        let Ok(Ok(Some((process, _)))) = timeout(time_limit, self.started()).await else { return false };
        // A process that is watched can have a plain signal instead.
        let patience = if process.proof.is_some() { BRIEF.min(time_limit / 2) } else { time_limit };
        let Ok(client) = timeout(patience, self.client()).await else { return false };
        // Our own kill comes first, so that it is reported as ours.
        let request = wire::Stop {
            id: self.id.clone(),
            timeout: Some((time_limit + Duration::from_secs(1)).into()),
            signal,
        };
        client.call(wire::STOP, request, time_limit + CALL_TIMEOUT).await.is_ok()
    }

    pub async fn kill(&self) {
        if let Ok(Some(_)) = self.started().await {
            let request = wire::Stop {
                id: self.id.clone(),
                timeout: Some(Duration::ZERO.into()),
                signal: "SIGKILL".into(),
            };
            let _ = self.client().await.call(wire::STOP, request, CALL_TIMEOUT).await;
        }
    }

    /// Waits for the plugin's answer to the start, and looks for the task's process.
    async fn take_answer(&self) {
        let record = self.record.borrow().clone();
        if record.process.is_some() || record.outcome.is_some() {
            return;
        }
        let (mut found, mut outcome, mut address) = (None, None, None);
        match ask::wait(&self.path.with_extension("answer")).await {
            Answer::NeverAsked => return self.change(|record| record.outcome = Some(Outcome::NeverRan)),
            Answer::Given(Started { result, error, .. }) if result != 0 => {
                let failure = if result == Started::RETRY { Outcome::Hindered } else { Outcome::Failed };
                return self.change(|record| record.outcome = Some(failure(error.trim_end().into())));
            }
            Answer::Given(started) => {
                address = started.network.and_then(|network| network.address.parse().ok());
                found = self.find(&record).await;
            }
            Answer::Lost => {
                // Only its end makes sure that the plugin does not go on with the start.
                self.plugin.replace(record.asked).await;
                let until = Instant::now() + STRAGGLER_TIMEOUT;
                while found.is_none() && Instant::now() < until {
                    sleep(REPEAT).await;
                    found = self.find(&record).await;
                }
                let unknown = Exit::Unknown(
                    "its plugin ended in the middle of starting it, and it may have run".into(),
                );
                outcome = Some(Outcome::Exited(unknown));
            }
        }
        let (pid, proof) = found.unzip();
        let process = ExternalProcess {
            started: protocol::Started { pid, unix_nanos: clock::unix_nanos() },
            proof,
            stop_signal: None,
        };
        self.change(|record| {
            (record.process, record.address, record.outcome) = (Some(process), address, outcome)
        });
    }

    async fn find(&self, record: &Record) -> Option<(u32, String)> {
        let (tree, marks, run) = (self.plugin.host.tree.clone(), record.marks.clone(), record.run.cgroup());
        aside(move || marks.main_process(&tree, &tree.child(&run))).await.ok()?
    }

    async fn await_exit(&self) {
        let (mut backoff, mut failures) = (Backoff::default(), 0);
        while self.record.borrow().outcome.is_none() {
            let exit = match self.ask_for_exit().await {
                Ok(exit) => exit,
                Err(error) if !error.is_transient() && failures >= ATTEMPTS => {
                    Exit::Unknown(format!("its plugin has lost it: {error}"))
                }
                Err(error) => {
                    if !error.is_transient() {
                        (failures, *self.known_to.lock().await) = (failures + 1, 0);
                    }
                    backoff.pause().await;
                    self.plugin.healthy().await;
                    continue;
                }
            };
            self.change(|record| record.outcome = Some(Outcome::Exited(exit)));
        }
    }

    async fn ask_for_exit(&self) -> Result<Exit, taskward_grpc::Error> {
        let (Connection { client, process, .. }, id) =
            (self.connection().await, TaskId { id: self.id.clone() });
        // A plugin that finds a task gone may report 0 for an exit that it never saw. It then has no time for it.
        if process.pid != self.record.borrow().asked
            && let Ok(wire::Inspected { status: Some(Status { state: Status::EXITED, completed }) }) =
                client.call(wire::INSPECT, id.clone(), CALL_TIMEOUT).await
            && completed.is_none_or(|time| time.seconds <= 0)
        {
            return Ok(Exit::Unknown("it ended while its plugin was down".into()));
        }
        let Waited { exit, error } = client.call(wire::WAIT, id, Duration::MAX).await?;
        Ok(match exit.unwrap_or_default() {
            wire::Exit { oom_killed: true, .. } => Exit::OutOfMemory(Witness::Driver),
            wire::Exit { signal: signal @ 1..=64, .. } => Exit::Signal(signal as u8, Witness::Driver),
            wire::Exit { code: 0, .. } if !error.is_empty() => {
                Exit::Unknown(format!("its plugin says: {error}"))
            }
            wire::Exit { code, .. } => Exit::Code(code.try_into().unwrap_or(u8::MAX), Witness::Driver),
        })
    }

    /// Has the plugin remove what it keeps of the run, and makes sure that no process is left.
    async fn remove(&self) {
        let (mut backoff, mut failures, mut is_destroyed) = (Backoff::default(), 0, false);
        while !is_destroyed && failures < ATTEMPTS && recovery(&self.path, &self.id).is_some() {
            let connection = self.connection().await;
            match connection
                .client
                .call(wire::DESTROY, wire::Destroy { id: self.id.clone(), force: true }, DESTROY_TIMEOUT)
                .await
            {
                Ok(()) => is_destroyed = true,
                Err(error) if error.message.contains("task not found") => break,
                Err(error) => {
                    tracing::warn!(task = self.id, "{error}");
                    if error.code == Code::DeadlineExceeded {
                        connection.is_stuck.notify_one();
                    }
                    failures += u32::from(error.code != Code::Unavailable);
                    backoff.pause().await;
                }
            }
        }
        if !is_destroyed {
            let marks = self.record.borrow().marks.clone();
            let _ = aside(move || marks.kill_all()).await;
        }
        for path in [self.path.clone(), self.path.with_extension("answer")] {
            let _ = std::fs::remove_file(path);
        }
    }
}
