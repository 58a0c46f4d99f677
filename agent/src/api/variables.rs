//! Nomad's routes for variables, on a standalone node.

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Deserialize;
use taskward_nomad::messages::workloads::Variable;

use super::error::{Error, Result};
use super::query::{Body, Scope};
use super::routes::Api;
use crate::blocking::aside;

/// Others, such as `cas`, are refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameters {
    #[serde(default)]
    prefix: String,
}

fn namespace<'a>(api: &Api, scope: &'a Scope) -> Result<&'a str> {
    match api.host.config.cluster() {
        Some(_) => Err(Error::new(
            StatusCode::CONFLICT,
            "in a cluster the servers keep the variables; use `nomad var`",
        )),
        None => Ok(scope.namespace()),
    }
}

pub async fn list(
    State(api): State<Api>,
    Extension(scope): Extension<Scope>,
    Query(parameters): Query<Parameters>,
) -> Result<Json<Vec<Variable>>> {
    Ok(Json(api.host.variables.list(namespace(&api, &scope)?, &parameters.prefix)))
}

pub async fn get(
    State(api): State<Api>,
    Path(path): Path<String>,
    Extension(scope): Extension<Scope>,
    _: Query<Parameters>,
) -> Result<Json<Variable>> {
    let found = api.host.variables.get(namespace(&api, &scope)?, path.trim_matches('/'));
    found.map(Json).ok_or_else(|| Error::new(StatusCode::NOT_FOUND, format!("there is no variable {path:?}")))
}

pub async fn put(
    State(api): State<Api>,
    Path(path): Path<String>,
    Extension(scope): Extension<Scope>,
    _: Query<Parameters>,
    Body(Variable { items, .. }): Body<Variable>,
) -> Result<Json<Variable>> {
    let variable =
        Variable { namespace: namespace(&api, &scope)?.into(), path: path.trim_matches('/').into(), items };
    if variable.namespace == "*" {
        return Err(Error::invalid("a variable is put in one namespace, not in \"*\""));
    }
    crate::variables::check(&variable).map_err(Error::invalid)?;
    store(api, variable).await
}

pub async fn delete(
    State(api): State<Api>,
    path: Path<String>,
    scope: Extension<Scope>,
    parameters: Query<Parameters>,
) -> Result<Json<Variable>> {
    let Json(found) = get(State(api.clone()), path, scope, parameters).await?;
    store(api, Variable { items: Default::default(), ..found }).await
}

async fn store(api: Api, variable: Variable) -> Result<Json<Variable>> {
    let host = std::sync::Arc::clone(&api.host);
    let stored = aside(move || host.variables.set(variable.clone()).map(|()| Json(variable))).await.flatten();
    api.ask(|reconciler| reconciler.raise_index()).await?;
    stored.map_err(Error::internal)
}
