//! Nomad's task driver plugins, behind the [`Driver`] trait.
//!
//! A plugin starts a task, whose output goes straight into our pipes. If we can find the task's process, the
//! supervisor watches it like any other, and its exit needs no plugin. Otherwise the plugin's word stands.
//!
//! | Module | Concern |
//! |---|---|
//! | `process` | a plugin's process, which outlives the agent |
//! | `plugin` | its configuration and health, and its replacement |
//! | `schema` | checks a `config` against the plugin's schema |
//! | `request`, `ask` | the request to start a task, and the process that makes it |
//! | `find` | the task's process |
//! | `run` | one run, from that request to its removal |
//! | `command` | `exec` |
//! | `teardown` | ends it all without an agent |

mod ask;
mod command;
mod find;
mod plugin;
mod process;
mod request;
mod run;
mod schema;
mod teardown;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use taskward_grpc::driver::{self as wire, Capabilities};
use taskward_model::job::{Signal, Task};
use taskward_model::lifecycle::{Awaited, Exit, Finish, Outcome, Wait};
use taskward_runtime::budget::Budget;
use taskward_runtime::capabilities::{DriverCapabilities, Isolation};
use taskward_runtime::context::TaskContext;
use taskward_runtime::driver::{Boots, Delivery, Driver, Fingerprint, Prepared, Usage};
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::exec::wire::Request;
use taskward_runtime::exec::{self, Command, Slot};
use taskward_runtime::host::Host;
use taskward_runtime::report::Reporter;
use taskward_runtime::resources::log_spec;
use taskward_supervisor::exec::Ends;
use taskward_supervisor::protocol::{Bind, ExternalProcess, RunId};
use taskward_sys::controllers::Memory;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

pub use self::ask::ask_to_start;
use self::plugin::Plugin;
use self::run::Runs;
pub use self::teardown::remove_all;

/// After this long, a start that waits is reported.
const SLOW: Duration = Duration::from_secs(2);
/// How long a start waits for a plugin that is not ready.
const READY_TIMEOUT: Duration = Duration::from_mins(2);
/// How long an exit that the kernel has told waits for the plugin, which may still be passing on the last output.
const KNOWN_EXIT_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long an exit that only the plugin knows waits for it, unless the task is being stopped.
const UNKNOWN_EXIT_TIMEOUT: Duration = Duration::from_mins(10);
/// The same during a stop: nearly all of the 5 s by which a stop may outlast its `kill_timeout`.
const STOPPING_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a signal or a question waits for the plugin.
const BRIEF: Duration = Duration::from_secs(2);

struct PluginDriver {
    plugin: Arc<Plugin>,
    runs: Arc<Runs>,
}

/// One driver for each `plugin` block that names no built-in one. Nothing is started yet.
pub fn load(host: &Arc<Host>, reporter: &Reporter) -> Vec<Arc<dyn Driver>> {
    let (plugins, mut drivers) = (&host.config.plugins, Vec::<Arc<dyn Driver>>::new());
    let directory = plugins.directory(host.layout.root());
    for file in std::fs::read_dir(&directory).into_iter().flatten().flatten() {
        if !plugins.configured.contains_key(&*file.file_name().to_string_lossy()) {
            tracing::warn!("{} is not loaded, since no `plugin` block has its name", file.path().display());
        }
    }
    for (file, settings) in &plugins.configured {
        let plugin = Arc::new(Plugin::new(host, directory.join(file), settings.clone()));
        drivers.push(Arc::new(PluginDriver { runs: Runs::load(&plugin, reporter), plugin }));
    }
    drivers
}

#[async_trait]
impl Driver for PluginDriver {
    fn name(&self) -> &str {
        self.plugin.name()
    }

    fn capabilities(&self) -> DriverCapabilities {
        let is_image = self.plugin.capabilities().isolation == Capabilities::IMAGE;
        DriverCapabilities {
            isolation: if is_image { Isolation::Image } else { Isolation::None },
            default_user: None,
            is_external: true,
        }
    }

    fn fingerprint(&self) -> Fingerprint {
        self.plugin.health.borrow().clone()
    }

    async fn detect(&self) {
        let _ = self.plugin.health.subscribe().wait_for(|health| *health != Fingerprint::Pending).await;
    }

    async fn monitor(&self) {
        self.runs.wake();
    }

    fn admit(&self, task: &Task) -> Result<()> {
        request::admit(&self.plugin, task)
    }

    async fn prepare(&self, context: &TaskContext, _mounts: Vec<Bind>) -> Result<Prepared> {
        request::check_network(&self.plugin, context)?;
        let logs = log_spec(context.alloc.state.id, &context.task);
        Ok(Prepared::Reserve(context.limits(None), logs))
    }

    async fn start(
        &self,
        context: &TaskContext,
        mut wanted: watch::Receiver<bool>,
    ) -> Result<Option<ExternalProcess>> {
        /// Each start has a process of its own for as long as the plugin takes.
        static STARTS: LazyLock<Budget> = LazyLock::new(|| Budget::new(64));
        self.runs.wake();
        let (id, name) = (context.id(), self.name());
        let run = match self.runs.get(&id) {
            Some(run) => run,
            None => {
                let ready = async {
                    let earlier = self.runs.await_earlier(&id);
                    report_while(
                        context,
                        READY_TIMEOUT,
                        || format!("the {name} plugin to remove the last run"),
                        earlier,
                    )
                    .await;
                    let (plugin, text) =
                        (&self.plugin, || format!("the {name} plugin, {}", self.plugin.trouble()));
                    report_while(context, READY_TIMEOUT, text, plugin.healthy()).await;
                    let busy = Wait::for_shortage(
                        "Waiting for a turn, since plugins are starting many tasks".into(),
                    );
                    let permit =
                        STARTS.take_or_report(&context.alloc.family(), context.report_wait(Some(busy))).await;
                    (report_while(context, READY_TIMEOUT, text, plugin.healthy()).await, permit)
                };
                let (connection, permit) = tokio::select! {
                    biased;
                    _ = wanted.wait_for(|wanted| !wanted) => return Ok(None),
                    ready = ready => ready,
                };
                self.runs.begin(context, &connection, permit).await?
            }
        };
        let started = run.started();
        let (process, address) =
            report_while(context, ask::TIMEOUT, || format!("the {name} plugin to start it"), started)
                .await?
                .unzip();
        if let Some(address) = address.flatten() {
            // If this fails, a service that needs the address reports that it is missing.
            let _ = context.hook_state().put(taskward_runtime::netns::TASK_ADDRESS, &address);
        }
        Ok(process)
    }

    fn stop(&self, context: &TaskContext, time_limit: Duration) -> Option<Delivery> {
        self.runs.wake();
        let (run, task) = (self.runs.get(&context.id())?, &context.task);
        let signal = if task.names_kill_signal { task.kill_signal.to_string() } else { String::new() };
        Some(Box::pin(async move { run.stop(signal, time_limit).await }))
    }

    fn signal(&self, context: &TaskContext, signal: Signal) -> Option<Delivery> {
        let run = self.runs.get(&context.id())?;
        Some(Box::pin(async move {
            let Ok(client) = timeout(BRIEF, run.client()).await else { return false };
            let request = wire::Signal { id: run.id.clone(), signal: signal.to_string() };
            let sent = client.call(wire::SIGNAL, request, plugin::CALL_TIMEOUT).await;
            sent.inspect_err(|error| tracing::warn!(task = run.id, "{error}")).is_ok()
        }))
    }

    async fn usage(&self, id: &RunId) -> Option<Usage> {
        let run = self.runs.get(id)?;
        let ask = async {
            let request =
                wire::AskStats { id: run.id.clone(), interval: Some(Duration::from_millis(500).into()) };
            run.client().await.watch(wire::STATS, request).await.ok()?.next().await.ok()??.sample?.usage
        };
        let usage = timeout(BRIEF, ask).await.ok()??;
        let (cpu, memory) = (usage.cpu.unwrap_or_default(), usage.memory.unwrap_or_default());
        Some(Usage {
            // Some plugins give only the sum.
            user_percent: cpu.user_percent.max(cpu.percent - cpu.system_percent),
            system_percent: cpu.system_percent,
            memory: Memory {
                total: memory.total.max(memory.rss),
                anonymous: memory.rss,
                cache: memory.cache,
                swap: memory.swap,
            },
        })
    }

    async fn conclude(
        &self,
        id: &RunId,
        mut finish: Finish,
        boots: Boots,
        mut wanted: watch::Receiver<bool>,
    ) -> Finish {
        let is_unknown = matches!(finish.outcome, Outcome::Exited(Exit::Unknown(_)));
        let Some(run) = self.runs.get(id) else {
            // The run was stopped before the plugin was asked. A record of an earlier boot would be gone.
            if is_unknown && boots == Boots::This && finish.process.is_none() {
                finish.outcome = Outcome::NeverRan;
            }
            return finish;
        };
        let time_limit = async {
            if !is_unknown {
                sleep(KNOWN_EXIT_TIMEOUT).await;
            } else if timeout(UNKNOWN_EXIT_TIMEOUT, wanted.wait_for(|wanted| !wanted)).await.is_ok() {
                sleep(STOPPING_TIMEOUT).await;
            }
        };
        let kill = async {
            if is_unknown {
                // The supervisor has given up on the run, and could kill nothing of it.
                run.kill().await;
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            outcome = run.ended() => if is_unknown { finish.outcome = outcome },
            () = time_limit => {}
            () = kill => {}
        }
        finish.oom_killed |= matches!(finish.outcome, Outcome::Exited(Exit::OutOfMemory(_)));
        finish
    }

    fn track(&self, _run: &RunId) {
        self.runs.wake();
    }

    fn release_run(&self, id: &RunId) {
        self.runs.wake();
        self.runs.get(id).inspect(|run| run.release());
    }

    async fn exec(
        &self,
        context: TaskContext,
        request: Request,
        slot: Slot,
    ) -> Result<(Command, Ends), exec::Error> {
        let refusal = || {
            exec::Error::NotStarted(format!("the {} driver cannot run a command in this task", self.name()))
        };
        let run =
            self.runs.get(&context.id()).filter(|_| self.plugin.capabilities().exec).ok_or_else(refusal)?;
        Ok(command::start(run.client().await, run.id.clone(), request, slot)?)
    }
}

/// Does the work, and reports what the start waits for if that takes long.
async fn report_while<T>(
    context: &TaskContext,
    time_limit: Duration,
    subject: impl Fn() -> String,
    work: impl Future<Output = T>,
) -> T {
    let report = async {
        loop {
            sleep(SLOW).await;
            let text = format!("Waiting for {}", subject());
            context.report_wait(Some(Wait { subject: Awaited::Driver, text, time_limit })).await;
        }
    };
    tokio::select! {
        done = work => done,
        never = report => never,
    }
}

fn refusal(message: String) -> StartError {
    StartError::Driver { message, is_retryable: false }
}
