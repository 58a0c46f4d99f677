//! What all parts of the agent share. Jobs, allocations and leases are not here, but the reconciler's.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use taskward_config::Config;
use taskward_model::environment::Node;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::job::Share;
use taskward_model::ports::Pool;
use taskward_supervisor::layout::Layout;
use taskward_sys::cgroup::Cgroup;
use taskward_sys::controllers::Controllers;
use tokio::sync::watch;

use crate::cluster::Session;
use crate::daemon::Bpf;
use crate::drivers::docker::Docker;
use crate::link::Starter;
use crate::lookups::Watches;
use crate::naming;
use crate::network::{Plugins, Turns};
use crate::services::Catalog;
use crate::services::consul::CheckOutcomes;
use crate::variables::Variables;
use crate::web::Api;

/// What can change is in a channel, or keeps its own lock. The rest is fixed while the agent runs.
pub struct Host {
    pub config: Config,
    pub starter: Starter,
    /// This agent runs only to stop the tasks before the machine goes down.
    pub is_shutting_down: bool,
    pub layout: Layout,
    pub tree: Cgroup,
    pub controllers: Controllers,
    /// The processors that tasks may use, which are none without the cpuset controller.
    pub cpus: Vec<u16>,
    pub bpf: Bpf,
    pub boot_id: String,
    /// Its `meta` is changed by a cluster's operator, and its facts by the watchers of Docker, Consul and Vault.
    pub node: watch::Sender<Arc<Node>>,
    pub pool: Pool,
    pub total: Share,
    /// What jobs may have of it.
    pub capacity: Share,
    pub disk_mb: u64,
    /// Our data, configuration and keys, which no sandbox may show.
    pub private_paths: Vec<PathBuf>,
    /// Or why no group can have a network namespace of its own.
    pub plugins: Result<Plugins, String>,
    pub network_turns: Turns,
    pub docker: Docker,
    pub consul: Api,
    pub vault: Option<Api>,
    pub variables: Variables,
    pub watches: Watches,
    /// The reconciler alone writes it.
    pub catalog: watch::Sender<Catalog>,
    pub consul_verdicts: watch::Sender<CheckOutcomes>,
    /// With a cluster's servers, while there is one.
    pub session: watch::Sender<Option<Session>>,
    /// Each task's default one. They come with their allocations, so a new agent gets them again.
    pub identities: watch::Sender<BTreeMap<(AllocId, TaskName), String>>,
}

impl Host {
    pub fn node(&self) -> Arc<Node> {
        Arc::clone(&self.node.borrow())
    }

    /// Waits until there is one.
    pub async fn session(&self) -> Session {
        let mut sessions = self.session.subscribe();
        loop {
            if let Some(session) = sessions.borrow_and_update().clone() {
                return session;
            }
            let _ = sessions.changed().await;
        }
    }

    pub fn cgroup(&self, alloc: AllocId, task: &TaskName, run: u32) -> Cgroup {
        self.tree.child(&naming::run(alloc, task, run).cgroup())
    }
}
