//! The identities that a standalone node signs for its own task API.
//!
//! The key is in memory, like the tokens themselves, so it outlasts the agent and not the boot.

use anyhow::Result;
use aws_lc_rs::hmac::{self, HMAC_SHA256, Key};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::{Deserialize, Serialize};
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::Alloc;
use taskward_runtime::records::{read_text, write_record};
use taskward_supervisor::layout::Layout;

/// Nomad's names for them.
#[derive(Serialize, Deserialize)]
pub struct Claims {
    #[serde(rename = "nomad_allocation_id")]
    pub alloc: AllocId,
    #[serde(rename = "nomad_task")]
    pub task: TaskName,
    nomad_namespace: String,
    nomad_job_id: String,
}

fn key(layout: &Layout) -> Result<Key> {
    let text = match read_text(&layout.identity_key())? {
        Some(text) => text,
        None => {
            let text = [(); 2].map(|()| uuid::Uuid::new_v4().to_string()).concat();
            write_record(&layout.identity_key(), &text).map(|()| text)?
        }
    };
    Ok(Key::new(HMAC_SHA256, text.as_bytes()))
}

pub fn sign(layout: &Layout, alloc: &Alloc, task: &TaskName) -> Result<String> {
    let job = alloc.family();
    let claims = Claims {
        alloc: alloc.state.id,
        task: task.clone(),
        nomad_namespace: job.namespace.0,
        nomad_job_id: job.id.0,
    };
    let parts = [r#"{"alg":"HS256","typ":"JWT"}"#.into(), serde_json::to_string(&claims)?];
    let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".");
    let signature = BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&key(layout)?, signed.as_bytes()));
    Ok(format!("{signed}.{signature}"))
}

/// `None` unless this node has signed the token.
pub fn verify(layout: &Layout, token: &str) -> Option<Claims> {
    let (signed, signature) = token.rsplit_once('.')?;
    hmac::verify(&key(layout).ok()?, signed.as_bytes(), &BASE64_URL_SAFE_NO_PAD.decode(signature).ok()?)
        .ok()?;
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(signed.split_once('.')?.1).ok()?).ok()
}
