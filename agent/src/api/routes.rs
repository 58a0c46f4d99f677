//! The routes. Handlers hold no state of their own: they ask the reconciler.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use serde::Deserialize;
use taskward_model::ids::{AllocId, JobId, JobKey, Namespace};
use taskward_model::job::{Finding, Job, Severity};
use taskward_nomad::messages::calls::AllocUsage;
use tokio::task::spawn_blocking;

use super::types::{Accepted, AgentInfo, Failure, JobStub, Ports, Why};
use super::{admission, control, exec, logs, variables, views};
use crate::daemon::Host;
use crate::metrics::METRICS;
use crate::ports::Scanner;
use crate::reconciler::{Change, Handle, Reconciler, Refusal};
use crate::store::Origin;

const MAX_WAIT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Api {
    pub host: Arc<Host>,
    pub reconciler: Handle,
}

pub struct Error(StatusCode, Failure);

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self(status, Failure { error: message.to_string(), findings: Vec::new() })
    }

    pub fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal {
            Refusal::NoSuchJob(_) => StatusCode::NOT_FOUND,
            Refusal::NotDispatchable(_) | Refusal::Dispatch(_) => StatusCode::BAD_REQUEST,
            Refusal::TypeChanged(..) | Refusal::NotRunning(_) | Refusal::InCluster => StatusCode::CONFLICT,
            Refusal::Busy | Refusal::NotStored(_) | Refusal::StopNotStored(_) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        Self::new(status, refusal)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.0, Json(self.1)).into_response()
    }
}

impl Api {
    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Reconciler) -> T + Send + 'static,
    ) -> Result<T> {
        self.reconciler
            .call(question)
            .await
            .ok_or_else(|| Error::new(StatusCode::SERVICE_UNAVAILABLE, "the agent is ending"))
    }

    pub async fn change(&self, change: Change) -> Result<u64> {
        Ok(self.ask(|reconciler| reconciler.change(change)).await?.await.map_err(Error::internal)??)
    }
}

pub fn public(api: Api) -> Router {
    Router::new().route("/metrics", get(metrics)).route("/v1/agent/health", get(health)).with_state(api)
}

pub fn full(api: Api) -> Router {
    Router::new()
        .route("/v1/jobs", get(jobs).post(submit).put(submit))
        .route("/v1/job/{id}", delete(stop))
        .route("/v1/job/{id}/allocations", get(allocations))
        .route("/v1/allocations", get(allocations))
        .route("/v1/client/fs/logs/{id}", get(logs::stream))
        .route("/v1/job/{id}/dispatch", post(control::dispatch).put(control::dispatch))
        .route("/v1/client/allocation/{id}/restart", post(control::restart).put(control::restart))
        .route("/v1/client/allocation/{id}/signal", post(control::signal).put(control::signal))
        .route("/v1/client/allocation/{id}/stats", get(stats))
        .route("/v1/client/allocation/{id}/checks", get(checks))
        .route("/v1/vars", get(variables::list))
        .route(
            "/v1/var/{*path}",
            get(variables::get).put(variables::put).post(variables::put).delete(variables::delete),
        )
        .route("/v1/system/gc", post(control::collect).put(control::collect))
        .route("/v1/taskward/job/{id}", get(job_report))
        .route("/v1/taskward/why/{id}", get(why))
        .route("/v1/taskward/exec/{id}", post(exec::start))
        .route("/v1/taskward/ports", get(ports))
        .route("/v1/taskward/agent", get(agent))
        .layer(DefaultBodyLimit::max(taskward_jobspec::MAX_BYTES))
        .with_state(api.clone())
        .merge(public(api))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameters {
    namespace: Option<String>,
    /// Answer once the index is above this, or `wait` has passed.
    index: Option<u64>,
    wait: Option<String>,
}

impl Parameters {
    pub fn key(&self, id: String) -> JobKey {
        JobKey {
            namespace: Namespace(self.namespace.clone().unwrap_or_else(|| "default".into())),
            id: JobId(id),
        }
    }

    /// Waits as asked, and returns the index.
    async fn block(&self, api: &Api) -> Result<u64> {
        let mut index = api.reconciler.index.clone();
        if let Some(seen) = self.index {
            let wait = self.wait.as_deref().map(taskward_jobspec::parse_duration).transpose();
            let wait = wait.map_err(|error| Error::new(StatusCode::BAD_REQUEST, format!("wait: {error}")))?;
            let wait = wait
                .map_or(MAX_WAIT, |nanos| Duration::from_nanos(nanos.max(0).cast_unsigned()).min(MAX_WAIT));
            let _ = tokio::time::timeout(wait, index.wait_for(|&index| index > seen)).await;
        }
        Ok(*index.borrow())
    }

    /// Lists cover every namespace unless one is named.
    fn covers(&self, namespace: &Namespace) -> bool {
        self.namespace.as_ref().is_none_or(|wanted| wanted == "*" || *wanted == namespace.0)
    }
}

async fn jobs(State(api): State<Api>, Query(parameters): Query<Parameters>) -> Result<Json<Vec<JobStub>>> {
    let jobs = api.ask(|reconciler| reconciler.job_stubs()).await?;
    Ok(Json(jobs.into_iter().filter(|job| parameters.covers(&job.namespace)).collect()))
}

async fn submit(State(api): State<Api>, body: Bytes) -> Result<Json<Accepted>> {
    let host = Arc::clone(&api.host);
    // A large job takes long enough to read that it would delay others.
    let read = spawn_blocking(move || -> Result<_> {
        let source = taskward_jobspec::parse_json(&body)
            .map_err(|error| Error::new(StatusCode::BAD_REQUEST, error))?;
        let (job, mut findings) = Job::read(&source);
        findings.extend(admission::check(&host, &job, &source));
        Ok((source, job, findings))
    });
    let (source, job, findings) = read.await.map_err(Error::internal)??;

    let (warnings, findings): (Vec<_>, Vec<_>) =
        findings.into_iter().partition(|finding| finding.severity == Severity::Warning);
    let text = |findings: &[Finding]| {
        findings.iter().map(|finding| &*finding.message).collect::<Vec<_>>().join("\n")
    };
    if !findings.is_empty() {
        return Err(Error(StatusCode::BAD_REQUEST, Failure { error: text(&findings), findings }));
    }
    Ok(Json(Accepted {
        version: api.change(Change::Submit(Box::new(job), Arc::new(source), Origin::Submitted)).await?,
        warnings: text(&warnings),
    }))
}

async fn stop(
    State(api): State<Api>,
    Path(id): Path<String>,
    Query(parameters): Query<Parameters>,
) -> Result<Json<Accepted>> {
    Ok(Json(Accepted {
        version: api.change(Change::Stop(parameters.key(id))).await?,
        warnings: String::new(),
    }))
}

async fn allocations(
    State(api): State<Api>,
    id: Option<Path<String>>,
    Query(parameters): Query<Parameters>,
) -> Result<Response> {
    // Read first, so that the answer is at least as new as the index says.
    let index = parameters.block(&api).await?.to_string();
    let key = id.map(|Path(id)| parameters.key(id));
    let mut found = api.ask(move |reconciler| reconciler.allocations(key)).await??;
    found.retain(|alloc| parameters.covers(&alloc.namespace));
    Ok(([("X-Nomad-Index", index)], large(found).await?).into_response())
}

/// Encoding thousands of allocations takes long enough to delay others.
async fn large(value: impl serde::Serialize + Send + 'static) -> Result<Response> {
    spawn_blocking(move || Json(value).into_response()).await.map_err(Error::internal)
}

async fn job_report(
    State(api): State<Api>,
    Path(id): Path<String>,
    Query(parameters): Query<Parameters>,
) -> Result<Response> {
    parameters.block(&api).await?;
    large(api.ask(move |reconciler| reconciler.job_report(&parameters.key(id))).await??).await
}

async fn why(State(api): State<Api>, Path(id): Path<AllocId>) -> Result<Json<Vec<Why>>> {
    let why = api.ask(move |reconciler| reconciler.why(id)).await?;
    why.map(Json).ok_or_else(|| Error::new(StatusCode::NOT_FOUND, format!("there is no allocation {id}")))
}

async fn ports(State(api): State<Api>) -> Result<Json<Ports>> {
    let (allocs, scope) = api.ask(|reconciler| reconciler.port_users()).await?;
    let report = move || {
        Scanner::new(api.host.tree.clone()).scan(&scope).map(|sockets| views::ports(&allocs, sockets))
    };
    Ok(Json(spawn_blocking(report).await.map_err(Error::internal)?.map_err(Error::internal)?))
}

async fn stats(State(api): State<Api>, Path(id): Path<AllocId>) -> Result<Json<AllocUsage>> {
    let alloc = api.ask(move |reconciler| reconciler.alloc(id).cloned()).await?;
    let alloc =
        alloc.ok_or_else(|| Error::new(StatusCode::NOT_FOUND, format!("there is no allocation {id}")))?;
    Ok(Json(crate::usage::of(&api.host, &alloc, None).await.map_err(Error::internal)?))
}

async fn checks(State(api): State<Api>, Path(id): Path<AllocId>) -> Result<Response> {
    let results =
        api.ask(move |reconciler| reconciler.alloc(id).map(|_| reconciler.check_results(id))).await?;
    let results =
        results.ok_or_else(|| Error::new(StatusCode::NOT_FOUND, format!("there is no allocation {id}")))?;
    Ok(Json(results).into_response())
}

async fn agent(State(api): State<Api>) -> Json<AgentInfo> {
    Json(AgentInfo { version: env!("CARGO_PKG_VERSION").into(), bpf: api.host.bpf.clone() })
}

async fn metrics(State(api): State<Api>) -> Result<Response> {
    api.ask(|reconciler| reconciler.set_gauges()).await?;
    let text = METRICS.render().map_err(Error::internal)?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}

async fn health(State(api): State<Api>) -> Result<Response> {
    let is_cut_off = api.host.config.cluster().is_some() && METRICS.servers_connected.get() == 0;
    let problem = api
        .ask(|reconciler| reconciler.problem())
        .await?
        .or(is_cut_off.then_some("the servers are out of reach"));
    let status = if problem.is_none() { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
    let body = serde_json::json!({"client": {"ok": problem.is_none(), "message": problem.unwrap_or("ok")}});
    Ok((status, Json(body)).into_response())
}
