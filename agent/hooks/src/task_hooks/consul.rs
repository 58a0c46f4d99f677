//! A task's Consul token, which it gets by logging in with its identity.

use anyhow::{Context, Result};
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;
use taskward_model::job::CONSUL_IDENTITY;
use taskward_runtime::backoff::Backoff;
use taskward_runtime::context::TaskContext;
use taskward_runtime::task_path::TaskPath;

use super::{HookContext, Runs, State, identity};
use crate::revocation::{self, CONSUL_TOKEN, Token};
use crate::web::is_denial;

#[derive(Deserialize)]
struct Login {
    #[serde(rename = "SecretID")]
    secret: String,
}

/// The token with which the task's templates read Consul.
///
/// In a cluster the agent's own token is used only if the operator says so, since the servers run jobs for people who
/// are not root here.
pub fn token(context: &TaskContext) -> Option<String> {
    let (config, own) = (&context.host.config, context.hook_state().get::<Option<String>>(CONSUL_TOKEN));
    let is_shared = config.cluster().is_none() || config.templates.shares_consul_token;
    own.or_else(|| config.consul.endpoint.token.clone().filter(|_| is_shared))
}

pub(super) async fn run(hook: &HookContext) {
    let (context, mut backoff) = (hook.context(), Backoff::default());
    while let Err(error) = provide(hook, &context).await {
        match is_denial(&error) {
            true => hook.set(State::Failed(format!("get a Consul token: {error:#}"))),
            false => hook.wait(format!("a Consul token: {error:#}")),
        }
        backoff.pause().await;
    }
}

async fn provide(hook: &HookContext, context: &TaskContext) -> Result<()> {
    let hook_state = context.hook_state();
    let token = match hook_state.get(CONSUL_TOKEN) {
        Some(token) => token,
        None => log_in(hook, context).await?,
    };
    revocation::note(&hook_state, &Token::Consul(token.clone()))?;
    hook_state.put(CONSUL_TOKEN, &token)?;
    TaskPath::new(context, "secrets/consul_token")?.write(token.clone(), 0o644, (None, None)).await?;
    hook_state.export(
        hook.hook_id,
        &["CONSUL_TOKEN", "CONSUL_HTTP_TOKEN"].map(|name| (name.into(), token.clone())).into(),
    )?;
    hook.deliver(&token, Runs::All).await;
    Ok(())
}

async fn log_in(hook: &HookContext, context: &TaskContext) -> Result<String> {
    let body = json!({
        "AuthMethod": context.host.config.consul.task_auth_method,
        "BearerToken": identity::sign(hook, context, CONSUL_IDENTITY).await?,
        "Meta": {"requested_by": format!("nomad_task_{}", context.name), "node_id": context.host.node().fact("node.unique.id")},
    });
    let mut call = hook.sources.clients.consul.call(Method::POST, "acl/login").with(body);
    // Consul refuses a login that comes with a token.
    call.token = None;
    Ok(call.fetch::<Login>().await?.body.context("Consul gave no token")?.secret)
}
