//! Finds credentials for a pull: from the job, else the operator's auth file, else the operator's credential helper.
//!
//! This blocks on the file and on the helpers. No error message holds a secret.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bollard::auth::DockerCredentials;
use serde::Deserialize;
use taskward_model::job::docker::Settings;
use taskward_runtime::blocking;

const TIMEOUT: Duration = Duration::from_secs(30);
/// How Docker Hub is named in credentials.
const HUB: &str = "https://index.docker.io/v1/";

/// The Docker CLI's `config.json`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct File {
    auths: BTreeMap<String, DockerCredentials>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

pub fn find(config: &taskward_config::Docker, settings: &Settings) -> Result<Option<DockerCredentials>> {
    let registry = settings.image.registry().unwrap_or(HUB);
    if let Some(auth) = settings.auth.clone() {
        return Ok(Some(DockerCredentials {
            username: auth.username,
            password: auth.password,
            serveraddress: auth.server_address,
            ..Default::default()
        }));
    }
    match config.auth_config.as_deref().map(|path| from_file(path, registry)).transpose()?.flatten() {
        None => config.auth_helper.as_ref().map_or(Ok(None), |helper| from_helper(helper, registry)),
        found => Ok(found),
    }
}

/// The registry host of a credentials entry, which may be written as a URL.
fn host_of(name: &str) -> &str {
    let name = name.split_once("://").map_or(name, |(_, rest)| rest);
    match name.split('/').next().unwrap_or(name) {
        "docker.io" | "registry-1.docker.io" => "index.docker.io",
        host => host,
    }
}

fn from_file(path: &Path, registry: &str) -> Result<Option<DockerCredentials>> {
    let bytes = std::fs::read(path).with_context(|| format!("read {}", path.display()))?;
    // The parser's own message may quote the file.
    let file: File = serde_json::from_slice(&bytes)
        .map_err(|error| anyhow::anyhow!("{} cannot be read at line {}", path.display(), error.line()))?;
    let is_for_us = |name: &String| host_of(name) == host_of(registry);
    if let Some((_, helper)) = file.cred_helpers.iter().find(|(name, _)| is_for_us(name)) {
        return from_helper(helper, registry);
    }
    let mut found =
        file.auths.into_iter().find(|(name, _)| is_for_us(name)).map(|(_, found)| found).unwrap_or_default();
    if let Some(joined) = found.auth.take().filter(|joined| !joined.is_empty()) {
        let joined = BASE64_STANDARD.decode(joined).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let pair = joined.as_deref().and_then(|joined| joined.split_once(':'));
        let (username, password) = pair.with_context(|| {
            format!("the entry in {} is not a name and a password in base 64", path.display())
        })?;
        (found.username, found.password) = (Some(username.into()), Some(password.into()));
    }
    match found.username.is_some() || found.identitytoken.is_some() {
        true => Ok(Some(DockerCredentials { serveraddress: Some(registry.into()), ..found })),
        false if file.creds_store.is_empty() => Ok(None),
        false => from_helper(&file.creds_store, registry),
    }
}

fn from_helper(helper: &str, registry: &str) -> Result<Option<DockerCredentials>> {
    let program = format!("docker-credential-{helper}");
    let (status, output) =
        blocking::run(Command::new(&program).arg("get").stderr(Stdio::null()), registry.as_bytes(), TIMEOUT)?;
    if !status.success() && output.starts_with(b"credentials not found") {
        return Ok(None);
    }
    ensure!(status.success(), "{program} ended with {status}");
    let answer: BTreeMap<String, String> =
        serde_json::from_slice(&output).ok().with_context(|| format!("{program} did not answer in JSON"))?;
    let (username, secret) = (answer.get("Username").cloned(), answer.get("Secret").cloned());
    let credentials = match username.as_deref() {
        Some("<token>") => DockerCredentials { identitytoken: secret, ..Default::default() },
        _ => DockerCredentials { username, password: secret, ..Default::default() },
    };
    Ok(Some(DockerCredentials { serveraddress: Some(registry.into()), ..credentials }))
}
