//! The node's id, and what proves it to the servers.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use sha2::{Digest, Sha512};
use taskward_config::Config;
use taskward_runtime::records::{read_text, write_record};
use taskward_supervisor::layout::Layout;
use taskward_sys::On;
use tokio::sync::watch;

pub struct Identity {
    pub node_id: String,
    pub secret: String,
    /// The introduction token, with which an unknown node joins servers that require one.
    introduction: Option<String>,
    /// The node's identity token, which servers sign from Nomad 1.11 on. It outlives their record of the node.
    signed: watch::Sender<Option<String>>,
    signed_path: PathBuf,
}

/// Where Nomad's client keeps its own state.
pub fn state_dir(config: &Config, data_dir: &Path) -> PathBuf {
    config.cluster().and_then(|cluster| cluster.state_dir.clone()).unwrap_or_else(|| data_dir.join("client"))
}

impl Identity {
    /// The id and the secret are in Nomad's own files, so the node stays the same one under either agent.
    pub fn load(state_dir: &Path, layout: &Layout, uses_host_uuid: bool) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(state_dir).on("create", state_dir)?;
        let signed_path = layout.records().join("node_token.v1.jwt");
        let given = std::env::var("NOMAD_CLIENT_INTRO_TOKEN").ok().filter(|token| !token.is_empty());
        Ok(Self {
            node_id: lasting_uuid(&state_dir.join("client-id"), uses_host_uuid.then(host_uuid).flatten())?,
            secret: lasting_uuid(&state_dir.join("secret-id"), None)?,
            introduction: given.or(read_text(&state_dir.join("intro_token.jwt"))?),
            signed: watch::Sender::new(read_text(&signed_path)?),
            signed_path,
        })
    }

    /// The token for every call once the node is registered.
    pub fn token(&self) -> String {
        self.signed.borrow().clone().unwrap_or_else(|| self.secret.clone())
    }

    /// The credentials to try in turn when registering. Which one works depends on whether the servers know the node.
    pub fn credentials(&self) -> Vec<String> {
        let signed = self.signed.borrow().clone();
        [signed, Some(self.secret.clone()), self.introduction.clone(), Some(String::new())]
            .into_iter()
            .flatten()
            .collect()
    }

    /// Stores the signed token. With `None`, calls fall back to the node's secret.
    pub fn set_signed(&self, token: Option<String>) {
        let (path, text) = (self.signed_path.clone(), token.clone().unwrap_or_default());
        if self.signed.send_replace(token).unwrap_or_default() != text {
            // The write is not awaited, since a slow disk must not delay a heartbeat. If it is lost we use the secret.
            tokio::task::spawn_blocking(move || {
                write_record(&path, &text).unwrap_or_else(|error| tracing::warn!("{error}"))
            });
        }
    }
}

/// The machine's own id, hashed as Nomad's client does it, since some firmware numbers its machines in sequence.
fn host_uuid() -> Option<uuid::Uuid> {
    let read = |path: &str| read_text(path.as_ref()).ok()??.parse::<uuid::Uuid>().ok();
    let own = read("/sys/class/dmi/id/product_uuid").or_else(|| read("/etc/machine-id"))?;
    uuid::Uuid::from_slice(&Sha512::digest(own.to_string())[..16]).ok()
}

/// Reads the UUID in a file, first creating one if the file is missing or empty.
fn lasting_uuid(path: &Path, preferred: Option<uuid::Uuid>) -> Result<String> {
    let Some(text) = read_text(path)? else {
        let fresh = preferred.unwrap_or_else(uuid::Uuid::new_v4).to_string();
        // Write no newline, since Nomad would treat it as part of the id.
        write_record(path, &fresh)?;
        return Ok(fresh);
    };
    ensure!(
        text.len() == 36 && text.parse::<uuid::Uuid>().is_ok(),
        "{} does not hold a UUID; restore it, or remove `client-id` and `secret-id` to join as a new node",
        path.display()
    );
    Ok(text.to_ascii_lowercase())
}
