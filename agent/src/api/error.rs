//! A request's failure, as a status and as JSON.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use taskward_model::ids::AllocId;

use super::types::Failure;
use crate::reconciler::CommandError;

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
        CommandError::NoSuchAlloc(id).into()
    }

    pub fn ending() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the agent is ending")
    }

    pub fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }
}

impl From<CommandError> for Error {
    fn from(refusal: CommandError) -> Self {
        let status = match refusal {
            CommandError::NoSuchJob(_) | CommandError::NoSuchAlloc(_) => StatusCode::NOT_FOUND,
            CommandError::NotDispatchable(_) | CommandError::Dispatch(_) => StatusCode::BAD_REQUEST,
            CommandError::TypeChanged(..) | CommandError::NotRunning(_) | CommandError::InCluster => {
                StatusCode::CONFLICT
            }
            CommandError::Busy | CommandError::NotStored(_) | CommandError::StopNotStored(_) => {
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
