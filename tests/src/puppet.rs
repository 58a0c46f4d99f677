//! Remote control of a workload, over a Unix socket so that it touches no port.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;

use crate::wait::DEADLINE;
use crate::{Process, scaled_timeout, wait_for};

/// Whichever process now obeys the socket. Every method first waits for there to be one.
pub struct Puppet {
    pub(crate) socket: PathBuf,
}

impl Puppet {
    /// The step that makes a workload this puppet.
    pub fn obey(&self) -> String {
        format!("obey {}", self.socket.display())
    }

    #[track_caller]
    fn connect(&self) -> UnixStream {
        wait_for(&format!("a workload to {}", self.obey()), || UnixStream::connect(&self.socket).ok())
    }

    #[track_caller]
    pub fn process(&self) -> Process {
        let peer = getsockopt(&self.connect(), PeerCredentials).expect("the peer's credentials");
        Process::open(peer.pid().unsigned_abs()).expect("the workload is alive")
    }

    #[track_caller]
    pub fn pid(&self) -> u32 {
        self.process().pid
    }

    /// Does a step, and returns its answer.
    #[track_caller]
    pub fn ask(&self, step: &str) -> String {
        let mut stream = self.connect();
        stream.set_read_timeout(Some(scaled_timeout(DEADLINE))).expect("set a timeout");
        let mut answer = String::new();
        if let Err(error) = writeln!(stream, "{step}").and_then(|()| stream.read_to_string(&mut answer)) {
            panic!("no answer to {step:?}: {error}");
        }
        answer
    }

    /// Does a step that must succeed.
    #[track_caller]
    pub fn does(&self, step: &str) -> &Self {
        assert_eq!(self.ask(step), "ok", "{step}");
        self
    }

    /// Does a step that must fail because the port is in use.
    #[track_caller]
    pub fn cannot(&self, step: &str) -> &Self {
        assert_eq!(self.ask(step), "EADDRINUSE", "{step}");
        self
    }

    /// Does a step that must end the process, and waits for that.
    #[track_caller]
    pub fn ends(&self, step: &str) {
        let process = self.process();
        assert_eq!(self.ask(step), "", "the workload outlived {step:?}");
        process.await_death();
    }

    /// Begins a step that will not be answered.
    #[track_caller]
    pub fn begins(&self, step: &str) {
        writeln!(self.connect(), "{step}").expect("send a step");
    }

    /// Starts a child with the steps, which are separated by semicolons.
    #[track_caller]
    pub fn child(&self, steps: &str) -> Process {
        let pid = self.ask(&format!("child {steps}")).parse().expect("a pid");
        Process::open(pid).expect("a child that has not been reaped")
    }
}
