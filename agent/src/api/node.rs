//! The routes about the node as a whole.

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use tokio::sync::{Mutex, MutexGuard};
use tokio::task::spawn_blocking;

use super::error::{Error, Result};
use super::port_views;
use super::routes::Api;
use super::types::{AgentInfo, Ports};
use crate::metrics::METRICS;
use crate::ports::Scanner;

pub const OPENAPI: &str = include_str!("openapi.json");

/// Anyone may ask for a scrape or a page, so together they get one thread.
pub async fn public_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::const_new(());
    TURN.lock().await
}

pub async fn ports(State(api): State<Api>) -> Result<Json<Ports>> {
    let scan = port_scan(&api).await?;
    Ok(Json(spawn_blocking(scan).await.map_err(Error::internal)??))
}

/// What it returns blocks.
pub async fn port_scan(api: &Api) -> Result<impl FnOnce() -> Result<Ports> + use<>> {
    let ((allocs, scope), tree) =
        (api.ask(|reconciler| reconciler.port_users()).await?, api.host.tree.clone());
    Ok(move || Ok(port_views::ports(&allocs, Scanner::new(tree).scan(&scope).map_err(Error::internal)?)))
}

pub async fn agent(State(api): State<Api>) -> Json<AgentInfo> {
    Json(AgentInfo { version: env!("CARGO_PKG_VERSION").into(), bpf: api.host.bpf.clone() })
}

pub async fn openapi() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], OPENAPI)
}

pub async fn metrics(State(api): State<Api>) -> Result<Response> {
    let turn = public_turn().await;
    let tasks = api.ask(|reconciler| reconciler.set_gauges()).await?;
    // Not on the runtime's threads: a scrape matters most when they all wait for a disk.
    let text = crate::blocking::aside(move || (METRICS.render(&api.host, &tasks), turn).0).await;
    let text = text.map_err(Error::internal)?.map_err(Error::internal)?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}

/// What keeps the node from doing its work, if anything does.
pub async fn problem(api: &Api) -> Result<Option<&'static str>> {
    let is_cut_off = api.host.config.cluster().is_some() && api.host.session.borrow().is_none();
    let own = api.ask(|reconciler| {
        reconciler.check_supervisor();
        reconciler.problem()
    });
    Ok(own.await?.or(is_cut_off.then_some("the servers are out of reach")))
}

pub async fn health(State(api): State<Api>) -> Result<Response> {
    let problem = problem(&api).await?;
    let status = if problem.is_none() { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
    let body = serde_json::json!({"client": {"ok": problem.is_none(), "message": problem.unwrap_or("ok")}});
    Ok((status, Json(body)).into_response())
}
