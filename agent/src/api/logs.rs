//! Streams a task's output from its files, across rotations.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::Deserialize;
use taskward_model::ids::{AllocId, TaskName};
use taskward_supervisor::logs::{self, Stream};
use taskward_supervisor::protocol::Name;
use taskward_sys::On;
use taskward_sys::confined::Dir;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;

use super::routes::{Api, Error, Result};
use crate::allocdir;

const CHUNK: usize = 128 * 1024;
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
    let reader = Reader {
        allocs: api.host.layout.allocs(),
        alloc: id,
        task: Name::escape(&task.0),
        stream,
        current: None,
    };
    let _place = STREAMS
        .try_acquire()
        .map_err(|_| Error::new(StatusCode::SERVICE_UNAVAILABLE, "too many logs are being read"))?;
    let tail = Tail { api, task, follow, reader, _place };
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
    task: TaskName,
    follow: bool,
    reader: Reader,
    _place: SemaphorePermit<'static>,
}

impl Tail {
    async fn is_task_dead(&self) -> Result<Option<bool>> {
        let (id, task) = (self.reader.alloc, self.task.clone());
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

struct Reader {
    allocs: std::path::PathBuf,
    alloc: AllocId,
    task: Name,
    stream: Stream,
    current: Option<(u64, File)>,
}

impl Reader {
    /// Empty when there is no more for now.
    fn read(&mut self) -> taskward_sys::Result<Vec<u8>> {
        loop {
            let chunk = self.read_current()?;
            if !chunk.is_empty() {
                return Ok(chunk);
            }
            let Some(next) = self.open_next()? else { return Ok(chunk) };
            // Now that the next file exists this one is complete, and it may have just grown.
            let chunk = self.read_current()?;
            if !chunk.is_empty() {
                return Ok(chunk);
            }
            self.current = Some(next);
        }
    }

    fn read_current(&mut self) -> taskward_sys::Result<Vec<u8>> {
        let mut chunk = Vec::new();
        if let Some((_, file)) = &mut self.current {
            file.take(CHUNK as u64).read_to_end(&mut chunk).on("read the log of", self.task.as_str())?;
        }
        Ok(chunk)
    }

    /// Passes over whatever the task has put among its logs that is not a plain file.
    fn open_next(&self) -> taskward_sys::Result<Option<(u64, File)>> {
        // It is not made yet, or the task has replaced it, which an event reports.
        let Ok(directory) = Dir::trusted(&self.allocs)?.dir(allocdir::logs(self.alloc)) else {
            return Ok(None);
        };
        let indexes = logs::indexes(&directory, &self.task, self.stream)?.into_iter();
        let mut later =
            indexes.filter(|&index| self.current.as_ref().is_none_or(|(current, _)| index > *current));
        Ok(later.find_map(|index| {
            Some((index, directory.read_file(&logs::file_name(&self.task, self.stream, index)).ok()?))
        }))
    }
}
