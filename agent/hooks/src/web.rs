//! The HTTP APIs of Consul and Vault.

use std::net::ToSocketAddrs;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, Identity, Method, RequestBuilder, StatusCode, Url};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use taskward_config::Endpoint;
use taskward_model::ids::JobKey;
use taskward_runtime::blocking::aside;
use taskward_runtime::budget::{Budget, no_job};
use taskward_runtime::records::Stamps;
use taskward_sys::On;
use tokio::sync::Mutex;
use tokio::time::Instant;

pub const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BODY: usize = 16 << 20;
/// Consul accepts 200 connections from one address, and the node's tasks may need some. Blocking queries have a budget
/// of their own.
const MAX_CALLS: usize = 32;
const MAX_IDLE_CONNECTIONS: usize = 16;
/// How often a call first looks whether the certificates have changed.
const RECHECK: Duration = Duration::from_secs(5);

pub struct Api {
    name: &'static str,
    token_header: &'static str,
    pub endpoint: Endpoint,
    redirects: fn() -> Policy,
    /// Created on first use, since most nodes use neither Consul nor Vault.
    client: Mutex<Option<Built>>,
    calls: Budget,
}

struct Built {
    client: Client,
    stamps: Stamps,
    checked: Instant,
}

pub struct Call<'a> {
    api: &'a Api,
    method: Method,
    path: String,
    pub query: Vec<(String, String)>,
    pub token: Option<String>,
    pub headers: Vec<(&'static str, String)>,
    pub body: Option<Value>,
    /// How long the server may hold the call, if it is a blocking query.
    pub hold: Option<Duration>,
    /// Whose share of the calls this takes.
    job: JobKey,
}

pub struct Reply<T> {
    /// `None` if the server answered a read with "not found".
    pub body: Option<T>,
    /// Consul's index, for the next blocking query.
    pub index: u64,
    /// How long ago the Consul server that answered last heard from its leader.
    pub lag: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("{api} answers {status}: {text}")]
pub struct ApiError {
    api: &'static str,
    pub status: StatusCode,
    text: String,
}

/// Whether the server understood the request and refused it, so that retrying would not help.
pub fn is_denial(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<ApiError>()
        .is_some_and(|refusal| matches!(refusal.status.as_u16(), 400 | 401 | 403 | 404))
}

impl Api {
    pub fn consul(endpoint: Endpoint) -> Self {
        Self {
            name: "Consul",
            token_header: "X-Consul-Token",
            // The token would be sent along.
            redirects: Policy::none,
            endpoint,
            client: Mutex::default(),
            calls: Budget::new(MAX_CALLS),
        }
    }

    pub fn vault(endpoint: Endpoint) -> Self {
        Self {
            name: "Vault",
            token_header: "X-Vault-Token",
            redirects: to_active_vault,
            endpoint,
            client: Mutex::default(),
            calls: Budget::new(MAX_CALLS),
        }
    }

    /// It is built again when its certificates have changed, unless they cannot be read, as when half are written.
    async fn client(&self) -> Result<Client> {
        let (mut built, endpoint, redirects) = (self.client.lock().await, &self.endpoint, self.redirects);
        let identity = endpoint.identity.iter().flat_map(|(certificate, key)| [certificate, key]);
        let files: Vec<_> = identity.chain(&endpoint.ca_file).chain(&endpoint.ca_path).cloned().collect();
        if let Some(built) =
            built.as_ref().filter(|built| files.is_empty() || built.checked.elapsed() < RECHECK)
        {
            return Ok(built.client.clone());
        }
        let (endpoint, earlier) =
            (endpoint.clone(), built.as_ref().map(|it| (it.client.clone(), it.stamps.clone())));
        let (client, stamps) = aside(move || match (Stamps::of(&files), earlier) {
            (stamps, Some(earlier)) if stamps == earlier.1 => Ok(earlier),
            (stamps, earlier) => {
                client(&endpoint, redirects()).map(|new| (new, stamps)).or_else(|error| earlier.ok_or(error))
            }
        })
        .await??;
        Ok(built.insert(Built { client, stamps, checked: Instant::now() }).client.clone())
    }

    /// `path` is beneath `/v1/`, and not escaped.
    pub fn call(&self, method: Method, path: impl Into<String>) -> Call<'_> {
        let (path, token) = (path.into(), self.endpoint.token.clone());
        Call {
            api: self,
            method,
            path,
            query: Vec::new(),
            token,
            headers: Vec::new(),
            body: None,
            hold: None,
            job: no_job(),
        }
    }

    /// Returns `None` if the server answered "not found".
    pub async fn get<T: DeserializeOwned>(&self, path: impl Into<String>) -> Result<Option<T>> {
        Ok(self.call(Method::GET, path).fetch().await?.body)
    }
}

impl Call<'_> {
    pub fn with(self, body: Value) -> Self {
        Self { body: Some(body), ..self }
    }

    pub fn for_job(self, job: &JobKey) -> Self {
        Self { job: job.clone(), ..self }
    }

    /// Sends the request and discards the response body.
    pub async fn send(self) -> Result<()> {
        self.fetch::<IgnoredAny>().await.map(drop)
    }

    pub async fn fetch<T: DeserializeOwned>(self) -> Result<Reply<T>> {
        let (name, url, is_read) = (self.api.name, self.api.endpoint.url.clone(), self.method == Method::GET);
        let _turn = if self.hold.is_none() { Some(self.api.calls.take(&self.job).await) } else { None };
        let exchange = async {
            let mut response = self.request().await?.send().await.map_err(root_cause)?;
            let number = |name| {
                response.headers().get(name).and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(0)
            };
            let (index, lag) =
                (number("X-Consul-Index"), Duration::from_millis(number("X-Consul-LastContact")));
            let mut body = Vec::new();
            while let Some(chunk) = response.chunk().await.map_err(root_cause)? {
                body.extend(chunk);
                ensure!(body.len() <= MAX_BODY, "its answer is larger than {} MiB", MAX_BODY >> 20);
            }
            Ok((response.status(), index, lag, body))
        };
        let (status, index, lag, body) = exchange.await.with_context(|| format!("ask {name} at {url}"))?;
        let body = match status {
            StatusCode::NOT_FOUND if is_read => None,
            _ if !status.is_success() => {
                bail!(ApiError {
                    api: name,
                    status,
                    text: String::from_utf8_lossy(&body).trim().chars().take(300).collect()
                })
            }
            // The parser's own message could quote a secret.
            _ => {
                let parsed = serde_json::from_slice(if body.is_empty() { b"{}" } else { &body });
                parsed.ok().with_context(|| format!("that is not an answer of {name}'s"))?
            }
        };
        Ok(Reply { body, index, lag })
    }

    async fn request(self) -> Result<RequestBuilder> {
        let mut url = base_url(&self.api.endpoint)?;
        // A job writes parts of the path, and must not steer our token to another route.
        ensure!(!self.path.split('/').any(|part| part == ".."), "a path cannot hold `..`");
        url.path_segments_mut()
            .ok()
            .context("that is no HTTP address")?
            .pop_if_empty()
            .push("v1")
            .extend(self.path.split('/'));
        let client = self.api.client().await?;
        let mut request = client
            .request(self.method, url)
            .query(&self.query)
            .timeout(TIMEOUT + self.hold.unwrap_or_default());
        if let Some(auth) = &self.api.endpoint.basic_auth {
            let (user, password) = auth.split_once(':').unwrap_or((auth, ""));
            request = request.basic_auth(user, Some(password));
        }
        for (name, value) in
            self.token.map(|token| (self.api.token_header, token)).into_iter().chain(self.headers)
        {
            request = request.header(name, value);
        }
        Ok(match &self.body {
            Some(body) => request.json(body),
            None => request,
        })
    }
}

/// A standby redirects once, to the active server. The token goes along, so TLS must not be lost on the way.
fn to_active_vault() -> Policy {
    Policy::custom(|attempt| match attempt.previous() {
        [first]
            if attempt.status() == StatusCode::TEMPORARY_REDIRECT
                && (first.scheme() == "http" || attempt.url().scheme() == "https") =>
        {
            attempt.follow()
        }
        _ => attempt.stop(),
    })
}

/// Builds the HTTP client. This blocks while reading certificate files.
pub fn client(endpoint: &Endpoint, redirects: Policy) -> Result<Client> {
    let read = |path| std::fs::read(path).on("read", path);
    let mut builder =
        Client::builder().pool_max_idle_per_host(MAX_IDLE_CONNECTIONS).no_proxy().redirect(redirects);
    if let Some(path) = &endpoint.ca_file {
        builder = builder.tls_certs_only(Certificate::from_pem_bundle(&read(path)?)?);
    } else if let Some(directory) = &endpoint.ca_path {
        let files = std::fs::read_dir(directory).on("list", directory)?.flatten().map(|entry| entry.path());
        let bundles = files
            .filter(|path| path.is_file())
            .map(|path| Ok(Certificate::from_pem_bundle(&std::fs::read(&path).on("read", &path)?)?));
        builder = builder.tls_certs_only(bundles.collect::<Result<Vec<_>>>()?.concat());
    } else if !endpoint.url.starts_with("https") {
        builder = builder.tls_certs_only([]);
    }
    if let Some((certificate, key)) = &endpoint.identity {
        builder = builder.identity(Identity::from_pem(&[read(certificate)?, read(key)?].join(&b'\n'))?);
    }
    if let Some(socket) = &endpoint.socket {
        builder = builder.unix_socket(socket.as_path());
    }
    if let Some(name) = endpoint.server_name.clone() {
        let host =
            Url::parse(&endpoint.url)?.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        builder = builder.dns_resolver(Alias { name: name.to_lowercase(), host });
    }
    Ok(builder.tls_danger_accept_invalid_certs(endpoint.skips_tls_check).build()?)
}

/// The library checks a certificate against the URL's host. So that is the `server_name`, which [`Alias`] resolves.
pub fn base_url(endpoint: &Endpoint) -> Result<Url> {
    let mut url = Url::parse(&endpoint.url)?;
    if let Some(name) = endpoint.server_name.as_ref().filter(|_| url.scheme() == "https") {
        url.set_host(Some(name)).context("`tls_server_name` is not a name")?;
    }
    Ok(url)
}

/// Resolves `name` as `host`, and every other name as itself.
struct Alias {
    name: String,
    host: String,
}

impl Resolve for Alias {
    fn resolve(&self, name: Name) -> Resolving {
        let host = if name.as_str() == self.name { self.host.clone() } else { name.as_str().to_owned() };
        Box::pin(async { Ok(Box::new(aside(|| (host, 0).to_socket_addrs()).await??) as Addrs) })
    }
}

/// Keeps only the root cause. The outer errors add only the URL, which may hold a password.
pub fn root_cause(error: reqwest::Error) -> anyhow::Error {
    anyhow::anyhow!("{}", anyhow::Error::from(error.without_url()).root_cause())
}
