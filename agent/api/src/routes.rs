//! The table of routes.

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};
use taskward_operations::Operations;

use crate::error::Error;
use crate::{
    allocations, control, events, exec, files, jobs, logs, node, nomad_metrics, nomad_node, page, plan,
    query, rollouts, services, variables, versions, why,
};

pub fn monitoring() -> Router<Operations> {
    Router::new()
        .route("/v1/metrics", get(nomad_metrics::serve))
        .route("/metrics", get(node::metrics))
        .route("/v1/agent/health", get(node::health))
}

pub fn public(api: Operations) -> Router {
    monitoring().route("/", get(page::show)).route("/style.css", get(page::style)).with_state(api)
}

/// The routes for other machines when ACLs are on. The page takes no token.
pub fn without_page(api: Operations) -> Router {
    const REFUSAL: &str =
        "ACLs are on, so the status page is served only to this machine's loopback addresses";
    monitoring().route("/", get(async || Error::new(StatusCode::FORBIDDEN, REFUSAL))).with_state(api)
}

/// In a cluster these routes are left to the cluster's client, which asks the servers.
fn standalone() -> Router<Operations> {
    services::routes()
        .merge(files::routes())
        .merge(nomad_node::routes())
        .route("/v1/validate/job", post(plan::validate).put(plan::validate))
        .route("/v1/job/{id}/plan", post(plan::plan).put(plan::plan))
        .route("/v1/job/{id}/versions", get(versions::history))
        .route("/v1/job/{id}/submission", get(versions::submitted))
        .route("/v1/job/{id}/revert", post(versions::revert).put(versions::revert))
        .route("/v1/job/{id}/scale", get(versions::scale_status).post(versions::scale).put(versions::scale))
        .route("/v1/job/{id}/periodic/force", post(control::launch).put(control::launch))
        .route("/v1/job/{id}/deployments", get(rollouts::deployments))
        .route("/v1/job/{id}/action", get(exec::for_nomad))
        .route("/v1/deployments", get(rollouts::deployments))
        .route("/v1/deployment/promote/{id}", post(rollouts::promote).put(rollouts::promote))
        .route("/v1/deployment/fail/{id}", post(rollouts::fail).put(rollouts::fail))
        .route("/v1/allocation/{id}/stop", post(allocations::stop).put(allocations::stop))
        .route("/v1/client/allocation/{id}/exec", get(exec::for_nomad))
}

pub fn full(api: Operations) -> Router {
    let own = if api.host.config.cluster().is_none() { standalone() } else { Router::new() };
    own.route("/v1/jobs", get(jobs::list).post(jobs::submit).put(jobs::submit))
        .route("/v1/job/{id}", get(jobs::read).post(jobs::submit).put(jobs::submit).delete(jobs::stop))
        .route("/v1/job/{id}/summary", get(jobs::summary))
        .route("/v1/job/{id}/allocations", get(allocations::list))
        .route("/v1/job/{id}/evaluations", get(rollouts::evaluations))
        .route("/v1/job/{id}/deployment", get(rollouts::latest_deployment))
        .route("/v1/job/{id}/dispatch", post(control::dispatch).put(control::dispatch))
        .route("/v1/evaluation/{id}", get(rollouts::evaluation))
        .route("/v1/evaluation/{id}/allocations", get(rollouts::allocations))
        .route("/v1/deployment/{id}", get(rollouts::deployment))
        .route("/v1/deployment/allocations/{id}", get(rollouts::allocations))
        .route("/v1/allocations", get(allocations::list))
        .route("/v1/allocation/{id}", get(allocations::read))
        .route("/v1/client/fs/logs/{id}", get(logs::stream))
        .route("/v1/client/allocation/{id}/restart", post(control::restart).put(control::restart))
        .route("/v1/client/allocation/{id}/signal", post(control::signal).put(control::signal))
        .route("/v1/client/allocation/{id}/stats", get(allocations::stats))
        .route("/v1/client/allocation/{id}/checks", get(allocations::checks))
        .route("/v1/vars", get(variables::list))
        .route(
            "/v1/var/{*path}",
            get(variables::get).put(variables::put).post(variables::put).delete(variables::delete),
        )
        .route("/v1/system/gc", post(control::collect).put(control::collect))
        .route("/v1/taskward/job/{id}", get(jobs::report))
        .route("/v1/taskward/why", get(why::everything))
        .route("/v1/taskward/why/{id}", get(why::allocation))
        .route("/v1/taskward/problems", get(why::node))
        .route("/v1/taskward/exec/{id}", post(exec::start))
        .route("/v1/taskward/ports", get(node::ports))
        .route("/v1/taskward/agent", get(node::agent))
        .route("/v1/taskward/openapi.json", get(node::openapi))
        .route_layer(from_fn_with_state(api.clone(), query::common))
        // On this route `index` says where to resume, and does not make a blocking query.
        .route("/v1/taskward/events", get(events::stream))
        // The connection has already limited the body's size.
        .layer(DefaultBodyLimit::disable())
        .with_state(api.clone())
        .merge(public(api))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_openapi_document_has_just_our_own_routes() {
        let routes = include_str!("routes.rs").split(".route(\"").filter_map(|rest| rest.split('"').next());
        let mut routes: Vec<_> = routes.filter(|route| route.starts_with("/v1/taskward/")).collect();
        let document: serde_json::Value = serde_json::from_str(super::node::OPENAPI).unwrap();
        let mut documented: Vec<_> = document["paths"].as_object().unwrap().keys().collect();
        routes.sort();
        documented.sort();
        assert_eq!(documented, routes);
    }
}
