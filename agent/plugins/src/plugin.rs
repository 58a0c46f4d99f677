//! Keeps one plugin running and configured, and replaces it if it ends or hangs.

use std::convert::Infallible;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use prost::Message;
use taskward_grpc::Client;
use taskward_grpc::driver::{self as wire, Attribute, Capabilities, PluginInfo};
use taskward_grpc::schema::Spec;
use taskward_model::job::DriverName;
use taskward_runtime::blocking::aside;
use taskward_runtime::driver::Fingerprint;
use taskward_runtime::host::Host;
use taskward_runtime::records::{read_text, write_record};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use crate::process::{self, Process, Record};
use crate::schema;

pub const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const PING_INTERVAL: Duration = Duration::from_secs(3);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause before a new process doubles between these, for as long as each lives less than the second.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The ports that Nomad's client offers to plugins, which only those for Windows use.
const PORTS: [u32; 2] = [14_000, 14_512];

pub struct Plugin {
    pub host: Arc<Host>,
    /// For its process and its runs. It is in memory.
    pub directory: PathBuf,
    pub health: watch::Sender<Fingerprint>,
    program: PathBuf,
    settings: taskward_config::Plugin,
    /// The driver's name until the plugin has said it: the one that it had last, or else one that its file suggests.
    assumed_name: String,
    name: OnceLock<String>,
    description: watch::Sender<Option<Arc<Description>>>,
    connection: watch::Sender<Option<Connection>>,
}

/// What a plugin says of itself. It is stored, since its tasks need it while the plugin is down.
#[derive(PartialEq, Message)]
pub struct Description {
    #[prost(string)]
    name: String,
    #[prost(message, required)]
    pub capabilities: Capabilities,
    #[prost(message, required)]
    pub task_schema: Spec,
}

/// One process of the plugin.
#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    pub process: Record,
    /// Notified to have this process replaced.
    pub is_stuck: Arc<Notify>,
}

impl Plugin {
    pub fn new(host: &Arc<Host>, program: PathBuf, settings: taskward_config::Plugin) -> Self {
        let file = program.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let stored = read_text(&host.layout.plugin_descriptions().join(&file)).ok().flatten();
        let description = stored.and_then(|text| Description::decode(&*hex::decode(text).ok()?).ok());
        let suggested = file.strip_prefix("nomad-driver-").filter(|name| !is_built_in(name)).unwrap_or(&file);
        Self {
            host: Arc::clone(host),
            directory: host.layout.plugins().join(&file),
            health: watch::Sender::new(Fingerprint::Pending),
            program,
            settings,
            assumed_name: description.as_ref().map_or(suggested, |it| &it.name).into(),
            name: OnceLock::new(),
            description: watch::Sender::new(description.map(Arc::new)),
            connection: watch::Sender::default(),
        }
    }

    pub fn name(&self) -> &str {
        self.name.get().unwrap_or(&self.assumed_name)
    }

    pub fn description(&self) -> Option<Arc<Description>> {
        self.description.borrow().clone()
    }

    pub fn capabilities(&self) -> Capabilities {
        self.description().map(|it| it.capabilities.clone()).unwrap_or_default()
    }

    /// Why the plugin cannot start a task, as a clause.
    pub fn trouble(&self) -> String {
        match &*self.health.borrow() {
            Fingerprint::Unhealthy(cause) | Fingerprint::Undetected(cause) => format!("because {cause}"),
            Fingerprint::Healthy | Fingerprint::Pending => "which has not answered yet".into(),
        }
    }

    /// Waits until the plugin is running.
    pub async fn connection(&self) -> Connection {
        let mut connections = self.connection.subscribe();
        loop {
            if let Some(connection) = connections.borrow_and_update().clone() {
                return connection;
            }
            let _ = connections.changed().await;
        }
    }

    /// Also waits until it says that it is healthy.
    pub async fn healthy(&self) -> Connection {
        let _ = self.health.subscribe().wait_for(|health| *health == Fingerprint::Healthy).await;
        self.connection().await
    }

    /// Has this process replaced if it is still the plugin's, and waits until it no longer is.
    pub async fn replace(&self, pid: u32) {
        let connection = self.connection().await;
        if connection.process.pid == pid {
            connection.is_stuck.notify_one();
            let _ = self
                .connection
                .subscribe()
                .wait_for(|it| it.as_ref().is_none_or(|it| it.process.pid != pid))
                .await;
        }
    }

    /// Runs for as long as the agent does.
    pub async fn keep_running(&self) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let began = Instant::now();
            let Err(error) = self.run_once().await;
            self.connection.send_replace(None);
            let cause = format!("{error:#}");
            let health =
                if self.description().is_some() { Fingerprint::Unhealthy } else { Fingerprint::Undetected }(
                    cause.clone(),
                );
            if self.health.send_replace(health.clone()) != health {
                tracing::warn!(
                    "the plugin {} is down, and will be started again: {cause}",
                    self.program.display()
                );
            }
            let directory = self.directory.clone();
            // If this fails, so does the next start, which reports it.
            let _ = aside(move || Record::read(&directory).kill()).await;
            pause =
                if began.elapsed() > LONGEST_PAUSE { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
            sleep(pause).await;
        }
    }

    async fn run_once(&self) -> Result<Infallible> {
        let (program, settings) = (self.program.clone(), self.settings.clone());
        let stamp = aside(move || process::stamp(&program, &settings)).await??;
        let mut process = match Process::find(&self.directory, stamp) {
            Some(process) => process,
            None => {
                let mut command = Command::new(&self.program);
                command.args(&self.settings.args);
                command.envs(
                    ["PLUGIN_MIN_PORT", "PLUGIN_MAX_PORT"]
                        .into_iter()
                        .zip(PORTS.map(|port| port.to_string())),
                );
                Process::start(&self.directory, process::cgroup(&self.host.tree), command).await?
            }
        };
        let mut record = process.record.clone();
        let (client, is_stuck) = (Client::new(record.socket.clone()), Arc::new(Notify::new()));
        let serve = async {
            self.describe(&client).await?;
            if record.configured.is_none() {
                self.configure(&client).await?;
                record.configured = Some(stamp);
                record.write(&self.directory)?;
            }
            tracing::info!(driver = self.name(), pid = record.pid, "a plugin is running");
            self.connection.send_replace(Some(Connection {
                client: client.clone(),
                process: record,
                is_stuck: Arc::clone(&is_stuck),
            }));
            self.follow_health(&client).await
        };
        tokio::select! {
            biased;
            ended = process.relay_log(&self.assumed_name) => ended,
            ended = ping(&client) => ended,
            ended = serve => ended,
            () = is_stuck.notified() => bail!("a call to it has hung"),
        }
    }

    async fn describe(&self, client: &Client) -> Result<()> {
        let PluginInfo { kind, api_versions, name, .. } =
            client.call(wire::PLUGIN_INFO, (), CALL_TIMEOUT).await?;
        ensure!(
            kind == PluginInfo::DRIVER,
            "it is no task driver, and Taskward does not support device plugins"
        );
        ensure!(
            api_versions.iter().any(|it| it == wire::API_VERSION),
            "it has the API {api_versions:?}, and not {}",
            wire::API_VERSION
        );
        ensure!(!is_built_in(&name), "its driver has the name {name:?}, which a built-in one has");
        ensure!(
            *self.name.get_or_init(|| name.clone()) == name,
            "its driver is now named {name:?}; restart the agent"
        );
        ensure!(
            self.host.config.plugins.allows(&name),
            "`driver.allowlist` or `driver.denylist` turns it off"
        );
        let capabilities =
            client.call(wire::CAPABILITIES, (), CALL_TIMEOUT).await?.capabilities.unwrap_or_default();
        ensure!(
            capabilities.isolation != Capabilities::CHROOT,
            "Taskward does not support plugins that need a chroot built for them"
        );
        let task_schema = client.call(wire::TASK_SCHEMA, (), CALL_TIMEOUT).await?.spec.unwrap_or_default();

        let description = Arc::new(Description { name, capabilities, task_schema });
        if self.description.send_replace(Some(Arc::clone(&description))).as_ref() != Some(&description) {
            let directory = self.host.layout.plugin_descriptions();
            let path = directory.join(self.program.file_name().unwrap_or_default());
            let store = move || {
                std::fs::create_dir_all(directory)?;
                anyhow::Ok(write_record(&path, &hex::encode(description.encode_to_vec()))?)
            };
            aside(store).await.flatten().unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
        Ok(())
    }

    async fn configure(&self, client: &Client) -> Result<()> {
        let spec = client.call(wire::CONFIG_SCHEMA, (), CALL_TIMEOUT).await?.spec.unwrap_or_default();
        let config = schema::decode(&spec, &self.settings.config)
            .map_err(|fault| anyhow!("in its `plugin` block, {fault}"))?;
        let (total, base_mhz) = (self.host.resources.total, self.host.node().mhz_a_core());
        let topology = wire::Topology {
            nodes: vec![0],
            distances: Some(wire::Distances { dimension: 1, values: vec![10] }),
            cores: (0..total.cores as u32).map(|id| wire::Core { id, base_mhz }).collect(),
            total_mhz: total.cpu_mhz,
        };
        let driver = wire::AgentDetails { min_port: PORTS[0], max_port: PORTS[1], topology: Some(topology) };
        let request = wire::SetConfig {
            msgpack: rmp_serde::to_vec(&config)?,
            agent: Some(wire::AgentConfig { driver: Some(driver) }),
            api_version: wire::API_VERSION.into(),
        };
        Ok(client.call(wire::SET_CONFIG, request, CALL_TIMEOUT).await?)
    }

    async fn follow_health(&self, client: &Client) -> Result<Infallible> {
        let mut fingerprints = client.watch(wire::FINGERPRINT, ()).await?;
        loop {
            let wire::Fingerprint { attributes, health, description, error } =
                fingerprints.next().await?.context("it has stopped telling its health")?;
            let cause = format!("it says {:?}", if error.is_empty() { description } else { error });
            let health = match health {
                wire::Fingerprint::HEALTHY => Fingerprint::Healthy,
                wire::Fingerprint::UNHEALTHY => Fingerprint::Unhealthy(cause),
                _ => Fingerprint::Undetected(cause),
            };
            let own = format!("driver.{}", self.name());
            let others = attributes
                .into_iter()
                .filter(|(name, _)| *name != own)
                .map(|(name, value)| (format!("attr.{name}"), text(value)));
            let detected =
                (!matches!(health, Fingerprint::Undetected(_))).then(|| (format!("attr.{own}"), "1".into()));
            self.host.publish_facts(others.chain(detected));
            self.health.send_replace(health);
        }
    }
}

fn is_built_in(name: &str) -> bool {
    DriverName::ALL.iter().any(|known| known.as_str() == name)
}

async fn ping(client: &Client) -> Result<Infallible> {
    loop {
        client
            .call(wire::PING, wire::Ping { service: "plugin".into() }, PING_TIMEOUT)
            .await
            .context("it does not answer")?;
        sleep(PING_INTERVAL).await;
    }
}

fn text(Attribute { float, integer, text, flag, unit }: Attribute) -> String {
    let number =
        float.map(|it| it.to_string()).or(integer.map(|it| it.to_string())).map(|number| number + &unit);
    number.or(text).or(flag.map(|it| it.to_string())).unwrap_or_default()
}
