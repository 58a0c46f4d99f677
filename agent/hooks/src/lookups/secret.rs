//! Vault's secrets, as templates see them.
//!
//! Asking again for a leased secret makes a new one. So it is kept in the task's hook state, where the
//! next agent finds it and goes on renewing it.

use std::time::Duration;

use anyhow::{Result, bail};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use taskward_model::ids::JobKey;
use taskward_runtime::hook_state::HookState;
use taskward_template::Query;
use tokio::time::sleep;

use super::{Lookups, Seen};
use crate::vault::{Lease, Response, VaultToken};
use crate::web::is_denial;

#[derive(Deserialize)]
struct MountReply {
    data: Mount,
}

#[derive(Deserialize)]
struct Mount {
    path: String,
    options: Option<MountOptions>,
}

#[derive(Deserialize)]
struct MountOptions {
    version: Option<String>,
}

pub(super) async fn fetch(
    lookups: &Lookups,
    job: &JobKey,
    query: &Query,
    vault_token: &VaultToken,
    hook_state: &HookState,
    seen: Seen,
) -> Result<(Value, Seen)> {
    let Query::Secret { path, input } = query else { bail!("that is not Vault's") };
    // A lease ends with the token that took it.
    let name = format!(
        "lease-{:x}",
        taskward_runtime::digest::digest(&[&vault_token.token, &json!(query).to_string()])
    );
    match hook_state.get::<Option<(Value, Lease)>>(&name) {
        Some((secret, lease)) if seen == Seen::Nothing && !lease.is_due() => {
            return Ok((secret, Seen::Secret));
        }
        Some((secret, mut lease)) => {
            lease.due().await;
            let renewal = vault_token
                .call(&lookups.clients, Method::PUT, "sys/leases/renew")?
                .with(json!({"lease_id": secret["LeaseID"]}));
            let is_renewed = lease.is_renewable
                && match renewal.for_job(job).fetch::<Response>().await {
                    Ok(reply) => lease.extend(reply.body.unwrap_or_default().lease_duration),
                    Err(error) if is_denial(&error) => false,
                    Err(error) => return Err(error),
                };
            if is_renewed {
                hook_state.put(&name, &(&secret, lease))?;
                return Ok((secret, Seen::Secret));
            }
        }
        None if seen == Seen::Secret => sleep(lookups.host.config.taskward.secret_poll).await,
        None if seen == Seen::NoSecret => {
            sleep(lookups.host.config.taskward.secret_poll.min(Duration::from_secs(2))).await
        }
        None => {}
    }

    // Only a read can find a deleted secret. A successful write must not be repeated because it returned no data.
    let is_deleted = |reply: &Response| {
        input.is_empty() && reply.data["data"].is_null() && reply.data["metadata"].is_object()
    };
    let Some(reply) =
        request(lookups, job, vault_token, path, input).await?.filter(|reply| !is_deleted(reply))
    else {
        return Ok((Value::Null, Seen::NoSecret));
    };
    let secret = json!({
        "Data": reply.data, "LeaseID": reply.lease_id, "LeaseDuration": reply.lease_duration,
        "Renewable": reply.renewable, "Warnings": reply.warnings,
        "Auth": reply.auth.as_ref().map(|auth| json!({
            "ClientToken": auth.client_token, "Accessor": auth.accessor, "Policies": auth.policies,
            "Metadata": auth.metadata, "LeaseDuration": auth.lease_duration, "Renewable": auth.renewable,
        })),
    });
    if let Some(auth) = &reply.auth {
        hook_state.put(&name, &(&secret, Lease::new(auth.lease_duration, false)))?;
    } else if !reply.lease_id.is_empty() {
        hook_state.put(&name, &(&secret, Lease::new(reply.lease_duration, reply.renewable)))?;
    } else if !input.is_empty() {
        // Some secrets, such as certificates, have their own expiry time.
        let left = reply.data["expiration"]
            .as_i64()
            .map(|end| end.saturating_sub(jiff::Timestamp::now().as_second()));
        let seconds = left
            .map_or(lookups.host.config.taskward.secret_poll.as_secs(), |left| left.max(1).cast_unsigned());
        hook_state.put(&name, &(&secret, Lease::new(seconds, false)))?;
    }
    Ok((secret, Seen::Secret))
}

async fn request(
    lookups: &Lookups,
    job: &JobKey,
    vault_token: &VaultToken,
    path: &str,
    input: &[(String, String)],
) -> Result<Option<Response>> {
    let (path, parameters) = path.split_once('?').unwrap_or((path, ""));
    // Version 2 of the key-value store has `data` in its routes, which a template may leave out.
    let find_mount =
        vault_token.call(&lookups.clients, Method::GET, &format!("sys/internal/ui/mounts/{path}"))?;
    let mount = match find_mount.for_job(job).fetch::<MountReply>().await {
        Err(error) if is_denial(&error) => None,
        other => other?.body.map(|reply| reply.data),
    };
    let is_version_2 =
        |mount: &&Mount| mount.options.as_ref().and_then(|it| it.version.as_deref()) == Some("2");
    let within = mount
        .as_ref()
        .filter(is_version_2)
        .and_then(|mount| Some((&mount.path, path.strip_prefix(&mount.path)?)));
    let route = match within {
        Some((root, rest))
            if !["data/", "metadata/", "subkeys/"].iter().any(|kind| rest.starts_with(kind)) =>
        {
            format!("{root}data/{rest}")
        }
        _ => path.into(),
    };
    let mut call = vault_token.call(
        &lookups.clients,
        if input.is_empty() { Method::GET } else { Method::PUT },
        &route,
    )?;
    call.query = parameters
        .split('&')
        .filter_map(|pair| pair.split_once('='))
        .map(|(key, value)| (key.into(), value.into()))
        .collect();
    let input: Option<Value> = (!input.is_empty()).then(|| input.iter().cloned().collect());
    call.body = input.map(|input| if within.is_some() { json!({"data": input}) } else { input });
    Ok(call.for_job(job).fetch().await?.body)
}
