//! Reads the values of one `secret` block, once.

use anyhow::{Result, bail};
use serde_json::Value;
use taskward_model::environment::Variables;
use taskward_model::job::{HookId, Secret, SecretProvider};
use taskward_runtime::backoff::Backoff;
use taskward_runtime::context::TaskContext;
use taskward_template::Query;

use super::{HookContext, Runs, State, templates};
use crate::lookups;

pub(super) async fn run(hook: &HookContext, index: usize) {
    let (context, mut backoff) = (hook.context(), Backoff::default());
    let Some(secret) = context.task.secrets.get(index) else { return };
    hook.await_earlier(HookId::Secret(0)).await;
    // An earlier agent may have read it, and the task goes on with the values that it started with.
    while !context.hook_state().has_exported(hook.hook_id) {
        if let Err(error) = provide(hook, &context, secret).await {
            hook.set(State::Failed(format!("read the secret {:?}: {error:#}", secret.name)));
            backoff.pause().await;
        }
    }
    hook.deliver(&"", Runs::All).await;
}

async fn provide(hook: &HookContext, context: &TaskContext, secret: &Secret) -> Result<()> {
    let path = context.environment(&context.host.node()).expand(&secret.path).trim_matches('/').to_owned();
    let (query, pointer) = match &secret.provider {
        SecretProvider::Nomad { namespace } => {
            (Query::Variable { path, namespace: namespace.clone(), region: None }, "/Items")
        }
        SecretProvider::Vault { is_versioned } => (
            Query::Secret { path, input: Vec::new(), is_empty_write: false },
            if *is_versioned { "/Data/data" } else { "/Data" },
        ),
    };
    let vault_token = hook.vault_token.borrow().clone();
    let credentials = templates::credentials(hook, context, &query, vault_token.as_ref()).await?;
    let mut lookup =
        lookups::watch(&hook.sources.lookups, context.alloc.family(), query.clone(), credentials)?;
    loop {
        let answer = lookup.answers.borrow_and_update().clone();
        let lack = match (answer.value.as_deref(), answer.trouble) {
            (Some(Value::Null), _) => " to exist".into(),
            (Some(found), _) => {
                let Some(Value::Object(items)) = found.pointer(pointer) else {
                    bail!("it has no values; check its `engine`")
                };
                let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                let values: Variables = items
                    .iter()
                    .map(|(key, value)| (format!("secret.{}.{key}", secret.name), text(value)))
                    .collect();
                return context.hook_state().export(hook.hook_id, &values);
            }
            (None, trouble) => trouble.map(|trouble| format!(" ({trouble})")).unwrap_or_default(),
        };
        hook.wait(format!("{query}{lack}, which the secret {:?} uses", secret.name));
        lookup.answers.changed().await?;
    }
}
