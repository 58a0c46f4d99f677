//! Upgrades a connection to carry the streams of a command that runs in a task.

use axum::body::Bytes;
use axum::extract::{Extension, Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use taskward_model::ids::AllocId;
use taskward_operations::Operations;
use taskward_runtime::exec;
use taskward_runtime::exec::wire::PROTOCOL;

use crate::error::{Error, Result};

pub async fn start(
    State(api): State<Operations>,
    Path(id): Path<AllocId>,
    headers: HeaderMap,
    upgrade: Option<Extension<OnUpgrade>>,
    body: Bytes,
) -> Result<Response> {
    let ours = headers.get(header::UPGRADE).is_some_and(|protocol| protocol == PROTOCOL);
    let Some(Extension(upgrade)) = upgrade.filter(|_| ours) else {
        let message = format!("this route needs the header `Upgrade: {PROTOCOL}`");
        return Err(Error::new(StatusCode::UPGRADE_REQUIRED, message));
    };
    let request = serde_json::from_slice(&body)
        .map_err(|error| Error::new(StatusCode::BAD_REQUEST, format!("read the request: {error}")))?;
    let (command, ends) = api.exec(id, request).await?;

    tokio::spawn(async move {
        if let Ok(connection) = upgrade.await {
            exec::relay::run(TokioIo::new(connection), command, ends).await;
        }
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}
