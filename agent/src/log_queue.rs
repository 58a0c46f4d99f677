//! Writes our own log from a thread of its own, so that a stalled reader holds up no decision.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use taskward_runtime::metrics::METRICS;
use tracing_subscriber::fmt::MakeWriter;

/// Lines that would exceed this are dropped, and counted.
const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, Default)]
pub struct LogQueue(Arc<(Mutex<Backlog>, Condvar)>);

#[derive(Default)]
struct Backlog {
    lines: VecDeque<Vec<u8>>,
    /// Includes the line being written.
    bytes: usize,
}

impl LogQueue {
    pub fn start() -> io::Result<Self> {
        let queue = Self::default();
        let writer = queue.clone();
        std::thread::Builder::new().name("log".into()).spawn(move || writer.write_for_ever())?;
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

    fn write_for_ever(&self) {
        loop {
            let backlog = self.0.1.wait_while(self.backlog(), |backlog| backlog.lines.is_empty());
            let line = backlog.unwrap_or_else(PoisonError::into_inner).lines.pop_front().unwrap_or_default();
            // There is nowhere left to report that the log cannot be written.
            let _ = io::stderr().write_all(&line);
            self.backlog().bytes -= line.len();
            self.0.1.notify_all();
        }
    }
}

impl Write for &LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut backlog = self.backlog();
        if backlog.bytes + line.len() > MAX_BYTES {
            METRICS.own_lines_dropped.inc();
        } else {
            backlog.bytes += line.len();
            backlog.lines.push_back(line.to_vec());
            self.0.1.notify_all();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<'a> MakeWriter<'a> for LogQueue {
    type Writer = &'a Self;

    fn make_writer(&'a self) -> Self::Writer {
        self
    }
}
