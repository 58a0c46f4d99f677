//! Nomad's routes for an allocation's files, on a standalone node.

use axum::body::Body;
use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use taskward_model::ids::AllocId;
use taskward_model::time::rfc3339;
use taskward_nomad::messages::calls::FileInfo;
use taskward_operations::Operations;
use taskward_operations::tail::Options;

use crate::connection::take_stream_permit;
use crate::error::Result;
use crate::logs;
use crate::query::Query;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Parameters {
    path: String,
    origin: String,
    offset: u64,
    /// Zero or less is no limit.
    limit: i64,
    follow: Option<bool>,
}

pub fn routes() -> Router<Operations> {
    let (whole, framed) =
        (|api, id, query| read(api, id, query, true), |api, id, query| read(api, id, query, false));
    Router::new()
        .route("/v1/client/fs/ls/{id}", get(list))
        .route("/v1/client/fs/stat/{id}", get(stat))
        .route("/v1/client/fs/cat/{id}", get(whole))
        .route("/v1/client/fs/readat/{id}", get(whole))
        .route("/v1/client/fs/stream/{id}", get(framed))
}

fn describe(file: FileInfo) -> Value {
    json!({
        "Name": file.name, "IsDir": file.is_dir, "Size": file.size, "FileMode": file.file_mode,
        "ModTime": rfc3339(file.mod_time.0), "ContentType": file.content_type,
    })
}

async fn list(
    State(api): State<Operations>,
    Path(id): Path<AllocId>,
    Query(it): Query<Parameters>,
) -> Result<Json<Value>> {
    Ok(Json(api.list(id, &it.path).await?.into_iter().map(describe).collect()))
}

async fn stat(
    State(api): State<Operations>,
    Path(id): Path<AllocId>,
    Query(it): Query<Parameters>,
) -> Result<Json<Value>> {
    Ok(Json(describe(api.stat(id, &it.path).await?)))
}

async fn read(
    State(api): State<Operations>,
    Path(id): Path<AllocId>,
    Query(it): Query<Parameters>,
    plain: bool,
) -> Result<Body> {
    let permit = take_stream_permit()?;
    let options =
        Options { origin: &it.origin, offset: it.offset, follow: it.follow.unwrap_or(!plain), plain };
    Ok(logs::body(
        api.tail_file(id, &it.path, u64::try_from(it.limit).ok().filter(|&limit| limit > 0), options).await?,
        permit,
    ))
}
