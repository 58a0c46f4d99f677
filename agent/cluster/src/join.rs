//! One connection to one server. Any failure ends it, and the next one starts from the whole state.

use std::convert::Infallible;
use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use taskward_hooks::clients::ServerRpc;
use taskward_nomad::messages::node::{Heartbeat, Node, Pulse, Register};
use taskward_nomad::{Connection, Driver};
use taskward_reconciler::ServerCommand;
use taskward_runtime::blocking::aside;
use taskward_runtime::metrics::METRICS;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use crate::fingerprint::Fingerprint;
use crate::follow::Follower;
use crate::servers::Servers;
use crate::session::{Session, TIMEOUT};
use crate::{Member, calls, report};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const SHORTEST_BEAT: Duration = Duration::from_millis(250);
/// The shortest timeout for a heartbeat's answer. With default settings it leaves time to reach another server.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The most calls from a server at once, which is well below a connection's limit on streams.
const MAX_CALLS: usize = 256;

pub async fn run(
    member: &Arc<Member>,
    address: &str,
    servers: &mut Servers,
    follower: &mut Follower,
) -> Result<Infallible> {
    let mut reloads = member.tls.clone();
    let tls = reloads.borrow_and_update().clone();
    let name = address.to_owned();
    let open = async {
        let addresses: Vec<_> = aside(move || name.to_socket_addrs()).await??.collect();
        anyhow::Ok(Connection::open(&addresses, tls.as_ref()).await?)
    };
    let opened = timeout(CONNECT_TIMEOUT, open).await;
    let (connection, driver) = opened.context("it did not answer")?.context("connect")?;
    let (owner, region) = (Arc::clone(member), member.host.config.region.clone());
    let rpc = ServerRpc { connection, region, node_token: Arc::new(move || owner.identity.token()) };
    let session = Session { member: Arc::clone(member), rpc };
    // No arm is resumed, so none need be cancel-safe.
    tokio::select! {
        ended = session.serve(driver) => ended,
        ended = session.take_part(address, servers, follower) => ended,
        Ok(()) = reloads.changed() => bail!("the certificates have changed"),
    }
}

impl Session {
    /// Answers the server's calls, which end with the session.
    async fn serve(&self, mut driver: Driver) -> Result<Infallible> {
        let (mut calls, acls) =
            (JoinSet::new(), self.member.host.config.has_acls().then(|| self.rpc.clone()));
        loop {
            // Both are cancel-safe.
            tokio::select! {
                opened = driver.next() => match opened? {
                    opened if calls.len() < MAX_CALLS => _ = calls.spawn(calls::serve(Arc::clone(&self.member), acls.clone(), opened)),
                    _ => tracing::warn!("refusing a server's call, since {MAX_CALLS} are under way"),
                },
                Some(_) = calls.join_next() => {}
            }
        }
    }

    async fn take_part(
        &self,
        address: &str,
        servers: &mut Servers,
        follower: &mut Follower,
    ) -> Result<Infallible> {
        let mut fingerprint = Fingerprint::new(&self.member);
        let node = fingerprint.take().await?;
        self.register(&node).await?;
        let ((beaten, first_beat), beat_now) = (oneshot::channel(), Notify::new());
        let work = async {
            // Catch up first, so that no report mentions an allocation that the servers have given up on.
            follower.forget_index();
            follower.catch_up(self).await?;
            self.member.tell(ServerCommand::ConfirmAll).await;
            // Servers refuse reports from a node that is down, and a heartbeat makes it ready only after a report.
            first_beat.await?;
            report::flush(self).await?;
            beat_now.notify_one();

            tracing::info!(server = address, node = self.member.identity.node_id, "joined the cluster");
            self.member.set_session(Some(self.clone()));
            tokio::select! {
                ended = follower.follow(self) => ended,

                ended = report::run(self) => ended,
                ended = report::repeat_unanswered(self) => ended,
                ended = self.publish(fingerprint, node) => ended,
            }
        };
        tokio::select! {
            ended = self.beat(servers, beaten, &beat_now) => ended,
            ended = work => ended,
        }
    }

    async fn register(&self, node: &Node) -> Result<()> {
        let identity = &self.member.identity;
        for token in identity.credentials() {
            match self.rpc.call_as(&token, &Register { node }, TIMEOUT).await {
                Err(error) if error.downcast_ref().is_some_and(taskward_nomad::Error::is_denial) => {}
                result => {
                    let is_ours = token == identity.token() && token != identity.secret;
                    identity.set_signed(result?.signed_identity.or(is_ours.then_some(token)));
                    return Ok(());
                }
            }
        }
        bail!(
            "they deny this node; if they demand an introduction token, give one in NOMAD_CLIENT_INTRO_TOKEN"
        )
    }

    /// Registers again whenever something about the node has changed.
    async fn publish(&self, mut fingerprint: Fingerprint<'_>, mut published: Node) -> Result<Infallible> {
        loop {
            let node = fingerprint.next().await?;
            if node != published {
                self.register(&node).await?;
                published = node;
            }
        }
    }

    async fn beat(
        &self,
        servers: &mut Servers,
        first: oneshot::Sender<()>,
        now: &Notify,
    ) -> Result<Infallible> {
        let (identity, mut first, mut time_limit) = (&self.member.identity, Some(first), TIMEOUT);
        loop {
            let sent = Instant::now();
            let heartbeat = Heartbeat { node_id: &identity.node_id, status: "ready" };
            let Pulse { heartbeat_ttl, servers: listed, scheduling_eligibility, signed_identity } =
                self.rpc.call(&heartbeat, time_limit).await?;
            self.member.contact.send_replace(sent);
            METRICS.note_heartbeat(sent.into_std());
            first.take().map(|first| first.send(()));
            signed_identity.into_iter().for_each(|token| identity.set_signed(Some(token)));
            METRICS.node_eligible.set((scheduling_eligibility != "ineligible").into());
            let listed: Vec<_> = listed.into_iter().map(|server| server.address).collect();
            self.member.known_servers.send_replace(listed.clone());
            servers.learn(listed);

            let beat = (Duration::from_nanos(heartbeat_ttl) / 2).max(SHORTEST_BEAT);
            time_limit = beat.clamp(SHORTEST_TIMEOUT, TIMEOUT);
            let slept = Instant::now();
            let _ = timeout(beat, now.notified()).await;
            // The servers may have given up on us meanwhile, which only a new session finds out in time.
            ensure!(slept.elapsed() < beat + time_limit, "the agent was stalled for {:.0?}", slept.elapsed());
        }
    }
}
