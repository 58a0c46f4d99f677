//! This node as a client of Nomad's servers.
//!
//! It keeps no state about allocations that a new connection could not rebuild: the reconciler owns
//! them, and every session starts by comparing all of them with the servers'.
//!
//! | Module | Concern |
//! |---|---|
//! | `identity`, `takeover` | who the node is, and whether Nomad's own client still is |
//! | `servers`, `join`, `session` | which server to dial, and one connection's life |
//! | `fingerprint`, `meta` | what the servers know of the node |
//! | `follow`, `translate` | from the servers' allocations to ours |
//! | `report` | from ours back to the servers' |
//! | `calls`, `acl` | what servers ask for a user |
//! | `drain` | draining the node at shutdown |

mod acl;
mod calls;
mod drain;
mod fingerprint;
mod follow;
mod identity;
mod join;
mod meta;
mod report;
mod servers;
mod session;
pub mod takeover;
mod translate;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use taskward_config::Config;
use taskward_model::ids::AllocId;
use taskward_nomad::{Tls, TlsFiles};
use taskward_operations::Operations;
use taskward_reconciler::{Command, Reconciler, ServerCommand};
use taskward_runtime::host::Host;
use taskward_runtime::metrics::METRICS;
use taskward_supervisor::layout::Layout;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use self::follow::Follower;
use self::identity::Identity;
use self::meta::Meta;
use self::servers::Servers;
use self::session::Session;

/// The Nomad client version that we claim to be. Servers use it to decide what a node can do.
pub const NOMAD_VERSION: &str = "1.11.3";

/// What is read from the disk before the agent starts, so that a fault in it stops the start.
pub struct Membership {
    identity: Identity,
    tls: Option<Tls>,
    meta: Meta,
    config_paths: Vec<PathBuf>,
}

pub struct Member {
    host: Arc<Host>,
    operations: Operations,
    /// Set while we have joined the servers.
    session: watch::Sender<Option<Session>>,
    identity: Identity,
    meta: Meta,
    config_paths: Vec<PathBuf>,
    tls: watch::Sender<Option<Tls>>,
    /// When a server last accepted a heartbeat or, before the first, when the agent started.
    contact: watch::Sender<Instant>,
    /// The servers' allocations that have been given to the reconciler, each with its index.
    followed: watch::Sender<HashMap<AllocId, u64>>,
}

impl Membership {
    /// `None` for a standalone node.
    pub fn load(config: &Config, paths: &[PathBuf], layout: &Layout) -> Result<Option<Self>> {
        if config.cluster().is_none() {
            return Ok(None);
        }
        Ok(Some(Self {
            tls: load_tls(config)?,
            identity: Identity::load(&identity::state_dir(config, layout.root()), layout)?,
            meta: Meta::load(layout)?,
            config_paths: paths.into(),
        }))
    }

    pub fn node_id(&self) -> String {
        self.identity.node_id.clone()
    }
}

fn load_tls(config: &Config) -> Result<Option<Tls>> {
    let Some(tls) = config.cluster().and_then(|cluster| cluster.tls.as_ref()) else { return Ok(None) };
    let files = TlsFiles {
        authority: &tls.ca_file,
        certificate: &tls.cert_file,
        key: &tls.key_file,
        verify_server_name: tls.verify_server_hostname,
        only_tls13: tls.only_tls13,
    };
    Ok(Some(Tls::load(&files, &config.region)?))
}

impl Member {
    pub fn new(operations: Operations, membership: Membership) -> Arc<Self> {
        let host = Arc::clone(&operations.host);
        let Membership { identity, tls, meta, config_paths } = membership;
        meta.publish(&host);
        Arc::new(Self {
            host,
            operations,
            session: watch::Sender::default(),
            identity,
            meta,
            config_paths,
            tls: watch::Sender::new(tls),
            contact: watch::Sender::new(Instant::now()),
            followed: watch::Sender::default(),
        })
    }

    pub async fn run(self: Arc<Self>) {
        tokio::join!(self.stay_connected(), self.stop_when_cut_off());
    }

    async fn stay_connected(self: &Arc<Self>) {
        let mut servers = Servers::new(self.host.config.cluster().map_or(&[], |cluster| &cluster.servers));
        let mut follower = Follower::default();
        loop {
            if servers.are_unnamed()
                && let Err(error) = servers
                    .discover(&self.operations.hooks.clients.consul, &self.host.config.consul.server_service)
                    .await
            {
                tracing::warn!("find the servers through Consul: {error:#}");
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

    /// Reads the `tls` block and its files again. The session starts anew with them.
    pub async fn reload(&self) {
        let (paths, had_tls) = (self.config_paths.clone(), self.tls.borrow().is_some());
        let load = move || match load_tls(&taskward_config::load(&paths)?.config)? {
            None if had_tls => Err(anyhow::anyhow!("turning TLS off takes a restart")),
            tls => Ok(tls),
        };
        match spawn_blocking(load).await.context("read the configuration").flatten() {
            Ok(None) => {
                tracing::warn!("SIGHUP reloads only TLS; restart the agent, which leaves tasks running")
            }
            Ok(tls) => {
                tracing::info!("reloaded the TLS settings and certificates");
                self.tls.send_replace(tls);
            }
            Err(error) => tracing::error!("keeping the earlier TLS settings: {error:#}"),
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
