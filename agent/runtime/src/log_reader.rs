//! Reads a task's output from its files, across rotations. All of it blocks on the disk.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};

use taskward_model::ids::{AllocId, TaskName};
use taskward_supervisor::layout::Layout;
use taskward_supervisor::logs::{self, Stream};
use taskward_supervisor::protocol::Name;
use taskward_sys::confined::Dir;
use taskward_sys::{On, Result};

use crate::allocdir;

const CHUNK: usize = 64 * 1024;

pub struct Reader {
    layout: Layout,
    alloc: AllocId,
    task: Name,
    stream: Stream,
    current: Option<(u64, File)>,
}

impl Reader {
    pub fn new(layout: Layout, alloc: AllocId, task: &TaskName, stream: Stream) -> Self {
        Self { layout, alloc, task: Name::escape(&task.0), stream, current: None }
    }

    /// Seeks to `distance` bytes from the start of the retained output, or back from its end.
    pub fn seek(&mut self, mut distance: u64, from_end: bool) -> Result<()> {
        let Some((directory, mut indexes)) = self.list()? else { return Ok(()) };
        if from_end {
            indexes.reverse();
        }
        for index in indexes {
            let Some((index, mut file)) = self.open(&directory, index) else { continue };
            let length = file.metadata().on("measure the log of", self.task.as_str())?.len();
            let within = distance.min(length);
            let position = if from_end { length - within } else { within };
            file.seek(SeekFrom::Start(position)).on("seek in the log of", self.task.as_str())?;
            self.current = Some((index, file));
            distance -= within;
            if distance == 0 {
                break;
            }
        }
        Ok(())
    }

    /// Seeks to the start of the last `count` lines.
    pub fn seek_lines(&mut self, count: u64) -> Result<()> {
        let Some((directory, indexes)) = self.list()? else { return Ok(()) };
        // The last byte ends the last line, whether or not it is a line break.
        let (mut breaks_left, mut is_at_end, mut chunk) = (count, true, vec![0; CHUNK]);
        for index in indexes.into_iter().rev() {
            let Some((index, mut file)) = self.open(&directory, index) else { continue };
            let mut position = file.metadata().on("measure the log of", self.task.as_str())?.len();
            while breaks_left > 0 && position > 0 {
                let length = position.min(CHUNK as u64);
                let chunk = &mut chunk[..length as usize];
                file.read_exact_at(chunk, position - length).on("read the log of", self.task.as_str())?;
                for byte in chunk.iter().rev() {
                    breaks_left -= u64::from(!std::mem::take(&mut is_at_end) && *byte == b'\n');
                    if breaks_left == 0 {
                        break;
                    }
                    position -= 1;
                }
            }
            file.seek(SeekFrom::Start(position)).on("seek in the log of", self.task.as_str())?;
            self.current = Some((index, file));
            if breaks_left == 0 {
                break;
            }
        }
        Ok(())
    }

    /// The file that was last read, as a path in the allocation, and the offset in it.
    pub fn position(&mut self) -> Option<(String, u64)> {
        let (index, file) = self.current.as_mut()?;
        Some((
            format!("alloc/logs/{}", logs::file_name(&self.task, self.stream, *index)),
            file.stream_position().ok()?,
        ))
    }

    /// Reads the next chunk, which is empty if there is no more output for now.
    pub fn read(&mut self) -> Result<Vec<u8>> {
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

    /// Reads the last `length` bytes.
    pub fn read_end(&mut self, length: usize) -> Result<Vec<u8>> {
        self.seek(length as u64, true)?;
        let mut end = Vec::new();
        while end.len() < length {
            match self.read()? {
                chunk if chunk.is_empty() => break,
                chunk => end.extend(chunk),
            }
        }
        end.truncate(length);
        Ok(end)
    }

    /// When the file that was last read was written, in nanoseconds since the epoch.
    pub fn modified(&self) -> Option<i64> {
        let status = self.current.as_ref()?.1.metadata().ok()?;
        Some(status.mtime().saturating_mul(1_000_000_000).saturating_add(status.mtime_nsec()))
    }

    fn read_current(&mut self) -> Result<Vec<u8>> {
        let mut chunk = Vec::new();
        if let Some((_, file)) = &mut self.current {
            file.take(CHUNK as u64).read_to_end(&mut chunk).on("read the log of", self.task.as_str())?;
        }
        Ok(chunk)
    }

    fn open_next(&self) -> Result<Option<(u64, File)>> {
        let Some((directory, indexes)) = self.list()? else { return Ok(None) };
        let is_later = |index: &u64| self.current.as_ref().is_none_or(|(current, _)| index > current);
        Ok(indexes.into_iter().filter(is_later).find_map(|index| self.open(&directory, index)))
    }

    /// Lists the log files. Returns `None` if the directory does not exist yet, or if the task has replaced it.
    fn list(&self) -> Result<Option<(Dir, Vec<u64>)>> {
        let own = Dir::trusted(&self.layout.allocs())?.dir(allocdir::logs(self.alloc));
        let Ok(directory) = own.or_else(|_| Dir::trusted(&allocdir::kept_output(&self.layout, self.alloc)))
        else {
            return Ok(None);
        };
        let indexes = logs::indexes(&directory, &self.task, self.stream)?;
        Ok(Some((directory, indexes)))
    }

    /// Opens a log file, skipping anything that is not a regular file.
    fn open(&self, directory: &Dir, index: u64) -> Option<(u64, File)> {
        Some((index, directory.read_file(&logs::file_name(&self.task, self.stream, index)).ok()?))
    }
}
