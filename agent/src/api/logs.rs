//! Streams a task's output.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::Deserialize;
use taskward_model::ids::{AllocId, TaskName};
use taskward_supervisor::logs::Stream;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;

use super::routes::{Api, Error, Result};
use crate::log_reader::Reader;

const POLL: Duration = Duration::from_millis(100);

/// Fewer than the API's connections, so that streams cannot keep out a `stop`.
static STREAMS: Semaphore = Semaphore::const_new(160);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameters {
    task: TaskName,
    #[serde(rename = "type")]
    stream: StreamName,
    #[serde(default)]
    follow: bool,
    #[serde(default)]
    plain: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum StreamName {
    Stdout,
    Stderr,
}

pub async fn stream(
    State(api): State<Api>,
    Path(id): Path<AllocId>,
    Query(parameters): Query<Parameters>,
) -> Result<Body> {
    let Parameters { task, stream, follow, plain } = parameters;
    if !plain {
        return Err(Error::new(StatusCode::BAD_REQUEST, "framed logs are not supported; pass plain=true"));
    }
    let stream = match stream {
        StreamName::Stdout => Stream::Stdout,
        StreamName::Stderr => Stream::Stderr,
    };
    let reader = Reader::new(api.host.layout.allocs(), id, &task, stream);
    let _place = STREAMS
        .try_acquire()
        .map_err(|_| Error::new(StatusCode::SERVICE_UNAVAILABLE, "too many logs are being read"))?;
    let tail = Tail { api, id, task, follow, reader, _place };
    if tail.is_task_dead().await?.is_none() {
        return Err(Error::new(
            StatusCode::NOT_FOUND,
            format!("allocation {id} has no task {:?}", tail.task.0),
        ));
    }
    // Read only as fast as the client takes it.
    Ok(Body::from_stream(futures_util::stream::try_unfold(tail, Tail::next)))
}

struct Tail {
    api: Api,
    id: AllocId,
    task: TaskName,
    follow: bool,
    reader: Reader,
    _place: SemaphorePermit<'static>,
}

impl Tail {
    async fn is_task_dead(&self) -> Result<Option<bool>> {
        let (id, task) = (self.id, self.task.clone());
        self.api.ask(move |reconciler| reconciler.is_task_dead(id, &task)).await
    }

    async fn next(mut self) -> anyhow::Result<Option<(Vec<u8>, Self)>> {
        loop {
            // Asked before the read, so that a dead task's last output is not missed.
            let last = !self.follow || !matches!(self.is_task_dead().await, Ok(Some(false)));
            let chunk;
            (chunk, self.reader) = spawn_blocking(move || (self.reader.read(), self.reader)).await?;
            match chunk? {
                chunk if !chunk.is_empty() => return Ok(Some((chunk, self))),
                _ if last => return Ok(None),
                _ => tokio::time::sleep(POLL).await,
            }
        }
    }
}
