//! The work that surrounds a task, whatever its driver.
//!
//! [`Hooks::prepare`] has the order of all that comes before a start, and [`Hooks::release`] of all that
//! comes after an allocation's end. In between, [`Hooks::update`] follows the allocation's state.
//!
//! | Module | Concern |
//! |---|---|
//! | `network`, `volumes` | a group's network namespace, and the volumes that a task waits for |
//! | `csi` | CSI plugins and their volumes |
//! | `api_sockets`, `signing` | each task's socket for the API, and a standalone node's identities for it |
//! | `fingerprint`, `cloud` | what Consul, Vault and a cloud say of the node |
//! | `artifacts` | downloads |
//! | `task_hooks`, `lookups`, `variables` | identities, tokens and templates, and what templates look up |
//! | `services`, `script` | registrations and checks |
//! | `alloc_hooks` | what is running for each allocation |
//! | `clients`, `web`, `vault`, `revocation` | Consul, Vault and Nomad's servers |

mod alloc_hooks;
pub mod api_sockets;
pub mod artifacts;
pub mod clients;
pub mod cloud;
pub mod csi;
mod fingerprint;
mod lookups;
pub mod network;
pub mod precheck;
pub mod revocation;
mod script;
pub mod services;
pub mod signing;
mod task_hooks;
pub mod variables;
mod vault;
mod volumes;
pub mod web;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::io::Errno;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::service::Provider;
use taskward_model::job::{HookId, Script};
use taskward_model::lifecycle::{Alloc, Input, Wait};
use taskward_nomad::messages::calls::CheckResult;
use taskward_nomad::messages::workloads::Instance;
use taskward_runtime::backoff::Backoff;
use taskward_runtime::budget::{Budget, is_shortage};
use taskward_runtime::context::TaskContext;
use taskward_runtime::driver::{Drivers, Prepared};
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::hook_state::HookState;
use taskward_runtime::host::Host;
use taskward_runtime::report::Reporter;
use taskward_runtime::{naming, staging};
use taskward_supervisor::protocol::MAX_LINE;
use tokio::sync::watch;

use self::alloc_hooks::{AllocHooks, has_hooks};
use self::api_sockets::ApiSockets;
use self::clients::Clients;
use self::csi::Csi;
use self::lookups::Lookups;
use self::network::{Networks, Plugins};
use self::services::Services;
use self::services::failing::FailingCheck;
pub use self::task_hooks::templates::serve as serve_rendering;
use self::task_hooks::{HookRunner, Sources, States};
use self::variables::Variables;

pub struct Hooks {
    host: Arc<Host>,
    drivers: Drivers,
    reporter: Reporter,
    pub clients: Arc<Clients>,
    pub variables: Arc<Variables>,
    pub networks: Networks,
    pub csi: Arc<Csi>,
    pub api_sockets: ApiSockets,
    /// Consul, Vault and the cloud have each been asked once for the node's attributes.
    pub is_fingerprinted: watch::Sender<bool>,
    services: Arc<Services>,
    sources: Arc<Sources>,
    /// Only allocations that have something running are listed.
    allocs: Mutex<HashMap<AllocId, AllocHooks>>,
}

impl Hooks {
    pub fn new(
        host: Arc<Host>,
        drivers: Drivers,
        reporter: Reporter,
        plugins: Result<Plugins, String>,
    ) -> anyhow::Result<Self> {
        artifacts::clear(&host.layout);
        let clients = Arc::new(Clients::new(&host.config));
        let variables = Arc::new(Variables::load(host.layout.variables())?);
        let services = Arc::new(Services::new(Arc::clone(&host), Arc::clone(&clients)));
        let lookups = Lookups::new(
            Arc::clone(&host),
            Arc::clone(&clients),
            Arc::clone(&services),
            Arc::clone(&variables),
        );
        let sources = Sources {
            clients: Arc::clone(&clients),
            lookups: lookups.into(),
            identities: Default::default(),
        };
        let (networks, sources) = (Networks::new(plugins, &host.config.client.bridge), Arc::new(sources));
        Ok(Self {
            csi: Csi::load(&host, &clients),
            api_sockets: ApiSockets::new(host.layout.allocs()),
            is_fingerprinted: watch::Sender::new(false),
            host,
            drivers,
            reporter,
            clients,
            variables,
            networks,
            services,
            sources,
            allocs: Mutex::default(),
        })
    }

    /// Runs every step that precedes a run, in order. Dropping the future cancels this, with nothing started.
    ///
    /// While the node is short of something that a step needs, this waits and tries again.
    pub async fn prepare(&self, context: &TaskContext) -> Result<Prepared> {
        let mut backoff = Backoff::default();
        loop {
            match self.prepare_once(context).await {
                Err(StartError::System(error)) if is_shortage(&error) || error.is(Errno::NOSPC) => {
                    let text = format!("Waiting for room on this node, since it could not {error}");
                    context.report_wait(Some(Wait::for_shortage(text))).await;
                    backoff.pause().await;
                }
                other => return other,
            }
        }
    }

    async fn prepare_once(&self, context: &TaskContext) -> Result<Prepared> {
        let driver = self.drivers.of(&context.task)?;
        driver.admit(&context.task)?;
        network::ensure(&self.networks, context).await.map_err(StartError::Network)?;
        volumes::ready(context).await;
        self.csi.ready(context).await?;
        let has_hooks = context.task.hooks().next().is_some();
        let runner = |act: &dyn Fn(&HookRunner) -> watch::Receiver<States>| {
            act(self.allocs().entry(context.alloc.state.id).or_default().runner(&self.sources, context))
        };
        // Tokens and secrets come first, since an artifact may need them.
        if has_hooks && artifacts::are_due(context) {
            task_hooks::ready(context, runner(&HookRunner::states), ..HookId::Template(0)).await?;
        }
        artifacts::fetch(context).await?;
        // Artifacts may add to a system directory, and templates are written through its overlay.
        let mounts = driver.mount(context).await?;
        if has_hooks {
            let states = runner(&|runner| runner.serve(context.clone()));
            task_hooks::ready(context, states, ..).await?;
            context.tell(Input::UpToDate(context.name.clone(), context.run)).await;
        }
        let prepared = driver.prepare(context, mounts).await?;
        self.api_sockets.ready(context.alloc.state.id, &context.name).await;
        if let Prepared::Launch(launch) = &prepared {
            pace(context, launch.request_bytes()).await?;
        }
        Ok(prepared)
    }

    /// Starts and stops hooks, services and checks to match the allocation's state. Returns inputs for the lifecycle.
    pub fn update(&self, alloc: &Alloc) -> Vec<Input> {
        let (id, layout) = (alloc.state.id, &self.host.layout);
        self.api_sockets.update(alloc);
        self.csi.update(alloc, &self.drivers);
        let mut hooks = self.allocs().remove(&id).unwrap_or_default();
        hooks.update_tasks(alloc, &self.sources, &self.drivers);
        for (name, _) in
            alloc.state.tasks.iter().filter(|(name, task)| task.is_dead() && has_hooks(alloc, name))
        {
            revocation::queue(layout, &HookState::new(layout, &naming::task(id, name)));
        }
        let has_services = alloc.group().is_some_and(|group| !group.services.is_empty());
        let inputs = match has_services || self.services.catalog.borrow().contains_key(&id) {
            true => hooks.update_services(alloc, &self.services, &self.drivers, &self.reporter),
            false => Vec::new(),
        };
        if !hooks.is_empty() {
            self.allocs().insert(id, hooks);
        }
        inputs
    }

    /// Undoes [`Hooks::prepare`] for an allocation that has ended. Returns once no traffic is forwarded to it.
    pub async fn release(&self, alloc: AllocId) {
        let layout = self.host.layout.clone();
        self.drivers.all().iter().for_each(|driver| driver.release(alloc));
        self.csi.release(alloc);
        HookState::all_of(&layout, alloc).iter().for_each(|task| revocation::queue(&layout, task));
        HookState::remove_all(&layout, alloc);
        tokio::task::spawn_blocking(move || {
            staging::clear(&layout, alloc).unwrap_or_else(|error| tracing::warn!("{error}"));
            task_hooks::forget_sources(&layout, alloc);
            let _ = staging::remove(&taskward_runtime::context::csi::sockets(&layout, alloc));
        });
        network::dismantle(&self.networks, &self.host, alloc).await;
    }

    /// The allocations that [`Hooks::release`] has yet to be called for, live ones included.
    pub fn unreleased(&self) -> BTreeSet<AllocId> {
        let layout = &self.host.layout;
        let directories = [
            layout.staging(),
            layout.networks(),
            layout.hook_state(),
            layout.template_sources(),
            layout.csi().join("sockets"),
        ];
        let entries = directories.into_iter().flat_map(std::fs::read_dir).flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .chain(self.csi.holders())
            .collect()
    }

    /// Keeps Consul, the servers and the firewall up to date, for as long as the agent runs. It removes every service
    /// that is not in the catalog, so each allocation must have had an [`Hooks::update`] first.
    pub async fn run(&self) {
        let nomad = async {
            if self.host.config.cluster().is_some() {
                tokio::join!(
                    services::nomad::run(&self.services),
                    services::node::run(&self.host, &self.clients.consul)
                );
            }
        };
        tokio::join!(
            services::consul::run(&self.services),
            fingerprint::run(&self.host, &self.clients, &self.is_fingerprinted),
            revocation::run(&self.host.layout, &self.clients),
            network::repair::run(&self.networks, &self.host.layout, &self.reporter),
            nomad
        );
    }

    pub fn run_script(&self, alloc: &Alloc, task: &TaskName, script: Script) {
        if let Some(context) = self.drivers.running_context(alloc, task) {
            self.allocs().entry(alloc.state.id).or_default().run_script(
                self.drivers.clone(),
                context,
                script,
            );
        }
    }

    pub fn check_results(&self, alloc: &Alloc, only: Option<Provider>) -> BTreeMap<String, CheckResult> {
        self.allocs().get(&alloc.state.id).map(|hooks| hooks.check_results(alloc, only)).unwrap_or_default()
    }

    pub fn failing_checks(&self, alloc: AllocId) -> Vec<FailingCheck> {
        self.allocs().get(&alloc).map(AllocHooks::failing_checks).unwrap_or_default()
    }

    /// The services of the `nomad` provider that run on this node.
    pub fn nomad_services(&self) -> Vec<Instance> {
        services::nomad::instances(&self.services, |_| true)
    }

    pub fn consul_trouble(&self, alloc: AllocId) -> Option<services::consul::Trouble> {
        self.services.consul_trouble(alloc)
    }

    /// Stores the default identities that the servers sent with an allocation, keyed by task name.
    pub fn add_identities(&self, alloc: AllocId, identities: BTreeMap<String, String>) {
        let identities = identities.into_iter().map(|(task, token)| ((alloc, TaskName(task)), token));
        self.sources.identities.send_modify(|all| all.extend(identities));
    }

    pub fn forget_identities(&self, alloc: AllocId) {
        self.sources.identities.send_modify(|all| all.retain(|(owner, _), _| *owner != alloc));
    }

    fn allocs(&self) -> MutexGuard<'_, HashMap<AllocId, AllocHooks>> {
        self.allocs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// All requests reach the supervisor through one socket. So large ones are spaced out, and a small one never has many
/// of them before it.
async fn pace(context: &TaskContext, request_bytes: usize) -> Result<()> {
    const LARGE: usize = 64 << 10;
    const BYTES_PER_SECOND: f64 = 16e6;
    static TURNS: LazyLock<Budget> = LazyLock::new(|| Budget::new(2));
    // The supervisor would hang up, and be replaced again and again.
    if request_bytes > MAX_LINE {
        return Err(StartError::TooLarge);
    }
    if request_bytes > LARGE {
        let wait = Wait::for_shortage(
            "Waiting for a turn, since many tasks with large environments are starting".into(),
        );
        let _turn = TURNS.take_or_report(&context.alloc.family(), context.report_wait(Some(wait))).await;
        tokio::time::sleep(Duration::from_secs_f64(request_bytes as f64 / BYTES_PER_SECOND)).await;
    }
    Ok(())
}
