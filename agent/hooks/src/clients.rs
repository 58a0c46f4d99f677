//! The services that hooks talk to.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use taskward_config::Config;
use taskward_nomad::messages::Request;
use taskward_nomad::{Caller, Connection};
use taskward_runtime::budget::Budget;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::web::Api;

pub struct Clients {
    pub consul: Api,
    pub vault: Option<Api>,
    /// Set by the cluster client while it has joined a cluster's servers.
    pub servers: watch::Sender<Option<ServerRpc>>,
    /// The calls to the servers that are made for tasks, other than blocking queries. Thousands at once would delay the
    /// node's heartbeats.
    pub(crate) server_calls: Budget,
}

/// A connection to one of Nomad's servers.
#[derive(Clone)]
pub struct ServerRpc {
    pub connection: Connection,
    pub region: String,
    /// Returns the node's current token, which the servers renew.
    pub node_token: Arc<dyn Fn() -> String + Send + Sync>,
}

impl Clients {
    pub fn new(config: &Config) -> Self {
        Self {
            consul: Api::consul(config.consul.endpoint.clone()),
            vault: config.vault.as_ref().map(|vault| Api::vault(vault.endpoint.clone())),
            servers: watch::Sender::default(),
            server_calls: Budget::new(64),
        }
    }

    /// Waits until there is a connection.
    pub async fn server(&self) -> ServerRpc {
        let mut servers = self.servers.subscribe();
        loop {
            if let Some(server) = servers.borrow_and_update().clone() {
                return server;
            }
            let _ = servers.changed().await;
        }
    }
}

impl ServerRpc {
    /// Calls with the node's token. The timeout includes the time for which a query asks to block.
    pub async fn call<R: Request>(&self, request: &R, time_limit: Duration) -> Result<R::Reply> {
        self.call_as(&(self.node_token)(), request, time_limit).await
    }

    pub async fn call_as<R: Request>(
        &self,
        token: &str,
        request: &R,
        time_limit: Duration,
    ) -> Result<R::Reply> {
        let caller = Caller { region: &self.region, auth_token: token };
        let answer = timeout(time_limit, self.connection.call(caller, request)).await;
        answer
            .with_context(|| format!("{} had no answer within {time_limit:.0?}", R::METHOD))?
            .context(R::METHOD)
    }
}
