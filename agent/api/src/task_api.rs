//! What a task may ask on its own socket, on a standalone node: for services, and for its own variables.

use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;
use axum::{Extension, Json, Router};
use taskward_hooks::signing;
use taskward_nomad::messages::workloads::Variable;
use taskward_operations::{Operations, token};

use crate::error::{Error, Result};
use crate::query::{self, Query, Scope};
use crate::variables::{self, Parameters};
use crate::{node, services};

/// The variables of the task that a token names: those that Nomad lets a task read without a policy.
#[derive(Clone)]
struct Own {
    namespace: String,
    paths: Vec<String>,
}

pub fn routes(api: Operations) -> Router {
    let reads = services::routes().route("/v1/vars", get(list)).route("/v1/var/{*path}", get(read));
    let router = reads
        .route_layer(from_fn_with_state(api.clone(), query::common))
        .route("/v1/agent/health", get(node::health));
    router
        .fallback(async || denied())
        .method_not_allowed_fallback(async || denied())
        .layer(from_fn_with_state(api.clone(), authenticate))
        .with_state(api)
}

fn denied() -> Error {
    Error::new(
        StatusCode::FORBIDDEN,
        "Permission denied: a task may read only services and its own variables",
    )
}

async fn authenticate(State(api): State<Operations>, mut request: Request, next: Next) -> Result<Response> {
    if token(request.headers()).is_empty() {
        return Err(Error::new(StatusCode::UNAUTHORIZED, "the task API needs a token; see `identity`"));
    }
    let own = own(&api, request.headers()).ok_or_else(|| {
        Error::new(StatusCode::FORBIDDEN, "Permission denied: the token is not that of a live task")
    })?;
    request.extensions_mut().insert(own);
    Ok(next.run(request).await)
}

fn own(api: &Operations, headers: &HeaderMap) -> Option<Own> {
    let (claims, reconciler) = (signing::verify(&api.host.layout, &token(headers))?, api.reconciler.read());
    let alloc = reconciler.alloc(claims.alloc).filter(|alloc| !alloc.has_ended())?;
    let job = alloc.family();
    let steps = ["nomad/jobs", &job.id.0, &alloc.state.group.0, &claims.task.0];
    Some(Own {
        paths: (1..=steps.len()).map(|count| steps[..count].join("/")).collect(),
        namespace: job.namespace.0,
    })
}

async fn list(
    api: State<Operations>,
    Extension(own): Extension<Own>,
    scope: Extension<Scope>,
    parameters: Query<Parameters>,
) -> Result<Json<Vec<Variable>>> {
    let mut found = variables::list(api, scope, parameters).await?;
    found.retain(|variable| variable.namespace == own.namespace && own.paths.contains(&variable.path));
    Ok(found)
}

async fn read(
    api: State<Operations>,
    Extension(own): Extension<Own>,
    path: Path<String>,
    scope: Extension<Scope>,
    parameters: Query<Parameters>,
) -> Result<Json<Variable>> {
    if scope.namespace() != own.namespace || !own.paths.contains(&path) {
        return Err(denied());
    }
    variables::get(api, path, scope, parameters).await
}
