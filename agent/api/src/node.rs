//! The routes about the node as a whole.

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use taskward_operations::Operations;
use taskward_operations::types::{AgentInfo, Ports};
use taskward_reconciler::Command;
use taskward_reconciler::ports::Scanner;
use tokio::sync::{Mutex, MutexGuard};
use tokio::task::spawn_blocking;

use crate::error::{Error, Result};
use crate::{job_metrics, metrics, port_views};

pub const OPENAPI: &str = include_str!("openapi.json");

/// Scrapes and the status page need no credentials, so together they are limited to one thread.
pub async fn lock_public_work() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::const_new(());
    LOCK.lock().await
}

pub async fn ports(State(api): State<Operations>) -> Result<Json<Ports>> {
    let scan = port_scan(&api).await?;
    Ok(Json(spawn_blocking(scan).await.map_err(Error::internal)??))
}

/// Returns a function that does the scan, which blocks.
pub async fn port_scan(api: &Operations) -> Result<impl FnOnce() -> Result<Ports> + use<>> {
    api.reconciler.send(Command::ReadBinds).await?;
    let (reconciler, host) = (api.reconciler.read(), api.host.clone());
    let allocs: Vec<_> = reconciler.allocs().filter(|alloc| !alloc.has_ended()).cloned().collect();
    let scope = reconciler.port_scope();
    Ok(move || {
        Ok(port_views::ports(
            &host,
            &allocs,
            Scanner::new(host.tree.clone()).scan(&scope).map_err(Error::internal)?,
        ))
    })
}

pub async fn agent(State(api): State<Operations>) -> Json<AgentInfo> {
    Json(AgentInfo { version: env!("CARGO_PKG_VERSION").into(), bpf: api.host.bpf.clone() })
}

pub async fn openapi() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], OPENAPI)
}

pub async fn metrics(State(api): State<Operations>) -> Result<Response> {
    let lock = lock_public_work().await;
    api.reconciler.send(Command::CheckSupervisor).await?;
    let tasks = metrics::set_gauges(&api.host, &api.reconciler.read());
    let jobs = job_metrics::render(&api);
    // Use a separate thread: a scrape matters most when all of the runtime's threads are stuck on a disk.
    let text = taskward_runtime::blocking::aside(move || (metrics::render(&api.host, &tasks), lock).0).await;
    let text = text.map_err(Error::internal)?.map_err(Error::internal)?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text + &jobs).into_response())
}

pub async fn health(State(api): State<Operations>) -> Result<Response> {
    let problem = api.problem().await?;
    let status = if problem.is_none() { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
    let body = serde_json::json!({"client": {"ok": problem.is_none(), "message": problem.unwrap_or("ok")}});
    Ok((status, Json(body)).into_response())
}
