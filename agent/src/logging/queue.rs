//! Writes our own log from a thread of its own, so that a stalled reader holds up no decision.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use taskward_runtime::metrics::METRICS;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

use super::outputs::Outputs;

/// Lines that would exceed this are dropped, and counted.
const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, Default)]
pub struct LogQueue(Arc<(Mutex<Backlog>, Condvar)>);

#[derive(Default)]
struct Backlog {
    lines: VecDeque<(Level, Vec<u8>)>,
    /// Includes the line being written.
    bytes: usize,
}

impl LogQueue {
    pub(super) fn start(outputs: Outputs) -> io::Result<Self> {
        let queue = Self::default();
        let writer = queue.clone();
        std::thread::Builder::new().name("log".into()).spawn(move || writer.write_for_ever(outputs))?;
        Ok(queue)
    }

    /// Waits briefly for the last lines to be written.
    pub fn finish(&self) {
        drop(
            self.0.1.wait_timeout_while(self.backlog(), Duration::from_secs(1), |backlog| backlog.bytes > 0),
        );
    }

    fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write_for_ever(&self, mut outputs: Outputs) {
        taskward_sys::process::stay_in_background();
        loop {
            let backlog = self.0.1.wait_while(self.backlog(), |backlog| backlog.lines.is_empty());
            let Some((level, line)) = backlog.unwrap_or_else(PoisonError::into_inner).lines.pop_front()
            else {
                continue;
            };
            outputs.write(level, &line);
            self.backlog().bytes -= line.len();
            self.0.1.notify_all();
        }
    }
}

/// Takes the lines of one level.
pub struct Writer<'a>(&'a LogQueue, Level);

impl Write for Writer<'_> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut backlog = self.0.backlog();
        if backlog.bytes + line.len() > MAX_BYTES {
            METRICS.own_lines_dropped.inc();
        } else {
            backlog.bytes += line.len();
            backlog.lines.push_back((self.1, line.to_vec()));
            self.0.0.1.notify_all();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<'a> MakeWriter<'a> for LogQueue {
    type Writer = Writer<'a>;

    fn make_writer(&'a self) -> Self::Writer {
        Writer(self, Level::INFO)
    }

    fn make_writer_for(&'a self, event: &Metadata<'_>) -> Self::Writer {
        Writer(self, *event.level())
    }
}
