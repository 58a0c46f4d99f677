//! Vault's tokens and leases.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use taskward_model::time::Instant;
use taskward_runtime::clock;

use crate::clients::Clients;
use crate::web::Call;

/// A task's token, with the Vault namespace that it is for.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VaultToken {
    pub token: String,
    pub namespace: Option<String>,
}

impl VaultToken {
    pub fn call<'a>(&self, clients: &'a Clients, method: Method, path: &str) -> Result<Call<'a>> {
        let vault = clients.vault.as_ref().context("this node has no `vault` block that is enabled")?;
        let mut call = vault.call(method, path);
        call.token = Some(self.token.clone()).filter(|token| !token.is_empty());
        call.headers.extend(self.namespace.clone().map(|name| ("X-Vault-Namespace", name)));
        Ok(call)
    }
}

/// What Vault answers to a read, a write, a login or a renewal.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Response {
    /// The fields depend on the secrets engine.
    pub data: Value,
    pub request_id: String,
    pub lease_id: String,
    pub lease_duration: u64,
    pub renewable: bool,
    pub warnings: Option<Vec<String>>,
    pub auth: Option<Auth>,
}

/// A token that Vault has made or renewed.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Auth {
    pub client_token: String,
    pub accessor: String,
    pub policies: Option<Vec<String>>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub lease_duration: u64,
    pub renewable: bool,
}

/// The lifetime of a token or a secret.
#[derive(Serialize, Deserialize)]
pub struct Lease {
    pub is_renewable: bool,
    /// When to renew or replace it.
    due: Option<Instant>,
    seconds: u64,
}

impl Lease {
    /// A lease of zero seconds never expires.
    pub fn new(seconds: u64, is_renewable: bool) -> Self {
        let life = Duration::from_secs(seconds.min(u32::MAX.into()));
        let due =
            (seconds > 0).then(|| clock::now().instant + life.mul_f64(if is_renewable { 0.5 } else { 0.8 }));
        Self { is_renewable, due, seconds }
    }

    /// For a secret that is to be read again in exactly so many seconds.
    pub fn until_rotation(seconds: u64) -> Self {
        Self { is_renewable: false, due: Some(clock::now().instant + Duration::from_secs(seconds)), seconds }
    }

    /// Applies a renewal, and returns whether the lease is still valid. A lease that was granted less time than before
    /// is near its maximum TTL, and is not renewed again.
    pub fn extend(&mut self, seconds: u64) -> bool {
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
