//! A request's failure, as a status and as JSON.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use taskward_model::ids::AllocId;

use super::types::Failure;
use crate::reconciler::Refusal;

pub struct Error(pub StatusCode, pub Failure);

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self(status, Failure { error: message.to_string(), findings: Vec::new() })
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn no_alloc(id: AllocId) -> Self {
        Refusal::NoSuchAlloc(id).into()
    }

    pub fn ending() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the agent is ending")
    }

    pub fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal {
            Refusal::NoSuchJob(_) | Refusal::NoSuchAlloc(_) => StatusCode::NOT_FOUND,
            Refusal::NotDispatchable(_) | Refusal::Dispatch(_) => StatusCode::BAD_REQUEST,
            Refusal::TypeChanged(..) | Refusal::NotRunning(_) | Refusal::InCluster => StatusCode::CONFLICT,
            Refusal::Busy | Refusal::NotStored(_) | Refusal::StopNotStored(_) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        Self::new(status, refusal)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.0, Json(self.1)).into_response()
    }
}
