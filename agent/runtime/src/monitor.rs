//! Copies of the agent's log, for those who watch it with `nomad monitor`.

use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use tokio::sync::broadcast::error::RecvError;
use tokio::sync::broadcast::{self};
use tracing::Level;

/// A watcher that falls further behind loses lines, and is told so.
const BACKLOG: usize = 512;

pub static TEXT: Monitor = Monitor(OnceLock::new());
pub static JSON: Monitor = Monitor(OnceLock::new());

/// The channel is made for the first watcher.
pub struct Monitor(OnceLock<broadcast::Sender<(Level, Arc<[u8]>)>>);

/// Takes the lines of one level.
pub struct Writer(&'static Monitor, Level);

pub struct Watcher(broadcast::Receiver<(Level, Arc<[u8]>)>, Level);

impl Monitor {
    pub fn is_watched(&self) -> bool {
        self.0.get().is_some_and(|lines| lines.receiver_count() > 0)
    }

    pub fn writer(&'static self, level: Level) -> Writer {
        Writer(self, level)
    }

    pub fn watch(&self, level: Level) -> Watcher {
        Watcher(self.0.get_or_init(|| broadcast::Sender::new(BACKLOG)).subscribe(), level)
    }
}

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.0.get().map(|lines| lines.send((self.1, line.into())));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Watcher {
    /// Cancel-safe.
    pub async fn next(&mut self) -> Vec<u8> {
        loop {
            match self.0.recv().await {
                Ok((level, line)) if level <= self.1 => return line.to_vec(),
                Ok(_) => {}
                Err(RecvError::Lagged(count)) => {
                    return format!("{count} lines were not read in time\n").into();
                }
                Err(RecvError::Closed) => std::future::pending().await,
            }
        }
    }
}
