//! A task's Consul token, which it gets by logging in with its identity.

use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::json;
use taskward_model::job::CONSUL_IDENTITY;

use super::revocation::{self, Token};
use super::{Desk, Place, Shelf, State, identity};
use crate::drivers::Site;
use crate::web::{Backoff, is_denial};

pub(super) const KEPT: &str = "consul-token";

/// The token with which the task's templates read Consul.
///
/// In a cluster the agent's own is never lent, since the servers run jobs for people who are not root here.
pub fn token(site: &Site) -> Option<String> {
    match site.host.config.cluster() {
        Some(_) => Shelf::of(site).get(KEPT),
        None => site.host.config.consul.endpoint.token.clone(),
    }
}

pub(super) async fn keep(desk: &Desk) {
    let (site, mut backoff) = (desk.site(), Backoff::default());
    while let Err(error) = provide(desk, &site).await {
        match is_denial(&error) {
            true => desk.set(State::Failed(format!("get a Consul token: {error:#}"))),
            false => desk.wait(format!("a Consul token: {error:#}")),
        }
        backoff.pause().await;
    }
}

async fn provide(desk: &Desk, site: &Site) -> Result<()> {
    let shelf = Shelf::of(site);
    let token = match shelf.get(KEPT) {
        Some(token) => token,
        None => log_in(site).await?,
    };
    revocation::note(&shelf, &Token::Consul(token.clone()))?;
    shelf.put(KEPT, &token)?;
    Place::new(site, "secrets/consul_token")?.write(token.clone(), 0o644, (None, None)).await?;
    shelf.export(
        desk.supply,
        &["CONSUL_TOKEN", "CONSUL_HTTP_TOKEN"].map(|name| (name.into(), token.clone())).into(),
    )?;
    desk.deliver(&token, u32::MAX).await;
    Ok(())
}

async fn log_in(site: &Site) -> Result<String> {
    let body = json!({
        "AuthMethod": site.host.config.consul.task_auth_method,
        "BearerToken": identity::sign(site, CONSUL_IDENTITY).await?,
        "Meta": {"requested_by": format!("nomad_task_{}", site.name), "node_id": site.host.node().fact("node.unique.id")},
    });
    let mut call = site.host.consul.call(Method::POST, "acl/login").with(body);
    // Consul refuses a login that comes with a token.
    call.token = None;
    Ok(call.send().await?.json["SecretID"].as_str().context("Consul gave no token")?.to_owned())
}
