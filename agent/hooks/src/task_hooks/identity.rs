//! Workload identities: the tokens that the servers sign for a task.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use serde_json::Value;
use taskward_model::job::Identity;
use taskward_nomad::messages::workloads::{Sign, TaskIdentity};
use taskward_runtime::backoff::Backoff;
use taskward_runtime::context::TaskContext;
use taskward_runtime::task_path::TaskPath;

use super::{HookContext, Runs, State};
use crate::signing;
use crate::web::TIMEOUT;

/// The default identity, which came with the allocation. `None` on a standalone node.
pub(super) async fn default(hook: &HookContext, context: &TaskContext) -> Option<String> {
    context.host.config.cluster()?;
    let (key, mut all) =
        ((context.alloc.state.id, context.name.clone()), hook.sources.identities.subscribe());
    all.wait_for(|all| all.contains_key(&key)).await.ok()?.get(&key).cloned()
}

pub(super) async fn sign(hook: &HookContext, context: &TaskContext, identity_name: &str) -> Result<String> {
    ensure!(context.host.config.cluster().is_some(), "only Nomad's servers can sign a named identity");
    let request = Sign {
        identities: [TaskIdentity {
            alloc_id: &context.alloc.state.id.to_string(),
            identity_name,
            task: &context.name.0,
        }],
    };
    let _turn = hook.sources.clients.server_calls.take(&context.alloc.family()).await;
    let mut signed = hook.sources.clients.server().await.call(&request, TIMEOUT).await?;
    if let Some(rejection) = signed.rejections.pop() {
        bail!("the servers will not sign the identity {identity_name:?}: {}", rejection.reason);
    }
    Ok(signed.signed_identities.pop().context("the servers signed nothing")?.token)
}

pub(super) async fn run(hook: &HookContext, index: usize) {
    let (context, mut backoff) = (hook.context(), Backoff::default());
    let Some(identity) = context.task.identities.get(index) else { return };
    if let Some(Err(error)) = identity.file.as_ref().map(|file| TaskPath::new(&context, file)) {
        return hook.set(State::Failed(format!("write the identity token: {error}")));
    }
    loop {
        match provide(hook, &context, identity, &format!("identity-{index}")).await {
            Ok(token) => {
                backoff = Backoff::default();
                let Some(left) = until_half_spent(&token) else { return };
                tokio::time::sleep(left.max(Duration::from_secs(1))).await;
            }
            Err(error) => {
                hook.wait(format!("its identity token: {error:#}"));
                backoff.pause().await;
            }
        }
    }
}

async fn provide(
    hook: &HookContext,
    context: &TaskContext,
    identity: &Identity,
    name: &str,
) -> Result<String> {
    let hook_state = context.hook_state();
    let kept = hook_state
        .get::<Option<String>>(name)
        .filter(|token| until_half_spent(token) != Some(Duration::ZERO));
    let token = match (kept, &identity.name) {
        (Some(token), _) => token,
        (None, Some(name)) => sign(hook, context, name).await?,
        (None, None) => match default(hook, context).await {
            Some(token) => token,
            None => signing::sign(&context.host.layout, &context.alloc, &context.name)?,
        },
    };
    hook_state.put(name, &token)?;
    if let Some(file) = &identity.file {
        TaskPath::new(context, file)?.write(token.clone(), 0o644, (None, None)).await?;
    }
    let variable = identity.name.as_ref().map_or("NOMAD_TOKEN".into(), |name| format!("NOMAD_TOKEN_{name}"));
    hook_state
        .export(hook.hook_id, &identity.in_env.then(|| (variable, token.clone())).into_iter().collect())?;
    hook.deliver(&token, Runs::All).await;
    Ok(token)
}

/// The time until half of the token's lifetime has passed, or `None` if it never expires.
fn until_half_spent(token: &str) -> Option<Duration> {
    let claims = base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let claims: Value = serde_json::from_slice(&claims).ok()?;
    let middle = claims["iat"].as_i64()?.midpoint(claims["exp"].as_i64()?);
    Some(Duration::from_secs(
        middle.saturating_sub(jiff::Timestamp::now().as_second()).try_into().unwrap_or(0),
    ))
}
