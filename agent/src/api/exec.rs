//! Turns a connection into the streams of a command beside a task.

use crate::exec::wire::PROTOCOL;
use axum::body::Bytes;
use axum::extract::{Extension, Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use taskward_model::ids::AllocId;

use super::error::{Error, Result};
use super::routes::Api;
use crate::exec;

impl From<exec::Error> for Error {
    fn from(error: exec::Error) -> Self {
        use exec::Error::*;
        let status = match error {
            NoCommand | NotFound(_) | NotStarted(_) => StatusCode::BAD_REQUEST,
            NotRunning(..) | Driver(_) => StatusCode::CONFLICT,
            Busy | Stalled => StatusCode::SERVICE_UNAVAILABLE,
            System(_) | Watch(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

pub async fn start(
    State(api): State<Api>,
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
    let (command, ends) = exec::start(&api.reconciler, id, request).await?;

    tokio::spawn(async move {
        if let Ok(connection) = upgrade.await {
            exec::relay::run(TokioIo::new(connection), command, ends).await;
        }
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}
