//! Vault's secrets, as templates see them.
//!
//! Asking again for a leased secret makes a new one. So it is kept on the task's shelf, where the
//! next agent finds it and goes on renewing it.

use std::time::Duration;

use anyhow::{Result, bail};
use reqwest::Method;
use serde_json::{Value, json};
use taskward_template::Query;
use tokio::time::sleep;

use crate::host::Host;
use crate::supplies::HookState;
use crate::supplies::vault::{Lease, VaultToken};
use crate::web::is_denial;

pub async fn fetch(
    host: &Host,
    query: &Query,
    vault_token: &VaultToken,
    hook_state: &HookState,
    index: u64,
) -> Result<(Value, u64)> {
    let Query::Secret { path, input } = query else { bail!("that is not Vault's") };
    // A lease ends with the token that took it.
    let name =
        format!("lease-{:x}", crate::supplies::digest(&[&vault_token.token, &json!(query).to_string()]));
    match hook_state.get::<Option<(Value, Lease)>>(&name) {
        Some((secret, lease)) if index == 0 && !lease.is_due() => return Ok((secret, 1)),
        Some((secret, mut lease)) => {
            lease.due().await;
            let renewal = vault_token
                .call(host, Method::PUT, "sys/leases/renew")?
                .with(json!({"lease_id": secret["LeaseID"]}));
            let is_renewed = lease.is_renewable
                && match renewal.send().await {
                    Ok(reply) => lease.extend(&reply.json),
                    Err(error) if is_denial(&error) => false,
                    Err(error) => return Err(error),
                };
            if is_renewed {
                hook_state.put(&name, &(&secret, lease))?;
                return Ok((secret, 1));
            }
        }
        // Index 1 is for what was there, and 2 for what was not.
        None if index == 1 => sleep(host.config.taskward.secret_poll).await,
        None if index == 2 => sleep(host.config.taskward.secret_poll.min(Duration::from_secs(2))).await,
        None => {}
    }

    let reply = request(host, vault_token, path, input).await?;
    let is_deleted = reply["data"]["data"].is_null() && reply["data"]["metadata"].is_object();
    // A write that worked must not be repeated for want of data.
    if reply.is_null() || (input.is_empty() && is_deleted) {
        return Ok((Value::Null, 2));
    }
    let auth = &reply["auth"];
    let secret = json!({
        "Data": reply["data"], "LeaseID": reply["lease_id"], "LeaseDuration": reply["lease_duration"],
        "Renewable": reply["renewable"], "Warnings": reply["warnings"],
        "Auth": auth.is_object().then(|| json!({
            "ClientToken": auth["client_token"], "Accessor": auth["accessor"], "Policies": auth["policies"],
            "Metadata": auth["metadata"], "LeaseDuration": auth["lease_duration"], "Renewable": auth["renewable"],
        })),
    });
    if let Some(seconds) = auth["lease_duration"].as_u64() {
        hook_state.put(&name, &(&secret, Lease::new(seconds, false)))?;
    } else if reply["lease_id"].as_str().is_some_and(|id| !id.is_empty()) {
        hook_state.put(&name, &(&secret, Lease::of(&reply)))?;
    } else if !input.is_empty() {
        // Such as a certificate, which is good until it says.
        let left = reply["data"]["expiration"]
            .as_i64()
            .map(|end| end.saturating_sub(jiff::Timestamp::now().as_second()));
        let seconds =
            left.map_or(host.config.taskward.secret_poll.as_secs(), |left| left.max(1).cast_unsigned());
        hook_state.put(&name, &(&secret, Lease::new(seconds, false)))?;
    }
    Ok((secret, 1))
}

async fn request(
    host: &Host,
    vault_token: &VaultToken,
    path: &str,
    input: &[(String, String)],
) -> Result<Value> {
    let (path, parameters) = path.split_once('?').unwrap_or((path, ""));
    // Version 2 of the key-value store has `data` in its routes, which a template may leave out.
    let mount =
        match vault_token.call(host, Method::GET, &format!("sys/internal/ui/mounts/{path}"))?.send().await {
            Err(error) if is_denial(&error) => Value::Null,
            other => other?.json["data"].take(),
        };
    let within = mount["path"]
        .as_str()
        .filter(|_| mount["options"]["version"] == "2")
        .and_then(|root| Some((root, path.strip_prefix(root)?)));
    let route = match within {
        Some((root, rest))
            if !["data/", "metadata/", "subkeys/"].iter().any(|kind| rest.starts_with(kind)) =>
        {
            format!("{root}data/{rest}")
        }
        _ => path.into(),
    };
    let mut call =
        vault_token.call(host, if input.is_empty() { Method::GET } else { Method::PUT }, &route)?;
    call.query = parameters
        .split('&')
        .filter_map(|pair| pair.split_once('='))
        .map(|(key, value)| (key.into(), value.into()))
        .collect();
    let input: Option<Value> = (!input.is_empty()).then(|| input.iter().cloned().collect());
    call.body = input.map(|input| if within.is_some() { json!({"data": input}) } else { input });
    Ok(call.send().await?.json)
}
