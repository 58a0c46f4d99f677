//! The tasks that are CSI plugins.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use prost::Message;
use taskward_grpc::{Client, Method};
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::CsiPlugin;
use taskward_model::lifecycle::Alloc;
use taskward_nomad::Time;
use taskward_nomad::messages::csi as nomad;
use taskward_runtime::blocking::{AbortOnDrop, BUILDING};
use taskward_runtime::clock;
use taskward_runtime::context::{TaskContext, csi};
use taskward_runtime::driver::Drivers;
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::host::Host;
use taskward_sys::{On, mount};
use tokio::sync::{Semaphore, watch};

use super::claim::Claim;
use super::{CALL_TIMEOUT, probe};

/// The servers' calls to one plugin. A plugin that hangs must not take all those that the node serves at once.
const MAX_CALLS: usize = 32;

pub struct Plugins {
    host: Arc<Host>,
    all: watch::Sender<BTreeMap<(AllocId, TaskName), Entry>>,
}

struct Entry {
    plugin: Plugin,
    /// The run that is being probed, if the task is running.
    probe: Option<(u32, AbortOnDrop)>,
}

#[derive(Clone)]
pub(super) struct Plugin {
    pub spec: CsiPlugin,
    pub client: Client,
    pub calls: Arc<Semaphore>,
    /// What it last said of itself. `None` until it has answered once.
    pub report: Option<nomad::Plugin>,
    /// Whether it has answered its last probe, healthy or not. `None` before the first.
    answers: Option<bool>,
    inner_base: PathBuf,
    /// During an update two allocations may run one plugin, and the newer is preferred.
    sequence: u64,
}

impl Plugins {
    pub(super) fn new(host: &Arc<Host>) -> Arc<Self> {
        Arc::new(Self { host: Arc::clone(host), all: watch::Sender::default() })
    }

    /// Follows the allocation's state. A plugin stays listed, as unhealthy, while its task restarts.
    pub(super) fn update(self: &Arc<Self>, alloc: &Alloc, drivers: &Drivers) {
        let tasks = alloc.group().into_iter().flat_map(|group| group.tasks.values()).zip(&alloc.state.tasks);
        for (spec, (name, task)) in
            tasks.filter_map(|(spec, state)| Some((spec.csi_plugin.as_deref()?, state)))
        {
            let (key, run) = ((alloc.state.id, name.clone()), task.is_running().then_some(task.run));
            let has_changed = self.all.send_if_modified(|all| {
                if task.is_dead() {
                    return all.remove(&key).is_some();
                } else if all.get(&key).and_then(|entry| entry.probe.as_ref()).map(|(run, _)| *run) == run {
                    return false;
                }
                let Some(context) = drivers.context(alloc, name, task.run) else { return false };
                let entry = all
                    .entry(key)
                    .or_insert_with(|| Entry { plugin: Plugin::new(&context, spec), probe: None });
                entry.plugin.take(Err("its task is not running".into()));
                let (this, plugin) = (Arc::clone(self), entry.plugin.clone());
                entry.plugin.answers = run.is_none().then_some(false);
                entry.probe = run.map(|run| {
                    (run, AbortOnDrop::spawn(async move { probe::run(&this, &plugin, &context).await }))
                });
                true
            });
            self.announce(has_changed);
        }
    }

    /// Takes the result of a probe.
    pub(super) fn probed(&self, context: &TaskContext, result: Result<nomad::Plugin, String>) {
        let key = (context.alloc.state.id, context.name.clone());
        self.announce(
            self.all.send_if_modified(|all| all.get_mut(&key).is_some_and(|entry| entry.plugin.take(result))),
        );
    }

    /// The node's fingerprint is taken again whenever its facts are marked as changed.
    fn announce(&self, has_changed: bool) {
        if has_changed {
            self.host.node.send_modify(|_| ());
        }
    }

    /// Whether a plugin that is running has yet to be probed.
    pub fn is_pending(&self) -> bool {
        self.all.borrow().values().any(|entry| entry.plugin.answers.is_none())
    }

    /// What the servers are told: the controllers, and the node's plugins, each by id.
    pub fn reports(&self) -> [BTreeMap<String, nomad::Plugin>; 2] {
        let mut plugins: Vec<Plugin> = self.all.borrow().values().map(|entry| entry.plugin.clone()).collect();
        plugins.sort_by_key(Plugin::rank);
        let reports = || plugins.iter().filter_map(|plugin| plugin.report.clone());
        let controllers = reports()
            .filter(|it| it.controller_info.is_some())
            .map(|it| (it.id.clone(), nomad::Plugin { node_info: None, ..it }));
        let nodes = reports()
            .filter(|it| it.node_info.is_some())
            .map(|it| (it.id.clone(), nomad::Plugin { controller_info: None, ..it }));
        [controllers.collect(), nodes.collect()]
    }

    fn best(&self, id: &str, is_fit: impl Fn(&Plugin) -> bool) -> Option<Plugin> {
        let all = self.all.borrow();
        all.values()
            .map(|entry| &entry.plugin)
            .filter(|plugin| plugin.spec.id == id && is_fit(plugin))
            .max_by_key(|it| it.rank())
            .cloned()
    }

    async fn await_best(&self, id: &str, is_fit: fn(&Plugin) -> bool) -> Plugin {
        let mut changes = self.all.subscribe();
        loop {
            if let Some(plugin) = self.best(id, is_fit) {
                return plugin;
            }
            let _ = changes.changed().await;
        }
    }

    pub(super) fn controller(&self, id: &str) -> Option<Plugin> {
        self.best(id, |it| it.spec.serves_controller && it.answers == Some(true))
    }

    /// Whether the node has a task for the plugin, running or not.
    pub(super) fn has_node(&self, id: &str) -> bool {
        self.best(id, |it| it.spec.serves_node).is_some()
    }

    pub(super) async fn running_node(&self, id: &str) -> Plugin {
        self.await_best(id, |it| it.spec.serves_node && it.answers == Some(true)).await
    }

    pub(super) async fn healthy_node(&self, id: &str) -> Plugin {
        self.await_best(id, |it| it.spec.serves_node && it.is_healthy()).await
    }
}

impl Plugin {
    fn new(context: &TaskContext, spec: &CsiPlugin) -> Self {
        Self {
            spec: spec.clone(),
            client: Client::new(csi::socket(context)),
            calls: Arc::new(Semaphore::new(MAX_CALLS)),
            report: None,
            answers: None,
            inner_base: csi::inner_base(context, spec),
            sequence: context.alloc.state.sequence,
        }
    }

    /// Returns whether anything has changed.
    fn take(&mut self, result: Result<nomad::Plugin, String>) -> bool {
        let before = (self.answers.replace(result.is_ok()), self.report.clone());
        let update_time = before.1.as_ref().map(|report| report.update_time).unwrap_or_default();
        self.report = match result {
            Ok(report) => Some(nomad::Plugin { update_time, ..report }),
            Err(cause) => before.1.clone().map(|report| nomad::Plugin {
                healthy: false,
                health_description: cause,
                ..report
            }),
        };
        let has_changed = before != (self.answers, self.report.clone());
        if has_changed && let Some(report) = &mut self.report {
            report.update_time = Time(clock::now().wall);
        }
        has_changed
    }

    fn is_healthy(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.healthy)
    }

    fn rank(&self) -> (bool, u64) {
        (self.is_healthy(), self.sequence)
    }

    pub fn stages(&self) -> bool {
        self.report
            .as_ref()
            .and_then(|report| report.node_info.as_ref())
            .is_some_and(|node| node.requires_node_stage_volume)
    }

    /// A path in its directory for volumes, as it sees that.
    pub fn inner_path(&self, relative: &Path) -> String {
        self.inner_base.join(relative).to_string_lossy().into_owned()
    }

    pub fn blame(&self, error: &taskward_grpc::Error) -> String {
        format!("in the plugin {:?}, {error}", self.spec.id)
    }

    /// Makes a call that the claim waits for.
    pub async fn call_for<Q: Message + 'static>(
        &self,
        claim: &Claim,
        method: Method<Q, ()>,
        request: Q,
    ) -> Result<(), taskward_grpc::Error> {
        let text = format!("the plugin {:?} has not answered {}", self.spec.id, method.name);
        claim.during(text, self.client.call(method, request, CALL_TIMEOUT)).await
    }
}

/// Makes what a plugin's task has mounted, if the task is one.
pub(super) async fn make_directories(context: &TaskContext) -> Result<()> {
    let Some(spec) = &context.task.csi_plugin else { return Ok(()) };
    let (root, base, socket) =
        (context.host.layout.csi(), csi::base(&context.host.layout, spec), csi::socket(context));
    let make = move || {
        let create =
            |path: &Path| DirBuilder::new().recursive(true).mode(0o700).create(path).on("create", path);
        create(&root)?;
        mount::ensure_shared(&root)?;
        let socket_dir = socket.with_file_name("");
        create(&base).and(create(&socket_dir))?;
        // A container's image chooses its user. The directories above keep the host's users out.
        fs::set_permissions(&socket_dir, PermissionsExt::from_mode(0o777))
            .on("set the mode of", &socket_dir)?;
        // Not every plugin removes the socket of its last run.
        let _ = fs::remove_file(socket);
        taskward_sys::Result::Ok(())
    };
    Ok(BUILDING.run(make).await.map_err(|error| StartError::Hook(format!("{error:#}")))??)
}
