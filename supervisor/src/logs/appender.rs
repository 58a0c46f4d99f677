//! Writes log files for a task whose output comes from somewhere other than its pipes.

use std::os::fd::OwnedFd;

use rustix::pipe::{PipeFlags, pipe_with};
use serde::{Deserialize, Serialize};
use taskward_sys::confined::Dir;
use taskward_sys::{On, Result};

use super::files::{self, Stream};
use super::sink::{Loss, Sink};
use crate::protocol::{LogSpec, Name};

/// A place in a stream's files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    index: u64,
    offset: u64,
}

/// All of it blocks on the disk.
pub struct Appender {
    sink: Sink,
    pipe: OwnedFd,
}

impl Appender {
    pub fn new(spec: LogSpec, task: Name, stream: Stream) -> Result<Self> {
        let (reader, pipe) =
            pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).on("create a pipe for", task.as_str())?;
        Ok(Self { sink: Sink::new(reader, spec, task, stream), pipe })
    }

    /// Even no bytes make the first file.
    pub fn append(&mut self, allocs: &Dir, mut bytes: &[u8]) -> std::result::Result<(), Loss> {
        loop {
            // The pipe is empty, so it takes something.
            bytes = &bytes[rustix::io::write(&self.pipe, bytes).unwrap_or(0)..];
            self.sink.pump(allocs).map_err(|loss| Loss { bytes: loss.bytes + bytes.len() as u64, ..loss })?;
            if bytes.is_empty() {
                return Ok(());
            }
        }
    }

    pub fn end(&self, allocs: &Dir) -> Position {
        self.ends(allocs).pop().unwrap_or_default()
    }

    /// How many bytes lie beyond an earlier end.
    pub fn written_since(&self, allocs: &Dir, earlier: Position) -> u64 {
        let later = self.ends(allocs).into_iter().filter(|end| end.index >= earlier.index);
        later
            .map(|end| end.offset.saturating_sub(if end.index == earlier.index { earlier.offset } else { 0 }))
            .sum()
    }

    /// Of each file, in order. What cannot be read cannot have been written either.
    fn ends(&self, allocs: &Dir) -> Vec<Position> {
        let Sink { spec, task, stream, .. } = &self.sink;
        let Ok(directory) = allocs.dir(&spec.directory) else { return Vec::new() };
        let end = |index| {
            Some(Position {
                index,
                offset: directory.status(&files::file_name(task, *stream, index)).ok()?.st_size as u64,
            })
        };
        files::indexes(&directory, task, *stream).unwrap_or_default().into_iter().filter_map(end).collect()
    }
}
