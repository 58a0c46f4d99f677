//! Splits the Docker Engine's attach stream between two pipes, so that a kill loses and repeats nothing.
//!
//! A frame is a header of 8 bytes, which names the stream and the length, and then that many bytes.
//! They move by `splice`, so none is ever in our memory alone. But a successor must also know where in
//! a frame we stopped, and no file can be updated in one step with a read.
//!
//! The socket's `SO_PEEK_OFF` can: the kernel subtracts from it whatever is read, under the socket's
//! lock. So the position is kept there, with the number of unread bytes in the lowest bits.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::net::{RecvFlags, recv};
use rustix::pipe::{SpliceFlags, splice};

use super::Stream;

const HEADER_BYTES: usize = 8;
/// The Engine's frames are 32 KiB at most.
const MAX_LENGTH: u32 = (1 << 24) - 1;
const IN_HEADER: i32 = 1 << 30;
const IS_STDERR: i32 = 1 << 29;
/// While the header is being read, the frame's length lies above the count of the header's bytes.
const LENGTH_SHIFT: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Position {
    /// Nothing has been read from the socket yet.
    Start,
    BetweenFrames,
    Header {
        stream: Stream,
        length: u32,
        left: u32,
    },
    Payload {
        stream: Stream,
        left: u32,
    },
}

impl Position {
    fn read(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let offset = peek_offset(socket)?;
        let stream = if offset & IS_STDERR == 0 { Stream::Stdout } else { Stream::Stderr };
        let bits = (offset & (IS_STDERR - 1)).cast_unsigned();
        Ok(match offset {
            -1 => Self::Start,
            ..0 => Self::BetweenFrames,
            IN_HEADER.. => {
                Self::Header { stream, length: bits >> LENGTH_SHIFT, left: bits % (1 << LENGTH_SHIFT) }
            }
            _ => Self::Payload { stream, left: bits },
        })
    }

    /// A negative offset turns the option off, so a header can be peeked at without moving it.
    fn write(self, socket: BorrowedFd<'_>) -> io::Result<()> {
        let flag = |stream| if stream == Stream::Stderr { IS_STDERR } else { 0 };
        let offset = match self {
            Self::Start => -1,
            Self::BetweenFrames => -2,
            Self::Header { stream, length, left } => {
                IN_HEADER | flag(stream) | (length << LENGTH_SHIFT | left).cast_signed()
            }
            Self::Payload { stream, left } => flag(stream) | left.cast_signed(),
        };
        set_peek_offset(socket, offset)
    }
}

/// The header for a frame of `length` bytes of a stream.
pub fn header(stream: Stream, length: u16) -> [u8; HEADER_BYTES] {
    let [high, low] = length.to_be_bytes();
    [stream as u8 + 1, 0, 0, 0, 0, 0, high, low]
}

/// Extracts one stream's bytes from these frames, the last of which may be cut short.
pub fn payloads(mut frames: &[u8], stream: Stream) -> Vec<u8> {
    let mut output = Vec::new();
    while let Some((&[kind, _, _, _, length @ ..], rest)) = frames.split_first_chunk::<HEADER_BYTES>() {
        let payload;
        (payload, frames) = rest.split_at(rest.len().min(u32::from_be_bytes(length) as usize));
        output.extend(payload.iter().filter(|_| kind == stream as u8 + 1));
    }
    output
}

/// Whether anyone has ever read from the socket.
pub fn has_been_read(socket: BorrowedFd<'_>) -> bool {
    Position::read(socket).is_ok_and(|position| position != Position::Start)
}

/// Takes one step, and returns how many bytes of output it moved, or `None` at the stream's proper end.
/// It fails with `WouldBlock` if the socket is empty or the pipe is full.
pub fn step(socket: BorrowedFd<'_>, pipes: [BorrowedFd<'_>; 2]) -> io::Result<Option<usize>> {
    let mut header = [0; HEADER_BYTES];
    let next = match Position::read(socket)? {
        Position::Start | Position::BetweenFrames => {
            // The Engine writes a header and its payload in one call, so the header comes whole.
            let (stream, length) =
                match (recv(socket, &mut header, RecvFlags::PEEK | RecvFlags::DONTWAIT)?.0, header) {
                    (0, _) => return Ok(None),
                    (HEADER_BYTES, [1, 0, 0, 0, length @ ..]) => (Stream::Stdout, u32::from_be_bytes(length)),
                    (HEADER_BYTES, [2, 0, 0, 0, length @ ..]) => (Stream::Stderr, u32::from_be_bytes(length)),
                    _ => return Err(io::ErrorKind::InvalidData.into()),
                };
            if length > MAX_LENGTH {
                return Err(io::ErrorKind::InvalidData.into());
            }
            Position::Header { stream, length, left: HEADER_BYTES as u32 }
        }
        Position::Header { stream, length, left: 0 } => Position::Payload { stream, left: length },
        Position::Header { left, .. } => {
            let rest = &mut header[..HEADER_BYTES.min(left as usize)];
            return within_frame(recv(socket, rest, RecvFlags::DONTWAIT)?.0).map(|_| Some(0));
        }
        Position::Payload { left: 0, .. } => Position::BetweenFrames,
        Position::Payload { stream, left } => {
            let pipe = pipes[stream as usize];
            return within_frame(splice(socket, None, pipe, None, left as usize, SpliceFlags::NONBLOCK)?)
                .map(Some);
        }
    };
    next.write(socket).map(|()| Some(0))
}

/// Like `step`, for a container with a terminal, whose output has no frames.
pub fn step_unframed(socket: BorrowedFd<'_>, pipe: BorrowedFd<'_>) -> io::Result<Option<usize>> {
    if !has_been_read(socket) && rustix::io::ioctl_fionread(socket)? > 0 {
        Position::BetweenFrames.write(socket)?;
    }
    let moved = splice(socket, None, pipe, None, MAX_LENGTH as usize, SpliceFlags::NONBLOCK)?;
    Ok(Some(moved).filter(|&moved| moved > 0))
}

fn within_frame(read: usize) -> io::Result<usize> {
    if read == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(read) }
}

fn peek_offset(socket: BorrowedFd<'_>) -> io::Result<i32> {
    let (mut offset, mut size) = (0_i32, size_of::<i32>() as libc::socklen_t);
    // SAFETY: the option is an `int`, and `size` is the size of the one that receives it.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEEK_OFF,
            (&raw mut offset).cast(),
            &raw mut size,
        )
    };
    if result == 0 { Ok(offset) } else { Err(io::Error::last_os_error()) }
}

fn set_peek_offset(socket: BorrowedFd<'_>, offset: i32) -> io::Result<()> {
    let size = size_of::<i32>() as libc::socklen_t;
    // SAFETY: the option is an `int`, and `size` is the size of the one that it is read from.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEEK_OFF,
            (&raw const offset).cast(),
            size,
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use rustix::pipe::{PipeFlags, pipe_with};

    use super::*;

    /// Returns what reached each pipe, and how the stream ended. `step` keeps no state of its own, so
    /// each call stands for a new supervisor.
    fn split(writes: Vec<Vec<u8>>) -> ([Vec<u8>; 2], io::Result<()>) {
        let (mut engine, socket) = UnixStream::pair().unwrap();
        let writer = std::thread::spawn(move || writes.iter().try_for_each(|bytes| engine.write_all(bytes)));
        let pipes = [(); 2].map(|()| pipe_with(PipeFlags::NONBLOCK).unwrap());
        let mut outputs = [Vec::new(), Vec::new()];
        let end = loop {
            let stepped = step(socket.as_fd(), [pipes[0].1.as_fd(), pipes[1].1.as_fd()]);
            for ((reader, _), output) in pipes.iter().zip(&mut outputs) {
                let mut buffer = [0; 64 * 1024];
                let read = rustix::io::read(reader, &mut buffer).unwrap_or(0);
                output.extend(&buffer[..read]);
            }
            match stepped {
                Ok(None) => break Ok(()),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => break Err(error),
                _ => {}
            }
        };
        writer.join().unwrap().unwrap();
        (outputs, end)
    }

    #[test]
    fn every_byte_reaches_its_own_pipe_once() {
        for seed in 0..10 {
            let (mut random, mut expected) = (fastrand::Rng::with_seed(seed), [Vec::<u8>::new(), Vec::new()]);
            let mut writes = Vec::new();
            for _ in 0..100 {
                let most = [0, 9, 5000, u16::MAX][random.usize(..4)];
                let (stream, length) = (Stream::BOTH[random.usize(..2)], random.u16(..=most));
                let mut payload = vec![0; length.into()];
                random.fill(&mut payload);
                expected[stream as usize].extend(&payload);
                let rest = payload.split_off(random.usize(..=payload.len()));
                writes.extend([[&header(stream, length)[..], &payload].concat(), rest]);
            }
            let (outputs, end) = split(writes);
            assert!(outputs == expected && end.is_ok(), "seed {seed}: {end:?}");
        }
    }

    #[test]
    fn a_stream_that_breaks_off_or_is_not_the_engines_is_an_error() {
        let (outputs, end) = split(vec![[&header(Stream::Stderr, 9)[..], b"half"].concat()]);
        assert_eq!((&outputs[1][..], end.unwrap_err().kind()), (&b"half"[..], io::ErrorKind::UnexpectedEof));
        assert_eq!(split(vec![b"not a frame".to_vec()]).1.unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
