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
    (hook_state, run): (&HookState, u32),
    seen: Seen,
) -> Result<(Value, Seen)> {
    let (path, input) = match query {
        Query::Secret { path, input, is_empty_write } => {
            (path, (*is_empty_write || !input.is_empty()).then_some(&input[..]))
        }
        Query::Secrets { path } => return list(lookups, job, vault_token, path, seen).await,
        _ => bail!("that is not Vault's"),
    };
    // A lease ends with the token that took it.
    let name = format!(
        "lease-{:x}",
        taskward_runtime::digest::digest(&[&vault_token.token, &json!(query).to_string()])
    );
    let owner = format!("{name}-run");
    let is_of_run = [0, run].contains(&hook_state.get(&owner));
    match hook_state.get::<Option<(Value, Lease)>>(&name).filter(|_| is_of_run) {
        Some((secret, lease)) if seen == Seen::Nothing && !lease.is_due() => {
            return Ok((secret, Seen::Polled));
        }
        Some((secret, mut lease)) => {
            lease.due().await;
            // A token is renewed with itself, and a lease with the token that took it.
            let renewal = match secret["Auth"]["ClientToken"].as_str() {
                Some(token) => VaultToken { token: token.into(), ..vault_token.clone() }
                    .call(&lookups.clients, Method::PUT, "auth/token/renew-self")?
                    .with(json!({})),
                None => vault_token
                    .call(&lookups.clients, Method::PUT, "sys/leases/renew")?
                    .with(json!({"lease_id": secret["LeaseID"]})),
            };
            let granted =
                |reply: Response| reply.auth.map_or(reply.lease_duration, |auth| auth.lease_duration);
            let is_renewed = lease.is_renewable
                && match renewal.for_job(job).fetch::<Response>().await {
                    Ok(reply) => lease.extend(granted(reply.body.unwrap_or_default())),
                    Err(error) if is_denial(&error) => false,
                    Err(error) => return Err(error),
                };
            if is_renewed {
                hook_state.put(&name, &(&secret, lease))?;
                return Ok((secret, Seen::Polled));
            }
        }
        None if seen == Seen::Polled => sleep(lookups.host.config.taskward.secret_poll).await,
        None if seen == Seen::NoSecret => {
            sleep(lookups.host.config.taskward.secret_poll.min(Duration::from_secs(2))).await
        }
        None => {}
    }

    // Only a read can find a deleted secret. A successful write must not be repeated because it returned no data.
    let is_deleted = |reply: &Response| {
        input.is_none() && reply.data["data"].is_null() && reply.data["metadata"].is_object()
    };
    let Some(reply) =
        request(lookups, job, vault_token, path, input).await?.filter(|reply| !is_deleted(reply))
    else {
        return Ok((Value::Null, Seen::NoSecret));
    };
    let secret = json!({
        "RequestID": reply.request_id, "Data": reply.data, "LeaseID": reply.lease_id, "LeaseDuration": reply.lease_duration,
        "Renewable": reply.renewable, "Warnings": reply.warnings,
        "Auth": reply.auth.as_ref().map(|auth| json!({
            "ClientToken": auth.client_token, "Accessor": auth.accessor, "Policies": auth.policies,
            "Metadata": auth.metadata, "LeaseDuration": auth.lease_duration, "Renewable": auth.renewable,
        })),
    });
    if let Some(lease) = lease_of(&reply, input.is_some(), lookups.host.config.taskward.secret_poll) {
        hook_state.put(&name, &(&secret, lease))?;
        if run > 0 {
            hook_state.put(&owner, &run)?;
        }
    }
    Ok((secret, Seen::Polled))
}

/// `None` for a secret that may be read again at any time. A write with no lifetime is repeated after `poll`.
fn lease_of(reply: &Response, is_write: bool, poll: Duration) -> Option<Lease> {
    let seconds = |name: &str| reply.data[name].as_u64().filter(|&seconds| seconds > 0);
    let until = |end: i64| end.saturating_sub(jiff::Timestamp::now().as_second()).max(1).cast_unsigned();
    Some(match &reply.auth {
        Some(auth) => Lease::new(auth.lease_duration, auth.renewable),
        None if !reply.lease_id.is_empty() => Lease::new(reply.lease_duration, reply.renewable),
        // Vault changes such a password itself, so there is nothing new to read before then.
        None if !reply.data["rotation_period"].is_null() => {
            Lease::until_rotation(seconds("ttl").unwrap_or(0) + 1)
        }
        None if is_write => {
            let own = reply.data["expiration"].as_i64().map(until).or(seconds("secret_id_ttl"));
            Lease::new(own.unwrap_or(poll.as_secs()), false)
        }
        None => return None,
    })
}

async fn list(
    lookups: &Lookups,
    job: &JobKey,
    vault_token: &VaultToken,
    path: &str,
    seen: Seen,
) -> Result<(Value, Seen)> {
    if seen == Seen::Polled {
        sleep(lookups.host.config.taskward.secret_poll).await;
    }
    let route = route(lookups, job, vault_token, path, "metadata").await?;
    let mut call =
        vault_token.call(&lookups.clients, Method::GET, route.as_deref().unwrap_or(path))?.for_job(job);
    call.query.push(("list".into(), "true".into()));
    Ok((call.fetch::<Response>().await?.body.unwrap_or_default().data["keys"].take(), Seen::Polled))
}

/// Version 2 of the key-value store has a `kind` in its routes, which a template may leave out. `None` for a path that
/// is not in such a store.
async fn route(
    lookups: &Lookups,
    job: &JobKey,
    vault_token: &VaultToken,
    path: &str,
    kind: &str,
) -> Result<Option<String>> {
    let find_mount =
        vault_token.call(&lookups.clients, Method::GET, &format!("sys/internal/ui/mounts/{path}"))?;
    let mount = match find_mount.for_job(job).fetch::<MountReply>().await {
        Err(error) if is_denial(&error) => None,
        other => other?.body.map(|reply| reply.data),
    };
    let is_version_2 =
        |mount: &Mount| mount.options.as_ref().and_then(|it| it.version.as_deref()) == Some("2");
    let Some(root) = mount.filter(is_version_2).map(|mount| mount.path) else { return Ok(None) };
    let whole = format!("{path}/");
    Ok(whole.strip_prefix(&root).map(|rest| {
        match ["data/", "metadata/", "subkeys/"].iter().any(|it| rest.starts_with(it)) {
            true => path.into(),
            false => format!("{root}{kind}/{rest}").trim_end_matches('/').into(),
        }
    }))
}

/// It is a write if there is `input`.
async fn request(
    lookups: &Lookups,
    job: &JobKey,
    vault_token: &VaultToken,
    path: &str,
    input: Option<&[(String, String)]>,
) -> Result<Option<Response>> {
    let (path, parameters) = path.split_once('?').unwrap_or((path, ""));
    let route = route(lookups, job, vault_token, path, "data").await?;
    let method = if input.is_some() { Method::PUT } else { Method::GET };
    let mut call = vault_token.call(&lookups.clients, method, route.as_deref().unwrap_or(path))?;
    call.query = parameters
        .split('&')
        .filter_map(|pair| pair.split_once('='))
        .map(|(key, value)| (key.into(), value.into()))
        .collect();
    let input: Option<Value> = input.map(|input| input.iter().cloned().collect());
    call.body = input.map(|input| if route.is_some() { json!({"data": input}) } else { input });
    Ok(call.for_job(job).fetch().await?.body)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_that_vault_rotates_is_read_again_just_after_that() {
        let reply = Response { data: json!({"rotation_period": 86_400, "ttl": 40}), ..Response::default() };
        let lease = json!(lease_of(&reply, false, Duration::from_secs(300)));
        assert_eq!((&lease["seconds"], &lease["is_renewable"]), (&json!(41), &json!(false)));
    }
}
