//! Moves one stream from its pipe into its files.
//!
//! Bytes move only by `splice`, which takes from the pipe exactly what reached the file. No byte is
//! ever in our memory alone, so a kill at any instant loses and repeats nothing.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, pipe_with, splice, tee};
use taskward_sys::confined::Dir;
use taskward_sys::{Error, On, Result, limits};

use super::files::{self, Stream};
use crate::protocol::{LogSpec, Name};

/// Within this much of its size limit, a file ends at the next line break.
const LINE_MARGIN: u64 = 16 * 1024;
/// A busy pipe is enlarged from its default size to this.
const BUSY_PIPE_BYTES: usize = 1 << 20;
const FIRST_PIPE_BYTES: u64 = 64 * 1024;
/// How many names in a row may be taken by something else before we give up for now.
const MAX_SKIPS: u64 = 64;
/// The pause when we are out of descriptors. The output stays in its pipe meanwhile.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(10);

pub struct Sink {
    pub pipe: Arc<OwnedFd>,
    pub spec: LogSpec,
    pub task: Name,
    pub stream: Stream,
    /// The index of the file that was written last.
    index: Option<u64>,
    /// That file, if it has had output and there is room to keep it open.
    kept: Option<KeptFile>,
    enlarged: bool,
}

struct KeptFile {
    file: File,
    _place: Place,
}

/// One of the places for log files that stay open.
struct Place;

static PLACES_TAKEN: AtomicU64 = AtomicU64::new(0);

impl Place {
    fn take() -> Option<Self> {
        let (place, taken) = (Self, PLACES_TAKEN.fetch_add(1, Ordering::Relaxed));
        (taken < limits::room_for_log_files()).then_some(place)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        PLACES_TAKEN.fetch_sub(1, Ordering::Relaxed);
    }
}

pub struct Loss {
    pub bytes: u64,
    pub cause: Error,
}

impl Sink {
    pub fn new(pipe: Arc<OwnedFd>, spec: LogSpec, task: Name, stream: Stream) -> Self {
        Self { pipe, spec, task, stream, index: None, kept: None, enlarged: false }
    }

    /// Moves what the pipe holds now, and says how much. What cannot be written is discarded, so
    /// the task never blocks on a full disk.
    pub fn pump(&mut self, allocs: &Dir) -> std::result::Result<u64, Loss> {
        let held = rustix::io::ioctl_fionread(&self.pipe).unwrap_or(0);
        let mut left = held;
        if held == 0 && self.index.is_some() {
            return Ok(0);
        }
        if left >= FIRST_PIPE_BYTES / 2 && !std::mem::replace(&mut self.enlarged, true) {
            // A failure is ignored, since only speed depends on the pipe's size.
            let _ = rustix::pipe::fcntl_setpipe_size(&self.pipe, BUSY_PIPE_BYTES);
        }
        match self.write(&mut left, allocs) {
            Ok(()) => {}
            Err(cause) if cause.is(Errno::MFILE) => std::thread::sleep(SHORTAGE_PAUSE),
            Err(cause) => return Err(Loss { bytes: self.discard(left), cause }),
        }
        Ok(held - left)
    }

    fn write(&mut self, left: &mut u64, allocs: &Dir) -> Result<()> {
        let has_output = *left > 0;
        let mut file = match self.kept.take() {
            Some(kept) => kept.file,
            None => self.open(allocs, false)?,
        };
        while *left > 0 {
            // `splice` refuses `O_APPEND`, and someone may have truncated the file.
            let size = file.seek(SeekFrom::End(0)).on("seek in the log of", self.task.as_str())?;
            let room = self.spec.max_file_bytes.saturating_sub(size);
            let (length, last) = match room {
                0 => (0, true),
                1..=LINE_MARGIN => self.rest_of_line(room.min(*left))?,
                _ => ((room - LINE_MARGIN).min(*left), false),
            };
            let moved = match splice(&self.pipe, None, &file, None, length as usize, SpliceFlags::NONBLOCK) {
                // The pipe may be empty after all, since the task can read its own pipe.
                Err(Errno::AGAIN) => 0,
                other => other.on("write the log of", self.task.as_str())? as u64,
            };
            *left -= moved;
            if last && moved == length {
                file = self.open(allocs, true)?;
            } else if moved == 0 {
                break;
            }
        }
        self.kept = Place::take().filter(|_| has_output).map(|_place| KeptFile { file, _place });
        Ok(())
    }

    /// Looks ahead without consuming: how many bytes to move, and whether they end a line.
    fn rest_of_line(&self, limit: u64) -> Result<(u64, bool)> {
        let look = || -> rustix::io::Result<_> {
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
            tee(&self.pipe, &writer, limit as usize, SpliceFlags::NONBLOCK)?;
            let mut bytes = [0; LINE_MARGIN as usize];
            let length = rustix::io::read(&reader, &mut bytes[..])?;
            let end = bytes[..length].iter().position(|&byte| byte == b'\n');
            Ok(end.map_or((length as u64, false), |end| (end as u64 + 1, true)))
        };
        match look() {
            Err(Errno::AGAIN) => Ok((0, false)),
            other => other.on("read the output of", self.task.as_str()),
        }
    }

    /// Continues the newest file unless told to rotate. A name that holds anything else is skipped.
    fn open(&mut self, allocs: &Dir, rotate: bool) -> Result<File> {
        let directory = allocs.dir(&self.spec.directory)?;
        let name = |index| files::file_name(&self.task, self.stream, index);
        if let Some(file) =
            self.index.filter(|_| !rotate).and_then(|index| directory.write_file(&name(index)).ok())
        {
            return Ok(file);
        }
        let existing = files::indexes(&directory, &self.task, self.stream)?;
        match existing.last().filter(|_| !rotate).map(|&last| (last, directory.write_file(&name(last)))) {
            Some((last, Ok(file))) => {
                self.index = Some(last);
                return Ok(file);
            }
            Some((_, Err(error))) if error.is(Errno::MFILE) => return Err(error),
            _ => {}
        }
        let first = existing.last().map_or(0, |last| last + 1);
        for index in first..first + MAX_SKIPS {
            let file = match directory.create_file(&name(index), 0o644) {
                Err(error) if error.is(Errno::EXIST) => continue,
                other => other?,
            };
            for &old in existing.iter().rev().skip((self.spec.max_files as usize).saturating_sub(1)) {
                // A name that the task has turned into a directory cannot be removed, and stays.
                let _ = directory.remove_file(&name(old));
            }
            self.index = Some(index);
            return Ok(file);
        }
        Err(Error::new("create", name(first), io::Error::other("this and the following names are taken")))
    }

    fn discard(&self, bytes: u64) -> u64 {
        let mut buffer = [0; 16 * 1024];
        let mut discarded = 0;
        while discarded < bytes {
            let length = buffer.len().min((bytes - discarded) as usize);
            match rustix::io::read(&self.pipe, &mut buffer[..length]) {
                Ok(read @ 1..) => discarded += read as u64,
                _ => break,
            }
        }
        discarded
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: u64 = 50_000;

    /// Writes `text` in random pieces, now and then through a new sink as after a restart.
    fn files_after(text: &[u8], max_files: u32, seed: u64) -> Vec<Vec<u8>> {
        let temp = tempfile::tempdir().unwrap();
        let dir = Dir::trusted(temp.path()).unwrap();
        let (reader, writer) = pipe_with(PipeFlags::NONBLOCK).unwrap();
        let spec = LogSpec { directory: ".".into(), max_files, max_file_bytes: LIMIT };
        let task = Name::escape("t");
        let new_sink =
            || Sink::new(reader.try_clone().unwrap().into(), spec.clone(), task.clone(), Stream::Stdout);

        let (mut random, mut sink, mut rest) = (fastrand::Rng::with_seed(seed), new_sink(), text);
        while !rest.is_empty() {
            let written =
                rustix::io::write(&writer, &rest[..random.usize(1..=rest.len().min(40_000))]).unwrap();
            rest = &rest[written..];
            assert!(sink.pump(&dir).is_ok());
            if random.bool() {
                sink = new_sink();
            }
        }
        let indexes = files::indexes(&dir, &task, Stream::Stdout).unwrap();
        indexes
            .iter()
            .map(|index| std::fs::read(temp.path().join(format!("t.stdout.{index}"))).unwrap())
            .collect()
    }

    fn numbered_lines() -> Vec<u8> {
        (0..40_000).flat_map(|number| format!("line {number}\n").into_bytes()).collect()
    }

    #[test]
    fn files_end_at_line_breaks_and_hold_every_byte_once() {
        for seed in 0..20 {
            let files = files_after(&numbered_lines(), 100, seed);
            assert!(files.concat() == numbered_lines(), "seed {seed}");
            assert!(files.len() > 8, "seed {seed}");
            assert!(
                files.iter().all(|file| file.len() as u64 <= LIMIT && file.ends_with(b"\n")),
                "seed {seed}"
            );
        }
    }

    #[test]
    fn output_without_line_breaks_is_cut_at_the_limit() {
        let sizes: Vec<usize> = files_after(&[b'x'; 120_000], 10, 1).iter().map(Vec::len).collect();
        assert_eq!(sizes, [50_000, 50_000, 20_000]);
    }

    #[test]
    fn only_the_newest_files_are_kept() {
        let files = files_after(&numbered_lines(), 3, 1);
        assert_eq!(files.len(), 3);
        assert!(numbered_lines().ends_with(&files.concat()));
    }
}
