//! This node as a client of Nomad's servers.
//!
//! It keeps no state about allocations that a new connection could not rebuild: the reconciler owns
//! them, and every session starts by comparing all of them with the servers'.
//!
//! | Module | Concern |
//! |---|---|
//! | `identity`, `takeover`, `nomad_state` | who the node is, and what it takes over from Nomad's own client |
//! | `servers`, `discovery`, `join`, `session` | which server to dial, and one connection's life |
//! | `fingerprint`, `meta` | what the servers know of the node |
//! | `follow`, `translate` | from the servers' allocations to ours |
//! | `report` | from ours back to the servers' |
//! | `calls`, `acl` | what servers ask for a user |
//! | `http` | Nomad's HTTP API |
//! | `predecessors`, `migration` | allocations that ran elsewhere, and their disks |
//! | `volumes` | dynamic host volumes |
//! | `drain` | draining the node at shutdown |

mod acl;
mod calls;
mod discovery;
mod drain;
mod fingerprint;
mod follow;
pub mod http;
mod identity;
mod join;
mod meta;
pub mod migration;
mod nomad_state;
mod predecessors;
mod report;
mod servers;
mod session;
pub mod takeover;
pub mod translate;
mod volumes;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use taskward_config::Config;
use taskward_model::ids::AllocId;
use taskward_nomad::Tls;
use taskward_operations::Operations;
use taskward_reconciler::{Command, Reconciler, ServerCommand};
use taskward_runtime::host::Host;
use taskward_runtime::metrics::METRICS;
use taskward_supervisor::layout::Layout;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use self::follow::Follower;
use self::identity::Identity;
use self::meta::Meta;
use self::migration::Departures;
use self::servers::Servers;
use self::session::Session;
use self::volumes::Volumes;

/// The Nomad client version that we claim to be. Servers use it to decide what a node can do.
pub const NOMAD_VERSION: &str = "1.11.3";

/// What is read from the disk before the agent starts, so that a fault in it stops the start.
pub struct Membership {
    identity: Identity,
    meta: Meta,
    volumes: Volumes,
}

pub struct Member {
    host: Arc<Host>,
    operations: Operations,
    /// Set while we have joined the servers.
    session: watch::Sender<Option<Session>>,
    identity: Identity,
    meta: Meta,
    volumes: Volumes,
    departures: Departures,
    /// A session starts anew when this is marked as changed.
    tls: watch::Receiver<Option<Tls>>,
    /// The servers that the latest heartbeat listed.
    known_servers: watch::Sender<Vec<String>>,
    /// What each allocation shows to its predecessor's node, to get the disk.
    migrate_tokens: watch::Sender<std::collections::BTreeMap<String, String>>,
    /// When a server last accepted a heartbeat or, before the first, when the agent started.
    contact: watch::Sender<Instant>,
    /// The servers' allocations that have been given to the reconciler, each with its index.
    followed: watch::Sender<HashMap<AllocId, u64>>,
}

impl Membership {
    /// `None` for a standalone node.
    pub fn load(config: &Config, layout: &Layout) -> Result<Option<Self>> {
        let Some(cluster) = config.cluster() else { return Ok(None) };
        let state_dir = identity::state_dir(config, layout.root());
        let (meta, volumes) = (Meta::load(layout)?, Volumes::load(cluster, layout)?);
        nomad_state::take_over(&state_dir, layout, &meta, &volumes)?;
        Ok(Some(Self {
            identity: Identity::load(&state_dir, layout, cluster.uses_host_uuid)?,
            meta,
            volumes,
        }))
    }

    pub fn node_id(&self) -> String {
        self.identity.node_id.clone()
    }
}

impl Member {
    /// This comes before any task is started, since one may need the volumes.
    pub fn new(
        operations: Operations,
        membership: Membership,
        tls: watch::Receiver<Option<Tls>>,
    ) -> Arc<Self> {
        let host = Arc::clone(&operations.host);
        let Membership { identity, meta, volumes } = membership;
        meta.publish(&host);
        volumes.announce(&host);
        Arc::new(Self {
            host,
            operations,
            session: watch::Sender::default(),
            identity,
            meta,
            volumes,
            departures: Departures::default(),
            tls,
            known_servers: watch::Sender::default(),
            migrate_tokens: watch::Sender::default(),
            contact: watch::Sender::new(Instant::now()),
            followed: watch::Sender::default(),
        })
    }

    /// Lays the dynamic metadata over the configuration's again, after that has changed. This blocks.
    pub fn publish_meta(&self) {
        self.meta.publish(&self.host);
    }

    pub async fn run(self: Arc<Self>) {
        tokio::join!(
            self.stay_connected(),
            self.stop_when_cut_off(),
            self.volumes.restore(&self.host),
            predecessors::watch(&self)
        );
    }

    async fn stay_connected(self: &Arc<Self>) {
        let mut servers = Servers::new(self.host.config.cluster().map_or(&[], |cluster| &cluster.servers));
        let mut follower = Follower::default();
        fingerprint::settle(self).await;
        loop {
            if servers.wants_discovery() {
                servers.add_discovered(discovery::find(self).await);
            }
            let Some(address) = servers.next() else {
                sleep(servers.pause_after(Duration::ZERO)).await;
                continue;
            };
            let began = Instant::now();
            let Err(error) = join::run(self, &address, &mut servers, &mut follower).await;
            self.set_session(None);
            let pause = servers.pause_after(began.elapsed());
            tracing::warn!(
                server = address,
                "out of touch with the servers: {error:#}; trying again in {pause:.1?}"
            );
            sleep(pause).await;
        }
    }

    /// Enforces `disconnect.stop_on_client_after` while the servers are unreachable.
    async fn stop_when_cut_off(&self) {
        loop {
            let _ = self.session.subscribe().wait_for(Option::is_none).await;
            let silence = self.contact.borrow().elapsed();
            self.tell(ServerCommand::Disconnected(silence)).await;
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Waits until we have joined the servers.
    async fn joined(&self) -> Session {
        let mut sessions = self.session.subscribe();
        loop {
            if let Some(session) = sessions.borrow_and_update().clone() {
                return session;
            }
            let _ = sessions.changed().await;
        }
    }

    fn set_session(&self, session: Option<Session>) {
        METRICS.servers_connected.set(session.is_some().into());
        self.operations
            .hooks
            .clients
            .servers
            .send_replace(session.as_ref().map(|session| session.rpc.clone()));
        self.session.send_replace(session);
    }

    /// Never returns if the agent is ending.
    async fn tell(&self, command: ServerCommand) {
        if self.operations.reconciler.send(Command::Servers(command)).await.is_err() {
            std::future::pending().await
        }
    }

    fn reconciler(&self) -> watch::Ref<'_, Reconciler> {
        self.operations.reconciler.read()
    }
}
