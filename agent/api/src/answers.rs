//! Builds answers that a job can make large, off the main thread and in bounded memory.

use std::sync::LazyLock;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use taskward_model::ids::JobKey;
use taskward_runtime::budget::{Budget, Permit, no_job};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::error::{Error, Result};

/// This is longer than a client gets to read an answer, so every turn is passed on at least once meanwhile.
const TIMEOUT: Duration = Duration::from_secs(15);
/// The bytes of answers that their clients have not read yet. Beyond this, an answer keeps its turn until it is read.
static UNREAD: Semaphore = Semaphore::const_new(32 << 20);

/// The right to build one answer.
pub struct Turn(Permit);

/// An encoded answer, with what it is charged to.
struct Charged {
    json: Vec<u8>,
    _charge: std::result::Result<SemaphorePermit<'static>, Permit>,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

impl Turn {
    /// For an answer that holds a job's own text.
    pub async fn for_source(job: &JobKey) -> Result<Self> {
        static SOURCES: LazyLock<Budget> = LazyLock::new(|| Budget::new(4));
        Self::take(&SOURCES, job).await
    }

    /// For an answer about the state of one job, or of all. Commands rely on these, so they have their own budget.
    pub async fn for_state(job: Option<&JobKey>) -> Result<Self> {
        static STATES: LazyLock<Budget> = LazyLock::new(|| Budget::new(8));

        Self::take(&STATES, job.unwrap_or(&no_job())).await
    }

    async fn take(budget: &Budget, job: &JobKey) -> Result<Self> {
        let message = "too many large answers are waiting for their clients to read them";
        let permit = tokio::time::timeout(TIMEOUT, budget.take(job)).await;
        permit.map(Self).map_err(|_| Error::new(StatusCode::SERVICE_UNAVAILABLE, message))
    }

    pub async fn answer<T: Serialize>(self, build: impl FnOnce() -> T + Send + 'static) -> Result<Response> {
        let encode = move || {
            let json = serde_json::to_vec(&build()).map_err(Error::internal)?;
            let _charge =
                UNREAD.try_acquire_many(json.len().try_into().unwrap_or(u32::MAX)).map_err(|_| self.0);
            Ok(([(header::CONTENT_TYPE, "application/json")], Bytes::from_owner(Charged { json, _charge }))
                .into_response())
        };
        tokio::task::spawn_blocking(encode).await.map_err(Error::internal)?
    }
}
