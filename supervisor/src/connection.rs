//! The supervisor's end of the socket. It never blocks, and buffers a bounded amount each way.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use crate::protocol::{self, MAX_LINE, Notice, Request};

/// The size of one read, which bounds the work that one turn of the loop does for the agent.
const CHUNK: usize = 32 * 1024;
/// An agent this far behind is dropped. It gets the whole state again when it reconnects.
const MAX_BACKLOG: usize = 16 << 20;

pub struct Connection {
    stream: UnixStream,
    input: Vec<u8>,
    output: Vec<u8>,
}

impl Connection {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { stream, input: Vec::new(), output: Vec::new() })
    }

    /// Reads once, and returns the requests that are now complete.
    pub fn receive(&mut self) -> io::Result<Vec<Request>> {
        let mut chunk = [0; CHUNK];
        let chunk = match self.stream.read(&mut chunk) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(Vec::new()),
            other => &chunk[..other?],
        };
        let Some(last) = chunk.iter().rposition(|&byte| byte == b'\n') else {
            self.input.extend(chunk);
            return if self.input.len() > MAX_LINE {
                Err(io::ErrorKind::InvalidData.into())
            } else {
                Ok(Vec::new())
            };
        };
        let mut lines = std::mem::replace(&mut self.input, chunk[last + 1..].to_vec());
        lines.extend(&chunk[..last]);
        lines.split(|&byte| byte == b'\n').map(|line| Ok(serde_json::from_slice(line)?)).collect()
    }

    pub fn send(&mut self, notice: &Notice) {
        // A notice holds only text and numbers, which always encode.
        let _ = protocol::encode(notice, &mut self.output);
    }

    /// Writes what the socket will take, and says whether more is waiting.
    pub fn flush(&mut self) -> io::Result<bool> {
        if self.output.is_empty() {
            return Ok(false);
        }
        match self.stream.write(&self.output) {
            Ok(written) if written == self.output.len() => self.output = Vec::new(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            other => drop(self.output.drain(..other?)),
        }
        if self.output.len() > MAX_BACKLOG {
            Err(io::ErrorKind::OutOfMemory.into())
        } else {
            Ok(!self.output.is_empty())
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
