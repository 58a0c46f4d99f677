//! A task's Vault token. In a cluster it comes from a login with the task's identity, and on a standalone node it is
//! created with the agent's token.

use anyhow::{Context, Result, bail};
use reqwest::Method;
use serde_json::json;
use taskward_model::job::Vault;
use taskward_model::lifecycle::Input;
use taskward_runtime::backoff::Backoff;
use taskward_runtime::context::TaskContext;
use taskward_runtime::task_path::TaskPath;

use super::{HookContext, Runs, State, identity};
use crate::revocation::{self, Token, VAULT_TOKEN};
use crate::vault::{Auth, Lease, Response, VaultToken};
use crate::web::{Call, is_denial};

/// The TTL of a token that we create. Tokens are renewed, so this is how long one outlives the agent or a power cut.
const LIFETIME: &str = "24h";

pub(super) async fn run(hook: &HookContext) {
    let (context, mut backoff) = (hook.context(), Backoff::default());
    let Some(wanted) = &context.task.vault else { return };
    loop {
        let Err(error) = round(hook, &context, wanted).await else {
            backoff = Backoff::default();
            continue;
        };
        if hook.vault_token.borrow().is_some() {
            context
                .tell(Input::Notice(
                    context.name.clone(),
                    format!("Its Vault token could not be renewed: {error:#}"),
                ))
                .await;
        } else if is_denial(&error) || error.is::<UnaskedRoot>() {
            hook.set(State::Failed(format!("get a Vault token: {error:#}")));
        } else {
            hook.wait(format!("a Vault token: {error:#}"));
        }
        backoff.pause().await;
    }
}

/// Delivers the current token, and then renews or replaces it when that is due.
async fn round(hook: &HookContext, context: &TaskContext, wanted: &Vault) -> Result<()> {
    let (host, hook_state) = (&context.host, context.hook_state());
    let namespace = wanted.namespace.clone().or_else(|| host.config.vault.as_ref()?.namespace.clone());
    if let Some((token, mut lease)) = hook_state.get::<Option<(String, Lease)>>(VAULT_TOKEN) {
        let vault_token = VaultToken { token, namespace: namespace.clone() };
        hand_over(hook, context, wanted, &vault_token).await?;
        if !wanted.renews {
            return std::future::pending().await;
        }
        lease.due().await;
        match vault_token.call(&hook.sources.clients, Method::PUT, "auth/token/renew-self")?.with(json!({})) {
            _ if !lease.is_renewable => {}
            renewal => match granted(renewal).await {
                Ok(Some(auth)) if lease.extend(auth.lease_duration) => {
                    return hook_state.put(VAULT_TOKEN, &(vault_token.token, lease));
                }
                Err(error) if !is_denial(&error) => return Err(error),
                _ => {}
            },
        }
    }
    let auth = log_in(hook, context, wanted, namespace.clone()).await?;
    let token = &auth.client_token;
    // A role that lists no policies passes on those of the agent's token.
    let is_root = auth.policies.iter().flatten().any(|policy| policy == "root");
    if is_root && !wanted.policies.iter().any(|policy| policy == "root") {
        revocation::revoke(
            &hook.sources.clients,
            Token::Vault(VaultToken { token: token.into(), namespace }),
        )
        .await?;
        bail!(UnaskedRoot);
    }
    hook_state.put(VAULT_TOKEN, &(token, Lease::new(auth.lease_duration, auth.renewable)))
}

async fn granted(call: Call<'_>) -> Result<Option<Auth>> {
    Ok(call.fetch::<Response>().await?.body.and_then(|response| response.auth))
}

#[derive(Debug, thiserror::Error)]
#[error(
    "its role gave it the `root` policy, which the job did not ask for; set the role's `allowed_policies`"
)]
struct UnaskedRoot;

async fn log_in(
    hook: &HookContext,
    context: &TaskContext,
    wanted: &Vault,
    namespace: Option<String>,
) -> Result<Auth> {
    let config =
        context.host.config.vault.as_ref().context("this node has no `vault` block that is enabled")?;
    let (token, path, body) = if context.host.config.cluster().is_some() {
        let jwt = identity::sign(hook, context, "vault_default").await?;
        let role = wanted.role.as_ref().or(config.default_role.as_ref());
        (String::new(), format!("auth/{}/login", config.login_path), json!({"jwt": jwt, "role": role}))
    } else {
        let path = wanted
            .role
            .as_ref()
            .map_or("auth/token/create".into(), |role| format!("auth/token/create/{role}"));
        // With no policy named, Vault would give the new token all the policies of the agent's token.
        let is_bare = wanted.role.is_none() && wanted.policies.is_empty();
        let policies = if is_bare { json!(["default"]) } else { json!(wanted.policies) };
        let body = json!({"policies": policies, "ttl": LIFETIME, "display_name": context.alloc.name()});
        (config.endpoint.token.clone().unwrap_or_default(), path, body)
    };
    let call = VaultToken { token, namespace }.call(&hook.sources.clients, Method::POST, &path)?;
    granted(call.with(body)).await?.context("Vault gave no token; is its auth method mounted?")
}

async fn hand_over(
    hook: &HookContext,
    context: &TaskContext,
    wanted: &Vault,
    vault_token: &VaultToken,
) -> Result<()> {
    if hook.vault_token.borrow().as_ref() == Some(vault_token) {
        return Ok(());
    }
    revocation::note(&context.hook_state(), &Token::Vault(vault_token.clone()))?;
    if wanted.in_file {
        TaskPath::new(context, "secrets/vault_token")?
            .write(vault_token.token.clone(), 0o644, (None, None))
            .await?;
    }
    let variables =
        [("VAULT_TOKEN", Some(&vault_token.token)), ("VAULT_NAMESPACE", vault_token.namespace.as_ref())]
            .into_iter();
    let variables =
        variables.filter(|_| wanted.in_env).filter_map(|(name, value)| Some((name.into(), value?.clone())));
    context.hook_state().export(hook.hook_id, &variables.collect())?;
    hook.vault_token.send_replace(Some(vault_token.clone()));
    hook.deliver(&vault_token.token, Runs::All).await;
    Ok(())
}
