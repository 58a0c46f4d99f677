//! A request's failure, as a status and as JSON.

use axum::Json;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use taskward_model::ids::AllocId;
use taskward_operations::types::Failure;
use taskward_reconciler::CommandError;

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

    pub fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }
}

impl From<taskward_operations::Error> for Error {
    fn from(error: taskward_operations::Error) -> Self {
        Self::new(
            StatusCode::from_u16(error.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
            error,
        )
    }
}

impl From<CommandError> for Error {
    fn from(error: CommandError) -> Self {
        taskward_operations::Error::from(error).into()
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.0, Json(self.1)).into_response()
    }
}

/// The answer to a route that we do not have.
pub async fn lacking(method: Method, uri: Uri) -> Error {
    Error::new(StatusCode::NOT_FOUND, format!("Taskward does not support {method} {}", uri.path()))
}
