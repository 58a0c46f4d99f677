//! Takes from the Engine's log what a container printed while no connection carried its output.
//!
//! The log has no offsets, so both ends of the missing part are found by content: it begins after
//! what our files end with, and it ends where the new connection's output begins. Where content does
//! not decide, as with bytes that the log has replaced, the entries' times do.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bollard::container::LogOutput;
use bollard::query_parameters::LogsOptions;
use futures_util::StreamExt;
use memchr::memmem;
use rustix::net::RecvFlags;
use taskward_runtime::blocking::READING;
use taskward_runtime::log_reader::Reader;
use taskward_runtime::naming;
use taskward_supervisor::logs::{Stream, frames};

use crate::Docker;
use crate::engine::{Container, unix_nanos};

/// How many bytes are compared at each end of the gap.
const MATCH_BYTES: usize = 1024;
/// The size at which the Engine splits a line.
const ENTRY_BYTES: usize = 16 * 1024;
/// How far our files can be ahead of the log of an Engine that was killed: the size of its buffer.
const AHEAD_BYTES: usize = 1 << 20;
/// The most missed output that is recovered for each stream. It sits in kernel memory until the supervisor reads it.
const MAX_BYTES: usize = 16 << 20;
/// More than a socket holds by default.
const PEEK_BYTES: usize = 256 * 1024;
/// A file's mtime is that of the last timer tick, so an entry that is in the file can seem newer than it.
const CLOCK_SLACK_NANOS: i64 = 20_000_000;
/// How far before the last write to our file the log is read from.
const LOOK_BACK_SECONDS: i64 = 60;
/// The Engine writes its log a moment after it has passed the output on.
const LOG_DELAY: Duration = Duration::from_millis(100);

/// The new connection, which nobody has read from.
pub struct Live<'a> {
    pub socket: &'a OwnedFd,
    /// The connection carries nothing that was logged before this time.
    pub since: i64,
}

/// The end of one stream in our files.
#[derive(Default)]
struct Saved {
    bytes: Vec<u8>,
    modified: i64,
}

fn last(bytes: &[u8], length: usize) -> &[u8] {
    &bytes[bytes.len().saturating_sub(length)..]
}

/// One stream in the Engine's log.
#[derive(Default)]
struct Log {
    bytes: Vec<u8>,
    /// The time and the offset of each entry.
    entries: Vec<(i64, usize)>,
}

impl Log {
    fn push(&mut self, time: i64, text: &[u8]) {
        self.entries.push((time, self.bytes.len()));
        self.bytes.extend(text);
        if self.bytes.len() > MAX_BYTES {
            // Drop the older half. If our files end within that half, a gap is reported.
            let kept = self.entries.split_off(self.entries.len() / 2);
            let first = kept.first().map_or(0, |&(_, offset)| offset);
            self.bytes.drain(..first);
            self.entries = kept.into_iter().map(|(time, offset)| (time, offset - first)).collect();
        }
    }

    /// Where the entries after this time begin.
    fn after(&self, time: i64) -> usize {
        self.entries.iter().find(|(logged, _)| *logged > time).map_or(self.bytes.len(), |&(_, offset)| offset)
    }

    /// The offset just past the saved output, if the log contains it.
    fn end_of(&self, saved: &Saved) -> Option<usize> {
        let end = last(&saved.bytes, MATCH_BYTES);
        if end.is_empty() {
            return Some(0);
        }
        // Output may repeat itself, so the match that is nearest in time is taken.
        let limit = self.after(saved.modified.saturating_add(CLOCK_SLACK_NANOS));
        let whole = |start| start + end.len();
        // Less than a whole entry could match by chance.
        let first_entry = self.entries.get(1).map_or(self.bytes.len(), |&(_, offset)| offset).max(1);
        let from_first_byte = |length: &usize| end.ends_with(&self.bytes[..*length]);
        let later = limit.saturating_sub(end.len());
        (memmem::rfind(&self.bytes[..limit], end).map(whole))
            .or_else(|| (first_entry..=limit.min(end.len())).rfind(from_first_byte))
            .or_else(|| {
                memmem::find(&self.bytes[later..], end).filter(|_| limit > 0).map(|at| whole(later + at))
            })
    }

    /// For a log that lacks the end of what is saved: the first entry that is not in our files, and whether the
    /// log lacks a whole line of them.
    ///
    /// The Engine logs a line some time after it has passed it on, so entries that are later than our file
    /// may be in it all the same. They are skipped for as long as the two agree.
    fn first_unsaved(&self, saved: &Saved) -> (usize, bool) {
        let at = self.after(saved.modified);
        let agreement = |length| {
            let before = last(&self.bytes[..at], length);
            let rests =
                memmem::find_iter(&saved.bytes, before).map(|found| &saved.bytes[found + before.len()..]);
            let agreeing =
                |rest: &[u8]| self.bytes[at..].iter().zip(rest).take_while(|(a, b)| a == b).count();
            rests.take_while(|_| at > 0).map(|rest| (agreeing(rest), rest)).max_by_key(|(count, _)| *count)
        };
        // An earlier gap may have left the two different, not far from their ends.
        let Some((count, rest)) = [MATCH_BYTES, 128, 16, 4].into_iter().find_map(agreement) else {
            return (at, true);
        };
        let boundaries = self.entries.iter().map(|&(_, offset)| offset).chain([self.bytes.len()]);
        let from = boundaries.take_while(|&offset| offset <= at + count).last().unwrap_or(at);
        (from, rest[count..].contains(&b'\n'))
    }

    /// The earliest that output which was printed after this time can begin. The Engine splits a long line into
    /// entries, and gives them all the time of the first.
    fn earliest_after(&self, time: i64) -> usize {
        let before = &self.entries[..self.entries.iter().take_while(|(logged, _)| *logged <= time).count()];
        let first = before.last().and_then(|(last, _)| before.iter().find(|(logged, _)| logged == last));
        let next = self.after(time);
        first.map(|&(_, offset)| offset).filter(|offset| next - offset >= ENTRY_BYTES).unwrap_or(next)
    }

    /// The offset at which the live output begins, which is `from` or later.
    fn start_of(&self, live: &[u8], from: usize) -> usize {
        let (rest, length) = (&self.bytes[from..], self.bytes.len());
        let to_last_byte = |overlap: &usize| rest.ends_with(&live[..*overlap]);
        match memmem::find(rest, live) {
            Some(at) if !live.is_empty() => from + at,
            _ => length - (1..live.len()).rfind(to_last_byte).unwrap_or(0),
        }
    }
}

/// Returns a socket that yields the missing output in the form of the container's own connection, and
/// whether its beginning is certain.
pub async fn read(
    docker: &Docker,
    container: &Container,
    started: i64,
    is_framed: bool,
    live: Option<Live<'_>>,
) -> Result<(Option<OwnedFd>, bool)> {
    let (alloc, task) = naming::parse_task(&container.run.task).context("its labels name no allocation")?;
    let attached = taskward_sys::clock::unix_nanos();
    tokio::time::sleep(LOG_DELAY).await;
    let mut streams = Vec::new();
    for stream in Stream::BOTH.into_iter().take(if is_framed { 2 } else { 1 }) {
        let mut reader = Reader::new(docker.host.layout.clone(), alloc, &task, stream);
        let saved = move || {
            reader
                .read_end(AHEAD_BYTES)
                .map(|bytes| Saved { bytes, modified: reader.modified().unwrap_or(0) })
        };
        let saved = READING.run(saved).await??;
        // Output that was saved before this container started belongs to an earlier container.
        let is_stale = saved.modified.saturating_add(CLOCK_SLACK_NANOS) < started;
        streams.push((stream, if is_stale { Saved::default() } else { saved }));
    }
    let logs =
        fetch(docker, container, streams.iter().map(|(_, saved)| saved.modified).min().unwrap_or(0)).await?;

    let (mut missed, mut is_exact) = (Vec::new(), true);
    for ((stream, saved), log) in streams.into_iter().zip(logs) {
        let found = log.end_of(&saved);
        is_exact &= found.is_some() || log.bytes.is_empty();
        let (from, lacks_lines) = found.map_or_else(|| log.first_unsaved(&saved), |from| (from, false));
        // Without a line break, the halves of two lines would be read as one that was never printed.
        let is_torn = lacks_lines && from < log.bytes.len() && !saved.bytes.ends_with(b"\n");
        let to = match &live {
            Some(live) => match peek(live.socket, stream, is_framed) {
                Some(first) => log.start_of(&first, from.max(log.earliest_after(live.since))),
                None => from.max(log.after(attached)),
            },
            None => log.bytes.len(),
        };
        for piece in
            is_torn.then_some(&b"\n"[..]).into_iter().chain(log.bytes[from..to].chunks(u16::MAX.into()))
        {
            missed.extend(frames::header(stream, piece.len() as u16).iter().filter(|_| is_framed));
            missed.extend(piece);
        }
    }
    Ok(((!missed.is_empty()).then(|| filled_socket(&missed)).transpose()?, is_exact))
}

/// Fetches stdout and stderr in a single request, since the Engine reads its whole log for each request.
async fn fetch(docker: &Docker, container: &Container, saved_at: i64) -> Result<[Log; 2]> {
    let options = LogsOptions {
        stdout: true,
        stderr: true,
        since: (saved_at / 1_000_000_000 - LOOK_BACK_SECONDS).max(0).try_into().unwrap_or(0),
        timestamps: true,
        ..Default::default()
    };
    let (mut logs, mut entries) =
        (<[Log; 2]>::default(), docker.engine.client()?.logs(&container.id, Some(options)));
    while let Some(entry) = entries.next().await.transpose()? {
        let (log, entry) =
            (&mut logs[usize::from(matches!(entry, LogOutput::StdErr { .. }))], entry.into_bytes());
        let Some(space) = memchr::memchr(b' ', &entry) else { continue };
        log.push(unix_nanos(str::from_utf8(&entry[..space]).ok()).unwrap_or(0), &entry[space + 1..]);
    }
    Ok(logs)
}

/// Peeks at a stream's first output in the socket. `None` if it may be hidden behind much output of the other stream.
fn peek(socket: &OwnedFd, stream: Stream, is_framed: bool) -> Option<Vec<u8>> {
    let mut waiting = vec![0; PEEK_BYTES];
    let length = rustix::net::recv(socket, &mut waiting, RecvFlags::PEEK | RecvFlags::DONTWAIT)
        .map_or(0, |read| read.0);
    waiting.truncate(length);
    let mut first = if is_framed { frames::payloads(&waiting, stream) } else { waiting };
    first.truncate(MATCH_BYTES);
    (!first.is_empty() || length < MATCH_BYTES).then_some(first)
}

fn filled_socket(bytes: &[u8]) -> Result<OwnedFd> {
    let (mut writer, reader) = UnixStream::pair()?;
    writer.set_nonblocking(true)?;
    // Without the privilege for this, only what fits in the default buffer can be written.
    let _ = rustix::net::sockopt::set_socket_send_buffer_size_force(&writer, bytes.len() + PEEK_BYTES);
    ensure!(writer.write_all(bytes).is_ok(), "{} bytes do not fit in a socket", bytes.len());
    Ok(reader.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000_000;

    /// Builds a log with one line each second, starting at second 1.
    fn log(lines: impl Iterator<Item = String>) -> Log {
        let mut log = Log::default();
        lines.zip(1..).for_each(|(line, second)| log.push(second * SECOND, line.as_bytes()));
        log
    }

    fn saved(output: &[u8], modified: i64) -> Saved {
        Saved { bytes: output.into(), modified }
    }

    #[test]
    fn both_ends_are_found_wherever_they_lie_in_output_that_does_not_repeat() {
        let log = log((0..500).map(|number| format!("line {number}\n")));
        for &(time, offset) in &log.entries[1..] {
            // Also in the middle of a line, and when the log was written later than our file.
            for (cut, modified) in [(offset, time - SECOND), (offset + 3, time), (offset, time + 99 * SECOND)]
            {
                assert_eq!(log.end_of(&saved(&log.bytes[..cut], modified)), Some(cut));
                let live = [&log.bytes[cut..], b"not logged yet"].concat();
                assert_eq!(log.start_of(&live[..live.len().min(MATCH_BYTES)], 0), cut);
            }
        }
        assert_eq!(log.end_of(&saved(&log.bytes[..3000], 2 * SECOND)), Some(3000));
    }

    #[test]
    fn the_time_decides_between_lines_that_are_all_the_same() {
        let log = log(std::iter::repeat_n("tick\n".to_owned(), 500));
        for lines in [1, 7, 300, 500] {
            assert_eq!(log.end_of(&saved(&log.bytes[..5 * lines], lines as i64 * SECOND)), Some(5 * lines));
        }
    }

    #[test]
    fn nothing_is_repeated_when_our_files_are_ahead_of_the_log() {
        let lines = |numbers: std::ops::Range<u32>| numbers.map(|number| format!("{number}\n"));
        // The Engine was killed before it had logged 1000 to 1100, and we have saved up to the middle of 1050.
        let log = log(lines(0..1000).chain(lines(1101..1200)));
        let output: String = lines(0..1050).chain(["10".into()]).collect();
        for second in [1, 900, 999, 1000] {
            let saved = saved(output.as_bytes(), second * SECOND);
            assert_eq!(log.end_of(&saved), None);
            let (from, lacks_lines) = log.first_unsaved(&saved);
            assert!(log.bytes[from..].starts_with(b"1101\n") && lacks_lines, "{second}");
        }
    }

    #[test]
    fn a_half_line_that_the_engine_had_not_logged_goes_on_even_after_an_earlier_gap() {
        let lines = |numbers: std::ops::Range<u32>| numbers.map(|number| format!("<{number} xx>\n"));
        let half = || ["x>\n".to_owned()];
        let log = log(lines(0..30).chain(half()).chain(lines(31..69)).chain(half()).chain(lines(70..80)));
        let output: String = lines(0..69).chain(["<69 x".into()]).collect();

        let (from, lacks_lines) = log.first_unsaved(&saved(output.as_bytes(), 68 * SECOND));

        assert!(log.bytes[from..].starts_with(b"x>\n<70") && !lacks_lines);
    }

    #[test]
    fn live_output_may_begin_within_a_long_line_that_was_logged_earlier() {
        let mut log = log(["short\n".to_owned()].into_iter());
        [b'a', b'b', b'c'].into_iter().for_each(|byte| log.push(2 * SECOND, &[byte; ENTRY_BYTES]));
        assert_eq!([SECOND, 3 * SECOND].map(|time| log.earliest_after(time)), [6, 6]);
    }

    #[test]
    fn a_log_that_has_lost_what_we_saved_gives_no_match() {
        let log = log((100..200).map(|number| format!("line {number}\n")));
        assert_eq!(log.end_of(&saved(b"line 1\nline 2\n", 0)), None);
        assert_eq!(log.start_of(b"", 0), log.bytes.len());
    }
}
