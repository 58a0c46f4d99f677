//! A real terminal, for commands that expect one.

use std::fs::File;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::wait_until;

/// A client at a terminal of 30 rows and 100 columns.
pub struct Seat {
    pub client: Child,
    pub keyboard: File,
    terminal: File,
    screen: Vec<u8>,
}

impl Seat {
    pub fn new(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(pty::openpt(flags).expect("open a terminal"));
        pty::unlockpt(&keyboard).expect("unlock it");
        rustix::io::ioctl_fionbio(&keyboard, true).expect("make it non-blocking");
        let terminal = File::from(pty::ioctl_tiocgptpeer(&keyboard, flags).expect("open its other end"));
        resize(&keyboard, 30, 100);
        let end = || terminal.try_clone().expect("copy a descriptor");
        command.env("TERM", "vt220").stdin(end()).stdout(end()).stderr(end());
        // SAFETY: the closure makes two system calls, and allocates nothing.
        unsafe {
            command.pre_exec(|| {
                rustix::process::setsid()?;
                Ok(rustix::process::ioctl_tiocsctty(std::os::fd::BorrowedFd::borrow_raw(0))?)
            });
        }
        Self { client: command.spawn().expect("start exec"), keyboard, terminal, screen: Vec::new() }
    }

    #[track_caller]
    pub fn sees(&mut self, text: &str) {
        wait_until(text, || self.has_seen(text));
    }

    pub fn has_seen(&mut self, text: &str) -> bool {
        let _ = self.keyboard.read_to_end(&mut self.screen);
        String::from_utf8_lossy(&self.screen).contains(text)
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        resize(&self.keyboard, rows, columns);
    }

    pub fn is_raw(&self) -> bool {
        !tcgetattr(&self.terminal).expect("read the settings").local_modes.contains(LocalModes::ICANON)
    }
}

fn resize(terminal: &File, ws_row: u16, ws_col: u16) {
    tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).expect("resize");
}
