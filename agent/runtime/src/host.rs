//! The machine's facts. Jobs, allocations and leases belong to the reconciler, and clients of other
//! services to the hooks and drivers that use them.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use taskward_config::{Config, HostVolume};
use taskward_ebpf::{Feature, Refusals};
use taskward_model::environment::Node;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::Share;
use taskward_model::ports::Pool;
use taskward_supervisor::layout::Layout;
use taskward_sys::On;
use taskward_sys::cgroup::Cgroup;
use taskward_sys::controllers::Controllers;
use tokio::sync::watch;

use crate::naming;

/// Only what is in a channel changes while the agent runs.
pub struct Host {
    pub config: Config,
    /// The settings that SIGHUP can change. These prevail over those in `config`.
    pub reloadable: watch::Sender<Reloadable>,
    pub starter: Starter,
    pub layout: Layout,
    /// The cgroup that holds every run.
    pub tree: Cgroup,
    pub controllers: Controllers,
    pub bpf: Bpf,
    pub boot_id: String,
    /// What jobs see of the node. A cluster's operator changes its `meta`, and fingerprinting changes its attributes.
    pub node: watch::Sender<Arc<Node>>,
    /// A cluster's dynamic host volumes, by name.
    pub volumes: watch::Sender<BTreeMap<String, DynamicVolume>>,
    pub resources: NodeResources,
    /// Our data, configuration and keys, which must be hidden from every sandbox.
    pub private_paths: Vec<PathBuf>,
}

pub struct Reloadable {
    pub host_volumes: BTreeMap<String, HostVolume>,
    pub meta: BTreeMap<String, String>,
}

impl From<&Config> for Reloadable {
    fn from(config: &Config) -> Self {
        Self { host_volumes: config.client.host_volumes.clone(), meta: config.client.meta.clone() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct DynamicVolume {
    pub id: String,
    pub path: PathBuf,
    /// Why no task may use it yet. Its plugin may have to mount it first.
    pub delay: Option<String>,
}

/// What the node has to give to jobs.
#[derive(Clone)]
pub struct NodeResources {
    /// The CPUs that tasks may use. The list is empty without the cpuset controller.
    pub cpus: Vec<u16>,
    pub pool: Pool,
    pub total: Share,
    /// The total, less what the operator has reserved.
    pub capacity: Share,
    pub disk_mb: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Bpf {
    Active,
    /// The kernel has refused these features, each for the reason given.
    Partial(BTreeMap<String, String>),
    Off(String),
}

impl Bpf {
    pub fn new(refusals: Refusals) -> Self {
        match refusals.is_empty() {
            true => Self::Active,
            false => Self::Partial(
                refusals.into_iter().map(|(feature, why)| (feature.name().into(), why)).collect(),
            ),
        }
    }

    pub fn has(&self, feature: Feature) -> bool {
        match self {
            Self::Active => true,
            Self::Partial(refusals) => !refusals.contains_key(feature.name()),
            Self::Off(_) => false,
        }
    }

    /// Says what is missing, and why. `None` if nothing is.
    pub fn shortfall(&self) -> Option<String> {
        match self {
            Self::Active => None,
            Self::Partial(refusals) => {
                let describe = |feature: Feature| {
                    Some(format!("{} ({})", feature.loss(), refusals.get(feature.name())?))
                };
                let losses: Vec<_> = Feature::ALL.into_iter().filter_map(describe).collect();
                Some(format!("BPF is partly off: {}", losses.join("; ")))
            }
            Self::Off(reason) => Some(format!("BPF is off: {reason}")),
        }
    }
}

/// Who starts supervisors and holders. Either way it is the agent that kills them.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Starter {
    Agent,
    Systemd,
}

impl Host {
    pub fn node(&self) -> Arc<Node> {
        Arc::clone(&self.node.borrow())
    }

    /// Adds or changes facts about the node. Nobody is woken if they are all known.
    pub fn publish_facts(&self, facts: impl IntoIterator<Item = (String, String)>) {
        let known = self.node();
        let news: Vec<_> =
            facts.into_iter().filter(|(name, value)| known.facts.get(name) != Some(value)).collect();
        if !news.is_empty() {
            self.node.send_modify(|node| Arc::make_mut(node).facts.extend(news));
        }
    }

    /// Replaces all of the node's metadata.
    pub fn publish_meta(&self, meta: &BTreeMap<String, String>) {
        self.node.send_modify(|node| {
            let facts = &mut Arc::make_mut(node).facts;
            facts.retain(|name, _| !name.starts_with("meta."));
            facts.extend(meta.iter().map(|(key, value)| (format!("meta.{key}"), value.clone())));
        });
    }

    /// Where other machines reach the HTTP port, if they can.
    pub fn http_address(&self) -> Option<String> {
        self.config
            .http
            .reachable_at(self.resources.pool.networks.get("default").and_then(|network| network.address))
    }

    pub fn cgroup(&self, alloc: AllocId, task: &TaskName, run: u32) -> Cgroup {
        self.tree.child(&naming::run(alloc, task, run).cgroup())
    }
}

/// The command for a process of ours that outlives the agent.
pub fn own_command(layout: &Layout, role: &str, errors: &Path) -> Result<Command> {
    // Do not share our standard error: a long-lived child must not hold another program's pipe open.
    let errors = std::fs::File::create(errors).on("create", errors)?;
    // Run this same binary, even if its file has been replaced since.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("taskward").arg(role).arg("--data-dir").arg(layout.root());
    command.env_clear().current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors);
    Ok(command)
}
