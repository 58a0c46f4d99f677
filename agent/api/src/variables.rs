//! Nomad's routes for variables, on a standalone node.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Deserialize;
use taskward_nomad::messages::workloads::Variable;
use taskward_operations::Operations;
use taskward_reconciler::Command;
use taskward_runtime::blocking::aside;

use crate::error::{Error, Result};
use crate::query::{Body, Query, Scope};

/// Other parameters, such as those for locks, are refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameters {
    #[serde(default)]
    prefix: String,
    /// Change the variable only if this is its modify index.
    cas: Option<u64>,
}

fn namespace<'a>(api: &Operations, scope: &'a Scope) -> Result<&'a str> {
    match api.host.config.cluster() {
        Some(_) => Err(Error::new(
            StatusCode::CONFLICT,
            "in a cluster the servers keep the variables; use `nomad var`",
        )),
        None => Ok(scope.namespace()),
    }
}

pub async fn list(
    State(api): State<Operations>,
    Extension(scope): Extension<Scope>,
    Query(parameters): Query<Parameters>,
) -> Result<Json<Vec<Variable>>> {
    Ok(Json(api.hooks.variables.list(namespace(&api, &scope)?, &parameters.prefix)))
}

pub async fn get(
    State(api): State<Operations>,
    Path(path): Path<String>,
    Extension(scope): Extension<Scope>,
    _: Query<Parameters>,
) -> Result<Json<Variable>> {
    let found = api.hooks.variables.get(namespace(&api, &scope)?, path.trim_matches('/'));
    found.map(Json).ok_or_else(|| Error::new(StatusCode::NOT_FOUND, format!("there is no variable {path:?}")))
}

pub async fn put(
    State(api): State<Operations>,
    Path(path): Path<String>,
    Extension(scope): Extension<Scope>,
    Query(parameters): Query<Parameters>,
    Body(Variable { items, .. }): Body<Variable>,
) -> Result<(StatusCode, Json<Variable>)> {
    let variable = Variable {
        namespace: namespace(&api, &scope)?.into(),
        path: path.trim_matches('/').into(),
        items,
        ..Variable::default()
    };
    if variable.namespace == "*" {
        return Err(Error::invalid("a variable is put in one namespace, not in \"*\""));
    }
    taskward_hooks::variables::check(&variable).map_err(Error::invalid)?;
    store(api, variable, parameters.cas).await
}

pub async fn delete(
    State(api): State<Operations>,
    path: Path<String>,
    scope: Extension<Scope>,
    parameters: Query<Parameters>,
) -> Result<(StatusCode, Json<Variable>)> {
    let cas = parameters.0.cas;
    let Json(found) = get(State(api.clone()), path, scope, parameters).await?;
    store(api, Variable { items: Default::default(), ..found }, cas).await
}

async fn store(
    api: Operations,
    variable: Variable,
    cas: Option<u64>,
) -> Result<(StatusCode, Json<Variable>)> {
    let (variables, index) = (std::sync::Arc::clone(&api.hooks.variables), *api.reconciler.index.borrow());
    let stored = aside(move || variables.set(variable, index, cas)).await.flatten();
    api.reconciler.send(Command::RaiseIndex).await?;
    Ok(match stored.map_err(Error::internal)? {
        Ok(variable) => (StatusCode::OK, Json(variable)),
        Err(existing) => (StatusCode::CONFLICT, Json(existing)),
    })
}
