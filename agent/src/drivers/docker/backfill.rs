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
use bollard::query_parameters::LogsOptions;
use futures_util::StreamExt;
use memchr::memmem;
use rustix::net::RecvFlags;
use taskward_supervisor::logs::{Stream, frames};

use super::boot::unix_nanos;
use super::engine::Container;
use crate::blocking::READING;
use crate::host::Host;
use crate::log_reader::Reader;
use crate::naming;

/// How much is compared at each end.
const MATCH_BYTES: usize = 1024;
/// Of each stream. It waits in the kernel's memory until the supervisor has read it.
const MAX_BYTES: usize = 16 << 20;
/// More than a socket holds by default.
const PEEK_BYTES: usize = 256 * 1024;
/// A file's time is that of the last timer tick, so an entry that is in it can seem later.
const CLOCK_SLACK_NANOS: i64 = 20_000_000;
/// How far before the last write to our file the log is read from.
const LOOK_BACK_SECONDS: i64 = 60;
/// The Engine writes its log a moment after it has passed the output on.
const LOG_DELAY: Duration = Duration::from_millis(100);

/// The new connection, which nobody has read from.
pub struct Live<'a> {
    pub socket: &'a OwnedFd,
    /// It has nothing that was logged before this time.
    pub since: i64,
}

/// The end of one stream in our files.
#[derive(Default)]
struct Saved {
    end: Vec<u8>,
    modified: i64,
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
    }

    /// Where the entries after this time begin.
    fn after(&self, time: i64) -> usize {
        self.entries.iter().find(|(logged, _)| *logged > time).map_or(self.bytes.len(), |&(_, offset)| offset)
    }

    /// The offset just past what is saved, if the log has that.
    fn end_of(&self, saved: &Saved) -> Option<usize> {
        if saved.end.is_empty() {
            return Some(0);
        }
        // Output may repeat itself, so the match that is nearest in time is taken.
        let limit = self.after(saved.modified.saturating_add(CLOCK_SLACK_NANOS));
        let whole = |start| start + saved.end.len();
        let from_first_byte = |length: &usize| saved.end.ends_with(&self.bytes[..*length]);
        let later = limit.saturating_sub(saved.end.len());
        (memmem::rfind(&self.bytes[..limit], &saved.end).map(whole))
            .or_else(|| (1..=limit.min(saved.end.len())).rfind(from_first_byte))
            .or_else(|| {
                memmem::find(&self.bytes[later..], &saved.end)
                    .filter(|_| limit > 0)
                    .map(|at| whole(later + at))
            })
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
    host: &Host,
    container: &Container,
    started: i64,
    is_framed: bool,
    live: Option<Live<'_>>,
) -> Result<(Option<OwnedFd>, bool)> {
    let (alloc, task) = naming::parse_task(&container.run.task).context("its labels name no allocation")?;
    let attached = taskward_sys::clock::unix_nanos();
    tokio::time::sleep(LOG_DELAY).await;
    let (mut missed, mut is_exact) = (Vec::new(), true);
    for stream in Stream::BOTH.into_iter().take(if is_framed { 2 } else { 1 }) {
        let mut reader = Reader::new(host.layout.clone(), alloc, &task, stream);
        let saved = move || {
            reader.read_end(MATCH_BYTES).map(|end| Saved { end, modified: reader.modified().unwrap_or(0) })
        };
        let saved = READING.run(saved).await??;
        // What was saved before the container started is an earlier one's.
        let saved =
            if saved.modified.saturating_add(CLOCK_SLACK_NANOS) < started { Saved::default() } else { saved };
        let log = fetch(host, container, stream, saved.modified).await?;

        let from = log.end_of(&saved);
        is_exact &= from.is_some() || log.bytes.is_empty();
        let from = from.unwrap_or_else(|| log.after(saved.modified));
        let to = match &live {
            Some(live) => match peek(live.socket, stream, is_framed) {
                Some(first) => log.start_of(&first, from.max(log.after(live.since))),
                None => from.max(log.after(attached)),
            },
            None => log.bytes.len(),
        };
        for piece in log.bytes[from..to].chunks(u16::MAX.into()) {
            missed.extend(frames::header(stream, piece.len() as u16).iter().filter(|_| is_framed));
            missed.extend(piece);
        }
    }
    Ok(((!missed.is_empty()).then(|| filled_socket(&missed)).transpose()?, is_exact))
}

async fn fetch(host: &Host, container: &Container, stream: Stream, saved_at: i64) -> Result<Log> {
    let options = LogsOptions {
        stdout: stream == Stream::Stdout,
        stderr: stream == Stream::Stderr,
        since: (saved_at / 1_000_000_000 - LOOK_BACK_SECONDS).max(0).try_into().unwrap_or(0),
        timestamps: true,
        ..Default::default()
    };
    let (mut log, mut entries) =
        (Log::default(), host.docker.engine.client()?.logs(&container.id, Some(options)));
    while let Some(entry) = entries.next().await {
        let entry = entry?.into_bytes();
        let Some(space) = memchr::memchr(b' ', &entry) else { continue };
        log.push(unix_nanos(str::from_utf8(&entry[..space]).ok()).unwrap_or(0), &entry[space + 1..]);
        if log.bytes.len() > MAX_BYTES {
            // The older half goes. If our files end within it, that is reported as a gap.
            let kept = log.entries.split_off(log.entries.len() / 2);
            let first = kept.first().map_or(0, |&(_, offset)| offset);
            log.bytes.drain(..first);
            log.entries = kept.into_iter().map(|(time, offset)| (time, offset - first)).collect();
        }
    }
    Ok(log)
}

/// The first output of a stream that waits in the socket. `None` if it may lie behind a flood of the other.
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
    // Without the right to do this, only what fits the usual size can be written.
    let _ = rustix::net::sockopt::set_socket_send_buffer_size_force(&writer, bytes.len() + PEEK_BYTES);
    ensure!(writer.write_all(bytes).is_ok(), "{} bytes do not fit in a socket", bytes.len());
    Ok(reader.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000_000;

    /// One line a second, from the first.
    fn log(lines: impl Iterator<Item = String>) -> Log {
        let mut log = Log::default();
        lines.zip(1..).for_each(|(line, second)| log.push(second * SECOND, line.as_bytes()));
        log
    }

    fn saved(output: &[u8], modified: i64) -> Saved {
        Saved { end: output[output.len().saturating_sub(MATCH_BYTES)..].into(), modified }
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
    fn a_log_that_has_lost_what_we_saved_gives_no_match() {
        let log = log((100..200).map(|number| format!("line {number}\n")));
        assert_eq!(log.end_of(&saved(b"line 1\nline 2\n", 0)), None);
        assert_eq!(log.start_of(b"", 0), log.bytes.len());
    }
}
