//! A run with all that surrounds it: its directories, environment, limits and volumes.

pub mod csi;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use taskward_model::environment::{Environment, Node, Surroundings, Variables};
use taskward_model::ids::TaskName;
use taskward_model::job::{HookId, NetworkMode, Task, VolumeMount, matches_pattern};
use taskward_model::lifecycle::{Alloc, Input, Wait};
use taskward_supervisor::protocol::{Limits, RunId};
use taskward_sys::On;

use crate::capabilities::{DriverCapabilities, Isolation};
use crate::error::Result;
use crate::hook_state::HookState;
use crate::host::Host;
use crate::report::{Report, Reporter};
use crate::resources::{host_volume, pids_limit};
use crate::{allocdir, naming, netns};

/// A denylist cannot name every secret, so a chroot task inherits only these variables.
const INHERITED_IN_CHROOT: [&str; 5] = ["PATH", "LANG", "LANGUAGE", "LC_*", "TZ"];

/// One run of one task.
#[derive(Clone)]
pub struct TaskContext {
    pub host: Arc<Host>,
    pub reporter: Reporter,
    pub driver: DriverCapabilities,
    pub alloc: Alloc,
    pub name: TaskName,
    pub task: Arc<Task>,
    pub run: u32,
    pub has_artifacts: bool,
}

impl TaskContext {
    pub fn id(&self) -> RunId {
        naming::run(self.alloc.state.id, &self.name, self.run)
    }

    /// Reports what the run is waiting for before it can start, or `None` when the wait is over.
    pub async fn report_wait(&self, wait: Option<Wait>) {
        self.tell(Input::Waiting(self.name.clone(), self.run, wait)).await;
    }

    pub async fn tell(&self, input: Input) {
        self.reporter.send(Report::Input(self.alloc.state.id, input)).await;
    }

    pub fn hook_state(&self) -> HookState {
        HookState::new(&self.host.layout, &self.id().task)
    }

    /// The group's address on the bridge, once it has one.
    pub fn address(&self) -> Option<IpAddr> {
        netns::address(&self.host.layout, self.alloc.state.id)
    }

    pub fn network_mode(&self) -> NetworkMode {
        self.alloc.group().map(|group| group.network.mode).unwrap_or_default()
    }

    pub fn task_dir(&self) -> PathBuf {
        self.host.layout.allocs().join(allocdir::task(self.alloc.state.id, &self.name))
    }

    /// The task's environment, without the variables that come from its user or its image.
    pub fn environment<'a>(&self, node: &'a Node) -> Environment<'a> {
        self.with_hooks(node, self.surroundings(node))
    }

    /// The variables that the task inherits from the agent's environment.
    pub fn inherited(&self, node: &Node) -> Variables {
        let mut variables = node.inherited.clone();
        variables.retain(|name, _| match self.driver.isolation {
            Isolation::None => true,
            Isolation::Chroot => INHERITED_IN_CHROOT.iter().any(|pattern| matches_pattern(pattern, name)),
            Isolation::Image => false,
        });
        variables
    }

    /// The variables for a template's `env`. Those that templates set are left out, or a template could feed itself.
    pub fn template_variables(&self) -> Variables {
        let node = self.host.node();
        let tokens = self.task.hooks().filter(|hook_id| !matches!(hook_id, HookId::Template(_)));
        node.facts
            .clone()
            .into_iter()
            .chain(self.build(&node, self.surroundings(&node), tokens).variables)
            .collect()
    }

    /// The environment with host paths for the task's directories.
    pub fn outer_environment<'a>(&self, node: &'a Node, base: Variables) -> Environment<'a> {
        self.with_hooks(node, self.outside(base))
    }

    /// The environment with the paths that a task sees inside its own root.
    pub fn inner_environment<'a>(
        &self,
        node: &'a Node,
        base: Variables,
        address: Option<IpAddr>,
    ) -> Environment<'a> {
        self.with_hooks(node, inside(base, address))
    }

    fn surroundings(&self, node: &Node) -> Surroundings {
        match self.driver.isolation {
            Isolation::None => self.outside(self.inherited(node)),
            Isolation::Chroot | Isolation::Image => inside(self.inherited(node), self.address()),
        }
    }

    fn outside(&self, base: Variables) -> Surroundings {
        let text = |path: PathBuf| path.to_string_lossy().into_owned();
        Surroundings {
            shared: text(self.host.layout.allocs().join(allocdir::shared(self.alloc.state.id))),
            local: text(self.task_dir().join("local")),
            secrets_dir: text(self.task_dir().join("secrets")),
            secrets: Variables::new(),
            base,
            address: self.address(),
            from_hooks: Variables::new(),
        }
    }

    fn with_hooks<'a>(&self, node: &'a Node, around: Surroundings) -> Environment<'a> {
        self.build(node, around, self.task.hooks())
    }

    fn build<'a>(
        &self,
        node: &'a Node,
        around: Surroundings,
        hooks: impl Iterator<Item = HookId>,
    ) -> Environment<'a> {
        let (secrets, others): (Vec<_>, Vec<_>) =
            hooks.partition(|hook_id| matches!(hook_id, HookId::Secret(_)));
        let [secrets, mut from_hooks] =
            [secrets, others].map(|hooks| self.hook_state().variables(hooks.into_iter()));
        from_hooks.extend(csi::endpoint(self));
        Environment::new(
            &self.alloc,
            &self.name,
            &self.task,
            node,
            Surroundings { secrets, from_hooks, ..around },
        )
    }

    pub fn limits(&self, own_pids: Option<u32>) -> Limits {
        let (resources, mhz) = (&self.task.resources, self.host.node().mhz_a_core());
        let (memory_max, memory_reserved) = resources.memory();
        let tasks = self.alloc.group().into_iter().flat_map(|group| group.tasks.values());
        Limits {
            memory_max,
            memory_reserved,
            cpu_shares: resources.compute_mhz(mhz),
            group_cpu_shares: tasks.map(|task| task.resources.compute_mhz(mhz)).sum(),
            cpus: self.alloc.cpu_list(&self.name),
            pids: own_pids.or(pids_limit(&self.host.config, self.task.driver.name())),
        }
    }

    /// The host's path for each of the task's mounts, and whether it is read-only.
    pub fn volumes(&self) -> Result<Vec<(VolumeMount, PathBuf, bool)>> {
        let (group, mut volumes) = (self.alloc.group(), csi::plugin_mounts(self));
        for mount in &self.task.mounts {
            let (path, read_only) = match group.and_then(|group| group.volumes.get(&mount.volume)) {
                Some(volume) if volume.csi.is_some() => {
                    (csi::published(self, &mount.volume)?, volume.read_only)
                }
                _ => {
                    let (path, read_only) =
                        host_volume(&self.host, group, self.alloc.state.index, &mount.volume)?;
                    (path.canonicalize().on("find the host volume", &path)?, read_only)
                }
            };
            volumes.push((mount.clone(), path, read_only || mount.read_only));
        }
        Ok(volumes)
    }
}

fn inside(base: Variables, address: Option<IpAddr>) -> Surroundings {
    let (shared, local, secrets_dir) = ("/alloc".into(), "/local".into(), "/secrets".into());
    Surroundings {
        shared,
        local,
        secrets_dir,
        secrets: Variables::new(),
        base,
        address,
        from_hooks: Variables::new(),
    }
}
