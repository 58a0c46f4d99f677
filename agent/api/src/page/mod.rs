//! The status page. It needs no credentials, so it shows names, states, numbers and what the kernel has
//! found, and no other message: a message may quote a command, a path or a key.

mod html;
mod timeline;

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use axum::extract::State;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use taskward_model::ids::{AllocId, TaskName};
use taskward_model::lifecycle::{Alloc, ClientStatus, Explanation};
use taskward_operations::Operations;
use taskward_operations::types::{Ports, Why};
use taskward_operations::why::Audience;
use taskward_reconciler::Reconciler;
use taskward_runtime::host::Host;

use crate::error::{Error, Result};
use crate::node;
use crate::query::Query;

const MAX_ALLOCS: usize = 200;
/// No script runs, whatever a name holds, and no other site may frame the page.
const POLICY: &str = "default-src 'none'; style-src 'self'; frame-ancestors 'none'; base-uri 'none'";

#[derive(Deserialize)]
pub struct Parameters {
    /// How far back the timeline goes.
    minutes: Option<u16>,
}

/// All that the page shows.
struct Overview {
    problem: Option<&'static str>,
    counts: [(ClientStatus, usize); 4],
    allocs: Vec<(Alloc, Vec<(TaskName, Explanation)>)>,
    /// The tasks that need attention.
    troubled: Vec<Why>,
    ports: Option<Ports>,
    window: Option<Duration>,
}

pub async fn show(
    State(api): State<Operations>,
    headers: HeaderMap,
    Query(parameters): Query<Parameters>,
) -> Result<Response> {
    if !headers
        .get(header::HOST)
        .and_then(|name| name.to_str().ok())
        .is_some_and(|name| is_ours(&api.host, name))
    {
        let message =
            "this page is not served under that name; use an address, or add it to `taskward.http_hosts`";
        return Err(Error::new(StatusCode::MISDIRECTED_REQUEST, message));
    }
    let lock = node::lock_public_work().await;
    let (problem, scan) = (api.problem().await?, node::port_scan(&api).await?);
    let mut troubled = api.why(None, Audience::Anyone).await?;
    troubled.retain(|why| why.needs_attention);
    let overview = overview(&api.reconciler.read(), troubled);
    let window = parameters.minutes.map(|minutes| Duration::from_mins(minutes.max(1).into()));
    let render = move || {
        (html::page(&api.host, &Overview { problem, ports: scan().ok(), window, ..overview }), lock).0
    };
    let page = taskward_runtime::blocking::aside(render).await.map_err(Error::internal)?;
    let headers = [
        (header::CONTENT_TYPE, "text/html; charset=utf-8"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    Ok((headers, page.into_string()).into_response())
}

pub async fn style() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/css")], include_str!("style.css"))
}

/// Checks the `Host` header against DNS rebinding, by which another website's scripts could read the page.
fn is_ours(host: &Host, header: &str) -> bool {
    let Ok(authority) = header.parse::<Authority>() else { return false };
    let name = authority.host().trim_end_matches('.');
    let own = ["localhost".to_owned(), host.node().fact("attr.unique.hostname")];
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || own.iter().chain(&host.config.taskward.http_hosts).any(|own| own.eq_ignore_ascii_case(name))
}

fn overview(reconciler: &Reconciler, mut troubled: Vec<Why>) -> Overview {
    let mut allocs: Vec<&Alloc> = reconciler.allocs().collect();
    let counts = ClientStatus::ALL
        .map(|status| (status, allocs.iter().filter(|alloc| alloc.client_status() == status).count()));
    // What needs attention comes first, and is the last to be left out.
    let urgency = |alloc: &Alloc| match alloc.client_status() {
        ClientStatus::Pending => 0,
        ClientStatus::Running => 1,
        ClientStatus::Failed => 2,
        ClientStatus::Complete => 3,
    };
    let age = |alloc: &Alloc| alloc.has_ended().then_some(std::cmp::Reverse(alloc.state.sequence));
    let ids: HashSet<AllocId> = troubled.iter().map(|why| why.alloc_id).collect();
    allocs.sort_by_key(|alloc| {
        (
            !ids.contains(&alloc.state.id),
            urgency(alloc),
            age(alloc),
            &alloc.state.job,
            &alloc.state.group,
            alloc.state.index,
        )
    });
    let explained = |alloc: &Alloc| {
        (alloc.clone(), reconciler.explain(alloc).map(|(name, why)| (name.clone(), why)).collect())
    };
    allocs.truncate(MAX_ALLOCS);
    troubled.retain(|why| allocs.iter().any(|alloc| alloc.state.id == why.alloc_id));
    let allocs = allocs.into_iter().map(explained).collect();
    Overview { problem: None, counts, allocs, troubled, ports: None, window: None }
}
