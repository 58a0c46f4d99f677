//! The tokens with which the servers vouch for a task.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use serde_json::Value;
use taskward_model::job::Identity;
use taskward_nomad::messages::workloads::{Sign, TaskIdentity};

use super::{Desk, Place, Shelf, State};
use crate::drivers::Site;
use crate::web::{Backoff, PATIENCE};

/// The one that came with the allocation. `None` on a standalone node.
pub async fn default(site: &Site) -> Option<String> {
    site.host.config.cluster()?;
    let (key, mut all) = ((site.alloc.state.id, site.name.clone()), site.host.identities.subscribe());
    all.wait_for(|all| all.contains_key(&key)).await.ok()?.get(&key).cloned()
}

pub async fn sign(site: &Site, identity_name: &str) -> Result<String> {
    ensure!(site.host.config.cluster().is_some(), "only Nomad's servers can sign an identity");
    let request = Sign {
        identities: [TaskIdentity {
            alloc_id: &site.alloc.state.id.to_string(),
            identity_name,
            task: &site.name.0,
        }],
    };
    let mut signed = site.host.session().await.call(&request, PATIENCE).await?;
    if let Some(rejection) = signed.rejections.pop() {
        bail!("the servers will not sign the identity {identity_name:?}: {}", rejection.reason);
    }
    Ok(signed.signed_identities.pop().context("the servers signed nothing")?.token)
}

pub(super) async fn keep(desk: &Desk, index: usize) {
    let (site, mut backoff) = (desk.site(), Backoff::default());
    let Some(identity) = site.task.identities.get(index) else { return };
    if let Some(Err(error)) = identity.file.as_ref().map(|file| Place::new(&site, file)) {
        return desk.set(State::Failed(format!("write the identity token: {error}")));
    }
    loop {
        match provide(desk, &site, identity, &format!("identity-{index}")).await {
            Ok(token) => {
                backoff = Backoff::default();
                let Some(left) = until_half_spent(&token) else { return };
                tokio::time::sleep(left.max(Duration::from_secs(1))).await;
            }
            Err(error) => {
                desk.wait(format!("its identity token: {error:#}"));
                backoff.pause().await;
            }
        }
    }
}

async fn provide(desk: &Desk, site: &Site, identity: &Identity, name: &str) -> Result<String> {
    let shelf = Shelf::of(site);
    let kept =
        shelf.get::<Option<String>>(name).filter(|token| until_half_spent(token) != Some(Duration::ZERO));
    let token = match (kept, &identity.name) {
        (Some(token), _) => token,
        (None, Some(name)) => sign(site, name).await?,
        (None, None) => default(site).await.context("only Nomad's servers can sign an identity")?,
    };
    shelf.put(name, &token)?;
    if let Some(file) = &identity.file {
        Place::new(site, file)?.write(token.clone(), 0o644, (None, None)).await?;
    }
    let variable = identity
        .name
        .as_ref()
        .map_or("NOMAD_TOKEN".into(), |name| format!("NOMAD_TOKEN_{}", name.replace('-', "_")));
    shelf.export(desk.supply, &identity.in_env.then(|| (variable, token.clone())).into_iter().collect())?;
    desk.deliver(&token, u32::MAX).await;
    Ok(token)
}

/// `None` if it never expires.
fn until_half_spent(token: &str) -> Option<Duration> {
    let claims = base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let claims: Value = serde_json::from_slice(&claims).ok()?;
    let middle = claims["iat"].as_i64()?.midpoint(claims["exp"].as_i64()?);
    Some(Duration::from_secs(
        middle.saturating_sub(jiff::Timestamp::now().as_second()).try_into().unwrap_or(0),
    ))
}
