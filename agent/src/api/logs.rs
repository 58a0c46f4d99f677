//! Streams a task's output, as it is or in Nomad's frames.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::Deserialize;
use taskward_model::ids::{AllocId, TaskName};
use taskward_supervisor::logs::Stream;
use tokio::sync::SemaphorePermit;

use super::connection::stay;
use super::error::{Error, Result};
use super::routes::Api;
use crate::blocking::READING;
use crate::log_reader::{Reader, frame};

const POLL: Duration = Duration::from_millis(100);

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
    origin: Option<Origin>,
    #[serde(default)]
    offset: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum StreamName {
    Stdout,
    Stderr,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Origin {
    Start,
    End,
}

pub async fn stream(
    State(api): State<Api>,
    Path(id): Path<AllocId>,
    Query(parameters): Query<Parameters>,
) -> Result<Body> {
    let Parameters { task, stream, follow, plain, origin, offset } = parameters;
    let stream = match stream {
        StreamName::Stdout => Stream::Stdout,
        StreamName::Stderr => Stream::Stderr,
    };
    let mut reader = Reader::new(api.host.layout.clone(), id, &task, stream);
    let _place = stay()?;
    let seek = move || reader.seek(offset, origin == Some(Origin::End)).map(|()| reader);
    let reader = READING.run(seek).await.map_err(Error::internal)?.map_err(Error::internal)?;
    let tail = Tail { api, id, task, follow, plain, reader, _place };
    if tail.is_over().await?.is_none() {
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
    plain: bool,
    reader: Reader,
    _place: SemaphorePermit<'static>,
}

impl Tail {
    /// `None` if there is no such task. Frames go on for as long as the files last, as in Nomad, whose
    /// CLI spins on a stream that has ended.
    async fn is_over(&self) -> Result<Option<bool>> {
        let (id, task, plain) = (self.id, self.task.clone(), self.plain);
        self.api
            .ask(move |reconciler| {
                let state = &reconciler.alloc(id)?.state;
                Some(state.tasks.get(&task)?.is_dead() && (plain || state.collection.is_some()))
            })
            .await
    }

    async fn next(mut self) -> anyhow::Result<Option<(Vec<u8>, Self)>> {
        loop {
            // Asked before the read, so that a dead task's last output is not missed.
            let last = !self.follow || !matches!(self.is_over().await, Ok(Some(false)));
            let chunk;
            (chunk, self) = READING.run(move || (self.read(), self)).await?;
            match chunk? {
                chunk if !chunk.is_empty() => return Ok(Some((chunk, self))),
                _ if last => return Ok(None),
                _ => tokio::time::sleep(POLL).await,
            }
        }
    }

    fn read(&mut self) -> taskward_sys::Result<Vec<u8>> {
        let data = self.reader.read()?;
        if self.plain || data.is_empty() {
            return Ok(data);
        }
        let (file, offset) = self.reader.position().unwrap_or_default();
        Ok(frame(&file, offset, &data, None))
    }
}
