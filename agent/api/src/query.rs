//! The parameters and headers that Nomad's routes share: namespaces, blocking and pages.

use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Method, Uri};
use axum::middleware::Next;
use axum::response::Response;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use taskward_model::ids::{JobId, JobKey, Namespace};
use taskward_operations::Operations;
use taskward_runtime::metrics::METRICS;

use crate::connection::take_stream_permit;
use crate::error::{Error, Result};

const MAX_WAIT: Duration = Duration::from_secs(300);
/// The longest that a blocking query waits when it cannot get a stream permit.
const BRIEF_WAIT: Duration = Duration::from_millis(250);

/// The namespace that a request names, if it does.
#[derive(Clone)]
pub struct Scope(pub Option<String>);

impl Scope {
    pub fn namespace(&self) -> &str {
        self.0.as_deref().filter(|name| !name.is_empty()).unwrap_or("default")
    }

    pub fn key(&self, id: String) -> JobKey {
        JobKey { namespace: Namespace(self.namespace().into()), id: JobId(id) }
    }

    pub fn covers(&self, namespace: &Namespace) -> bool {
        self.namespace() == "*" || self.namespace() == namespace.0
    }
}

#[derive(Deserialize)]
struct Common {
    namespace: Option<String>,
    region: Option<String>,
    /// Answer once the index is above this, or `wait` has passed.
    index: Option<u64>,
    wait: Option<String>,
}

/// `stale` is accepted and ignored, since a single machine's answers are never stale.
const COMMON: [&str; 5] = ["namespace", "region", "index", "wait", "stale"];

/// Acts on the common parameters and takes them out, so that a handler can refuse all that it does not know.
pub async fn common(State(api): State<Operations>, mut request: Request, next: Next) -> Result<Response> {
    let Query(Common { namespace, region, index, wait }) = Query::read(request.uri())?;
    if let Some(region) =
        region.filter(|region| !["", "global", &api.host.config.region].contains(&&**region))
    {
        return Err(Error::invalid(format!(
            "this node is in the region {:?}, not {region:?}",
            api.host.config.region
        )));
    }
    *request.uri_mut() = without_common(request.uri())?;
    request.extensions_mut().insert(Scope(namespace));

    let is_read = request.method() == Method::GET;
    if let Some(seen) = index.filter(|_| is_read) {
        block(&api, seen, wait.as_deref()).await?;
    }
    let (before, _timer) = (*api.reconciler.index.borrow(), METRICS.api_request.start_timer());
    let mut response = next.run(request).await;
    // A read is at least as new as its index says, and a write is included in its own.
    let index = if is_read { before } else { *api.reconciler.index.borrow() };
    let headers = response.headers_mut();
    headers.insert("x-nomad-index", index.into());
    headers.insert("x-nomad-lastcontact", 0.into());
    headers.insert("x-nomad-knownleader", HeaderValue::from_static("true"));
    Ok(response)
}

fn without_common(uri: &Uri) -> Result<Uri> {
    let pairs = uri.query().unwrap_or_default().split('&');
    let own: Vec<_> =
        pairs.filter(|pair| !COMMON.contains(&pair.split('=').next().unwrap_or(pair))).collect();
    format!("{}?{}", uri.path(), own.join("&")).parse().map_err(Error::invalid)
}

async fn block(api: &Operations, seen: u64, wait: Option<&str>) -> Result<()> {
    let wait = wait.map(taskward_jobspec::parse_duration).transpose();
    let wait = wait.map_err(|error| Error::invalid(format!("wait: {error}")))?;
    let wait =
        wait.map_or(MAX_WAIT, |nanos| Duration::from_nanos(nanos.max(0).cast_unsigned()).min(MAX_WAIT));
    // Without a permit, wait only briefly: a blocking query may always return early, which is better than failing.
    let permit = take_stream_permit();
    let wait = if permit.is_ok() { wait } else { wait.min(BRIEF_WAIT) };
    let _ = tokio::time::timeout(wait, api.reconciler.index.clone().wait_for(|&index| index > seen)).await;
    Ok(())
}

/// Which part of a list is wanted.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    #[serde(default)]
    pub prefix: String,
    #[serde(default)]
    pub filter: String,
    #[serde(default)]
    per_page: usize,
    #[serde(default)]
    next_token: String,
    // These are accepted and ignored, since every list already has all its details.
    #[serde(rename = "all")]
    _all: Option<String>,
    #[serde(rename = "resources")]
    _resources: Option<String>,
    #[serde(rename = "task_states")]
    _task_states: Option<String>,
    #[serde(rename = "os")]
    _os: Option<String>,
}

impl Selection {
    pub fn refuse_filter(&self) -> Result<()> {
        refuse_any([(Some(!self.filter.is_empty()), &format!("the filter `{}`", self.filter))])
    }

    /// Searches and pages are sorted by `key`, so an exact match comes first.
    pub fn page<T>(&self, items: &mut Vec<T>, key: impl Fn(&T) -> String) -> HeaderMap {
        let token = |item: &T| utf8_percent_encode(&key(item), NON_ALPHANUMERIC).to_string();
        let mut headers = HeaderMap::new();
        if self.per_page > 0 || !self.prefix.is_empty() || !self.next_token.is_empty() {
            items.retain(|item| token(item) >= self.next_token);
            items.sort_by_cached_key(token);
        }
        if let Some(next) = items.get(self.per_page).filter(|_| self.per_page > 0) {
            headers.extend(token(next).parse().map(|token| (NEXT_TOKEN, token)));
            items.truncate(self.per_page);
        }
        headers
    }
}

const NEXT_TOKEN: axum::http::HeaderName = axum::http::HeaderName::from_static("x-nomad-nexttoken");

/// A body that is parsed as JSON whatever its `Content-Type`, since Nomad's clients send none.
pub struct Body<T>(pub T);

impl<S: Sync + Send, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let bytes = axum::body::Bytes::from_request(request, state).await.map_err(Error::invalid)?;
        serde_json::from_slice(&bytes)
            .map(Self)
            .map_err(|error| Error::invalid(format!("read the body: {error}")))
    }
}

/// The parameters of a request.
pub struct Query<T>(pub T);

impl<T: DeserializeOwned> Query<T> {
    fn read(uri: &Uri) -> Result<Self> {
        let error = match axum::extract::Query::try_from_uri(uri) {
            Ok(query) => return Ok(Self(query.0)),
            Err(rejection) => anyhow::Error::from(rejection).root_cause().to_string(),
        };
        Err(Error::invalid(
            match error.split_once("unknown field `").and_then(|(_, rest)| rest.split_once('`')) {
                Some((name, _)) => {
                    format!("Taskward does not support the parameter `{name}` of {}", uri.path())
                }
                None => format!("a parameter of {} is wrong: {error}", uri.path()),
            },
        ))
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Self::read(&parts.uri)
    }
}

/// Each option comes with its name.
pub fn refuse_any<const N: usize>(options: [(Option<bool>, &str); N]) -> Result<()> {
    match options.iter().find(|(is_set, _)| *is_set == Some(true)) {
        Some((_, name)) => Err(Error::invalid(format!("Taskward does not support {name}"))),
        None => Ok(()),
    }
}

/// Nomad's CLI may drop the dashes of a UUID.
pub fn has_id_prefix(id: &str, prefix: &str) -> bool {
    id.replace('-', "").starts_with(&prefix.replace('-', ""))
}
