//! Copies a container's output from the Engine into its task's files, each byte once.
//!
//! After every write a mark notes which entry we had reached and where the files ended. Whatever
//! lies beyond that end was written after the mark. So wherever we are killed, the two together
//! say how much of the Engine's record to pass over.

use std::path::PathBuf;
use std::time::Duration;

use bollard::container::LogOutput;
use bollard::errors::Error as CallError;
use bollard::query_parameters::LogsOptions;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use taskward_supervisor::layout::Layout;
use taskward_supervisor::logs::{Appender, Position, Stream};
use taskward_supervisor::protocol::{LogSpec, Name};
use taskward_sys::On;
use taskward_sys::confined::Dir;

use super::engine::Container;
use crate::blocking::WRITING;
use crate::host::Host;

/// Entries written at a time.
const BATCH: usize = 1024;
/// The Engine sends each line by itself, and a write with its mark costs as much as hundreds of lines.
const GATHER: Duration = Duration::from_millis(10);

/// Output that did not reach its file: how much if that is known, and why.
pub type Trouble = (u64, String);

#[derive(Clone, Default, Serialize, Deserialize)]
struct Mark {
    streams: [Place; 2],
    is_complete: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Place {
    /// The last entry's time, in a form that sorts. The pieces of a long line share one.
    stamp: String,
    /// From the first entry with that time.
    bytes: u64,
    end: Position,
}

/// Reads one stream from its start, and finds in it what is not written yet.
struct Reader {
    place: Place,
    is_seeking: bool,
    /// Still to be passed over, once the entry is found.
    written: u64,
    output: Vec<u8>,
}

impl Reader {
    fn new(place: Place, written_since: u64) -> Self {
        Self {
            is_seeking: !place.stamp.is_empty(),
            written: place.bytes + written_since,
            place,
            output: Vec::new(),
        }
    }

    fn take(&mut self, stamp: &str, text: &[u8]) {
        if self.is_seeking {
            match stamp.cmp(&self.place.stamp) {
                std::cmp::Ordering::Less => return,
                std::cmp::Ordering::Equal => {}
                // The Engine has dropped that entry, so what was counted from it means nothing.
                std::cmp::Ordering::Greater => self.written = 0,
            }
            (self.is_seeking, self.place.bytes) = (false, 0);
        }
        if stamp != self.place.stamp {
            stamp.clone_into(&mut self.place.stamp);
            self.place.bytes = 0;
        }
        self.place.bytes += text.len() as u64;
        let passed = self.written.min(text.len() as u64);
        self.written -= passed;
        self.output.extend(&text[passed as usize..]);
    }
}

/// The side that blocks.
struct Files {
    allocs: Dir,
    path: PathBuf,
    mark: Mark,
    streams: Vec<(Appender, Reader)>,
}

impl Files {
    fn open(layout: &Layout, id: &str, spec: &LogSpec, task: &Name) -> taskward_sys::Result<Self> {
        let (allocs, path) = (Dir::trusted(&layout.allocs())?, mark_path(layout, id));
        let found: Option<Mark> =
            std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let mut this = Self { allocs, path, mark: found.clone().unwrap_or_default(), streams: Vec::new() };
        for (stream, place) in Stream::BOTH.into_iter().zip(&mut this.mark.streams) {
            let appender = Appender::new(spec.clone(), task.clone(), stream)?;
            if found.is_none() {
                place.end = appender.end(&this.allocs);
            }
            let reader = Reader::new(place.clone(), appender.written_since(&this.allocs, place.end));
            this.streams.push((appender, reader));
        }
        if found.is_none() {
            std::fs::create_dir_all(layout.log_marks()).on("create", layout.log_marks())?;
            this.save()?;
            // A task that never prints has its files too. If they cannot be made, a write will say so.
            this.streams.iter_mut().for_each(|(appender, _)| _ = appender.append(&this.allocs, &[]));
        }
        Ok(this)
    }

    fn write(&mut self) -> Option<Trouble> {
        let mut trouble = None;
        for ((appender, reader), place) in self.streams.iter_mut().zip(&mut self.mark.streams) {
            if !reader.output.is_empty() {
                let loss = appender.append(&self.allocs, &std::mem::take(&mut reader.output)).err();
                trouble = trouble.or(loss.map(|loss| (loss.bytes, loss.cause.to_string())));
                *place = Place { end: appender.end(&self.allocs), ..reader.place.clone() };
            }
        }
        trouble.or(self.save().err().map(|error| (0, error.to_string())))
    }

    fn save(&self) -> taskward_sys::Result<()> {
        let partial = self.path.with_extension("new");
        let bytes = serde_json::to_vec(&self.mark).on("encode", &self.path)?;
        std::fs::write(&partial, bytes)
            .and_then(|()| std::fs::rename(&partial, &self.path))
            .on("write", &self.path)
    }
}

pub fn mark_path(layout: &Layout, container: &str) -> PathBuf {
    layout.log_marks().join(container)
}

/// Returns once the container has stopped and all its output is copied, or when that cannot be done.
pub async fn copy(
    host: &Host,
    container: &Container,
    spec: &LogSpec,
    report: &(impl Fn(Trouble) + Sync),
) -> anyhow::Result<()> {
    let (engine, id) = (&host.docker.engine, &container.id);
    loop {
        let Some(found) = engine.inspect(id).await? else { return Ok(()) };
        let follow = found.state.and_then(|state| state.running) == Some(true);
        let is_terminal = found.config.and_then(|config| config.tty) == Some(true);
        let (layout, name, spec, task) =
            (host.layout.clone(), id.clone(), spec.clone(), container.run.task.name.clone());
        let files = WRITING.run(move || Files::open(&layout, &name, &spec, &task)).await??;
        if files.mark.is_complete {
            return Ok(());
        }
        let pass = async |docker: bollard::Docker| {
            let options =
                LogsOptions { follow, stdout: true, stderr: true, timestamps: true, ..Default::default() };
            read(docker.logs(id, Some(options)), files, is_terminal, report).await
        };
        // An Engine may end a stream just short of the last lines, so one more pass follows the stop.
        match engine.try_once("read the container's output", pass).await.transpose()? {
            Some(mut files) if !follow => {
                files.mark.is_complete = true;
                return Ok(WRITING.run(move || files.save()).await??);
            }
            _ => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

async fn read(
    entries: impl futures_util::Stream<Item = Result<LogOutput, CallError>> + Send,
    mut files: Files,
    is_terminal: bool,
    report: &(impl Fn(Trouble) + Sync),
) -> Result<Files, CallError> {
    let mut entries = entries.boxed().fuse();
    let mut reached =
        files.mark.streams.iter().map(|place| place.stamp.clone()).max().filter(|stamp| !stamp.is_empty());
    while let Some(first) = entries.next().await {
        let more = entries.by_ref().take(BATCH - 1).take_until(tokio::time::sleep(GATHER));
        for entry in [first].into_iter().chain(more.collect::<Vec<_>>().await) {
            let (stream, entry) = match entry? {
                LogOutput::StdOut { message } => (0, message),
                LogOutput::StdErr { message } => (1, message),
                LogOutput::Console { message } if is_terminal => (0, message),
                // A frame that was cut short.
                _ => return Err(std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into()),
            };
            let Some(space) = entry.iter().position(|&byte| byte == b' ') else { continue };
            let stamp = String::from_utf8_lossy(&entry[..space]);
            if reached.take().is_some_and(|reached| *stamp > *reached) {
                report((0, "the Engine rotated the container's log before it was copied".into()));
            }
            files.streams[stream].1.take(&stamp, &entry[space + 1..]);
        }
        if files.streams.iter().any(|(_, reader)| !reader.output.is_empty()) {
            let trouble;
            (trouble, files) =
                WRITING.run(move || (files.write(), files)).await.map_err(std::io::Error::other)?;
            trouble.into_iter().for_each(report);
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn from_any_mark_and_any_length_written_since_just_the_rest_is_read() {
        let entries = [("1", "a\n"), ("2", "long "), ("2", "line\n"), ("2", "twin\n"), ("3", "z\n")];
        let whole: String = entries.iter().map(|(_, text)| *text).collect();
        let read = |mut reader: Reader, entries: &[(&str, &str)]| {
            entries.iter().for_each(|(stamp, text)| reader.take(stamp, text.as_bytes()));
            reader
        };
        for marked in 0..=entries.len() {
            let first = read(Reader::new(Place::default(), 0), &entries[..marked]);
            for written in first.output.len()..=whole.len() {
                let since = (written - first.output.len()) as u64;
                let second = read(Reader::new(first.place.clone(), since), &entries);
                assert_eq!(
                    second.output,
                    whole.as_bytes()[written..],
                    "marked at {marked}, with {written} written"
                );
            }
        }
    }
}
