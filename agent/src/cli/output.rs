//! Standard output, which may be a terminal, a full disk, or a pipe whose reader has gone.

use std::io::{self, IsTerminal, Write};
use std::sync::{LazyLock, OnceLock};

use anyhow::{Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

static FAILURE: OnceLock<io::Error> = OnceLock::new();

pub fn write(bytes: &[u8]) {
    let mut out = io::stdout().lock();
    if let Err(error) = out.write_all(bytes).and_then(|()| out.flush()) {
        let _ = FAILURE.set(error);
    }
}

pub fn is_open() -> bool {
    FAILURE.get().is_none()
}

/// Returns when the output is a pipe that has lost its reader, even if nothing is being written.
pub async fn closed() {
    // With no events asked for, only an error or a hang-up ends the wait.
    let wait = || retry_on_intr(|| poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], None));
    if !matches!(taskward_runtime::blocking::aside(wait).await, Ok(Ok(_))) {
        std::future::pending().await
    }
}

/// Returns any error from writing. A broken pipe does not count as one.
pub fn outcome() -> Result<()> {
    match FAILURE.get().filter(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        Some(error) => bail!("write to standard output: {error}"),
        None => Ok(()),
    }
}

/// Whether standard output is a terminal that understands escape sequences.
pub fn is_screen() -> bool {
    static IS_SCREEN: LazyLock<bool> = LazyLock::new(|| {
        io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
    });
    *IS_SCREEN
}

pub fn has_colour() -> bool {
    is_screen() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// A status line. On a terminal it stays at the bottom and is rewritten. Elsewhere each new text is a new line.
#[derive(Default)]
pub struct Ticker(String);

impl Ticker {
    pub fn show(&mut self, text: String) {
        if is_screen() {
            // Cut the text to the terminal's width, since a wrapped line could not be erased.
            let columns = rustix::termios::tcgetwinsize(io::stdout()).map_or(0, |size| size.ws_col);
            let room = if columns == 0 { usize::MAX } else { usize::from(columns) - 1 };
            write(format!("\r\x1b[K{}", text.chars().take(room).collect::<String>()).as_bytes());
        } else if text != self.0 && !text.is_empty() {
            say!("{text}");
        }
        self.0 = text;
    }

    /// Erases the line. Call this before printing anything else.
    pub fn clear(&mut self) {
        if is_screen() && !std::mem::take(&mut self.0).is_empty() {
            write(b"\r\x1b[K");
        }
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        self.clear();
    }
}
