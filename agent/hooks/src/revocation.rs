//! Revokes the tokens of tasks that have ended.
//!
//! A token waits in a directory in memory until its issuer has answered. So neither the agent's death nor
//! an outage of Vault or Consul leaves it valid, and no task's end waits for them.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use taskward_runtime::backoff::Backoff;
use taskward_runtime::blocking::block_on;
use taskward_runtime::hook_state::HookState;
use taskward_runtime::records::read_record;
use taskward_supervisor::layout::Layout;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::clients::Clients;
use crate::vault::VaultToken;
use crate::web::is_denial;

/// The names, in a task's hook state, of the tokens that it uses and of those that are to be revoked.
pub(crate) const VAULT_TOKEN: &str = "vault-token";
pub(crate) const CONSUL_TOKEN: &str = "consul-token";
const VAULT: &str = "revoke-vault";
const CONSUL: &str = "revoke-consul";

const FINAL_TIMEOUT: Duration = Duration::from_secs(10);

static QUEUED: Notify = Notify::const_new();

#[derive(Serialize, Deserialize)]
pub(crate) enum Token {
    Vault(VaultToken),
    Consul(String),
}

/// Records a token that a task has, to be revoked when the task ends.
pub(crate) fn note(hook_state: &HookState, token: &Token) -> Result<()> {
    hook_state.put(if matches!(token, Token::Vault(_)) { VAULT } else { CONSUL }, token)
}

/// Queues a task's tokens for revocation. If the task is ever started again it gets new ones.
pub fn queue(layout: &Layout, hook_state: &HookState) {
    for (noted, kept) in [(VAULT, VAULT_TOKEN), (CONSUL, CONSUL_TOKEN)] {
        if hook_state.path(noted).exists() {
            let _ = fs::remove_file(hook_state.path(kept));
            let queued = layout.revocations().join(uuid::Uuid::new_v4().to_string());
            match fs::create_dir_all(layout.revocations())
                .and_then(|()| fs::rename(hook_state.path(noted), queued))
            {
                Ok(()) => QUEUED.notify_one(),
                Err(error) => tracing::warn!("queue a token to be revoked: {error}"),
            }
        }
    }
}

/// Revokes every task's tokens, once no task runs and no agent does. It blocks.
pub fn revoke_all(layout: &Layout, clients: &Clients) -> Result<()> {
    let allocs = fs::read_dir(layout.hook_state()).into_iter().flatten().flatten();
    for alloc in allocs.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        HookState::all_of(layout, alloc).iter().for_each(|task| queue(layout, task));
    }
    block_on(async {
        timeout(FINAL_TIMEOUT, revoke_queued(layout, clients)).await.context("there was no answer")?
    })
}

/// Revokes queued tokens for as long as the agent runs.
pub async fn run(layout: &Layout, clients: &Clients) {
    let (mut backoff, mut has_warned) = (Backoff::default(), false);
    loop {
        match revoke_queued(layout, clients).await {
            Ok(()) => {
                (backoff, has_warned) = (Backoff::default(), false);
                QUEUED.notified().await;
            }
            Err(error) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!(
                        "revoke the token of a task that has ended, which is tried again: {error:#}"
                    );
                }
                backoff.pause().await;
            }
        }
    }
}

/// Tries each queued token once, and returns the last failure.
async fn revoke_queued(layout: &Layout, clients: &Clients) -> Result<()> {
    let mut result = Ok(());
    for entry in fs::read_dir(layout.revocations()).into_iter().flatten().flatten() {
        match revoke_file(clients, &entry.path()).await {
            Ok(()) => _ = fs::remove_file(entry.path()),
            failure => result = failure,
        }
    }
    result
}

async fn revoke_file(clients: &Clients, path: &Path) -> Result<()> {
    match read_record(path)? {
        Some(token) => revoke(clients, token).await,
        None => Ok(()),
    }
}

pub(crate) async fn revoke(clients: &Clients, token: Token) -> Result<()> {
    let call = match token {
        Token::Vault(vault_token) => vault_token.call(clients, Method::POST, "auth/token/revoke-self")?,
        Token::Consul(secret) => {
            let mut call = clients.consul.call(Method::POST, "acl/logout");
            call.token = Some(secret);
            call
        }
    };
    match call.send().await {
        // The token has expired, is already revoked, or is of a kind that cannot be revoked.
        Err(error) if is_denial(&error) => Ok(()),
        other => other,
    }
}
