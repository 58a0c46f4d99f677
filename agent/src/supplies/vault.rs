//! A task's Vault token: got by its identity in a cluster, and made from the agent's own standalone.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use taskward_model::job::Vault;
use taskward_model::lifecycle::Input;
use taskward_model::time::Instant;

use super::revocation::{self, Token};
use super::{HookContext, HookState, State, TaskPath, identity};
use crate::clock;
use crate::drivers::TaskContext;
use crate::host::Host;
use crate::web::{Api, Backoff, Call, is_denial};

/// Of a token that we make. It is renewed, so this is how long it outlasts the agent or a power cut.
const LIFETIME: &str = "24h";
pub(super) const KEPT: &str = "vault-token";

/// A task's authority in Vault.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VaultToken {
    pub token: String,
    namespace: Option<String>,
}

impl VaultToken {
    pub fn call<'a>(&self, host: &'a Host, method: Method, path: &str) -> Result<Call<'a>> {
        self.call_to(host.vault.as_ref(), method, path)
    }

    pub(super) fn call_to<'a>(&self, vault: Option<&'a Api>, method: Method, path: &str) -> Result<Call<'a>> {
        let mut call = vault.context("this node has no `vault` block that is enabled")?.call(method, path);
        call.token = Some(self.token.clone()).filter(|token| !token.is_empty());
        call.headers.extend(self.namespace.clone().map(|name| ("X-Vault-Namespace", name)));
        Ok(call)
    }
}

/// The life of a token or a secret.
#[derive(Serialize, Deserialize)]
pub struct Lease {
    pub is_renewable: bool,
    /// When to renew or replace it.
    due: Option<Instant>,
    seconds: u64,
}

impl Lease {
    /// Zero seconds is for ever.
    pub fn new(seconds: u64, is_renewable: bool) -> Self {
        let life = Duration::from_secs(seconds.min(u32::MAX.into()));
        let due =
            (seconds > 0).then(|| clock::now().instant + life.mul_f64(if is_renewable { 0.5 } else { 0.8 }));
        Self { is_renewable, due, seconds }
    }

    pub fn of(granted: &Value) -> Self {
        Self::new(granted["lease_duration"].as_u64().unwrap_or_default(), granted["renewable"] == true)
    }

    /// Returns whether it goes on. One that was given less than before is near its end, and is not renewed again.
    pub fn extend(&mut self, granted: &Value) -> bool {
        let seconds = granted["lease_duration"].as_u64().unwrap_or_default();
        *self = Self::new(seconds, seconds >= self.seconds);
        seconds > 0
    }

    pub fn is_due(&self) -> bool {
        self.due.is_some_and(|due| due <= clock::now().instant)
    }

    pub async fn due(&self) {
        clock::sleep_until(self.due).await;
    }
}

pub(super) async fn keep(hook: &HookContext) {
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

/// Hands over the token that there is, and then renews or replaces it when that is due.
async fn round(hook: &HookContext, context: &TaskContext, wanted: &Vault) -> Result<()> {
    let (host, hook_state) = (&context.host, HookState::of(context));
    let namespace = wanted.namespace.clone().or_else(|| host.config.vault.as_ref()?.namespace.clone());
    if let Some((token, mut lease)) = hook_state.get::<Option<(String, Lease)>>(KEPT) {
        let vault_token = VaultToken { token, namespace: namespace.clone() };
        hand_over(hook, context, wanted, &vault_token).await?;
        if !wanted.renews {
            return std::future::pending().await;
        }
        lease.due().await;
        match vault_token.call(host, Method::PUT, "auth/token/renew-self")?.with(json!({})) {
            _ if !lease.is_renewable => {}
            renewal => match renewal.send().await {
                Ok(reply) if lease.extend(&reply.json["auth"]) => {
                    return hook_state.put(KEPT, &(vault_token.token, lease));
                }
                Err(error) if !is_denial(&error) => return Err(error),
                _ => {}
            },
        }
    }
    let granted = log_in(context, wanted, namespace.clone()).await?;
    let token =
        granted["client_token"].as_str().context("Vault gave no token; is its auth method mounted?")?;
    // A role that lists no policies passes on those of the agent's token.
    let is_root = granted["policies"].as_array().is_some_and(|policies| policies.contains(&json!("root")));
    if is_root && !wanted.policies.iter().any(|policy| policy == "root") {
        revocation::revoke(
            revocation::Issuers::of(host),
            Token::Vault(VaultToken { token: token.into(), namespace }),
        )
        .await?;
        bail!(UnaskedRoot);
    }
    hook_state.put(KEPT, &(token, Lease::of(&granted)))
}

#[derive(Debug, thiserror::Error)]
#[error(
    "its role gave it the `root` policy, which the job did not ask for; set the role's `allowed_policies`"
)]
struct UnaskedRoot;

async fn log_in(context: &TaskContext, wanted: &Vault, namespace: Option<String>) -> Result<Value> {
    let config =
        context.host.config.vault.as_ref().context("this node has no `vault` block that is enabled")?;
    let (token, path, body) = if context.host.config.cluster().is_some() {
        let jwt = identity::sign(context, "vault_default").await?;
        let role = wanted.role.as_ref().or(config.default_role.as_ref());
        (String::new(), format!("auth/{}/login", config.login_path), json!({"jwt": jwt, "role": role}))
    } else {
        let path = wanted
            .role
            .as_ref()
            .map_or("auth/token/create".into(), |role| format!("auth/token/create/{role}"));
        // With no policy named, Vault would give it all those of the agent's token.
        let is_bare = wanted.role.is_none() && wanted.policies.is_empty();
        let policies = if is_bare { json!(["default"]) } else { json!(wanted.policies) };
        let body = json!({"policies": policies, "ttl": LIFETIME, "display_name": context.alloc.name()});
        (config.endpoint.token.clone().unwrap_or_default(), path, body)
    };
    Ok(VaultToken { token, namespace }
        .call(&context.host, Method::POST, &path)?
        .with(body)
        .send()
        .await?
        .json["auth"]
        .take())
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
    revocation::note(&HookState::of(context), &Token::Vault(vault_token.clone()))?;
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
    HookState::of(context).export(hook.hook_id, &variables.collect())?;
    hook.vault_token.send_replace(Some(vault_token.clone()));
    hook.deliver(&vault_token.token, u32::MAX).await;
    Ok(())
}
