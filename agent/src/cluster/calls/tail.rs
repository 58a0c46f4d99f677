//! Streams a log or a file, only as fast as the user takes it.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use taskward_model::ids::AllocId;
use taskward_model::lifecycle::Alloc;
use taskward_nomad::Sender;
use taskward_supervisor::logs::Stream;
use taskward_sys::On;
use tokio::time::{Instant, sleep};

use super::{Call, Error, Result, blocking};
use crate::log_reader::{Reader, frame};

const CHUNK: u64 = 64 * 1024;
const POLL: Duration = Duration::from_millis(100);
const KEEP_ALIVE: Duration = Duration::from_secs(1);

pub enum Source {
    /// With where to start, until the first read.
    Log(AllocId, Reader, Option<(u64, bool)>),
    File {
        path: String,
        file: File,
        offset: u64,
        left: u64,
    },
}

#[derive(Default)]
struct Piece {
    data: Vec<u8>,
    file: String,
    /// Just past the data.
    offset: u64,
    event: Option<&'static str>,
    is_last: bool,
}

impl Call {
    /// How far, and whether back from the end.
    fn start(&self) -> Result<(u64, bool)> {
        let distance = self.arguments.offset.max(0).cast_unsigned();
        match &*self.arguments.origin {
            "" | "start" => Ok((distance, false)),
            "end" => Ok((distance, true)),
            other => Err(Error::Invalid(format!("the origin must be \"start\" or \"end\", not {other:?}"))),
        }
    }

    pub(super) fn log(&self, alloc: &Alloc) -> Result<Source> {
        let stream = Stream::BOTH.into_iter().find(|stream| stream.to_string() == self.arguments.log_type);
        let stream =
            stream.ok_or_else(|| Error::Invalid("the log's type must be \"stdout\" or \"stderr\"".into()))?;
        let reader =
            Reader::new(self.member.host.layout.clone(), alloc.state.id, &self.one_task(alloc)?, stream);
        Ok(Source::Log(alloc.state.id, reader, Some(self.start()?)))
    }

    pub(super) async fn file(&self, alloc: AllocId) -> Result<Source> {
        let path = self.arguments.path.clone();
        let (place, (distance, from_end)) = (self.place(alloc, &path)?, self.start()?);
        let left = u64::try_from(self.arguments.limit).ok().filter(|&limit| limit > 0).unwrap_or(u64::MAX);
        blocking(move || {
            let file = place.open()?;
            let length = file.metadata().on("measure", &path)?.len();
            let offset = if from_end { length.saturating_sub(distance) } else { distance.min(length) };
            Ok(Source::File { path, file, offset, left })
        })
        .await
    }

    pub(super) async fn tail(&self, mut source: Source, output: &mut Sender) -> Result<()> {
        let (plain, mut last_sent) = (self.arguments.plain_text, Instant::now());
        loop {
            let piece;
            (piece, source) = blocking(move || Ok((source.read()?, source))).await?;
            let Piece { data, file, offset, event, is_last } = piece;
            let is_idle = data.is_empty() && event.is_none();
            if plain && !data.is_empty() {
                output.payload(data).await?;
            } else if !plain && !is_idle {
                output.payload(frame(&file, offset, &data, event)).await?;
            }
            if is_last || (is_idle && !self.arguments.follow) {
                return Ok(());
            } else if !is_idle {
                continue;
            }

            if last_sent.elapsed() >= KEEP_ALIVE {
                last_sent = Instant::now();
                if let Source::Log(id, ..) = source
                    && self
                        .member
                        .ask(move |reconciler| {
                            reconciler.alloc(id).is_none_or(|alloc| alloc.state.collection.is_some())
                        })
                        .await
                {
                    return Ok(());
                } else if !plain {
                    output.payload(b"{}\n".into()).await?;
                }
            }
            sleep(POLL).await;
        }
    }
}

impl Source {
    fn read(&mut self) -> Result<Piece> {
        match self {
            Self::Log(_, reader, start) => {
                start.take().map_or(Ok(()), |(distance, from_end)| reader.seek(distance, from_end))?;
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
