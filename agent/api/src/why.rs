//! The routes that say what is wrong.

use axum::Json;
use axum::extract::{Path, State};
use serde::Deserialize;
use taskward_model::ids::AllocId;
use taskward_operations::Operations;
use taskward_operations::types::{Attention, Problem, Why};
use taskward_operations::why::Audience;

use crate::error::Result;
use crate::job_report;
use crate::query::Query;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameters {
    /// Whether to read the tasks' last lines.
    #[serde(default)]
    output: bool,
}

pub async fn allocation(State(api): State<Operations>, Path(id): Path<AllocId>) -> Result<Json<Vec<Why>>> {
    let mut tasks = api.why(Some(id), Audience::Operator).await?;
    api.add_last_output(&mut tasks).await;
    Ok(Json(tasks))
}

pub async fn everything(
    State(api): State<Operations>,
    Query(parameters): Query<Parameters>,
) -> Result<Json<Attention>> {
    let mut tasks = api.why(None, Audience::Operator).await?;
    tasks.retain(|why| why.needs_attention);
    if parameters.output {
        api.add_last_output(&mut tasks).await;
    }
    Ok(Json(Attention { jobs: job_report::in_trouble(&api), tasks }))
}

pub async fn node(State(api): State<Operations>) -> Result<Json<Vec<Problem>>> {
    Ok(Json(api.node_problems().await?))
}
