//! Streams a log or a file, only as fast as the user takes it.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use taskward_model::ids::{AllocId, TaskName};
use taskward_runtime::log_reader::Reader;
use taskward_runtime::naming;
use taskward_supervisor::logs::Stream;
use taskward_sys::On;
use tokio::time::Instant;

use crate::{Error, Operations, Result, one_task, read_disk};

const CHUNK: u64 = 64 * 1024;
/// How long to allow for output that a driver has recovered to reach the log files.
const RELAY_DELAY: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(100);

/// Where a stream starts and how it is sent, in the terms of Nomad's API.
pub struct Options<'a> {
    /// `start` or `end`. An empty one is `start`.
    pub origin: &'a str,
    pub offset: u64,
    pub follow: bool,
    /// Send the raw bytes instead of Nomad's frames.
    pub plain: bool,
}

pub struct Tail {
    operations: Operations,
    source: Source,
    /// The task whose log it is.
    task: Option<(AllocId, TaskName)>,
    follow: bool,
    plain: bool,
    has_ended: bool,
    /// When the task's driver was last seen to be recovering output.
    recovering: Option<Instant>,
}

enum Source {
    Log(Reader),
    File { path: String, file: File, offset: u64, left: u64 },
}

#[derive(Default)]
struct Piece {
    data: Vec<u8>,
    file: String,
    /// The file offset just past the data.
    offset: u64,
    event: Option<&'static str>,
    is_last: bool,
}

impl Options<'_> {
    fn is_from_end(&self) -> Result<bool> {
        match self.origin {
            "" | "start" => Ok(false),
            "end" => Ok(true),
            other => Err(Error::Invalid(format!("the origin must be \"start\" or \"end\", not {other:?}"))),
        }
    }
}

impl Operations {
    pub async fn tail_log(
        &self,
        id: AllocId,
        task: &str,
        stream: &str,
        options: Options<'_>,
    ) -> Result<Tail> {
        let stream = Stream::BOTH.into_iter().find(|known| known.to_string() == stream);
        let stream =
            stream.ok_or_else(|| Error::Invalid("the log's type must be \"stdout\" or \"stderr\"".into()))?;
        let (task, offset, is_from_end) =
            (one_task(&self.alloc(id)?, task)?, options.offset, options.is_from_end()?);
        let mut reader = Reader::new(self.host.layout.clone(), id, &task, stream);
        let reader = read_disk(move || Ok(reader.seek(offset, is_from_end).map(|()| reader)?)).await?;
        Ok(self.tail(Source::Log(reader), Some((id, task)), &options))
    }

    pub async fn tail_file(
        &self,
        id: AllocId,
        path: &str,
        limit: Option<u64>,
        options: Options<'_>,
    ) -> Result<Tail> {
        let (confined, path) = (self.alloc_path(id, path), path.to_owned());
        let (distance, is_from_end) = (options.offset, options.is_from_end()?);
        let open = move || {
            let file = confined.open()?;
            let length = file.metadata().on("measure", &path)?.len();
            let offset = if is_from_end { length.saturating_sub(distance) } else { distance.min(length) };
            Ok(Source::File { path, file, offset, left: limit.unwrap_or(u64::MAX) })
        };
        Ok(self.tail(read_disk(open).await?, None, &options))
    }

    fn tail(&self, source: Source, task: Option<(AllocId, TaskName)>, options: &Options<'_>) -> Tail {
        let &Options { follow, plain, .. } = options;
        Tail { operations: self.clone(), source, task, follow, plain, has_ended: false, recovering: None }
    }
}

impl Tail {
    /// Starts a log this many lines before its end instead.
    pub async fn last_lines(mut self, count: Option<u64>) -> Result<Self> {
        let Some(count) = count else { return Ok(self) };
        read_disk(move || {
            if let Source::Log(reader) = &mut self.source {
                reader.seek_lines(count)?;
            }
            Ok(self)
        })
        .await
    }

    /// The next bytes to send, or `None` at the end. After a short wait with nothing new, they are empty.
    pub async fn next(mut self) -> Result<Option<(Vec<u8>, Self)>> {
        if self.has_ended {
            return Ok(None);
        }
        // Check this before the read, so that a dead task's last output is not missed.
        let is_last_read = !self.follow || self.is_log_complete();
        let piece;
        (piece, self) = read_disk(move || Ok((self.source.read()?, self))).await?;
        let Piece { data, file, offset, event, is_last } = piece;
        self.has_ended = is_last;
        if data.is_empty() && event.is_none() {
            if is_last_read || is_last {
                return Ok(None);
            }
            tokio::time::sleep(POLL).await;
        } else if !self.plain {
            return Ok(Some((frame(&file, offset, &data, event), self)));
        }
        Ok(Some((data, self)))
    }

    /// Whether the log has ended. As in Nomad, a framed stream lasts as long as the files, because Nomad's CLI spins on
    /// a stream that has ended.
    fn is_log_complete(&mut self) -> bool {
        let Some((id, name)) = &self.task else { return false };
        let reconciler = self.operations.reconciler.read();
        let Some(alloc) = reconciler.alloc(*id) else { return true };
        let Some((task, spec)) = alloc.state.tasks.get(name).zip(alloc.task(name)) else { return true };
        if self
            .operations
            .drivers
            .of(spec)
            .is_ok_and(|driver| driver.is_recovering(&naming::run(*id, name, task.run)))
        {
            self.recovering = Some(Instant::now());
        }
        task.is_dead()
            && self.recovering.is_none_or(|seen| seen.elapsed() > RELAY_DELAY)
            && (self.plain || alloc.state.collection.is_some())
    }
}

/// Nothing may stand between two frames: Nomad's UI splits them at `}{`, and fails on anything else.
pub fn frame(file: &str, offset: u64, data: &[u8], event: Option<&str>) -> Vec<u8> {
    json!({"File": file, "Offset": offset, "Data": BASE64_STANDARD.encode(data), "FileEvent": event})
        .to_string()
        .into()
}

impl Source {
    fn read(&mut self) -> Result<Piece> {
        match self {
            Self::Log(reader) => {
                let data = reader.read()?;
                let (file, offset) = reader.position().unwrap_or_default();
                Ok(Piece { data, file, offset, ..Piece::default() })
            }
            Self::File { path, file, offset, left } => {
                let status = file.metadata().on("measure", &*path)?;
                let mut data = vec![0; status.len().saturating_sub(*offset).min(CHUNK).min(*left) as usize];
                let count = file.read_at(&mut data, *offset).on("read", &*path)?;
                data.truncate(count);
                (*offset, *left) = (*offset + count as u64, *left - count as u64);
                let (is_deleted, is_truncated) = (count == 0 && status.nlink() == 0, status.len() < *offset);
                if is_truncated {
                    *offset = 0;
                }
                let event = is_deleted.then_some("file deleted").or(is_truncated.then_some("file truncated"));
                Ok(Piece {
                    data,
                    file: path.clone(),
                    offset: *offset,
                    event,
                    is_last: is_deleted || *left == 0,
                })
            }
        }
    }
}
