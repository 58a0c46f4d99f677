//! Revokes the tokens of tasks that have ended.
//!
//! A token waits in a directory in memory until its issuer has answered. So neither the agent's death nor
//! an outage of Vault or Consul leaves it valid, and no task's end waits for them.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use taskward_supervisor::layout::Layout;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::vault::{self, VaultToken};
use super::{HookState, consul};
use crate::blocking::block_on;
use crate::host::Host;
use crate::records::read_record;
use crate::web::{Api, Backoff, is_denial};

const VAULT: &str = "revoke-vault";
const CONSUL: &str = "revoke-consul";

const FINAL_TIMEOUT: Duration = Duration::from_secs(10);

static QUEUED: Notify = Notify::const_new();

#[derive(Serialize, Deserialize)]
pub(super) enum Token {
    Vault(VaultToken),
    Consul(String),
}

#[derive(Clone, Copy)]
pub struct Issuers<'a> {
    pub vault: Option<&'a Api>,
    pub consul: &'a Api,
}

impl<'a> Issuers<'a> {
    pub fn of(host: &'a Host) -> Self {
        Self { vault: host.vault.as_ref(), consul: &host.consul }
    }
}

/// Records a token that a task has, to be revoked when the task ends.
pub(super) fn note(hook_state: &HookState, token: &Token) -> Result<()> {
    hook_state.put(if matches!(token, Token::Vault(_)) { VAULT } else { CONSUL }, token)
}

/// Takes a task's tokens away. If it is ever started again it gets new ones.
pub fn queue(layout: &Layout, hook_state: &HookState) {
    for (noted, kept) in [(VAULT, vault::KEPT), (CONSUL, consul::KEPT)] {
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
pub fn revoke_all(layout: &Layout, issuers: Issuers<'_>) -> Result<()> {
    let list = |directory| fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    list(layout.hook_state()).flat_map(list).for_each(|task| queue(layout, &HookState::at(task)));
    block_on(async {
        timeout(FINAL_TIMEOUT, revoke_queued(layout, issuers)).await.context("there was no answer")?
    })
}

/// For as long as the agent runs.
pub async fn tend(host: Arc<Host>) {
    let (mut backoff, mut has_warned) = (Backoff::default(), false);
    loop {
        match revoke_queued(&host.layout, Issuers::of(&host)).await {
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

/// Tries each once, and returns the last failure.
async fn revoke_queued(layout: &Layout, issuers: Issuers<'_>) -> Result<()> {
    let mut result = Ok(());
    for entry in fs::read_dir(layout.revocations()).into_iter().flatten().flatten() {
        match revoke_file(issuers, &entry.path()).await {
            Ok(()) => _ = fs::remove_file(entry.path()),
            failure => result = failure,
        }
    }
    result
}

async fn revoke_file(issuers: Issuers<'_>, path: &Path) -> Result<()> {
    match read_record(path)? {
        Some(token) => revoke(issuers, token).await,
        None => Ok(()),
    }
}

pub(super) async fn revoke(issuers: Issuers<'_>, token: Token) -> Result<()> {
    let call = match token {
        Token::Vault(vault_token) => {
            vault_token.call_to(issuers.vault, Method::POST, "auth/token/revoke-self")?
        }
        Token::Consul(secret) => {
            let mut call = issuers.consul.call(Method::POST, "acl/logout");
            call.token = Some(secret);
            call
        }
    };
    match call.send().await {
        // It has expired or been revoked already, or is of a kind that cannot be.
        Err(error) if is_denial(&error) => Ok(()),
        other => other.map(drop),
    }
}
