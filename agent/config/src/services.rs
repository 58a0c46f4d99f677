//! Consul, Vault, and the limits on artifacts.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// An HTTP API.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    /// With its scheme, and no `/` at its end.
    pub url: String,
    /// It is connected to in place of the URL's host.
    pub socket: Option<PathBuf>,
    pub token: Option<String>,
    /// A user and a password, with a colon between them.
    pub basic_auth: Option<String>,
    pub ca_file: Option<PathBuf>,
    /// A directory of certificates, which is used if there is no `ca_file`.
    pub ca_path: Option<PathBuf>,
    /// The name in the server's certificate, if not the URL's host.
    pub server_name: Option<String>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub skips_tls_check: bool,
}

/// Omits the token.
impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Consul {
    pub endpoint: Endpoint,
    /// Whether to find the servers through Consul if none is configured.
    pub auto_join: bool,
    pub server_service: String,
    /// The auth method with which a task's identity is exchanged for a token.
    pub task_auth_method: String,
    /// `None` with `auto_advertise = false`.
    pub advertisement: Option<Advertisement>,
}

/// The service with which a cluster's node registers its own HTTP port.
#[derive(Clone, Debug, PartialEq)]
pub struct Advertisement {
    pub name: String,
    pub tags: Vec<String>,
    pub check_name: String,
    /// The check uses the advertised address, and not the one that is bound.
    pub checks_advertised: bool,
    pub failures_before_warning: Option<u32>,
    pub failures_before_critical: Option<u32>,
}

impl Default for Advertisement {
    fn default() -> Self {
        Self {
            name: "nomad-client".into(),
            tags: Vec::new(),
            check_name: "Nomad Client HTTP Check".into(),
            checks_advertised: false,
            failures_before_warning: None,
            failures_before_critical: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Vault {
    pub endpoint: Endpoint,
    pub namespace: Option<String>,
    pub login_path: String,
    /// In a cluster, the role of a task that names none.
    pub default_role: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArtifactLimits {
    pub http_timeout: Duration,
    pub git_timeout: Duration,
    pub download_bytes: u64,
    pub unpacked_bytes: u64,
    pub files: u64,
}

impl Default for Consul {
    fn default() -> Self {
        let endpoint = Endpoint { url: "http://127.0.0.1:8500".into(), ..Endpoint::default() };
        Self {
            endpoint,
            auto_join: true,
            server_service: "nomad".into(),
            task_auth_method: "nomad-workloads".into(),
            advertisement: Some(Advertisement::default()),
        }
    }
}

/// Nomad's defaults.
impl Default for ArtifactLimits {
    fn default() -> Self {
        let (timeout, bytes) = (Duration::from_mins(30), 100_000_000_000);
        Self {
            http_timeout: timeout,
            git_timeout: timeout,
            download_bytes: bytes,
            unpacked_bytes: bytes,
            files: 4096,
        }
    }
}
