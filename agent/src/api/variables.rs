//! Nomad's routes for variables, on a standalone node.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::Deserialize;
use taskward_nomad::messages::workloads::Variable;

use super::routes::{Api, Error, Result};
use crate::blocking::aside;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    namespace: Option<String>,
    #[serde(default)]
    prefix: String,
}

impl Scope {
    fn namespace(&self, api: &Api) -> Result<&str> {
        match api.host.config.cluster() {
            Some(_) => Err(Error::new(
                StatusCode::CONFLICT,
                "in a cluster the servers keep the variables; use `nomad var`",
            )),
            None => Ok(self.namespace.as_deref().unwrap_or("default")),
        }
    }
}

pub async fn list(State(api): State<Api>, Query(scope): Query<Scope>) -> Result<Json<Vec<Variable>>> {
    Ok(Json(api.host.variables.list(scope.namespace(&api)?, &scope.prefix)))
}

pub async fn get(
    State(api): State<Api>,
    Path(path): Path<String>,
    Query(scope): Query<Scope>,
) -> Result<Json<Variable>> {
    let found = api.host.variables.get(scope.namespace(&api)?, path.trim_matches('/'));
    found.map(Json).ok_or_else(|| Error::new(StatusCode::NOT_FOUND, format!("there is no variable {path:?}")))
}

pub async fn put(
    State(api): State<Api>,
    Path(path): Path<String>,
    Query(scope): Query<Scope>,
    Json(Variable { items, .. }): Json<Variable>,
) -> Result<Json<Variable>> {
    let variable =
        Variable { namespace: scope.namespace(&api)?.into(), path: path.trim_matches('/').into(), items };
    crate::variables::check(&variable).map_err(|error| Error::new(StatusCode::BAD_REQUEST, error))?;
    store(api, variable).await
}

pub async fn delete(
    State(api): State<Api>,
    path: Path<String>,
    scope: Query<Scope>,
) -> Result<Json<Variable>> {
    let Json(found) = get(State(api.clone()), path, scope).await?;
    store(api, Variable { items: Default::default(), ..found }).await
}

async fn store(api: Api, variable: Variable) -> Result<Json<Variable>> {
    aside(move || api.host.variables.set(variable.clone()).map(|()| Json(variable)))
        .await
        .flatten()
        .map_err(Error::internal)
}
